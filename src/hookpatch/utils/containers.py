"""Converts arrays, tensors and Series, so that they are accepted wherever a list is."""

from typing import Any


def to_builtin(value: Any) -> Any:
    """Convert an array, a tensor or a Series to a list or scalar. Other values are unchanged."""
    return value.tolist() if hasattr(value, "tolist") else value


def to_list(value: Any) -> list[Any]:
    """Convert a list, a tuple, an array or a Series to a list. Wrap any other value in a list."""
    value = to_builtin(value)
    return list(value) if isinstance(value, list | tuple) else [value]
