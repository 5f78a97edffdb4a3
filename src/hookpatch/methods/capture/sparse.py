"""Sparse storage for the latents of a wide basis, most of which are zero."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from hookpatch.engine import ResultShard

_INDICES_SUFFIX = " places"
_VALUES_SUFFIX = " values"
_SHAPE_SUFFIX = " shape"


def pack_sparse(name: str, dense: Tensor) -> dict[str, Tensor]:
    """Return the nonzero values of each run, their flat indices (padded with -1) and the shape."""
    flat = dense.flatten(1)
    row, flat_index = flat.nonzero(as_tuple=True)
    slot = torch.arange(len(row), device="cpu") - torch.searchsorted(row, row)
    flat_indices = row.new_full((len(flat), int(slot.max()) + 1 if len(slot) else 0), -1)
    flat_indices[row, slot] = flat_index
    shape = row.new_tensor(dense.shape[1:]).expand(len(flat), -1)
    values = flat.gather(1, flat_indices.clamp(min=0))
    return {
        name + _INDICES_SUFFIX: flat_indices,
        name + _VALUES_SUFFIX: values,
        name + _SHAPE_SUFFIX: shape,
    }


class SparseCollector:
    """Extracts `pack_sparse` entries from result shards and concatenates them over the dataset."""

    def __init__(self, names: list[str], example_count: int) -> None:
        self.names = names
        self.example_count = example_count

    def extract_from_shards(self, shards: Iterator[ResultShard]) -> Iterator[ResultShard]:
        self._chunks: dict[str, list[Tensor]] = defaultdict(list)
        for shard in shards:
            dense_tensors = dict(shard.by_sequence)
            for name in self.names:
                flat_indices, values, shape = (
                    dense_tensors.pop(name + suffix)
                    for suffix in (_INDICES_SUFFIX, _VALUES_SUFFIX, _SHAPE_SUFFIX)
                )
                run_offsets = torch.from_numpy(shard.sequences)[:, None] * shape[0].prod()
                self._chunks[name + _INDICES_SUFFIX].append(
                    (run_offsets + flat_indices)[flat_indices >= 0]
                )
                self._chunks[name + _VALUES_SUFFIX].append(values[flat_indices >= 0])
                self._chunks[name + _SHAPE_SUFFIX] = [
                    shape.new_tensor([self.example_count]),
                    shape[0],
                ]
            yield replace(shard, by_sequence=dense_tensors)

    def concatenate_tensors(self) -> dict[str, Tensor]:
        return {name: torch.cat(pieces) for name, pieces in self._chunks.items()}


def is_sparse(tensors: dict[str, Tensor], name: str) -> bool:
    return name + _INDICES_SUFFIX in tensors


def unpack_sparse(tensors: dict[str, Tensor], name: str) -> Tensor:
    """Return a sparse COO tensor from the `SparseCollector` entries for `name` in `tensors`."""
    flat_indices, values, shape = (
        tensors[name + suffix] for suffix in (_INDICES_SUFFIX, _VALUES_SUFFIX, _SHAPE_SUFFIX)
    )
    if len(flat_indices) and not 0 <= flat_indices.min() <= flat_indices.max() < shape.prod():
        raise ValueError(f"{name} has values outside its shape")
    indices = torch.stack(torch.unravel_index(flat_indices, shape.tolist()))
    return torch.sparse_coo_tensor(
        indices, values, shape.tolist(), device="cpu", check_invariants=True
    ).coalesce()
