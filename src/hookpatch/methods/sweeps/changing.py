"""Finds the features of a wide basis whose latents a sweep would change."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from hookpatch.engine import Cell, Executor, ResultShard, record_activations
from hookpatch.experiment.experiment import Experiment
from hookpatch.hooks.edits import Edit, FunctionValue, TableLookup
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.methods.sweeps.means import get_all_positions

ZERO = TableLookup(torch.zeros(1, 1, 1, device="cpu"))
"""An edit value of zero, which changes exactly the active features."""


def find_changed_features(
    experiment: Experiment, edits: Sequence[Edit]
) -> dict[ResolvedSite, np.ndarray]:
    """Return, for each resolved site, the features that any of `edits` changes in any example."""
    comparable_edits = [_make_comparable(experiment, edit) for edit in edits]
    plan = experiment.build_plan(
        [Cell((edit,)) for edit in comparable_edits]
    ).derive_recording_plan()

    def find_changed_unit_masks(executor: Executor) -> dict[int, Tensor]:
        by_edit = (executor.request_builder.find_changed_units(edit).T for edit in comparable_edits)
        return dict(enumerate(map(torch.from_numpy, by_edit)))

    def merge_shards(shards: Iterator[ResultShard]) -> dict[ResolvedSite, np.ndarray]:
        changed_masks = {
            edit.resolved_site: np.zeros(edit.resolved_site.width, dtype=bool) for edit in edits
        }
        for shard in shards:
            for i, edit in enumerate(edits):
                changed_masks[edit.resolved_site] |= shard.by_sequence[i].numpy().any(0)
        return {
            resolved_site: np.flatnonzero(is_changed)
            for resolved_site, is_changed in changed_masks.items()
        }

    return record_activations(
        plan, experiment.options.derive_preliminary_options(), merge_shards, find_changed_unit_masks
    )


def _make_comparable(experiment: Experiment, edit: Edit) -> Edit:
    """Replace a function value with `ZERO` if the function maps zero latents to zero.

    Any other function is kept, and is treated as changing every feature.
    """
    if not isinstance(edit.value, FunctionValue):
        return edit
    positions = (
        get_all_positions(experiment.edit_builder, edit.resolved_site)
        if edit.positions is None
        else edit.positions
    )
    device = experiment.edit_builder.structure.wrapper.device
    zero_inputs = (
        torch.zeros(1, token_count, 1, device=device)
        for token_count in set((positions >= 0).sum(1).tolist()) - {0}
    )
    activates_features = any(edit.value.apply_to_batch(latents).any() for latents in zero_inputs)
    return edit if activates_features else edit._replace(value=ZERO)
