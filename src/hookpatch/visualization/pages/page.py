"""`Page`: an HTML page with a finding, a heatmap or graph, a details panel and tables.

page.html reads the fields of `Page`, `_Cell`, `Heatmap` and `Drawing` by name.
"""

import base64
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jinja2
import networkx as nx
import numpy as np
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from hookpatch.utils.text import Section, format_html_table, format_page_text
from hookpatch.visualization.pages.details import Details, round_for_json
from hookpatch.visualization.plots.canvas import render_figure
from hookpatch.visualization.plots.drawing import ROW_HEIGHT, Drawing, EdgeLayout
from hookpatch.visualization.plots.heatmap import Heatmap, is_dark

MAX_PAGE_CELLS = 2500
MAX_PAGE_EDGES = 1000
"""The limits on interactive cells and edges. A larger heatmap is shown as a static image."""
_POINTS_PER_INCH = 72


@dataclass(frozen=True)
class Page:
    title: str
    finding: str
    """A summary of one or two sentences, at the top of the page."""
    notes: Sequence[str] = ()
    """Warnings about the reliability of the result."""
    heatmap: Heatmap | None = None
    graph: nx.DiGraph | None = None
    edges_at_first: int = 30
    """The number of strongest edges that are visible until the user moves the slider."""
    static_figure: Figure | None = None
    details: Details | None = None
    sections: Sequence[Section] = ()
    extra_heatmaps: Sequence[Heatmap] = ()
    """The heatmaps of further examples, which follow `heatmap` on the same colour scale."""
    legend: Sequence[str] = ()
    """Sentences that explain the labels of the heatmap."""
    unit_browser: dict[str, Any] | None = None
    """The data for the neuron selector, which shows the top tokens of each neuron."""

    def render_html(self, is_file: bool) -> str:
        """Return a complete HTML document if `is_file`, or else one element for a notebook."""
        drawing = Drawing(self.graph, MAX_PAGE_EDGES) if self.graph else None
        data = self.details.to_json_data() if self.details else None
        if data is not None:
            edges = drawing.edges if drawing else []
            data["edges"] = [
                [
                    edge.source,
                    edge.target,
                    _describe_edge_input(edge),
                    round_for_json(edge.effect),
                    round_for_json(edge.exact),
                ]
                for edge in edges
            ]
            data["edgeMeasure"] = drawing and drawing.effect_label
        heatmaps = [self.heatmap, *self.extra_heatmaps] if self.heatmap else []
        return _load_template().render(
            page=self,
            is_file=is_file,
            data={"unitBrowser": self.unit_browser} if self.unit_browser else data,
            heatmaps=[(heatmap, list(_iter_rows(heatmap))) for heatmap in heatmaps],
            legend=self.heatmap and _build_legend(self.heatmap),
            drawing=drawing,
            picture=self.static_figure
            and base64.b64encode(render_figure(self.static_figure, "png")).decode(),
        )


def _describe_edge_input(edge: EdgeLayout) -> str:
    return " ".join(filter(None, [edge.input, edge.pos and f"at {format_page_text(edge.pos)}"]))


@functools.cache
def _load_template() -> jinja2.Template:
    loader = jinja2.PackageLoader("hookpatch", "visualization/pages")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(visible=format_page_text, table=format_html_table)
    environment.globals.update(POINTS=_POINTS_PER_INCH, ROW=ROW_HEIGHT, path_of=_build_svg_path)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.get_template("page.html")


class _Cell(NamedTuple):
    name: str | None
    value: float
    text: str
    colour: str
    is_dark: bool


def _iter_rows(heatmap: Heatmap) -> Iterator[tuple[str, list[_Cell]]]:
    colours = heatmap.build_colour_scale().to_rgba(heatmap.values)
    dark_mask = is_dark(colours)
    limit = heatmap.get_colour_limit()

    def build_cell(index: tuple[int, int]) -> _Cell:
        value = heatmap.values[index]
        name = None if heatmap.names is None else heatmap.names[index]
        show_value = len(heatmap.columns) == 1 or abs(value) > limit
        value_text = f"{value:.2g}" if show_value else ""
        text = value_text if heatmap.texts is None else heatmap.texts[index]
        return _Cell(name, value, text, to_hex(colours[index]), dark_mask[index])

    for row, label in enumerate(heatmap.rows):
        yield label, [build_cell((row, column)) for column in range(len(heatmap.columns))]


def _build_legend(heatmap: Heatmap) -> dict[str, Any]:
    colours = heatmap.build_colour_scale()
    stops = map(to_hex, colours.cmap(np.linspace(0, 1, 9)))
    return {"low": colours.norm.vmin, "high": colours.norm.vmax, "stops": ",".join(stops)}


def _build_svg_path(drawing: Drawing, edge: EdgeLayout) -> str:
    """Return `edge` as an SVG path, in points. The y axis is negated, as SVG's points down."""
    start, end = (
        _POINTS_PER_INCH * complex(drawing.nodes[name].x, -drawing.nodes[name].y)
        for name in (edge.source, edge.target)
    )
    control_point = (start + end) / 2 + 1j * edge.curvature * (end - start)
    return "M{} Q{} {}".format(
        *(f"{point.real:.0f},{point.imag:.0f}" for point in (start, control_point, end))
    )
