"""`ResidualStream` decomposes the residual stream into writers, and locates its readers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hookpatch.adapters.blocks import Block
from hookpatch.adapters.site_kinds import SiteResolver
from hookpatch.adapters.stacks import get_non_sequential_reason
from hookpatch.adapters.structure import ModelStructure
from hookpatch.adapters.trace import Call
from hookpatch.engine import Executor, MemoryDemand, Pass, Plan
from hookpatch.errors import SiteError
from hookpatch.experiment.experiment import Experiment
from hookpatch.hooks.hook_points import ModuleOutput
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.hooks.sites import Site
from hookpatch.hooks.state import set_grad_mode
from hookpatch.methods.circuits.layer import ActivationReader, Layer
from hookpatch.methods.circuits.persistent_edits import adapt_persistent_edits
from hookpatch.methods.circuits.readers import (
    assign_columns_to_readers,
    build_projection,
    find_input_projections,
)
from hookpatch.results.circuit_graph import CircuitGraph

_SITE_KINDS = ("resid_pre", "head", "head_out", "attn_out", "mlp_in", "mlp_out", "resid_post")


class ResidualStream:
    def __init__(self, experiment: Experiment) -> None:
        structure = experiment.edit_builder.structure
        try:
            self.layers = _build_layers(structure)
            self.graph = _build_graph(self.layers)
            self._plan_inputs = [
                adapt_persistent_edits(inputs, self.layers, structure)
                for inputs in experiment.plan_inputs
            ]
        except SiteError as error:
            raise SiteError(
                f"Edges are refused on this {structure.display_name}: {error.reason}."
            ) from None
        self.input = self.layers[0].resolved_sites["resid_pre"]
        self.output = self.layers[-1].resolved_sites["resid_post"]
        # One vector per writer and token is larger than the widest tensor of an ordinary pass.
        graph = self.graph
        writers_width = len(graph.writers) * graph.width
        # A rewired pass also stores their gradients, and each reader's input and its gradient.
        gradient_width = writers_width + 2 * len(graph.readers) * graph.width
        self.rewired_memory = MemoryDemand(True, writers_width, gradient_width)
        edited = {edit.resolved_site.base_site for edit in self._plan_inputs[0].persistent_edits}
        self.layers = [
            replace(layer, has_edited_terms=layer.resolved_sites["head_out"] in edited)
            for layer in self.layers
        ]

    @property
    def writer_resolved_sites(self) -> list[ResolvedSite]:
        """The resolved sites that `compute_terms` reads."""
        return [
            self.input,
            *(
                resolved_site
                for layer in self.layers
                for resolved_site in layer.writer_resolved_sites
            ),
        ]

    def build_plan(self, experiment: Experiment, extra_sites: Sequence[ResolvedSite] = ()) -> Plan:
        """Return a plan that records the writers, and also `extra_sites` for the clean inputs."""
        clean, corrupted = self._plan_inputs
        clean = replace(clean, recorded_sites=(*self.writer_resolved_sites, *extra_sites))
        plan_inputs = clean, replace(corrupted, recorded_sites=tuple(self.writer_resolved_sites))
        return replace(experiment, plan_inputs=plan_inputs).build_plan()

    def compute_terms(self, read_activation: ActivationReader) -> Iterator[Tensor]:
        """Yield the writers' residual terms in order, as float32 `[writer, token, d]` chunks."""
        yield convert_to_term(read_activation(self.input))
        for layer in self.layers:
            yield layer.compute_head_terms(read_activation)
            yield convert_to_term(read_activation(layer.resolved_sites["mlp_out"]))

    def compute_term_differences(
        self, executor: Executor, layout: Callable[[Tensor], Tensor] = torch.clone
    ) -> Tensor:
        """Return each writer's corrupted term minus its clean term, `[writer, token, d]`."""
        corrupted = self.compute_terms(
            lambda resolved_site: layout(executor.request_builder.get_source_values(resolved_site))
        )
        pairs = zip(
            corrupted,
            self.compute_terms(
                lambda resolved_site: layout(executor.target_activations[resolved_site])
            ),
            strict=True,
        )
        # Preallocate this largest tensor of the task: `torch.cat` would need twice the memory.
        like = convert_to_term(layout(executor.target_activations[self.input]))
        changes = like.new_empty(len(self.graph.writers), *like.shape[1:])
        start = 0
        for corrupted_term, clean_term in pairs:
            changes[start : start + len(corrupted_term)] = (corrupted_term - clean_term).to(
                changes.device
            )
            start += len(corrupted_term)
        return changes

    def compute_corrupted_terms(self, executor: Executor, forward_pass: Pass) -> list[Tensor]:
        """Return the writers' terms for the corrupted inputs, at the tokens of `forward_pass`."""
        with set_grad_mode(False):
            return list(
                self.compute_terms(
                    lambda resolved_site: forward_pass.gather_to_layout(
                        executor.request_builder.get_source_values(resolved_site)
                    )
                )
            )


