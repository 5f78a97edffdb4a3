"""`StepState`: the saved state of an iterative task, such as training or a search."""

from typing import Any

from torch import Tensor

from hookpatch.adapters.arithmetic import analysis_mode
from hookpatch.adapters.output_sample import is_same_sample
from hookpatch.engine.budget import Budget, MemoryDemand
from hookpatch.engine.executors.dense import ReferenceExecutor
from hookpatch.engine.options import Options
from hookpatch.engine.plan import Microbatch, Plan
from hookpatch.engine.runner import ranks
from hookpatch.engine.runner.runner import open_checkpoint, sample_baseline_output


class StepState:
    """Reads and writes named tensors in the checkpoint of `options`, if that has one."""

    def __init__(self, plan: Plan, options: Options, settings: Any) -> None:
        self._plan = plan
        self._is_distributed = options.distributed
        self._checkpoint = open_checkpoint(plan, options, settings)
        if self._checkpoint:
            budget = Budget.create_for_model(plan.structure, None, MemoryDemand())
            with analysis_mode(plan.structure.wrapper):
                self._output_sample = sample_baseline_output(
                    ReferenceExecutor(Microbatch(plan, plan.sequences[:1]), budget)
                )

    def read_tensors(self) -> dict[str, Tensor]:
        """Return the saved tensors, or `{}` if the model no longer matches their output sample."""
        if not self._checkpoint:
            return {}
        structure = self._plan.structure
        tensors, stored_sample = self._checkpoint.read_state() or ({}, self._output_sample)
        if not is_same_sample(
            structure.wrapper, stored_sample, self._output_sample, structure.tolerance
        ):
            tensors = {}
        # Ranks that start from different states would deadlock.
        if self._is_distributed and not all(ranks.gather_integers(len(tensors))):
            return {}
        return tensors

    def save_tensors(self, tensors: dict[str, Tensor]) -> None:
        if self._checkpoint:
            self._checkpoint.save_state(tensors, self._output_sample)
