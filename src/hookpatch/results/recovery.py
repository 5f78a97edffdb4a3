"""Recovery: an effect as a fraction of the gap between the clean and corrupted runs."""

from typing import Any

import numpy as np

_RELATIVE_TOLERANCE = 1e-5


def has_gap(gap: Any, clean: Any, corrupted: Any) -> Any:
    """Return whether `gap` exceeds the rounding error of the `clean` and `corrupted` scores."""
    return abs(gap) > _RELATIVE_TOLERANCE * float(np.maximum(abs(clean), abs(corrupted)).mean())


def compute_recovery(effect: Any, gap: Any, clean: Any, corrupted: Any) -> Any:
    """Return `effect / gap`, or NaN where there is no gap. 0 is no change; 1 is the source run."""
    return effect / (gap * np.where(has_gap(gap, clean, corrupted), 1, np.nan))
