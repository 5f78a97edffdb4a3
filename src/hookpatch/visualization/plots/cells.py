"""Plots a `Heatmap` as a grid of coloured cells with optional text, or as a bar chart."""

import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure

from hookpatch.visualization.plots.canvas import (
    LITERAL_TEXT,
    PlotOptions,
    format_label,
    get_root_figure,
    set_ticks,
)
from hookpatch.visualization.plots.heatmap import DIVERGING_COLORMAP, Heatmap, is_dark

_MAX_ANNOTATED_CELLS = 2500
_MAX_OUTLIER_LABELS = 12
_MAX_COLUMNS = 600
_CHARS_PER_ROW = 150
_MAX_LINES_PER_CELL = 4
_COLORBAR_EXTEND = {(False, False): "neither", (True, False): "min", (False, True): "max"}


def plot_heatmap(
    heatmap: Heatmap, title: str, plot_options: PlotOptions, is_square: bool = False
) -> Figure:
    texts = _wrap_cell_texts(heatmap)
    colours = heatmap.build_colour_scale(plot_options.vmax)
    axes = plot_options.prepare_axes(*_compute_figure_size(heatmap, texts, is_square), title)
    _draw_heatmap(axes, heatmap, texts, colours)
    axes.set_aspect("equal" if is_square else "auto")
    _add_colorbar([axes], [heatmap], colours)
    return get_root_figure(axes)


def plot_side_by_side(panels: dict[str, Heatmap], title: str, plot_options: PlotOptions) -> Figure:
    """Draw equally shaped heatmaps, titled by the keys of `panels`, on a shared colour scale."""
    first_panel = next(iter(panels.values()))
    vmax = plot_options.vmax or max(panel.get_colour_limit() for panel in panels.values())
    width, height = _compute_figure_size(first_panel, {}, is_square=False)
    figure = plot_options.create_figure(1 + min(width - 2.5, 6) * len(panels), height + 0.5, title)
    all_axes = list(figure.subplots(1, len(panels), sharey=True))
    colours = first_panel.build_colour_scale(vmax)
    for axes, (name, heatmap) in zip(all_axes, panels.items(), strict=True):
        _draw_heatmap(axes, heatmap, {}, colours)
        axes.set_title(name, fontsize=10)
        axes.set_aspect("auto")
        axes.label_outer()
    _add_colorbar(all_axes, list(panels.values()), colours)
    return figure


def _draw_heatmap(
    axes: Axes, heatmap: Heatmap, texts: dict[tuple, str], colours: ScalarMappable
) -> None:
    downsampled, width = _downsample_columns(heatmap.values)
    extent = (-0.5, width - 0.5, len(downsampled) - 0.5, -0.5)
    (low, high) = colours.get_clim()
    axes.imshow(
        downsampled, colours.cmap, vmin=low, vmax=high, extent=extent, interpolation="nearest"
    )
    if heatmap.texts is not None:
        axes.xaxis.tick_top()
        axes.xaxis.set_label_position("top")
    _annotate_cells(axes, texts or _get_outlier_labels(heatmap, colours), heatmap, colours)
    set_ticks(axes, "x", heatmap.columns, heatmap.across)
    set_ticks(axes, "y", heatmap.rows, heatmap.down)


def _add_colorbar(all_axes: list[Axes], heatmaps: list[Heatmap], colours: ScalarMappable) -> None:
    values = np.stack([heatmap.values for heatmap in heatmaps])
    (low, high) = colours.get_clim()
    extend = _COLORBAR_EXTEND.get((bool((values < low).any()), bool((values > high).any())), "both")
    colorbar = all_axes[0].figure.colorbar(
        all_axes[0].images[-1], ax=all_axes if len(all_axes) > 1 else all_axes[0], extend=extend
    )
    colorbar.set_label(format_label(heatmaps[0].unit), **LITERAL_TEXT)


