"""Traverses the code and data of a function or object, so that it can be hashed by content."""

import enum
import functools
import inspect
import numbers
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, LazyImportType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hookpatch.utils import compat

# Objects from these modules, such as handles, tokenizers and streams, are not traversed, because
# their internal state changes with use.
_OPAQUE_MODULE_PREFIXES = (
    *(
        "hookpatch.model",
        "hookpatch.interactive",
        "hookpatch.methods.capture",
        "hookpatch.hooks.resolved_sites",
        "torch.distributed",
        "transformers",
        "tokenizers",
        "accelerate",
        "tqdm",
    ),
    *("logging", "threading", "_io", "builtins", "pathlib"),
)
_PRIMITIVE_TYPES = numbers.Number | enum.Enum | str | bytes | slice | range | torch.dtype | None
_MAX_DEPTH = 32


def iter_contents(value: Any, visited: dict[int, Any], depth: int = 0) -> Iterator[Any]:
    """Recursively yield the code and primitive data in `value`, skipping ids in `visited`."""
    is_array = isinstance(value, Tensor | np.ndarray) and id(value) not in visited
    if is_array or isinstance(value, _PRIMITIVE_TYPES):
        yield value
    elif id(value) not in visited and depth < _MAX_DEPTH:
        visited[id(value)] = value  # The reference prevents reuse of its id.
        yield type(value).__name__
        for child in _get_children(value):
            yield from iter_contents(child, visited, depth + 1)


def get_custom_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the instance attributes of `module`, except those that every `nn.Module` has."""
    items = vars(module).items()
    return {name: value for name, value in items if name not in compat.BASE_MODULE_ATTRIBUTES}


def _get_children(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if inspect.isfunction(value):
        return _iter_function_children(value)
    if inspect.isclass(value) or inspect.ismodule(value) or inspect.isbuiltin(value):
        return [value.__name__]
    if type(value).__module__.startswith(_OPAQUE_MODULE_PREFIXES):
        return []
    if isinstance(value, nn.Module):
        return (
            type(value).forward,
            get_custom_attributes(value),
            value.state_dict(),
            [*value.children()],
        )
    call_method = [type(value).__call__] if callable(value) else []
    if attribute_names := getattr(type(value), "MADE_OF", None):  # Only these affect results.
        return [getattr(value, name) for name in attribute_names]
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
    return (
        *call_method,
        getattr(value, "__dict__", None),
        [getattr(value, name, None) for name in slots],
    )


def _iter_function_children(function: Any) -> Iterator[Any]:
    yield function.__code__, function.__defaults__, function.__kwdefaults__
    references = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The closure variable is not yet bound.
            references.append(cell.cell_contents)
    names = list(_iter_referenced_names(function.__code__))
    # The globals of these libraries are constants and caches.
    if (function.__module__ or "").partition(".")[0] not in ("hookpatch", "transformers", "torch"):
        global_values = (_resolve_lazy_import(function.__globals__.get(name)) for name in names)
        references += [
            reference
            for reference in global_values
            if not _is_external_function(reference, function)
        ]
    for reference in references:
        yield reference
        if inspect.ismodule(reference) or inspect.isclass(reference):  # It may hold settings.
            yield [
                v
                for name in names
                if isinstance(v := vars(reference).get(name), _PRIMITIVE_TYPES | Tensor)
            ]


def _resolve_lazy_import(value: Any) -> Any:
    try:
        return value.resolve() if isinstance(value, LazyImportType) else value
    except ImportError:  # The name may be used only in a branch that never runs.
        return None


def _is_external_function(value: Any, caller: Any) -> bool:
    return inspect.isfunction(value) and value.__module__ != caller.__module__


def _iter_referenced_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_referenced_names(constant)
