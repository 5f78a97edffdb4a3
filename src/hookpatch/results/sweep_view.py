"""Builds the figure and the HTML page of a `SweepResult`."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from hookpatch.errors import validate_choice
from hookpatch.utils.text import Section, abbreviate_prompts, escape_text, format_count
from hookpatch.visualization.pages.details import Details
from hookpatch.visualization.pages.page import MAX_PAGE_CELLS, Page
from hookpatch.visualization.plots.canvas import PlotOptions
from hookpatch.visualization.plots.cells import plot_bars, plot_heatmap
from hookpatch.visualization.plots.heatmap import Heatmap
lazy from hookpatch.results.sweep import SweepResult

_MAX_BARS = 80
_MAX_FEATURES = 30
_MAX_ROWS = 200
_RELATIVE_TOLERANCE = 1e-5  # Relative to the magnitude of the clean metric.
_COMPONENT_NAME_PATTERN = re.compile(
    r"attn_L(?P<layer>\d+)_H(?P<head>\d+)|(?P<kind>mixer|mlp)_L(?P<only>\d+)"
)
_COLUMN_BY_KIND = {"mixer": -1, "mlp": np.inf}
_POSITION_DESCRIPTIONS = {
    "IO": "the indirect object",
    "S1": "the subject's first mention",
    "S2": "the subject's second mention",
    "changed": "the tokens that differ in the corrupted prompt",
    "next": "the token after those",
}


def plot_sweep(result: SweepResult, of: str | None, plot_options: PlotOptions) -> Figure:
    displayed = _select_strongest_rows(result)
    sweep_heatmap = build_heatmap(displayed, of)
    plot_fn = plot_heatmap if sweep_heatmap.across else plot_bars
    return plot_fn(
        sweep_heatmap,
        result.title + ("" if displayed is result else "; the strongest"),
        plot_options,
    )


def build_page(result: SweepResult) -> Page:
    sections = [
        Section(
            "The strongest cells",
            result.get_summary_lines(notes=False),
            result.to_display_frame(10),
        )
    ]
    displayed = _select_strongest_rows(result)
    legend = _explain_positions(result)
    if displayed is not result:
        legend.append(f"The heatmap shows the {len(displayed.patched['site'])} strongest rows.")
    base_page = Page(
        result.title, _describe_finding(result), result.notes, sections=sections, legend=legend
    )
    if displayed.patched[0].size > MAX_PAGE_CELLS:
        return replace(base_page, static_figure=plot_sweep(result, None, PlotOptions()))
    cells = get_named_cells(displayed)
    names = [name for name, _ in cells]
    return replace(
        base_page,
        heatmap=build_heatmap(displayed, None, names),
        details=build_details(displayed, cells),
    )


def _explain_positions(result: SweepResult) -> list[str]:
    """Return legend text that explains each named position and the `*` marker."""
    lines = []
    tokens = []
    for axis, coordinate in (("pos", "token"), ("key", "key_token")):
        if coordinate not in result.patched.coords:
            continue
        axis_tokens = result.patched[coordinate].values.tolist()
        tokens += axis_tokens
        for name, token in zip(result.patched[axis].values.tolist(), axis_tokens, strict=True):
            if isinstance(name, str):
                meaning = (
                    f"{_POSITION_DESCRIPTIONS[name]}, " if name in _POSITION_DESCRIPTIONS else ""
                )
                lines.append(f"{name} is {meaning}'{escape_text(token, 40)}' in the first example.")
    if any(token.endswith("*") for token in tokens):
        lines.append("* marks a token that differs between the examples.")
    return [" ".join(lines)] if lines else []


def _select_strongest_rows(result: SweepResult) -> SweepResult:
    """Return `result` reduced to its strongest rows if it has too many to read, else unchanged.

    The limit is lower for features, because their order carries no information.
    """
    column_axes = [axis for axis in ("pos", "key") if axis in result.by]
    axes = [axis for axis in result.by if axis not in column_axes]
    row_count = math.prod(result.patched.sizes[axis] for axis in axes)
    has_many_features = "feature" in axes and result.patched[0].size > _MAX_FEATURES
    if not (has_many_features or (column_axes and row_count > _MAX_ROWS)):
        return result
    magnitudes = abs(result.mean(result.effect)).fillna(0).max(column_axes)
    order = np.argsort(-magnitudes.values, axis=None, kind="stable")[:_MAX_FEATURES]
    row_indices = dict(zip(axes, np.unravel_index(order, magnitudes.shape), strict=True))
    labels = pd.DataFrame(
        {axis: magnitudes[axis].values[indices] for axis, indices in row_indices.items()}
    )
    names = [result.get_cell_name(cell) for cell in labels.to_dict("records")]

    def select_rows(values: xr.DataArray) -> xr.DataArray:
        selected = values.isel(
            {axis: xr.Variable("row", indices) for axis, indices in row_indices.items()}
        )
        selected = selected.drop_vars(axes).rename(row="site").assign_coords(site=names)
        return selected.transpose("example", "site", ...)

    about = replace(result.about, kind=None, basis="", head=None, neuron=None)
    arrays = result.arrays
    patched = select_rows(result.patched)
    absent = select_rows(result.absent)
    return type(result)(about, patched, result.clean, arrays["corrupted"], absent)


def build_heatmap(result: SweepResult, of: str | None, names: Sequence[str] = ()) -> Heatmap:
    """Return the heatmap of the statistic `of`, with keys or else positions as its columns.

    A result with a single short axis is laid out as one column. `names` are the cell names for
    an HTML page, in the order of the result's axes.
    """
    values, unit = _get_values_and_unit(result, of)
    if (
        values.dims == ("site",)
        and values.size > _MAX_BARS
        and (grid := build_layer_heatmap(values, unit))
    ):
        return grid
    column_axis = next(axis for axis in ("key", "pos", values.dims[-1]) if axis in values.dims)
    cell_arrays: dict = (
        {"names": np.array(names, dtype=object).reshape(values.shape)} if names else {}
    )
    sweep_heatmap = Heatmap.from_array(values, column_axis, unit, **cell_arrays)
    if column_axis == "pos":
        suffixes = (
            " (noised)" * (pos in result.about.noised) for pos in values["pos"].values.tolist()
        )
        sweep_heatmap = replace(
            sweep_heatmap,
            columns=list(map(str.__add__, sweep_heatmap.columns, suffixes, strict=True)),
        )
        sweep_heatmap = (
            sweep_heatmap.collapse_leading_zeros()
            if values["pos"].dtype.kind == "i"
            else sweep_heatmap
        )
    return (
        sweep_heatmap.transpose_axes()
        if values.ndim == 1 and len(sweep_heatmap.columns) <= _MAX_BARS
        else sweep_heatmap
    )


def build_layer_heatmap(values: xr.DataArray, unit: str) -> Heatmap | None:
    """Return a heatmap with a row for each layer, or None if a site is not a head, mixer or MLP."""
    names = values["site"].values.tolist()
    matches = [match for name in names if (match := _COMPONENT_NAME_PATTERN.fullmatch(name))]
    if len(matches) < len(names):
        return None
    coordinates = [
        (int(m["layer"] or m["only"]), int(m["head"]) if m["head"] else _COLUMN_BY_KIND[m["kind"]])
        for m in matches
    ]
    table = pd.DataFrame(coordinates, columns=["layer", "head"]).assign(
        value=values.values, name=names
    )
    table = table.pivot(index="layer", columns="head")
    labels = {_COLUMN_BY_KIND["mixer"]: "mixer", _COLUMN_BY_KIND["mlp"]: "MLP"}
    return Heatmap(
        table["value"].to_numpy(float),
        rows=list(map(str, table.index)),
        columns=[labels.get(head) or str(int(head)) for head in table["value"].columns],
        down="layer",
        across="head",
        unit=unit,
        names=table["name"].fillna("").to_numpy(),
    )


def get_named_cells(result: SweepResult) -> list[tuple[str, dict]]:
    """Return every cell's name and its row of `to_frame`, in the order of the result's axes."""
    return [
        (escape_text(result.get_cell_name(row)), row)
        for row in result.to_frame().to_dict("records")
    ]


def build_details(result: SweepResult, cells: list[tuple[str, dict]]) -> Details:
    names = [name for name, _ in cells]
    about = result.about
    example_count = len(result.clean)
    effects = result.effect.values.reshape(example_count, -1).T
    prompts = abbreviate_prompts(about.tokens) if about.tokens else [""] * example_count
    return Details(
        initial_selection=next(iter(result.top(1)["name"]), names[0]),
        facts={
            name: [f"The mean effect is {_describe_effect(result, row)}."] for name, row in cells
        },
        example_labels=[
            f"{i}: {text}" for i, text in zip(result.clean.example.values, prompts, strict=True)
        ],
        series={"effect": dict(zip(names, effects, strict=True))},
    )


def _get_values_and_unit(result: SweepResult, of: str | None) -> tuple[xr.DataArray, str]:
    about = result.about
    choices = ("recovery", "effect") if result.has_recovery else ("effect",)
    can_show_recovery = (
        result.has_recovery and not about.is_trace and result.recovery.notnull().any()
    )
    validate_choice("of", of := of or choices[0 if can_show_recovery else -1], choices)
    values = result.recovery if of == "recovery" else result.mean(result.effect)
    effect = "part of" if about.is_direct else "change in"
    unit = "recovery" if of == "recovery" else f"{effect} {about.metric}"
    return values if values.ndim else values.expand_dims(site=["all"]), unit


def _describe_finding(result: SweepResult) -> str:
    top_rows = result.top(1).to_dict("records")
    if not top_rows or not top_rows[0]["abs_effect"]:
        return "No cell has an effect that could be ranked."
    cell_count_text = format_count(result.patched[0].size, "cell")
    [top_cell] = top_rows
    if top_cell["abs_effect"] < _RELATIVE_TOLERANCE * float(abs(result.clean).mean()):
        return (
            f"Of {cell_count_text}, none has an effect above {top_cell['abs_effect']:.1g}, "
            "which may be rounding."
        )
    return (
        f"Of {cell_count_text}, {top_cell['name']} matters most, "
        f"with a mean effect of {_describe_effect(result, top_cell)}."
    )


def _describe_effect(result: SweepResult, row: dict[Any, Any]) -> str:
    effect = f"{row['effect']:+.3g} on {result.about.metric}"
    has_recovery = np.isfinite(row.get("recovery", np.nan))
    return f"{effect}, a recovery of {row['recovery']:.2f}" if has_recovery else effect
