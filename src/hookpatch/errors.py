"""Exceptions, warnings and argument validation."""

import difflib
import math
import numbers
import sys
import warnings
from collections.abc import Iterable
from typing import Any

MAX_COUNT = 1_000_000
"""The upper limit on any count argument, such as steps, samples, new tokens or layers."""
_INTERNAL_MODULE_PREFIXES = ("hookpatch.", "contextlib")


class HookpatchError(Exception):
    """The base class of every error that hookpatch raises intentionally."""


class InputError(HookpatchError, ValueError):
    """A prompt, answer, position, argument or file that cannot be used as given."""


class SiteError(HookpatchError, ValueError):
    """A site that the model does not have, that failed validation, or whose module never ran."""

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason or message
        """The cause alone, without the site and the model, for use in another error's message."""


class HookpatchWarning(UserWarning):
    """The result is valid, but part of it is undefined."""


class FallbackWarning(HookpatchWarning):
    """An optimization failed unexpectedly. The result is correct, but a slower path computed it."""


def format_suggestions(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the entries of `known` closest to `name`, or ""."""
    matches = difflib.get_close_matches(name, list(known), n=3, cutoff=0.5)
    return f" Nearest: {', '.join(map(repr, matches))}." if matches else ""


def validate_choice(argument: str, value: object, choices: Iterable[str]) -> None:
    """Raise `InputError` if `value` is not in `choices`."""
    choices = tuple(choices)
    if value not in choices:
        raise InputError(f"{argument}={value!r} is not one of {', '.join(map(repr, choices))}.")


def validate_minimum(
    argument: str, value: object, minimum: int, maximum: int | None = MAX_COUNT
) -> None:
    """Raise `InputError` unless `value` is None or an integer from `minimum` to `maximum`."""
    if value is None:
        return
    if not hasattr(value, "__index__") or value.__index__() < minimum:
        raise InputError(f"{argument}={value!r} must be an integer, {minimum} or more.")
    if maximum is not None and value.__index__() > maximum:
        raise InputError(f"{argument}={value!r} is over the limit of {maximum:,}.")


def validate_count(argument: str, values: Any) -> None:
    """Raise `InputError` if `values` has over `MAX_COUNT` elements, without iterating over it."""
    is_long_array = getattr(values, "ndim", 0) > 0 and len(values) > MAX_COUNT
    if is_long_array or (isinstance(values, range | list | tuple) and values[MAX_COUNT:]):
        raise InputError(f"{argument} holds more than the limit of {MAX_COUNT:,} values.")


def parse_finite_numbers(argument: str, values: Any) -> list[float]:
    """Return `values` as a deduplicated list. Raise unless it is one or more finite numbers."""
    validate_count(argument, values)
    values = values.tolist() if hasattr(values, "tolist") else values
    value_list = list(values) if isinstance(values, list | tuple | range) else [values]
    if not value_list or not all(
        isinstance(n, numbers.Real) and math.isfinite(n) for n in value_list
    ):
        raise InputError(f"{argument}={values!r} must be one or more finite numbers.")
    return list(dict.fromkeys(value_list))


def warn(message: str, category: type[HookpatchWarning] = HookpatchWarning) -> None:
    """Emit a warning attributed to the first stack frame outside hookpatch."""
    frame = sys._getframe()
    stack_level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        _INTERNAL_MODULE_PREFIXES
    ):
        frame = frame.f_back
        stack_level = stack_level + 1
    warnings.warn(message, category, stacklevel=stack_level)
