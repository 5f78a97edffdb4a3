"""`faithfulness` evaluates a model with only a subset of its edges, or of its heads and MLPs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from hookpatch.adapters.arithmetic import analysis_mode
from hookpatch.engine import (
    NO_CHANGE,
    Executor,
    ExecutorName,
    Options,
    Pass,
    Plan,
    ProgressCallback,
    ResultShard,
    Task,
    TaskOutput,
    TaskResult,
    gradients,
    record_activations,
    run_task,
)
from hookpatch.errors import InputError, validate_choice, validate_count, warn
from hookpatch.experiment.experiment import Experiment
from hookpatch.experiment.preparing import prepare_paired_experiment
from hookpatch.hooks.sites import Site
from hookpatch.hooks.undo_log import restore_state_on_error
from hookpatch.inputs.encoder import Inputs
from hookpatch.inputs.pairing import Align
from hookpatch.inputs.positions import pad_indices
from hookpatch.methods.circuits.edge_inputs import MaskedInputProvider, track_ablation_deltas
from hookpatch.methods.circuits.nodes import evaluate_nodes
from hookpatch.methods.circuits.rewiring import rewire_readers
from hookpatch.methods.circuits.stream import ResidualStream
from hookpatch.methods.circuits.ungrouping import ungroup_query_heads
from hookpatch.methods.sweeps.means import RunningMean
from hookpatch.metrics.builtin import MetricLike
from hookpatch.model import ModelLike
from hookpatch.results.circuit_graph import CircuitGraph
from hookpatch.results.edges import EdgeScores, EdgeSet
from hookpatch.results.faithfulness import MIB_FRACTIONS, Faithfulness
from hookpatch.utils.files import PathLike


@restore_state_on_error
def faithfulness(
    model: ModelLike,
    clean: Inputs,
    corrupted: Inputs | None = None,
    metric: MetricLike = None,
    edges: EdgeSet | EdgeScores | pd.DataFrame | Iterable[tuple | Site | str] | Site | None = None,
    sizes: Sequence[float] | None = None,
    *,
    fill: Literal["corrupted", "mean"] = "corrupted",
    reference: Inputs | None = None,
    rank: Literal["absolute", "signed"] = "absolute",
    align: Align = None,
    batch_size: int | None = None,
    progress: bool | None = None,
    rung: ExecutorName | None = None,
    checkpoint: PathLike | None = None,
    distributed: bool = False,
) -> Faithfulness:
    """Ablate everything outside a circuit on the clean prompts, and measure the metric's recovery.

    Args:
        edges: An `EdgeSet`, a table or list of (source, target, input), or `EdgeScores`. It can
            also be a list of sites: those heads and MLPs are kept, each at its own `pos`, and all
            other heads are ablated. The other MLPs are ablated too if the list includes any MLP.
        sizes: With `EdgeScores`, the circuit sizes of the curve, as edge counts (ints) or fractions
            (floats). Defaults to MIB's ten sizes with both rankings, which gives `.cpr` and `.cmd`.
        fill: The value of an ablated edge or node: its "corrupted" activation, or their "mean".
        reference: With a list of sites, alternative inputs over which the mean is computed.
        rank: Whether `sizes` selects the edges with the highest "absolute" or "signed" score.
        align, batch_size, progress, rung, checkpoint, distributed: As in `patch_sweep`.

    Returns:
        A `Faithfulness`.

    Example:
        >>> model, pairs = hp.wrap("gpt2"), hp.read_pairs()[:4]
        >>> scores = hp.score_edges(model, pairs, method="eap-ig")
        >>> bool(hp.faithfulness(model, pairs, edges=scores.select(1000)).recovery > 0.7)
        True
    """
    if edges is None:
        raise InputError(
            "Specify which edges to keep, as in faithfulness(model, pairs, edges=...)."
        )
    validate_choice("fill", fill, ("corrupted", "mean"))
    validate_choice("rank", rank, ("absolute", "signed"))
    options = Options(batch_size, progress, rung, checkpoint, distributed)
    experiment = prepare_paired_experiment(model, clean, corrupted, metric, "noise", align, options)
    edges = [edges] if isinstance(edges, Site | str) else edges
    edges = edges if isinstance(edges, EdgeSet | EdgeScores | pd.DataFrame) else list(edges)
    are_nodes = isinstance(edges, list) and any(isinstance(e, Site | str) for e in edges)
    if sizes is not None and not isinstance(edges, EdgeScores):
        raise InputError("sizes= chooses edges by their scores; give EdgeScores with it.")
    if reference is not None and not (are_nodes and fill == "mean"):
        raise InputError("reference= is for a list of sites with fill='mean'.")
    if are_nodes:
        result = evaluate_nodes(experiment, list(edges), fill, reference)  # type: ignore[arg-type]
    else:
        result = _evaluate_edges(experiment, edges, sizes, fill, rank)
    for note in result.notes:
        warn(note)
    return result


def _evaluate_edges(
    experiment: Experiment, edges: Any, sizes: Any, fill: str, rank: str
) -> Faithfulness:
    stream = ResidualStream(experiment)
    if not isinstance(edges, EdgeScores):
        return evaluate_circuits(
            experiment, stream, [_build_edge_mask(edges, stream.graph)], fill, curve=False
        )
    _validate_same_graph(edges.circuit_graph, stream.graph)
    if sizes is None:
        return evaluate_mib_curve(experiment, stream, edges, fill)
    return _evaluate_curve(experiment, stream, edges, fill, sizes, rank)


def _evaluate_curve(
    experiment: Experiment,
    stream: ResidualStream,
    scores: EdgeScores,
    fill: str,
    sizes: Any,
    rank: Any,
) -> Faithfulness:
    validate_count("sizes", sizes)
    counts = [
        _get_edge_count(size, scores.circuit_graph)
        for size in np.atleast_1d(np.array(sizes, object))
    ]
    if not counts:
        raise InputError("sizes is empty.")
    return evaluate_circuits(
        experiment, stream, [scores.select(count, rank).edge_mask for count in counts], fill
    )


def evaluate_mib_curve(
    experiment: Experiment, stream: ResidualStream, scores: EdgeScores, fill: str = "corrupted"
) -> Faithfulness:
    """Evaluate circuits at MIB's fractions of the ungrouped edge count, without dangling edges."""
    scores = scores.ungrouped()
    counts = [_get_edge_count(fraction, scores.circuit_graph) for fraction in MIB_FRACTIONS]
    rankings: list = ["absolute", "signed"] if (scores.values < 0).any() else ["absolute"]
    edge_masks = [
        scores.select(count, rank).pruned().edge_mask for rank in rankings for count in counts
    ]
    result = evaluate_circuits(experiment, stream, edge_masks, fill)
    values = result.circuit.assign_coords(size=counts * len(rankings))
    return replace(result, circuit=values[:, : len(counts)], signed=values[:, -len(counts) :])


