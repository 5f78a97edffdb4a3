"""Distributed alignment search (Geiger et al. 2023), in every cell of a grid at once.

1. Each (layer, position) cell has `rank` orthonormal directions, `Q`.
2. Each step runs the corrupted prompts with `x` replaced by `x + (x_clean - x) Q^T Q`. All cells
   are batched as rows of the same forward passes.
3. Adam updates each `Q` to move the metric towards its value in the clean run.
4. The learned directions and three baselines are scored on held-out pairs.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from hookpatch.directions import Directions
from hookpatch.engine import (
    Cell,
    Executor,
    ExecutorName,
    Options,
    Pass,
    Request,
    ResultShard,
    TrainingConfig,
    ValueSource,
    batch_requests,
    gradients,
    record_activations,
    train_parameter,
)
from hookpatch.errors import InputError, SiteError, validate_minimum
from hookpatch.experiment.experiment import Experiment
from hookpatch.experiment.preparing import prepare_paired_experiment
from hookpatch.hooks.edits import Edit, TableLookup
from hookpatch.hooks.paths import parse_site
from hookpatch.hooks.resolved_sites import ResolvedSite, apply_basis
from hookpatch.hooks.sites import KEY_KINDS, LayerSelection, Site, Stack
from hookpatch.hooks.state import disable_inference_mode
from hookpatch.hooks.undo_log import restore_state_on_error
from hookpatch.inputs.encoder import Inputs
from hookpatch.inputs.pairing import Align
from hookpatch.methods.sweeps.grid import Grid, Positions
from hookpatch.methods.sweeps.labelling import build_sweep_result
from hookpatch.metrics.builtin import MetricLike
from hookpatch.metrics.scorer import upcast_logits
from hookpatch.model import ModelLike
from hookpatch.results.subspaces import Subspaces
from hookpatch.utils.files import PathLike

_BASE_LEARNING_RATE = 0.5  # The approximate distance by which the first step moves a unit vector.
_MAX_MEAN_DIFFERENCE_PAIRS = 256


@restore_state_on_error
@disable_inference_mode()
def learn_subspace(
    model: ModelLike,
    clean: Inputs,
    corrupted: Inputs | None = None,
    metric: MetricLike = None,
    *,
    site: Site | str = "resid_post",
    rank: int = 1,
    layers: LayerSelection = None,
    pos: Positions = None,
    steps: int = 100,
    pairs_per_step: int = 8,
    held_out: float = 0.25,
    seed: int = 0,
    stack: Stack | None = None,
    align: Align = None,
    batch_size: int | None = None,
    progress: bool | None = None,
    rung: ExecutorName | None = None,
    checkpoint: PathLike | None = None,
) -> Subspaces:
    """Learn, for each layer and position, the subspace whose patch restores the clean metric.

    The loss is the squared distance from the clean run's metric, so overshoot is not rewarded.

    Args:
        site: A kind, or a `Site` that selects some heads or neurons.
        rank: The number of directions in each subspace.
        steps, pairs_per_step: The number of optimizer steps, and of pairs in each step.
        held_out: The fraction of the pairs that is held out for scoring.
        seed: The seed for the held-out split, the training order and the initial directions.
        layers, pos, stack, align, batch_size, progress, rung, checkpoint: As in `patch_sweep`.

    Returns:
        `Subspaces`.

    Example:
        >>> model, pairs = hp.wrap("gpt2"), hp.read_pairs()
        >>> found = hp.learn_subspace(model, pairs, layers=[10, 11], pos=-1, steps=5)
        >>> found.learned.recovery.shape, found.basis(layer=10)
        ((2, 1), <Directions: 1 of 768>)
    """
    validate_minimum("rank", rank, 1)
    validate_minimum("steps", steps, 1, maximum=100_000)
    validate_minimum("pairs_per_step", pairs_per_step, 1)
    validate_minimum("seed", seed, 0, maximum=None)
    options = Options(batch_size, progress, rung, checkpoint)
    experiment = prepare_paired_experiment(
        model, clean, corrupted, metric, "denoise", align, options
    )
    site = parse_site(site, experiment.edit_builder.structure.modules)
    if site.kind in (None, "embed", *KEY_KINDS) or site.basis is not None:
        raise SiteError(f"A subspace is learned at a kind of site with vectors, not at {site!r}.")
    test_experiment, train_experiment = experiment.split_examples(
        _get_held_out_count(held_out, len(experiment.examples)), seed
    )
    grid = Grid(test_experiment, site, ("layer", "pos"), layers, pos, stack)
    patcher = _SubspacePatcher(grid, site)
    initial_directions = patcher.sample_random_subspace(rank, seed)
    training = TrainingConfig(
        label="learning subspaces",
        initial_parameter=initial_directions,
        steps=steps,
        examples_per_step=pairs_per_step,
        learning_rate=_BASE_LEARNING_RATE / patcher.width**0.5,
        seed=seed,
        compute_value=_orthonormalize_rows,
        open_passes=patcher.iter_passes,
        compute_loss=_compute_loss,
        settings=None,
        memory=gradients.MEMORY_DEMAND,
    )
    learned = _orthonormalize_rows(
        train_parameter(train_experiment.build_plan(patcher.full_patch_cells), options, training)
    )
    subspaces_by_name = {
        "learned": learned,
        "mean_difference": patcher.compute_mean_difference(train_experiment, rank),
    }
    return patcher.build_result(subspaces_by_name | {"random": initial_directions})


def _get_held_out_count(held_out: float, pair_count: int) -> int:
    if not isinstance(held_out, float) or not 0 < held_out < 1:
        raise InputError(f"held_out={held_out!r} must be a fraction between 0 and 1.")
    if pair_count < 2:
        raise InputError("A subspace needs two pairs or more: some to learn from, some to test on.")
    return int(np.clip(round(held_out * pair_count), 1, pair_count - 1))


def _orthonormalize_rows(rows: Tensor, step: int = 0) -> Tensor:
    """Orthonormalize the `[cell, rank, d]` `rows`, keeping each span and first row's direction."""
    q, r = torch.linalg.qr(rows.mT)
    return q.mT * torch.where(r.diagonal(dim1=1, dim2=2) < 0, -1, 1)[..., None]


