"""Runs a task on all sequences, and collects its output and the baseline scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookpatch.engine.executors.base import Executor
from hookpatch.engine.options import EXECUTOR_NAMES, Options
from hookpatch.engine.plan import Plan
from hookpatch.engine.runner import ranks
from hookpatch.engine.runner.checkpoint import ResultShard
from hookpatch.engine.runner.runner import Runner
from hookpatch.engine.runner.task import ProgressCallback, Task, TaskOutput


@dataclass
class TaskResult:
    """The first axis of each array indexes the sequences of the plan."""

    found: np.ndarray
    """The task's output under the key "found", either by sequence or summed over sequences."""
    target: np.ndarray
    other: np.ndarray | None
    clean_top: np.ndarray
    """The index of the clean run's highest logit."""
    answer_rank: np.ndarray
    """The number of clean logits above the answer's logit, or 0 if there is no answer."""
    rung: str
    """The name of the slowest executor that any microbatch ran on."""
    runner: Runner


def run_task(plan: Plan, options: Options, task: Task) -> TaskResult:
    """Run `task` on every sequence of `plan`, and also compute the baseline scores."""

    def run_with_baselines(
        executor: Executor, items: Sequence[int], advance: ProgressCallback
    ) -> TaskOutput:
        output = task.run_items(executor, items, advance)
        by_run = _convert_for_storage(output.by_sequence | _compute_baselines(executor))
        return TaskOutput(output.by_item, by_run, _convert_for_storage(output.totals))

    runner = Runner(plan, options, replace(task, run_items=run_with_baselines))
    arrays = runner.collect_results(lambda shards: _merge_shards(shards, len(plan)))
    if options.distributed:
        arrays = {
            name: ranks.sum_over_ranks(np.zeros_like(values) if runner.is_spare_rank else values)
            for name, values in sorted(arrays.items())
        }
    rung = EXECUTOR_NAMES[arrays.pop("rung").max()]
    return TaskResult(other=arrays.pop("other", None), **arrays, rung=rung, runner=runner)


def _compute_baselines(executor: Executor) -> dict[str, Tensor]:
    clean_logits = executor.readouts[executor.plan.clean_inputs].first_logits.flatten(1)
    runs = executor.microbatch.sequences
    scores = map(executor.get_baseline_scores, executor.plan.scored_inputs)
    return dict(zip(("target", "other"), scores, strict=False)) | {
        "clean_top": clean_logits.argmax(-1),
        "answer_rank": executor.scorer.compute_answer_ranks(clean_logits, runs),
        "rung": torch.full([len(runs)], EXECUTOR_NAMES.index(executor.name), device="cpu"),
    }


def _convert_for_storage(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    on_cpu = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
    return {name: t.double() if t.is_floating_point() else t for name, t in on_cpu.items()}


def _merge_shards(shards: Iterator[ResultShard], sequence_count: int) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    for shard in shards:
        for name, values in shard.by_sequence.items():
            if name not in arrays:
                arrays[name] = np.zeros((sequence_count, *values.shape[1:]), values.numpy().dtype)
            arrays[name][shard.sequences] = values.numpy()
        for name, values in shard.totals.items():
            arrays[name] = arrays.get(name, 0) + values.numpy()
    return arrays
