"""`Details`: the data that a page displays for the selected cell or node."""

import base64
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hookpatch.utils.text import format_page_text, mark_spaces

_MAX_EXAMPLES = 100
_MAX_SERIES_VALUES = 50_000


class AttentionPatterns(NamedTuple):
    """The attention patterns of several heads on one example."""

    name: str
    tokens: Sequence[str]
    weights: np.ndarray
    """`[head, query, key]`"""


@dataclass(frozen=True)
class Details:
    """The data of the details panel. Mappings are keyed by the name of a cell or a node."""

    initial_selection: str
    """The name of the cell or node that is selected when the page opens."""
    facts: Mapping[str, Sequence[str]] = field(default_factory=dict)
    example_labels: Sequence[str] = ()
    """The label of each example."""
    series: Mapping[str, Mapping[str, np.ndarray]] = field(default_factory=dict)
    """Per-example values, keyed by the title of the series and then by cell name."""
    heads: Sequence[str] = ()
    patterns: Sequence[AttentionPatterns] = ()
    """The patterns of `heads` on a few examples."""
    is_lower_better: bool = False

    def to_json_data(self) -> dict[str, Any]:
        """Return the JSON-serializable data that page.js reads."""
        cell_count = sum(map(len, self.series.values()))
        shown_count = min(_MAX_EXAMPLES, _MAX_SERIES_VALUES // max(1, cell_count))
        return {
            "first": self.initial_selection,
            "facts": {
                name: list(map(format_page_text, lines)) for name, lines in self.facts.items()
            },
            "examples": [format_page_text(text, 300) for text in self.example_labels[:shown_count]],
            "exampleCount": len(self.example_labels),
            "series": [
                [
                    title,
                    {
                        name: list(map(round_for_json, values[:shown_count]))
                        for name, values in values_by_name.items()
                    },
                ]
                for title, values_by_name in self.series.items()
            ],
            "helpfulSign": -1 if self.is_lower_better else 1,
            "heads": list(self.heads),
            "patterns": [
                {
                    "name": format_page_text(name, 80),
                    "tokens": [format_page_text(mark_spaces(token)) for token in tokens],
                    "weights": _pack_weights(weights),
                }
                for name, tokens, weights in self.patterns
            ],
        }


def round_for_json(value: float) -> float | None:
    """Return `value` rounded to 4 significant digits, or None if it is NaN or infinite."""
    return float(f"{value:.4g}") if np.isfinite(value) else None


def _pack_weights(weights: np.ndarray) -> str:
    """Quantize the square root of each weight to a byte, which preserves small weights better."""
    levels = np.rint(255 * np.sqrt(np.nan_to_num(weights).clip(0, 1))).astype(np.uint8)
    return pack_array(levels)


def pack_array(array: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(array.tobytes(), level=3)).decode()
