"""`EdgeScores`, and the `EdgeSet`s that are selected from them."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import networkx as nx
import numpy as np
import pandas as pd
import xarray as xr
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from hookpatch.errors import InputError, validate_choice, validate_minimum
from hookpatch.results import mib
from hookpatch.results.circuit import parse_component_name
from hookpatch.results.circuit_graph import CircuitGraph
from hookpatch.results.faithfulness import Faithfulness
from hookpatch.results.viewable import Viewable
from hookpatch.utils import files
from hookpatch.utils.text import Section, format_count, format_text_table
lazy from hookpatch.visualization.pages.details import Details
lazy from hookpatch.visualization.pages.page import MAX_PAGE_EDGES, Page
lazy from hookpatch.visualization.plots.canvas import PlotOptions
lazy from hookpatch.visualization.plots.graph import plot_graph

_MAX_PLOT_EDGES = 1000
_DEFAULT_PAGE_EDGE_COUNT = 100
_MIN_RELIABLE_TRAINING_PAIRS = 48
_OVERSHOOT_NOTE = (
    "This ranking was learned to maximise the metric. Its circuits overshoot the model, often many "
    "times over, which CPR rewards. They are no account of what the model does."
)


@dataclass(frozen=True, repr=False, eq=False)
class EdgeScores(Viewable):
    """Per-edge scores: how much corrupting each edge alone worsens the metric, on average.

    An edge with a positive score helps the metric. Learned scores encode a ranking instead of an
    effect size: each is `log(edge_count / rank)`.

    Example:
        >>> model, pairs = hp.wrap("gpt2"), hp.read_pairs()[:4]
        >>> hp.score_edges(model, pairs, method="eap").to_frame().columns.tolist()
        ['source', 'target', 'input', 'score', 'exact']
    """

    circuit_graph: CircuitGraph
    values: np.ndarray
    """The `[reader, writer]` scores, with NaN where there is no edge or no score."""
    exact: np.ndarray
    """The scores that were verified by exact patching, in the same layout as `values`."""
    about: dict[str, Any]
    """Metadata: the model, the metric, the method and the executor (`"rung"`)."""
    edge_mask: np.ndarray | None = None
    by_pos: xr.DataArray | None = None
    """The contribution of each requested position to each score, as (pos, reader, writer)."""
    held_out: Faithfulness | None = None
    """For learned scores, MIB's faithfulness curve on pairs that were not used for training."""

    def __len__(self) -> int:
        return int(self._scored_mask.sum())

    @property
    def _scored_mask(self) -> np.ndarray:
        return np.isfinite(self.values)

    @property
    def circuit(self) -> EdgeSet | None:
        """The edges that a loaded file marks as its circuit, if any."""
        return None if self.edge_mask is None else EdgeSet(self, self.edge_mask)

    @property
    def is_learned(self) -> bool:
        return "objective" in self.about

    @property
    def is_estimate(self) -> bool:
        return self.about.get("method", "").startswith("eap")

    @property
    def score_name(self) -> str:
        """The label for these scores on an HTML page."""
        if self.is_learned:
            return "rank score"
        return "estimated score" if self.is_estimate else "score"

    @property
    def doubts(self) -> list[str]:
        if not self.is_learned or self.about["examples"] >= _MIN_RELIABLE_TRAINING_PAIRS:
            return []
        return [
            f"This ranking was learned from {self.about['examples']} pairs, so it may suit just "
            "those. A few hundred are better."
        ]

    @property
    def notes(self) -> list[str]:
        """Warnings about the reliability of circuits that are selected from these scores."""
        return (
            [*self.doubts, _OVERSHOOT_NOTE]
            if self.about.get("objective") == "metric"
            else self.doubts
        )

    @property
    def score_description(self) -> str:
        if self.is_learned:
            return "A score only gives an edge's place in the learned order."
        if self.is_estimate:
            return (
                "A score is a gradient estimate of the mean harm of corrupting that edge alone, so "
                "positive edges help."
            )
        return "A score is the mean harm of corrupting that edge alone, so positive edges help."

    def to_frame(self) -> pd.DataFrame:
        """Return a table of all scored edges, in the format of `EdgeSet.to_frame`."""
        return EdgeSet(self, self._scored_mask).to_frame()

    def select(self, k: int, rank: Literal["absolute", "signed"] = "absolute") -> EdgeSet:
        """Return the `k` edges with the highest "absolute" or "signed" score."""
        validate_minimum("k", k, 0, maximum=None)
        validate_choice("rank", rank, ("absolute", "signed"))
        if k > len(self):
            raise InputError(f"{k} edges were asked for, and {len(self)} have scores.")
        priorities = abs(self.values) if rank == "absolute" else self.values
        order = np.argsort(
            np.where(self._scored_mask, -priorities, np.inf), axis=None, kind="stable"
        )
        edge_mask = np.zeros_like(self._scored_mask)
        edge_mask.flat[order[:k]] = True
        return EdgeSet(self, edge_mask)

    def ungrouped(self) -> EdgeScores:
        """Return the scores on MIB's edges, dividing a key-value head's among its query heads."""
        circuit_graph = self.circuit_graph
        values = circuit_graph.ungroup_matrix(self.values, divide=not self.is_learned)
        exact = circuit_graph.ungroup_matrix(self.exact, divide=True)
        edge_mask = None if self.edge_mask is None else circuit_graph.ungroup_matrix(self.edge_mask)
        by_pos = self.by_pos
        if by_pos is not None:
            contributions = np.stack(
                [
                    circuit_graph.ungroup_matrix(contribution, divide=True)
                    for contribution in by_pos.values
                ]
            )
            by_pos = xr.DataArray(contributions, {"pos": by_pos["pos"]}, by_pos.dims)
        return replace(
            self,
            circuit_graph=circuit_graph.ungrouped,
            values=values,
            exact=exact,
            edge_mask=edge_mask,
            by_pos=by_pos,
        )

    @property
    def heading(self) -> str:
        entries = (f"{name}: {value}" for name, value in self.about.items() if name != "rung")
        about = ", ".join(entries)
        return f"{len(self):,} edges; {about}"

    def __str__(self) -> str:
        top_edges = format_text_table(self.select(min(10, len(self))).to_display_frame())
        held_out_lines = [f"On held-out pairs, {self.held_out}"] if self.held_out else []
        output = "\n".join([self.heading, *self.notes, top_edges, *held_out_lines])
        # The string of `held_out` already includes the provenance notes.
        return output if held_out_lines else self._append_provenance(output)

    __repr__ = __str__

    def _build_base_page(self) -> Page:
        return self.select(min(_DEFAULT_PAGE_EDGE_COUNT, len(self)))._build_base_page()

    def to_bytes(self) -> bytes:
        matrices = {"values": self.values, "exact": self.exact, "chosen": self.edge_mask}
        arrays: dict[str, xr.DataArray | None] = {
            name: xr.DataArray(matrix, dims=["reader", "writer"])
            for name, matrix in matrices.items()
            if matrix is not None
        }
        info = {"wiring": asdict(self.circuit_graph), "about": self.about}
        if self.held_out:
            curve, info["held_out"] = self.held_out.get_arrays_and_metadata()
            arrays |= curve
        return files.serialize_arrays(
            "edges", arrays | {"by_pos": self.by_pos}, info, self.provenance
        )

    def save(self, path: files.PathLike) -> None:
        """Save the result as one safetensors file, which `hp.load` reads."""
        files.write_files({Path(path): self.to_bytes()})

    def to_mib(self, path: files.PathLike) -> None:
        """Write MIB's JSON format, marking as `in_graph` the `circuit`, or else every edge."""
        EdgeSet(self, self._scored_mask if self.edge_mask is None else self.edge_mask).to_mib(path)

    @classmethod
    def load(cls, path: files.PathLike) -> EdgeScores:
        with files.load_arrays(path, "edges") as (arrays, info):
            values, exact = (arrays.pop(name).values for name in ("values", "exact"))
            edge_mask = arrays.pop("chosen").values if "chosen" in arrays else None
            by_pos = arrays.pop("by_pos", None)
            held_out = (
                Faithfulness.from_saved(arrays, info["held_out"]) if "held_out" in info else None
            )
            circuit_graph = CircuitGraph(**info["wiring"])
            return cls(circuit_graph, values, exact, info["about"], edge_mask, by_pos, held_out)

    @classmethod
    def from_mib(cls, path: files.PathLike) -> EdgeScores:
        circuit_graph, values, edge_mask = mib.read_circuit(Path(path))
        return cls(
            circuit_graph,
            values,
            np.full_like(values, np.nan),
            {"file": Path(path).name},
            edge_mask,
        )


