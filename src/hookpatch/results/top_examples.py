"""`TopExamples`: the top-activating tokens of each neuron."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from hookpatch.errors import InputError
from hookpatch.results.viewable import Viewable
from hookpatch.utils import files
from hookpatch.utils.text import escape_text, format_count, format_text_table
lazy from hookpatch.results import top_examples_view
lazy from hookpatch.visualization.pages.page import Page

_MAX_PRINTED_ROWS = 10


@dataclass(frozen=True, repr=False, eq=False)
class TopExamples(Viewable):
    """The top-activating tokens of each neuron, in descending order of activation.

    Arrays have axes (layer, neuron, rank). For a module path, the axis `site` replaces `layer`;
    for a basis, `feature` replaces `neuron`. A feature that is active on fewer than `k` tokens
    has the value 0 in its last ranks.

    Example:
        >>> top = hp.top_examples("gpt2", ["One, two, three", "A red hat"], "neuron", k=3)
        >>> top.value.shape, top.to_frame(layer=5, neuron=12).shape
        ((12, 3072, 3), (3, 8))
    """

    model: str
    value: xr.DataArray
    example: xr.DataArray
    """The index of the input text that contains the token."""
    pos: xr.DataArray
    context: xr.DataArray
    """The surrounding tokens, indexed by `offset` from the token, and "" outside the text."""

    @property
    def token(self) -> xr.DataArray:
        """The top-activating token at each rank."""
        return self.context.sel(offset=0, drop=True)

    def to_frame(self, **chosen: int | str | list[int]) -> pd.DataFrame:
        """Return a row for each token, with its context. Keywords such as `layer=` filter rows."""
        arrays = {name: getattr(self, name) for name in ("value", "example", "pos", "context")}
        try:
            data = xr.Dataset(arrays).sel(
                {axis: np.atleast_1d(values) for axis, values in chosen.items()}
            )
        except KeyError, TypeError, ValueError:
            raise InputError(
                f"{chosen} is not in this result; give numbers or lists of them."
            ) from None
        tokens = data["context"].values
        center = -int(data["offset"][0])
        tokens = tokens.reshape(-1, tokens.shape[-1]).tolist()
        return (
            data.drop_dims("offset")
            .to_dataframe(self.value.dims)
            .reset_index()
            .assign(
                token=[values[center] for values in tokens],
                context=[
                    "".join([*window[:center], "[[", window[center], "]]", *window[center + 1 :]])
                    for window in tokens
                ],
            )
        )

    def _build_top_unit_tables(self, count: int) -> list[pd.DataFrame]:
        """Return a table for each of the `count` neurons with the highest maximum activation."""
        top_units = self.value.isel(rank=0).to_series().nlargest(count).index
        return [
            self.to_frame(**dict(zip(top_units.names, unit_labels, strict=True)))
            for unit_labels in top_units
        ]

    @property
    def heading(self) -> str:
        neurons = format_count(self.value[..., 0].size, str(self.value.dims[1]))
        return (
            f"{self.model}: the top {format_count(self.value.sizes['rank'], 'token')} of {neurons}"
        )

    def __str__(self) -> str:
        tables = self._build_top_unit_tables(_MAX_PRINTED_ROWS)
        rows_per_table = max(1, _MAX_PRINTED_ROWS // len(tables))
        frame = pd.concat([table[:rows_per_table] for table in tables]).drop(columns="token")
        text = frame.pop("context").map(escape_text)
        frame["context"] = text.str.ljust(text.str.len().max())
        output = f"{self.heading}; the largest of them\n{format_text_table(frame)}"
        return self._append_provenance(output)

    __repr__ = __str__

    def _build_base_page(self) -> Page:
        return top_examples_view.build_page(self)

    def save(self, path: files.PathLike) -> None:
        """Save the result as one safetensors file, which `hp.load` reads."""
        arrays = files.get_arrays(self)
        files.save_arrays(path, "top examples", arrays, {"model": self.model}, self.provenance)

    @classmethod
    def load(cls, path: files.PathLike) -> TopExamples:
        with files.load_arrays(path, "top examples") as (arrays, info):
            return cls(info["model"], **arrays)
