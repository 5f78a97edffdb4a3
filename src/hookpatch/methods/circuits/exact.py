"""Ablates each edge individually and exactly, by editing what its reader computes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hookpatch.engine import (
    Executor,
    ProgressCallback,
    Request,
    Task,
    TaskOutput,
    TaskResult,
    ValueSource,
    run_task,
    score_requests,
)
from hookpatch.experiment.experiment import Experiment
from hookpatch.hooks.edits import Edit
from hookpatch.hooks.hook_points import ModuleOutput
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.methods.circuits.layer import Layer
from hookpatch.methods.circuits.readers import Projection
from hookpatch.methods.circuits.stream import ResidualStream, resolve_output_site


def ablate_each_edge(
    experiment: Experiment, stream: ResidualStream, edge_mask: np.ndarray
) -> TaskResult:
    """Return a result whose output is the effect of each selected edge, summed over sequences."""
    outputs = {
        projection: _resolve_projection_site(layer, projection)
        for layer in stream.layers
        for projection in layer.projections
    }
    reader_sites = [
        layer.resolved_sites[kind] for layer in stream.layers for kind in ("resid_pre", "mlp_in")
    ]
    plan = stream.build_plan(experiment, [*reader_sites, *outputs.values(), stream.output])
    summand = experiment.scorer.summand_fn or torch.clone
    edges = np.flatnonzero(edge_mask)

    def score_microbatch(
        executor: Executor, items: Sequence[int], advance: ProgressCallback
    ) -> TaskOutput:
        item_mask = np.zeros_like(edge_mask)
        total = np.zeros(edge_mask.shape)
        item_mask.flat[edges[items]] = True
        requests = _ExactRequests(stream, executor, outputs, item_mask)
        scores = score_requests(executor, requests, len(items), advance)
        effects = summand(scores) - summand(executor.get_baseline_scores())[:, None]
        total[item_mask] = effects.cpu().double().sum(0).numpy()
        return TaskOutput(scores, totals={"found": torch.from_numpy(total)})

    return run_task(
        plan,
        experiment.options,
        Task("cutting edges", score_microbatch, len(edges), ("edges", edge_mask)),
    )


def _resolve_projection_site(layer: Layer, projection: Projection) -> ResolvedSite:
    """Return the site of a projection's output, split into units that each have a single reader."""
    call = projection.call
    column_readers = np.argsort(projection.columns, None) // projection.columns.shape[1]
    unit_width = int(
        np.gcd.reduce([*np.flatnonzero(np.diff(column_readers)) + 1, len(column_readers)])
    )
    resolved_site = resolve_output_site(call, layer.resolved_sites["resid_pre"])
    # The edge replaces the projection's raw output, so hooks and persistent edits still apply.
    point = ModuleOutput(call.module, runs_first=True)
    return replace(
        resolved_site,
        point=point,
        unit_count=len(column_readers) // unit_width,
        has_concatenated_heads=True,
    )


def _build_relayed_edit(resolved_site: ResolvedSite, units: tuple[int, ...] | None = None) -> Edit:
    return Edit(resolved_site, ValueSource.FIRST_PASS, units, includes_answer=True)


class _ExactRequests:
    """Yields one request for each selected edge. Cells are numbered in row-major mask order."""

    def __init__(
        self,
        stream: ResidualStream,
        executor: Executor,
        outputs: dict[Projection, ResolvedSite],
        edge_mask: np.ndarray,
    ):
        self.stream = stream
        self.request_builder = executor.request_builder
        self.outputs = outputs
        self.edge_mask = edge_mask
        self.cell_indices = (np.cumsum(edge_mask) - 1).reshape(edge_mask.shape)
        self.changes = stream.compute_term_differences(executor).unflatten(
            1, executor.target_activations[stream.input].shape[:2]
        )

    def __iter__(self) -> Iterator[Request | None]:
        graph = self.stream.graph
        for i, layer in enumerate(self.stream.layers):
            yield from self._build_attention_requests(layer, graph.get_first_reader_index(i))
            yield from self._build_reader_requests(
                layer.resolved_sites["mlp_in"], graph.get_first_reader_index(i + 1) - 1
            )
        yield from self._build_reader_requests(self.stream.output, len(graph.readers) - 1)

    def _compute_patched_input(self, resolved_site: ResolvedSite, writer: np.integer) -> Tensor:
        baseline = self.request_builder.target_activations[resolved_site]
        return (baseline + self.changes[writer].to(baseline.device)).to(baseline)

    def _build_reader_requests(
        self, resolved_site: ResolvedSite, reader: int
    ) -> Iterator[Request | None]:
        for writer in np.flatnonzero(self.edge_mask[reader]):
            self.request_builder.set_first_pass_values(
                {resolved_site: self._compute_patched_input(resolved_site, writer)}
            )
            yield self.request_builder.build_request(
                self.cell_indices[reader, writer], [_build_relayed_edit(resolved_site)]
            )

    def _build_attention_requests(
        self, layer: Layer, first_reader: int
    ) -> Iterator[Request | None]:
        edits_by_reader: dict[int, list[Edit]] = {}
        for projection in layer.projections:
            resolved_site = self.outputs[projection]
            for reader, columns in zip(
                first_reader + projection.readers, projection.columns, strict=True
            ):
                units = np.unique(
                    columns // (resolved_site.width // (resolved_site.unit_count or 1))
                )
                edits_by_reader.setdefault(reader, []).append(
                    _build_relayed_edit(resolved_site, tuple(units))
                )
        input_site = layer.resolved_sites["resid_pre"]
        for writer in np.flatnonzero(self.edge_mask[list(edits_by_reader)].any(0)):
            # One projection of the patched residual stream yields the columns of every reader.
            patched_residual = self._compute_patched_input(input_site, writer)
            changed = (patched_residual != self.request_builder.target_activations[input_site]).any(
                -1
            )
            for projection in layer.projections:
                resolved_site = self.outputs[projection]
                table = self.request_builder.target_activations[resolved_site].clone()
                projected = projection.call.module.forward(
                    layer.apply_norm(patched_residual[changed][None], table)
                )
                table[changed] = resolved_site.read_activation(projected, 1)[0].to(table)
                self.request_builder.set_first_pass_values({resolved_site: table})
            for reader, edits in edits_by_reader.items():
                if self.edge_mask[reader, writer]:
                    yield self.request_builder.build_request(
                        self.cell_indices[reader, writer], edits
                    )
