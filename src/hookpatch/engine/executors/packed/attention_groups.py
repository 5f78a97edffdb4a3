"""Attention within a packed sequence of short rows.

Adjacent rows form *attention groups*. A group holds each key of its rows once, and a mask limits
each query to its own row. All groups then run through the model's attention function as one batch.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from hookpatch.adapters.attention_call import Attention, CallUpdater, MatrixGetter, to_additive_mask
from hookpatch.engine.executors.packed.metadata import SequenceMetadata, convert_to_token_major
from hookpatch.utils.transfers import DeviceIndex, IndexBuffer, upload_arrays

# Larger groups copy a shared prefix less often, but compute more scores that are masked out.
_MAX_EXTRA_KEYS = 20
_MAX_EXTRA_KEY_FRACTION = 0.15


class AttentionGroups:
    """The index arrays of a packed sequence's attention groups. No group mixes two stages."""

    def __init__(self, sequence_metadata: SequenceMetadata, indices: IndexBuffer) -> None:
        self.sequence_metadata = sequence_metadata
        kv_slots = sequence_metadata.kv_slots
        group_ids = _assign_groups(sequence_metadata)
        row, pos = np.nonzero((kv_slots >= 0) & (group_ids >= 0)[:, None])
        group_slot_pairs = group_ids[row] * (kv_slots.max() + 1) + kv_slots[row, pos]
        _, first_indices, key = np.unique(group_slot_pairs, return_index=True, return_inverse=True)
        key_groups = group_ids[row[first_indices]]
        self.keys = _arrange_by_group(key_groups, kv_slots[row, pos][first_indices])
        self.key_pos = _arrange_by_group(key_groups, pos[first_indices])
        self._key_slots = np.full_like(kv_slots, self.keys.shape[1])
        self._key_slots[row, pos] = _get_indices_within_groups(key_groups)[key]
        queries = _arrange_by_group(
            group_ids[sequence_metadata.row], np.arange(len(sequence_metadata.row))
        )
        self.min_token_count = int((queries[0] >= 0).sum())
        """The length of the shortest prefix of the packed sequence that attention can run on."""
        self.slot = np.flatnonzero(queries >= 0)
        """Each token's index in the flattened `[group, query]` array."""
        self.queries = np.where(queries >= 0, queries, queries[:, :1])
        self._masks: dict[tuple, tuple[Any, Tensor]] = {}
        self.query_index = indices.add_array(self.queries)
        self.slot_index = indices.add_array(self.slot)
        self._key_index = indices.add_array(np.maximum(self.keys, 0))
        self._kv_slots = indices.add_array(kv_slots)
        self._key_pos = indices.add_array(self.key_pos)
        self._query_rows = indices.add_array(sequence_metadata.row[self.queries])
        self._query_pos = indices.add_array(sequence_metadata.pos[self.queries])
        self._examples = indices.add_array(sequence_metadata.examples)
        self._key_slot_indices: dict[torch.device, Tensor] = {}

    def wrap_attention(self, call: Attention, keys: Tensor, values: Tensor) -> GroupedAttention:
        """Wrap `call`. `keys` and `values` are `[kv_slot, head, d_head]`, stored slots first."""
        token_count = call.q.shape[2]
        group_count = self.slot[token_count - 1] // self.queries.shape[1] + 1

        def gather_groups(kv_slots: Tensor, get_index: DeviceIndex) -> Tensor:
            index = get_index(kv_slots.device)[:group_count]
            return (
                kv_slots.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)
            )

        q = gather_groups(convert_to_token_major(call.q), self.query_index)
        k = gather_groups(keys, self._key_index)
        v = gather_groups(values, self._key_index)
        grouped_call = replace(call, q=q, k=k, v=v, mask=self._get_mask(call)[:group_count])
        return GroupedAttention(self, grouped_call, token_count)

    def get_key_slot_index(self, device: torch.device) -> Tensor:
        """Return `[token, pos]`: the index of each position's key within the token's group.

        Positions past the end of the row map to one extra index after all keys. Only `read_matrix`
        and `replace_matrix` need this index.
        """
        if device not in self._key_slot_indices:
            by_row, rows = upload_arrays(device, self._key_slots, self.sequence_metadata.row)
            self._key_slot_indices[device] = by_row[rows]
        return self._key_slot_indices[device]

    def _get_mask(self, call: Attention) -> Tensor:
        key = id(call.mask), call.is_causal, call.q.device
        if key not in self._masks:
            self._masks[key] = call.mask, self._build_mask(call)
        return self._masks[key][1]

    def _build_mask(self, call: Attention) -> Tensor:
        """Return the additive mask between each group's queries and keys, from the model's mask."""
        device = call.q.device
        length = self.sequence_metadata.length
        row = self._query_rows(device)[:, :, None]
        query_pos = self._query_pos(device)[:, :, None]
        key_pos = self._key_pos(device)[:, None]
        visible = self._kv_slots(device)[row, key_pos] == self._key_index(device)[:, None]
        visible &= key_pos >= 0
        if call.mask is None and call.is_causal:
            visible &= key_pos <= query_pos
        is_visible = visible[:, None]
        if call.mask is None:
            return to_additive_mask(is_visible, call.q.dtype)
        full_mask = call.mask.expand(-1, -1, length, length).movedim(1, -1)
        group_mask = full_mask[
            self._examples(device)[row] % len(full_mask), query_pos, key_pos
        ].movedim(-1, 1)
        group_mask = to_additive_mask(group_mask, call.q.dtype)
        return group_mask.masked_fill(~is_visible, torch.finfo(group_mask.dtype).min)


