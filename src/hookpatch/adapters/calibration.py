"""Calibrates a model's arithmetic against fully upcast weights, on the traced input.

A model can amplify rounding errors, as Pythia's attention does, so verifying the kernels is not
sufficient. This module compares the model's own logits. The comparison selects the number of terms
in a split product, and measures how much two correct runs can differ.
"""

import torch
from torch import Tensor

from hookpatch.adapters.arithmetic import use_arithmetic
from hookpatch.adapters.tolerance import (
    Tolerance,
    get_tolerance,
    is_within_tolerance,
    measure_relative_error,
)
from hookpatch.adapters.wrapper import Batch, ModelWrapper, get_logits
from hookpatch.backends import split_products
from hookpatch.backends.upcasting import HALF_DTYPES
from hookpatch.hooks.state import preserve_rng_state
from hookpatch.utils import compat

MAX_LOGIT_ERROR = 1e-3
"""The maximum logit error that float32 precision guarantees."""
_TERM_COUNTS = (2, 3)
# Two runs can differ by more than the error of each, and real inputs differ from the probe input.
_ERROR_MARGIN = 4


def calibrate_arithmetic(
    wrapper: ModelWrapper,
    batch: Batch,
    expected: Tensor,
    *,
    has_routers: bool,
    has_noisy_layers: bool,
) -> Tolerance:
    """Set `wrapper.term_count`, and return the tolerance for comparing two runs of the model.

    Args:
        expected: The logits of `batch` with every weight upcast.
        has_routers: Whether the model routes to experts. Rounding can change the routing.
        has_noisy_layers: Whether some quantized layers cannot be dequantized.
    """
    if wrapper.has_native_rounding:
        dtype = wrapper.weight_dtype if wrapper.weight_dtype in HALF_DTYPES else torch.bfloat16
        return _get_measured_tolerance(dtype, _compute_logits(wrapper, batch, None), expected)
    dtype = torch.bfloat16 if has_noisy_layers else wrapper.dtype
    if wrapper.precision == "native":
        return get_tolerance(dtype)
    wrapper.term_count = 0
    wrapper.split_failure_reason = None
    if not (weight_kinds := _find_split_weight_kinds(wrapper)):
        return get_tolerance(dtype)
    for term_count in _TERM_COUNTS:
        try:
            for device, weight_dtype in weight_kinds:
                split_products.verify_kernels(device, weight_dtype, term_count)
            actual = _compute_logits(wrapper, batch, term_count)
        except RuntimeError as error:
            if compat.is_out_of_memory(error):
                raise
            reason = f"raised {type(error).__name__}: {error}"
            break
        logit_error = _measure_logit_error(actual, expected, has_routers)
        if logit_error <= MAX_LOGIT_ERROR or is_within_tolerance(actual, expected, dtype):
            wrapper.term_count = term_count
            return _get_measured_tolerance(dtype, actual, expected, has_routers)
        reason = f"differ from float32 by {logit_error:.2g} logits"
    wrapper.split_failure_reason = (
        f"Split products on {wrapper.name} {reason}. Its weights are upcast instead, which is "
        "several times slower."
    )
    return get_tolerance(dtype)


def _find_split_weight_kinds(wrapper: ModelWrapper) -> set[tuple[torch.device, torch.dtype]]:
    """Return the `(device, dtype)` pairs of the weights that qualify for split products."""
    kinds = {(weight.device, weight.dtype) for weight in wrapper.module.parameters()}
    return {
        (device, dtype)
        for device, dtype in kinds
        if device.type in split_products.DEVICE_TYPES and dtype in HALF_DTYPES
    }


def _compute_logits(wrapper: ModelWrapper, batch: Batch, term_count: int | None) -> Tensor:
    with use_arithmetic(wrapper, term_count), preserve_rng_state(wrapper.device):
        return get_logits(wrapper(batch)).float()


def _measure_logit_error(actual: Tensor, expected: Tensor, has_routers: bool) -> float:
    """Return the maximum mean-centered logit error, or its median over tokens if `has_routers`."""
    errors = (actual - expected).where(expected.isfinite(), 0)
    if errors.shape[-1] > 1:
        errors = errors - errors.mean(-1, keepdim=True)
    token_errors = errors.abs().amax(-1).flatten()
    return float(token_errors.median() if has_routers else token_errors.max())


def _get_measured_tolerance(
    dtype: torch.dtype, actual: Tensor, expected: Tensor, use_median: bool = False
) -> Tolerance:
    """Return the tolerance of `dtype`, increased if needed to cover the measured error."""
    token_rows = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (actual, expected))
    errors = measure_relative_error(*token_rows)
    error = float(errors.median() if use_median else errors.square().mean().sqrt())
    default_tolerance = get_tolerance(dtype)
    return default_tolerance._replace(
        std_fraction=max(default_tolerance.std_fraction, _ERROR_MARGIN * error)
    )
