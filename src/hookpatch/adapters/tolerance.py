"""Tolerances for deciding whether two computations of a tensor are equal.

Errors are measured relative to the standard deviation of a row, not to its magnitude. GPT-2's
logits are near -100 and vary by about 3, so an error of a few percent of their magnitude would be
as large as the signal.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Tolerance(NamedTuple):
    """Error bounds, set to a few times the error caused by reordering a model's summations."""

    std_fraction: float
    """The allowed error as a fraction of a row's standard deviation."""
    mean_fraction: float
    """The allowed error as a fraction of a row's mean, as larger floats are spaced more widely."""


_TOLERANCES = {
    torch.float64: Tolerance(1e-6, 1e-8),  # Parts of such a model often compute in float32.
    torch.float32: Tolerance(5e-5, 2e-6),
    torch.float16: Tolerance(5e-3, 5e-4),
    torch.bfloat16: Tolerance(3e-2, 4e-3),
}
# In a shorter row, such as the logits of a few classes, the values may be close by chance.
_MIN_ELEMENTS_FOR_CENTERING = 16


def get_tolerance(dtype: torch.dtype | Tolerance) -> Tolerance:
    """Return the default tolerance of `dtype`. A `Tolerance` is returned unchanged."""
    if isinstance(dtype, Tolerance):
        return dtype
    return _TOLERANCES.get(dtype, _TOLERANCES[torch.bfloat16])


def compute_error_bounds(
    values: Tensor, tolerance: torch.dtype | Tolerance
) -> tuple[Tensor, Tensor]:
    """Return two bounds for each row: on the RMS of its centered error, and on its mean error."""
    limits = get_tolerance(tolerance)
    rows = _flatten_to_rows(values)
    offset = _compute_row_offset(rows)
    element_bound = (
        limits.std_fraction * _compute_row_rms(rows - offset[:, None])
        + limits.mean_fraction * offset.abs()
    )
    return element_bound, element_bound + limits.std_fraction * offset.abs()


def is_within_tolerance(
    actual: Tensor, expected: Tensor, tolerance: torch.dtype | Tolerance
) -> bool:
    """Whether each row of `actual` equals `expected` within `tolerance`, which may be a dtype."""
    if actual.shape != expected.shape:
        return False
    element_bound, shift_bound = compute_error_bounds(expected, tolerance)
    actual = _flatten_to_rows(actual)
    expected = _flatten_to_rows(expected)
    if not torch.equal(actual.isnan(), expected.isnan()):
        return False
    error = actual - expected
    shift = _compute_row_offset(error)
    return bool(
        (
            (_compute_row_rms(error - shift[:, None]) <= element_bound)
            & (shift.abs() <= shift_bound)
        ).all()
    )


def measure_relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    """Return each row's mean-centered RMS error as a fraction of its standard deviation."""
    expected = _flatten_to_rows(expected)
    error = _flatten_to_rows(actual) - expected
    std = _compute_row_rms(expected - _compute_row_offset(expected)[:, None])
    return (_compute_row_rms(error - _compute_row_offset(error)[:, None]) / std).nan_to_num(0, 0)


def _flatten_to_rows(values: Tensor) -> Tensor:
    """Return `values` as `[row, element]` in float64, with non-finite elements set to NaN."""
    rows = values.detach().cpu().double().reshape(len(values), -1)
    return rows.where(rows.isfinite(), torch.nan)


def _compute_row_offset(rows: Tensor) -> Tensor:
    return rows.nanmean(1).nan_to_num() * (rows.shape[1] >= _MIN_ELEMENTS_FOR_CENTERING)


def _compute_row_rms(rows: Tensor) -> Tensor:
    return rows.square().nanmean(1).sqrt().nan_to_num()
