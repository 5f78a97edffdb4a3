"""Split products: float32 activations times a 16-bit weight, on tensor cores.

The weight is exact as it is stored, so only the activation needs more bits. It is written as a sum
of 16-bit terms, `x = high + low`, and each term is multiplied by the weight with a float32 result.
Two bfloat16 terms carry 16 significant bits, and three carry all 24 of float32. This costs one
16-bit product for each term, and needs no copy of the weight.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookpatch.utils import compat
from hookpatch.utils.transfers import upload_arrays

DEVICE_TYPES = frozenset({"cuda"})
"""The devices on which `torch.mm` takes 16-bit operands and `out_dtype=torch.float32`."""

# A product with up to this many rows is bound by reading the weight, so its terms are stacked into
# one product. A larger one accumulates term by term, which saves one write of the output.
_MAX_STACKED_ROWS = 256
_FLOAT32_EXPONENT_MASK = 0x7F800000
_FLOAT16_ROW_MAXIMUM = 2.0**14
_MAX_KERNEL_ERROR = 2**-15
_MIN_EXPERT_CAPACITY = 64


def multiply_split(x: Tensor, weight: Tensor, term_count: int) -> Tensor:
    """Return `x @ weight` in float32, differentiable only with respect to `x`.

    Args:
        x: Float32, `[..., in]`; or `[batch, row, in]` for a batch of weights.
        weight: 16-bit, `[in, out]` or `[batch, in, out]`.
        term_count: The number of 16-bit terms that represent `x`.
    """
    with compat.disable_torch_functions():
        if x.requires_grad and torch.is_grad_enabled():
            return _SplitProduct.apply(x, weight.detach(), term_count)
        return _multiply_scaled(x.detach(), weight.detach(), term_count)


def verify_kernels(device: torch.device, dtype: torch.dtype, term_count: int) -> None:
    """Raise `RuntimeError` unless every split product variant on `device` matches float64.

    A model's probe input has few rows and no backward pass, so it does not cover every variant.
    """
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(2, 64, 64, generator=generator, device="cpu").to(dtype)
    rows = torch.randn(2, _MAX_STACKED_ROWS + 1, 64, generator=generator, device="cpu")
    for x, weight in ((rows[0, :8], weights[0]), (rows[0], weights[0]), (rows, weights)):
        for operand in (weight, weight.mT):  # A backward pass multiplies by the transpose.
            expected = x.double() @ operand.double()
            actual = multiply_split(x.to(device), operand.to(device), term_count).cpu()
            if not (error := (actual - expected).norm() / expected.norm()) <= _MAX_KERNEL_ERROR:
                raise RuntimeError(f"a product of shape {tuple(x.shape)} is off by {error:.1e}")


class _SplitProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, term_count: int) -> Tensor:
        context.weight = weight
        context.term_count = term_count
        # Autograd forbids in-place writes to a view that a custom function returns.
        return _multiply_scaled(x, weight, term_count).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return multiply_split(gradient, context.weight.mT, context.term_count), None, None


def _multiply_scaled(x: Tensor, weight: Tensor, term_count: int) -> Tensor:
    if weight.dtype != torch.float16:
        return _multiply_unscaled(x, weight, term_count)
    # The range of float16 is so narrow that the terms would overflow or underflow.
    scales = _get_row_scales(x)
    return _multiply_unscaled(x / scales, weight, term_count).mul_(scales)


def _get_row_scales(x: Tensor) -> Tensor:
    """Return `[..., 1]` powers of two that bring each row's maximum to `_FLOAT16_ROW_MAXIMUM`."""
    maxima = torch.linalg.vector_norm(x, torch.inf, dim=-1, keepdim=True)
    powers = (maxima.view(torch.int32) & _FLOAT32_EXPONENT_MASK).view(torch.float32)
    return (powers / _FLOAT16_ROW_MAXIMUM).clamp_(min=torch.finfo(torch.float32).tiny)


def _multiply_unscaled(x: Tensor, weight: Tensor, term_count: int) -> Tensor:
    if weight.ndim == 3:
        terms = _split_into_terms(x, weight.dtype, term_count)
        products = torch.bmm(terms.flatten(1, 2), weight, out_dtype=torch.float32)
        return products.unflatten(1, terms.shape[1:3]).sum(1)
    terms = _split_into_terms(x.reshape(-1, x.shape[-1]), weight.dtype, term_count)
    output_shape = *x.shape[:-1], weight.shape[1]
    if terms.shape[1] <= _MAX_STACKED_ROWS:
        products = torch.mm(terms.flatten(0, 1), weight, out_dtype=torch.float32)
        return products.view(term_count, *output_shape).sum(0)
    *larger_terms, smallest_term = terms.unbind()
    output = torch.mm(smallest_term, weight, out_dtype=torch.float32)
    for term in reversed(larger_terms):
        torch.addmm(output, term, weight, out_dtype=torch.float32, out=output)
    return output.view(output_shape)


def _split_into_terms(x: Tensor, dtype: torch.dtype, term_count: int) -> Tensor:
    """Return `[..., term, row, in]` in `dtype`: terms whose sum is `x`, the largest first."""
    stacked = x.new_empty(*x.shape[:-2], term_count, *x.shape[-2:], dtype=dtype)
    terms = stacked.unbind(-3)
    for term in terms[:-2]:
        x = x - term.copy_(x)
    torch.sub(x, terms[-2].copy_(x), out=terms[-1])
    return stacked


def multiply_grouped_split(x: Tensor, weights: Tensor, offsets: Tensor, term_count: int) -> Tensor:
    """Return `grouped_mm(x, weights, offs=offsets)` in float32, for a mixture of experts.

    `grouped_mm` has no float32 output. The first rows of every expert therefore share one batched
    product, and only an expert with far more rows than the average gets an additional product.

    Args:
        x: Float32, `[row, in]`, sorted by expert. Rows after the last offset give zeros.
        weights: 16-bit, `[expert, in, out]`.
        offsets: `[expert]`, the end of each expert's rows.
    """
    ends = offsets.cpu().numpy().astype(np.int64)
    counts = np.diff(ends, prepend=0)
    starts = ends - counts
    capacity = int(min(counts.max(), max(_MIN_EXPERT_CAPACITY, 1.5 * counts.mean())))
    if not capacity:
        return x[:, :1].expand(-1, weights.shape[2]) * 0
    expert_of_row = np.repeat(np.arange(len(counts)), counts)
    index_in_expert = np.arange(ends[-1]) - starts[expert_of_row]
    is_overflow = index_in_expert >= capacity
    # The products are concatenated: first the batched one, then the overflow rows in their order.
    overflow_slots = len(counts) * capacity + np.cumsum(is_overflow) - 1
    slot_of_row = np.where(is_overflow, overflow_slots, expert_of_row * capacity + index_in_expert)
    row_of_slot = np.minimum(starts[:, None] + np.arange(capacity), len(x) - 1)
    input_index, output_index = upload_arrays(x.device, row_of_slot, slot_of_row)
    products = [multiply_split(x[input_index], weights, term_count).flatten(0, 1)]
    for expert in np.flatnonzero(counts > capacity).tolist():
        rows = x[starts[expert] + capacity : ends[expert]]
        products.append(multiply_split(rows, weights[expert], term_count))
    output = (torch.cat(products) if len(products) > 1 else products[0])[output_index]
    if len(output) < len(x):
        return torch.nn.functional.pad(output, (0, 0, 0, len(x) - len(output)))
    return output
