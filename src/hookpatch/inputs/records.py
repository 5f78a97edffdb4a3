"""Parsing of JSON, JSON Lines, CSV and TSV files into records, each with its source location."""

import ast
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from hookpatch.errors import InputError
from hookpatch.inputs.chats import is_chat

type LocatedRecord = tuple[str, dict[str, Any]]
"""A record's location in its file, such as "line 3", and the record."""
type ColumnNames = Mapping[str, tuple[str, ...]]
"""For each role, the normalized column names that are accepted for it."""


class Schema(NamedTuple):
    """The columns that a reader expects in a table."""

    names: ColumnNames
    required_roles: tuple[str, ...]
    """The roles that a header must contain. The first one locates the records in a JSON object."""
    hint: str
    """A sentence for error messages that explains how to select other columns."""
    accepts_bare_values: bool = False
    """Whether a bare text or chat is accepted as a record with a single field."""

    @property
    def main_keys(self) -> tuple[str, ...]:
        return self.names[self.required_roles[0]]


class MissingColumnError(InputError):
    """A table has no column for a role that is required."""


_QUOTED_PATTERN = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_LIST_ITEM_REGEX = re.compile(rf"(?:np\.\w+\()?({_QUOTED_PATTERN}|\d+(?:\.\d*)?)\)?")
_LIST_REGEX = re.compile(
    rf"\s*[\[({{]\s*(?:{_LIST_ITEM_REGEX.pattern}(?:\s*,\s*|\s+|(?=[\]}}])|$))+[\])}}]?\s*"
)


