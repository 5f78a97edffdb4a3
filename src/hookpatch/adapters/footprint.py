"""Measures the memory that a forward pass allocates, from the lifetimes of its tensors.

The allocator's peak statistics are not used, because resetting them would corrupt the user's own
measurements.
"""

from typing import NamedTuple

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef


class Footprint(NamedTuple):
    """Element counts of the activations in a forward pass."""

    peak_elements: float = 0
    """The maximum number of elements that were live at the same time."""
    total_elements: float = 0
    """The total number allocated, which is an upper bound on what an autograd graph retains."""


class AllocationTracker:
    def __init__(self) -> None:
        self.footprint = Footprint()
        self._live_sizes: dict[StorageWeakRef, int] = {}

    def add_tensor(self, tensor: Tensor) -> None:
        """Count the storage of `tensor`, unless a previously added tensor shares it."""
        try:
            storage = tensor.untyped_storage()
        except RuntimeError, NotImplementedError:  # A sparse or wrapped tensor has no storage.
            return
        reference = StorageWeakRef(storage)
        if reference in self._live_sizes:
            return
        size = storage.nbytes() // tensor.element_size()
        self._live_sizes = {
            ref: count for ref, count in self._live_sizes.items() if not ref.expired()
        }
        self._live_sizes[reference] = size
        peak, total = self.footprint
        self.footprint = Footprint(max(peak, sum(self._live_sizes.values())), total + size)
