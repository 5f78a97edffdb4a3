"""`LensResult`: the top token at each layer and position."""

import ast
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from hookpatch.errors import InputError
from hookpatch.results.viewable import Viewable
from hookpatch.utils import files
from hookpatch.utils.text import Section, escape_text, format_text_table, join_labels, mark_spaces
lazy from hookpatch.visualization.pages.page import Page
lazy from hookpatch.visualization.plots.canvas import PlotOptions
lazy from hookpatch.visualization.plots.cells import plot_heatmap
lazy from hookpatch.visualization.plots.heatmap import Heatmap

type Arrays = dict[str, xr.DataArray]
_MAX_PLOT_POSITIONS = 32
_MAX_PRINTED_POSITIONS = 8
_MAX_PAGE_EXAMPLES = 8
_MAX_PAGE_CELLS = 20_000


class LensResult(Viewable):
    """The result of `logit_lens`: the top token at each layer and position.

    `.top_token`, `.top_id` and `.top_prob` have axes (example, layer, pos). Past the end of an
    example they hold "", -1 and NaN respectively.

    Example:
        >>> hp.logit_lens("gpt2", "One, two, three,").top_token.values[0, -1, -1]
        ' four'
    """

    def __init__(self, model: str, arrays: Arrays, more: Callable[[list], Arrays] | None = None):
        super().__init__()
        self.model = model
        self._arrays = arrays
        self._more = more
        """Computes the arrays of tokens that were not queried yet. None once saved or copied."""
        self.tokens = arrays["tokens"]
        """The tokens of the prompts, with axes (example, pos)."""
        self.top_token = arrays["top_token"]
        self.top_id = arrays["top_id"]
        self.top_prob = arrays["top_prob"]

    def __getstate__(self) -> dict[str, Any]:
        """Drop the callback that references the model, so a copy behaves like a loaded result."""
        return vars(self) | {"_more": None}

    def rank(self, token: str | int) -> xr.DataArray:
        """Return the number of tokens that are more probable than `token`: 0 for the top token."""
        return self._get_token_array("rank", token)

    def prob(self, token: str | int) -> xr.DataArray:
        """Return the probability of `token`, with axes (example, layer, pos)."""
        return self._get_token_array("prob", token)

    def spelling(self, token: str | int) -> xr.DataArray:
        """Return the token to which `rank` and `prob` resolve `token`, for each example."""
        if "spelling" not in self._arrays:  # Format 1 used every token verbatim.
            return self.tokens["example"].copy(data=[token] * len(self.tokens))
        return self._get_token_array("spelling", token)

    def _get_token_array(self, name: str, token: str | int) -> xr.DataArray:
        arrays = self._arrays
        if repr(token) not in arrays[name]["asked"].values.tolist():
            if self._more is None:
                raise InputError(
                    f"{token!r} was not requested before this lens was saved or copied."
                )
            new_arrays = self._more([token])
            if not np.allclose(
                new_arrays["top_prob"], self.top_prob, rtol=0.02, atol=1e-4, equal_nan=True
            ):
                raise InputError(
                    "The model has changed since this lens was computed; pass tokens= when you "
                    "compute it."
                )
            for key in ("rank", "prob", "spelling"):
                arrays[key] = xr.concat(
                    [source[key] for source in (arrays, new_arrays) if source[key].size], "asked"
                )
        return arrays[name].sel(asked=repr(token), drop=True)

    def _select_positions(self, example: int, pos: Any, max_positions: int) -> np.ndarray:
        if not 0 <= example < len(self.tokens):
            raise InputError(f"There is no example {example}; there are {len(self.tokens)}.")
        token_positions = np.flatnonzero((self.top_id.values[example] >= 0).any(0))
        return (
            token_positions[-max_positions:] if pos is None else np.atleast_1d(token_positions[pos])
        )

    def to_frame(
        self, example: int = 0, pos: int | slice | list[int] | None = None
    ) -> pd.DataFrame:
        """Return a table of each layer's top tokens at `pos`, by default the last 8 positions."""
        table = {"layer": self.top_token["layer"].values}
        for i in self._select_positions(example, pos, _MAX_PRINTED_POSITIONS):
            cells = zip(
                self.top_token.values[example, :, i],
                self.top_prob.values[example, :, i],
                strict=True,
            )
            table[f"{i} '{escape_text(self.tokens.values[example, i], 12)}'"] = np.array(
                [f"'{escape_text(token, 12)}' {prob:.2f}" for token, prob in cells]
            )
        return pd.DataFrame(table)

    def plot(
        self,
        example: int = 0,
        pos: int | slice | list[int] | None = None,
        *,
        ax: Axes | None = None,
        vmax: float | None = None,
        title: str | None = None,
    ) -> Figure:
        """Return a heatmap of the top tokens' probabilities, by default at the last 32 tokens."""
        truncation = self._describe_truncation(example, pos, _MAX_PLOT_POSITIONS)
        default_title = f"{self.model}: logit lens{truncation}"
        heatmap = self._build_heatmap(
            example, self._select_positions(example, pos, _MAX_PLOT_POSITIONS)
        )
        return plot_heatmap(heatmap, default_title, PlotOptions(ax, vmax, title))

    def _describe_truncation(self, example: int, pos: Any, max_positions: int) -> str:
        """Return a title suffix if only the last `max_positions` positions are shown, else ""."""
        position_count = len(self._select_positions(example, slice(None), max_positions))
        return (
            f", the last {max_positions} of {position_count} positions"
            if pos is None and position_count > max_positions
            else ""
        )

    def _build_heatmap(self, example: int, positions: np.ndarray) -> Heatmap:
        selection = {"example": example, "pos": positions}
        prob = self.top_prob.isel(selection).assign_coords(
            token=("pos", self.tokens.isel(selection).values)
        )
        texts = np.vectorize(mark_spaces, [object])(self.top_token.isel(selection).values)
        return Heatmap.from_array(prob, "pos", "probability", is_fraction=True, texts=texts)

    def _build_base_page(self) -> Page:
        example_count = min(len(self.tokens), _MAX_PAGE_EXAMPLES)
        max_positions = max(1, _MAX_PAGE_CELLS // (example_count * self.top_id.sizes["layer"]))
        heatmaps = []
        for example in range(example_count):
            prompt = escape_text(join_labels(self.tokens.values[example]), 200)
            truncation = self._describe_truncation(example, None, max_positions)
            caption = f"Example {example}{truncation}: {prompt}"
            heatmap = self._build_heatmap(
                example, self._select_positions(example, None, max_positions)
            )
            heatmaps.append(replace(heatmap, caption=caption))
        note = f"The page shows the first {example_count} of {len(self.tokens)} examples."
        return Page(
            f"{self.model}: the top token and its probability",
            self._describe_last_position(),
            notes=[note] if example_count < len(self.tokens) else [],
            heatmap=heatmaps[0],
            extra_heatmaps=heatmaps[1:],
            sections=[self._build_token_section(token) for token in self._queried_tokens],
        )

    @property
    def _queried_tokens(self) -> list[str | int]:
        return list(map(ast.literal_eval, self._arrays["rank"]["asked"].values.tolist()))

    def _select_last_position(self, values: xr.DataArray) -> np.ndarray:
        """Return the first example's `values` at its last token, one for each layer."""
        return values.values[0, :, self._select_positions(0, -1, 1)[0]]

    def _describe_last_position(self) -> str:
        layers = self.top_id["layer"].values
        ids = self._select_last_position(self.top_id)
        convergence_index = max(np.flatnonzero(ids != ids[-1]), default=-1) + 1
        final_token = self._select_last_position(self.top_token)[-1]
        example = " of example 0" if len(self.tokens) > 1 else ""
        sentences = [
            f"After the last token{example}, '{final_token}' leads from "
            f"layer {layers[convergence_index]} on."
        ]
        for token in self._queried_tokens:
            ranks = np.nan_to_num(self._select_last_position(self.rank(token)), nan=np.inf)
            sentences.append(
                f"'{self.spelling(token).values[0]}' first has its best rank, {ranks.min():.0f}, "
                f"in layer {layers[ranks.argmin()]}, and ends with rank {ranks[-1]:.0f}."
            )
        return " ".join(sentences)

    def _build_token_section(self, token: str | int) -> Section:
        columns = {
            "layer": self.top_id["layer"].values,
            "rank": [f"{rank:.0f}" for rank in self._select_last_position(self.rank(token))],
            "probability": self._select_last_position(self.prob(token)).astype(float),
        }
        title = f"'{self.spelling(token).values[0]}' after the last token of example 0"
        return Section(title, ["The likeliest token has rank 0."], pd.DataFrame(columns))

    @property
    def _heading(self) -> str:
        return (
            f"{self.model}: the top token and its probability, in example 0 of {len(self.tokens)}"
        )

    def __str__(self) -> str:
        truncation_suffix = self._describe_truncation(0, None, _MAX_PRINTED_POSITIONS)
        output = f"{self._heading}{truncation_suffix}\n{format_text_table(self.to_frame())}"
        return self._append_provenance(output)

    __repr__ = __str__

    def save(self, path: files.PathLike) -> None:
        """Save the result as one safetensors file, which `hp.load` reads."""
        files.save_arrays(path, "lens", self._arrays, {"model": self.model}, self.provenance)

    @classmethod
    def load(cls, path: files.PathLike) -> LensResult:
        with files.load_arrays(path, "lens") as (arrays, info):
            return cls(info["model"], arrays)
