"""`DecodeState`: the prompts and token positions that the current forward pass processes."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from torch import Tensor

from hookpatch.errors import InputError
from hookpatch.hooks.sites import GENERATED, Position
from hookpatch.inputs.encoder import Encoder
from hookpatch.inputs.positions import Prompt, pad_indices

_NO_END = np.iinfo(np.int64).max


@dataclass
class DecodeState:
    """A batch of prompts and generated tokens. The current pass runs columns `start` to `end`."""

    encoder: Encoder
    row_count: int
    start: int
    end: int
    ids: Tensor | None = None
    """The token ids of the full prompts, if they are known."""
    mask: Tensor | None = None
    rows_per_prompt: int = 1
    """The number of rows for each prompt: its beams or samples."""
    is_generating: bool = False
    uses_beam_search: bool = False
    unknown_position_reason: str | None = None
    """The reason that the positions of this pass are unknown, or None if they are known."""
    row_lengths: np.ndarray | None = None
    """The final length of each row that `generate` has stopped, and `_NO_END` for other rows."""
    _column_cache: dict[str, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.prompt_width = self.end
        self.first_computed_column = self.start
        """The first column run under this state. Earlier columns came from a supplied KV cache."""

    @property
    def width(self) -> int:
        return self.end - self.start

    @property
    def is_continuation(self) -> bool:
        """Whether earlier forward passes of this state have processed earlier columns."""
        return self.start > self.first_computed_column

    def stop_rows(self, is_done: np.ndarray) -> None:
        """Record that the last forward pass produced the final token of the rows in `is_done`."""
        ends = np.where(is_done, self.end, _NO_END)
        self.row_lengths = ends if self.row_lengths is None else np.minimum(self.row_lengths, ends)

    def get_past_end_mask(self, columns: np.ndarray) -> np.ndarray:
        """Return a mask of the `[row, k]` `columns` that lie after the end of a stopped row."""
        return columns >= (_NO_END if self.row_lengths is None else self.row_lengths[:, None])

    def is_real(self, columns: np.ndarray) -> np.ndarray:
        """Return a mask of the `[row, k]` `columns` that hold real tokens instead of padding."""
        is_real = (columns >= 0) & ~self.get_past_end_mask(columns)
        if self.mask is None:
            return is_real
        # The attention mask covers the prompt. One extra column represents all later tokens.
        mask = np.pad(self._host_mask, ((0, 0), (0, 1)), constant_values=True)
        return is_real & np.take_along_axis(mask, columns.clip(0, mask.shape[1] - 1), axis=1)

    @cached_property
    def _host_mask(self) -> np.ndarray:
        assert self.mask is not None
        return np.broadcast_to(self.mask.bool().cpu().numpy(), (self.row_count, self.mask.shape[1]))

    def resolve_columns(self, pos: Position) -> np.ndarray:
        """Return the `[row, k]` column indices of `pos`, padded with -1."""
        if self.unknown_position_reason:
            raise InputError(
                f"A HookManager cannot tell where pos={pos!r} is: {self.unknown_position_reason}."
            )
        parts = pos if isinstance(pos, tuple) else (pos,)
        prompt_parts = tuple(part for part in parts if part is not GENERATED)
        if repr(pos) not in self._column_cache:
            self._column_cache[repr(pos)] = self._resolve_prompt_columns(prompt_parts)
        columns = self._column_cache[repr(pos)]
        if len(prompt_parts) == len(parts):
            return columns
        generated_columns = np.arange(self.prompt_width, self.end)
        return np.concatenate([columns, np.tile(generated_columns, (self.row_count, 1))], axis=1)

    def _resolve_prompt_columns(self, pos: tuple) -> np.ndarray:
        prompt_count = self.row_count // self.rows_per_prompt
        indices = [
            self._build_prompt(i, prompt_count).resolve_position(pos) for i in range(prompt_count)
        ]
        return pad_indices(indices).repeat(self.rows_per_prompt, axis=0)

    def _build_prompt(self, prompt_index: int, prompt_count: int) -> Prompt:
        row = prompt_index * self.rows_per_prompt
        ids = None if self.ids is None else self.ids[row].tolist()
        real_positions = None if self.mask is None else self.mask[row].nonzero()[:, 0].tolist()
        return Prompt(
            self.prompt_width, ids, self.encoder, prompt_index, prompt_count, real_positions
        )
