"""Records the activations at resolved sites over a dataset."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from hookpatch.adapters.arithmetic import analysis_mode
from hookpatch.adapters.kernels import use_fast_kernels
from hookpatch.engine.budget import Budget
from hookpatch.engine.executors.base import Executor
from hookpatch.engine.executors.dense import ReferenceExecutor
from hookpatch.engine.options import Options
from hookpatch.engine.plan import Microbatch, Plan
from hookpatch.engine.runner.checkpoint import ResultShard
from hookpatch.engine.runner.runner import Runner
from hookpatch.engine.runner.task import ProgressCallback, Task, TaskOutput


def record_activations[Result](
    plan: Plan,
    options: Options,
    collect: Callable[[Iterator[ResultShard]], Result],
    keep: Callable[[Executor], dict[Any, Tensor]] | None = None,
    settings: Any = None,
) -> Result:
    """Pass the recorded activations to `collect` as result shards, and return its result.

    A shard's `by_sequence` maps each resolved site to `[sequence, pos, ...]`. Values past the end
    of a sequence are undefined. `keep` can derive other tensors from the executor's activation
    store. With a checkpoint, its keys must be strings, and `settings` must identify what it
    computes. `collect` may be called again, and must then start from scratch.
    """

    def read_activations(
        executor: Executor, items: Sequence[int], advance: ProgressCallback
    ) -> TaskOutput:
        return TaskOutput(by_sequence=keep(executor) if keep else executor.target_activations)

    return Runner(
        plan, options, Task("reading", read_activations, settings=settings)
    ).collect_results(collect)


def run_reference(plan: Plan, run: int) -> Executor:
    """Run one sequence on the reference executor, to verify an optimized result against it."""
    with analysis_mode(plan.structure.wrapper), use_fast_kernels(plan.structure.wrapper):
        return ReferenceExecutor(
            Microbatch(plan, [run]), Budget.create_for_model(plan.structure, None)
        )
