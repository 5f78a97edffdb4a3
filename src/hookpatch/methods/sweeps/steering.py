"""Steering sweeps, which add a vector to a site at each layer and scale."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from hookpatch.engine import ExecutorName, Options
from hookpatch.errors import InputError, SiteError, parse_finite_numbers
from hookpatch.experiment.preparing import prepare_experiment
from hookpatch.hooks.edits import AdditiveValue
from hookpatch.hooks.paths import parse_site
from hookpatch.hooks.sites import KEY_KINDS, LayerSelection, Position, Site, Stack
from hookpatch.hooks.tensors import convert_to_tensor
from hookpatch.hooks.undo_log import restore_state_on_error
from hookpatch.inputs.encoder import Inputs
from hookpatch.methods.sweeps.grid import Grid, PatchLocation
from hookpatch.methods.sweeps.labelling import build_sweep_result
from hookpatch.metrics.builtin import MetricLike
from hookpatch.model import ModelLike
from hookpatch.results.sweep import SweepResult
from hookpatch.utils.files import PathLike


@restore_state_on_error
def steering_sweep(
    model: ModelLike,
    inputs: Inputs,
    metric: MetricLike = None,
    vector: Tensor | np.ndarray | Mapping[str, Tensor | np.ndarray] | None = None,
    *,
    scales: float | Sequence[float] = (1,),
    site: Site | str = "resid_post",
    layers: LayerSelection = None,
    pos: Position | None = None,
    stack: Stack | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
    rung: ExecutorName | None = None,
    checkpoint: PathLike | None = None,
    distributed: bool = False,
) -> SweepResult:
    """Add `scale * vector` to a site, one layer at a time, and score each layer and scale exactly.

    Args:
        vector: A `[d]` tensor, a `[layer, d]` tensor with a row for each of the model's layers, or
            a mapping from names to such tensors.
        scales: The coefficients to multiply `vector` by.
        site: A kind, or a `Site` that selects one head, some neurons or some features.
        layers: Limits the sweep to these layers.
        pos: The positions at which to add the vector. By default every token, including those of a
            multi-token answer.
        stack, batch_size, progress, rung, checkpoint, distributed: As in `patch_sweep`.

    Returns:
        A `SweepResult` by (example, layer, scale). A mapping adds the axis `vector` before `layer`.

    Example:
        >>> model, last = hp.wrap("gpt2"), hp.Site("resid_post", pos=-1)
        >>> glad, sad = (hp.capture(model, text, last).mean(last) for text in ("I love", "I hate"))
        >>> metric = hp.logit_diff(" great", " terrible")
        >>> result = hp.steering_sweep(model, "The film was", metric, glad - sad, scales=[-1, 1])
        >>> (result.effect.sel(example=0, layer=6) > 0).values.tolist()
        [False, True]
    """
    scale_values = parse_finite_numbers("scales", scales)
    vectors = dict(vector) if isinstance(vector, Mapping) else {"": vector}
    if vector is None or not vectors or isinstance(pos, Mapping):
        raise InputError("Steering takes at least one vector, and one position with no names.")
    options = Options(batch_size, progress, rung, checkpoint, distributed)
    experiment = prepare_experiment(model, inputs, metric, options)
    site = parse_site(site, experiment.edit_builder.structure.modules)
    if site.kind in (None, "embed", *KEY_KINDS) or (
        site.has_heads and not isinstance(site.head, int)
    ):
        raise SiteError(
            f"Steering needs a kind of site with one vector in each layer, not {site!r}. "
            "For a head, name it, as in Site('head', head=3)."
        )
    grid = Grid(experiment, site, "layer", layers, pos, stack, len(vectors) * len(scale_values))
    device = experiment.model.wrapper.device
    cells = [
        cell
        for tensor in (
            convert_to_tensor(raw_vector).detach().to(device) for raw_vector in vectors.values()
        )
        for scale in scale_values
        for cell in grid.build_cells(
            functools.partial(_build_steering_value, grid, scale * tensor), in_answer=True
        )
    ]
    repeats = {"vector": list(map(str, vectors))} if isinstance(vector, Mapping) else {}
    result = build_sweep_result(
        grid, experiment.run_cells(cells), "steering", repeats={**repeats, "scale": scale_values}
    )
    patched = result.patched.transpose("example", *repeats, "layer", "scale")
    return SweepResult(result.about, patched, result.clean).emit_warnings()


def _build_steering_value(grid: Grid, vector: Tensor, location: PatchLocation) -> AdditiveValue:
    """Return the edit value that adds `vector`, or its row for the layer of `location`."""
    resolved_site = location.resolved_site
    site = location.site
    layer_sites = grid.edit_builder.resolve_site(replace(site, layer=None))
    width = (
        resolved_site.width
        // (resolved_site.unit_count or 1)
        * len(resolved_site.resolve_unit_indices(site) or range(resolved_site.unit_count or 1))
    )
    vector = vector.reshape(1) if vector.ndim == 0 else vector
    if vector.shape not in ((width,), (len(layer_sites), width)):
        raise InputError(
            f"A steering vector here has shape ({width},), or ({len(layer_sites)}, {width}) with "
            f"a row for each of the model's layers, and not {tuple(vector.shape)}."
        )
    row = vector if vector.ndim == 1 else vector[layer_sites.index(resolved_site)]
    layer_site = replace(site, layer=resolved_site.site.layer)
    return AdditiveValue(grid.edit_builder.build_lookup(row.squeeze(), layer_site, resolved_site))
