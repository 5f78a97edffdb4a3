"""Uploads index arrays to an accelerator asynchronously.

Indexing a CUDA tensor with a host array copies that array synchronously, which waits for every
queued kernel. The host then cannot prepare the next layer while the device computes this one.
"""

import functools
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def upload_arrays(device: torch.device, *arrays: np.ndarray) -> tuple[Tensor, ...]:
    """Return integer arrays as int64 tensors on `device`, in one asynchronous transfer."""
    flat_arrays = [array.ravel() for array in arrays]
    buffer = torch.from_numpy(np.concatenate(flat_arrays, dtype=np.int64))
    if device.type == "cuda":
        buffer = buffer.pin_memory().to(device, non_blocking=True)
    else:
        buffer = buffer.to(device)
    parts = buffer.split_with_sizes([array.size for array in arrays])
    return tuple(
        part if array.ndim == 1 else part.view(array.shape)
        for part, array in zip(parts, arrays, strict=True)
    )


type DeviceIndex = Callable[[torch.device], Tensor]
"""Returns one array of an `IndexBuffer` as a tensor on the given device."""

type DeviceIndices = Callable[[torch.device], tuple[Tensor, ...]]
"""Returns one index tensor for each leading axis, on the given device."""


class IndexBuffer:
    """Collects the index arrays of one pass, and uploads them together when the first is used."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []
        self._tensors: dict[torch.device, list[Tensor]] = defaultdict(list)

    def add_array(self, array: np.ndarray) -> DeviceIndex:
        self._arrays.append(array)
        return functools.partial(self._get_tensor, len(self._arrays) - 1)

    def add_arrays(self, *arrays: np.ndarray) -> DeviceIndices:
        indices = [self.add_array(array) for array in arrays]
        return lambda device: tuple(index(device) for index in indices)

    def _get_tensor(self, index: int, device: torch.device) -> Tensor:
        tensors = self._tensors[device]
        if index >= len(tensors):
            with torch.inference_mode(False):  # A later pass may save them for backward.
                tensors += upload_arrays(device, *self._arrays[len(tensors) :])
        return tensors[index]
