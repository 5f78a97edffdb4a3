"""`SearchCache`: the completed evaluations of a search, saved in a checkpoint."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from hookpatch.engine.options import Options
from hookpatch.engine.plan import Plan
from hookpatch.engine.runner.fingerprint import compute_digest
from hookpatch.engine.runner.step_state import StepState


class SearchCache:
    """Memoizes search evaluations on disk, so that a restarted search skips completed ones."""

    def __init__(self, plan: Plan, options: Options, settings: Any) -> None:
        self._state = StepState(plan, options, settings)
        self._results = self._state.read_tensors()

    def get_or_compute(self, query: Any, compute: Callable[[], Any]) -> np.ndarray:
        """Return the cached result for `query`, calling `compute` if there is none."""
        key = compute_digest(query)
        if key not in self._results:
            self._results[key] = torch.from_numpy(np.array(compute()))
            self._state.save_tensors(self._results)
        return self._results[key].numpy()
