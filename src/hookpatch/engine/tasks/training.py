"""Trains one tensor with Adam, through patched forward passes on the fastest executor.

Each step uses a small batch of examples. A batch's baseline passes cost as much as the step, so a
few batches are cached at a time, and each is used for several steps. Memory use therefore does not
grow with the dataset. The batches depend only on the seed, and not on `batch_size`.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookpatch.engine.budget import MemoryDemand
from hookpatch.engine.executors.base import Executor
from hookpatch.engine.executors.passes import Pass
from hookpatch.engine.options import Options
from hookpatch.engine.plan import Plan
from hookpatch.engine.runner import ranks
from hookpatch.engine.runner.microbatches import sort_longest_first
from hookpatch.engine.runner.runner import Runner
from hookpatch.engine.runner.step_state import StepState
from hookpatch.engine.runner.task import ProgressCallback, Task, TaskOutput
from hookpatch.engine.tasks.gradient_paths import GradientTracker
from hookpatch.engine.tasks.gradients import compute_gradients
from hookpatch.errors import InputError
from hookpatch.hooks.state import set_grad_mode
from hookpatch.inputs.examples import group_indices

_CACHED_BATCH_COUNT = 6
_STEPS_PER_BATCH = 3
_ADAM_EPSILON = 1e-12  # Adam's default would make the step size depend on the scale of the metric.

type TrainingBatch = dict[int, int]
"""Maps each sequence of a step to the index of its example within the batch."""


@dataclass(frozen=True)
class TrainingConfig:
    label: str
    initial_parameter: Tensor
    steps: int
    examples_per_step: int
    learning_rate: float
    """The learning rate of the first step. It decays linearly."""
    seed: int
    compute_value: Callable[[Tensor, int], Tensor]
    """Computes the tensor that a step's passes use, from the parameter and the step index."""
    open_passes: Callable[[Executor, Tensor, list[int]], Iterator[Pass]]
    """Opens the passes that use that tensor. The list holds each sequence's index in the batch."""
    compute_loss: Callable[[Executor, np.ndarray, Tensor], Tensor]
    """Computes each row's loss from its sequence index in the microbatch and its score."""
    settings: Any
    """Any other values that the result depends on."""
    memory: MemoryDemand


def train_parameter(plan: Plan, options: Options, training: TrainingConfig) -> Tensor:
    """Return the parameter after all steps."""
    batches = _iterate_batches(plan, training)
    hyperparameters = [
        training.initial_parameter,
        training.steps,
        training.examples_per_step,
        training.seed,
    ]
    state = StepState(
        plan, options, [training.label, *hyperparameters, training.learning_rate, training.settings]
    )
    rank, world_size = ranks.join_process_group() if options.distributed else (0, 1)
    trainer = _Trainer(training, state.read_tensors(), is_shared=world_size > 1)
    runner = _build_verified_runner(plan, options, training, next(_iterate_batches(plan, training)))
    with options.create_progress_bar(
        training.label, training.steps, "step", hidden=rank > 0
    ) as bar:
        for first_step in range(0, training.steps, _CACHED_BATCH_COUNT * _STEPS_PER_BATCH):
            steps = range(
                first_step, min(first_step + _CACHED_BATCH_COUNT * _STEPS_PER_BATCH, training.steps)
            )
            cached_batches = list(itertools.islice(batches, min(_CACHED_BATCH_COUNT, len(steps))))
            if first_step < trainer.completed_steps:
                bar.update(len(steps))
                continue
            with ExitStack() as stack:
                rank_sequences = (list(batch)[rank::world_size] for batch in cached_batches)
                executors = [
                    stack.enter_context(runner.retain_executors(runs)) for runs in rank_sequences
                ]
                for _, i in zip(steps, itertools.cycle(range(len(cached_batches)))):
                    trainer.run_step(executors[i], cached_batches[i])
                    bar.update()
            del executors
            if rank == 0:
                state.save_tensors(trainer.get_state())
    return trainer.parameter.detach()


def _iterate_batches(plan: Plan, training: TrainingConfig) -> Iterator[TrainingBatch]:
    """Yield batches indefinitely, reshuffling the examples for each epoch."""
    assert plan.scorer is not None
    runs = np.array(plan.sequences)
    sequence_specs = plan.scorer.runs
    examples = [
        runs[indices]
        for indices in group_indices(
            sequence_specs[run][0] if sequence_specs else run for run in runs
        )
    ]
    rng = np.random.default_rng(training.seed)
    batch_size = training.examples_per_step
    while True:
        order = rng.permutation(len(examples))
        for start in range(0, max(1, len(order) - batch_size + 1), batch_size):
            selected = enumerate(order[start : start + batch_size])
            yield {int(run): batch_index for batch_index, i in selected for run in examples[i]}


