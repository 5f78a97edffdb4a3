"""`SweepResult`: the metric under each patch, and the statistics derived from it."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from hookpatch.errors import InputError, validate_choice, validate_minimum, warn
from hookpatch.hooks.sites import Site
from hookpatch.results.recovery import compute_recovery, has_gap
from hookpatch.results.viewable import Viewable
from hookpatch.utils import files
from hookpatch.utils.memory import validate_result_size
from hookpatch.utils.text import EXECUTOR_DESCRIPTIONS, escape_text, format_count, format_text_table
lazy from hookpatch.results import sweep_view
lazy from hookpatch.visualization.pages.page import Page
lazy from hookpatch.visualization.plots.canvas import PlotOptions

_COLUMN_CHUNK_SIZE = 1024


@dataclass(frozen=True)
class SweepMetadata:
    """The metadata of a sweep. The field names are keys in saved files."""

    method: str
    """A description of the method, such as "denoise" or "zero ablation"."""
    model: str
    metric: str
    higher_is_better: bool
    rung: str
    kind: str | None = None
    stack: str | None = None
    tokens: list[list[str]] | None = None
    answers: list[str] | None = None
    foils: list[str] | None = None
    correct: list[bool] | None = None
    """For each example, whether the clean run's top token is the first token of the answer."""
    aligned: int = 0
    """The number of pairs that differ in length and were aligned at their ends."""
    doubts: Sequence[str] = ()
    """Warnings that the dataset may not suit the model."""
    direction: str = "noise"
    """"denoise" if the corrupted run was patched, and "noise" if the clean one was."""
    is_trace: bool = False
    """Whether this is a causal trace, whose examples are facts and whose plots show effects."""
    is_margin: bool = False
    """Whether a metric above 0 means that the answer outscores its alternative."""
    read_at: str | None = None
    """The position at which the metric was read, if one was specified."""
    noise_floor: float = 0.0
    """The mean absolute effect that rounding alone can cause, if precision is below float32."""
    is_direct: bool = False
    """Whether the effects are additive terms of the clean metric, as in logit attribution."""
    has_partial_overlap: bool = False
    """Whether some terms overlap by an amount that no cell measures, so `rest` is undefined."""
    layer: int | None = None
    """The layer of all cells, if they share one."""
    head: int | Sequence[int] | None = None
    neuron: int | Sequence[int] | None = None
    """The heads and the neurons to which all cells were restricted."""
    pos: str | None = None
    key: str | None = None
    """Descriptions of the position and the key to which all cells were restricted."""
    basis: str = ""
    """The suffix of the site's name, if the site has a basis."""
    noised: list[int | str] = field(default_factory=list)
    """In a causal trace, the labels of the positions that were noised."""