def plot_bars(heatmap: Heatmap, title: str, plot_options: PlotOptions) -> Figure:
    """Draw a single-column `heatmap` as a horizontal bar for each row."""
    heights = heatmap.values[:, 0]
    axes = plot_options.prepare_axes(7, 1.3 + 0.24 * len(heights), title)
    axes.barh(
        range(len(heights)), heights, color=DIVERGING_COLORMAP(np.where(heights < 0, 0.15, 0.85))
    )
    axes.axvline(0, color="0.3", linewidth=0.8)
    set_ticks(axes, "y", heatmap.rows, heatmap.down)
    axes.set_ylim(len(heights) - 0.4, -0.6)
    if plot_options.vmax:
        axes.set_xlim(-plot_options.vmax, plot_options.vmax)
    axes.set_xlabel(format_label(heatmap.unit), **LITERAL_TEXT)
    axes.spines[["top", "right"]].set_visible(False)
    return get_root_figure(axes)


def _wrap_cell_texts(heatmap: Heatmap) -> dict[tuple, str]:
    """Return each cell's wrapped text by index, or nothing if there are too many cells to read."""
    if heatmap.texts is None or heatmap.texts.size > _MAX_ANNOTATED_CELLS:
        return {}
    line_length = int(np.clip(_CHARS_PER_ROW // len(heatmap.columns), 16, 90))
    wrapper = textwrap.TextWrapper(line_length, drop_whitespace=False)
    return {
        index: "\n".join(
            wrapper.wrap(format_label(text, _MAX_LINES_PER_CELL * line_length * 3 // 4))
        )
        for index, text in np.ndenumerate(heatmap.texts)
    }


def _compute_figure_size(
    heatmap: Heatmap, texts: dict[tuple, str], is_square: bool
) -> tuple[float, float]:
    row_count, column_count = heatmap.values.shape
    if is_square:
        side = float(np.clip(2.5 + 0.22 * row_count, 4.5, 14))
        return side + 0.8, side
    if not texts:
        return np.clip(2.5 + 0.36 * column_count, 5.5, 14), np.clip(1.9 + 0.26 * row_count, 2.6, 22)
    cells = [text.split("\n") for text in texts.values()]
    line_length = max(len(line) for cell in cells for line in cell)
    line_count = max(map(len, cells))
    width = np.clip(2.4 + max(0.4, 0.07 * line_length) * column_count, 4.5, 32)
    return width, min(1.9 + (0.17 + 0.13 * line_count) * row_count, 24)


def _downsample_columns(values: np.ndarray) -> tuple[np.ndarray, int]:
    """Downsample the columns of `values`, keeping the entry of largest magnitude in each block.

    Averaging would hide a single strong cell. The second return value is the number of columns
    that the blocks span, including padding.
    """
    step = -(-values.shape[1] // _MAX_COLUMNS)
    padded = np.pad(values, ((0, 0), (0, -values.shape[1] % step)), constant_values=np.nan)
    blocks = padded.reshape(len(values), -1, step)
    peak_indices = np.nan_to_num(np.abs(blocks), nan=-1).argmax(-1, keepdims=True)
    return np.take_along_axis(blocks, peak_indices, -1)[..., 0], padded.shape[1]


def _get_outlier_labels(heatmap: Heatmap, colours: ScalarMappable) -> dict[tuple, str]:
    """Return labels for the cells whose values exceed the colour scale, if there are few."""
    indices = list(map(tuple, np.argwhere(abs(heatmap.values) > colours.get_clim()[1])))
    if len(indices) > _MAX_OUTLIER_LABELS:
        return {}
    return {index: f"{float(f'{heatmap.values[index]:.2g}'):g}" for index in indices}


def _annotate_cells(
    axes: Axes, texts: dict[tuple, str], heatmap: Heatmap, colours: ScalarMappable
) -> None:
    dark_mask = is_dark(colours.to_rgba(heatmap.values))
    for (row, column), text in texts.items():
        colour = "white" if dark_mask[row, column] else "black"
        axes.text(
            column, row, text,
            ha="center", va="center", fontsize=7.5, color=colour, in_layout=False, **LITERAL_TEXT,
        )  # fmt: skip
