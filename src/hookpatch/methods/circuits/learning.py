"""Learns one edge ranking that gives a good circuit at every size (Matryoshka attribution).

1. Each edge has a priority `s`.
2. Each pair in a step samples a circuit size `k`. Each edge is kept with the weight
   `sigmoid((s - t) / T)`, where the threshold `t` makes the weights sum to `k`. The remaining
   fraction of the edge takes its corrupted value. As the temperature `T` decreases, this approaches
   the circuit of the top `k` edges.
3. Adam updates the priorities to reduce the loss of those circuits. Raising one edge's priority
   raises `t`, so the edges compete.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hookpatch.engine import Executor, Pass, TrainingConfig, gradients, score_cells, train_parameter
from hookpatch.experiment.experiment import Experiment
from hookpatch.methods.circuits.edge_inputs import InterpolatedInputProvider, track_ablation_deltas
from hookpatch.methods.circuits.rewiring import rewire_readers
from hookpatch.methods.circuits.stream import ResidualStream
from hookpatch.metrics.builtin import kl_divergence
from hookpatch.metrics.scorer import LogitReadout, Scorer

Objective = Literal["faithful", "metric"]
_PAIRS_PER_STEP = 8
_LOSS_WEIGHT_SAMPLE_COUNT = 16
_BISECTION_STEPS = 20
_SIGMOID_SATURATION = 20.0


class _Hyperparameters(NamedTuple):
    learning_rate: float
    initial_scale: float
    """Scales the initial priorities, which are the negative log ranks of the initial scores."""
    temperatures: tuple[float, float]
    """The temperatures at the first and at the last step."""
    map_to_sizes: Callable[[np.ndarray, int], np.ndarray]
    """Maps uniform samples in [0, 1) to circuit sizes, given the maximum edge count."""


_HYPERPARAMETERS = {
    # Small circuits matter most, except the smallest, which contain no complete path.
    "faithful": _Hyperparameters(
        0.15, 1.5, (1.0, 0.2), lambda draws, most: most ** (0.25 + 0.75 * draws)
    ),
    # CPR weights sizes uniformly, and its last tested size is half of the edges. The initial scores
    # predict it poorly.
    "metric": _Hyperparameters(
        0.2, 0.1, (0.5, 0.5), lambda draws, most: 1 + 0.7 * (most - 1) * draws
    ),
}


def learn_edge_ranks(
    experiment: Experiment,
    stream: ResidualStream,
    initial_scores: np.ndarray,
    objective: Objective,
    steps: int,
    seed: int,
) -> np.ndarray:
    """Return 1-based `[reader, writer]` ranks, trained from the approximate `initial_scores`."""
    exists = stream.graph.valid_edge_mask
    device = experiment.edit_builder.structure.wrapper.device
    scores = np.nan_to_num(initial_scores[exists])
    plan = stream.build_plan(experiment)
    if objective == "faithful":
        scores = abs(scores)
        plan = replace(plan, scorer=_build_faithfulness_loss(experiment, seed))
    hyperparameters = _HYPERPARAMETERS[objective]
    start = -hyperparameters.initial_scale * np.log(_compute_ranks(scores))
    training = TrainingConfig(
        label="learning edges",
        initial_parameter=torch.tensor(start, dtype=torch.float32, device=device),
        steps=steps,
        examples_per_step=_PAIRS_PER_STEP,
        learning_rate=hyperparameters.learning_rate,
        seed=seed,
        compute_value=_AblationFractions(
            torch.from_numpy(exists).to(device), hyperparameters, steps, seed
        ),
        open_passes=functools.partial(_open_passes, stream),
        compute_loss=_compute_loss,
        settings=objective,
        memory=stream.rewired_memory,
    )
    ranks = np.full(exists.shape, np.nan)
    ranks[exists] = _compute_ranks(
        train_parameter(plan, experiment.options, training).cpu().numpy()
    )
    return ranks


def _compute_ranks(priorities: np.ndarray) -> np.ndarray:
    return 1 + np.argsort(np.argsort(-priorities, kind="stable"))


def _build_faithfulness_loss(experiment: Experiment, seed: int) -> Scorer:
    """Return a scorer for the distance from the full model's output at the metric's positions.

    The distance is the KL divergence plus the squared change of the metric. KL alone is insensitive
    to an unlikely foil, which leaves large circuits below the full model's score. The two terms are
    weighted to be equal on the corrupted inputs.
    """
    metric = experiment.scorer.score
    divergence = kl_divergence().bind_dataset(experiment.answer_tokenizer).score

    def compute_squared_change(reading: LogitReadout) -> Tensor:
        return (metric(reading) - metric(replace(reading, logits=reading.clean))).square()

    sample, _ = experiment.split_examples(_LOSS_WEIGHT_SAMPLE_COUNT, seed)
    corrupted_divergence, corrupted_change = (
        _compute_corrupted_mean(sample, score_fn)
        for score_fn in (divergence, compute_squared_change)
    )
    # Keep two significant digits, so that floating-point noise cannot change the checkpoint key.
    weight = float(f"{corrupted_divergence / corrupted_change:.2g}") if corrupted_change else 0.0
    return _build_loss_scorer(
        experiment, lambda own: divergence(own) + weight * compute_squared_change(own)
    )


def _compute_corrupted_mean(
    experiment: Experiment, score: Callable[[LogitReadout], Tensor]
) -> float:
    plan = replace(experiment.build_plan(), scorer=_build_loss_scorer(experiment, score))
    corrupted = score_cells(plan, experiment.options.derive_preliminary_options()).other
    assert corrupted is not None
    return float(corrupted[plan.sequences].mean())


def _build_loss_scorer(experiment: Experiment, score: Callable[[LogitReadout], Tensor]) -> Scorer:
    return replace(
        experiment.scorer,
        score=score,
        higher_is_better=False,
        vocab_indices=None,
        uses_clean=True,
        uses_unedited=False,
        summand_fn=torch.clone,
    )


def _compute_loss(executor: Executor, runs: np.ndarray, scores: Tensor) -> Tensor:
    assert executor.scorer.summand_fn is not None
    return executor.scorer.summand_fn(scores) * (-1 if executor.scorer.higher_is_better else 1)


@dataclass(frozen=True)
class _AblationFractions:
    exists: Tensor
    hyperparameters: _Hyperparameters
    steps: int
    seed: int

    def __call__(self, priorities: Tensor, step: int) -> Tensor:
        """Return the ablated fraction of each edge for each pair, `[pair, reader, writer]`."""
        sizes = torch.from_numpy(self._sample_sizes(step, len(priorities) - 1)).to(priorities)
        first, last = self.hyperparameters.temperatures
        temperature = first * (last / first) ** (step / self.steps)
        keep_weights = compute_soft_top_k(priorities / temperature, sizes[:, None])
        fractions = keep_weights.new_zeros(len(sizes), *self.exists.shape)
        return fractions.masked_scatter(self.exists, 1 - keep_weights)

    def _sample_sizes(self, step: int, max_size: int) -> np.ndarray:
        """Sample one circuit size for each pair, stratified to reduce the gradient's variance."""
        rng = np.random.default_rng([self.seed, step])
        strata = rng.permutation(_PAIRS_PER_STEP) + rng.random(_PAIRS_PER_STEP)
        return self.hyperparameters.map_to_sizes(strata / _PAIRS_PER_STEP, max_size)


