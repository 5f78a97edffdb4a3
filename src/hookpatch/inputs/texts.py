"""`read_texts`: read texts or chats from a file or from one column of a table."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hookpatch.errors import InputError
from hookpatch.inputs.chats import is_chat
from hookpatch.inputs.records import (
    LocatedRecord,
    Schema,
    flatten_record,
    normalize_column_name,
    parse_chat_cell,
)
from hookpatch.inputs.tables import Table, is_path, is_plain_text, open_table, read_utf8_text

_PREFERRED_COLUMNS = ("text", "messages")
"""By convention, these columns hold the input even if other text columns are present."""
_KNOWN_COLUMNS = (
    *(*_PREFERRED_COLUMNS, "texts", "prompt", "prompts", "statement", "sentence", "question"),
    *("instruction", "input", "content", "goal", "chat", "conversation"),
)
"""Column names that distinguish a CSV header from a data row."""
_HINT = "Name it with read_texts(..., column=...), or with --column."
_NOT_TEXT = re.compile(r"\s*([-+]?([\d.,]+(e[-+]?\d+)?|inf)|true|false|nan?|n/a|)\s*", re.I)
_FOOTER = re.compile(r"\s*(```|(grand )?totals?:?)\s*", re.I)
"""Matches a spreadsheet's total row, or the closing fence of a table copied from Markdown."""


def read_texts(path: str | os.PathLike | Iterable[Any], *, column: str | None = None) -> list[Any]:
    """Read texts or chats from a file or a table.

    A plain UTF-8 file yields its nonblank lines, stripped of surrounding whitespace. JSON, JSON
    Lines, CSV, TSV and Parquet yield one unmodified text or chat for each record.

    Args:
        path: The file, or a `DataFrame`, a `datasets.Dataset` or a list of records.
        column: The field to read. The default is the one named `text` or `messages`, or else
            the only one that holds text. A field of a nested record has a dotted name.

    Returns:
        A list of strings, or of chats.

    Example:
        >>> with open("texts.txt", "w") as file:
        ...     print("One text.", "", "Another.", sep="\\n", file=file)
        >>> hp.read_texts("texts.txt")
        ['One text.', 'Another.']
        >>> hp.read_texts([{"question": "Why?", "answer": "So."}], column="question")
        ['Why?']
    """
    if is_path(path) and column is None and is_plain_text(Path(path)):
        return _read_lines(Path(path))
    names = _KNOWN_COLUMNS if column is None else (normalize_column_name(str(column)),)
    with open_table(
        path, Schema({"text": names}, ("text",), _HINT, accepts_bare_values=True)
    ) as table:
        return _read_column(table, column)


def _read_lines(path: Path) -> list[str]:
    texts = [text for line in read_utf8_text(path).split("\n") if (text := line.strip())]
    if not texts:
        raise InputError(f"{path} holds no text.")
    return texts


def _read_column(table: Table, column: str | None) -> list[Any]:
    if not table.rows:
        raise InputError("it holds no text.")
    rows = [(location, dict(flatten_record(row))) for location, row in table.rows]
    name = _choose_column(rows, column)
    values = []
    for location, row in rows:
        value = row.get(name)
        value = parse_chat_cell(value) if table.has_text_cells and isinstance(value, str) else value
        if not is_chat(value) and not (isinstance(value, str) and value.strip()):
            raise InputError(
                f"{location}: {name!r} is {repr(value)[:80]}, which is neither text nor a chat."
            )
        values.append(value)
    if table.has_text_cells and _FOOTER.fullmatch(str(values[-1])):
        raise InputError(
            f"{rows[-1][0]}, the last, is {values[-1]!r}, which may be a footer and no text. "
            "Delete it, or use JSON."
        )
    return values


def _choose_column(rows: list[LocatedRecord], column: str | None) -> str:
    available = list(dict.fromkeys(name for _, row in rows for name in row))
    if column is not None:
        matches = [
            name
            for name in available
            if normalize_column_name(name) == normalize_column_name(str(column))
        ]
        matches = [column] if column in matches else matches
    else:
        matches = [
            name for name in available if any(_is_input_candidate(name, row) for _, row in rows)
        ]
        matches = [
            name for name in matches if normalize_column_name(name) in _PREFERRED_COLUMNS
        ] or matches
    if len(matches) > 1:
        raise InputError(f"each of {matches} could be the column of texts. {_HINT}")
    if not matches:
        missing = "of texts or chats" if column is None else repr(column)
        raise InputError(f"it has no column {missing}, only {available}. {_HINT}")
    return matches[0]


def _is_input_candidate(name: str, row: dict[str, Any]) -> bool:
    """Whether the field `name` could be the intended input, even if its format is unsupported."""
    value = row.get(name)
    key = normalize_column_name(name)
    if not isinstance(value, str):
        return isinstance(value, list) and bool(value)
    # In a CSV file, numbers and booleans are strings too.
    is_text = key in _KNOWN_COLUMNS or not _NOT_TEXT.fullmatch(value)
    return is_text and key.rpartition("_")[2] not in ("id", "uuid")