def _get_edge_count(size: Any, graph: CircuitGraph) -> int:
    if isinstance(size, float) and not 0 <= size <= 1:
        raise InputError(f"The size {size} is neither a count (an int) nor a fraction from 0 to 1.")
    return int(size * graph.valid_edge_mask.sum()) if isinstance(size, float) else size


def _build_edge_mask(edges: Any, graph: CircuitGraph) -> np.ndarray:
    if isinstance(edges, EdgeSet):
        _validate_same_graph(edges.scores.circuit_graph, graph)
        return edges.edge_mask
    with suppress(InputError):
        return graph.ungrouped.build_edge_mask(edges)
    return graph.build_edge_mask(edges)


def _validate_same_graph(edge_graph: CircuitGraph, graph: CircuitGraph) -> None:
    if edge_graph not in (graph, graph.ungrouped):
        raise InputError(f"These edges are of a model with {edge_graph}, and this one has {graph}.")


def evaluate_circuits(
    experiment: Experiment,
    stream: ResidualStream,
    circuits: list[np.ndarray],
    fill: str,
    curve: bool = True,
) -> Faithfulness:
    """Evaluate `circuits`, which are edge masks of the stream's graph or of its ungrouped form."""
    means = _compute_mean_terms(experiment, stream) if fill == "mean" else None
    edge_masks = circuits if means is None else [*circuits, np.zeros_like(circuits[0])]
    result = run_circuits(experiment, stream, edge_masks, means)
    scores = experiment.collect_scores(result)
    example_coords = {"example": experiment.examples}
    empty_scores = scores.corrupted if means is None else scores.patched[:, -1]
    sizes = [int(edge_mask.sum()) for edge_mask in circuits]
    values = xr.DataArray(scores.patched[:, : len(sizes)], example_coords | {"size": sizes})
    baselines = (
        xr.DataArray(scores.clean, example_coords),
        xr.DataArray(empty_scores, example_coords),
    )
    return Faithfulness(
        experiment.scorer.name,
        values if curve else values[:, 0],
        *baselines,
        doubts=scores.warnings,
    )


def run_circuits(
    experiment: Experiment,
    stream: ResidualStream,
    circuits: list[np.ndarray],
    means: list[Tensor] | None = None,
) -> TaskResult:
    """Return a result whose output is the `[sequence, circuit]` score of each circuit."""

    def score_microbatch(
        executor: Executor, items: Sequence[int], advance: ProgressCallback
    ) -> TaskOutput:
        runner = CircuitRunner(executor, stream, means)
        by_circuit = []
        for i in items:
            by_circuit.append(runner.score_circuit(circuits[i]))
            advance(1 / len(items))
        scores = torch.stack(by_circuit, 1)
        return TaskOutput(scores, {"found": scores})

    # The means depend on all examples, which the plan's digest already covers.
    settings = "circuits", means is None, circuits
    circuit_task = Task(
        "testing circuits",
        score_microbatch,
        len(circuits),
        settings,
        stream.rewired_memory,
        shares_passes=False,
    )
    return run_task(stream.build_plan(experiment), experiment.options, circuit_task)


