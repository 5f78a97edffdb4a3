"""Counts torch operations on the simulated device, and multiplications in linear layers."""

from collections import Counter

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from support import accelerator

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")


def _get_storage(tensor):
    return StorageWeakRef(tensor.local.untyped_storage())


class OperationCounter(TorchDispatchMode):
    """`counts` holds "operations" (all) and "kernels" (those that are not views or allocations).

    A product belongs to a linear layer if an operand is a weight of `module`, or a copy of one.
    """

    def __init__(self, module):
        super().__init__()
        self.counts = Counter()
        self._multiplications = Counter()
        self._weights = {_get_storage(p) for p in module.parameters() if p.ndim > 1}
        accelerator.device_state.transfers.clear()

    @property
    def float32_fraction(self):
        return self._multiplications[torch.float32] / self._multiplications.total()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        name = operation.overloadpacket.__name__
        operands = [value for value in args if isinstance(value, accelerator.SimulatedTensor)]
        if not operands and not isinstance(result, accelerator.SimulatedTensor):
            return result
        self.counts["operations"] += 1
        if not (operation.is_view or name == "_unsafe_view" or "empty" in name):
            self.counts["kernels"] += 1
        if name in ("_to_copy", *_PRODUCTS) and self._weights & set(map(_get_storage, operands)):
            if name in _PRODUCTS:
                left, right = operands[-2:]
                self._multiplications[left.dtype] += left.numel() * right.shape[-1]
            elif isinstance(result, accelerator.SimulatedTensor):
                self._weights.add(_get_storage(result))
        return result
