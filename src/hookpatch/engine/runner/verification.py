"""Verification: recomputes a sample of a call's results with plain hooks.

An optimization can be correct on a synthetic input and wrong on real inputs, where passes are
longer and examples differ, so only real inputs are used. A full check takes the sequence with the
largest effect and the sequence that differs most from it in length. For each, it compares the
baseline logits of both inputs, and a few items, including the one with the largest effect.

Checks run after the 1st, 8th and 64th microbatch and so on, to fail early, and again at the end.
Plain hooks skip nothing, so with a long shared prefix a full check may cost as much as the task.
Checks then shrink to fit a token allowance, but one item of one sequence is always checked.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hookpatch.adapters.tolerance import compute_error_bounds, is_within_tolerance
from hookpatch.engine.budget import PASS_OVERHEAD_TOKENS, Budget
from hookpatch.engine.errors import VerificationError
from hookpatch.engine.executors.base import Executor
from hookpatch.engine.executors.dense import BatchedExecutor, ReferenceExecutor
from hookpatch.engine.plan import Microbatch, Plan, PlanInputs
from hookpatch.engine.runner.comparison import Comparison, verify_comparisons
from hookpatch.engine.runner.microbatches import group_compatible_sequences
from hookpatch.engine.runner.task import Task, TaskOutput
from hookpatch.errors import InputError
from hookpatch.metrics.scorer import upcast_logits

_CHECK_INTERVAL_FACTOR = 8
_ALLOWED_FRACTION = 0.15  # Of the tokens that the executor computes.
_MIN_ALLOWED_MULTIPLICATIONS = 1e10  # A tenth of a second on a CPU.
_NOISE_SAMPLE_COUNT = 4
_ERROR_MARGIN = 4  # The allowed error, as a multiple of the estimated rounding error.


@dataclass
class _SequenceSample:
    """An executor's outputs for one sequence."""

    sequence: int
    baseline_outputs: list[Tensor]
    by_item: Tensor
    effects: np.ndarray
    """The magnitude of each item's effect."""

    @property
    def max_effect(self) -> float:
        return self.effects.max(initial=0)


