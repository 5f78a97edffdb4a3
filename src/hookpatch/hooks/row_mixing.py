"""Detects a user's function whose result for one row depends on the other rows of its batch.

The engine batches examples and cells arbitrarily, so the result of such a function is undefined.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hookpatch.errors import InputError
from hookpatch.hooks.state import preserve_rng_state, set_grad_mode
from hookpatch.hooks.undo_log import cache_per_call

_RELATIVE_TOLERANCE = 1e-4
_MAX_PROBE_ELEMENTS = 2**24
_MAX_HALF_ROW_COUNT = 8  # A random shuffle of 16 rows rarely keeps each row in its own half.


def validate_row_independence(
    function: Any, run_batch: Callable[[Tensor], Tensor], row: Tensor, description: str
) -> None:
    """Raise `InputError` if `function` mixes rows. Each function is tested once in a public call.

    Args:
        run_batch: Applies `function` to a batch of rows.
        row: A real input of `run_batch`, with a first axis of length 1.
        description: The name of the function in the error message.
    """
    validated = _get_validated_functions(None)
    if id(function) in validated:
        return
    if _has_row_dependence(run_batch, row.detach()):
        raise InputError(
            f"{description} mixes examples: its result for one row depends on the other rows. An "
            "analysis batches rows arbitrarily, so the function must treat each row independently. "
            "Reduce with dim=-1, and compute any statistic of the dataset beforehand, as with "
            "hp.capture(...).mean(site)."
        )
    validated[id(function)] = function


@cache_per_call
def _get_validated_functions(_: None) -> dict[int, Any]:
    return {}


def _has_row_dependence(run_batch: Callable[[Tensor], Tensor], row: Tensor) -> bool:
    other_row = 3 * row + 1 if row.is_floating_point() else torch.zeros_like(row)

    half_count = max(1, min(_MAX_HALF_ROW_COUNT, _MAX_PROBE_ELEMENTS // (1 + row.numel())))

    def run_halves(first: Tensor, second: Tensor) -> Tensor:
        with preserve_rng_state(row.device), set_grad_mode(False):
            return run_batch(torch.cat([first] * half_count + [second] * half_count))

    try:
        expected = run_halves(row, row)
        first_half = run_halves(row, other_row)[:half_count]
        actual = torch.cat([first_half, run_halves(other_row, row)[half_count:]])
        # A function with a private random generator differs between any two calls, so allow it.
        return not _is_close(actual, expected) and _is_close(run_halves(row, row), expected)
    except Exception:  # It rejects the probe batch. The real call reports any relevant error.
        return False


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    tolerance = _RELATIVE_TOLERANCE * float(expected.float().nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(actual.float(), expected.float(), 0, tolerance, equal_nan=True)
