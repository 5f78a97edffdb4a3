"""Emulates the rounding of bfloat16 matrix products, at float32 speed on any CPU.

On a CPU without bfloat16 instructions, one head sweep in TransformerLens would take an hour.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = "mm", "addmm", "bmm", "baddbmm", "linear", "matmul"


class EmulatedProducts(TorchDispatchMode):
    """Accumulates in float32 and rounds once, as hardware does."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        if name not in _PRODUCTS or args[0].dtype != torch.bfloat16 or "out" in kwargs:
            return operation(*args, **kwargs)
        upcast_args = [None if tensor is None else tensor.float() for tensor in args]
        return operation(*upcast_args, **kwargs).bfloat16()
