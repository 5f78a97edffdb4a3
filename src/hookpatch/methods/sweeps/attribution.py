"""Attribution patching, a gradient estimate of `patch_sweep` with optional exact verification."""

from dataclasses import replace

import numpy as np
from torch import nn

from hookpatch.adapters.blocks import is_norm
from hookpatch.adapters.modules import list_executed_sites
from hookpatch.adapters.wrapper import CONCAT_SUFFIX, RAW_INPUT
from hookpatch.engine import (
    ExecutorName,
    Options,
    estimate_effects,
)
from hookpatch.errors import InputError, SiteError, validate_minimum
from hookpatch.experiment.experiment import Experiment
from hookpatch.experiment.preparing import prepare_paired_experiment
from hookpatch.hooks.hook_points import KeywordArgument
from hookpatch.hooks.resolved_sites import ResolvedSite, get_base_sites
from hookpatch.hooks.sites import STREAM_KINDS, LayerSelection, Site, Stack
from hookpatch.hooks.state import disable_inference_mode
from hookpatch.hooks.undo_log import restore_state_on_error
from hookpatch.inputs.encoder import Inputs
from hookpatch.inputs.pairing import Align, PatchDirection
from hookpatch.methods.sweeps.grid import Axes, Grid, Positions, Sites
from hookpatch.methods.sweeps.labelling import build_sweep_result, get_absent_mask
from hookpatch.metrics.builtin import MetricLike
from hookpatch.model import ModelLike
from hookpatch.results.sweep import SweepResult
from hookpatch.utils.files import PathLike


@restore_state_on_error
@disable_inference_mode()
def attribution_sweep(
    model: ModelLike,
    clean: Inputs,
    corrupted: Inputs | None = None,
    metric: MetricLike = None,
    *,
    site: Sites = None,
    by: Axes = None,
    layers: LayerSelection = None,
    pos: Positions = None,
    stack: Stack | None = None,
    direction: PatchDirection = "denoise",
    align: Align = None,
    steps: int = 1,
    verify: int = 0,
    batch_size: int | None = None,
    progress: bool | None = None,
    rung: ExecutorName | None = None,
    checkpoint: PathLike | None = None,
    distributed: bool = False,
) -> SweepResult:
    """Estimate every cell of `patch_sweep` in a few passes, as gradient times activation change.

    A cell of several sites gets the sum of their estimates. Other arguments are as in
    `patch_sweep`.

    Args:
        steps: With 1, the gradient is taken at the run that is patched. With more, it is averaged
            over the midpoints of equal interpolation steps between the two inputs (their
            embeddings, and any pixels or input features).
        verify: The number of cells, largest estimate first, to recompute by exact patching.

    Returns:
        A `SweepResult`, in which `.exact` marks the cells that were verified.

    Example:
        >>> model, pairs = hp.wrap("gpt2"), hp.read_pairs()[:4]
        >>> by = "layer", "neuron"
        >>> neurons = hp.attribution_sweep(model, pairs, site="neuron", by=by, verify=5)
        >>> neurons.recovery.shape, int(neurons.exact.sum())
        ((12, 3072), 5)
    """
    validate_minimum("steps", steps, 1, maximum=10_000)
    validate_minimum("verify", verify, 0, maximum=None)
    options = Options(batch_size, progress, rung, checkpoint, distributed)
    experiment = prepare_paired_experiment(
        model, clean, corrupted, metric, direction, align, options
    )
    grid = Grid(experiment, site, by, layers, pos, stack)
    cells = grid.build_cells()
    _validate_additive_cells(experiment, grid)
    interpolation_sites = _find_interpolation_sites(experiment, grid) if steps > 1 else []
    task_result = estimate_effects(
        experiment.build_plan(cells), options, steps, interpolation_sites
    )
    first_run_indices = np.searchsorted(
        experiment.edit_builder.example_indices, experiment.examples
    )
    effects = np.add.reduceat(task_result.found, first_run_indices)
    estimates = experiment.scorer.reduce_runs(task_result.target)[:, None] + effects
    exact = np.zeros(len(cells), dtype=bool)
    if verify:
        present = ~get_absent_mask(grid).reshape(len(effects), -1)
        mean_magnitudes = np.nan_to_num(abs(effects).sum(0) / np.maximum(present.sum(0), 1))
        exact[np.argsort(-mean_magnitudes, kind="stable")[:verify]] = True
        estimates[:, exact] = experiment.run_cells(
            [cells[i] for i in np.flatnonzero(exact)]
        ).patched
    scores = replace(experiment.collect_scores(task_result), patched=estimates)
    return build_sweep_result(
        grid, scores, f"gradient estimate, {direction}", exact
    ).emit_warnings()


