"""Records how a result was computed: its precision, and any optimization that failed.

Each public call activates one `Provenance`. The engine writes to it, and every result that is
constructed during the call refers to it, so no method has to pass it as an argument.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

from hookpatch.errors import FallbackWarning, warn

Precision = Literal["float32", "native"]


@dataclass
class Provenance:
    precision: Precision = "float32"
    fallbacks: list[str] = field(default_factory=list)
    """One message for each optimization that failed unexpectedly."""

    @property
    def notes(self) -> list[str]:
        """The messages to display in a printed result or on an HTML page."""
        native_note = "Computed in the model's own arithmetic (precision='native')."
        return [native_note, *self.fallbacks] if self.precision == "native" else [*self.fallbacks]


_active_provenance: ContextVar[Provenance | None] = ContextVar("hookpatch_provenance", default=None)


def get_provenance() -> Provenance:
    """Return the provenance of the running call, or a default one outside any call."""
    return _active_provenance.get() or Provenance()


@contextmanager
def use_provenance(provenance: Provenance) -> Iterator[None]:
    """Give `provenance` to every result that is constructed in the block."""
    token = _active_provenance.set(provenance)
    try:
        yield
    finally:
        _active_provenance.reset(token)


def report_fallback(message: str) -> None:
    """Record `message` in the active provenance, and emit one `FallbackWarning` for it."""
    fallbacks = get_provenance().fallbacks
    if message not in fallbacks:
        fallbacks.append(message)
        warn(message, FallbackWarning)


@dataclass(frozen=True, repr=False, eq=False)
class HasProvenance:
    """The base class of results."""

    provenance: Provenance = field(default_factory=get_provenance, kw_only=True, compare=False)

    @property
    def precision(self) -> Precision:
        """The `precision` of the model handle: "float32" or "native"."""
        return self.provenance.precision

    @property
    def fallbacks(self) -> list[str]:
        """The reason for each optimization that failed and was replaced by a slower path."""
        return self.provenance.fallbacks
