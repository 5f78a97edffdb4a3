"""Selects the attention layout that keeps the rows of a packed sequence separate."""

import torch

from hookpatch.engine.executors.packed.attention_groups import AttentionGroups
from hookpatch.engine.executors.packed.long_rows import LongRows
from hookpatch.engine.executors.packed.metadata import SequenceMetadata
from hookpatch.engine.executors.packed.padded_rows import PaddedRows
from hookpatch.utils.transfers import IndexBuffer

type AttentionLayout = AttentionGroups | LongRows | PaddedRows

_MIN_LONG_ROW_TOKENS = 257
_MIN_PADDED_OCCUPANCY = 0.5


def choose_attention_layout(
    sequence_metadata: SequenceMetadata, device: torch.device, indices: IndexBuffer
) -> AttentionLayout:
    """Return the best layout for `sequence_metadata`, with its index arrays added to `indices`."""
    if (
        device.type != "cpu"
        and len(sequence_metadata.row)
        >= _MIN_PADDED_OCCUPANCY * sequence_metadata.token_indices.size
    ):
        return PaddedRows(sequence_metadata, indices)
    has_long_rows = (
        sequence_metadata.ends - sequence_metadata.starts
    ).max() >= _MIN_LONG_ROW_TOKENS
    return (LongRows if has_long_rows else AttentionGroups)(sequence_metadata, indices)
