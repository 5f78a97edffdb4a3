"""Edge input providers for a rewired pass: one evaluates circuits, and one trains them."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookpatch.engine import Pass
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.methods.circuits.rewiring import ReaderInputFunction, ReaderInputs
from hookpatch.methods.circuits.stream import ResidualStream
from hookpatch.utils.transfers import DeviceIndex, IndexBuffer, upload_arrays


def track_ablation_deltas(
    forward_pass: Pass, stream: ResidualStream, ablation_terms: list[Tensor]
) -> Iterator[Tensor]:
    """Return a lazy iterator of `ablation_terms` minus the writers' current terms.

    The chunks match those of `ResidualStream.compute_terms`. Each is available only after the pass
    has run its writers. Call this function before `rewire_readers`.
    """
    activations: dict[ResolvedSite, Tensor] = {}

    def save_activation(resolved_site: ResolvedSite, activation: Tensor) -> Tensor:
        activations[resolved_site] = activation.clone()
        return activation

    for resolved_site in stream.writer_resolved_sites:
        forward_pass.add_hook_fn(resolved_site, functools.partial(save_activation, resolved_site))
    device = ablation_terms[0].device
    terms = zip(ablation_terms, stream.compute_terms(activations.pop), strict=True)
    return (ablated.to(device) - current.to(device) for ablated, current in terms)


class MaskedInputProvider:
    """Gives each reader the current terms of its kept writers, and the ablated terms of the rest.

    `kept` is a boolean `[member, reader, writer]` mask. It has one member, unless query heads that
    share a key and a value head have separate edges. `mask` is `kept` as floats, and is read only
    where `kept` is true.
    """

    def __init__(
        self, stream: ResidualStream, deltas: Iterator[Tensor], kept: np.ndarray, mask: Tensor
    ) -> None:
        self.readers = stream.graph.readers
        self.deltas = deltas
        self.kept = kept
        self.mask = mask.flatten()
        self.member = 0
        """The index, within each key-value group, of the query head that is being computed."""
        self._writer_deltas: list[Tensor] = []
        self._totals: dict[int, Tensor] = {}
        """Maps a writer count n to the sum of the ablation deltas of the first n writers."""

    def __call__(self, readers: np.ndarray, indices: IndexBuffer) -> ReaderInputFunction:
        selections = []
        for member, kept in enumerate(self.kept[:, readers]):
            reader_indices = np.flatnonzero(kept.any(1))
            writers = np.flatnonzero(kept.any(0))
            edges = (member * len(self.readers) + readers[reader_indices, None]) * kept.shape[
                1
            ] + writers
            selections.append(
                (indices.add_array(reader_indices), writers, indices.add_array(edges))
            )
        upstream = self.readers[readers[0]].upstream_count
        return lambda state: self._mix_writers(state, upstream, *selections[self.member])

    def _mix_writers(
        self,
        state: Tensor,
        upstream: int,
        reader_indices: DeviceIndex,
        writers: np.ndarray,
        edges: DeviceIndex,
    ) -> ReaderInputs:
        """`edges` holds `[reader with kept edges, writer]` indices into the flattened mask."""
        while len(self._writer_deltas) < upstream:
            change = next(self.deltas)
            previous_total = self._totals.get(len(self._writer_deltas), 0)
            self._writer_deltas += change.unbind()
            self._totals[len(self._writer_deltas)] = previous_total + change.sum(0)
        default = state.to(self._totals[upstream]) + self._totals[upstream]
        if not len(writers):
            return ReaderInputs(default, reader_indices, default[:0])
        changes = torch.stack([self._writer_deltas[writer] for writer in writers]).flatten(1)
        weights = self.mask[edges(self.mask.device)].to(changes)
        inputs = torch.addmm(default.flatten(), weights, changes, alpha=-1)
        return ReaderInputs(default, reader_indices, inputs.unflatten(1, default.shape))


class InterpolatedInputProvider:
    """Adds a fraction of each writer's ablation delta to each reader's input.

    Every reader depends on all upstream writers. Autograd would copy their deltas for each reader,
    in both the forward and the backward pass, so the deltas and their gradients are stored in two
    `[token, writer, d]` buffers. A dummy scalar, `_link`, is passed from each writer to the next to
    order the backward pass.

    Args:
        fractions: The ablated fraction of each edge, `[row, reader, writer]`.
        rows: The row of `fractions` for each token.
    """

    def __init__(
        self, stream: ResidualStream, deltas: Iterator[Tensor], fractions: Tensor, rows: np.ndarray
    ) -> None:
        self.readers = stream.graph.readers
        self.deltas = deltas
        self.fractions = fractions
        [self.rows] = upload_arrays(fractions.device, rows)
        shape = len(rows), fractions.shape[2], stream.graph.width
        self._buffers = fractions.new_empty(shape), fractions.new_zeros(shape)
        self._link = fractions.new_zeros(())
        self._stored_count = 0

    def __call__(self, readers: np.ndarray, indices: IndexBuffer) -> ReaderInputFunction:
        upstream = self.readers[readers[0]].upstream_count
        all_readers = indices.add_array(np.arange(len(readers)))
        reader_index = indices.add_array(readers)
        return lambda state: ReaderInputs(
            state, all_readers, self._mix_deltas(state, upstream, reader_index)
        )

    def _mix_deltas(self, state: Tensor, upstream: int, readers: DeviceIndex) -> Tensor:
        while self._stored_count < upstream:
            delta = next(self.deltas).to(self.fractions).transpose(0, 1)
            buffer_slices = [
                buffer[:, self._stored_count : self._stored_count + delta.shape[1]]
                for buffer in self._buffers
            ]
            self._link = _StoreDeltas.apply(self._link, delta, buffer_slices)
            self._stored_count = self._stored_count + delta.shape[1]
        fractions = self.fractions[:, readers(self.fractions.device), :upstream][self.rows]
        upstream_buffers = [buffer[:, :upstream] for buffer in self._buffers]
        inputs = _MixDeltas.apply(self._link, state.to(fractions), fractions, upstream_buffers)
        return inputs.transpose(0, 1)


class _StoreDeltas(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, link: Tensor, delta: Tensor, buffer_slices: list[Tensor]) -> Tensor:
        deltas, context.gradients = buffer_slices
        deltas.copy_(delta)
        return link.clone()

    @staticmethod
    def backward(context: Any, link: Tensor) -> tuple:
        return link, context.gradients, None


class _MixDeltas(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, link: Tensor, state: Tensor, fractions: Tensor, upstream_buffers: list
    ) -> Tensor:
        context.held = fractions, *upstream_buffers
        return torch.baddbmm(state[:, None], fractions, upstream_buffers[0])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple:
        fractions, deltas, delta_gradients = context.held
        delta_gradients.baddbmm_(fractions.mT, gradient)
        return gradient.new_zeros(()), gradient.sum(1), gradient @ deltas.mT, None
