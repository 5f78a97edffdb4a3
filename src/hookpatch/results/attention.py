"""`AttentionResult`: attention patterns and their tokens."""

from functools import cached_property
from typing import Literal, get_args

import numpy as np
import xarray as xr
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from hookpatch.errors import InputError, validate_choice
from hookpatch.hooks.paths import parse_site
from hookpatch.hooks.sites import Site
from hookpatch.results.viewable import Viewable
from hookpatch.utils import files
from hookpatch.utils.text import abbreviate_prompts, mark_spaces
lazy from hookpatch.results import attention_view
lazy from hookpatch.visualization.pages.details import AttentionPatterns
lazy from hookpatch.visualization.pages.page import Page
lazy from hookpatch.visualization.plots.canvas import PlotOptions
lazy from hookpatch.visualization.plots.cells import plot_heatmap
lazy from hookpatch.visualization.plots.heatmap import Heatmap

HeadType = Literal["induction", "previous", "duplicate"]
_MAX_PAGE_EXAMPLES = 8
_MAX_PAGE_WEIGHTS = 4_000_000


class AttentionResult(Viewable):
    """The attention patterns that `attention` returns.

    `.pattern` has axes (example, layer, head, pos, key), and is NaN past the end of a prompt.
    `.tokens` has axes (example, pos).

    Example:
        >>> found = hp.attention("gpt2", "One small step for man", layers=4)
        >>> int(found.score("previous").argmax("head").item())
        11
    """

    def __init__(
        self, model: str, pattern: xr.DataArray, tokens: xr.DataArray, ids: xr.DataArray
    ) -> None:
        super().__init__()
        self.model = model
        self.pattern = pattern
        self.tokens = tokens
        self._ids = ids

    def score(self, habit: HeadType) -> xr.DataArray:
        """Return each head's mean weight on the keys that `habit` selects.

        "previous" selects the previous token, "duplicate" selects earlier copies of the query's
        token, and "induction" selects the tokens that follow those copies. The mean is over the
        queries that have at least one such key.
        """
        validate_choice("habit", habit, get_args(HeadType))
        key_mask = _build_key_mask(self._ids.values, habit)
        if not (query_count := key_mask.any(-1).sum()):
            raise InputError(f"No token here has a key for {habit!r}. Repeat some text.")
        example, pos, key = np.nonzero(key_mask)
        weights = self.pattern.values[example, :, :, pos, key].sum(0, dtype=float) / query_count
        return xr.DataArray(
            weights, {axis: self.pattern[axis] for axis in ("layer", "head")}, name=habit
        )

    def plot(
        self,
        head: Site | str,
        example: int = 0,
        *,
        ax: Axes | None = None,
        vmax: float | None = None,
        title: str | None = None,
    ) -> Figure:
        """Return a heatmap of `head`, named like "attn_L9_H9", on one example."""
        site = parse_site(head, {})
        example_count = self.pattern.sizes["example"]
        if site.kind in ("k", "v") or not isinstance(site.head, int) or site.layer is None:
            raise InputError(f"{head!r} is not one head. Name it like 'attn_L9_H9'.")
        if site.layer not in self.pattern["layer"] or site.head not in self.pattern["head"]:
            raise InputError(f"{head!r} is not among the heads of this result: {self}")
        if not -example_count <= example < example_count:
            raise InputError(f"There is no example {example}, only 0 to {example_count - 1}.")
        token_positions = np.flatnonzero(self._ids.values[example] >= 0)
        weights = self.pattern.sel(layer=site.layer, head=site.head).values[example]
        tokens = list(map(mark_spaces, self.tokens.values[example, token_positions]))
        heatmap = Heatmap(
            weights[np.ix_(token_positions, token_positions)],
            tokens,
            tokens,
            "query",
            "key",
            "attention",
            is_fraction=True,
        )
        default_title = f"{self.model}: {Site('head', site.layer, head=site.head).name}"
        return plot_heatmap(heatmap, default_title, PlotOptions(ax, vmax, title), is_square=True)

    @cached_property
    def head_names(self) -> list[str]:
        layers, heads = (self.pattern[axis].values for axis in ("layer", "head"))
        return [Site("head", layer, head=head).name for layer in layers for head in heads]

    def get_page_patterns(self) -> list[AttentionPatterns]:
        """Return the patterns of the examples that fit within the page's size limit."""
        is_token = self._ids.values >= 0
        prompts = [
            row[row_mask].tolist()
            for row, row_mask in zip(self.tokens.values, is_token, strict=True)
        ]
        examples = select_page_examples(is_token.sum(1), len(self.head_names))
        names = abbreviate_prompts([prompts[example] for example in examples]) if examples else []
        patterns = []
        for example, name in zip(examples, names, strict=True):
            token_positions = np.flatnonzero(is_token[example])
            weights = np.concatenate(
                self.pattern.values[example][:, :, token_positions[:, None], token_positions]
            )
            patterns.append(AttentionPatterns(f"{example}: {name}", prompts[example], weights))
        return patterns

    def _build_base_page(self) -> Page:
        return attention_view.build_page(self)

    @property
    def arrays(self) -> dict[str, xr.DataArray]:
        return {"pattern": self.pattern, "tokens": self.tokens, "ids": self._ids}

    def save(self, path: files.PathLike) -> None:
        """Write one safetensors file, which `hp.load` reads."""
        files.save_arrays(path, "attention", self.arrays, {"model": self.model}, self.provenance)

    @classmethod
    def load(cls, path: files.PathLike) -> AttentionResult:
        with files.load_arrays(path, "attention") as (arrays, about):
            return cls(about["model"], **arrays)

    def __repr__(self) -> str:
        sizes = self.pattern.sizes
        layers = self.pattern["layer"].values.tolist()
        printed = (
            f"{self.model}: attention of {sizes['head']} heads in layers {layers}, "
            f"on {sizes['example']} example(s)"
        )
        return self._append_provenance(printed)


def select_page_examples(lengths: np.ndarray, head_count: int) -> list[int]:
    """Return the indices of the first examples that fit on a page, skipping any that do not."""
    examples: list[int] = []
    remaining_weights = _MAX_PAGE_WEIGHTS
    for example, weight_count in enumerate(head_count * lengths**2):
        if weight_count <= remaining_weights and len(examples) < _MAX_PAGE_EXAMPLES:
            examples.append(example)
            remaining_weights -= weight_count
    return examples


def _build_key_mask(ids: np.ndarray, head_type: str) -> np.ndarray:
    """Return the `[example, pos, key]` mask of keys for `head_type`. An id of -1 is padding."""
    length = ids.shape[1]
    is_token = ids >= 0
    key_mask = (ids[:, :, None] == ids[:, None]) & np.tri(length, k=-1, dtype=bool)
    if head_type == "previous":
        key_mask = np.eye(length, k=-1, dtype=bool)[None]
    elif head_type == "induction":
        key_mask = np.roll(key_mask, 1, axis=2)
    return key_mask & is_token[:, :, None] & is_token[:, None]