class Verifier:
    """Checks the microbatches of one executor, and raises `VerificationError` on a mismatch."""

    def __init__(self, plan: Plan, task: Task, sequence_count: int = 1) -> None:
        """`sequence_count` is the total number of sequences that the executor will run."""
        self.plan = plan
        self.task = task
        self._sequence_count = sequence_count
        self._completed_sequence_count = 0
        self._computed_tokens = 0.0
        self._checked_tokens = 0.0
        self._random = np.random.default_rng(0)
        self._microbatch_count = 0
        self._next_check_at = 1
        self._max_effect_sample: _SequenceSample | None = None
        self._checked_sequences: set[int] = set()

    def verify_microbatch(self, executor: Executor, output: TaskOutput) -> None:
        """Record a completed microbatch, and verify a sample of results if a check is due."""
        effects = self._compute_effects(executor, output)
        row = int(effects.max(1, initial=0).argmax())
        if (
            self._max_effect_sample is None
            or effects[row].max(initial=0) > self._max_effect_sample.max_effect
        ):
            self._max_effect_sample = _create_sample(executor, output, effects, row)
        self._microbatch_count += 1
        self._completed_sequence_count += len(executor.microbatch)
        self._computed_tokens += executor.computed_tokens
        is_last = self._completed_sequence_count >= self._sequence_count
        if self._microbatch_count == self._next_check_at or is_last:
            self._next_check_at *= _CHECK_INTERVAL_FACTOR
            dissimilar = _create_sample(
                executor,
                output,
                effects,
                self._find_dissimilar_row(self._max_effect_sample.sequence, executor),
            )
            samples = {
                sample.sequence: sample
                for sample in (self._max_effect_sample, dissimilar)
                if sample.sequence not in self._checked_sequences
            }
            sequences, item_count = self._fit_to_allowance(list(samples), executor.budget, is_last)
            # Packed and batched execution are independent, so batching may save reference passes.
            reference = BatchedExecutor if executor.name == "tokens" else ReferenceExecutor
            self._verify_samples(
                {sequence: samples[sequence] for sequence in sequences},
                item_count,
                reference,
                executor.budget,
            )

    def _fit_to_allowance(
        self, sequences: list[int], budget: Budget, is_last: bool
    ) -> tuple[list[int], int]:
        """Return which `sequences` to check and how many items of each, and record that cost."""
        expected_tokens = (
            self._computed_tokens * self._sequence_count / self._completed_sequence_count
        )
        # An early check leaves half of the allowance for the final check.
        allowance = _ALLOWED_FRACTION * expected_tokens * (1 if is_last else 0.5)
        minimum = _MIN_ALLOWED_MULTIPLICATIONS / self.plan.structure.weight_count
        remaining = max(allowance, minimum) - self._checked_tokens
        lengths = [
            budget.count_positions(self.plan.target.examples, sequence) for sequence in sequences
        ]
        max_items = self.task.verified_item_count
        min_items = min(1, self.task.item_count)
        sizes = (2, max_items), (2, min_items), (1, max_items), (1, min_items)
        for size in sizes:
            sequence_count, item_count = size
            checked_lengths = lengths[:sequence_count]
            input_count = len(self.plan.all_inputs)
            pass_count = len(set(checked_lengths)) * (input_count + bool(item_count))
            cost = (
                sum(checked_lengths) * (input_count + item_count)
                + PASS_OVERHEAD_TOKENS * pass_count
            )
            if cost <= remaining or (size == sizes[-1] and not self._checked_sequences):
                self._checked_tokens += cost
                return sequences[:sequence_count], item_count
        return [], 0

    def can_reproduce(self, reference: Executor, by_item: Tensor) -> bool:
        """Whether `reference` reproduces a sample of `by_item`, saved for its only sequence."""
        output = TaskOutput(
            by_item[None].to(reference.structure.wrapper.device) if self.task.item_count else None
        )
        self._max_effect_sample = _create_sample(
            reference, output, self._compute_effects(reference, output), 0
        )
        samples = [self._max_effect_sample]
        items = self._select_items(samples, self.task.verified_item_count)
        check = functools.partial(self._compare_items, reference, samples, items)
        try:
            verify_comparisons(reference.structure, check)
        except VerificationError:
            return False
        return True

    def _compute_effects(self, executor: Executor, output: TaskOutput) -> np.ndarray:
        """Return the magnitude of each effect, `[sequence, item]`."""
        if output.by_item is None:
            return np.zeros((len(executor.microbatch), 0))
        values = output.by_item.detach()
        if not self.task.is_estimate:
            values = values - executor.get_baseline_scores()[:, None].to(values.device)
        sizes = values.abs().nan_to_num(0, 0).cpu().double().numpy()
        return sizes.max(tuple(range(2, sizes.ndim)), initial=0)

    def _find_dissimilar_row(self, sequence: int, executor: Executor) -> int:
        """Return the row whose length differs most from that of `sequence`; on ties, the last."""
        examples = self.plan.target.examples
        sequences = executor.microbatch.sequences

        def get_distance(row: int) -> tuple[int, bool, int]:
            lengths = [
                executor.budget.count_positions(examples, index)
                for index in (sequence, sequences[row])
            ]
            return abs(lengths[0] - lengths[1]), sequences[row] != sequence, row

        return max(range(len(sequences)), key=get_distance)

    def _verify_samples(
        self,
        samples: dict[int, _SequenceSample],
        item_count: int,
        executor_class: type[BatchedExecutor],
        budget: Budget,
    ) -> None:
        for sequences in group_compatible_sequences(self.plan, samples, budget, mix_lengths=False):
            for batch in (
                [sequences]
                if budget.get_microbatch_size(self.plan, sequences[0]) > 1
                else np.c_[sequences]
            ):
                batch_samples = [samples[sequence] for sequence in batch]
                make_reference = functools.partial(
                    executor_class, Microbatch(self.plan, batch), budget
                )
                items = self._select_items(batch_samples, item_count)
                check = functools.partial(
                    self._compare_samples, make_reference, batch_samples, items
                )
                verify_comparisons(self.plan.structure, check)
        self._checked_sequences.update(samples)

    def _compare_samples(
        self,
        make_reference: Callable[[], Executor],
        samples: list[_SequenceSample],
        items: list[int],
    ) -> list[Comparison]:
        reference = make_reference()
        comparisons = []
        for row, sample in enumerate(samples):
            comparisons += _compare_baseline_outputs(sample.baseline_outputs, reference, row)
        return comparisons + self._compare_items(reference, samples, items)

    def _compare_items(
        self, reference: Executor, samples: list[_SequenceSample], items: list[int]
    ) -> list[Comparison]:
        if not items:
            return []
        by_item = self.task.run_items(reference, items, lambda fraction: None).by_item
        assert by_item is not None
        expected = by_item.detach().cpu().double()
        actual = torch.stack([sample.by_item[items] for sample in samples]).double()
        tolerance = self._compute_tolerance(reference)
        is_close = torch.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
        error = float((actual - expected).abs().max())
        message = f"items {items} differ by {error:.3g}, and {tolerance:.3g} is allowed"
        return [Comparison(actual, expected, is_close, message)]

    def _select_items(self, samples: list[_SequenceSample], item_count: int) -> list[int]:
        """Return the item with the largest effect, and a random one per chunk of the others."""
        if not self.task.item_count:
            return []
        sample = max(samples, key=lambda sample: sample.max_effect)
        largest = int(sample.effects.argmax())
        chunk_count = item_count - 1
        others = np.setdiff1d(np.flatnonzero(sample.effects), [largest])
        if len(others) < chunk_count:
            # Too few items have a nonzero effect, so sample zero-effect items too.
            others = np.setdiff1d(np.arange(self.task.item_count), [largest])
        sampled_items = map(
            self._random.choice, np.array_split(others, chunk_count) if chunk_count else ()
        )
        return sorted([largest, *map(int, sampled_items)])

    def _compute_tolerance(self, reference: Executor) -> float:
        """Return the absolute tolerance for rounding error, at the scale of the task's results."""
        assert self._max_effect_sample is not None
        sides = self.plan.scored_inputs
        noise = max(self._estimate_score_noise(reference, inputs) for inputs in sides)
        return _ERROR_MARGIN * (
            noise + reference.structure.tolerance.std_fraction * self._max_effect_sample.max_effect
        )

    def _estimate_score_noise(self, reference: Executor, inputs: PlanInputs) -> float:
        """Estimate how much the metric changes under logit noise of the size of rounding error."""
        summand = (self.task.is_estimate and reference.scorer.summand_fn) or torch.clone
        logits = upcast_logits(reference.readouts[inputs].last_logits)
        readout_counts = (reference.microbatch.get_readout_positions(inputs) >= 0).sum(1)
        sequences = np.arange(len(logits))
        generator = torch.Generator().manual_seed(0)
        independent_noise, shared_noise = (
            t[:, None].float() for t in compute_error_bounds(logits, reference.structure.tolerance)
        )
        exact = reference.score_tokens(inputs, sequences, readout_counts - 1, logits)
        errors = []
        for _ in range(_NOISE_SAMPLE_COUNT):
            noise = (
                torch.randn(len(sequences), logits[0].numel(), generator=generator, device="cpu")
                * independent_noise
                + shared_noise
            )
            noisy = logits + noise.to(logits).reshape(logits.shape)
            score_change = (
                reference.score_tokens(inputs, sequences, readout_counts - 1, noisy) - exact
            )
            scores = reference.get_baseline_scores(inputs)
            errors.append(
                summand(
                    scores + score_change * (readout_counts.max() if reference.scorer.runs else 1)
                )
                - summand(scores)
            )
        # With the median, one sample that flips a discrete metric cannot inflate the tolerance.
        return float(
            torch.stack(errors).cpu().double().abs().nan_to_num(0, 0).median(0).values.max()
        )


