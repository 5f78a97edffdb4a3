"""Builds the HTML page of a `TopExamples`, with a selector for the neuron or feature."""

from typing import Any

import numpy as np
import pandas as pd

from hookpatch.utils.text import Section, format_count, format_page_text
from hookpatch.visualization.pages.details import pack_array
from hookpatch.visualization.pages.page import Page
lazy from hookpatch.results.top_examples import TopExamples

_MAX_ENTRIES = 400_000
_MAX_CONTEXTS = 100_000
_LISTED_UNIT_COUNT = 20


def build_page(result: TopExamples) -> Page:
    maxima = np.nan_to_num(result.value.values[..., 0], nan=-np.inf).ravel()
    ranked_units = np.argsort(-maxima, kind="stable")
    units = _select_units(result, ranked_units)
    top_units_table = _build_unit_table(result, ranked_units[:_LISTED_UNIT_COUNT])
    row_axis, unit_axis, _ = map(str, result.value.dims)
    top = top_units_table.iloc[0]
    note = (
        f"This page holds the strongest {len(units):,} of {format_count(len(maxima), unit_axis)}."
    )
    return Page(
        result.heading,
        f"The largest value is {top['value']:.3g}, in {row_axis} {top[row_axis]}, {unit_axis} "
        f"{top[unit_axis]}, at '{top['token']}'.",
        notes=[note] if len(units) < len(maxima) else [],
        unit_browser=_build_browser_data(result, units),
        sections=[Section(f"The strongest {unit_axis}s", (), top_units_table)],
    )


def _get_token_keys(result: TopExamples) -> np.ndarray:
    """Return `[unit, rank]` integer keys, each of which identifies an (example, pos) pair."""
    positions = result.pos.values.astype(np.int64)
    keys = result.example.values * (positions.max() + 1) + positions
    return keys.reshape(-1, keys.shape[-1])


def _select_units(result: TopExamples, ranked_units: np.ndarray) -> np.ndarray:
    """Return the flat indices of the top units that fit within the page's size limits."""
    keys = _get_token_keys(result)
    unit_count = max(1, min(len(keys), _MAX_ENTRIES // keys.shape[1]))
    while unit_count > 1 and len(np.unique(keys[ranked_units[:unit_count]])) > _MAX_CONTEXTS:
        unit_count //= 2
    return ranked_units[:unit_count]


def _build_unit_table(result: TopExamples, units: np.ndarray) -> pd.DataFrame:
    """Return a table of each unit's top token, with the text before and after it."""
    row_axis, unit_axis, _ = result.value.dims
    rows, columns = np.unravel_index(units, result.value.shape[:2])
    contexts = result.context.values[rows, columns, 0].tolist()
    center = -int(result.context["offset"][0])
    return pd.DataFrame(
        {
            row_axis: result.value[row_axis].values[rows],
            unit_axis: result.value[unit_axis].values[columns],
            "value": result.value.values[rows, columns, 0],
            "before": ["".join(context[:center]) for context in contexts],
            "token": [context[center] for context in contexts],
            "after": ["".join(context[center + 1 :]) for context in contexts],
        }
    )


def _build_browser_data(result: TopExamples, units: np.ndarray) -> dict[str, Any]:
    """Return the data that page.js reads. Contexts and tokens are deduplicated."""
    rank_count = result.value.sizes["rank"]
    keys = _get_token_keys(result)[units]
    _, first_entries, context_indices = np.unique(keys, return_index=True, return_inverse=True)
    entries = (units[:, None] * rank_count + np.arange(rank_count)).ravel()[first_entries]
    index = np.unravel_index(entries, result.value.shape)
    token_indices, tokens = pd.factorize(result.context.values[index].ravel())
    arrays = {
        "units": units,
        "contextIndices": context_indices,
        "tokenIndices": token_indices,
        "examples": result.example.values[index],
        "positions": result.pos.values[index],
    }
    values = result.value.values.reshape(-1, rank_count)[units]
    axes = result.value.dims[:2]
    return {
        "axes": axes,
        "labels": [result.value[axis].values.tolist() for axis in axes],
        "rankCount": rank_count,
        "width": result.context.sizes["offset"],
        "center": -int(result.context["offset"][0]),
        "tokens": list(map(format_page_text, tokens)),
        "integers": {name: pack_array(array.astype("<i4")) for name, array in arrays.items()},
        "values": pack_array(values.astype("<f4")),
    }
