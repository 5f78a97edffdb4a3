"""Escapes and formats user-supplied text for terminals, notebooks and plots."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

lazy import pandas as pd

EXECUTOR_DESCRIPTIONS = {
    "tokens": "only the layers and tokens that a patch can reach",
    "layers": "only the layers that a patch can reach",
    "stacked": "the whole model, with many cells in a pass",
    "plain": "the whole model, once for each cell",
}
"""A description of what each executor runs, keyed by the value of `rung`."""
_BYTE_LABELS = re.compile(r"(?:<0x[0-9A-F]{2}>)+")
_RIGHT_TO_LEFT = "[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]+"
_RIGHT_TO_LEFT_PHRASE = re.compile(f"{_RIGHT_TO_LEFT}(?: {_RIGHT_TO_LEFT})*")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def escape_text(text: object, limit: int | None = None) -> str:
    """Return `text` with non-printable characters escaped, truncated to `limit` characters."""
    escaped = "".join(
        c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text)
    )
    return escaped if limit is None or len(escaped) <= limit else escaped[: limit - 3] + "..."


def format_page_text(text: object, limit: int | None = None) -> str:
    """Escape `text`, and isolate Hebrew or Arabic so that it cannot reorder adjacent text."""
    return _RIGHT_TO_LEFT_PHRASE.sub("\u2068\\g<0>\u2069", escape_text(text, limit))


def mark_spaces(token: str) -> str:
    """Return `token`, with a visible symbol for each space if it consists only of spaces."""
    return token if token.strip(" ") else "\u2423" * len(token)


def decode_bytes(data: bytes) -> str:
    """Decode `data` as UTF-8, formatting each undecodable byte like `<0xE4>`."""
    text = data.decode(errors="surrogateescape")
    return re.sub("[\udc80-\udcff]", lambda byte: f"<0x{ord(byte[0]) & 0xFF:02X}>", text)


def join_labels(labels: Iterable[str]) -> str:
    """Concatenate token `labels`, decoding byte labels that form complete UTF-8 characters."""

    def decode_labels(match: re.Match) -> str:
        return decode_bytes(bytes.fromhex(re.sub("<0x|>", "", match[0])))

    return _BYTE_LABELS.sub(decode_labels, "".join(labels))


def abbreviate_prompts(prompts: Sequence[Sequence[str]]) -> list[str]:
    """Join each prompt's token labels, omitting the common prefix except for its last token."""
    columns = zip(*prompts, strict=False)
    common_prefix = itertools.takewhile(lambda tokens: len(set(tokens)) == 1, columns)
    start = max(0, len(list(common_prefix)) - 1) if len(set(map(tuple, prompts))) > 1 else 0
    are_ids = all(token.isdecimal() for token in prompts[0])
    join_tokens = " ".join if are_ids else join_labels
    return [("..." if start > 1 else "") + join_tokens(tokens[start:]) for tokens in prompts]


def _format_cells(frame: pd.DataFrame) -> pd.DataFrame:
    def format_cell(value: object) -> str:
        if not isinstance(value, float):
            return escape_text(value)
        return f"{value:.2e}" if 0 < abs(value) < 1e-3 else f"{value:.3f}"

    return frame.map(format_cell)


def format_text_table(frame: pd.DataFrame) -> str:
    return _format_cells(frame).to_string(index=False) if len(frame) else "(no rows)"


def format_html_table(frame: pd.DataFrame) -> str:
    cells = _format_cells(frame).map(format_page_text)
    return cells.to_html(index=False, escape=True, border=0) if len(frame) else ""


class Section(NamedTuple):
    """A section of a report, which is printed or rendered on an HTML page."""

    title: str
    lines: Sequence[str] = ()
    table: pd.DataFrame | None = None


def format_sections(sections: Sequence[Section]) -> str:
    def format_section(section: Section) -> str:
        table = [] if section.table is None else [format_text_table(section.table)]
        return "\n".join([f"== {section.title}", *section.lines, *table])

    return "\n\n".join(map(format_section, sections))
