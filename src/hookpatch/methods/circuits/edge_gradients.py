"""First-order edge scores: each reader's gradient times each upstream writer's term difference.

All readers of one residual state receive the same input, so the forward pass needs no rewiring. It
only records the gradient at each projection's output. Each reader's columns of that gradient are
then backpropagated through the projection and the norm, one layer at a time. The gradients of
several passes are summed first, because the product with the differences is the largest cost.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hookpatch.engine import MemoryDemand, Pass, gradients
from hookpatch.hooks.hook_points import ModuleOutput
from hookpatch.hooks.state import set_grad_mode
from hookpatch.methods.circuits.layer import Layer
from hookpatch.methods.circuits.readers import Projection
from hookpatch.methods.circuits.stream import ResidualStream
from hookpatch.utils.transfers import upload_arrays


class PassGradients(NamedTuple):
    """The tensors recorded in one forward and backward pass. Each is `[token, width]`."""

    by_source: dict[Any, Tensor]
    """The gradient at each resolved site and each `Projection` that the metric depends on."""
    states: dict[Layer, Tensor]
    """The residual stream at the input of each layer."""


def estimate_memory(stream: ResidualStream, pass_count: int) -> MemoryDemand:
    """Return the memory demand of the writers' differences and `pass_count` `PassGradients`."""
    width = stream.graph.width
    calls = [projection.call for layer in stream.layers for projection in layer.projections]
    projections_width = sum((call.output_shape or ())[-1] for call in calls)
    pass_width = projections_width + 2 * len(stream.layers) * width
    return MemoryDemand(True, len(stream.graph.writers) * width, pass_count * pass_width)


def record_gradients(
    forward_pass: Pass, stream: ResidualStream, backward: Callable[[gradients.Leaves], Sequence]
) -> PassGradients:
    """Run a pass from `gradients.open_gradient_pass`, and return its gradients and states."""
    leaves: gradients.Leaves = {}
    states: dict[Layer, Tensor] = {}

    def save_state(layer: Layer, activation: Tensor) -> Tensor:
        states[layer] = activation.detach().flatten(0, 1).clone()
        return activation

    for resolved_site in (
        stream.input,
        *(layer.resolved_sites["mlp_in"] for layer in stream.layers),
        stream.output,
    ):
        forward_pass.add_hook_fn(
            resolved_site, functools.partial(gradients.add_gradient_leaf, leaves, resolved_site)
        )
    for layer in stream.layers:
        forward_pass.add_hook_fn(
            layer.resolved_sites["resid_pre"], functools.partial(save_state, layer)
        )
        for projection in layer.projections:
            output = ModuleOutput(projection.call.module, runs_first=True)
            forward_pass.add_hook(
                output, functools.partial(gradients.add_gradient_leaf, leaves, projection)
            )
    pairs = zip(leaves, backward(leaves), strict=True)
    by_source = {key: gradient.flatten(0, -2) for key, gradient in pairs if gradient is not None}
    return PassGradients(by_source, states)


class EdgeProducts:
    """Accumulates gradient times difference for every edge, over passes of the same tokens.

    Args:
        changes: Each writer's corrupted term minus its clean term, `[writer, token, d]`.
        token_subsets: Arrays of token indices. Products are also accumulated for each separately.
    """

    def __init__(
        self, stream: ResidualStream, changes: Tensor, token_subsets: list[np.ndarray]
    ) -> None:
        self.stream = stream
        self.changes = changes
        indices = upload_arrays(changes.device, *token_subsets) if token_subsets else ()
        self._subsets: list[Any] = [slice(None), *indices]
        self.products = changes.new_zeros(len(self._subsets), *stream.graph.valid_edge_mask.shape)
        """`[subset, reader, writer]`. Subset 0 is all tokens, followed by `token_subsets`."""
        counts = sorted({reader.upstream_count for reader in stream.graph.readers})
        sums = (changes[start:end].sum(0) for start, end in itertools.pairwise([0, *counts]))
        self._upstream_changes = dict(zip(counts, itertools.accumulate(sums), strict=True))

    def add_passes(self, passes: list[PassGradients]) -> Tensor:
        """Add to `products`, and return `[token, pass, reader]` sums over each reader's edges."""
        readers = self.stream.graph.readers
        by_token = self.changes.new_zeros(self.changes.shape[1], len(passes), len(readers))
        for span, by_pass in self._compute_reader_gradients(passes):
            upstream = readers[span.start].upstream_count
            total = self.changes.new_zeros(span.stop - span.start, *self.changes.shape[1:])
            for index, gradient in enumerate(by_pass):
                if gradient is not None:
                    gradient = gradient.to(total)
                    total += gradient
                    change = self._upstream_changes[upstream]
                    by_token[:, index, span] = torch.einsum("rtd,td->tr", gradient, change)
            for products, tokens in zip(self.products, self._subsets, strict=True):
                changes = self.changes[:upstream, tokens].flatten(1)
                products[span, :upstream] += total[:, tokens].flatten(1) @ changes.T
        return by_token

    def _compute_reader_gradients(
        self, passes: list[PassGradients]
    ) -> Iterator[tuple[slice, Iterator[Tensor | None]]]:
        """Yield each range of readers that share a state, and their gradients in each pass.

        The gradients are `[reader, token, d]`, or None if the metric does not depend on them.
        """
        graph = self.stream.graph

        def get_resolved_site_gradients(resolved_site: Any) -> Iterator[Tensor | None]:
            by_pass = (recorded.by_source.get(resolved_site) for recorded in passes)
            return (None if gradient is None else gradient[None] for gradient in by_pass)

        for index, layer in enumerate(self.stream.layers):
            first_reader = graph.get_first_reader_index(index)
            mlp_reader = graph.get_first_reader_index(index + 1) - 1
            yield (
                slice(first_reader, mlp_reader),
                _compute_attention_gradients(layer, mlp_reader - first_reader, passes),
            )
            yield (
                slice(mlp_reader, mlp_reader + 1),
                get_resolved_site_gradients(layer.resolved_sites["mlp_in"]),
            )
        last_reader = len(graph.readers) - 1
        yield slice(last_reader, last_reader + 1), get_resolved_site_gradients(self.stream.output)


def _compute_attention_gradients(
    layer: Layer, reader_count: int, passes: list[PassGradients]
) -> Iterator[Tensor | None]:
    """Yield, for each pass, the residual stream gradient through each q, k and v reader."""
    weights: dict[Projection, Tensor] = {}
    for by_source, states in passes:
        active_projections = [
            projection for projection in layer.projections if projection in by_source
        ]
        if not active_projections:
            yield None
            continue
        # The first layer on a device receives the residual stream from the previous device.
        state = states[layer].to(by_source[active_projections[0]])
        after_norm = state.new_zeros(reader_count, *state.shape)
        for projection in active_projections:
            if projection not in weights:
                weights[projection] = projection.get_weights(state)
            by_reader = projection.split_output(by_source[projection]).transpose(0, 1)
            before_projection = torch.bmm(by_reader, weights[projection])
            projection.add_to_readers(after_norm, before_projection.to(state))
        with set_grad_mode(True):
            copies = state.expand_as(after_norm).requires_grad_()
            normed = layer.apply_norm(copies, state)
        yield torch.autograd.grad(normed, copies, after_norm)[0]
