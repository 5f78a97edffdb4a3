"""`Site`, an immutable address of an activation in a model, and the types of token positions."""

import enum
import math
import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, Literal, get_args

from hookpatch.errors import (
    InputError,
    SiteError,
    format_suggestions,
    validate_choice,
    validate_count,
)
from hookpatch.hooks.basis import Basis, SavedBasis, get_basis_name, validate_basis
from hookpatch.utils.containers import to_builtin

STREAM_KINDS = ("resid_pre", "resid_mid", "resid_post")
BRANCH_KINDS = ("attn_out", "mixer_out", "mlp_out")
KEY_KINDS = ("attn_scores", "pattern")
"""The site kinds whose last axis indexes attention keys."""
HEAD_KINDS = ("head", "head_out", "q", "k", "v", *KEY_KINDS)
KINDS = (
    "embed",
    *STREAM_KINDS,
    "attn_out",
    "mixer_out",
    "mlp_in",
    "mlp_out",
    "neuron",
    *HEAD_KINDS,
)
KIND_ABBREVIATIONS = {"head": "attn", "mlp_out": "mlp", "mixer_out": "mixer"}
"""The prefix of `Site.name` for each kind that is abbreviated."""
type LayerSelection = int | slice | Sequence[int] | None
Stack = Literal["encoder", "decoder", "cross"]
STACKS: tuple[Stack, ...] = get_args(Stack)


@dataclass(frozen=True)
class Span:
    """The tokens of a prompt that match `text`. A plain string as a position is equivalent.

    Whole words are matched first. If none match, parts of words match at token boundaries.

    Args:
        occurrence: Selects one of several matches: 0 is the first, and -1 is the last.
        token: Keeps only the "first" or the "last" token of the match.
        offset: Shifts the selected positions by this number of tokens.

    Example:
        >>> site = hp.Site("embed", pos=hp.Span("Eiffel"))
        >>> hp.capture("gpt2", "The Eiffel Tower", site)[site].shape
        torch.Size([1, 3, 768])
    """

    text: str
    _: KW_ONLY
    occurrence: int | None = None
    token: Literal["all", "first", "last"] = "all"
    offset: int = 0

    def __post_init__(self) -> None:
        validate_choice("token", self.token, ("all", "first", "last"))
        if not isinstance(self.text, str) or not self.text:
            raise InputError(f"A span needs some text, not {self.text!r}.")


@dataclass(frozen=True)
class PerExample:
    """A separate position for each example.

    Example:
        >>> site = hp.Site("embed", pos=hp.PerExample([1, -1]))
        >>> hp.capture("gpt2", ["Ann left", "So did Bo"], site)[site].shape
        torch.Size([2, 768])
    """

    positions: Sequence[Position]

    def __post_init__(self) -> None:
        validate_count("PerExample", self.positions)
        object.__setattr__(self, "positions", tuple(map(normalize_position, self.positions)))

    def __hash__(self) -> int:
        return hash(repr(self))


class _Generated(enum.Enum):
    GENERATED = "GENERATED"

    def __repr__(self) -> str:
        return self.name


GENERATED = _Generated.GENERATED
"""The position that selects every token after the prompt."""

type Position = int | slice | str | Span | PerExample | _Generated | Sequence[Position]


def normalize_position(pos: Any) -> Position:
    """Return `pos` in canonical form: text becomes a `Span`, and a sequence becomes a tuple."""
    if isinstance(pos, str):
        return Span(pos)
    if isinstance(pos, slice | Span | PerExample | _Generated):
        return pos
    validate_count("pos", pos)
    pos = to_builtin(pos)
    if isinstance(pos, int) and not isinstance(pos, bool):
        return pos
    if isinstance(pos, list | tuple | range) and len(pos):
        return tuple(map(normalize_position, pos))
    raise InputError(f"{pos!r} is not a position: give an int, a slice, text or a list of them.")


def is_single_token(pos: Position | None) -> bool:
    """Whether the form of `pos` selects exactly one token, so that its axis is dropped."""
    if isinstance(pos, PerExample):
        return all(map(is_single_token, pos.positions))
    return isinstance(pos, int) or (isinstance(pos, Span) and pos.token != "all")