@dataclass(frozen=True, repr=False, eq=False)
class EdgeSet(Viewable):
    """A set of edges. Iterating over it yields (source, target, input) tuples.

    Example:
        >>> model, pairs = hp.wrap("gpt2"), hp.read_pairs()[:4]
        >>> edges = hp.score_edges(model, pairs, method="eap").select(300)
        >>> len(edges.pruned()) < len(edges)
        True
    """

    scores: EdgeScores
    edge_mask: np.ndarray

    def __post_init__(self) -> None:
        object.__setattr__(self, "provenance", self.scores.provenance)

    def __len__(self) -> int:
        return int(self.edge_mask.sum())

    def __iter__(self) -> Iterator[tuple[str, str, str]]:
        return self.to_frame()[["source", "target", "input"]].itertuples(index=False, name=None)

    def pruned(self) -> EdgeSet:
        """Return the set without edges that lie on no path from the input to the logits."""
        return replace(
            self, edge_mask=self.scores.circuit_graph.prune_dangling_edges(self.edge_mask)
        )

    def to_frame(self) -> pd.DataFrame:
        """Return a table of source, target, input, score and exact, sorted by absolute score.

        Per-position scores add the column `pos`, which is the position of each edge's largest
        contribution, and a column for each position, such as `@last`.
        """
        scores = self.scores
        frame = scores.circuit_graph.build_edge_table(
            self.edge_mask, score=scores.values, exact=scores.exact
        )
        if scores.by_pos is not None:
            labels = scores.by_pos["pos"].values
            contributions = scores.by_pos.values[:, self.edge_mask]
            frame["pos"] = np.where(contributions.any(0), labels[abs(contributions).argmax(0)], "")
            frame = frame.assign(
                **{
                    f"@{label}": contribution
                    for label, contribution in zip(labels, contributions, strict=True)
                }
            )
        return frame.sort_values(
            "score", key=abs, ascending=False, kind="stable", ignore_index=True
        )

    def to_display_frame(self, max_rows: int | None = None) -> pd.DataFrame:
        frame = self.to_frame()[:max_rows]
        if frame["exact"].isna().all():
            return frame.drop(columns="exact")
        return frame.assign(exact=frame["exact"].astype(object).fillna(""))

    @property
    def graph(self) -> nx.MultiDiGraph:
        """The set as a networkx multigraph, whose edges are keyed by their input.

        Each edge has the attributes `score`, `weight` (the absolute score) and `negative`.
        Per-position scores add `pos`, and a verified edge also has its `exact` score.
        """
        graph = nx.MultiDiGraph(is_ranking=self.scores.is_learned, measure=self.scores.score_name)
        frame = self.to_frame().filter(["source", "target", "input", "score", "exact", "pos"])
        for edge in frame.fillna({"score": 0}).to_dict("records"):
            endpoints = (edge.pop("source"), edge.pop("target"))
            score = edge["score"]
            if np.isnan(edge["exact"]):
                del edge["exact"]
            graph.add_edge(*endpoints, edge["input"], **edge, weight=abs(score), negative=score < 0)
        for name, weight in dict(graph.degree(weight="weight")).items():
            graph.add_node(name, **parse_component_name(name), weight=weight)
        return graph

    def plot(
        self, *, ax: Axes | None = None, vmax: float | None = None, title: str | None = None
    ) -> Figure:
        """Return a figure of the graph, which may have up to 1,000 edges."""
        if not 0 < len(self) <= _MAX_PLOT_EDGES:
            raise InputError(
                f"A plot takes 1 to {_MAX_PLOT_EDGES} edges, not {len(self)}; select fewer."
            )
        return plot_graph(self.graph, self.title, PlotOptions(ax, vmax, title))

    @property
    def title(self) -> str:
        title = f"{self.scores.about.get('model', 'A circuit')}: {format_count(len(self), 'edge')}"
        return f"{title} by learned rank" if self.scores.is_learned else title

    def replace_scores(self, scores: EdgeScores) -> EdgeSet:
        return replace(self, scores=scores)

    def to_bytes(self) -> bytes:
        return replace(self.scores, edge_mask=self.edge_mask).to_bytes()

    def save(self, path: files.PathLike) -> None:
        """Save the scores, with this set as their `circuit`."""
        files.write_files({Path(path): self.to_bytes()})

    def to_mib_bytes(self) -> bytes:
        return mib.serialize_circuit(self.scores.circuit_graph, self.scores.values, self.edge_mask)

    def to_mib(self, path: files.PathLike) -> None:
        """Write MIB's JSON format, with every score and with these edges marked `in_graph`."""
        files.write_files({Path(path): self.to_mib_bytes()})

    def __str__(self) -> str:
        table = format_text_table(self.to_display_frame(10))
        output = f"{len(self):,} of {self.scores.heading}\n{table}"
        return self._append_provenance(output)

    __repr__ = __str__

    def _build_base_page(self) -> Page:
        if not len(self):
            return Page(self.title, "The set is empty.")
        top_edges = self.to_display_frame(10)
        source, target, input_name, score = top_edges.iloc[0, :4]
        finding = f"The strongest edge runs from {source} to {target}"
        finding += f" ({input_name})" if input_name else ""
        return Page(
            self.title,
            f"{finding}. Its {self.scores.score_name} is {score:+.3g}.",
            self.scores.notes,
            graph=self._select_top_edges(MAX_PAGE_EDGES).graph,
            edges_at_first=_DEFAULT_PAGE_EDGE_COUNT,
            details=Details(source),
            sections=[
                Section(
                    "The strongest edges",
                    [f"Of {self.scores.heading}", self.scores.score_description],
                    top_edges,
                )
            ],
        )

    def _select_top_edges(self, k: int) -> EdgeSet:
        magnitudes = np.where(self.edge_mask, np.nan_to_num(abs(self.scores.values)), np.nan)
        top_edges = replace(self.scores, values=magnitudes).select(min(k, len(self)))
        return replace(self, edge_mask=top_edges.edge_mask)
