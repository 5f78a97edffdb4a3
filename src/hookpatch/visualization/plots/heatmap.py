"""`Heatmap`: labelled cells and their colour scale, shared by figures and HTML pages."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize

from hookpatch.utils.text import mark_spaces

DIVERGING_COLORMAP, _SEQUENTIAL_COLORMAP = (
    colormaps[name].with_extremes(bad="0.8") for name in ("RdBu", "Blues")
)
_TOKEN_COORDINATE_BY_AXIS = {"pos": "token", "source_pos": "token", "key": "key_token"}
_MAX_LEADING_ZERO_COLUMNS = 12


@dataclass(frozen=True)
class Heatmap:
    values: np.ndarray
    """`[row, column]`"""
    rows: list[str]
    columns: list[str]
    down: str
    """The name of the row axis."""
    across: str
    """The name of the column axis."""
    unit: str
    is_fraction: bool = False
    """Whether the values range from 0 to 1. Otherwise the colour scale is centred on 0."""
    texts: np.ndarray | None = None
    """The text to display in each cell."""
    names: np.ndarray | None = None
    """The name that identifies each cell on an HTML page."""
    is_lower_better: bool = False
    """Whether to reverse the colour map, so that red still means a worse metric."""
    caption: str = ""

    @classmethod
    def from_array(
        cls,
        values: xr.DataArray,
        across: Hashable | None,
        unit: str,
        is_fraction: bool = False,
        **cell_arrays: np.ndarray,
    ) -> Heatmap:
        """Return a heatmap whose columns are the axis `across`, if any, of `values`.

        All other axes are flattened into rows. The keywords `texts` and `names` take arrays with
        the shape of `values`.
        """
        row_axes = [str(axis) for axis in values.dims if axis != across]
        rows = [
            ".".join(parts)
            for parts in itertools.product(*(_get_tick_labels(values, a) for a in row_axes))
        ]
        columns = [""] if across is None else _get_tick_labels(values, str(across))

        def flatten_array(array: np.ndarray) -> Any:
            return values.copy(data=array).transpose(*row_axes, ...).values.reshape(len(rows), -1)

        labels = rows, columns, ".".join(row_axes), str(across or ""), unit, is_fraction
        return cls(
            flatten_array(values.values),
            *labels,
            **{k: flatten_array(v) for k, v in cell_arrays.items()},
        )

    def collapse_leading_zeros(self) -> Heatmap:
        """Collapse a long run of leading zero columns, such as a chat's shared prefix, into one."""
        zero_column_count = int((self.values != 0).any(0).argmax())
        if zero_column_count <= _MAX_LEADING_ZERO_COLUMNS:
            return self
        empty_names = np.full((len(self.rows), 1), "", dtype=object)
        return replace(
            self,
            values=self.values[:, zero_column_count - 1 :],
            columns=[f"({zero_column_count} tokens)", *self.columns[zero_column_count:]],
            names=None
            if self.names is None
            else np.hstack([empty_names, self.names[:, zero_column_count:]]),
        )

    def transpose_axes(self) -> Heatmap:
        texts, names = (None if array is None else array.T for array in (self.texts, self.names))
        labels = self.columns, self.rows, self.across, self.down
        return Heatmap(self.values.T, *labels, self.unit, self.is_fraction, texts, names)

    def get_colour_limit(self) -> float:
        """Return the limit of the colour scale: the largest magnitude that is not an outlier."""
        magnitudes = np.sort(abs(self.values[np.isfinite(self.values)]))[::-1]
        if self.is_fraction or not magnitudes.any():
            return 1.0
        outlier_candidates = magnitudes[: 2 + len(magnitudes) // 50 if len(magnitudes) >= 20 else 1]
        # Values far below the maximum may be rounding error, which must not set the scale.
        typical = outlier_candidates[outlier_candidates > outlier_candidates[0] / 1000][-1]
        largest_inlier = outlier_candidates[outlier_candidates <= 2 * typical][0]
        return float(
            largest_inlier
            if outlier_candidates[0] > 1.5 * largest_inlier
            else outlier_candidates[0]
        )

    def build_colour_scale(self, vmax: float | None = None) -> ScalarMappable:
        limit = vmax or self.get_colour_limit()
        if self.is_fraction:
            return ScalarMappable(Normalize(0, limit), _SEQUENTIAL_COLORMAP)
        colour_map = DIVERGING_COLORMAP.reversed() if self.is_lower_better else DIVERGING_COLORMAP
        return ScalarMappable(Normalize(-limit, limit), colour_map)


def is_dark(colours: np.ndarray) -> np.ndarray:
    """Return whether each `[..., rgba]` colour is dark enough to need white text."""
    luminance = colours[..., :3] ** 2.2 @ [0.2126, 0.7152, 0.0722]
    return luminance < 0.18  # At this luminance, white and black have equal contrast.


def _get_tick_labels(values: xr.DataArray, axis: str) -> list[str]:
    """Return the tick labels of `axis`. The label of an integer position includes its token."""
    labels = values[axis].values.tolist()
    tokens = values.coords.get(_TOKEN_COORDINATE_BY_AXIS.get(axis))
    if tokens is not None and all(isinstance(n, int) for n in labels):
        return [f"{mark_spaces(token)} {n}" for n, token in zip(labels, tokens.values, strict=True)]
    return list(map(str, labels))
