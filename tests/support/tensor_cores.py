"""An emulation of CUDA's 16-bit matrix products with a float32 result, on the CPU.

Each product of two 16-bit numbers is exact in float32, as on tensor cores. The sums are IEEE
float32, which is a little more exact than tensor cores' accumulation.
"""

from contextlib import contextmanager
from unittest import mock

import torch

from hookpatch.adapters import kernels
from hookpatch.backends import split_products


def _validate_operands(left, right, out_dtype):
    assert left.dtype == right.dtype and left.dtype in (torch.bfloat16, torch.float16)
    assert out_dtype == torch.float32


def _compute_product(left, right, out_dtype):
    _validate_operands(left, right, out_dtype)
    return left.to(out_dtype) @ right.to(out_dtype)


def _accumulate_product(addend, left, right, out_dtype, *, beta=1, alpha=1, out):
    return out.copy_(beta * addend + alpha * _compute_product(left, right, out_dtype))


_library = torch.library.Library("aten", "IMPL")
_library.impl("mm.dtype", _compute_product, "CPU")
_library.impl("bmm.dtype", _compute_product, "CPU")
_library.impl("addmm.dtype_out", _accumulate_product, "CPU")


@contextmanager
def emulate_tensor_cores(device_type="cpu"):
    """Enable split products on devices of `device_type`, and disable the oneDNN kernels."""
    with (
        mock.patch.object(split_products, "DEVICE_TYPES", {device_type}),
        mock.patch.object(kernels, "_can_use_onednn", lambda wrapper: False),
    ):
        yield