class CircuitRunner:
    """Runs any number of circuits on one microbatch."""

    def __init__(
        self, executor: Executor, stream: ResidualStream, means: list[Tensor] | None = None
    ) -> None:
        self.executor = executor
        self.stream = stream
        self.means = means
        self.request = gradients.build_interpolated_request(executor, [stream.input], 0.0)
        if means is not None:  # The means differ from the clean activations at every token.
            self.request.starts[:] = 0
        self._ablation_terms: list[Tensor] = []

    def score_circuit(self, edge_mask: np.ndarray) -> Tensor:
        graph = self.stream.graph
        clean = self.executor.get_baseline_scores()
        member_masks = (
            edge_mask[None]
            if edge_mask.shape == graph.valid_edge_mask.shape
            else edge_mask[graph.ungrouped_indices]
        )
        if member_masks[:, graph.valid_edge_mask].all():
            return clean
        with self.executor.open_pass([self.request]) as forward_pass:
            self._attach_hooks(forward_pass, member_masks, torch.from_numpy(member_masks).float())
            scores = self.executor.score_rows(forward_pass.sequences, forward_pass.compute_logits())
        # If the clean and corrupted sequences are identical, ablation only changes the rounding.
        differs = torch.from_numpy(self.request.starts < NO_CHANGE).to(clean.device)
        return scores.where(differs, clean)

    def compute_edge_gradients(self, edge_mask: np.ndarray) -> np.ndarray:
        """Return the first-order decrease of the summed metric from ablating each kept edge."""
        mask = torch.from_numpy(edge_mask[None]).float().requires_grad_()
        with gradients.open_gradient_pass(self.executor, self.request) as (forward_pass, backward):
            self._attach_hooks(forward_pass, edge_mask[None], mask)
            [gradient] = backward({"mask": mask})
        return np.zeros(edge_mask.shape) if gradient is None else gradient[0].numpy() * edge_mask

    def _attach_hooks(self, forward_pass: Pass, edge_mask: np.ndarray, mask: Tensor) -> None:
        if not self._ablation_terms:
            with torch.no_grad():
                self._ablation_terms = self._get_ablation_terms(forward_pass)
        ablation_deltas = track_ablation_deltas(forward_pass, self.stream, self._ablation_terms)
        provider = MaskedInputProvider(
            self.stream, ablation_deltas, edge_mask, mask.to(self._ablation_terms[0].device)
        )
        rewire_readers(forward_pass, self.stream, provider)
        ungroup_query_heads(forward_pass, self.stream, provider)

    def _get_ablation_terms(self, forward_pass: Pass) -> list[Tensor]:
        if self.means is None:
            return self.stream.compute_corrupted_terms(self.executor, forward_pass)
        _, pos = forward_pass.get_flat_token_indices(
            self.executor.target_activations[self.stream.input].shape[1]
        )
        return [mean[np.minimum(pos, len(mean) - 1)].transpose(0, 1) for mean in self.means]


def _compute_mean_terms(experiment: Experiment, stream: ResidualStream) -> list[Tensor]:
    """Return each writer's mean term over the corrupted prompts, as `[pos, writer, d]` tensors."""
    plan = stream.build_plan(experiment)
    clean, corrupted = plan.all_inputs
    positions = [
        pad_indices(list(map(range, inputs.prompt_lengths))) for inputs in (corrupted, clean)
    ]
    # An example with several answers has several sequences. Only its first enters the mean.
    first_sequences = np.searchsorted(experiment.edit_builder.example_indices, experiment.examples)
    positions[0][np.setdiff1d(plan.sequences, first_sequences)] = -1

    def average_shards(shards: Iterator[ResultShard]) -> list[Tensor]:
        means = [RunningMean(*positions) for _ in range(1 + 2 * len(stream.layers))]
        for shard in shards:
            for mean, terms in zip(
                means, stream.compute_terms(shard.by_sequence.__getitem__), strict=True
            ):
                mean.add_batch(
                    shard.sequences, terms.transpose(0, 1).unflatten(0, (len(shard.sequences), -1))
                )
        return [mean.compute_table() for mean in means]

    recording_plan = Plan(
        plan.structure,
        replace(corrupted, readout_positions=None),
        selected_sequences=first_sequences.tolist(),
    )
    with analysis_mode(plan.structure.wrapper):
        return record_activations(
            recording_plan, experiment.options.derive_preliminary_options(), average_shards
        )
