"""`Drawing`: the layout and style of a circuit's nodes and edges, for a figure or a page.

There is one row for each depth, from the input up to the logits. Lengths are in inches.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import networkx as nx
import numpy as np

ROW_HEIGHT = 0.62
_COLUMN_WIDTH = 1.15
_MIN_WIDTH = 7.0
NODE_COLOURS = {"attn_head": "#4c8fd1", "mlp": "#f29b38", "mixer": "#5aa469"}
INPUT_COLOURS = {"q": "#2e7d32", "k": "#8e24aa", "v": "#0097a7"}
NEGATIVE_COLOUR, EDGE_COLOUR, _TERMINAL_COLOUR = "#c62828", "#555555", "#999999"
_CURVATURE_BY_INPUT = {"q": -0.1, "k": 0.16, "v": 0.03}
"""The curvature of each input's edges. They differ, so that parallel edges do not overlap."""
_LABEL_FRACTIONS = (0.5, 0.65, 0.35, 0.8, 0.2)
_LABEL_CLEARANCE = (0.36, 0.16)


class NodeLayout(NamedTuple):
    name: str
    x: float
    y: float
    area: float
    """The marker area, in square points."""
    colour: str
    is_negative: bool


class EdgeLayout(NamedTuple):
    source: str
    target: str
    input: str
    weight: float
    effect: float
    width: float
    """The line width, in points."""
    opacity: float
    colour: str
    curvature: float
    is_negative: bool
    pos: str
    """The position of the edge's largest contribution, or "" if it is unknown."""
    exact: float
    """The effect as verified by exact patching, or NaN."""


class Drawing:
    """The layout of a graph whose nodes have `type` and `layer`, and whose edges have `weight`.

    Only the `max_edges` strongest edges are kept. An edge of weight `vmax` has the maximum width.
    """

    def __init__(self, graph: nx.DiGraph, max_edges: int | None = None, vmax: float | None = None):
        rows = _group_nodes_by_depth(graph)
        self.width = max(_MIN_WIDTH, _COLUMN_WIDTH * (max(map(len, rows)) + 1.5))
        self.height = ROW_HEIGHT * len(rows)
        self.has_inputs = graph.is_multigraph()
        self.is_ranking = graph.graph.get("is_ranking", False)
        """Whether the weights encode only a ranking, with no meaningful magnitude or sign."""
        self.effect_label = graph.graph.get("measure", "direct effect")
        """The label for an edge's effect."""
        self.nodes = _build_nodes(graph, _compute_node_coordinates(graph, rows, self.width))
        edges = sorted(graph.edges(data=True), key=lambda edge: -edge[2]["weight"])[:max_edges]
        self.vmax = vmax or max((data["weight"] for *_, data in edges), default=0) or 1
        self.edges = [self._build_edge(*edge) for edge in edges]
        """The edges in descending order of weight."""

    def get_line_width(self, weight: float) -> float:
        return 0.4 + 4.5 * min(1, weight / self.vmax) ** 0.75

    @property
    def scale(self) -> dict[str, float]:
        """The legend entries: a few rounded weights, each mapped to its line width."""
        weights = (float(f"{self.vmax * fraction:.1g}") for fraction in (0.7, 0.2, 0.05))
        return {f"{weight:g}": self.get_line_width(weight) for weight in weights}

    def _build_edge(self, source: str, target: str, data: dict[str, Any]) -> EdgeLayout:
        input_name = data.get("input", "")
        weight = data["weight"]
        is_negative = bool(data["negative"])
        default_colour = NEGATIVE_COLOUR if is_negative and not self.has_inputs else EDGE_COLOUR
        return EdgeLayout(
            source,
            target,
            input_name,
            weight,
            effect=data["score" if self.has_inputs else "effect"],
            width=self.get_line_width(weight),
            opacity=0.3 + 0.6 * min(1, weight / self.vmax) ** 0.5,
            colour=INPUT_COLOURS.get(input_name, default_colour),
            curvature=_CURVATURE_BY_INPUT.get(input_name, 0.08),
            is_negative=is_negative,
            pos=data.get("pos", ""),
            exact=data.get("exact", np.nan),
        )

    def get_point_on_edge(self, edge: EdgeLayout, fraction: float = 0.5) -> tuple[float, float]:
        """Return the point at parameter `fraction` on the quadratic Bezier curve of `edge`."""
        start, end = (np.array(self.nodes[name][1:3]) for name in (edge.source, edge.target))
        normal = (end - start)[::-1] * [1, -1]
        x, y = (
            start
            + fraction * (end - start)
            + 2 * fraction * (1 - fraction) * edge.curvature * normal
        )
        return x, y

    @property
    def labels(self) -> dict[int, tuple[float, float]]:
        """The coordinates of each `pos` label, by edge index.

        Stronger edges are labelled first. A label is omitted if it would overlap a node or label.
        """
        occupied = [(node.x + dx, node.y) for node in self.nodes.values() for dx in (0, 0.4, 0.7)]
        label_coordinates: dict[int, tuple[float, float]] = {}
        for i, edge in enumerate(self.edges):
            for x, y in (
                self.get_point_on_edge(edge, fraction) for fraction in _LABEL_FRACTIONS if edge.pos
            ):
                if (abs(np.array(occupied) - (x, y)) > _LABEL_CLEARANCE).any(1).all():
                    occupied.append(label_coordinates.setdefault(i, (x, y)))
                    break
        return label_coordinates


def _build_nodes(
    graph: nx.DiGraph, coordinates: dict[str, tuple[float, float]]
) -> dict[str, NodeLayout]:
    max_weight = max(weight for _, weight in graph.nodes(data="weight", default=0)) or 1
    return {
        name: NodeLayout(
            name,
            *coordinates[name],
            area=40 + 400 * data.get("weight", max_weight / 4) / max_weight,
            colour=NODE_COLOURS.get(data["type"], _TERMINAL_COLOUR),
            is_negative=bool(data.get("negative")),
        )
        for name, data in graph.nodes(data=True)
    }


def _group_nodes_by_depth(graph: nx.DiGraph) -> list[list[str]]:
    rows = defaultdict(list)
    for name, node in graph.nodes(data=True):
        layer = node.get("layer", np.inf if node["type"] == "logits" else -1)
        rows[layer, node["type"] == "mlp"].append(name)
    return [sorted(rows[key], key=lambda n: graph.nodes[n].get("head", 0)) for key in sorted(rows)]


def _compute_node_coordinates(
    graph: nx.DiGraph, rows: list[list[str]], width: float
) -> dict[str, tuple[float, float]]:
    """Return each node's (x, y). Rows are staggered, and sorted by their predecessors' mean x."""
    coordinates: dict[str, tuple[float, float]] = {}

    def get_mean_predecessor_x(name: str) -> float:
        predecessor_xs = [
            coordinates[sender][0] for sender in graph.predecessors(name) if sender in coordinates
        ]
        return float(np.mean(predecessor_xs)) if predecessor_xs else width / 2

    for depth, row in enumerate(rows):
        available_width = width - _COLUMN_WIDTH * 1.3
        step = min(available_width / len(row), 2 * _COLUMN_WIDTH)
        slack = available_width - step * (len(row) - 1)
        # Golden-ratio offsets never coincide, so an edge rarely passes through a node.
        is_terminal = "layer" not in graph.nodes[row[0]]
        start = 0.3 * _COLUMN_WIDTH + slack * (0.5 if is_terminal else depth * 0.618 % 1)
        for i, name in enumerate(sorted(row, key=get_mean_predecessor_x)):
            coordinates[name] = start + i * step, depth * ROW_HEIGHT
    return coordinates
