"""Resolution of user-specified positions to token indices within one prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from hookpatch.errors import InputError
from hookpatch.hooks.sites import GENERATED, PerExample, Position, Span
from hookpatch.inputs.encoder import Encoder
from hookpatch.inputs.spans import DecodedPrompt


@dataclass
class Prompt:
    """The tokens of example `index` out of `example_count`.

    `ids` is None for inputs that are not tokens, such as image patches or features.
    """

    length: int
    ids: list[int] | None
    encoder: Encoder
    index: int = 0
    example_count: int = 1
    unmasked_indices: list[int] | None = None
    """The indices of the unmasked tokens, or None for all. Positions count only these tokens."""

    def resolve_position(self, pos: Position) -> list[int]:
        """Return the nonnegative token indices that `pos` selects."""
        if self.unmasked_indices is None:
            return self._resolve_without_mask(pos)
        return [self.unmasked_indices[i] for i in self._unmasked_prompt.resolve_position(pos)]

    def get_masked_ids(self) -> np.ndarray:
        """Return the prompt's token ids, with -1 at masked tokens."""
        ids = np.full(self.length, -1)
        unmasked = self.resolve_position(slice(None))
        ids[unmasked] = np.array(self.ids)[unmasked]
        return ids

    @cached_property
    def _unmasked_prompt(self) -> Prompt:
        real = self.unmasked_indices or []
        ids = self.ids and [self.ids[i] for i in real]
        return replace(self, length=len(real), ids=ids, unmasked_indices=None)

    def _resolve_without_mask(self, pos: Position) -> list[int]:
        if isinstance(pos, int):
            if not -self.length <= pos < self.length:
                raise InputError(f"Position {pos} is outside {self}, of {self.length} tokens.")
            return [pos % self.length]
        if isinstance(pos, slice):
            if not (indices := list(range(self.length)[pos])):
                raise InputError(f"{pos} holds none of the {self.length} tokens of {self}.")
            return indices
        if isinstance(pos, str | Span):
            return self._resolve_span(Span(pos) if isinstance(pos, str) else pos)
        if isinstance(pos, PerExample):
            if len(pos.positions) != self.example_count:
                raise InputError(
                    f"{len(pos.positions)} positions for {self.example_count} examples."
                )
            return self.resolve_position(pos.positions[self.index])
        if pos is GENERATED:
            raise InputError(
                "hp.GENERATED means the new tokens of generate(); there are none here."
            )
        return list(dict.fromkeys(i for part in pos for i in self.resolve_position(part)))

    def __str__(self) -> str:
        text = self._decoded_prompt.text if self.ids and self.encoder.tokenizer else ""
        text = f"{text[:60]}...{text[-60:]}" if len(text) > 130 else text
        return f"example {self.index}" + (f" ({text!r})" if text else "")

    @cached_property
    def _decoded_prompt(self) -> DecodedPrompt:
        return DecodedPrompt(self.encoder, self.ids or [])

    def _resolve_span(self, span: Span) -> list[int]:
        if self.ids is None or self.encoder.tokenizer is None:
            raise InputError(f"Finding {span.text!r} needs token ids and a tokenizer.")
        occurrences = self._decoded_prompt.find_occurrences(span.text)
        if not occurrences:
            raise InputError(f"{span.text!r} is not in {self}.")
        if span.occurrence is None and len(occurrences) > 1:
            raise InputError(
                f"{span.text!r} occurs {len(occurrences)} times in {self}. "
                f"Choose one, as in hp.Span({span.text!r}, occurrence=0)."
            )
        if not -len(occurrences) <= (span.occurrence or 0) < len(occurrences):
            raise InputError(
                f"{span.text!r} occurs {len(occurrences)} time(s) in {self}, so it has no "
                f"occurrence {span.occurrence}. They count from 0."
            )
        tokens = occurrences[span.occurrence or 0]
        tokens = {"all": tokens, "first": tokens[:1], "last": tokens[-1:]}[span.token]
        if tokens[0] + span.offset < 0 or tokens[-1] + span.offset >= self.length:
            raise InputError(f"{span!r} reaches outside {self}.")
        return [token + span.offset for token in tokens]


def pad_indices(rows: Sequence[Any]) -> np.ndarray:
    """Stack lists of indices into one array, right-padded with -1."""
    array = np.full((len(rows), max(map(len, rows), default=0)), -1)
    for i, row in enumerate(rows):
        array[i, : len(row)] = row
    return array


def positions_to_mask(positions: np.ndarray, length: int) -> np.ndarray:
    """Convert `positions`, `[row, k]`, to a boolean mask, `[row, length]`, ignoring -1."""
    mask = np.zeros((len(positions), length), dtype=bool)
    rows, columns = np.nonzero(positions >= 0)
    mask[rows, positions[rows, columns]] = True
    return mask