def resolve_output_site(call: Call | None, like: ResolvedSite) -> ResolvedSite:
    """Return a resolved site for the output of `call`, which is in the same block as `like`."""
    if call is None or len(call.output_shape or ()) != 3:
        raise SiteError("its attention's linear layers do not keep the stream's shape")
    site = Site(path=call.path)
    width = (call.output_shape or ())[-1]
    return replace(
        like, site=site, point=ModuleOutput(call.module), trace_order=call.end, width=width
    )


def convert_to_term(activation: Tensor) -> Tensor:
    return activation.flatten(0, 1).float()[None]


def _build_layers(structure: ModelStructure) -> list[Layer]:
    blocks = structure.get_blocks()
    for block in blocks:
        _validate_block_structure(block)
    if reason := get_non_sequential_reason(blocks):
        raise SiteError(reason)
    is_manual = blocks[0].attention_nodes[0].function == "softmax"
    kinds = (*_SITE_KINDS, *(["pattern"] if is_manual else "qkv"))
    structure.validate_site_kinds([Site(kind) for kind in kinds])
    layers = []
    readers_by_signature = {}
    for block in blocks:
        resolved_sites = {
            kind: structure.resolve_site(Site(kind, block.layer))[0] for kind in kinds
        }
        resolved_sites["projected"] = resolve_output_site(
            block.output_projection, like=resolved_sites["resid_pre"]
        )
        norm, calls = find_input_projections(block)
        signature = tuple(
            (type(c.module), c.output_shape) for c in block.attention_call.iter_calls()
        )
        if signature not in readers_by_signature:
            readers_by_signature[signature] = assign_columns_to_readers(
                structure, calls, resolved_sites
            )
        projections = [
            build_projection(call, column_readers)
            for call, column_readers in zip(calls, readers_by_signature[signature], strict=True)
        ]
        _, is_rescaled = SiteResolver(block, Site("head")).get_writer_projection()
        layers.append(Layer(block, resolved_sites, norm, projections, is_rescaled))
    return layers


def _validate_block_structure(block: Block) -> None:
    if not block.stream or not block.is_purely_additive:
        raise SiteError("its stream is not a plain sum of branches, as after a post-norm")
    if len(block.branches) != 2 or len(block.attention_nodes) != 1 or len(block.mlp_branches) != 1:
        raise SiteError(f"its layer {block.layer} is not one attention and one MLP")


def _build_graph(layers: list[Layer]) -> CircuitGraph:
    def build_layer_graph(layer: Layer) -> CircuitGraph:
        block = layer.block
        resolved_sites = layer.resolved_sites
        heads, keys, values = (
            resolved_sites.get(kind, resolved_sites["head"]).unit_count or 0 for kind in "qkv"
        )
        covered_readers = np.unique(np.concatenate([p.readers for p in layer.projections]))
        if keys != values or len(covered_readers) != heads + keys + values:
            raise SiteError("its q, k and v do not each have a separate projection")
        mlp_input = block.find_branch_input(block.mlp_branches[0])
        parallel = mlp_input is not None and mlp_input.origin is block.stream[0].origin
        return CircuitGraph(len(layers), heads, keys, parallel, block.shape[-1])

    graphs = set(map(build_layer_graph, layers))
    if len(graphs) > 1:
        raise SiteError("its layers differ in their number of heads")
    return graphs.pop()
