"""Plots recovery against circuit size."""

import pandas as pd
from matplotlib.figure import Figure

from hookpatch.visualization.plots.canvas import PlotOptions, get_root_figure


def plot_curves(curves: pd.DataFrame, title: str, plot_options: PlotOptions) -> Figure:
    """Draw each column of `curves` against its index, which is the number of edges or nodes."""
    axes = plot_options.prepare_axes(6.5, 4, title)
    sizes = curves.index
    for name, values in curves.sort_index().items():
        axes.plot(
            values, marker="o", clip_on=bool(plot_options.vmax), label=str(name).replace("_", " ")
        )
    axes.axhline(1, color="0.5", linestyle=":", label="the whole model")
    axes.set_xscale("symlog", linthresh=1, linscale=0.3)  # Unlike "log", this can show size 0.
    axes.set_xlim(sizes.min() / 1.5, max(1, sizes.max()) * 1.5)
    if len(sizes) == 1:  # The range may contain no power of ten, and so no default tick.
        axes.set_xticks(sizes, map(str, sizes))
    axes.set_ylim(top=plot_options.vmax)
    axes.set(xlabel=str(sizes.name), ylabel="recovery")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return get_root_figure(axes)
