"""Plots a circuit as a graph."""

from typing import Any

import networkx as nx
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

from hookpatch.visualization.plots.canvas import (
    LITERAL_TEXT,
    PlotOptions,
    format_label,
    get_root_figure,
)
from hookpatch.visualization.plots.drawing import (
    EDGE_COLOUR,
    INPUT_COLOURS,
    NEGATIVE_COLOUR,
    NODE_COLOURS,
    ROW_HEIGHT,
    Drawing,
)


def plot_graph(
    graph: nx.DiGraph, title: str, plot_options: PlotOptions, max_edges: int | None = None
) -> Figure:
    drawing = Drawing(graph, max_edges, plot_options.vmax)
    # The data coordinates are inches, so that the space taken by a label is known.
    axes = plot_options.prepare_axes(drawing.width + 0.3, drawing.height + 1.5, title)
    _draw_edges(axes, drawing)
    _draw_nodes(axes, drawing)
    axes.set(xlim=(0, drawing.width), ylim=(-ROW_HEIGHT / 2, drawing.height - ROW_HEIGHT / 2))
    axes.set_axis_off()
    _draw_legend(axes, drawing)
    return get_root_figure(axes)


def _draw_nodes(axes: Axes, drawing: Drawing) -> None:
    names, xs, ys, areas, colours, negatives = zip(*drawing.nodes.values(), strict=True)
    outline_colours = [NEGATIVE_COLOUR if is_negative else "white" for is_negative in negatives]
    widths = [2.0 if is_negative else 0.8 for is_negative in negatives]
    axes.scatter(xs, ys, areas, colours, edgecolors=outline_colours, linewidths=widths, zorder=2)
    for name, x, y, area, is_negative in zip(names, xs, ys, areas, negatives, strict=True):
        axes.annotate(
            name, (x, y), (area**0.5 / 2 + 3, 0), textcoords="offset points",
            va="center", fontsize=7.5, color=NEGATIVE_COLOUR if is_negative else "black",
            bbox={"boxstyle": "round,pad=0.15", "color": "white", "alpha": 0.85}, **LITERAL_TEXT,
        )  # fmt: skip


def _draw_edges(axes: Axes, drawing: Drawing) -> None:
    for edge in reversed(drawing.edges):  # Draw the strongest edges last, on top.
        source = drawing.nodes[edge.source]
        target = drawing.nodes[edge.target]
        arrow = FancyArrowPatch(
            (source.x, source.y), (target.x, target.y),
            arrowstyle="-|>", mutation_scale=8, connectionstyle=f"arc3,rad={edge.curvature}",
            shrinkA=source.area**0.5 / 2, shrinkB=target.area**0.5 / 2,
            color=edge.colour, alpha=edge.opacity, in_layout=False,
            linewidth=edge.width, linestyle="--" if edge.is_negative else "-",
        )  # fmt: skip
        axes.add_artist(arrow)
    for i, coordinates in drawing.labels.items():
        axes.text(
            *coordinates, format_label(drawing.edges[i].pos, 12),
            ha="center", va="center", fontsize=6, color=drawing.edges[i].colour,
            bbox={"boxstyle": "round,pad=0.1", "color": "white", "alpha": 0.8}, **LITERAL_TEXT,
        )  # fmt: skip


def _draw_legend(axes: Axes, drawing: Drawing) -> None:
    def make_node_handle(label: str, colour: str, outline_colour: str = "white") -> Line2D:
        return Line2D(
            [], [], marker="o", ls="", ms=9, mfc=colour, mec=outline_colour, mew=1.5, label=label
        )

    def make_edge_handle(
        label: str, colour: str = EDGE_COLOUR, width: float = 1.5, style: Any = "-"
    ) -> Line2D:
        return Line2D([], [], color=colour, linewidth=width, linestyle=style, label=label)

    handles = [
        make_node_handle("head", NODE_COLOURS["attn_head"]),
        make_node_handle("MLP", NODE_COLOURS["mlp"]),
    ]
    if any(node.colour == NODE_COLOURS["mixer"] for node in drawing.nodes.values()):
        handles.append(make_node_handle("token mixer", NODE_COLOURS["mixer"]))
    if drawing.has_inputs:
        if not drawing.is_ranking:
            handles += [make_edge_handle("edge that works against", style="--")]
        handles += [
            make_edge_handle(f"into {input_name}", colour)
            for input_name, colour in INPUT_COLOURS.items()
        ]
    else:
        handles += [make_node_handle("works against the answer", "white", NEGATIVE_COLOUR)]
        handles += [make_edge_handle("edge that works against", NEGATIVE_COLOUR, style="--")]
    if drawing.is_ranking:
        handles += [
            make_edge_handle("ranked high", width=4),
            make_edge_handle("ranked low", width=1),
        ]
    elif drawing.edges:
        handles += [
            make_edge_handle(f"weight {text}", width=width) for text, width in drawing.scale.items()
        ]
    axes.legend(
        handles=handles, loc="upper center", bbox_to_anchor=(0.5, 0),
        ncols=3 if drawing.has_inputs else 4, frameon=False, fontsize=8,
    )  # fmt: skip
