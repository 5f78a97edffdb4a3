"""Attention within a packed sequence of long rows, one row at a time.

The mask of an attention group would grow quadratically with the row length. A single row needs only
a view of the model's mask, or no mask at all.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from hookpatch.adapters.attention_call import Attention, CallUpdater, MatrixGetter
from hookpatch.engine.executors.packed.metadata import SequenceMetadata
from hookpatch.utils.transfers import IndexBuffer

_MAX_MASK_ELEMENTS = 2**24


class LongRows:
    def __init__(self, sequence_metadata: SequenceMetadata, indices: IndexBuffer) -> None:
        self.sequence_metadata = sequence_metadata
        self._kv_slots = indices.add_array(sequence_metadata.kv_slots)

    @property
    def min_token_count(self) -> int:
        """The length of the shortest prefix of the packed sequence that attention can run on."""
        return int(self.sequence_metadata.row_offsets[1])

    def wrap_attention(self, call: Attention, keys: Tensor, values: Tensor) -> RowAttention:
        """Wrap `call`. `keys` and `values` are `[kv_slot, head, d_head]`, stored slots first."""
        return RowAttention(self.sequence_metadata, self._kv_slots(keys.device), call, keys, values)


@dataclass
class RowAttention:
    """Implements the `Attention` interface for a packed sequence, with one call per row."""

    sequence_metadata: SequenceMetadata
    kv_slots: Tensor
    call: Attention
    keys: Tensor
    values: Tensor
    updates: tuple[tuple[Tensor, CallUpdater], ...] = ()
    """The matrices passed to `replace_matrix`, applied when each row's call is built."""

    def compute_attention(self) -> tuple[Tensor, Any]:
        outputs = [
            call.compute_attention()[0][:, -len(tokens) :]
            for tokens, call in self._iter_attention_calls()
        ]
        return torch.cat(outputs, dim=1), None

    def read_matrix(self, get_matrix: MatrixGetter, hidden_key_value: float) -> Tensor:
        tables = [
            get_matrix(call)[:, :, -len(tokens) :] for tokens, call in self._iter_attention_calls()
        ]
        padded = [
            pad(table, (0, self.sequence_metadata.length - table.shape[-1]), value=hidden_key_value)
            for table in tables
        ]
        return torch.cat(padded, dim=2)

    def replace_matrix(
        self, table: Tensor, hidden_key_value: float, update: CallUpdater
    ) -> RowAttention:
        return replace(self, updates=(*self.updates, (table, update)))

    def _iter_attention_calls(self) -> Iterator[tuple[range, Attention]]:
        """Yield each row's tokens, and a call whose last queries are those tokens."""
        for row in np.unique(self.sequence_metadata.row[: self.call.q.shape[2]]):
            tokens = range(*self.sequence_metadata.row_offsets[row : row + 2])
            kv_slots = self.kv_slots[row, : self.sequence_metadata.ends[row]]
            k, v = (table[kv_slots].transpose(0, 1)[None] for table in (self.keys, self.values))
            q, mask = self._get_queries_and_mask(row, self.call.q[:, :, tokens.start : tokens.stop])
            call = replace(self.call, q=q, k=k, v=v, mask=mask)
            for table, update in self.updates:
                row_table = table[:, :, tokens.start : tokens.stop, : k.shape[2]]
                call = update(call, pad(row_table, (0, 0, q.shape[2] - len(tokens), 0)))
            yield tokens, call

    def _get_queries_and_mask(self, row: int, queries: Tensor) -> tuple[Tensor, Tensor | None]:
        sequence_metadata = self.sequence_metadata
        mask = self.call.mask
        start = int(sequence_metadata.starts[row])
        end = int(sequence_metadata.ends[row])
        if mask is not None:
            row_mask = mask[sequence_metadata.examples[row] % len(mask)].expand(
                -1, sequence_metadata.length, -1
            )
            return queries, row_mask[None, :, start:end, :end]
        if not self.call.is_causal:
            return queries, None
        if 2 * start > end and (end - start) * end <= _MAX_MASK_ELEMENTS:
            return queries, queries.new_ones(1, 1, end - start, end, dtype=torch.bool).tril(start)
        # The causal kernel skips half of all pairs, which offsets the cost of the padding queries.
        return pad(queries, (0, 0, start, 0)), None
