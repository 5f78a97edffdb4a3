"""Metadata for packing only the changed tokens of many rows into one sequence.

Each computed token has a *KV slot*, and a row is a list of KV slots: a prefix that it shares with
an earlier row, followed by new slots. Every operation except attention is position-wise, so it runs
on the new tokens as one packed sequence. Attention must separate the rows again: `attention_groups`
does so for short rows, `long_rows` for long ones, and `padded_rows` for mostly new rows on an
accelerator.
"""

import numpy as np
from torch import Tensor

from hookpatch.hooks.edits import TokenIndices


class SequenceMetadata:
    """Describes rows whose new tokens span the positions from `starts` to `ends`.

    Args:
        examples: For each row, the index of its example in the model's batch.
        length: The sequence length of that batch.
        stages: The stage at which each row joins the pass, in ascending order.
        stored_slot_count: The number of KV slots that were computed earlier.
        inherited_slots: `[row, pos]`, the KV slots before each row's start. By default, each row
            inherits those of the previous row.
    """

    def __init__(
        self,
        examples: np.ndarray,
        starts: np.ndarray,
        ends: np.ndarray,
        length: int,
        stages: np.ndarray | None = None,
        stored_slot_count: int = 0,
        inherited_slots: np.ndarray | None = None,
    ) -> None:
        self.examples = examples
        self.starts = starts
        self.ends = ends
        self.length = length
        self.stages = np.zeros_like(starts) if stages is None else stages
        is_in_row = np.arange(length) < ends[:, None]
        is_new = is_in_row & (np.arange(length) >= starts[:, None])
        self.row, self.pos = np.nonzero(is_new)
        self.row_offsets = np.concatenate([[0], np.cumsum(ends - starts)])
        """Each row's offset in the packed sequence, followed by the total token count."""
        self.token_indices = np.full(is_new.shape, -1)
        """`[row, pos]`: the index in the packed sequence, or -1."""
        self.token_indices[is_new] = np.arange(len(self.row))
        self.kv_slots = np.where(
            is_new,
            self.token_indices + stored_slot_count,
            -1 if inherited_slots is None else inherited_slots,
        )
        """`[row, pos]`: the KV slot of each token, or -1 past the end of the row."""
        if inherited_slots is None:
            for row in range(1, len(starts)):
                self.kv_slots[row, : starts[row]] = self.kv_slots[row - 1, : starts[row]]

    def count_tokens_through_stage(self, stage: int) -> int:
        """Return how many tokens belong to rows of this stage or an earlier one."""
        return int(self.row_offsets[np.searchsorted(self.stages, stage, side="right")])


def convert_to_token_major(heads_first: Tensor) -> Tensor:
    """Return `[1, head, token, d]` as `[token, head, d]`."""
    return heads_first[0].transpose(0, 1)


def locate_in_packed_sequence(
    token_indices: np.ndarray, tokens: TokenIndices, activation: Tensor | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The `Locate` function for a packed sequence, given its `[row, pos]` `token_indices`."""
    column = token_indices[tokens.row, tokens.pos]
    return np.zeros_like(column), column