def _compute_loss(executor: Executor, runs: np.ndarray, scores: Tensor) -> Tensor:
    transform = executor.scorer.summand_fn or torch.clone
    return (
        transform(scores)
        - transform(executor.get_baseline_scores(executor.plan.clean_inputs)[runs])
    ).square()


class _SubspacePatcher:
    """Builds and scores patches that are restricted to a `[rank, d]` subspace for each cell."""

    def __init__(self, grid: Grid, site: Site) -> None:
        self.grid = grid
        self.site = site
        self.full_patch_cells = grid.build_cells()
        self.edits = [cell.edits[0] for cell in self.full_patch_cells]
        widths = {self._get_width(edit) for edit in self.edits}
        if len(widths) > 1:
            raise SiteError(f"The layers of {site!r} differ in width. Take them one at a time.")
        self.width = widths.pop()

    def _get_width(self, edit: Edit) -> int:
        units = edit.resolved_site.unit_count or 1
        return edit.resolved_site.width // units * len(set(edit.units or range(units)))

    def sample_random_subspace(self, rank: int, seed: int) -> Tensor:
        """Return one random subspace for all cells, so that no cell depends on the grid's shape."""
        if rank > self.width:
            raise InputError(f"rank={rank} is more than the {self.width} dimensions of the site.")
        wrapper = self.grid.edit_builder.structure.wrapper
        generator = torch.Generator().manual_seed(seed)
        rows = torch.randn(1, rank, self.width, generator=generator, device="cpu")
        return _orthonormalize_rows(rows.to(wrapper.device, wrapper.dtype)).repeat(
            len(self.edits), 1, 1
        )

    def iter_passes(
        self, executor: Executor, subspaces: Tensor, indices: list[int]
    ) -> Iterator[Pass]:
        requests = (
            self._build_request(executor, *indexed_subspace)
            for indexed_subspace in enumerate(subspaces.unbind())
        )
        return map(executor.open_pass, batch_requests(executor, requests))

    def _build_request(
        self, executor: Executor, cell_index: int, directions: Tensor
    ) -> Request | None:
        """Return a whole-site patch request, with the difference projected onto `directions`."""
        edit = self.edits[cell_index]
        if (request := executor.request_builder.build_request(cell_index, [edit])) is None:
            return None
        baseline = upcast_logits(executor.target_activations[edit.resolved_site])
        difference = self._get_activation_difference(executor, edit)
        directions = directions.to(difference)
        projected = (difference @ directions.T @ directions).unflatten(2, (-1, *baseline.shape[3:]))
        table = (
            baseline + projected
            if edit.units is None
            else baseline.index_add(2, _get_unit_indices(edit, baseline), projected)
        )
        return replace(
            request,
            writes=[
                request.writes[0]._replace(
                    value=TableLookup(table, executor.microbatch.row_by_sequence)
                )
            ],
        )

    def _get_activation_difference(self, executor: Executor, edit: Edit) -> Tensor:
        """Return the clean minus the corrupted activations, with shape `[run, pos, d]`."""
        difference = (
            upcast_logits(executor.request_builder.get_source_values(edit.resolved_site))
            - executor.target_activations[edit.resolved_site]
        )
        return (
            difference
            if edit.units is None
            else difference[:, :, _get_unit_indices(edit, difference)]
        ).flatten(2)

    def compute_mean_difference(self, train_experiment: Experiment, rank: int) -> Tensor:
        """Return the mean activation difference and its principal components, orthonormalized."""

        def sum_differences_by_cell(executor: Executor) -> dict[int, Tensor]:
            differences = {}
            for cell_index, edit in enumerate(self.edits):
                positions = executor.microbatch.get_edit_positions(executor.plan.target, edit)
                difference = self._get_activation_difference(executor, edit)
                is_valid = torch.from_numpy(positions >= 0).to(difference.device)[..., None]
                differences[cell_index] = (
                    difference[np.arange(len(positions))[:, None], positions]
                    .where(is_valid, 0)
                    .sum(1)
                )
            return differences

        def compute_directions(shards: Iterator[ResultShard]) -> Tensor:
            shard_outputs = [shard.by_sequence for shard in shards]
            differences_by_cell = (
                torch.cat([outputs[cell_index] for outputs in shard_outputs]).cpu()
                for cell_index in range(len(self.edits))
            )
            return torch.stack(
                [
                    _compute_principal_directions(cell_differences, rank)
                    for cell_differences in differences_by_cell
                ]
            )

        plan = (
            train_experiment.split_examples(_MAX_MEAN_DIFFERENCE_PAIRS, seed=0)[0]
            .build_plan(self.full_patch_cells)
            .derive_recording_plan()
        )
        return _orthonormalize_rows(
            record_activations(
                plan,
                train_experiment.options.derive_preliminary_options(),
                compute_directions,
                sum_differences_by_cell,
            )
        )

    def build_result(self, subspaces: dict[str, Tensor]) -> Subspaces:
        grid = self.grid
        cells = list(self.full_patch_cells)
        for cell_directions in subspaces.values():
            cells += [
                Cell((self._restrict_to_subspace(*edit_and_directions),))
                for edit_and_directions in zip(self.edits, cell_directions, strict=True)
            ]
        scores = grid.experiment.run_cells(cells)
        names = ["whole", *subspaces]
        named_scores = zip(names, np.split(scores.patched, len(names), axis=1), strict=True)
        sweeps: dict[str, Any] = {
            name: build_sweep_result(
                grid, replace(scores, patched=patched_scores), f"{name.replace('_', ' ')}, denoise"
            )
            for name, patched_scores in named_scores
        }
        template = sweeps["whole"].emit_warnings().patched[0].drop_vars("example")
        learned = subspaces["learned"].cpu().numpy().reshape(*template.shape, -1, self.width)
        directions = xr.DataArray(learned, template.coords, (*template.dims, "direction", "d"))
        return Subspaces(**sweeps, directions=directions)

    def _restrict_to_subspace(self, edit: Edit, directions: Tensor) -> Edit:
        resolved_site: ResolvedSite = apply_basis(
            edit.resolved_site, self.site.where(basis=Directions(directions))
        )
        return edit._replace(
            resolved_site=resolved_site, units=None, value=ValueSource.SOURCE_BASELINE
        )


def _get_unit_indices(edit: Edit, template: Tensor) -> Tensor:
    return torch.tensor(list(dict.fromkeys(edit.units or ())), device=template.device)


def _compute_principal_directions(differences: Tensor, rank: int) -> Tensor:
    mean = differences.mean(0, keepdim=True)
    components = (
        torch.linalg.svd(differences - mean, full_matrices=False).Vh if rank > 1 else mean[:0]
    )
    return torch.nn.functional.pad(torch.cat([mean, components]), (0, 0, 0, rank))[:rank]