def _build_verified_runner(
    plan: Plan, options: Options, training: TrainingConfig, batch: TrainingBatch
) -> Runner:
    """Return a runner whose executor is verified against the reference on the first step."""

    def run_trial_step(
        executor: Executor, items: Sequence[int], advance: ProgressCallback
    ) -> TaskOutput:
        value = training.compute_value(training.initial_parameter, 0).detach().requires_grad_()
        batch_indices = [batch.get(run, 0) for run in executor.microbatch.sequences]
        totals = executor.get_baseline_scores().clone()
        counts = np.ones(len(batch_indices))
        for runs, scores in _score_passes(
            training, executor, value, batch_indices, GradientTracker(executor.structure)
        ):
            torch.autograd.grad(scores.sum(), value)
            totals.index_add_(0, torch.from_numpy(runs).to(totals.device), scores.detach())
            np.add.at(counts, runs, 1)
        return TaskOutput((totals / torch.from_numpy(counts).to(totals))[:, None])

    task = Task(training.label, run_trial_step, 1, memory=training.memory, shares_passes=False)
    trial_options = replace(options.derive_preliminary_options(), rung=options.rung or "tokens")
    runner = Runner(plan, trial_options, task)
    by_length = sort_longest_first(plan, plan.sequences, runner.budget)
    runner.sequences = sort_longest_first(
        plan, {*batch, by_length[0], by_length[-1]}, runner.budget
    )
    runner.collect_results(list)
    return runner


def _score_passes(
    training: TrainingConfig,
    executor: Executor,
    value: Tensor,
    batch_indices: list[int],
    tracker: GradientTracker | None = None,
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Yield the sequence indices and scores of each pass. Gradients stay enabled between yields."""
    # The tracker must see the edits being computed from `value`, before their pass is opened.
    with set_grad_mode(True), tracker or nullcontext():
        for forward_pass in training.open_passes(executor, value, batch_indices):
            with forward_pass:
                logit_chunks = list(forward_pass.compute_logits())
            if tracker:
                tracker.validate_gradient_paths(logit_chunks)
            scores = executor.score_rows(forward_pass.sequences, logit_chunks)
            if not scores.requires_grad:
                raise InputError(
                    f"The metric {executor.scorer.name} has no gradient, which training requires."
                )
            yield forward_pass.sequences, scores


class _Trainer:
    def __init__(self, training: TrainingConfig, saved: dict[str, Tensor], is_shared: bool) -> None:
        self.training = training
        self.is_distributed = is_shared
        start = training.initial_parameter
        self.parameter = (saved.pop("parameter").to(start) if saved else start).clone()
        self.optimizer = torch.optim.Adam([self.parameter.requires_grad_()], eps=_ADAM_EPSILON)
        self.completed_steps = int(saved["step"]) if saved else 0
        if saved:
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": {0: saved}})

    def get_state(self) -> dict[str, Tensor]:
        return {"parameter": self.parameter.detach(), **self.optimizer.state[self.parameter]}

    def run_step(self, executors: list[Executor], batch: TrainingBatch) -> None:
        training = self.training
        with set_grad_mode(True):
            value = training.compute_value(self.parameter, self.completed_steps)
        leaf = value.detach().requires_grad_()
        gradient = torch.zeros_like(value)
        for executor in executors:
            batch_indices = [batch[run] for run in executor.microbatch.sequences]
            for runs, scores in _score_passes(training, executor, leaf, batch_indices):
                loss = training.compute_loss(executor, runs, scores).sum()
                gradient += compute_gradients(executor, loss, [leaf])[0]
        [gradient] = torch.autograd.grad(value, self.parameter, gradient)
        if self.is_distributed:
            gradient = torch.from_numpy(ranks.sum_over_ranks(gradient.cpu().numpy())).to(gradient)
        if not gradient.isfinite().all():
            raise InputError(
                "The metric or its gradient is NaN or infinite, so nothing is learned."
            )
        self.parameter.grad = gradient
        self.optimizer.param_groups[0]["lr"] = training.learning_rate * (
            1 - self.completed_steps / training.steps
        )
        self.optimizer.step()
        self.completed_steps += 1