def _validate_additive_cells(experiment: Experiment, grid: Grid) -> None:
    for members in grid.rows.values():
        resolved_sites = get_base_sites(resolved_site for resolved_site, _ in members)
        if len(
            {
                (resolved_site.base_site, resolved_site.basis_transform)
                for resolved_site, _ in members
            }
        ) > len(resolved_sites):
            raise InputError(
                "A cell's estimate is the sum over its sites, which would count an activation "
                "once for each basis that it is seen in. Use patch_sweep."
            )
        if len(resolved_sites) > 1 and any(
            resolved_site.site.kind in (*STREAM_KINDS, "embed") for resolved_site in resolved_sites
        ):
            raise InputError(
                "A cell's estimate is the sum over its sites, which would count the stream once "
                "for each. Keep 'layer' in by=, or use patch_sweep."
            )
        if experiment.edit_builder.clean.get_token_ids(0) is not None and any(
            resolved_site.site.name == "input" for resolved_site in resolved_sites
        ):
            raise SiteError("Token ids have no gradient; use 'embed' in place of 'input'.")


def _find_interpolation_sites(experiment: Experiment, grid: Grid) -> list[ResolvedSite]:
    """Return the resolved sites at which to interpolate: every point where the input enters."""
    structure = experiment.edit_builder.structure
    if _is_first_residual_sole_input(experiment) and all(
        resolved_site.block is not None for resolved_site, _ in grid.members
    ):
        # This gives the same interpolation path as the embeddings, and the packed executor runs it.
        return experiment.edit_builder.resolve_site(Site("resid_pre"))[:1]
    embeddings: set[nn.Module] = {
        module for module in structure.trace.calls if isinstance(module, nn.Embedding)
    }
    resolved_sites = [
        resolved_site
        for site in list_executed_sites(structure, embeddings)
        for resolved_site in experiment.edit_builder.resolve_site(site)
    ]
    float_input_names = [
        name
        for name, value in experiment.edit_builder.clean.items[0].items()
        if value.is_floating_point()
    ]
    return resolved_sites + [
        _resolve_model_argument(experiment, name)
        for name in float_input_names
        if "mask" not in name
    ]


def _is_first_residual_sole_input(experiment: Experiment) -> bool:
    """Whether the input reaches the blocks only as the first `resid_pre`, with no earlier norm."""
    structure = experiment.edit_builder.structure
    if not (
        experiment.edit_builder.clean.has_only_token_ids
        and structure.is_transformer
        and structure.is_causal
    ):
        return False
    blocks = structure.get_blocks()
    calls_before_blocks = (
        call for call in structure.trace.root.iter_calls() if call.start < blocks[0].call.start
    )
    return not any(map(is_norm, calls_before_blocks)) and not any(
        block.call.other_inputs for block in blocks
    )


def _resolve_model_argument(experiment: Experiment, name: str) -> ResolvedSite:
    """Return the resolved site of the model's input argument `name`."""
    site = Site(path="", input=True)
    wrapper = experiment.edit_builder.structure.wrapper
    if name == RAW_INPUT:
        return experiment.edit_builder.resolve_site(site)[0]
    point = KeywordArgument(wrapper.module, name.removesuffix(CONCAT_SUFFIX))
    return ResolvedSite(
        site, point, "joined", width=experiment.edit_builder.clean.items[0][name].numel()
    )
