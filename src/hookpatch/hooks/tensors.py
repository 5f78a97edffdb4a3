"""Finds and replaces the activation tensor in a module's nested arguments or output."""

import copy
import functools
import inspect
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hookpatch.errors import InputError

type HookFunction = Callable[[Tensor], Tensor]
type KeyPath = tuple[int | str, ...]
"""The path to an item in nested containers: `(1, 0)` means `value[1][0]`."""


def convert_to_tensor(value: Any) -> Tensor:
    """Convert `value` to a tensor: a list of tensors is stacked, and other data goes to the CPU."""
    try:
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            return torch.stack(list(value))
        value = value.copy() if isinstance(value, np.ndarray) else value  # Strides may be negative.
        return value if isinstance(value, Tensor) else torch.as_tensor(value, device="cpu")
    except TypeError, ValueError, RuntimeError:
        raise InputError(f"{value!r} is not a tensor, nor numbers that make one.") from None


def _get_items(container: Any) -> list[tuple[Any, Any]]:
    if isinstance(container, Mapping):
        return list(container.items())
    return list(enumerate(container)) if isinstance(container, tuple | list) else []


def _replace_items(container: Any, changes: dict[Any, Any]) -> Any:
    """Return a container of the same type, with the items in `changes` replaced."""
    if not changes:
        return container
    if isinstance(container, tuple):
        values = [changes.get(i, value) for i, value in enumerate(container)]
        return getattr(container, "_make", type(container))(values)
    updated = copy.copy(container)
    for key, value in changes.items():
        updated[key] = value
    return updated


def find_first_tensor(value: Any) -> Tensor | None:
    """Return the activation in `value`: its first tensor, skipping scalars such as a loss."""
    if isinstance(value, Tensor):
        return value
    tensors = [t for _, item in _get_items(value) if (t := find_first_tensor(item)) is not None]
    return next((tensor for tensor in tensors if tensor.ndim), tensors[0] if tensors else None)


def iter_tensors(value: Any, keys: KeyPath = ()) -> Iterator[tuple[KeyPath, Tensor]]:
    """Yield `(key path, tensor)` for every tensor in nested tuples, lists and mappings."""
    if isinstance(value, Tensor):
        yield keys, value
    for key, item in _get_items(value):
        yield from iter_tensors(item, (*keys, key))


def get_nested_item(value: Any, keys: KeyPath) -> Any:
    """Return the item of `value` at the key path `keys`, or None if there is no such item."""
    for key in keys:
        value = dict(_get_items(value)).get(key)
    return value


def map_tensors(hook_fn: HookFunction, value: Any) -> Any:
    """Apply `hook_fn` to every tensor in nested tuples, lists and mappings, out of place."""
    if isinstance(value, Tensor):
        return hook_fn(value)
    changes = {
        key: new for key, old in _get_items(value) if (new := map_tensors(hook_fn, old)) is not old
    }
    return _replace_items(value, changes)


def replace_first_tensor(value: Any, new: Tensor, keys: KeyPath = ()) -> Any:
    """Return `value` with the first tensor under the key path `keys` replaced by `new`."""
    if isinstance(value, Tensor):
        return new
    if keys:
        key = keys[0]
    else:
        old = find_first_tensor(value)
        key = next(key for key, item in _get_items(value) if find_first_tensor(item) is old)
    return _replace_items(value, {key: replace_first_tensor(value[key], new, keys[1:])})


def get_forward_parameter_names(module: nn.Module) -> tuple[str, ...]:
    """Return the names of the parameters of a module's `forward`."""
    return _get_parameter_names(type(module).forward)


@functools.lru_cache(maxsize=256)
def _get_parameter_names(function: Callable) -> tuple[str, ...]:
    # Annotations are not evaluated, as they may use names imported only under `TYPE_CHECKING`.
    return tuple(inspect.signature(function, annotation_format=Format.STRING).parameters)


def find_input_key(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> int | str | None:
    """Return the index or keyword of the activation: the first non-mask tensor argument."""
    for i, value in enumerate(args):
        if find_first_tensor(value) is not None:
            return i
    names = [name for name in (*get_forward_parameter_names(module), *kwargs) if "mask" not in name]
    return next((name for name in names if find_first_tensor(kwargs.get(name)) is not None), None)


def find_input_tensor(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    key = find_input_key(module, args, kwargs)
    if key is None:
        return None
    return find_first_tensor(args[key] if isinstance(key, int) else kwargs[key])


def replace_input_tensor(
    module: nn.Module, args: tuple, kwargs: dict[str, Any], new: Tensor
) -> tuple[tuple, dict[str, Any]]:
    """Return `(args, kwargs)` with the input activation replaced by `new`."""
    key = find_input_key(module, args, kwargs)
    if isinstance(key, str):
        return args, kwargs | {key: replace_first_tensor(kwargs[key], new)}
    assert key is not None
    return _replace_items(args, {key: replace_first_tensor(args[key], new)}), kwargs
