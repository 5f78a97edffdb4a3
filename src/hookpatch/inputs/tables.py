"""Reading the rows of a file, a DataFrame or a Dataset, for both pairs and texts."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

lazy import pyarrow
lazy import pyarrow.parquet

from hookpatch.errors import InputError
from hookpatch.inputs.chats import is_chat, to_messages
from hookpatch.inputs.records import (
    LocatedRecord,
    Schema,
    enumerate_records,
    parse_csv_rows,
    parse_json_rows,
)
from hookpatch.utils.containers import to_builtin

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_CSV_SUFFIXES = (".csv", ".tsv")
_JSON_START = re.compile(r'\s*(\[\s*)*\{\s*"|\s*\[\s*"')


class Table(NamedTuple):
    rows: list[LocatedRecord]
    has_text_cells: bool
    """Whether a cell may hold a list or a chat as a string, as in a CSV file or its DataFrame."""


def is_table(value: Any) -> bool:
    """Whether `value` is a table of pandas, `datasets`, Arrow or Polars."""
    return any(hasattr(type(value), name) for name in ("columns", "column_names"))


def is_path(source: Any) -> TypeGuard[str | os.PathLike]:
    return isinstance(source, str | os.PathLike)


def is_plain_text(path: Path) -> bool:
    """Whether the file at `path` is plain text, rather than JSON, Parquet, CSV or TSV."""
    has_structure = path.suffix.lower() in (*_JSON_SUFFIXES, *_PARQUET_SUFFIXES, *_CSV_SUFFIXES)
    return not (has_structure or _JSON_START.match(read_utf8_text(path)))


def read_utf8_text(path: Path) -> str:
    """Return the text of a UTF-8 file, with normalized line endings."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} could not be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).")
    return text


@contextmanager
def open_table(source: Any, schema: Schema) -> Iterator[Table]:
    """Yield the table in `source`, a path or records, and name it in any `InputError` raised."""
    path = Path(source) if is_path(source) else None
    is_parquet = path is not None and path.suffix.lower() in _PARQUET_SUFFIXES
    text = read_utf8_text(path) if path and not is_parquet else ""
    try:
        if path is None or is_parquet:
            yield _read_records(_read_parquet(path) if path else source, schema)
        elif path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text):
            yield Table(list(parse_json_rows(text, schema)), has_text_cells=False)
        else:
            delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
            yield Table(list(parse_csv_rows(text, schema, delimiter)), has_text_cells=True)
    except InputError as error:
        raise type(error)(f"{path or 'The data'}: {error}") from None


def _read_parquet(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return pyarrow.parquet.read_table(file)
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"it could not be read as Parquet: {error}") from None


def _read_records(data: Any, schema: Schema) -> Table:
    is_stream = is_table(data) and not isinstance(data, Sized)
    if isinstance(data, Mapping) or is_stream or not (is_table(data) or isinstance(data, Iterable)):
        raise InputError(
            "give a file's path, a list of records, a DataFrame or a Dataset. Of a DatasetDict, "
            "give one split, and of a streamed dataset, list(dataset.take(n))."
        )
    rows = [
        (location, {name: _to_json_value(cell) for name, cell in row.items()})
        for location, row in enumerate_records(_iterate_records(data), schema)
    ]
    return Table(rows, has_text_cells=hasattr(data, "itertuples"))


def _iterate_records(data: Any) -> Iterable[Any]:
    if hasattr(data, "itertuples"):
        names = list(map(str, data.columns))
        if len(set(names)) < len(names):
            raise InputError(f"a column occurs twice in {names}.")
        return (dict(zip(names, row, strict=True)) for row in data.itertuples(index=False))
    if hasattr(data, "with_format"):
        return data.with_format(None)
    converters = (getattr(data, name, None) for name in ("to_pylist", "to_dicts"))
    return next(filter(None, converters), lambda: data)()


def _to_json_value(value: Any) -> Any:
    """Convert a cell to a JSON value. NaN and NA, pandas' missing values, become None."""
    if is_chat(value):
        return to_messages(value)
    value = to_builtin(value)
    if isinstance(value, set | frozenset | tuple):
        return list(value)
    return None if not isinstance(value, str) and str(value) in ("nan", "<NA>") else value
