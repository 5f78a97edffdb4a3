"""The position axis of a result: one labelled column for each token or named position."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hookpatch.errors import InputError
from hookpatch.hooks.sites import (
    PerExample,
    Position,
    format_position,
    is_single_token,
    normalize_position,
)
from hookpatch.inputs.positions import Prompt, pad_indices


@dataclass
class PositionColumn:
    label: int | str
    positions: np.ndarray
    """Token indices, `[example, k]`, padded with -1. An all -1 row has no token in this column."""
    is_single: bool = True
    """Whether the type of the position guarantees a single token."""


def parse_named_positions(pos: Mapping[str, Any]) -> dict[str, Position]:
    """Convert the values of `pos` to positions. A list holds one position for each example."""
    if not pos:
        raise InputError("The mapping of positions is empty.")
    is_list = {
        name: not isinstance(value, str) and hasattr(value, "__len__")
        for name, value in pos.items()
    }
    return {
        str(name): PerExample(value) if is_list[name] else normalize_position(value)
        for name, value in pos.items()
    }


def merge_positions(pos: Any) -> Position | None:
    """Merge the `pos` argument of a sweep into a single position."""
    if isinstance(pos, Mapping):
        return tuple(parse_named_positions(pos).values())
    return None if pos is None else normalize_position(pos)


def build_columns(pos: Any, prompts: list[Prompt]) -> list[PositionColumn]:
    """Return one column for each key if `pos` is a mapping, or else for each token it selects."""
    if isinstance(pos, Mapping):
        return [
            PositionColumn(
                name,
                pad_indices([prompt.resolve_position(position) for prompt in prompts]),
                is_single_token(position),
            )
            for name, position in parse_named_positions(pos).items()
        ]
    selection = slice(None) if pos is None else normalize_position(pos)
    parts = selection if isinstance(selection, tuple) else (selection,)
    token_columns = [column for part in parts for column in _build_token_columns(part, prompts)]
    token_columns = list({(c.label, c.positions.tobytes()): c for c in token_columns}.values())
    labels = [column.label for column in token_columns]
    if len(set(labels)) == len(labels) and len(set(map(type, labels))) == 1:
        return token_columns
    names = disambiguate_names(map(str, labels))
    return [
        PositionColumn(name, column.positions)
        for name, column in zip(names, token_columns, strict=True)
    ]


def disambiguate_names(names: Iterable[str]) -> Iterator[str]:
    """Yield each name, with a suffix such as " (2)" on duplicates."""
    counts = Counter[str]()
    for name in names:
        counts[name] += 1
        yield name if counts[name] == 1 else f"{name} ({counts[name]})"


def _build_token_columns(pos: Position, prompts: list[Prompt]) -> list[PositionColumn]:
    indices = pad_indices([prompt.resolve_position(pos) for prompt in prompts])
    lengths = np.array([prompt.length for prompt in prompts])

    def get_column_label(k: int) -> int | str:
        present = indices[:, k] >= 0
        for offsets in (indices[present, k], (indices[:, k] - lengths)[present]):
            if (offsets == offsets[0]).all():
                return pos if isinstance(pos, int) else int(offsets[0])
        return format_position(pos) + (f"[{k}]" if indices.shape[1] > 1 else "")

    return [
        PositionColumn(get_column_label(k), indices[:, k, None]) for k in range(indices.shape[1])
    ]


def format_column_tokens(column: PositionColumn, prompts: list[Prompt]) -> str:
    """Return the first example's text in `column`, with a `*` suffix if other examples differ."""
    spans = [
        [prompt.ids[i] for i in row if i >= 0]
        for prompt, row in zip(prompts, column.positions.tolist(), strict=True)
        if prompt.ids and row[0] >= 0
    ]
    encoder = prompts[0].encoder
    ids = spans[0]
    text = encoder.get_token_label(ids[0]) if len(ids) == 1 else encoder.get_span_label(ids)
    return text + "*" if any(span != ids for span in spans) else text
