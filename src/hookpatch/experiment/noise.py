"""Estimates the noise floor of a sweep that runs at a lower precision than float32."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hookpatch.engine import Cell
from hookpatch.hooks.edits import Edit, TokenIndices

_PROBE_COUNT = 8
_PERTURBATION_SIZE = 2**-8
"""About one quantization step of an 8-bit number, or one rounding step of bfloat16."""


def build_noise_probes(cells: Sequence[Cell]) -> list[Cell]:
    """Return pairs of cells that scale a sample of the sites in `cells` slightly up and down.

    In exact arithmetic the two effects cancel to first order, so their sum measures rounding error.
    """
    resolved_sites = sorted(
        {edit.resolved_site.base_site for cell in cells for edit in cell.edits},
        key=lambda site: site.trace_order,
    )
    sampled_sites = (
        resolved_sites[i * len(resolved_sites) // (2 * _PROBE_COUNT)]
        for i in range(_PROBE_COUNT)
        if resolved_sites
    )
    return [
        Cell(
            (
                Edit(
                    resolved_site,
                    _ScalePerturbation(1 + sign * _PERTURBATION_SIZE * (1 + i / _PROBE_COUNT)),
                ),
            )
        )
        for i, resolved_site in enumerate(sampled_sites)
        for sign in (1, -1)
    ]


class _ScalePerturbation:
    def __init__(self, factor: float) -> None:
        self.factor = factor

    def __call__(self, activation: Tensor, tokens: TokenIndices) -> Tensor:
        if not activation.is_floating_point():
            return activation
        # Scale only every second element: a norm or a quantizer would cancel a uniform scale.
        odd_mask = torch.arange(activation.shape[-1], device=activation.device) % 2
        return activation * (1 + (self.factor - 1) * odd_mask)


def estimate_noise_floor(effects: np.ndarray) -> float:
    """Return the mean absolute effect of rounding alone, from `[example, probe]` `effects`.

    If the scorer returns several values along a last axis, the first of them is the metric.
    """
    effects = effects.reshape(*effects.shape[:2], -1)[..., 0]
    rounding_errors = abs(effects[:, ::2] + effects[:, 1::2]).mean(0)
    return float(np.nan_to_num(rounding_errors).max(initial=0))
