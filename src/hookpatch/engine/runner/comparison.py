"""Compares an executor's values with the reference's, allowing for near-ties in MoE routers.

A large mixture of experts makes many thousands of routing decisions in one pass. Some are so close
that two correct passes select different experts, and then differ by far more than rounding error.
After a mismatch, the reference therefore runs again with every near-tie flipped. The mismatch is
accepted only if flipping changes the reference by a similar amount.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hookpatch.adapters.structure import ModelStructure
from hookpatch.engine.errors import VerificationError
from hookpatch.hooks.modes import FunctionMode

_TIE_MARGIN = 3  # The executor may have flipped any subset of the ties.


class Comparison(NamedTuple):
    actual: Tensor
    expected: Tensor
    is_close: bool
    message: str
    """Describes the mismatch, if there is one."""


def verify_comparisons(structure: ModelStructure, compare: Callable[[], list[Comparison]]) -> None:
    """Raise `VerificationError` on every rank if a result of `compare` fails on any rank.

    `compare` runs the reference, and may be called twice.
    """
    comparisons = compare()
    failures = [comparison for comparison in comparisons if not comparison.is_close]
    if _is_true_on_any_rank(structure, bool(failures)) and structure.has_routers:
        with _TieFlipper(structure.tolerance.std_fraction):
            pairs = zip(comparisons, compare(), strict=True)
        failures = [
            original
            for original, flipped in pairs
            if not _is_explained_by_ties(original, flipped.expected)
        ]
    if _is_true_on_any_rank(structure, bool(failures)):
        raise VerificationError(failures[0].message if failures else "on another rank")


def _is_true_on_any_rank(structure: ModelStructure, value: bool) -> bool:
    rank_group = structure.wrapper.rank_group
    return rank_group.is_true_on_any_rank(value) if rank_group else value


def _is_explained_by_ties(comparison: Comparison, with_flipped_ties: Tensor) -> bool:
    actual, expected, is_close, _ = comparison
    if is_close or actual.shape != expected.shape:
        return is_close
    error = (actual.to(expected) - expected).norm()
    return bool(error <= _TIE_MARGIN * (with_flipped_ties - expected).norm())


class _TieFlipper(FunctionMode):
    """Makes `topk` select entry `k + 1` instead of entry `k` where the two nearly tie."""

    def __init__(self, relative_gap: float) -> None:
        super().__init__()
        self.relative_gap = relative_gap

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        is_topk = getattr(func, "__name__", "") == "topk"
        return self._flip_ties(result, *args, **kwargs) if is_topk else result

    def _flip_ties(
        self, result: Any, scores: Tensor, k: int, dim: int = -1, largest: bool = True, **_: Any
    ) -> Any:
        if not (largest and 0 < k < scores.shape[dim] and scores.is_floating_point()):
            return result
        values, indices = scores.detach().topk(k + 1, dim)
        last_value, next_value = values.narrow(dim, k - 1, 2).split(1, dim)
        last_index, next_index = indices.narrow(dim, k - 1, 2).split(1, dim)
        is_tie = last_value - next_value < self.relative_gap * values.abs().amax(dim, keepdim=True)
        flipped = torch.where(is_tie & (result.indices == last_index), next_index, result.indices)
        return type(result)((scores.gather(dim, flipped), flipped))
