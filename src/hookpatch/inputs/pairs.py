"""`Pairs`: a dataset of clean and corrupted prompts, with their answers and named positions."""

import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from hookpatch.errors import InputError
from hookpatch.hooks.sites import Position, Span
from hookpatch.inputs.chats import is_chat, to_messages
from hookpatch.inputs.records import flatten_record, normalize_column_name
from hookpatch.utils.containers import to_builtin, to_list
from hookpatch.utils.files import PathLike, write_file_atomically

POSITIONS_FIELD = "named_positions"
"""The field of a record that holds its named positions."""


@dataclass(frozen=True)
class Pairs:
    """A dataset of prompt pairs, stored as lists with one entry for each pair.

    It can replace `clean` and `corrupted` in any call. The default metric is then `logit_diff` of
    its answers and foils. A call with a single input uses its clean prompts.

    Example:
        >>> pairs = hp.read_pairs()[:2]
        >>> pairs.answers, pairs.foils
        ([' Mary', ' Laura'], [' John', ' Peter'])
        >>> hp.patch_sweep("gpt2", pairs, layers=0).effect["pos"].values.tolist()
        ['IO', 'S1', 'S2', 'last']
    """

    clean: list[Any]
    corrupted: list[Any]
    answers: list[Any] | None = None
    foils: list[Any] | None = None
    records: list[dict[str, Any]] = field(default_factory=list)
    """The file's original rows, with every column."""
    unused: Sequence[str] = ()
    """The names of the file's columns that are not used as a prompt, answer, foil or position."""
    positions: Mapping[str, list[Position]] = field(default_factory=dict)
    """For each name, a position in each clean prompt. These are a sweep's default columns."""
    left_out: Mapping[str, int] = field(default_factory=dict)
    """The number of samples that `make_pairs` skipped, by reason."""

    def __post_init__(self) -> None:
        columns = {"corrupted": self.corrupted, "answers": self.answers, "foils": self.foils}
        for name, values in ({"clean": self.clean} | columns | dict(self.positions)).items():
            is_list = hasattr(values, "__getitem__") and not isinstance(values, str | Mapping)
            if values is not None and not (is_list and len(values) == len(self.clean)):
                raise InputError(f"In Pairs, {name} must be a list with one entry for each pair.")
        # Convert to lists: a Series is indexed by label, and an array has no truth value.
        for name in ("clean", *columns):
            object.__setattr__(self, name, _to_rows(getattr(self, name)))
        positions = {name: list(to_builtin(values)) for name, values in self.positions.items()}
        object.__setattr__(self, "positions", positions)

    @property
    def align(self) -> Literal["ends"] | None:
        """The alignment that the file implies: "ends" if it has a `patch_prefix` column."""
        has_prefix_columns = any(
            normalize_column_name(name) == "patch_prefix"
            for row in self.records[:1]
            for name in row
        )
        return "ends" if has_prefix_columns else None

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(
        self, index: int | slice | Sequence[int] | Sequence[bool] | np.ndarray
    ) -> Pairs:
        """Return the subset selected by an integer, a slice, a list of indices or a mask."""
        if isinstance(index, str):
            raise InputError(f"Pairs are indexed by number. For a column, write .{index}.")
        if not isinstance(index, slice):
            index = np.asarray(index) if np.size(index) else []
        rows = np.atleast_1d(np.arange(len(self))[index]).tolist()

        def select_rows(values: Any) -> Any:
            return values if values is None or not len(values) else [values[i] for i in rows]

        names = "clean", "corrupted", "answers", "foils", "records"
        columns = {name: select_rows(getattr(self, name)) for name in names}
        return replace(
            self, **columns, positions={k: select_rows(v) for k, v in self.positions.items()}
        )

    def split(self, share: float = 0.5, seed: int = 0) -> tuple[Pairs, Pairs]:
        """Return a random fraction `share` of the pairs and the rest, both in original order."""
        count = round(share * len(self)) if 0 < share < 1 else 0
        if not 0 < count < len(self):
            raise InputError(f"A fraction of {share} of {len(self)} pairs leaves one part empty.")
        is_first = np.zeros(len(self), dtype=bool)
        is_first[random.Random(seed).sample(range(len(self)), count)] = True
        return self[is_first], self[~is_first]

    def save(self, path: PathLike) -> None:
        """Write a `.json` file that `read_pairs` reads back."""
        if Path(path).suffix.lower() != ".json":
            raise InputError(f"Pairs are saved as JSON, so {path} must end in .json.")
        if not len(self) or (self.foils and not self.answers):
            raise InputError("A file needs at least one pair, and answers if it has foils.")
        answers = {
            **_encode_answers(self.answers, "answer", "correct_idx"),
            **_encode_answers(self.foils, "foil", "incorrect_idx"),
        }
        records = [self._build_record(i, answers) for i in range(len(self))]
        try:
            text = json.dumps(records, indent=2, ensure_ascii=False)
        except TypeError as error:
            raise InputError(f"These pairs cannot be saved as JSON: {error}.") from None
        with write_file_atomically(path) as [partial]:
            partial.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")

    def _build_record(self, i: int, answers: dict[str, list[Any]]) -> dict[str, Any]:
        names = ("clean_prefix", "patch_prefix") if self.align else ("clean", "corrupted")
        prompts = (
            _encode_prompt(prompt_column[i], i) for prompt_column in (self.clean, self.corrupted)
        )
        record = dict(zip(names, prompts, strict=True))
        record |= {name: column[i] for name, column in answers.items()}
        if self.answers and not self.foils:
            record["foil"] = None
        if self.positions:
            record[POSITIONS_FIELD] = {
                k: _encode_position(values[i]) for k, values in self.positions.items()
            }
        original_fields = flatten_record(self.records[i]) if self.records else ()
        return {name: value for name, value in original_fields if name in self.unused} | record

    def __str__(self) -> str:
        lines = [f"{len(self)} pairs"]
        lines += [f"  clean:     {prompt!r}" for prompt in self.clean[:1]]
        lines += [f"  corrupted: {prompt!r}" for prompt in self.corrupted[:1]]
        if self.positions:
            lines.append(f"positions: {', '.join(self.positions)}")
        lines += [f"left out: {count} with {reason}" for reason, count in self.left_out.items()]
        return "\n".join(lines)


