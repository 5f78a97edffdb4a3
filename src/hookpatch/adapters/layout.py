"""`Layout`: user-provided paths for the parts of a transformer that tracing cannot identify."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class Layout:
    """Identifies the parts of a model that cannot be inferred. Set only the fields that are needed.

    Parts given here are validated in the same way as inferred ones.

    Example:
        >>> model = hp.wrap("gpt2", layout=hp.Layout(blocks="transformer.h"))
        >>> len(model.check().sites["head"])
        12
    """

    blocks: str | Sequence[str] | None = None
    """The path of the list of blocks, or the path of each block in order."""
    attention: str | None = None
    """The attention module's path within a block, if its softmax cannot be traced."""
    heads: int | None = None
    """The number of heads in that attention module."""
    embed: str | None = None
    """The path of the token embedding."""
    example: Tensor | Mapping[str, Any] | None = None
    """An input to trace, for a model with neither token ids nor a configured image size."""
