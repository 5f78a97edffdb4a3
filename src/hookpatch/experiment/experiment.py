"""`Experiment`, and the `Scores` that result from running it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from hookpatch.engine import Cell, Options, Plan, PlanInputs, TaskResult, score_cells
from hookpatch.experiment.edit_builder import EditBuilder
from hookpatch.experiment.noise import build_noise_probes, estimate_noise_floor
from hookpatch.experiment.reading import get_readout_positions
from hookpatch.hooks.sites import Position
from hookpatch.inputs.answers import AnswerTokenizer
from hookpatch.inputs.examples import Examples
from hookpatch.inputs.pairing import PairAlignment, PatchDirection
from hookpatch.inputs.roles import find_changed_tokens
from hookpatch.metrics.builtin import Metric
from hookpatch.metrics.scorer import Scorer
from hookpatch.model import Model

_ANSWER_RANK_WARNING_THRESHOLD = 500


@dataclass(frozen=True)
class Scores:
    """Metric values, with examples along the first axis."""

    patched: np.ndarray
    clean: np.ndarray
    corrupted: np.ndarray | None
    clean_top: np.ndarray
    rung: str
    warnings: list[str]
    """Warnings that the dataset may not match the model."""
    noise_floor: float = 0.0
    """The mean absolute effect that 16-bit or quantized rounding alone can produce."""


@dataclass(frozen=True)
class Experiment:
    """Create one with `prepare_experiment`, and derive variants with `dataclasses.replace`."""

    metric: Metric
    scorer: Scorer
    answer_tokenizer: AnswerTokenizer
    options: Options
    edit_builders: tuple[EditBuilder, ...]
    """The builder of the clean inputs, followed by that of the corrupted inputs, if any."""
    plan_inputs: tuple[PlanInputs, ...]
    examples: np.ndarray
    """The indices of the examples to run, in ascending order."""
    pairing: PairAlignment = field(default_factory=PairAlignment)
    direction: PatchDirection = "noise"
    """"denoise" patches the corrupted inputs, and "noise" patches the clean inputs."""
    named_positions: Mapping[str, Sequence[Position]] = field(default_factory=dict)
    """The dataset's named positions, each with one position for each example."""

    @property
    def model(self) -> Model:
        return self.edit_builder.model

    @property
    def edit_builder(self) -> EditBuilder:
        """The edit builder of the inputs that are patched."""
        return self.edit_builders[self.direction == "denoise"]

    def find_changed_positions(self) -> list[list[int]]:
        """Return the token indices at which each clean prompt differs from its corrupted prompt.

        The lists are empty if there are no corrupted inputs.
        """
        clean = self.edit_builders[0].clean
        corrupted = self.edit_builders[-1].target
        changed_positions = []
        for i in range(len(clean)):
            clean_ids = clean.get_token_ids(i)
            corrupted_ids = corrupted.get_token_ids(i)
            alignment = self.pairing.clean_to_corrupted.get(i)
            is_pair = clean_ids and corrupted_ids and len(self.edit_builders) > 1
            changed_positions.append(
                find_changed_tokens(clean_ids or [], corrupted_ids or [], alignment)
                if is_pair
                else []
            )
        return changed_positions

    def replace_corrupted(self, corrupted: Examples, pairing: PairAlignment) -> Experiment:
        """Return a copy of this experiment that uses `corrupted` as its corrupted inputs."""
        clean_builder = self.edit_builders[0]
        edit_builder = EditBuilder(
            clean_builder.model,
            clean_builder.clean,
            corrupted,
            pairing.clean_to_corrupted,
            self.scorer.runs,
        )
        sides = (
            self.plan_inputs[0],
            edit_builder.build_plan_inputs(get_readout_positions(edit_builder, self.metric)),
        )
        return replace(
            self, edit_builders=(clean_builder, edit_builder), plan_inputs=sides, pairing=pairing
        )

    def drop_corrupted_inputs(self) -> Experiment:
        """Return a copy with only the clean inputs, and options for a short auxiliary task."""
        return replace(
            self,
            edit_builders=self.edit_builders[:1],
            plan_inputs=self.plan_inputs[:1],
            pairing=PairAlignment(),
            direction="noise",
            options=self.options.derive_preliminary_options(),
        )

    def split_examples(self, count: int, seed: int) -> tuple[Experiment, Experiment]:
        """Return one experiment on `count` examples sampled with `seed`, and one on the rest."""
        shuffled = np.random.default_rng(seed).permutation(self.examples)
        sampled = np.sort(shuffled[:count])
        rest = np.sort(shuffled[count:])
        return replace(self, examples=sampled), replace(self, examples=rest)

    def repeat_sequences(self, times: int) -> Experiment:
        """Return a copy that repeats each sequence `times` times and averages their scores.

        The metric must be `prob`, whose values are summed over an example's sequences.
        """
        scorer = self.scorer
        score_original = scorer.score  # A closure over `self` would put the model in the digest.
        clean_builder = self.edit_builders[0]
        scorer = replace(
            scorer,
            runs=[run for run in scorer.runs for _ in range(times)],
            score=lambda reading: score_original(
                replace(reading, run_indices=reading.run_indices // times)
            ),
            output_transform=lambda total: np.exp(total) / times,
        )
        edit_builder = EditBuilder(clean_builder.model, clean_builder.clean, runs=scorer.runs)
        inputs = edit_builder.build_plan_inputs(get_readout_positions(edit_builder, self.metric))
        return replace(self, scorer=scorer, edit_builders=(edit_builder,), plan_inputs=(inputs,))

    def build_plan(self, cells: Sequence[Cell] = ()) -> Plan:
        denoises = self.direction == "denoise"
        example_indices = self.edit_builder.example_indices
        target, *other = self.plan_inputs[:: -1 if denoises else 1]
        alignment = self.pairing.corrupted_to_clean if denoises else self.pairing.clean_to_corrupted
        return Plan(
            self.edit_builder.structure,
            target,
            self.scorer,
            cells,
            source=other[0] if other else None,
            is_source_clean=denoises,
            alignments={
                run: alignment[i] for run, i in enumerate(example_indices) if i in alignment
            },
            selected_sequences=np.flatnonzero(np.isin(example_indices, self.examples)).tolist(),
        )

    def run_cells(self, cells: Sequence[Cell]) -> Scores:
        """Return the score of each cell, computed by exact patching."""
        noise_probes = (
            build_noise_probes(cells) if self.edit_builder.structure.has_rounding_noise else []
        )
        scores = self.collect_scores(
            score_cells(self.build_plan([*cells, *noise_probes]), self.options)
        )
        if not noise_probes:
            return scores
        patched, perturbed = np.split(scores.patched, [len(cells)], axis=1)
        baseline = scores.corrupted if self.direction == "denoise" else scores.clean
        assert baseline is not None
        return replace(
            scores, patched=patched, noise_floor=estimate_noise_floor(perturbed - baseline[:, None])
        )

    def collect_scores(self, result: TaskResult) -> Scores:
        """Fold a task's per-sequence scores into per-example `Scores`. It must output scores."""
        baselines = [result.target] if result.other is None else [result.target, result.other]
        baselines = baselines[:: -1 if self.direction == "denoise" else 1]
        patched, clean, *corrupted = (
            self.scorer.reduce_runs(values)[self.examples] for values in (result.found, *baselines)
        )
        top_indices = result.clean_top[
            np.searchsorted(self.edit_builder.example_indices, self.examples)
        ]
        warnings = self.get_warnings(result)
        return Scores(
            patched, clean, next(iter(corrupted), None), top_indices, result.rung, warnings
        )

    def get_warnings(self, result: TaskResult) -> list[str]:
        """Return a warning if the median answer rank is so poor that the ids are probably wrong."""
        example_indices = self.edit_builder.example_indices
        median_rank = int(np.median(result.answer_rank[np.isin(example_indices, self.examples)]))
        if self.answer_tokenizer.labels is not None or median_rank < _ANSWER_RANK_WARNING_THRESHOLD:
            return []
        worst_answer = (self.scorer.answers or [""])[example_indices[result.answer_rank.argmax()]]
        return [
            f"The model ranks the answers far down on the clean prompts, typically below "
            f"{median_rank:,} other tokens. One is {worst_answer!r}. If they are ids, are they "
            "this tokenizer's?"
        ]