def _create_sample(
    executor: Executor, output: TaskOutput, effects: np.ndarray, row: int
) -> _SequenceSample:
    baseline_outputs = [tensor.clone() for tensor in executor.get_baseline_outputs(row)]
    return _SequenceSample(
        int(executor.microbatch.sequences[row]),
        baseline_outputs,
        output.copy_row(row),
        effects[row],
    )


def _compare_baseline_outputs(
    baseline_outputs: list[Tensor], reference: Executor, row: int
) -> list[Comparison]:
    message = f"run {reference.microbatch.sequences[row]} differs when it is not patched"
    return [
        Comparison(
            actual,
            expected,
            is_within_tolerance(actual, expected, reference.structure.tolerance),
            message,
        )
        for actual, expected in zip(
            baseline_outputs, reference.get_baseline_outputs(row), strict=True
        )
    ]


def validate_determinism(reference: Executor) -> None:
    """Raise `InputError` for a nondeterministic model, whose noise would be mistaken for effects.

    On an optimized executor, such a model fails verification and so reaches this check.
    """
    plan = reference.plan
    structure = reference.structure
    if plan.scorer is None or (
        structure.is_known_deterministic and not plan.persistent_resolved_sites
    ):
        return
    repeated = ReferenceExecutor(
        Microbatch(replace(plan, cells=()), reference.microbatch.sequences), reference.budget
    )
    if not all(
        comparison.is_close
        for comparison in _compare_baseline_outputs(reference.get_baseline_outputs(0), repeated, 0)
    ):
        raise InputError(
            f"{structure.wrapper.name} gives different outputs each time for the same input, even "
            "in eval mode, so a patch's effect cannot be distinguished from noise. Look for "
            "sampling, state kept between calls, or a call of dropout without "
            "training=self.training."
        )
    structure.is_known_deterministic = True
