"""Attention within a packed sequence whose rows are mostly new, as one padded batch.

On an accelerator this launches a few large kernels regardless of the number of rows. For a causal
model it needs no mask, so the fastest attention kernel applies.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from hookpatch.adapters.attention_call import Attention, CallUpdater, MatrixGetter
from hookpatch.engine.executors.packed.metadata import SequenceMetadata, convert_to_token_major
from hookpatch.utils.transfers import IndexBuffer


class PaddedRows:
    """The index arrays that arrange a packed sequence as `[row, pos]`."""

    def __init__(self, sequence_metadata: SequenceMetadata, indices: IndexBuffer) -> None:
        self.sequence_metadata = sequence_metadata
        # A position that a row does not compute gets a placeholder query, whose output is dropped.
        self.queries = indices.add_array(np.maximum(sequence_metadata.token_indices, 0))
        self.keys = indices.add_array(np.maximum(sequence_metadata.kv_slots, 0))
        self.slots = indices.add_array(
            sequence_metadata.row * sequence_metadata.length + sequence_metadata.pos
        )
        self._examples = indices.add_array(sequence_metadata.examples)

    @property
    def min_token_count(self) -> int:
        """The length of the shortest prefix of the packed sequence that attention can run on."""
        return int(self.sequence_metadata.row_offsets[1])

    def wrap_attention(self, call: Attention, keys: Tensor, values: Tensor) -> PaddedAttention:
        """Wrap `call`. `keys` and `values` are `[kv_slot, head, d_head]`, stored slots first."""
        device = call.q.device
        token_count = call.q.shape[2]
        row_count = int(self.sequence_metadata.row[token_count - 1]) + 1
        query_index = self.queries(device)[:row_count]
        key_index = self.keys(device)[:row_count]
        mask = call.mask
        if mask is not None and len(mask) > 1:
            mask = mask[self._examples(device)[:row_count]]
        padded_call = replace(
            call,
            q=convert_to_token_major(call.q)[query_index].transpose(1, 2),
            k=keys[key_index].transpose(1, 2),
            v=values[key_index].transpose(1, 2),
            mask=mask,
        )
        return PaddedAttention(padded_call, query_index, self.slots(device)[:token_count])


@dataclass
class PaddedAttention:
    """Implements the `Attention` interface for a packed sequence, as one padded batch."""

    padded_call: Attention
    query_index: Tensor
    slots: Tensor

    def _pack_rows(self, by_row: Tensor) -> Tensor:
        """Return `[row, pos, ...]` as `[token, ...]`."""
        return by_row.flatten(0, 1).index_select(0, self.slots)

    def compute_attention(self) -> tuple[Tensor, Any]:
        return self._pack_rows(self.padded_call.compute_attention()[0])[None], None

    def read_matrix(self, get_matrix: MatrixGetter, hidden_key_value: float) -> Tensor:
        return self._pack_rows(get_matrix(self.padded_call).transpose(1, 2)).transpose(0, 1)[None]

    def replace_matrix(
        self, table: Tensor, hidden_key_value: float, update: CallUpdater
    ) -> PaddedAttention:
        by_row = convert_to_token_major(table)[self.query_index].transpose(1, 2)
        return replace(self, padded_call=update(self.padded_call, by_row))
