"""`Circuit`: ranked heads and MLPs, the edges between them, and their validation."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import networkx as nx
import numpy as np
import pandas as pd
import xarray as xr
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from hookpatch import __version__
from hookpatch.errors import validate_choice, validate_minimum
from hookpatch.results.attention import AttentionResult
from hookpatch.results.recovery import has_gap
from hookpatch.results.sweep import SweepResult
from hookpatch.results.viewable import Viewable, encode_page
from hookpatch.utils import files
from hookpatch.utils.text import Section, format_sections
lazy from hookpatch.results import circuit_view
lazy from hookpatch.visualization.pages.page import Page
lazy from hookpatch.visualization.plots.canvas import PlotOptions, render_figure
lazy from hookpatch.visualization.plots.cells import plot_heatmap
lazy from hookpatch.visualization.plots.graph import plot_graph

EDGE_COLUMNS = ["source", "target", "weight", "effect"]
CIRCUIT_FILENAME = "circuit.safetensors"
_SCORES_FORMAT_VERSION = 1  # The schema version of scores.json.


def parse_component_name(name: str) -> dict[str, Any]:
    """Return the type, layer and head parsed from a name such as attn_L5_H5 or mlp_L0."""
    indices = map(int, re.findall(r"\d+", name))
    kind = "attn_head" if name.startswith("attn") else name.partition("_L")[0]
    return {"type": kind, **dict(zip(("layer", "head"), indices, strict=False))}


@dataclass(frozen=True, repr=False, eq=False)
class Circuit(Viewable):
    """The heads and MLPs that `find_circuit` ranked, their edges, and their validation.

    Example:
        >>> model, pairs = hp.wrap("gpt2"), hp.read_pairs()[:4]
        >>> circuit = hp.find_circuit(model, pairs, top_k=3, random_sets=1)
        >>> circuit.validation.index.tolist()
        [1, 3]
    """

    scores: SweepResult
    """The denoising sweep (clean into corrupted) over every head and MLP."""
    edges: pd.DataFrame
    """Direct effects, strongest first. `effect` is the mean, and `weight` the mean magnitude."""
    validation: pd.DataFrame
    """Indexed by k: the recovery when only the top k components are kept and when they are
    restored, the metric when they are ablated, and the same values for random sets."""
    config: dict[str, Any]
    origin: dict[str, Any] = field(default_factory=dict)
    """The `dataset` and the single `example` that were passed to `save`."""
    direct: xr.DataArray | None = None
    """Direct contributions to the clean metric, as (example, site), if the metric is linear."""
    attention: AttentionResult | None = None
    """The attention patterns of the first few clean prompts, for the HTML page."""

    @property
    def nodes(self) -> list[str]:
        """The names of the `top_k` components, ranked by mean absolute effect."""
        return self.stability.index[: self.config["top_k"]].tolist()

    @property
    def _metric_sign(self) -> int:
        return 1 if self.scores.about.higher_is_better else -1

    @cached_property
    def stability(self) -> pd.DataFrame:
        """Statistics of each component's effect across the examples, in rank order."""
        effect = self.scores.effect.to_pandas()
        ranks = effect.abs().rank(axis=1, ascending=False, method="first").where(effect != 0)
        has_multiple_examples = len(effect) > 1
        low, high = (
            self.scores.interval(of="effect").values if has_multiple_examples else (np.nan, np.nan)
        )
        table = pd.DataFrame(
            {"abs_effect": effect.abs().mean(), "mean": effect.mean(), "std": effect.std()}
        )
        table = table.assign(low=low, high=high, in_top_10=(ranks <= 10).sum())
        return table.loc[self.scores.top(len(table))["name"]].rename_axis("name")

    @cached_property
    def roles(self) -> pd.Series:
        """Each component's role: "helps", "works against", "none" or "unclear".

        A role is "unclear" if the confidence interval of the effect contains 0.
        """
        table = self.stability
        roles = np.sign(table["mean"] * self._metric_sign).map(
            {1: "helps", -1: "works against", 0: "none"}
        )
        return roles.mask(
            (table["low"] <= 0) & (table["high"] >= 0) & (table["abs_effect"] > 0), "unclear"
        )

    @cached_property
    def graph(self) -> nx.DiGraph:
        """The circuit as a networkx graph.

        Nodes and edges have the attributes `weight`, `effect` and `negative`, which marks those
        that work against the answer.
        """
        graph = nx.DiGraph()
        for name in self.nodes:
            weight, effect = map(float, self.stability.loc[name, ["abs_effect", "mean"]])
            is_negative = self.roles[name] == "works against"
            graph.add_node(
                name,
                **parse_component_name(name),
                weight=weight,
                effect=effect,
                negative=is_negative,
            )
        graph.add_node("logits", type="logits")
        for source, target, weight, effect in self.edges.itertuples(index=False):
            is_negative = effect * self._metric_sign < 0
            graph.add_edge(source, target, weight=weight, effect=effect, negative=is_negative)
        return graph

    @property
    def notes(self) -> list[str]:
        """Warnings that the model and the dataset may have no circuit to find."""
        scores = self.scores
        notes = self.scores.notes
        clean = float(scores.clean.mean())
        gap = float(scores.gap.mean()) * self._metric_sign
        is_margin = scores.about.is_margin
        win_rate = float((scores.clean > 0).mean()) if is_margin else scores.accuracy
        if win_rate is not None and (win_rate <= 0.5 or (is_margin and clean <= 0)):
            notes.append(
                f"The model does not do this task: the answer wins on {win_rate:.0%} of the clean "
                "prompts. What follows explains the metric, not a right answer."
            )
        elif gap < 0 and scores.recovery.notnull().any():
            notes.append("The corrupted prompts score better than the clean. Are they swapped?")
        gapless_examples = np.flatnonzero(~has_gap(scores.gap, scores.clean, scores.corrupted))
        if 0 < len(gapless_examples) < len(scores.clean):
            notes.append(
                f"Example(s) {gapless_examples[:20].tolist()} have no gap, so mean_recovery is NaN."
            )
        validation_scores = self.validation.filter(
            regex="zero|corrupted" + "|mean_ab" * (len(scores.clean) > 1)
        )
        if not np.isfinite(validation_scores).all(axis=None) or self.config["undefined_edges"]:
            notes.append("The metric is NaN or infinite under some knockouts or edges, left blank.")
        if not scores.effect.any():
            notes.append("The corruption changes nothing, so the ranking means nothing.")
        return notes

    def plot(
        self,
        edges: int | None = 30,
        *,
        ax: Axes | None = None,
        vmax: float | None = None,
        title: str | None = None,
    ) -> Figure:
        """Return a figure of the top components and the strongest `edges` edges (None for all)."""
        validate_minimum("edges", edges, 0, maximum=None)
        default_title = f"{self.scores.about.model}: the top {len(self.nodes)} components"
        if edges is not None and edges < len(self.edges):
            default_title += f", and the strongest {edges} of {len(self.edges)} edges"
        return plot_graph(self.graph, default_title, PlotOptions(ax, vmax, title), edges)

    def plot_heads(
        self, *, ax: Axes | None = None, vmax: float | None = None, title: str | None = None
    ) -> Figure:
        """Return a heatmap of each head's mean effect, with a column for each layer's MLP."""
        default_title = f"{self.scores.about.model}: every head and MLP"
        return plot_heatmap(
            circuit_view.build_heatmap(self), default_title, PlotOptions(ax, vmax, title)
        )

    def _build_base_page(self) -> Page:
        return circuit_view.build_page(self)

    def build_sections(self, max_edges: int | None = None) -> list[Section]:
        scores = self.scores
        validation = self.validation
        config = self.config
        ranking = self.stability.loc[self.nodes].reset_index()
        ranking.insert(1, "role", self.roles[self.nodes].values)
        # Files from version 0.1.0 have no faithfulness columns.
        faithfulness_table = validation.filter(like="faithfulness")
        faithfulness_note = (
            "The recovery in the clean run, with every other head and MLP corrupted."
        )
        recovery_table = validation.filter(like="recovery")
        ablation_table = validation.filter(like="_ablated")
        ablation_table.columns = ablation_table.columns.str.removesuffix("_ablated")
        ranking_note = (
            "The effect of restoring each; low to high is its 95% interval over the examples."
        )
        ratio_note = "recovery is the ratio of means, and mean_recovery the mean of the ratios."
        recompute_note = "All that follows them is recomputed, so one early MLP can restore much."
        random_sets_note = (
            f"random_ is the mean over {config['random_sets']} random sets of the same size."
        )
        ablation_note = (
            f"The {scores.about.metric} left of {float(scores.clean.mean()):+.3f}, by the fill."
        )
        edge_note = (
            f"{len(self.edges)} direct effects reach the weight {config['edge_threshold']:g}."
        )
        faithfulness_section = Section(
            "Faithfulness: only the top k kept",
            [faithfulness_note, random_sets_note],
            faithfulness_table.reset_index(),
        )
        return [
            Section("Baselines", [*scores.get_summary_lines(notes=False), *self.notes]),
            *([] if faithfulness_table.empty else [faithfulness_section]),
            Section("Ranking", [ranking_note], ranking),
            Section(
                "Sufficiency: the top k restored",
                [recompute_note, ratio_note],
                recovery_table.reset_index(),
            ),
            Section(
                "Necessity: the top k knocked out", [ablation_note], ablation_table.reset_index()
            ),
            Section("Edges", [edge_note], self.edges[:max_edges]),
        ]

    def __str__(self) -> str:
        output = format_sections(self.build_sections(max_edges=10))
        return self._append_provenance(output)

    __repr__ = __str__

    def save(
        self,
        folder: files.PathLike,
        *,
        dataset: str | None = None,
        example: Mapping | None = None,
        format: Literal["png", "pdf", "svg"] = "png",
    ) -> None:
        """Write the scores, the report and the figures (in `format`) to the directory `folder`.

        `hp.load(folder)` reads the circuit back. `dataset` and `example`, which is the record of
        a single example, are stored in scores.json.
        """
        validate_choice("format", format, ("png", "pdf", "svg"))
        origin = {"dataset": None, "example": "all"} | self.origin
        origin |= {"dataset": dataset} if dataset else {}
        origin |= {"example": _replace_non_finite(dict(example))} if example else {}
        contents = {
            "scores.json": _encode_json(self._build_summary(origin)),
            "all_component_scores.json": _encode_json(self.stability["abs_effect"].to_dict()),
            f"circuit_graph.{format}": render_figure(self.plot(), format),
            f"circuit_heads.{format}": render_figure(self.plot_heads(), format),
            "report.html": encode_page(self._build_page()),
            CIRCUIT_FILENAME: files.serialize_arrays(
                "circuit",
                self._get_arrays(),
                self._get_metadata() | {"origin": origin},
                self.provenance,
            ),
        }
        files.write_files({Path(folder) / name: data for name, data in contents.items()})

    def _get_arrays(self) -> dict[str, xr.DataArray | None]:
        patterns = self.attention.arrays if self.attention else {}
        return {**self.scores.arrays, **patterns, "direct": self.direct}

    def _get_metadata(self) -> dict[str, Any]:
        tables = {"edges": self.edges, "validation": self.validation.reset_index()}
        info = {name: _replace_non_finite(table.to_dict("list")) for name, table in tables.items()}
        return info | {"about": asdict(self.scores.about), "config": self.config}

    @classmethod
    def load(cls, path: files.PathLike) -> Circuit:
        with files.load_arrays(path, "circuit") as (arrays, info):
            validation = pd.DataFrame(info["validation"]).set_index("k").astype(float)
            direct = arrays.pop("direct", None)
            patterns = [arrays.pop(name) for name in ("pattern", "tokens", "ids") if name in arrays]
            scores = SweepResult.from_saved(arrays, info["about"])
            attention = AttentionResult(scores.about.model, *patterns) if patterns else None
            edges = pd.DataFrame(info["edges"])
            return cls(scores, edges, validation, info["config"], info["origin"], direct, attention)

    def _build_summary(self, origin: dict[str, Any]) -> dict[str, Any]:
        scores = self.scores
        top_components = self.stability.loc[self.nodes]
        clean = float(scores.clean.mean())
        corrupted = float(scores.corrupted.mean())
        min_effect = top_components["abs_effect"].min()
        max_effect = top_components["abs_effect"].max()
        components = [
            parse_component_name(name)
            | {"name": name, "role": self.roles[name], "raw_score": row["abs_effect"]}
            | {
                "score": (row["abs_effect"] - min_effect) / (max_effect - min_effect)
                if max_effect > min_effect
                else float(max_effect > 0)
            }
            | {"effect": row["mean"], "sign": int(np.sign(row["mean"] * self._metric_sign))}
            | {key: row[key] for key in ("std", "low", "high", "in_top_10")}
            for name, row in top_components.to_dict("index").items()
        ]
        edges = self.edges.assign(
            normalized_weight=self.edges["weight"] / self.edges["weight"].max(),
            sign=np.sign(self.edges["effect"] * self._metric_sign).astype(int),
        )
        versions = {name: metadata.version(name) for name in ("torch", "transformers")}
        return {
            "format_version": _SCORES_FORMAT_VERSION,
            "model": scores.about.model,
            **origin,
            "metric": scores.about.metric,
            "clean_logit_diff": clean,
            "corrupted_logit_diff": corrupted,
            "score_drop": clean - corrupted,
            "clean_accuracy": scores.accuracy,
            "notes": self.notes,
            **asdict(self.provenance),
            "top_k_components": components,
            "edges": edges.to_dict("records"),
            "validation": self.validation.reset_index().to_dict("records"),
            "config": self.config,
            "versions": {"hookpatch": __version__, **versions},
        }


def _replace_non_finite(value: Any) -> Any:
    """Return `value` with each nested NaN or infinity, which JSON lacks, replaced by None."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_replace_non_finite, value))
    return None if isinstance(value, float) and not np.isfinite(value) else value


def _encode_json(value: Any) -> bytes:
    return json.dumps(_replace_non_finite(value), indent=2, allow_nan=False).encode() + b"\n"
