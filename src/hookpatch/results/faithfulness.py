"""`Faithfulness`: how much of a model's behaviour a circuit preserves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from hookpatch.errors import InputError
from hookpatch.results.recovery import compute_recovery
from hookpatch.results.viewable import Viewable
from hookpatch.utils import files
from hookpatch.utils.text import Section, format_count, format_text_table
lazy from hookpatch.visualization.pages.page import Page
lazy from hookpatch.visualization.plots.canvas import PlotOptions
lazy from hookpatch.visualization.plots.curve import plot_curves

MIB_FRACTIONS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
_HIGH_RECOVERY_THRESHOLD = 0.8


@dataclass(frozen=True, repr=False, eq=False)
class Faithfulness(Viewable):
    """The per-example metric of a circuit, of the full model, and with everything ablated.

    For a curve over circuit sizes, `circuit` and `compute_recovery` also have the axis `size`.

    Example:
        >>> model, pairs = hp.wrap("gpt2"), hp.read_pairs()[:4]
        >>> print(abs(hp.faithfulness(model, pairs, edges=[]).recovery.item()) < 1e-3)
        True
    """

    metric: str
    circuit: xr.DataArray
    clean: xr.DataArray
    corrupted: xr.DataArray
    """The metric with everything ablated. For edges, that is the corrupted run, or the run with
    every reader's input at its mean."""
    signed: xr.DataArray | None = None
    """Like `circuit`, but with edges ranked by signed score. None except on MIB's curve."""
    doubts: Sequence[str] = ()
    """Warnings that the dataset may not suit the model."""
    unit: str = "edge"
    """The unit of `size`: "edge" or "node"."""

    def _compute_recovery(self, values: xr.DataArray) -> xr.DataArray:
        gap = float((self.clean - self.corrupted).mean(skipna=False))
        effect = (values - self.corrupted).mean("example", skipna=False)
        return compute_recovery(effect, gap, self.clean, self.corrupted).rename("recovery")

    @property
    def recovery(self) -> xr.DataArray:
        """The mean effect over the mean gap: 0 is everything ablated, and 1 is the full model."""
        return self._compute_recovery(self.circuit)

    def _compute_area(self, heights: xr.DataArray | None) -> float:
        if self.signed is None or heights is None:
            raise InputError("CPR and CMD need MIB's curve: give faithfulness scores and no sizes.")
        return float(np.trapezoid(heights, MIB_FRACTIONS))

    @property
    def cpr(self) -> float:
        """MIB's area under the curve, with edges ranked by signed score. Higher is better."""
        return self._compute_area(
            None if self.signed is None else self._compute_recovery(self.signed)
        )

    @property
    def cmd(self) -> float:
        """MIB's area between the curve and 1, with edges ranked by absolute score. 0 is best."""
        return self._compute_area(abs(1 - self.recovery))

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each circuit size, with its mean metric and its recovery."""
        columns = {
            f"{self.unit}s": self.circuit["size"],
            "circuit": self.circuit.mean("example", skipna=False),
        }
        columns["recovery"] = self.recovery
        if self.signed is not None and not self.signed.equals(self.circuit):
            columns["recovery_by_signed_score"] = self._compute_recovery(self.signed)
        return pd.DataFrame({name: np.atleast_1d(values) for name, values in columns.items()})

    def get_summary_lines(self, notes: bool = True) -> list[str]:
        clean, ablated = (float(run.mean(skipna=False)) for run in (self.clean, self.corrupted))
        baselines = f"all {self.unit}s {clean:+.4g}, none {ablated:+.4g}"
        lines = [f"{self.metric}, {len(self.clean)} example(s): {baselines}"]
        lines += [] if self.signed is None else [f"CPR {self.cpr:.3f}, CMD {self.cmd:.3f}"]
        return lines + self.notes if notes else lines

    @property
    def notes(self) -> list[str]:
        notes = list(self.doubts)
        if not all(np.isfinite(run).all() for run in (self.circuit, self.clean, self.corrupted)):
            notes.append("The metric is NaN or infinite in some runs, and so is their recovery.")
        elif self.recovery.isnull().all():
            notes.append("There is no gap to recover, so .recovery is NaN.")
        return notes

    def plot(
        self, *, ax: Axes | None = None, vmax: float | None = None, title: str | None = None
    ) -> Figure:
        """Return a figure of recovery against size."""
        return plot_curves(
            self.curves, f"Faithfulness: {self.metric}", PlotOptions(ax, vmax, title)
        )

    @property
    def curves(self) -> pd.DataFrame:
        """The recovery columns of `to_frame`, indexed by circuit size."""
        return self.to_frame().set_index(f"{self.unit}s").drop(columns="circuit")

    def __str__(self) -> str:
        output = "\n".join([*self.get_summary_lines(), format_text_table(self.to_frame())])
        return self._append_provenance(output)

    __repr__ = __str__

    def _build_base_page(self) -> Page:
        frame = self.to_frame().sort_values(f"{self.unit}s")
        high_recovery_rows = frame[frame["recovery"] >= _HIGH_RECOVERY_THRESHOLD]
        size, _, recovered = (
            high_recovery_rows.iloc[0] if len(high_recovery_rows) else frame.iloc[-1]
        ).iloc[:3]
        return Page(
            f"Faithfulness: {self.metric}",
            f"With {format_count(int(size), self.unit)}, the recovery is {recovered:.2f}.",
            self.notes,
            static_figure=self.plot() if len(frame) > 1 else None,
            sections=[Section("By size", self.get_summary_lines(notes=False), frame)],
        )

    def save(self, path: files.PathLike) -> None:
        """Save the result as one safetensors file, which `hp.load` reads."""
        files.save_arrays(path, "faithfulness", *self.get_arrays_and_metadata(), self.provenance)

    def get_arrays_and_metadata(self) -> tuple[dict[str, Any], dict[str, Any]]:
        arrays = {name: getattr(self, name) for name in ("circuit", "clean", "corrupted", "signed")}
        return arrays, {"metric": self.metric, "doubts": self.doubts, "unit": self.unit}

    @classmethod
    def from_saved(cls, arrays: dict[str, Any], info: dict[str, Any]) -> Faithfulness:
        return cls(**arrays, **info)

    @classmethod
    def load(cls, path: files.PathLike) -> Faithfulness:
        with files.load_arrays(path, "faithfulness") as (arrays, info):
            return cls.from_saved(arrays, info)
