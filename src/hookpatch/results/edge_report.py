"""`EdgeReport`: the printed output and the files of `hookpatch edges`."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from hookpatch.results.edges import EdgeSet
from hookpatch.results.faithfulness import Faithfulness
from hookpatch.results.smallest import SmallestCircuit
from hookpatch.results.viewable import encode_page
from hookpatch.utils import files
from hookpatch.utils.text import Section, format_sections
from hookpatch.visualization.plots.canvas import PlotOptions, format_label, render_figure
from hookpatch.visualization.plots.curve import plot_curves


@dataclass(frozen=True)
class EdgeReport:
    circuit: EdgeSet
    circuit_faithfulness: Faithfulness
    """The faithfulness of `circuit`."""
    curve: Faithfulness
    search_result: SmallestCircuit | None
    baseline: Faithfulness | None = None
    """For a learned ranking, the curve of EAP-IG on the same held-out pairs."""

    @property
    def _curves(self) -> pd.DataFrame:
        if self.baseline is None:
            return self.curve.curves
        curves = {"learned": self.curve.curves, "EAP-IG": self.baseline.curves}
        return pd.DataFrame({name: frame["recovery"] for name, frame in curves.items()})

    @cached_property
    def _pruned_circuit(self) -> EdgeSet:
        """The circuit without edges that are on no input-to-logits path, which have no effect."""
        return self.circuit.pruned()

    @property
    def _finding(self) -> str:
        return (
            f"Of the circuit's {len(self.circuit)} edges, {len(self._pruned_circuit)} lie on a "
            "path from the input to the logits. They recover "
            f"{float(self.circuit_faithfulness.recovery):.3f} of the "
            f"{self.circuit_faithfulness.metric} on {'the held-out' if self.baseline else 'these'} "
            "examples."
        )

    def _build_sections(self, max_rows: int | None = None) -> list[Section]:
        circuit = self.circuit
        curve = self.curve
        score_lines = [circuit.scores.heading, *curve.get_summary_lines(), *circuit.scores.notes]
        table_caption = ["The metric with all but the top edges corrupted."]
        table = curve.to_frame()
        if self.baseline:
            table_caption = [
                "The recovery with all but the top edges corrupted, on held-out pairs."
            ]
            score_lines += [f"EAP-IG: CPR {self.baseline.cpr:.3f}, CMD {self.baseline.cmd:.3f}"]
            table = self._curves.reset_index()
        score_description = circuit.scores.score_description
        return [
            Section("Scores", [*score_lines, *map(str, filter(None, [self.search_result]))]),
            Section("Faithfulness", table_caption, table),
            Section(
                f"The circuit: {len(circuit)} edges",
                [self._finding, score_description],
                circuit.to_display_frame(max_rows),
            ),
        ]

    def __str__(self) -> str:
        return "\n".join(
            [format_sections(self._build_sections(max_rows=15)), *self.circuit.provenance.notes]
        )

    def write_files(self, output_directory: Path, format: str) -> None:
        curve_figure = plot_curves(
            self._curves, f"Faithfulness: {self.curve.metric}", PlotOptions()
        )
        page = replace(
            self._pruned_circuit._build_base_page(),
            finding=self._finding,
            notes=[*self.curve.notes, *self.circuit.scores.notes],
            edges_at_first=len(self._pruned_circuit),
            static_figure=curve_figure,
            sections=self._build_sections(),
        )
        contents = {
            "edges.safetensors": self.circuit.to_bytes(),
            "edges_mib.json": self.circuit.to_mib_bytes(),
            f"edges_graph.{format}": render_figure(self._plot_graph(), format),
            f"edges_curve.{format}": render_figure(curve_figure, format),
            "edges_report.html": encode_page(page),
        }
        files.write_files({output_directory / name: data for name, data in contents.items()})

    def _plot_graph(self) -> Figure:
        plotted_edges = self._pruned_circuit or self.circuit
        recovery = float(self.circuit_faithfulness.recovery)
        title_suffix = "" if self._pruned_circuit else " and no whole path"
        title = format_label(
            f"{plotted_edges.title}{title_suffix}, with a recovery of {recovery:.2f}", 110
        )
        return plotted_edges.plot(title=title)
