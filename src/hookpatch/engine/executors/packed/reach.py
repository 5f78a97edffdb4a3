"""Determines which tokens a change can affect, from the actual arguments of the blocks."""

import numpy as np
import torch
from torch import Tensor

from hookpatch.adapters.blocks import Block
from hookpatch.adapters.ends import Arguments
from hookpatch.engine.executors.writes import Write
from hookpatch.hooks.edits import EditValue, get_table_lookup
from hookpatch.hooks.tensors import iter_tensors

_MASKED_THRESHOLD = -1e3  # An additive mask is at most this value for a masked key.


def is_per_token_tensor(tensor: Tensor, length: int) -> bool:
    return tensor.ndim in (2, 3) and tensor.shape[1] == length


def _is_mask(tensor: Tensor, length: int) -> bool:
    return tensor.ndim == 4 and tensor.shape[-1] == length


def _get_unique_tensors(arguments: object) -> list[Tensor]:
    return list({id(tensor): tensor for _, tensor in iter_tensors(arguments)}.values())


def find_recompute_starts(
    blocks: list[Block], arguments: list[Arguments], example_count: int, length: int
) -> np.ndarray:
    """Return `[example, pos]`: the earliest token that a change at each position can affect.

    This is the position itself under a causal mask, and 0 under bidirectional attention. Within an
    image whose tokens attend to each other, it is the image's first token.
    """
    last_attended = np.tile(np.arange(length), (example_count, 1))
    for block, block_arguments in zip(blocks, arguments, strict=True):
        attending = block.attention_nodes[0].attention_record
        has_mask = any(_is_mask(tensor, length) for tensor in _get_unique_tensors(block_arguments))
        if not has_mask and not (attending and attending.is_causal):
            return np.zeros_like(last_attended)
    for mask in (tensor for tensor in _get_unique_tensors(arguments) if _is_mask(tensor, length)):
        visible = (mask if mask.dtype == torch.bool else mask > _MASKED_THRESHOLD).any(1)
        last = length - 1 - visible.flip(-1).byte().argmax(-1)
        last_attended = np.maximum(last_attended, last.cpu().numpy())
    # A position is a barrier if no earlier token attends to it or to any later position.
    is_barrier = np.maximum.accumulate(last_attended, axis=1)[:, :-1] < np.arange(1, length)
    barriers = np.pad(is_barrier, ((0, 0), (1, 0))) * np.arange(length)
    return np.maximum.accumulate(barriers, axis=1)


def compute_edit_signatures(
    persistent_writes: list[list[Write]], row_count: int, length: int
) -> list[Tensor]:
    """Return `[row, pos]` tensors that are equal where two rows get the same persistent edits."""
    signatures: dict[tuple, np.ndarray] = {}
    for writes in persistent_writes:
        for i, (resolved_site, value, tokens) in enumerate(writes):
            signature = signatures.setdefault(
                (i, resolved_site), np.zeros((row_count, length), dtype=int)
            )
            signature[tokens.row, tokens.pos] = 1 + tokens.sequence * _is_sequence_dependent(value)
    return list(map(torch.from_numpy, signatures.values()))


def _is_sequence_dependent(value: EditValue) -> bool:
    lookup = get_table_lookup(value)
    if lookup is None:  # A function is checked where it is applied.
        return False
    return len(lookup.table) > 1 or (lookup.table.shape[1] > 1 and lookup.slots is not None)


def get_shared_prefix_lengths(arguments: object, recompute_starts: np.ndarray) -> np.ndarray:
    """Return the length of the prefix that each example can reuse from the previous example."""
    example_count, length = recompute_starts.shape
    is_same = np.ones((example_count - 1, length), dtype=bool)
    for tensor in _get_unique_tensors(arguments):
        if tensor.ndim < 2 or len(tensor) != example_count or example_count == 1:
            continue
        equal = tensor[1:] == tensor[:-1]
        equal = equal.transpose(1, 2) if _is_mask(tensor, length) else equal
        is_per_token = equal.shape[1] == length
        is_same &= (
            equal.reshape(example_count - 1, length if is_per_token else 1, -1)
            .all(-1)
            .cpu()
            .numpy()
        )
    first_mismatch = np.where(is_same.all(1), length, is_same.argmin(1))
    recompute_starts = np.pad(recompute_starts, ((0, 0), (0, 1)), constant_values=length)
    return np.concatenate([[0], recompute_starts[np.arange(1, example_count), first_mismatch]])
