"""Context managers that temporarily change a model or torch's global state, and then restore it."""

import functools
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from hookpatch.hooks.undo_log import UndoEntry
from hookpatch.utils import compat

IS_INTERNAL_PASS = ContextVar("hookpatch_own_pass", default=False)
"""True during hookpatch's internal forward passes, which a `HookManager` ignores."""

_ABSENT = object()
_ORIGINAL = "original"
_attribute_patches: dict[tuple[int, str], dict[object, Any]] = {}
"""For each patched attribute, its original value followed by its patches. The last is active."""
_lock = threading.RLock()


def patch_attribute(target: object, name: str, value: Any) -> UndoEntry:
    """Temporarily set attribute `name` of an instance, class or Python module to `value`.

    The original value, such as accelerate's `forward`, is restored when the last patch is removed.
    So `with` blocks may overlap, as they can in two threads, and may exit in any order.
    """
    key = (id(target), name)
    entry_key = object()

    def apply_patch() -> None:
        with _lock:
            values = _attribute_patches.setdefault(
                key, {_ORIGINAL: vars(target).get(name, _ABSENT)}
            )
            values[entry_key] = value
            _write_attribute(target, name, value)

    def remove_patch() -> None:
        with _lock:
            if values := _attribute_patches.get(key):
                values.pop(entry_key, None)
                _write_attribute(target, name, next(reversed(values.values())))
                if len(values) == 1:
                    del _attribute_patches[key]

    return UndoEntry(apply_patch, remove_patch)


def is_attribute_patched(target: object, name: str) -> bool:
    return (id(target), name) in _attribute_patches


def get_original_attribute(target: object, name: str) -> Any:
    """Return an instance attribute's value before `patch_attribute`, or None if it was absent."""
    values = _attribute_patches.get((id(target), name))
    value = values[_ORIGINAL] if values else vars(target).get(name)
    return None if value is _ABSENT else value


def _write_attribute(target: object, name: str, value: Any) -> None:
    if isinstance(target, type):
        setattr(target, name, value)
    elif value is _ABSENT:
        vars(target).pop(name, None)
    else:
        vars(target)[name] = value


def register_entry(table: dict[object, Any], entry: Any) -> UndoEntry:
    """Temporarily add `entry` to `table` under a unique key."""
    entry_key = object()
    return UndoEntry(lambda: table.update({entry_key: entry}), lambda: table.pop(entry_key, None))


def stub_forward(module: nn.Module, output: Callable[[], Any]) -> UndoEntry:
    """Make `module` return `output()` instead of running `forward`. Its hooks still fire."""
    return patch_attribute(module, "forward", lambda *args, **kwargs: output())


class InternalHook(functools.partial):
    """A hook registered by hookpatch. Each is a distinct object, so it is removable by identity."""


def attach_pre_hook(module: nn.Module, hook: Callable, *, prepend: bool = False) -> UndoEntry:
    """Temporarily register `hook(module, args, kwargs)` as a forward pre-hook."""
    internal_hook = InternalHook(hook)
    return UndoEntry(
        lambda: module.register_forward_pre_hook(internal_hook, with_kwargs=True, prepend=prepend),
        lambda: _remove_hook(internal_hook, *compat.get_hook_tables(module, after=False)),
    )


def attach_forward_hook(module: nn.Module, hook: Callable, **options: bool) -> UndoEntry:
    """Temporarily register `hook(module, args, output)` as a forward hook with torch `options`."""
    internal_hook = InternalHook(hook)
    return UndoEntry(
        lambda: module.register_forward_hook(internal_hook, **options),
        lambda: _remove_hook(internal_hook, *compat.get_hook_tables(module, after=True)),
    )


def _remove_hook(hook: Callable, hooks: dict[int, Any], *option_tables: dict[int, Any]) -> None:
    """Remove `hook` by identity, because an interrupt may have lost its handle."""
    for key in [key for key, registered in hooks.items() if registered is hook]:
        for table in (*option_tables, hooks):
            table.pop(key, None)


def hide_changes_from_copies() -> UndoEntry:
    """Exclude hookpatch's hooks and attribute patches from `copy.deepcopy` and `torch.save`."""
    return patch_attribute(nn.Module, "__getstate__", _get_original_state)


def _get_original_state(module: nn.Module) -> dict[str, Any]:
    state = dict(vars(module))
    for name in [name for name in state if is_attribute_patched(module, name)]:
        state[name] = _attribute_patches[id(module), name][_ORIGINAL]
    state.pop(compat.COMPILED_CALL, None)  # `nn.Module.__getstate__` omits it too.
    for after in (False, True):
        hooks, *option_tables = compat.get_hook_tables(module, after)
        internal_hook_ids = {key for key, hook in hooks.items() if isinstance(hook, InternalHook)}
        for name, value in state.items():
            if any(value is table for table in (hooks, *option_tables)):
                state[name] = type(value)(
                    item for item in value.items() if item[0] not in internal_hook_ids
                )
    return {name: value for name, value in state.items() if value is not _ABSENT}


