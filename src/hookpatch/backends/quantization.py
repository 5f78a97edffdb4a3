"""Runs quantized layers in a float32 analysis: dequantized if possible, else with their kernels."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hookpatch.backends.split_products import multiply_split
from hookpatch.backends.unsharding import gather_tensor
from hookpatch.backends.upcasting import HALF_DTYPES, downcast_tensors, get_term_count
from hookpatch.hooks.modes import hide_from_modes
from hookpatch.hooks.state import patch_attribute
from hookpatch.hooks.tensors import map_tensors
from hookpatch.hooks.undo_log import UndoEntry
from hookpatch.utils import compat

# Rounding the input to 8 bits causes an error of 1%, and an incorrectly dequantized weight 100%.
_MAX_RELATIVE_ERROR = 0.1
_dequantization_checks: weakref.WeakKeyDictionary[nn.Module, tuple[tuple, bool]] = (
    weakref.WeakKeyDictionary()
)


def find_quantized_layers(root: nn.Module) -> list[nn.Module]:
    """Return the layers whose weights are not plain floating-point numbers."""
    return [module for module in root.modules() if compat.is_quantized(module)]


def has_noisy_layers(root: nn.Module, weight_dtype: torch.dtype) -> bool:
    """Whether any quantized layer cannot be dequantized, and so keeps its own rounding."""
    return not all(_can_dequantize(layer, weight_dtype) for layer in find_quantized_layers(root))


def upcast_quantized_layers(root: nn.Module, weight_dtype: torch.dtype) -> Iterator[UndoEntry]:
    """Yield the patches that make each quantized layer in `root` take and return float32."""
    for layer in find_quantized_layers(root):
        if not _can_dequantize(layer, weight_dtype):
            forward = functools.partial(_call_in_dtype, layer.forward, weight_dtype)
            yield patch_attribute(layer, "forward", hide_from_modes(forward, "quantized_layer"))
        elif compat.is_fp8_experts(layer):
            yield patch_attribute(
                layer, "linear", functools.partial(_run_dequantized_expert, layer)
            )
        else:
            yield patch_attribute(
                layer, "forward", functools.partial(_run_dequantized_layer, layer)
            )


def _can_dequantize(layer: Any, dtype: torch.dtype) -> bool:
    """Whether multiplying by the dequantized weight matches the output of the layer's kernel.

    A library may repack a weight for its kernel, after which dequantization gives wrong values.
    """
    if not compat.is_fp8_experts(layer) and compat.get_dequantizer(layer, gather_tensor) is None:
        return False
    weight = next(layer.parameters())
    cache_key = id(weight), weight.device
    if _dequantization_checks.get(layer, (None,))[0] != cache_key:
        with (
            torch.no_grad(),
            compat.suspend_function_modes(),
            patch_attribute(layer, compat.REPACK_FLAG_ATTRIBUTE, False),
        ):
            _dequantization_checks[layer] = cache_key, _is_consistent_with_kernel(layer, dtype)
    return _dequantization_checks[layer][1]


def _is_consistent_with_kernel(layer: Any, dtype: torch.dtype) -> bool:
    try:
        if compat.is_fp8_experts(layer):
            kernel, weight = compat.get_first_fp8_expert(layer, gather_tensor)
        else:
            kernel = layer.forward
            weight = _dequantize_weight(layer)
        x = torch.arange(2 * weight.shape[1], device=weight.device).sin().view(2, -1).to(dtype)
        expected = (kernel(x) - kernel(0 * x)).float()
        error = (x.float() @ weight.float().T - expected).norm()
        return bool(error <= _MAX_RELATIVE_ERROR * expected.norm())
    except RuntimeError as error:
        if compat.is_out_of_memory(error):
            raise
        return False  # A repacked weight may not even have its logical shape.


def _dequantize_weight(layer: nn.Module) -> Tensor:
    dequantize = compat.get_dequantizer(layer, gather_tensor)
    assert dequantize is not None
    return dequantize()


def _call_in_dtype(forward: Callable, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` with its float32 arguments cast to `dtype`, and return float32 results."""
    args, kwargs = downcast_tensors((args, kwargs), dtype)
    output = forward(*args, **kwargs)
    return map_tensors(lambda t: t.float() if t.dtype in HALF_DTYPES else t, output)


def _run_dequantized_layer(layer: Any, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
    [x] = *args, *kwargs.values()
    output = _multiply_dequantized(x, functools.partial(_dequantize_weight, layer))
    return output if layer.bias is None else output + layer.bias.to(output)


def _run_dequantized_expert(
    experts: Any, x: Tensor, weight: Tensor, scales: Tensor, activation_scale: Any = None
) -> Tensor:
    get_weight = functools.partial(compat.dequantize_fp8, weight, scales, experts.block_size)
    return _multiply_dequantized(x, get_weight)


class _DequantizedProduct(torch.autograd.Function):
    """Computes `x @ weight.T`. Backward dequantizes again, so the graph stores no weight."""

    @staticmethod
    def forward(context: Any, x: Tensor, get_weight: Callable[[], Tensor]) -> Tensor:
        weight = get_weight()
        context.get_weight = get_weight
        context.term_count = get_term_count(x, weight)
        return _multiply_weight(x, weight.T, context.term_count).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _multiply_weight(gradient, context.get_weight(), context.term_count), None


_multiply_dequantized = hide_from_modes(_DequantizedProduct.apply, "dequantized_product")


def _multiply_weight(x: Tensor, weight: Tensor, term_count: int) -> Tensor:
    return multiply_split(x, weight, term_count) if term_count else x @ weight.to(x)
