"""`smallest_circuit` searches for a small set of edges that reaches a target recovery."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hookpatch.engine import (
    ExecutorName,
    Options,
    SearchCache,
)
from hookpatch.errors import InputError, validate_minimum
from hookpatch.experiment.experiment import Experiment
from hookpatch.experiment.preparing import prepare_paired_experiment
from hookpatch.hooks.state import disable_inference_mode
from hookpatch.hooks.undo_log import restore_state_on_error
from hookpatch.inputs.encoder import Inputs
from hookpatch.inputs.pairing import Align
from hookpatch.methods.circuits.evaluation import CircuitRunner, evaluate_circuits, run_circuits
from hookpatch.methods.circuits.scoring import (
    MIN_TRAINING_EXAMPLES,
    compute_edge_scores,
    learn_edge_scores,
)
from hookpatch.methods.circuits.stream import ResidualStream
from hookpatch.metrics.builtin import MetricLike
from hookpatch.model import ModelLike
from hookpatch.results import recovery as recoveries
from hookpatch.results.edges import EdgeScores, EdgeSet
from hookpatch.results.smallest import SmallestCircuit
from hookpatch.utils.files import PathLike

_INITIAL_EDGE_COUNT = 16
_PRUNING_START_FACTOR = (
    3  # Pruning starts from this multiple of the edge count that the ranking requires.
)


@restore_state_on_error
@disable_inference_mode()
def smallest_circuit(
    model: ModelLike,
    clean: Inputs,
    corrupted: Inputs | None = None,
    metric: MetricLike = None,
    *,
    recovery: float = 0.9,
    scores: EdgeScores | None = None,
    search_examples: int = 64,
    seed: int = 0,
    align: Align = None,
    batch_size: int | None = None,
    progress: bool | None = None,
    rung: ExecutorName | None = None,
    checkpoint: PathLike | None = None,
    distributed: bool = False,
) -> SmallestCircuit:
    """Search the ranking for edges that reach `recovery`, then prune them by exact patching.

    It finds how many top-ranked edges reach `recovery`, starts from three times that number, and
    removes edges while the rest still reach it. Edges that oppose the answer are removed first, so
    the result is sufficient for the task, but is not a complete explanation of it.

    Args:
        scores: The edge ranking. Defaults to EAP-IG on the search examples, or to a ranking learned
            from them if there are 16 or more and it needs fewer edges. Scores that were computed
            from all examples leak the held-out examples into the search.
        search_examples: The maximum number of examples to search on. The search uses up to half of
            the examples, sampled with `seed`, and the rest are held out.
        align, batch_size, progress, rung, checkpoint, distributed: As in `patch_sweep`.

    Returns:
        A `SmallestCircuit`.

    Example:
        >>> pairs = hp.read_pairs()[:4]
        >>> found = hp.smallest_circuit("gpt2", pairs, recovery=0.3)
        >>> len(found.edges) < found.unpruned
        True
    """
    validate_minimum("seed", seed, 0, maximum=None)
    validate_minimum("search_examples", search_examples, 1, maximum=None)
    if not 0 < recovery <= 1:
        raise InputError(f"recovery={recovery!r} must be above 0, and 1 at most.")
    options = Options(batch_size, progress, rung, checkpoint, distributed)
    experiment = prepare_paired_experiment(model, clean, corrupted, metric, "noise", align, options)
    if len(experiment.examples) < 2:
        raise InputError("A search needs two examples or more, to hold some out.")
    stream = ResidualStream(experiment)
    search_split, held_out = experiment.split_examples(
        min(search_examples, len(experiment.examples) // 2), seed
    )
    if scores is not None and scores.circuit_graph != stream.graph:
        raise InputError(
            f"These scores are of a model with {scores.circuit_graph}, and this one has "
            f"{stream.graph}."
        )
    rankings = _compute_rankings(search_split, stream, seed) if scores is None else [scores]
    # The search uses the executor that passes verification on a representative circuit.
    candidate = rankings[0].select(min(_INITIAL_EDGE_COUNT, len(rankings[0]))).edge_mask
    trial_experiment = replace(
        search_split, options=replace(options.derive_preliminary_options(), rung=rung or "tokens")
    )
    runner = run_circuits(trial_experiment, stream, [candidate]).runner
    cache = SearchCache(runner.plan, options, "search")
    with (
        runner.retain_executors() as executors,
        options.create_progress_bar("searching", None, "circuit") as bar,
    ):
        search = _CircuitSearch(
            [CircuitRunner(executor, stream) for executor in executors], recovery, cache, bar.update
        )
        required_count, scores = min(
            ((search.find_required_count(ranking), ranking) for ranking in rankings),
            key=lambda pair: pair[0],
        )
        edge_mask = search.find_smallest_circuit(scores, required_count)
    search_result, held_out_result = (
        evaluate_circuits(subset, stream, [edge_mask], "corrupted", curve=False)
        for subset in (search_split, held_out)
    )
    return SmallestCircuit(
        EdgeSet(scores, edge_mask), search_result, held_out_result, unpruned=required_count
    )


def _compute_rankings(
    search_split: Experiment, stream: ResidualStream, seed: int
) -> list[EdgeScores]:
    eap_ig_scores = compute_edge_scores(search_split, stream, "eap-ig")
    if len(search_split.examples) < MIN_TRAINING_EXAMPLES:
        return [eap_ig_scores]
    return [
        eap_ig_scores,
        learn_edge_scores(search_split, stream, eap_ig_scores, "faithful", None, seed),
    ]


class _CircuitSearch:
    def __init__(
        self,
        runners: list[CircuitRunner],
        target_recovery: float,
        cache: SearchCache,
        advance_progress: Callable[[], Any],
    ) -> None:
        self.runners = runners
        self.target_recovery = target_recovery
        self.cache = cache
        self.advance_progress = advance_progress
        self.graph = runners[0].stream.graph
        executors = [runner.executor for runner in runners]
        self.summand = executors[0].scorer.summand_fn or torch.clone
        clean, self.corrupted_total = (
            self._sum_scores([executor.get_baseline_scores(inputs) for executor in executors])
            for inputs in executors[0].plan.all_inputs
        )
        self.gap = clean - self.corrupted_total
        self._baseline_totals = (clean, self.corrupted_total)
        if not recoveries.has_gap(self.gap, *self._baseline_totals):
            raise InputError(
                "The clean and corrupted runs score the same, so there is nothing to recover."
            )

    def _sum_scores(self, scores: list[torch.Tensor]) -> float:
        return float(sum(self.summand(part).cpu().double().sum() for part in scores))

    def is_sufficient(self, edge_mask: np.ndarray) -> bool:
        self.advance_progress()
        total = self.cache.get_or_compute(
            ("total", edge_mask),
            lambda: self._sum_scores([runner.score_circuit(edge_mask) for runner in self.runners]),
        ).item()
        return (
            recoveries.compute_recovery(
                total - self.corrupted_total, self.gap, *self._baseline_totals
            )
            >= self.target_recovery - 1e-5
        )

    def find_required_count(self, scores: EdgeScores) -> int:
        """Return roughly the fewest top edges that are sufficient, by doubling, then bisection."""
        low = 0
        high = min(_INITIAL_EDGE_COUNT, len(scores))
        while not self.is_sufficient(scores.select(high).edge_mask):
            if high == len(scores):
                raise InputError(
                    f"All {high} scored edges together recover less than {self.target_recovery}."
                )
            low = high
            high = min(2 * high, len(scores))
        while high - low > max(1, high // 50):
            middle = (low + high) // 2
            low, high = (
                (low, middle)
                if self.is_sufficient(scores.select(middle).edge_mask)
                else (middle, high)
            )
        return high

    def find_smallest_circuit(self, scores: EdgeScores, required_count: int) -> np.ndarray:
        """Prune from more edges than required: the best subset may include lower-ranked edges."""
        counts = min(_PRUNING_START_FACTOR * required_count, len(scores)), required_count
        large_mask, small_mask = (scores.select(count).pruned().edge_mask for count in counts)
        if (
            self.is_sufficient(large_mask)
            and (edge_mask := self.prune_edges(large_mask)).sum() < small_mask.sum()
        ):
            return edge_mask
        # With a branch norm, or prompts of unequal length, a dangling edge can still matter.
        return self.prune_edges(
            small_mask
            if self.is_sufficient(small_mask)
            else scores.select(required_count).edge_mask
        )

    def prune_edges(self, edge_mask: np.ndarray) -> np.ndarray:
        """Remove edges while the recovery meets the target, as ACDC does (Conmy et al. 2023).

        Each removal is tested by exact patching. Gradients in the current circuit only order the
        candidates, so that many edges can be removed at once.
        """
        fraction = 0.15
        while (count := int(fraction * edge_mask.sum())) >= 1:
            candidate = self._remove_edges(edge_mask, self._sort_by_importance(edge_mask)[:count])
            edge_mask, fraction = (
                (candidate, fraction)
                if self.is_sufficient(candidate)
                else (edge_mask, fraction / 2)
            )
        for edge in self._sort_by_importance(edge_mask):
            if edge_mask.flat[edge] and self.is_sufficient(
                candidate := self._remove_edges(edge_mask, edge)
            ):
                edge_mask = candidate
        return edge_mask

    def _sort_by_importance(self, edge_mask: np.ndarray) -> np.ndarray:
        """Return the flat indices of the kept edges, in ascending order of estimated importance."""
        importances = self.cache.get_or_compute(
            ("harms", edge_mask),
            lambda: sum(
                runner.compute_edge_gradients(edge_mask)[edge_mask] for runner in self.runners
            ),
        )
        return np.flatnonzero(edge_mask)[np.argsort(importances / self.gap, kind="stable")]

    def _remove_edges(self, edge_mask: np.ndarray, edges: Any) -> np.ndarray:
        candidate = edge_mask.copy()
        candidate.flat[edges] = False
        return self.graph.prune_dangling_edges(candidate)
