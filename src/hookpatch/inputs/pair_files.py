"""`read_pairs`: read prompt pairs from files and tables in common dataset formats."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

lazy import pandas as pd

from hookpatch.errors import InputError, warn
from hookpatch.hooks.sites import Position
from hookpatch.inputs.pairs import POSITIONS_FIELD, Pairs, is_prompt, parse_position
from hookpatch.inputs.records import (
    ColumnNames,
    LocatedRecord,
    MissingColumnError,
    Schema,
    flatten_record,
    normalize_column_name,
    parse_chat_cell,
    parse_list_cell,
)
from hookpatch.inputs.tables import is_path, open_table

DEFAULT_PAIRS_PATH = Path(__file__).parent.parent / "data" / "ioi.json"

_COLUMN_NAMES_BY_ROLE = {
    "clean": ("clean", "clean_prefix"),
    "corrupted": ("corrupted", "corrupt", "patch_prefix"),
    "answer": ("target", "answer", "answers", "clean_answer", "correct_idx"),
    "foil": ("foil", "wrong_answers", "patch_answer", "incorrect_idx"),
}
_FALLBACK_FOIL_COLUMNS = {
    f"{stem}{noun}{ending}"
    for stem in ("foil", "wrong", "incorrect", "distractor")
    for noun in ("", "s", "_answer", "_answers", "_target", "_label", "_token")
    for ending in ("", "_idx", "_id", "_ids")
} | {
    f"{stem}{noun}{ending}"
    for stem in ("corrupt", "corrupted", "counterfactual")
    for noun in ("_answer", "_answers", "_target")
    for ending in ("", "_idx", "_id", "_ids")
}
"""Column names that are used for the foil if no column has one of its primary names."""
_HINT = (
    "Name other columns with read_pairs(clean=...), or with --clean-column and the other column "
    "options. For plain texts, use read_texts or `sweep --metric loss`."
)
_POSITION_PREFIX = f"{POSITIONS_FIELD}."
_EMPTY_CELLS: tuple[Any, ...] = (None, "", [], "[]")


def read_pairs(
    path: str | os.PathLike | Sequence[Mapping[str, Any]] | pd.DataFrame | None = None,
    *,
    clean: str | None = None,
    corrupted: str | None = None,
    answer: str | None = None,
    foil: str | None = None,
) -> Pairs:
    """Read pairs from JSON, JSON Lines, CSV, TSV or Parquet. Defaults to 16 indirect-object pairs.

    Args:
        path: The file, or its records as a list of mappings, a `DataFrame` or a `Dataset`.
        clean, corrupted, answer, foil: Column names, for columns that are not recognized
            automatically. A column whose name ends in `_idx` or `_id` holds token ids. A field of a
            nested record has a dotted name, as in `answer="meta.name"`.

    Returns:
        `Pairs`.

    Example:
        >>> len(hp.read_pairs())
        16
    """
    column_arguments = {"clean": clean, "corrupted": corrupted, "answer": answer, "foil": foil}
    names = {
        role: (normalize_column_name(name),) if name else _COLUMN_NAMES_BY_ROLE[role]
        for role, name in column_arguments.items()
    }
    explicit_roles = {role for role in column_arguments if column_arguments[role]}
    source = DEFAULT_PAIRS_PATH if path is None else path
    with open_table(source, Schema(names, ("clean", "corrupted"), _HINT)) as table:
        pairs = _build_pairs(table.rows, names, explicit_roles, table.has_text_cells)
    if pairs.answers and not pairs.foils and pairs.unused and "foil" not in pairs.records[0]:
        warn(
            f"{source if is_path(source) else 'The data'} has no column that is known to hold "
            f"foils, and {pairs.unused} go unused. If one of them does, name it with foil=."
        )
    return pairs


def _build_pairs(
    rows: list[LocatedRecord], names: ColumnNames, explicit_roles: set[str], has_text_cells: bool
) -> Pairs:
    if not rows:
        raise InputError("it holds no pairs.")
    are_all_cells_text = has_text_cells and all(
        isinstance(cell, str) for cell in rows[0][1].values()
    )
    for location, row in rows:
        _validate_distinct_keys(location, row)
    normalized_rows = [
        (location, {normalize_column_name(name): value for name, value in flatten_record(row)})
        for location, row in rows
    ]
    names_by_key = {
        normalize_column_name(name): name for _, row in rows for name, _ in flatten_record(row)
    }
    keys_by_role = _select_columns(list(names_by_key), names, explicit_roles)
    columns = {
        role: _read_column(normalized_rows, key, role, has_text_cells)
        for role, key in keys_by_role.items()
    }
    # An unnamed column is the index that pandas writes.
    unused = [
        name for key, name in names_by_key.items() if key and key not in keys_by_role.values()
    ]
    # If every cell is a string, the position 3 is indistinguishable from the text "3".
    positions = {} if are_all_cells_text else _read_named_positions(rows)
    unused = [
        name for name in unused if are_all_cells_text or not name.startswith(_POSITION_PREFIX)
    ]
    records = [row for _, row in rows]
    clean = columns["clean"] or []
    corrupted = columns["corrupted"] or []
    answers = columns.get("answer")
    foils = columns.get("foil")
    return Pairs(clean, corrupted, answers, foils, records, unused, positions)


def _validate_distinct_keys(location: str, row: dict[str, Any]) -> None:
    """Raise `InputError` if two column names normalize to one key. Position names are exempt."""
    names = [
        name for name, _ in flatten_record(row) if name and not name.startswith(_POSITION_PREFIX)
    ]
    if len(set(map(normalize_column_name, names))) < len(names):
        raise InputError(f"{location}: a key occurs twice among {names}.")


def _read_named_positions(rows: list[LocatedRecord]) -> dict[str, list[Position]]:
    raw_positions = [
        {
            key.removeprefix(_POSITION_PREFIX): value
            for key, value in flatten_record(row)
            if key.startswith(_POSITION_PREFIX)
        }
        for _, row in rows
    ]
    positions: dict[str, list[Position]] = {
        name: [] for row_positions in raw_positions for name in row_positions
    }
    for (location, _), row_positions in zip(rows, raw_positions, strict=True):
        for name, column in positions.items():
            if (position := parse_position(row_positions.get(name))) is None:
                raise InputError(
                    f"{location}: the position {name!r} is {row_positions.get(name)!r}. Give a "
                    "token's index, "
                    'text, or text and its occurrence from 0, as in ["John", 1].'
                )
            column.append(position)
    return positions


def _select_columns(
    available_keys: list[str], names: ColumnNames, explicit_roles: set[str]
) -> dict[str, str]:
    """Return the column key of each role for which a column is present."""
    keys_by_role: dict[str, str] = {}
    for role, candidate_keys in names.items():
        matches = [key for key in available_keys if key in candidate_keys]
        if role == "foil" and not matches and role not in explicit_roles:
            matches = [
                key
                for key in available_keys
                if key in _FALLBACK_FOIL_COLUMNS and key not in keys_by_role.values()
            ]
        if len(matches) > 1:
            raise InputError(f"both {matches[0]!r} and {matches[1]!r} could be the {role}. {_HINT}")
        if not matches and role in ("clean", "corrupted", *explicit_roles):
            raise MissingColumnError(
                f"it has no column {' or '.join(candidate_keys)}, only {available_keys}. {_HINT}"
            )
        if conflicting_roles := [
            other_role for other_role, key in keys_by_role.items() if key in matches
        ]:
            raise InputError(
                f"{matches[0]!r} would be both the {conflicting_roles[0]} and the {role}; "
                "name both."
            )
        if matches:
            keys_by_role[role] = matches[0]
    return keys_by_role


def _read_column(
    rows: list[LocatedRecord], key: str, role: str, has_text_cells: bool
) -> list[Any] | None:
    if role == "foil" and all(row.get(key) in _EMPTY_CELLS for _, row in rows):
        return None
    holds_prompts = role in ("clean", "corrupted")
    values = []
    for location, row in rows:
        if (cell := row.get(key, "")) in _EMPTY_CELLS:
            raise InputError(f"{location} has no {key!r}.")
        if has_text_cells and isinstance(cell, str):
            cell = parse_chat_cell(cell) if holds_prompts else parse_list_cell(cell)
        try:
            values.append(_parse_prompt(cell) if holds_prompts else _parse_answer(cell, key))
        except ValueError as error:
            raise InputError(f"{location}: {key!r} is {row[key]!r}, {error}.") from None
    return values


def _parse_prompt(value: Any) -> Any:
    if not is_prompt(value):
        raise ValueError("which is neither text, a chat nor a list of token ids")
    return value


def _parse_answer(value: Any, key: str) -> Any:
    match value:
        case {"id": int(exact)} | {"text": str(exact)}:
            return exact
    if isinstance(value, list):
        alternatives: Iterable[Any] = (_parse_answer(item, key) for item in value)
        return set(alternatives) if len(value) > 1 else next(iter(alternatives))
    if key.endswith(("_idx", "_id", "_ids")):
        if not (digits := re.fullmatch(r"\s*(\d+)(\.0*)?\s*", str(value))):
            raise ValueError("which is not a token id")
        return int(digits[1])
    if not isinstance(value, str):
        raise ValueError("which could be text or an id. Quote it, or name the column correct_idx")
    return value.rstrip(" ") or value
