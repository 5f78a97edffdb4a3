"""Scores edges by EAP (Syed et al. 2023), EAP-IG (Hanna et al. 2024), training, or patching."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, get_args

import numpy as np
import torch
import xarray as xr

from hookpatch.engine import (
    Executor,
    ExecutorName,
    Options,
    ProgressCallback,
    Task,
    TaskOutput,
    TaskResult,
    gradients,
    run_task,
)
from hookpatch.errors import InputError, validate_choice, validate_minimum, warn
from hookpatch.experiment.experiment import Experiment
from hookpatch.experiment.preparing import prepare_paired_experiment
from hookpatch.hooks.state import disable_inference_mode
from hookpatch.hooks.undo_log import restore_state_on_error
from hookpatch.inputs.columns import build_columns, disambiguate_names
from hookpatch.inputs.encoder import Inputs
from hookpatch.inputs.pairing import Align
from hookpatch.inputs.positions import positions_to_mask
from hookpatch.methods.circuits.edge_gradients import (
    EdgeProducts,
    estimate_memory,
    record_gradients,
)
from hookpatch.methods.circuits.evaluation import evaluate_mib_curve
from hookpatch.methods.circuits.exact import ablate_each_edge
from hookpatch.methods.circuits.learning import Objective, learn_edge_ranks
from hookpatch.methods.circuits.stream import ResidualStream
from hookpatch.methods.sweeps.grid import Positions
from hookpatch.metrics.builtin import MetricLike
from hookpatch.model import ModelLike
from hookpatch.results.edges import EdgeScores
from hookpatch.utils.files import PathLike

Method = Literal["eap", "eap-ig", "exact", "learned"]
_DEFAULT_STEPS = {"eap-ig": 5, "learned": 250}
_STEPS_PER_PRODUCT = 5  # The gradients of this many passes are held at once.
MIN_TRAINING_EXAMPLES = 16
_MAX_HELD_OUT_EXAMPLES = 64
_MAX_INITIALIZATION_EXAMPLES = 32


@restore_state_on_error
@disable_inference_mode()
def score_edges(
    model: ModelLike,
    clean: Inputs,
    corrupted: Inputs | None = None,
    metric: MetricLike = None,
    *,
    method: Method,
    steps: int | None = None,
    verify: int = 0,
    pos: Positions = None,
    objective: Objective = "faithful",
    seed: int = 0,
    align: Align = None,
    batch_size: int | None = None,
    progress: bool | None = None,
    rung: ExecutorName | None = None,
    checkpoint: PathLike | None = None,
    distributed: bool = False,
) -> EdgeScores:
    """Score each edge by how much corrupting it alone worsens the mean metric, or learn a ranking.

    Args:
        method: "exact" patches each edge. "eap" estimates all edges from the gradient at the clean
            input. "eap-ig" averages the gradient over `steps` points, spaced as in its authors'
            code: from the corrupted input up to, but excluding, the clean input. "learned" trains
            one ranking whose top edges form a good circuit at every size, for `steps` steps of 8
            pairs. It holds out a quarter of the pairs, up to 64, and needs at least 16 others.
        steps: Defaults to 5 for "eap-ig", and to 250 for "learned".
        verify: The number of strongest edges to also patch exactly, for the column `exact`.
        pos: Positions, as in `patch_sweep`, by which "eap" and "eap-ig" break down each score. All
            other tokens are labelled `elsewhere`.
        objective: The training objective. "faithful" keeps each circuit's output close to the full
            model's. "metric" maximises the metric, so its circuits exceed the full model's score.
        seed: The seed for sampling the held-out pairs, and the pairs and sizes of each step.
        align, batch_size, progress, rung, checkpoint, distributed: As in `patch_sweep`.

    Returns:
        `EdgeScores`, in which a positive score means that the edge improves the metric.

    Example:
        >>> model, pairs = hp.wrap("gpt2"), hp.read_pairs()[:4]
        >>> scores = hp.score_edges(model, pairs, method="eap", pos=pairs.positions)
        >>> len(scores), scores.to_frame()["pos"][0]
        (32491, 'last')
    """
    validate_choice("method", method, get_args(Method))
    validate_choice("objective", objective, get_args(Objective))
    validate_minimum("steps", steps, 1, maximum=100_000)
    validate_minimum("verify", verify, 0, maximum=None)
    validate_minimum("seed", seed, 0, maximum=None)
    if pos is not None and method in ("exact", "learned"):
        raise InputError(f"pos= is for 'eap' and 'eap-ig'; {method!r} takes each edge whole.")
    if objective != "faithful" and method != "learned":
        raise InputError(f"objective= is for method='learned', and {method!r} has none.")
    if method == "eap-ig" and steps == 1:
        raise InputError("eap-ig takes two steps or more; one step is method='eap'.")
    options = Options(batch_size, progress, rung, checkpoint, distributed)
    experiment = prepare_paired_experiment(model, clean, corrupted, metric, "noise", align, options)
    stream = ResidualStream(experiment)
    if method == "learned":
        scores = _train_and_evaluate(experiment, stream, objective, steps, seed)
    else:
        scores = compute_edge_scores(experiment, stream, method, steps, pos)
    if verify and method != "exact":
        edge_mask = scores.select(min(verify, len(scores))).edge_mask
        exact_scores = _compute_mean_degradation(
            experiment, ablate_each_edge(experiment, stream, edge_mask), edge_mask
        )
        scores = replace(scores, exact=exact_scores)
    return scores


def compute_edge_scores(
    experiment: Experiment,
    stream: ResidualStream,
    method: str,
    steps: int | None = None,
    pos: Positions = None,
) -> EdgeScores:
    """Return edge scores for the `method` "exact", "eap" or "eap-ig"."""
    if experiment.scorer.summand_fn is None:
        raise InputError(
            f"Edges cannot be scored by {experiment.scorer.name} of a set of long answers. "
            "Use hp.prob."
        )
    exists = stream.graph.valid_edge_mask
    masks_by_label = {} if pos is None else _build_position_masks(experiment, pos)
    if method == "exact":
        result = ablate_each_edge(experiment, stream, exists)
        values = exact = _compute_mean_degradation(experiment, result, exists)
    else:
        steps = (steps or _DEFAULT_STEPS[method]) if method == "eap-ig" else 1
        result = _estimate_edge_effects(experiment, stream, steps, list(masks_by_label.values()))
        values, *position_values = _compute_mean_degradation(experiment, result, exists)
        exact = np.full_like(values, np.nan)
    metadata = {
        "model": experiment.model.name,
        "metric": experiment.scorer.name,
        "examples": len(experiment.examples),
        "rung": result.rung,
        "method": f"{method} ({steps} steps)" if method == "eap-ig" else method,
    }
    by_pos = (
        xr.DataArray(position_values, {"pos": list(masks_by_label)}, ["pos", "reader", "writer"])
        if masks_by_label
        else None
    )
    scores = EdgeScores(stream.graph, values, exact, metadata, by_pos=by_pos)
    for message in experiment.get_warnings(result):
        warn(message)
    if nonfinite_count := int(exists.sum()) - len(scores):
        warn(f"{nonfinite_count} edge(s) score NaN or infinity, and are not ranked.")
    elif not np.nan_to_num(values).any():
        warn("The corruption changes nothing, so every edge scores 0.")
    return scores


def learn_edge_scores(
    experiment: Experiment,
    stream: ResidualStream,
    initial_scores: EdgeScores,
    objective: Objective,
    steps: int | None,
    seed: int,
) -> EdgeScores:
    """Return a ranking trained on all examples of `experiment`, starting from `initial_scores`."""
    if not np.nan_to_num(initial_scores.values).any():
        raise InputError("No edge has an effect on these pairs, so there is no ranking to learn.")
    steps = steps or _DEFAULT_STEPS["learned"]
    ranks = learn_edge_ranks(experiment, stream, initial_scores.values, objective, steps, seed)
    about = initial_scores.about | {"examples": len(experiment.examples)}
    about |= {"method": f"learned ({steps} steps)", "objective": objective}
    return replace(initial_scores, values=np.log(np.nanmax(ranks) / ranks), about=about)


def _train_and_evaluate(
    experiment: Experiment,
    stream: ResidualStream,
    objective: Objective,
    steps: int | None,
    seed: int,
) -> EdgeScores:
    count = len(experiment.examples)
    test_split, train_split = experiment.split_examples(
        min(count // 4, _MAX_HELD_OUT_EXAMPLES), seed
    )
    if len(train_split.examples) < MIN_TRAINING_EXAMPLES:
        raise InputError(
            f"Of {count} pairs, {len(train_split.examples)} are left to learn from, which is too "
            f"few: it takes {MIN_TRAINING_EXAMPLES}, and a few hundred are better. Make more with "
            "hp.make_pairs, or use the method 'eap-ig'."
        )
    initial_scores = compute_edge_scores(
        train_split.split_examples(_MAX_INITIALIZATION_EXAMPLES, seed)[0], stream, "eap-ig"
    )
    scores = learn_edge_scores(train_split, stream, initial_scores, objective, steps, seed)
    for message in scores.doubts:
        warn(message)
    return replace(scores, held_out=evaluate_mib_curve(test_split, stream, scores))


def _build_position_masks(experiment: Experiment, pos: Positions) -> dict[str, np.ndarray]:
    """Return `[sequence, pos]` masks by label. The last mask covers all remaining tokens."""
    edit_builder = experiment.edit_builder
    position_columns = build_columns(pos, edit_builder.get_prompts())
    masks = [
        positions_to_mask(
            edit_builder.align_positions(column.positions), edit_builder.lengths.max()
        )
        for column in position_columns
    ]
    for (a, mask_a), (b, mask_b) in itertools.combinations(
        zip(position_columns, masks, strict=True), 2
    ):
        if (mask_a & mask_b).any():
            raise InputError(
                f"The positions {a.label!r} and {b.label!r} share a token, whose part of each "
                "score would count twice. Leave one of them out."
            )
    labels = disambiguate_names([*(str(column.label) for column in position_columns), "elsewhere"])
    return dict(zip(labels, [*masks, ~np.any(masks, axis=0)], strict=True))


def _compute_mean_degradation(
    experiment: Experiment, result: TaskResult, edge_mask: np.ndarray
) -> np.ndarray:
    """Convert summed effects to the mean degradation of the metric. Unselected edges are NaN."""
    sign = -1 if experiment.scorer.higher_is_better else 1
    return np.where(edge_mask, sign * result.found / len(experiment.examples) + 0.0, np.nan)


def _estimate_edge_effects(
    experiment: Experiment, stream: ResidualStream, steps: int, masks: list
) -> TaskResult:
    plan = stream.build_plan(experiment)
    gradients.validate_differentiable(plan, steps)
    estimate = functools.partial(_estimate_microbatch, stream=stream, steps=steps, masks=masks)
    task = Task(
        "estimating edges",
        estimate,
        steps,
        ("edges", steps, masks),
        estimate_memory(stream, min(steps, _STEPS_PER_PRODUCT)),
        is_estimate=True,
        shares_passes=False,
    )
    return run_task(plan, experiment.options, task)


def _estimate_microbatch(
    executor: Executor,
    items: Sequence[int],
    advance: ProgressCallback,
    stream: ResidualStream,
    steps: int,
    masks: list,
) -> TaskOutput:
    # Use the interpolation points of the original EAP-IG code, which its published circuits used.
    fractions = gradients.get_interpolation_fractions(steps, within=1)
    accumulator = None
    by_token = []
    for step_batch in itertools.batched(items, _STEPS_PER_PRODUCT, strict=False):
        passes = []
        for step in step_batch:
            request = gradients.build_interpolated_request(
                executor, [stream.input], fractions[step]
            )
            with gradients.open_gradient_pass(executor, request) as (forward_pass, backward):
                passes.append(record_gradients(forward_pass, stream, backward))
            if stream.input not in passes[-1].by_source:
                gradients.validate_no_effect(executor, stream.input)
            advance(1 / steps)
        sequence_indices, positions = forward_pass.get_flat_token_indices(
            executor.target_activations[stream.input].shape[1]
        )
        subsets = [
            np.flatnonzero(mask[executor.microbatch.sequences[sequence_indices], positions])
            for mask in masks
        ]
        accumulator = accumulator or EdgeProducts(
            stream,
            stream.compute_term_differences(executor, forward_pass.gather_to_layout),
            subsets,
        )
        by_token.append(accumulator.add_passes(passes).cpu())
    assert accumulator is not None
    sums = torch.cat(by_token, 1)
    by_sequence = sums.new_zeros(len(executor.microbatch), *sums.shape[1:])
    by_sequence.index_add_(0, torch.from_numpy(sequence_indices.copy()), sums)
    return TaskOutput(by_sequence, totals={"found": accumulator.products / steps})