class SweepResult(Viewable):
    """The metric under each patch, as `xarray.DataArray`s, and the statistics derived from it.

    `.clean` and `.corrupted` have the axis `example`. `.patched` and `.effect` also have the axes
    of the sweep's `by`, and are NaN where an example has no such cell. `.tokens`, `.answers`,
    `.foils`, `.correct`, `.rung`, `.precision` and `.fallbacks` describe how the result was
    computed. An exact sweep measures `.noise_floor` in native precision, and with quantized
    layers that cannot be dequantized. Otherwise `.noise_floor` is 0.

    Example:
        >>> model, pairs = hp.wrap("gpt2"), hp.read_pairs()[:4]
        >>> result = hp.patch_sweep(model, pairs, site="mlp_out", by="layer")
        >>> result.effect.dims, result.interval().dims
        (('example', 'layer'), ('bound', 'layer'))
    """

    def __init__(
        self,
        about: SweepMetadata,
        patched: xr.DataArray,
        clean: xr.DataArray,
        corrupted: xr.DataArray | None = None,
        absent: xr.DataArray | None = None,
        exact: xr.DataArray | None = None,
        rest: xr.DataArray | None = None,
    ) -> None:
        super().__init__()
        self.about = about
        self.patched = patched
        self.clean = clean
        self._corrupted = corrupted
        self.absent = xr.zeros_like(patched, dtype=bool) if absent is None else absent
        """True where an example has no such cell, as past its end. Those values are NaN."""
        self.exact = exact
        """For a gradient estimate, the mask of cells that hold exact values; otherwise None."""
        self.stored_rest = rest

    def __getattr__(self, name: str) -> Any:
        if name in ("corrupted", "recovery", "gap"):
            raise AttributeError(f"This sweep has no second run, so no .{name}; see .effect.")
        if name == "rest":
            raise AttributeError("Only the result of logit_attribution has a .rest.")
        if name in SweepMetadata.__dataclass_fields__:
            return getattr(self.about, name)
        raise AttributeError(f"A SweepResult has no attribute {name!r}.")

    @property
    def by(self) -> tuple[str, ...]:
        return tuple(map(str, self.patched.dims[1:]))

    @property
    def accuracy(self) -> float | None:
        """The fraction of clean runs that are `correct`, or None if the metric has no answers."""
        return None if self.about.correct is None else float(np.mean(self.about.correct))

    @property
    def has_recovery(self) -> bool:
        return self._corrupted is not None

    @property
    def corrupted(self) -> xr.DataArray:
        """The metric of each corrupted run. An ablation has none."""
        if self._corrupted is None:
            raise AttributeError
        return self._corrupted

    @property
    def _is_denoising(self) -> bool:
        return self.about.direction == "denoise"

    @cached_property
    def effect(self) -> xr.DataArray:
        """The patched metric minus the baseline metric of the target run."""
        return (self.patched - (self.corrupted if self._is_denoising else self.clean)).rename(
            "effect"
        )

    @property
    def rest(self) -> xr.DataArray:
        """In logit attribution, the part of each example's metric that no cell accounts for."""
        if not self.about.is_direct:
            raise AttributeError
        if self.about.has_partial_overlap:
            raise InputError(
                "These cells overlap in part, as the features of two bases on one stream do, so "
                "they leave no defined rest. Attribute to one of the sites at a time."
            )
        if self.stored_rest is not None:
            return self.stored_rest.rename("rest")
        terms = self.effect.where(~self.absent, 0)  # Files in format 2 may not store `rest`.
        return (self.clean - terms.sum(self.by, skipna=False)).rename("rest")

    @property
    def gap(self) -> xr.DataArray:
        """The metric of the source run minus the baseline metric of the target run."""
        return (self.clean - self.corrupted) * (1 if self._is_denoising else -1)

    @cached_property
    def recovery(self) -> xr.DataArray:
        """The mean effect divided by the mean gap: 0 is no change, and 1 is the source run."""
        effect = self.mean(self.effect)
        gap = self.mean(self.gap)
        return compute_recovery(effect, gap, self.clean, self.corrupted).rename("recovery")

    def mean(self, values: xr.DataArray) -> xr.DataArray:
        """Return the mean of `values` over the examples that have each cell. NaNs propagate."""
        values = values.broadcast_like(self.absent)
        total = (
            values.where(np.isfinite(values)).where(~self.absent, 0).sum("example", skipna=False)
        )
        example_count = (~self.absent).sum("example")
        return total / example_count.where(example_count > 0)

    @property
    def notes(self) -> list[str]:
        """Warnings about the reliability of the values."""
        notes = list(self.about.doubts)
        runs = [self.clean, *([self.corrupted] if self.has_recovery else [])]
        if non_finite_run_count := sum(int((~np.isfinite(run)).sum()) for run in runs):
            notes.append(
                f"The metric is NaN or infinite in {non_finite_run_count} unpatched run(s)."
            )
        elif non_finite_cell_count := int(
            (~np.isfinite(self.patched) & ~self.absent.values).any(axis=0).sum()
        ):
            notes.append(
                f"The metric is NaN or infinite in {non_finite_cell_count} cell(s); "
                "they are not ranked."
            )
        if self.has_recovery and not non_finite_run_count and not has_gap(self.gap.mean(), *runs):
            notes.append(
                "The clean and corrupted runs score the same on average, so there is no gap to "
                "recover: .recovery is NaN. The raw changes are in .effect."
            )
        if floor := self.about.noise_floor:
            notes.append(
                f"The model's own rounding alone gives effects of up to {floor:.2g}. Cells under "
                "that noise floor are not ranked."
            )
        incorrect_examples = [
            i for i, correct in enumerate(self.about.correct or ()) if not correct
        ]
        if incorrect_examples and self.about.is_trace:
            notes.append(
                f"The model does not predict the answer of fact(s) {incorrect_examples}; "
                "see .correct."
            )
        return notes

    def emit_warnings(self) -> SweepResult:
        for note in self.notes:
            warn(note)
        return self

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each cell, with its labels, mean and absolute effects, and recovery."""
        columns = {"effect": self.mean(self.effect), "abs_effect": self.mean(abs(self.effect))}
        columns |= {"recovery": self.recovery} if self.has_recovery else {}
        columns |= {"examples": (~self.absent).sum("example")} if self.absent.any() else {}
        columns |= {} if self.exact is None else {"exact": self.exact}
        data = xr.Dataset(columns)
        frame = (data if self.by else data.expand_dims("all")).to_dataframe(self.by or None)
        frame = frame.reset_index()
        return frame[
            [*self.by, *(name for name in ("token", "key_token") if name in frame), *columns]
        ]

    def top(self, k: int = 10) -> pd.DataFrame:
        """Return the `k` cells with the largest mean absolute effect, and their signed effects.

        Cells whose effect is NaN or below the noise floor are omitted.
        """
        validate_minimum("k", k, 0, maximum=None)
        frame = self.to_frame().dropna(subset="abs_effect")
        frame = frame[frame["abs_effect"] >= self.about.noise_floor]
        frame = frame.sort_values("abs_effect", ascending=False, kind="stable").head(k)
        frame.insert(0, "name", [self.get_cell_name(row) for row in frame.to_dict("records")])
        return frame.reset_index(drop=True)

    def get_cell_name(self, cell: dict[Any, Any]) -> str:
        units: dict[str, Any] = {a: cell.get(a, getattr(self.about, a)) for a in ("head", "neuron")}
        if self.about.kind is None:
            name = cell["site"] + "".join(
                f"_{a[0].upper()}{i}" for a, i in units.items() if i is not None
            )
        else:
            name = Site(
                self.about.kind,
                cell.get("layer", self.about.layer),
                stack=self.about.stack,
                **units,
            ).name
        if "feature" in cell:
            name = re.sub(r"_features|_F\(.*?\)|_F\d+", "", name) + f"_F{cell['feature']}"
        else:
            name += self.about.basis
        standard_axes = ("site", "layer", "pos", "key", "feature", *units)
        extra_axes = (axis for axis in self.by if axis not in standard_axes)
        name += "".join(f" {axis}={cell[axis]}" for axis in extra_axes)
        name += f"@{cell['pos']}" if "pos" in cell else ""
        key = cell.get("key", self.about.key)
        return name if key is None else f"{name} key={key}"

    def interval(
        self,
        level: float = 0.95,
        *,
        of: Literal["recovery", "effect"] | None = None,
        samples: int = 2000,
        seed: int = 0,
    ) -> xr.DataArray:
        """Return a percentile bootstrap interval over examples, with axes (bound, *by).

        `of` selects the statistic. It defaults to "recovery" if the sweep has one, and otherwise
        to the mean "effect".
        """
        choices: tuple = ("recovery", "effect") if self.has_recovery else ("effect",)
        validate_choice("of", of := of or choices[0], choices)
        validate_minimum("seed", seed, 0, maximum=None)
        validate_minimum("samples", samples, 10, maximum=100_000)
        example_count = len(self.clean)
        if example_count < 2 or not 0 < level < 1:
            raise InputError(
                "A confidence interval needs two examples or more, and a level between 0 and 1."
            )
        validate_result_size(
            16 * samples * (example_count + _COLUMN_CHUNK_SIZE), "Take fewer samples."
        )
        is_present = ~self.absent.values.reshape(example_count, -1)
        effects = np.where(is_present, self.effect.values.reshape(example_count, -1), 0)
        weights = is_present * self.gap.values[:, None] if of == "recovery" else is_present * 1.0
        draws = np.random.default_rng(seed).multinomial(
            example_count, np.full(example_count, 1 / example_count), samples
        )
        bounds = _compute_ratio_quantiles(
            draws, effects, weights, [(1 - level) / 2, (1 + level) / 2]
        )
        point_estimate = self.recovery if of == "recovery" else self.mean(self.effect)
        template = point_estimate.expand_dims(bound=["low", "high"])
        return (
            template.copy(data=bounds.reshape(template.shape))
            .where(point_estimate.notnull())
            .rename(of)
        )

    def plot(
        self,
        of: Literal["recovery", "effect"] | None = None,
        *,
        ax: Axes | None = None,
        vmax: float | None = None,
        title: str | None = None,
    ) -> Figure:
        """Return a figure of the "recovery" or mean "effect": a heatmap, or bars for one axis.

        On the position axis, `*` marks a token that differs between examples.
        """
        return sweep_view.plot_sweep(self, of, PlotOptions(ax, vmax, title))

    def _build_base_page(self) -> Page:
        return sweep_view.build_page(self)

    def save(self, path: files.PathLike) -> None:
        """Save the result as one safetensors file, which `hp.load` reads."""
        files.save_arrays(path, "sweep", self.arrays, asdict(self.about), self.provenance)

    @property
    def arrays(self) -> dict[str, xr.DataArray | None]:
        arrays = {"patched": self.patched, "clean": self.clean, "corrupted": self._corrupted}
        return arrays | {"absent": self.absent, "exact": self.exact, "rest": self.stored_rest}

    @classmethod
    def load(cls, path: files.PathLike) -> SweepResult:
        with files.load_arrays(path, "sweep") as (arrays, about):
            return cls.from_saved(arrays, about)

    @classmethod
    def from_saved(cls, arrays: dict[str, xr.DataArray], about: dict[str, Any]) -> SweepResult:
        if "direction" not in about:  # Format 1 encodes these fields only in its labels.
            about = about | {
                "direction": "denoise" if about["method"].endswith("denoise") else "noise",
                "is_trace": about["method"].startswith("causal trace"),
                "is_margin": about["metric"].endswith("_diff"),
            }
        return cls(SweepMetadata(**about), **arrays)

    @property
    def title(self) -> str:
        about = self.about
        site = " ".join(filter(None, [about.stack, about.kind or "sites", about.basis[1:]]))
        restrictions: dict[str, Any] = {", head {}": about.head, ", neuron {}": about.neuron}
        restrictions = {
            " in layer {}": about.layer,
            **restrictions,
            " at {}": about.pos,
            ", key {}": about.key,
        }
        site += "".join(
            template.format(escape_text(value, 30))
            for template, value in restrictions.items()
            if value is not None
        )
        return f"{about.model}: {site}, {about.method}"

    def get_summary_lines(self, notes: bool = True) -> list[str]:
        """Return the lines that are printed above the table of cells."""
        about = self.about
        example_count = len(self.clean)
        sizes = (
            format_count(self.patched.sizes[axis], "position" if axis == "pos" else axis)
            for axis in self.by
        )
        shape = " by ".join(sizes) or "one cell"
        position_suffix = f" at {about.read_at}" if about.read_at else ""
        runs = {"clean": self.clean} | ({"corrupted": self.corrupted} if self.has_recovery else {})
        means = ", ".join(
            f"{name} {float(values.mean(skipna=False)):+.4g}" for name, values in runs.items()
        )
        direction = "" if about.higher_is_better else " (lower is better)"
        answers = {"answers": about.answers, "foils": about.foils}
        return [
            f"{self.title}; {shape}, on {format_count(example_count, 'example')}",
            self._describe_run(),
            f"{about.metric}{escape_text(position_suffix)}{direction}: {means}"
            + ("" if self.accuracy is None else f"; clean accuracy {self.accuracy:.0%}"),
            *(f"{name}: {_format_preview(texts)}" for name, texts in answers.items() if texts),
            *[f"{about.aligned} pair(s) of unequal length lined up at their ends"]
            * (about.aligned > 0),
            *([*self.provenance.notes, *self.notes] if notes else ()),
        ]

    def _describe_run(self) -> str:
        if self.about.is_direct:
            return "Ran one pass."
        if self.exact is None:
            return f"Ran {EXECUTOR_DESCRIPTIONS[self.about.rung]}."
        verified_count = int(self.exact.sum())
        return (
            f"Estimated from gradients; {verified_count:,} of "
            f"{format_count(self.exact.size, 'cell')} were verified by exact patching."
        )

    def __str__(self) -> str:
        return self.text()

    def text(self, k: int = 10) -> str:
        """Return the summary and the top `k` cells."""
        return "\n".join([*self.get_summary_lines(), format_text_table(self.to_display_frame(k))])

    def to_display_frame(self, k: int) -> pd.DataFrame:
        return self.top(k).drop(columns=list(self.by))

    __repr__ = __str__


def _format_preview(texts: list[str]) -> str:
    distinct = list(dict.fromkeys(texts))
    preview = ", ".join(f"'{escape_text(text, 40)}'" for text in distinct[:4])
    return f"{preview}, ..." if len(distinct) > 4 else preview


def _compute_ratio_quantiles(
    draws: np.ndarray, numerators: np.ndarray, denominators: np.ndarray, levels: list[float]
) -> np.ndarray:
    """Return per-column quantiles of sum(numerators) / sum(denominators) over the resamples.

    `draws` is `[resample, example]`, and holds the number of times that each example was drawn.
    """
    bounds = np.empty((len(levels), numerators.shape[1]))
    draws = draws.astype(float)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        for start in range(0, numerators.shape[1], _COLUMN_CHUNK_SIZE):
            chunk = np.s_[:, start : start + _COLUMN_CHUNK_SIZE]
            ratios = (draws @ numerators[chunk]) / (draws @ denominators[chunk])
            quantile = np.nanquantile if np.isnan(ratios).any() else np.quantile
            bounds[chunk] = quantile(ratios, levels, axis=0)
    return bounds