@dataclass(frozen=True, repr=False)
class Site:
    """The address of an activation, by `kind` or module `path`. A field left `None` selects all.

    Args:
        kind: The site kind, such as "resid_pre", "head" or "mlp_out". The documentation page on
            models lists all kinds.
        layer, head, neuron: Zero-based indices. `head` and `neuron` also accept a list.
        pos: An index, a slice, text, a `Span`, a `PerExample`, `GENERATED`, or a list of them.
        key: For "attn_scores" and "pattern", the tokens attended to, in the same forms as `pos`.
        path: A module's dotted name, or a glob of names. The path of the root module is "".
        input: Whether `path` refers to the module's input instead of its output.
        call: The index of the call, if the module runs more than once in a forward pass.
        stack: "encoder", "decoder" or "cross", for an encoder-decoder model.
        output: The index or key of one item in the module's output, or a tuple for a nested item.
            `output=(1, 0)` is an LSTM's last hidden state.
        basis: Any object with `encode` and `decode`. The site then holds its latents, and a write
            adds `decode(new) - decode(old)` to the activation. Heads are concatenated first.
        feature: The index of a latent, a list of indices, or "error" for the reconstruction error.

    Example:
        >>> hp.Site("head", 9, head=6, pos=-1).name
        'attn_L9_H6@-1'
    """

    kind: str | None = None
    layer: int | None = None
    _: KW_ONLY
    head: int | Sequence[int] | None = None
    neuron: int | Sequence[int] | None = None
    pos: Position | None = None
    key: Position | None = None
    path: str | None = None
    input: bool = False
    call: int | None = None
    stack: str | None = None
    output: int | str | Sequence[int | str] | None = None
    basis: Basis | None = None
    feature: int | Sequence[int] | Literal["error"] | None = None

    def __post_init__(self) -> None:
        for name in ("layer", "call", "head", "neuron", "feature"):
            object.__setattr__(self, name, _normalize_index(name, getattr(self, name)))
        if self.basis is not None:
            validate_basis(self.basis)
        for name in ("pos", "key"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, normalize_position(getattr(self, name)))
        if self.output is not None:
            object.__setattr__(self, "output", _normalize_output(self.output))
        if self.stack is not None:
            validate_choice("stack", self.stack, STACKS)
        if (self.kind is None) == (self.path is None):
            raise SiteError("A site takes either a kind, as in Site('head', 3), or a path=.")
        if self.kind is not None and self.kind not in KINDS:
            raise SiteError(
                f"{self.kind!r} is not a kind of site.{format_suggestions(str(self.kind), KINDS)} "
                f"For a module, write Site(path={self.kind!r})."
            )
        for name, applies in self._get_field_applicability().items():
            if not applies and getattr(self, name) is not None and getattr(self, name) is not False:
                raise SiteError(f"{self!r}: {name}= does not apply to this site.")

    def _get_field_applicability(self) -> dict[str, bool]:
        return {
            "layer": self.kind not in (None, "embed"),
            "head": self.kind in HEAD_KINDS,
            "neuron": self.kind in (None, "neuron"),
            "key": self.kind in KEY_KINDS,
            "input": self.kind is None,
            "call": self.kind is None,
            "output": self.kind is None and not self.input,
            "stack": self.kind is not None,
            "basis": self.kind not in KEY_KINDS,
            "feature": self.basis is not None,
        }

    def where(self, **changes: Any) -> Site:
        """Return a copy with the given fields replaced, as in `site.where(feature=12, pos=-1)`."""
        return replace(self, **changes)

    @property
    def output_keys(self) -> tuple[int | str, ...]:
        """`output` as a key path into the module's output."""
        if self.output is None:
            return ()
        return (self.output,) if isinstance(self.output, int | str) else tuple(self.output)

    @property
    def has_heads(self) -> bool:
        """Whether the activation has a head axis, which precedes the per-head axis."""
        return self.kind in HEAD_KINDS and self.basis is None

    @property
    def hidden_key_value(self) -> float:
        """The activation's value at a masked key: -inf for "attn_scores", and otherwise 0."""
        return -math.inf if self.kind == "attn_scores" else 0

    @property
    def unit_name(self) -> str:
        return "head" if self.has_heads else "neuron" if self.basis is None else "feature"

    @property
    def units(self) -> int | Sequence[int] | None:
        """The indices of the selected heads, neurons or features."""
        return None if self.feature == "error" else getattr(self, self.unit_name)

    @property
    def basis_label(self) -> str:
        """The suffix of `name` for a site with a basis: `_features`, `_F12` or `_error`."""
        if self.basis is None:
            return ""
        return f"_F{self.feature}" if self.units is not None else f"_{self.feature or 'features'}"

    @property
    def name(self) -> str:
        """A short label: `attn_L5_H5`, `mlp_L0`, `resid_pre_L3`, or a path."""
        if self.path is None:
            label = KIND_ABBREVIATIONS.get(str(self.kind), str(self.kind))
            label = f"{self.stack}_{label}" if self.stack else label
        elif self.path:
            label = f"{self.path}:input" if self.input else self.path
            label += "" if self.call is None else f"#{self.call}"
        else:
            label = "input" if self.input else "output"
        label += "".join(f"[{key}]" for key in self.output_keys)
        indices = {"L": self.layer, "H": self.head, "N": self.neuron}
        label += "".join(f"_{axis}{i}" for axis, i in indices.items() if i is not None)
        label += self.basis_label
        label += "" if self.pos is None else f"@{format_position(self.pos)}"
        return label if self.key is None else f"{label} key={format_position(self.key)}"

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        field_values = [(f, getattr(self, f.name)) for f in fields(self)]
        field_texts = {
            f: _format_basis(v) if f.name == "basis" else repr(v)
            for f, v in field_values
            if v is not f.default
        }
        arguments = [f"{f.name}={text}" if f.kw_only else text for f, text in field_texts.items()]
        return f"Site({', '.join(arguments)})"


