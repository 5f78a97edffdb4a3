"""`Runner`: runs a task on a plan, one microbatch at a time.

It stays within the memory budget, divides sequences among ranks, resumes from a checkpoint, and
uses the fastest executor that passes verification.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from hookpatch.adapters.arithmetic import analysis_mode
from hookpatch.adapters.output_sample import is_same_sample, take_output_sample
from hookpatch.engine.budget import Budget
from hookpatch.engine.errors import VerificationError, can_fall_back
from hookpatch.engine.executors.base import Executor
from hookpatch.engine.executors.dense import ReferenceExecutor
from hookpatch.engine.options import EXECUTOR_NAMES, Options
from hookpatch.engine.plan import Microbatch, Plan
from hookpatch.engine.runner import fingerprint, ranks
from hookpatch.engine.runner.checkpoint import Checkpoint, ResultShard
from hookpatch.engine.runner.fallback_chain import FallbackChain, should_optimize
from hookpatch.engine.runner.microbatches import (
    group_compatible_sequences,
    run_in_batches,
    sort_longest_first,
)
from hookpatch.engine.runner.task import Task
from hookpatch.engine.runner.verification import Verifier, validate_determinism
from hookpatch.utils.provenance import report_fallback


class Runner:
    def __init__(self, plan: Plan, options: Options, task: Task) -> None:
        self.plan = plan
        self.options = options
        self.task = task
        ranks.validate_same_plan(plan, options, task.settings)
        self.budget = Budget.create_for_model(plan.structure, options.batch_size, task.memory)
        self.budget = self.budget.reserve_latent_memory(plan)
        self.rank, world_size = ranks.join_process_group() if options.distributed else (0, 1)
        sequences = sort_longest_first(plan, plan.sequences, self.budget)
        # A rank without a sequence repeats one, to learn the shapes of the zeros it contributes.
        self.sequences = sequences[self.rank :: world_size] or sequences[:1]
        self.is_spare_rank = self.rank >= len(sequences)
        self.checkpoint = open_checkpoint(plan, options, task.settings)
        is_large = should_optimize(plan, self.sequences, self.budget, task)
        with analysis_mode(plan.structure.wrapper):
            self.fallback_chain = FallbackChain(
                plan, options.rung or (EXECUTOR_NAMES[0] if is_large else "plain")
            )
        self._rejected_executor_count = 0
        """The number of leading entries of `EXECUTOR_NAMES` that verification has ruled out."""

    def collect_results[Result](self, collect: Callable[[Iterator[ResultShard]], Result]) -> Result:
        """Return the result of `collect` on all shards. It restarts after a failed verification."""
        result = self._collect_verified_results(collect)
        # A verification failure on one rank also invalidates the results of the other ranks.
        while (
            self.options.distributed
            and len(set(rejected_counts := ranks.gather_integers(self._rejected_executor_count)))
            > 1
        ):
            if self._rejected_executor_count < max(rejected_counts):
                self._reject_executors(max(rejected_counts))
                while EXECUTOR_NAMES.index(self.fallback_chain.current.name) < max(rejected_counts):
                    self.fallback_chain.fall_back(VerificationError("on another rank"))
                result = self._collect_verified_results(collect)
        # Only now is it certain that each failure was caused by an executor, not the user's input.
        for message in self.fallback_chain.failures.values():
            report_fallback(message)
        return result

    def _collect_verified_results[Result](
        self, collect: Callable[[Iterator[ResultShard]], Result]
    ) -> Result:
        step_count = len(self.sequences) * max(1, self.task.item_count)
        while True:
            try:
                with self.options.create_progress_bar(
                    self.task.label, step_count, "run", hidden=self.rank > 0
                ) as progress_bar:
                    return collect(self._generate_shards(progress_bar))
            except VerificationError as reason:
                self._reject_executors(EXECUTOR_NAMES.index(self.fallback_chain.current.name) + 1)
                self.fallback_chain.fall_back(reason)

    def _reject_executors(self, executor_count: int) -> None:
        """Discard all shards of the fastest `executor_count` executors.

        Only a sample of their results was verified, so none can be trusted.
        """
        self._rejected_executor_count = executor_count
        if self.checkpoint:
            self.checkpoint.discard_shards(
                set(self.sequences), lambda shard: shard.executor_index < executor_count
            )

    def _generate_shards(self, progress_bar: Any) -> Iterator[ResultShard]:
        """Yield a result shard for each microbatch, those from the checkpoint first."""
        pending = set(self.sequences)
        if self.checkpoint:
            yield from self.checkpoint.load_valid_shards(pending, self._is_valid_shard)
        while pending:
            for shard in self._compute_shards(pending, progress_bar):
                pending.difference_update(shard.sequences.tolist())
                if self.checkpoint and not self.is_spare_rank:
                    self.checkpoint.save_shard(shard)
                yield shard

    def _compute_shards(self, pending: set[int], progress_bar: Any) -> Iterator[ResultShard]:
        """Yield new shards. After an exception, fall back to the next executor and stop."""
        plan = self.plan
        task = self.task
        config = self.fallback_chain.current
        verifier = Verifier(plan, task, len(pending))
        step_count = max(1, task.item_count)

        def report_progress(sequences: int, fraction: float) -> None:
            progress_bar.update(int(fraction * sequences * step_count))

        def compute_shard(sequences: list[int], budget: Budget) -> ResultShard:
            progress_bar.update((len(self.sequences) - len(pending)) * step_count - progress_bar.n)
            with analysis_mode(plan.structure.wrapper), config.enable_kernels(plan):
                executor = config.create_executor(Microbatch(plan, sequences), budget)
                if config.is_reference:
                    validate_determinism(executor)
                output = task.run_items(
                    executor,
                    range(task.item_count),
                    functools.partial(report_progress, len(sequences)),
                )
                if not config.is_reference:
                    verifier.verify_microbatch(executor, output)
            progress_bar.update(
                (len(self.sequences) - len(pending) + len(sequences)) * step_count - progress_bar.n
            )
            first_sequence_outputs = sample_baseline_output(executor), output.copy_row(0)
            return ResultShard(
                executor.microbatch.sequences,
                output.by_sequence,
                output.totals,
                EXECUTOR_NAMES.index(executor.name),
                *first_sequence_outputs,
            )

        sequence_lists = group_compatible_sequences(
            plan, sorted(pending), self.budget, config.mixes_lengths
        )
        try:
            yield from run_in_batches(
                sequence_lists, self.budget, self._get_microbatch_size, compute_shard
            )
        except Exception as reason:
            is_final = config.is_reference or not can_fall_back(plan.structure, reason)
            if is_final or isinstance(reason, VerificationError):
                raise
            # An error in the user's input is raised again by the reference executor.
            self.fallback_chain.fall_back(reason)

    def _get_microbatch_size(self, budget: Budget, sequence: int) -> int:
        return budget.get_microbatch_size(self.plan, sequence)

    @contextmanager
    def retain_executors(self, sequences: Sequence[int] | None = None) -> Iterator[list[Executor]]:
        """Yield an executor for each microbatch, to run the same examples many times.

        All of them stay in memory. They are of the type that has passed verification so far, so
        call `collect_results` first.
        """
        plan = self.plan
        config = self.fallback_chain.current

        def create_executor(sequences: list[int], budget: Budget) -> Executor:
            return config.create_executor(Microbatch(plan, sequences), budget)

        sequences = self.sequences if sequences is None else sequences
        sequence_lists = group_compatible_sequences(
            plan, sequences, self.budget, config.mixes_lengths
        )
        with analysis_mode(plan.structure.wrapper), config.enable_kernels(plan):
            yield list(
                run_in_batches(
                    sequence_lists, self.budget, self._get_microbatch_size, create_executor
                )
            )

    def _is_valid_shard(self, shard: ResultShard) -> bool:
        """Whether `shard` is from an allowed executor, and its first sequence is reproducible.

        The digest already distinguishes different tasks. This detects changes that it cannot cover.
        """
        if shard.executor_index < EXECUTOR_NAMES.index(self.options.rung or EXECUTOR_NAMES[0]):
            return False
        wrapper = self.plan.structure.wrapper
        with analysis_mode(wrapper):
            reference = ReferenceExecutor(Microbatch(self.plan, shard.sequences[:1]), self.budget)
            tolerance = self.plan.structure.tolerance
            is_same = is_same_sample(
                wrapper, shard.output_sample, sample_baseline_output(reference), tolerance
            )
            return is_same and Verifier(self.plan, self.task).can_reproduce(
                reference, shard.by_item
            )


def open_checkpoint(plan: Plan, options: Options, settings: Any) -> Checkpoint | None:
    if options.checkpoint is None and not options.distributed:
        return None
    wrapper = plan.structure.wrapper
    weights_digest = fingerprint.digest_weights(wrapper)
    digest = fingerprint.compute_digest(
        weights_digest, wrapper.precision, fingerprint.describe_plan(plan), settings
    )
    if options.distributed:
        ranks.validate_same_digest(digest)  # Hooks and settings may name each rank's own device.
    if options.checkpoint is None:
        return None
    digest = fingerprint.compute_digest(digest, fingerprint.digest_code(wrapper))
    return Checkpoint(options.checkpoint, digest, wrapper.rank_group)


def sample_baseline_output(executor: Executor) -> Tensor:
    """Return a sample of the baseline outputs of the first sequence, on each of the inputs."""
    return take_output_sample(output[-1] for output in executor.get_baseline_outputs(0)[-2:])
