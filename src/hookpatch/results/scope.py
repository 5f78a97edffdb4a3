"""`ScopeResult`: the text that a model generated from each patched hidden state."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from hookpatch.errors import InputError
from hookpatch.results.viewable import Viewable, encode_page
from hookpatch.utils import files
from hookpatch.utils.text import Section, escape_text, format_text_table, join_labels
lazy from hookpatch.visualization.pages.page import MAX_PAGE_CELLS, Page
lazy from hookpatch.visualization.plots.canvas import PlotOptions
lazy from hookpatch.visualization.plots.cells import plot_heatmap
lazy from hookpatch.visualization.plots.heatmap import Heatmap

_MAX_PRINTED_ROWS = 200


@dataclass(frozen=True, repr=False, eq=False)
class ScopeResult(Viewable):
    """The text that a model generated from each patched hidden state.

    Arrays have the axis `example`, followed by one axis for each argument that varied.

    Example:
        >>> scope = hp.patchscope("gpt2", "One, two, three,", source_layer=[0, 5])
        >>> scope.text.values.tolist()
        [[' four', ' four']]
    """

    model: str
    text: xr.DataArray
    """The generated continuation, without the prompt."""
    tokens: xr.DataArray
    """The generated tokens along the axis `step`, including any EOS, and padded with ""."""
    token_ids: xr.DataArray
    top_tokens: xr.DataArray
    """The most probable first tokens, along the axis `rank`."""
    top_probs: xr.DataArray
    precision_at_1: xr.DataArray
    """1 where the top first token equals the source's prediction at the source position."""
    surprisal: xr.DataArray
    """The negative log-probability of the top first token under the source. This and
    `precision_at_1` are NaN if the two models have different vocabularies."""
    source: xr.DataArray | None = None
    """Each example's source prompt. None for vector inputs, and in files of earlier releases."""
    target: xr.DataArray | None = None

    def contains(self, text: str | Sequence[str], *, ignore_case: bool = False) -> xr.DataArray:
        """Return whether each continuation contains `text`: a string, or one for each example."""
        queries = [text] * len(self.text) if isinstance(text, str) else list(text)
        if len(queries) != len(self.text) or not all(
            isinstance(query, str) and query for query in queries
        ):
            raise InputError(f"Give one text, or one for each of the {len(self.text)} examples.")
        normalize_case = str.casefold if ignore_case else str
        matches = [
            [
                normalize_case(query) in normalize_case(continuation)
                for continuation in np.ravel(row)
            ]
            for query, row in zip(queries, self.text.values.reshape(len(queries), -1), strict=True)
        ]
        return self.text.copy(data=np.reshape(matches, self.text.shape))

    def to_frame(self) -> pd.DataFrame:
        """Return one row for each patch."""
        columns = {"text": self.text, "first_prob": self.top_probs.isel(rank=0)}
        columns |= {"precision_at_1": self.precision_at_1, "surprisal": self.surprisal}
        frame = xr.Dataset(columns).to_dataframe(self.text.dims).reset_index()
        frame = frame[[*self.text.dims, *(["token"] if "token" in frame else []), *columns]]
        return frame.dropna(subset="first_prob").reset_index(drop=True)

    def plot(
        self,
        contains: str | Sequence[str] | None = None,
        example: int = 0,
        *,
        ax: Axes | None = None,
        vmax: float | None = None,
        title: str | None = None,
    ) -> Figure:
        """Return a heatmap of one example's continuations, or the fraction matching `contains`."""
        heatmap = (
            self._build_continuation_heatmap(example)
            if contains is None
            else self._build_match_heatmap(contains)
        )
        return plot_heatmap(heatmap, f"{self.model}: Patchscope", PlotOptions(ax, vmax, title))

    def _build_continuation_heatmap(self, example: int) -> Heatmap:
        if not -len(self.text) <= example < len(self.text):
            raise InputError(f"There is no example {example}; there are {len(self.text)}.")
        first_token_probs = self.top_probs.isel(example=example, rank=0)
        return _build_heatmap(
            first_token_probs,
            "probability of the first token",
            self._labelled_text.values[example, ...],
        )

    def _build_match_heatmap(self, contains: str | Sequence[str]) -> Heatmap:
        fractions = self.contains(contains).where(self.top_probs[..., 0].notnull()).mean("example")
        unit = f"says {contains!r}" if isinstance(contains, str) else "says its own text"
        return _build_heatmap(fractions, unit, np.char.mod("%.2g", fractions.values))

    def to_html(self, path: files.PathLike, contains: str | Sequence[str] | None = None) -> None:
        """Write a self-contained HTML page, which also shows the matches of `contains`."""
        files.write_files(
            {Path(path): encode_page(self._add_provenance_notes(self._build_base_page(contains)))}
        )

    def _build_base_page(self, contains: str | Sequence[str] | None = None) -> Page:
        frame, heading = self._build_table_and_heading()
        counts = replace(self, text=self._labelled_text).to_frame()["text"].value_counts()
        most_common = counts.index[0]
        frequency = f"{counts.iloc[0]} of {counts.sum()}"
        finding = f"The commonest continuation is '{most_common}', in {frequency}."
        if counts.iloc[0] == 1 < len(counts):
            finding = f"All {len(counts)} continuations differ. The first is '{most_common}'."
        sections = self._build_prompt_sections()
        heatmap = None
        if len(self.text) == 1 and self.text.size <= MAX_PAGE_CELLS:
            heatmap = self._build_continuation_heatmap(0)
        else:
            sections.append(Section(heading, (), frame))
        if contains is not None:
            query_description = (
                "their own text" if not isinstance(contains, str) else f"'{contains}'"
            )
            hit_count = int(self.contains(contains).sum())
            finding = f"{hit_count} of {counts.sum()} continuations contain {query_description}."
            fractions = self._build_match_heatmap(contains)
            heatmap = fractions if heatmap is None else replace(fractions, texts=heatmap.texts)
            heatmap = heatmap if heatmap.values.size <= MAX_PAGE_CELLS else None
        return Page(f"{self.model}: Patchscope", finding, heatmap=heatmap, sections=sections)

    def _build_prompt_sections(self) -> list[Section]:
        arrays = {"source": self.source, "target": self.target}
        columns = {name: array.values for name, array in arrays.items() if array is not None}
        if not columns:
            return []
        table = pd.DataFrame(columns).rename_axis("example").reset_index()
        truncation_lines = (
            [f"The first {_MAX_PRINTED_ROWS} of {len(table)}."]
            if len(table) > _MAX_PRINTED_ROWS
            else []
        )
        return [Section("Prompts", truncation_lines, table[:_MAX_PRINTED_ROWS])]

    @property
    def _labelled_text(self) -> xr.DataArray:
        """`text`, with each incomplete UTF-8 character replaced by labels for its bytes."""
        texts = self.text.values.astype(object)
        for index, text in np.ndenumerate(texts):
            if "\ufffd" in text:
                texts[index] = join_labels(self.tokens.values[index])
        return self.text.copy(data=texts)

    def _build_table_and_heading(self) -> tuple[pd.DataFrame, str]:
        frame = replace(self, text=self._labelled_text).to_frame()
        heading = f"{self.model}: {len(frame)} Patchscope(s)"
        if len(frame) > _MAX_PRINTED_ROWS:
            heading += f"; the first {_MAX_PRINTED_ROWS}"
        frame = frame[:_MAX_PRINTED_ROWS].drop(columns=["precision_at_1", "surprisal"])
        text = frame.pop("text").map(lambda continuation: f"'{escape_text(continuation, 100)}'")
        return frame.assign(text=text.str.ljust(text.str.len().max())), heading

    def __str__(self) -> str:
        frame, heading = self._build_table_and_heading()
        output = f"{heading}\n{format_text_table(frame)}"
        return self._append_provenance(output)

    __repr__ = __str__

    def save(self, path: files.PathLike) -> None:
        """Save the result as one safetensors file, which `hp.load` reads."""
        arrays = files.get_arrays(self)
        files.save_arrays(path, "scope", arrays, {"model": self.model}, self.provenance)

    @classmethod
    def load(cls, path: files.PathLike) -> ScopeResult:
        with files.load_arrays(path, "scope") as (arrays, info):
            return cls(info["model"], **arrays)


def _build_heatmap(fractions: xr.DataArray, unit: str, texts: np.ndarray) -> Heatmap:
    column_axis = fractions.dims[-1] if fractions.ndim > 1 else None
    return Heatmap.from_array(fractions, column_axis, unit, is_fraction=True, texts=texts)