def _format_basis(basis: Basis) -> str:
    """Return `repr(basis)`, or the class name if the repr is multiline or contains an address."""
    text = repr(basis)
    return f"<{type(basis).__name__}>" if "\n" in text or " at 0x" in text else text


def format_position(pos: Position) -> str:
    """Format `pos` as a short label, such as "-1", "2:5" or the text of a `Span`."""
    if isinstance(pos, slice):
        parts = (pos.start, pos.stop, *([pos.step] if pos.step else []))
        return ":".join("" if part is None else str(part) for part in parts)
    if isinstance(pos, Span) and pos == Span(pos.text):
        return pos.text
    if isinstance(pos, tuple):
        return ",".join(map(format_position, pos))
    return "each" if isinstance(pos, PerExample) else repr(pos)


def _normalize_output(value: Any) -> int | str | tuple[int | str, ...]:
    keys = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not keys or not all(type(key) is str or (type(key) is int and key >= 0) for key in keys):
        raise SiteError(f"output={value!r} must be an index from 0, a key, or a tuple of them.")
    return keys if len(keys) > 1 else keys[0]


def _normalize_index(name: str, value: Any) -> int | str | tuple[int, ...] | None:
    validate_count(name, value)
    value = to_builtin(value)
    if name == "feature" and value == "error":
        return value
    is_unit = name in ("head", "neuron", "feature")
    is_sequence = is_unit and isinstance(value, list | tuple | range) and len(value)
    try:
        if is_sequence:
            return tuple(map(operator.index, value))
        return None if value is None else operator.index(value)
    except TypeError:
        alternatives = ', a list of them or "error"' if name == "feature" else ""
        raise SiteError(f"{name}={value!r} must be an integer{alternatives}.") from None


def to_saved_site(site: Site) -> Site:
    """Return `site` as it would be loaded from a file, with its basis as a `SavedBasis`."""
    return (
        site if site.basis is None else replace(site, basis=SavedBasis(get_basis_name(site.basis)))
    )


def serialize_site(value: Any) -> Any:
    """Convert a `Site`, or any of its field values, to JSON-serializable data."""
    if isinstance(value, slice):
        return {"slice": [value.start, value.stop, value.step]}
    if isinstance(value, Site):
        value = to_saved_site(value)
    if isinstance(value, Site | Span | PerExample | SavedBasis):
        return {type(value).__name__: {name: serialize_site(v) for name, v in vars(value).items()}}
    return list(map(serialize_site, value)) if isinstance(value, tuple) else value


def deserialize_site(value: Any) -> Any:
    if not isinstance(value, dict):
        return list(map(deserialize_site, value)) if isinstance(value, list) else value
    [(name, serialized_fields)] = value.items()
    if name == "slice":
        return slice(*serialized_fields)
    constructor = {"Site": Site, "Span": Span, "PerExample": PerExample, "SavedBasis": SavedBasis}[
        name
    ]
    return constructor(
        **{field: deserialize_site(field_value) for field, field_value in serialized_fields.items()}
    )