def compute_soft_top_k(priorities: Tensor, sizes: Tensor) -> Tensor:
    """Return `[size, edge]` soft top-k weights whose rows sum to the `[size, 1]` `sizes`."""
    with torch.no_grad():
        low = (priorities.min() - _SIGMOID_SATURATION).expand_as(sizes)
        high = (priorities.max() + _SIGMOID_SATURATION).expand_as(sizes)
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            is_too_many = (priorities - middle).sigmoid().sum(1, keepdim=True) > sizes
            low = middle.where(is_too_many, low)
            high = high.where(is_too_many, middle)
    # A final Newton step makes the threshold differentiable.
    weights = (priorities - middle).sigmoid()
    slope = (weights * (1 - weights)).sum(1, keepdim=True).detach().clamp(min=1e-3)
    return (priorities - middle - (weights.sum(1, keepdim=True) - sizes) / slope).sigmoid()


def _open_passes(
    stream: ResidualStream, executor: Executor, fractions: Tensor, batch_indices: list[int]
) -> Iterator[Pass]:
    with executor.open_pass(
        [gradients.build_interpolated_request(executor, [stream.input], 0.0)]
    ) as forward_pass:
        runs, _ = forward_pass.get_flat_token_indices(
            executor.target_activations[stream.input].shape[1]
        )
        ablation_deltas = track_ablation_deltas(
            forward_pass, stream, stream.compute_corrupted_terms(executor, forward_pass)
        )
        rewire_readers(
            forward_pass,
            stream,
            InterpolatedInputProvider(
                stream, ablation_deltas, fractions, np.array(batch_indices)[runs]
            ),
        )
        yield forward_pass