def get_alternatives(answer: Any, i: int) -> list[str | int]:
    """Validate `answer`, that of example `i`, and return its alternatives as a sorted list."""
    alternatives = list(answer) if isinstance(answer, set | frozenset) else [answer]
    alternatives = [to_builtin(item) for item in alternatives]
    if not alternatives or not all(
        type(item) in (str, int) and item != "" for item in alternatives
    ):
        raise InputError(
            f"The answer of example {i} is {answer!r}; give text, an id, or a set of them."
        )
    return sorted(alternatives, key=str)


def _to_rows(values: Any) -> Any:
    """Return a column as a list. A numeric batch, such as images, is returned unchanged."""
    is_batch = getattr(values, "ndim", 1) > 1
    return values if values is None or is_batch else list(to_builtin(values))


def is_prompt(value: Any) -> bool:
    """Whether a file can hold `value` as a prompt: text, a chat or a list of token ids."""
    if isinstance(value, list) and value and all(type(token) is int for token in value):
        return True
    return is_chat(value) or (isinstance(value, str) and bool(value.strip()))


def _encode_prompt(prompt: Any, index: int) -> Any:
    if is_chat(prompt):
        return to_messages(prompt)
    prompt = prompt if isinstance(prompt, str) else [*map(to_builtin, to_list(prompt))]
    if not is_prompt(prompt):
        raise InputError(f"Pair {index} cannot be saved: a file holds text, chats or token ids.")
    return prompt


def _encode_answers(
    answers: list[Any] | None, text_column: str, id_column: str
) -> dict[str, list[Any]]:
    """Return `{column name: cells}` for `answers`, in the simplest lossless encoding."""
    if not answers:
        return {}
    rows = [get_alternatives(answer, i) for i, answer in enumerate(answers)]
    are_ids = all(isinstance(answer, int) for row in rows for answer in row)

    def encode_answer(answer: str | int) -> Any:
        if isinstance(answer, int):
            return answer if are_ids else {"id": answer}
        # `read_pairs` strips trailing spaces, and treats "[]" as an empty cell.
        return {"text": answer} if answer.endswith(" ") or answer == "[]" else answer

    cells = [list(map(encode_answer, row)) for row in rows]
    unwrapped_cells = [
        cell[0] if len(cell) == 1 and not isinstance(cell[0], dict) else cell for cell in cells
    ]
    return {id_column if are_ids else text_column: unwrapped_cells}


def _encode_position(position: Position) -> Any:
    """Serialize `position` as indices, text, or `[text, occurrence]`."""
    if isinstance(position, Span) and position == Span(
        position.text, occurrence=position.occurrence
    ):
        return (
            position.text if position.occurrence is None else [position.text, position.occurrence]
        )
    if parse_position(position) is None:
        raise InputError(f"A file holds only numbers and text as positions, not {position!r}.")
    return position


def parse_position(value: Any) -> Position | None:
    """Parse a serialized position, or return None if `value` is not a valid position."""
    match value:
        case [str(text), int(occurrence)] if text:
            return Span(text, occurrence=occurrence)
        case str() if value:
            return Span(value)
        case [_, *_] if all(type(index) is int for index in value):
            return tuple(value)
    return value if type(value) is int else None