def normalize_column_name(name: str) -> str:
    """Return the lookup key of a column name: lowercase, with underscores as separators."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def flatten_record(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the fields of `record`. Nested fields get dotted names, such as "meta.answer"."""
    for name, value in record.items():
        if isinstance(value, dict) and value:
            yield from flatten_record(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def parse_json_rows(text: str, schema: Schema) -> Iterator[LocatedRecord]:
    """Parse the records of a JSON array, an object that contains them, or concatenated values."""
    values = list(_parse_json_values(text))
    document = values[0][1] if len(values) == 1 else None
    if isinstance(document, dict):
        document = _find_records(document, schema)
    is_one_chat = schema.accepts_bare_values and is_chat(document)
    if isinstance(document, list):
        return enumerate_records([document] if is_one_chat else document, schema)
    return _validate_records(values, schema)


def enumerate_records(records: Iterable[Any], schema: Schema) -> Iterator[LocatedRecord]:
    return _validate_records(
        ((f"record {i} (from 0)", value) for i, value in enumerate(records)), schema
    )


def _validate_records(values: Iterable[tuple[str, Any]], schema: Schema) -> Iterator[LocatedRecord]:
    for location, record in values:
        if schema.accepts_bare_values and (isinstance(record, str) or is_chat(record)):
            record = {schema.main_keys[0]: record}
        if not isinstance(record, Mapping) or not all(isinstance(name, str) for name in record):
            fields = ", ".join(f'"{role}": ...' for role in schema.required_roles)
            raise MissingColumnError(f"{location} is not an object like {{{fields}}}.")
        if schema.accepts_bare_values and record.keys() == {"role", "content"}:
            raise InputError(f"{location} is one message. A chat is a list of messages.")
        yield location, dict(record)


def _parse_json_values(text: str) -> Iterator[tuple[str, Any]]:
    decoder = json.JSONDecoder(object_pairs_hook=_build_dict_without_duplicates)
    offset = 0
    line = 1
    while match := re.compile(r"\S").search(text, offset):
        line += text.count("\n", offset, match.start())
        try:
            value, offset = decoder.raw_decode(text, match.start())
        except json.JSONDecodeError as error:
            raise InputError(
                f"line {error.lineno}, column {error.colno} is not valid JSON: {error.msg}."
            ) from None
        except RecursionError:
            raise InputError(f"line {line} is nested too deeply.") from None
        yield f"line {line}", value
        line += text.count("\n", match.start(), offset)


def _build_dict_without_duplicates(items: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(items)
    if len(record) < len(items):
        raise InputError(f"a key occurs twice in the object with {[key for key, _ in items]}.")
    return record


def _find_records(document: dict[str, Any], schema: Schema) -> list[Any] | None:
    """Return the records inside the object `document`, or None if it is itself a record."""
    main_keys = schema.main_keys
    prompts = next(
        (value for name, value in document.items() if normalize_column_name(name) in main_keys),
        None,
    )
    if is_chat(prompts):
        return None
    if isinstance(prompts, dict):  # Keyed by column and then by row, which is pandas' default.
        columns = {name: rows for name, rows in document.items() if isinstance(rows, dict)}
        return [{name: rows.get(row) for name, rows in columns.items()} for row in prompts]
    if isinstance(prompts, list) and not any(isinstance(item, dict) for item in prompts):
        return _transpose_columns(
            {name: rows for name, rows in document.items() if isinstance(rows, list)}
        )
    record_lists = {
        name: value
        for name, value in flatten_record(document)
        if _has_main_column(value, main_keys)
    }
    if prompts is None and not record_lists:
        record_lists = {
            name: value
            for name, value in flatten_record(document)
            if _is_record_list(value, schema)
        }
    if len(record_lists) > 1:
        raise InputError(f"each of {list(record_lists)} holds records. Keep one of them in a file.")
    return next(iter(record_lists.values()), None)


def _is_record_list(value: Any, schema: Schema) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    is_bare_value = isinstance(first, str) or is_chat(first)
    return isinstance(first, dict) or (schema.accepts_bare_values and is_bare_value)


def _has_main_column(value: Any, keys: tuple[str, ...]) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and any(
        normalize_column_name(name) in keys for name, _ in flatten_record(first)
    )


def _transpose_columns(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    lengths = {name: len(rows) for name, rows in columns.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"its columns differ in length: {lengths}.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def parse_list_cell(cell: str) -> Any:
    """Return the items of a cell like "['a', 'b']" or "[1 2]", as pandas writes lists and arrays.

    Any other cell is returned unchanged.
    """
    if not (cell.strip()[-1:] in ("]", ")", "}") and _LIST_REGEX.fullmatch(cell)):
        return cell
    with suppress(ValueError, SyntaxError):
        return [_parse_list_item(item) for item in _LIST_ITEM_REGEX.findall(cell)]
    return cell


def _parse_list_item(item: str) -> Any:
    with suppress(ValueError):
        return json.loads(item)  # JSON escapes some characters as surrogate pairs.
    return ast.literal_eval(item)


def parse_chat_cell(cell: str) -> Any:
    """Parse `cell` as a list of chat messages, or return it unchanged if it is not one."""
    for parse in (json.loads, ast.literal_eval) if re.match(r"\s*\[\s*\{", cell) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            messages = parse(cell.strip())
            if all(isinstance(message, dict) and "role" in message for message in messages):
                return messages
    return cell


def parse_csv_rows(text: str, schema: Schema, default_delimiter: str) -> Iterator[LocatedRecord]:
    lines = io.StringIO(text).readlines()
    start, delimiter = _find_header(lines, schema, default_delimiter)
    # Manually written files often have a space after each delimiter.
    has_space_after_delimiter = f"{delimiter} " in lines[start]
    reader = csv.reader(
        lines[start:], delimiter=delimiter, skipinitialspace=has_space_after_delimiter, strict=True
    )
    try:
        header = next(reader)
        known_indices = [
            i
            for i, name in enumerate(header)
            if any(normalize_column_name(name) in keys for keys in schema.names.values())
        ]
        if len({normalize_column_name(header[i]) for i in known_indices}) < len(known_indices):
            raise InputError(f"a column occurs twice in the header {header}.")
        for cells in reader:
            if "".join(cells).strip() and cells != header:
                location = f"line {start + reader.line_num}"
                if row_error := _find_row_error(cells, header, max(known_indices), delimiter):
                    raise InputError(f"{location} {row_error}.")
                yield location, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise InputError(
            f"line {start + reader.line_num} is not valid CSV ({error}). A cell that begins with "
            'a quote must be quoted whole, with its own quotes doubled: """Hi,"" he said".'
        ) from None


def _find_row_error(
    cells: list[str], header: list[str], last_known_index: int, delimiter: str
) -> str | None:
    named_column_count = max(i for i, name in enumerate(header) if name.strip()) + 1
    if "".join(cells[named_column_count:]).strip():
        return f"has more cells than the header. Quote text that holds {delimiter!r}"
    if len(cells) <= last_known_index:
        return f"ends before its {header[last_known_index]!r}"
    inner_lines = [line for cell in cells for line in cell.split("\n")[1:]]
    if named_column_count > 2 and any(
        line.count(delimiter) == len(header) - 1 for line in inner_lines
    ):
        return "ends a quoted cell that seems to hold whole rows. Close its quote, or use JSON"
    return None


def _find_header(lines: list[str], schema: Schema, default_delimiter: str) -> tuple[int, str]:
    """Return the index and the delimiter of the first line that names all required roles.

    Title lines may precede the header. A data row can contain one column name by chance, so if
    only one role is required, the header must have more cells than every preceding line.
    """
    required = [schema.names[role] for role in schema.required_roles]
    for line_index, line in enumerate(lines[:50]):
        for delimiter in [text for text in ",;\t|" if text in line] or [default_delimiter]:
            cells, *titles = (_split_keys(text, delimiter) for text in (line, *lines[:line_index]))
            is_distinct = len(required) > 1 or all(len(title) < len(cells) for title in titles)
            if is_distinct and all(map(cells.intersection, required)):
                return line_index, delimiter
    first_line = next((line.strip() for line in lines if line.strip()), None)
    if first_line is None:
        raise InputError("it is empty.")
    roles = (
        f"the {role} column ({', '.join(schema.names[role])})" for role in schema.required_roles
    )
    raise MissingColumnError(
        f"no header names {' and '.join(roles)}; it begins {first_line[:100]!r}. {schema.hint}"
    )


def _split_keys(line: str, delimiter: str) -> set[str]:
    return {normalize_column_name(cell.strip().strip('"')) for cell in line.split(delimiter)} - {""}
