"""Converts the scores of a grid's cells to a `SweepResult` with named axes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from hookpatch.experiment.experiment import Scores
from hookpatch.hooks.sites import format_position
from hookpatch.inputs.columns import format_column_tokens, merge_positions
from hookpatch.methods.sweeps.describing import build_sweep_metadata
from hookpatch.methods.sweeps.grid import Grid
from hookpatch.results.sweep import SweepResult


def build_sweep_result(
    grid: Grid,
    scores: Scores,
    method: str,
    exact: np.ndarray | None = None,
    repeats: Mapping[str, Sequence] | None = None,
) -> SweepResult:
    """Return the `scores` of `grid.build_cells()` as a labelled result.

    `repeats` maps additional axes to their labels. These axes come last in the result, and `scores`
    must contain all cells once for each combination of their labels.
    """
    axes = {axis: list(labels) for axis, labels in (repeats or {}).items()}
    scores_by_repeat = np.split(scores.patched, math.prod(map(len, axes.values())), axis=1)
    absent = label_cell_values(grid, get_absent_mask(grid))
    absent = absent.expand_dims(axes).transpose(..., *axes)
    values = np.stack(
        [label_cell_values(grid, repeat_scores).values for repeat_scores in scores_by_repeat], -1
    ).reshape(absent.shape)
    exact_mask = (
        None
        if exact is None
        else label_cell_values(grid, exact[None]).squeeze("example", drop=True)
    )
    about = build_sweep_metadata(grid.experiment, scores, method, grid.kind, grid.stack)
    about = replace(about, **_get_fixed_coordinates(grid))
    example_coords = {"example": absent["example"].values}
    clean = xr.DataArray(scores.clean, example_coords)
    corrupted = None if scores.corrupted is None else xr.DataArray(scores.corrupted, example_coords)
    patched = absent.copy(data=values).where(~absent)
    return SweepResult(about, patched, clean, corrupted, absent.copy(), exact_mask)


def label_cell_values(grid: Grid, values: np.ndarray) -> xr.DataArray:
    """Return the `[example, cell]` array `values` with the named axes `("example", *grid.by)`."""
    labels = {
        "example": grid.experiment.examples[: len(values)].tolist(),
        "layer" if grid.kind else "site": list(grid.rows),
        grid.unit_axis or "unit": grid.units,
        "pos": [column.label for column in grid.columns],
        "key": [column.label for column in grid.key_columns],
    }
    array = xr.DataArray(values.reshape(len(values), *grid.shape), dims=list(labels))
    order = ("example", *grid.by)
    array = array.squeeze([axis for axis in labels if axis not in order]).transpose(*order)
    return array.assign_coords(
        {axis: list(labels[axis]) for axis in order} | _get_token_coords(grid)
    )


def _get_token_coords(grid: Grid) -> dict[str, Any]:
    """Return the coordinates `token` and `key_token`, which hold the text of each column."""
    first_site = grid.members[0][0]
    coords = {}
    for name, axis, axis_columns, resolved_site in (
        ("token", "pos", grid.columns, first_site),
        ("key_token", "key", grid.key_columns, first_site.key_site),
    ):
        if (
            axis_columns
            and (prompts := grid.edit_builder.get_prompts(resolved_site.in_decoder))[0].ids
            is not None
        ):
            coords[name] = axis, [format_column_tokens(column, prompts) for column in axis_columns]
    return coords


def get_absent_mask(grid: Grid) -> np.ndarray:
    """Return an `[example, row, unit, pos, key]` mask of cells that an example or a row lacks."""
    examples = grid.experiment.examples
    absent = np.zeros((len(examples), *grid.shape), dtype=bool)
    for column_index, column in enumerate(grid.columns):
        absent[column.positions[examples, 0] < 0, :, :, column_index] = True
    for column_index, column in enumerate(grid.key_columns):
        absent[column.positions[examples, 0] < 0, :, :, :, column_index] = True
    for row_index, members in enumerate(grid.rows.values() if grid.unit_axis else ()):
        # A feature that was dropped as unchanged is not absent: its effect is 0.
        present_units = [
            unit
            for resolved_site, site in members
            for unit in resolved_site.resolve_unit_indices(site)
            or range(resolved_site.unit_count or 0)
        ]
        absent[:, row_index, ~np.isin(np.array(grid.units), present_units)] = True
    return absent


def _get_fixed_coordinates(grid: Grid) -> dict[str, Any]:
    """Return the `SweepMetadata` fields, such as layer and position, that all cells share."""
    if not grid.kind:
        return {}
    layers = {resolved_site.site.layer for resolved_site, _ in grid.members}
    positions = {"pos": merge_positions(grid.pos), "key": grid.members[0][1].key}
    fields: dict[str, Any] = {
        a: format_position(position)
        for a, position in positions.items()
        if position is not None and a not in grid.by
    }
    site = grid.members[0][1]
    fields |= {axis: getattr(site, axis) for axis in ("head", "neuron") if axis not in grid.by}
    fields["basis"] = site.basis_label
    return fields | {"layer": layers.pop() if len(layers) == 1 else None}