def get_user_hooks(module: nn.Module, after: bool | None = None) -> list[Callable]:
    """Return the hooks on `module` that were not registered by hookpatch, FSDP or transformers.

    `after=True` selects forward hooks, `after=False` selects pre-hooks, and None selects both.
    """
    return [
        hook
        for is_after in ((False, True) if after is None else (after,))
        for table in (
            compat.get_hook_tables(module, is_after)[0],
            compat.get_global_hooks(is_after),
        )
        for hook in table.values()
        if not isinstance(hook, InternalHook)
        and not compat.is_fsdp_hook(hook)
        and not (getattr(hook, "__module__", "") or "").startswith("transformers.")
    ]


def set_context_variable(variable: ContextVar, value: Any) -> UndoEntry:
    previous_value = variable.get()
    return UndoEntry(lambda: variable.set(value), lambda: variable.set(previous_value))


def set_grad_mode(enabled: bool) -> UndoEntry:
    was_enabled = torch.is_grad_enabled()
    return UndoEntry(
        lambda: torch.set_grad_enabled(enabled), lambda: torch.set_grad_enabled(was_enabled)
    )


def preserve_tensor_attributes(root: nn.Module) -> UndoEntry:
    """On exit, restore the attributes of each module that gained a tensor, such as a lazy cache."""
    snapshots = [
        [(t, t.copy()) for t in (vars(m), compat.get_buffer_table(m))] for m in root.modules()
    ]

    def has_new_tensor(table: dict[str, Any], snapshot: dict[str, Any]) -> bool:
        return any(isinstance(v, Tensor) and v is not snapshot.get(k) for k, v in table.items())

    def restore_attributes() -> None:
        for tables in snapshots:
            for table, snapshot in tables if any(has_new_tensor(*pair) for pair in tables) else ():
                table.update(snapshot)
                for name in table.keys() - snapshot.keys():
                    del table[name]

    return UndoEntry(lambda: None, restore_attributes)


def pause_garbage_collection() -> UndoEntry:
    """Disable garbage collection, which allocating many long-lived objects would trigger often."""
    return UndoEntry(gc.disable, gc.enable if gc.isenabled() else gc.disable)


@contextmanager
def disable_inference_mode() -> Iterator[None]:
    """Disable any enclosing `torch.inference_mode()`, so that new tensors support autograd."""
    mode = torch.inference_mode(False)

    def exit_mode() -> None:
        with suppress(AttributeError):  # The mode was never entered.
            mode.__exit__(None, None, None)

    with (
        UndoEntry(mode.__enter__, exit_mode) if torch.is_inference_mode_enabled() else nullcontext()
    ):
        yield


def preserve_rng_state(device: torch.device | None = None) -> UndoEntry:
    """On exit, restore the RNG state of the CPU and of all accelerators of `device`'s type."""
    cpu_state = torch.get_rng_state()
    backend: Any = device and device.type != "cpu" and torch.get_device_module(device)
    device_states = (
        [backend.get_rng_state(i) for i in range(backend.device_count())] if backend else []
    )

    def restore_rng_state() -> None:
        torch.set_rng_state(cpu_state)
        for i, state in enumerate(device_states):
            backend.set_rng_state(state, i)

    return UndoEntry(lambda: None, restore_rng_state)


def override_setting(target: object, name: str, value: Any) -> UndoEntry:
    """Temporarily set an attribute with `setattr`, which torch's global flags require."""
    previous_value = getattr(target, name)
    return UndoEntry(
        lambda: setattr(target, name, value), lambda: setattr(target, name, previous_value)
    )


def force_eager_mode() -> AbstractContextManager:
    """Run compiled code eagerly, since a compiled graph ignores hooks added after it was built."""
    # `torch.compiler.set_stance` is equivalent, but its `with` blocks must not overlap.
    stance = compat.get_eager_stance_setting()
    return patch_attribute(*stance) if stance else nullcontext()


@contextmanager
def use_eval_mode(root: nn.Module) -> Iterator[None]:
    """Run in eval mode without gradients, then restore the mode of every submodule."""
    with ExitStack() as stack:
        for module in root.modules():
            if module.training:
                stack.enter_context(patch_attribute(module, "training", False))
        with set_grad_mode(False), force_eager_mode():
            yield


class StopPass(Exception):
    """Raised by a hook to end a forward pass once all required activations have been recorded."""


def stop_pass(*_: Any) -> Any:
    raise StopPass