def _assign_groups(sequence_metadata: SequenceMetadata) -> np.ndarray:
    """Return each row's attention group index, or -1 for a row with no new token."""
    added_key_counts = (sequence_metadata.kv_slots[1:] != sequence_metadata.kv_slots[:-1]).sum(1)
    max_extra_keys = max(_MAX_EXTRA_KEYS, _MAX_EXTRA_KEY_FRACTION * sequence_metadata.length)
    added_key_counts[sequence_metadata.stages[1:] != sequence_metadata.stages[:-1]] = (
        max_extra_keys + 1
    )
    row_groups = [0]
    extra_key_count = 0
    for count in added_key_counts.tolist():
        is_full = extra_key_count + count > max_extra_keys
        row_groups.append(row_groups[-1] + is_full)
        extra_key_count = 0 if is_full else extra_key_count + count
    group_ids = np.full(len(row_groups), -1)
    has_tokens = sequence_metadata.starts < sequence_metadata.ends
    group_ids[has_tokens] = np.unique(np.array(row_groups)[has_tokens], return_inverse=True)[1]
    return group_ids


def _get_indices_within_groups(group_ids: np.ndarray) -> np.ndarray:
    """Return each entry's index within its group, given the ascending `group_ids`."""
    return np.arange(len(group_ids)) - np.searchsorted(group_ids, group_ids)


def _arrange_by_group(group_ids: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return `values` as `[group, index]`, padded with -1."""
    indices = _get_indices_within_groups(group_ids)
    table = np.full((group_ids[-1] + 1, indices.max() + 1), -1)
    table[group_ids, indices] = values
    return table


@dataclass
class GroupedAttention:
    """Implements the `Attention` interface for a packed sequence, using attention groups."""

    attention_groups: AttentionGroups
    grouped_call: Attention
    token_count: int

    def _ungroup_values(self, grouped_values: Tensor) -> Tensor:
        slots = self.attention_groups.slot_index(grouped_values.device)[: self.token_count]
        return grouped_values.flatten(0, 1).index_select(0, slots)

    def _get_key_slots(self, head_count: int) -> Tensor:
        index = self.attention_groups.get_key_slot_index(self.grouped_call.q.device)
        return index[: self.token_count, None].expand(-1, head_count, -1)

    def compute_attention(self) -> tuple[Tensor, Any]:
        return self._ungroup_values(self.grouped_call.compute_attention()[0])[None], None

    def read_matrix(self, get_matrix: MatrixGetter, hidden_key_value: float) -> Tensor:
        by_slot = pad(
            self._ungroup_values(get_matrix(self.grouped_call).transpose(1, 2)),
            (0, 1),
            value=hidden_key_value,
        )
        return by_slot.gather(2, self._get_key_slots(by_slot.shape[1])).transpose(0, 1)[None]

    def replace_matrix(
        self, table: Tensor, hidden_key_value: float, update: CallUpdater
    ) -> GroupedAttention:
        by_pos = convert_to_token_major(table)
        by_slot = by_pos.new_full(
            (*by_pos.shape[:2], self.grouped_call.k.shape[2] + 1), hidden_key_value
        )
        by_slot.scatter_(2, self._get_key_slots(by_pos.shape[1]), by_pos)
        queries = self.attention_groups.query_index(by_slot.device)[: len(self.grouped_call.q)]
        return replace(
            self, grouped_call=update(self.grouped_call, by_slot[queries, :, :-1].transpose(1, 2))
        )
