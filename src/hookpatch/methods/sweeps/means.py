"""Mean activations over reference inputs, computed at the positions that they will replace."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hookpatch.engine import Options, ResultShard, record_activations
from hookpatch.errors import InputError, SiteError
from hookpatch.experiment.edit_builder import EditBuilder, build_value_index_table
from hookpatch.hooks.edits import TableLookup
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.inputs.answers import move_trailing_space
from hookpatch.inputs.encoder import Inputs
from hookpatch.inputs.examples import Examples, group_indices
from hookpatch.model import Model


class RunningMean:
    """Accumulates mean activations at `positions`, to be written at `fill_positions`.

    Both arrays are `[example, k]`, padded with -1. If all examples have the same number of
    positions, each of the `k` slots has a separate mean. Otherwise all positions share one mean,
    except for a prompt's first token, whose activations are large enough to dominate the others.
    """

    def __init__(self, positions: np.ndarray, fill_positions: np.ndarray) -> None:
        self.positions = positions
        self.fill_positions = fill_positions
        counts = np.concatenate([(indices >= 0).sum(1) for indices in (positions, fill_positions)])
        self.has_mean_per_slot = len(set(counts) - {0}) == 1
        self._total: Any = None

    def get_slot_indices(self, positions: np.ndarray) -> np.ndarray:
        """Return the index of the mean that each of the `[example, k]` `positions` uses."""
        return (
            np.indices(positions.shape)[1] if self.has_mean_per_slot else np.minimum(positions, 1)
        )

    def add_batch(self, examples: np.ndarray, values: Tensor) -> None:
        """Accumulate `values`, the `[example, pos, ...]` activations of `examples`."""
        positions = self.positions[examples]
        row, k = np.nonzero(positions >= 0)
        selected = values[row, positions[row, k]].to(
            torch.promote_types(values.dtype, torch.float32)
        )
        if self._total is None:
            slot_count = self.positions.shape[1] if self.has_mean_per_slot else 2
            self._total = selected.new_zeros(slot_count, *selected.shape[1:])
        slots = torch.from_numpy(self.get_slot_indices(positions)[row, k])
        self._total.index_add_(0, slots.to(selected.device), selected)

    def compute_table(self) -> Tensor:
        """Return the means, with shape `[slot, ...]`."""
        observed_slots, required_slots = (
            self.get_slot_indices(indices)[indices >= 0]
            for indices in (self.positions, self.fill_positions)
        )
        counts = np.bincount(observed_slots, minlength=len(self._total))
        if not counts[required_slots].all():
            raise InputError(
                "The reference has no matching token for some of the positions that fill='mean' "
                "replaces."
            )
        counts = counts.reshape(-1, *[1] * (self._total.ndim - 1))
        return self._total / torch.from_numpy(np.maximum(counts, 1)).to(self._total)


class MeanRequest(NamedTuple):
    """A mean over the reference's `[example, k]` `positions`, for `[run, k]` `fill_positions`."""

    resolved_site: ResolvedSite
    positions: np.ndarray
    fill_positions: np.ndarray


def compute_means(
    reference: EditBuilder, requests: Sequence[MeanRequest], options: Options
) -> list[TableLookup]:
    """Compute the mean for each of `requests`, and return each as an edit value."""

    def accumulate_means(shards: Iterator[ResultShard]) -> list[RunningMean]:
        running_means = [
            RunningMean(request.positions, request.fill_positions) for request in requests
        ]
        for shard in shards:
            for request_indices in group_indices(request.resolved_site for request in requests):
                resolved_site = requests[request_indices[0]].resolved_site
                if not (values := shard.by_sequence[resolved_site]).is_floating_point():
                    raise SiteError(f"{resolved_site.site!r} holds integers, which have no mean.")
                for i in request_indices:
                    running_means[i].add_batch(shard.sequences, values)
        return running_means

    def build_lookup(resolved_site: ResolvedSite, mean: RunningMean) -> TableLookup:
        table = mean.compute_table()[None]
        slots = (
            build_value_index_table(mean.fill_positions, mean.get_slot_indices(mean.fill_positions))
            if table.shape[1] > 1
            else None
        )
        return TableLookup(table, slots=slots, has_key_axis=resolved_site.has_key_axis)

    plan = reference.build_recording_plan([request.resolved_site for request in requests])
    running_means = record_activations(plan, options.derive_preliminary_options(), accumulate_means)
    return [
        build_lookup(request.resolved_site, mean)
        for request, mean in zip(requests, running_means, strict=True)
    ]


def encode_reference(model: Model, reference: Inputs) -> Examples:
    [inputs], _ = move_trailing_space(model.encoder, [reference], None)
    return model.encoder.encode(inputs, "reference")


def get_all_positions(edit_builder: EditBuilder, resolved_site: ResolvedSite) -> np.ndarray:
    """Return all positions of each prompt at `resolved_site`, with shape `[run, k]`."""
    positions = (
        edit_builder.resolve_positions(resolved_site, slice(None))
        if resolved_site.has_positions
        else None
    )
    return (
        np.zeros((len(edit_builder.example_indices), 1), dtype=int)
        if positions is None
        else positions
    )
