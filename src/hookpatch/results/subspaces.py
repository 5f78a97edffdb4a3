"""`Subspaces`: the result of `learn_subspace`, with its baselines."""

from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd
import xarray as xr
lazy from matplotlib.figure import Figure

from hookpatch.directions import Directions
from hookpatch.errors import InputError, validate_minimum
from hookpatch.hooks.sites import Site
from hookpatch.results.sweep import SweepResult
from hookpatch.results.viewable import Viewable
from hookpatch.utils import files
from hookpatch.utils.text import Section, escape_text, format_count, format_text_table
lazy from hookpatch.results.sweep_view import build_heatmap
lazy from hookpatch.visualization.pages.page import Page
lazy from hookpatch.visualization.plots.canvas import PlotOptions
lazy from hookpatch.visualization.plots.cells import plot_side_by_side

_SWEEP_NAMES = ("learned", "mean_difference", "random", "whole")
_RECOVERY_MARGIN = 0.1
_MAX_LISTED_CELLS = 8


@dataclass(frozen=True, repr=False, eq=False)
class Subspaces(Viewable):
    """The learned directions, and four `SweepResult`s over (layer, pos) on the held-out pairs.

    Example:
        >>> model, pairs = hp.wrap("gpt2"), hp.read_pairs()
        >>> found = hp.learn_subspace(model, pairs, layers=11, pos=-1, steps=5)
        >>> found.to_frame().columns.tolist()
        ['layer', 'pos', 'token', 'learned', 'mean_difference', 'random', 'whole']
    """

    learned: SweepResult
    mean_difference: SweepResult
    """The baseline that patches along the mean of clean minus corrupted activations. That mean
    cancels if the dataset has pairs in both directions."""
    random: SweepResult
    """The baseline that patches along the random directions that initialized training."""
    whole: SweepResult
    """The baseline that patches the whole vector, as `patch_sweep` does."""
    directions: xr.DataArray
    """The learned directions, as (layer, pos, direction, d). They are orthonormal in each cell."""

    def basis(self, layer: int | None = None, pos: int | str | None = None) -> Directions:
        """Return the subspace at `layer` and `pos`. An axis with a single label may be omitted."""
        directions = self.directions
        for axis, label in {"layer": layer, "pos": pos}.items():
            labels = directions[axis].values.tolist()
            if label not in labels and (label is not None or len(labels) > 1):
                raise InputError(f"{axis}={label!r} is not one of this result's: {labels}.")
            directions = directions.isel({axis: 0 if label is None else labels.index(label)})
        return Directions(directions.values)

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each cell, with the recovery of each of the four sweeps."""
        cells = self.learned.to_frame().filter(["layer", "pos", "token"])
        return cells.assign(
            **{name: getattr(self, name).recovery.values.ravel() for name in _SWEEP_NAMES}
        )

    def top(self, k: int = 10) -> pd.DataFrame:
        """Return the `k` cells whose learned subspace has the recovery nearest to 1."""
        validate_minimum("k", k, 0, maximum=None)
        frame = self.to_frame().dropna(subset="learned")
        frame = frame.sort_values(
            "learned", key=lambda recovery: abs(1 - recovery), kind="stable"
        ).head(k)
        frame.insert(
            0, "name", [self.learned.get_cell_name(row) for row in frame.to_dict("records")]
        )
        return frame.reset_index(drop=True)

    @property
    def notes(self) -> list[str]:
        """Warnings about the result, such as cells where a subspace outperforms the full vector."""
        cells = self.top(self.learned.recovery.size)
        notes = self.learned.notes
        outperforming_cells = cells["name"][
            abs(1 - cells["learned"]) < abs(1 - cells["whole"]) - _RECOVERY_MARGIN
        ]
        if len(outperforming_cells):
            names = ", ".join(map(escape_text, outperforming_cells[:_MAX_LISTED_CELLS]))
            ellipsis = ", ..." if len(outperforming_cells) > _MAX_LISTED_CELLS else ""
            notes.append(
                "The subspace beats the whole vector in "
                f"{format_count(len(outperforming_cells), 'cell')}: {names}"
                f"{ellipsis}. It may work through a path that the "
                "model does not use by itself (Makelov et al. 2023)."
            )
        return notes

    @property
    def title(self) -> str:
        about = self.learned.about
        rank = self.directions.sizes["direction"]
        site = Site(about.kind, head=about.head, neuron=about.neuron, stack=about.stack)
        return f"{about.model}: subspaces of rank {rank} in {site.name}, on held-out pairs"

    def plot(self, *, vmax: float | None = None, title: str | None = None) -> Figure:
        """Return a figure of the four recovery heatmaps side by side, on a shared colour scale."""
        panels = {
            name.replace("_", " "): build_heatmap(getattr(self, name), None)
            for name in _SWEEP_NAMES
        }
        return plot_side_by_side(panels, self.title, PlotOptions(None, vmax, title))

    def _build_table_section(self) -> Section:
        lines = [f"Recovery on {format_count(len(self.learned.clean), 'held-out pair')}."]
        lines += self.learned.get_summary_lines(notes=False)[1:]
        return Section(self.title, lines, self.top().drop(columns=["layer", "pos"]))

    def __str__(self) -> str:
        title, lines, table = self._build_table_section()
        output = "\n".join([title, *lines, *self.notes, format_text_table(table)])
        return self._append_provenance(output)

    __repr__ = __str__

    def _build_base_page(self) -> Page:
        finding = "No cell has a recovery."
        for best in self.top(1).itertuples():
            finding = (
                f"At {best.name} the learned subspace recovers {best.learned:.2f}, the whole "
                f"vector {best.whole:.2f}, and a random subspace {best.random:.2f}."
            )
        sections = [self._build_table_section()._replace(title="The best cells")]
        return Page(self.title, finding, self.notes, static_figure=self.plot(), sections=sections)

    def save(self, path: files.PathLike) -> None:
        """Save the result as one safetensors file, which `hp.load` reads."""
        arrays = self.whole.arrays | {name: getattr(self, name).patched for name in _SWEEP_NAMES}
        arrays |= {"patched": None, "directions": self.directions}
        metadata = {name: asdict(getattr(self, name).about) for name in _SWEEP_NAMES}
        files.save_arrays(path, "subspaces", arrays, metadata, self.provenance)

    @classmethod
    def load(cls, path: files.PathLike) -> Subspaces:
        with files.load_arrays(path, "subspaces") as (arrays, metadata):
            shared_arrays = {name: arrays[name] for name in ("clean", "corrupted", "absent")}
            sweeps: dict[str, Any] = {
                name: SweepResult.from_saved(
                    shared_arrays | {"patched": arrays[name]}, metadata[name]
                )
                for name in _SWEEP_NAMES
            }
            return cls(**sweeps, directions=arrays["directions"])
