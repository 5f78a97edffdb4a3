"""Reverts changes to a model or the process, even if Ctrl-C interrupts the cleanup code.

A `with` block is not sufficient: `KeyboardInterrupt` can be raised just after a change is applied,
or just before `__exit__` reverts it. So each `UndoEntry` is recorded in an `UndoLog` before it is
applied, and the owner of the log finally reverts every entry that remains.
"""

import functools
import weakref
from collections.abc import Callable, Hashable
from contextvars import ContextVar, copy_context
from typing import Any

import torch

from hookpatch.utils import compat
from hookpatch.utils.provenance import get_provenance, use_provenance

_active_undo_log: ContextVar[UndoLog | None] = ContextVar("hookpatch_journal", default=None)


class UndoEntry:
    """A context manager that calls `apply` on entry and `undo` on exit.

    `undo` must be idempotent, and safe to call if `apply` did not finish.
    """

    def __init__(self, apply: Callable[[], Any], undo: Callable[[], Any]) -> None:
        self._apply = apply
        self._undo = undo
        self._active_entries: dict[UndoEntry, None] = {}

    def __enter__(self) -> None:
        if undo_log := _active_undo_log.get():
            self._active_entries = undo_log.entries
        self._active_entries[self] = None
        self._apply()

    def __exit__(self, *_: object) -> None:
        if self in self._active_entries:
            self._undo()
            self._active_entries.pop(self, None)


class UndoLog:
    """Records the active `UndoEntry` objects, oldest first."""

    def __init__(self) -> None:
        self.entries: dict[UndoEntry, None] = {}
        self._function_mode_count = compat.get_function_mode_count()
        outer_log = _active_undo_log.get()
        self.cache: dict[Hashable, Any] = outer_log.cache if outer_log else {}
        """The results memoized by `cache_per_call`. Nested public calls share them."""

    def run_function[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` in a copy of the `contextvars` context, and log its changes here."""
        context = copy_context()
        context.run(_active_undo_log.set, self)
        return context.run(function)

    def revert_changes(self) -> None:
        """Undo every logged change, newest first."""
        for entry in reversed(list(self.entries)):
            entry.__exit__()
        while compat.get_function_mode_count() > self._function_mode_count:
            compat.pop_function_mode()


def restore_state_on_error[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorate a public function, so that its changes are reverted on any exception.

    The decorator also activates the `Provenance` that the results of the call share.
    """

    def run_with_provenance(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with use_provenance(get_provenance()):
            return function(*args, **kwargs)

    @functools.wraps(function)
    def run_with_undo_log(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        undo_log = UndoLog()
        was_grad_enabled = torch.is_grad_enabled()
        try:
            return undo_log.run_function(lambda: run_with_provenance(*args, **kwargs))
        except BaseException:
            # A normal return has exited every `with` block, so only an exception needs a revert.
            undo_log.revert_changes()
            torch.set_grad_enabled(was_grad_enabled)
            raise

    return run_with_undo_log


def cache_per_call[Key: Hashable, Result](
    function: Callable[[Key], Result],
) -> Callable[[Key], Result]:
    """Memoize `function` by its argument for the duration of one public call."""

    @functools.wraps(function)
    def get_cached_result(key: Key) -> Result:
        cache = undo_log.cache if (undo_log := _active_undo_log.get()) else {}
        if (function, key) not in cache:
            cache[function, key] = function(key)
        return cache[function, key]

    return get_cached_result


class reliable_exit:
    """Decorates `__exit__`, so that `close()` runs even if Ctrl-C arrives before its first line.

    A `with` statement looks up `__exit__` before entering, and releases it however the block ends.
    A finalizer on that bound method calls `close`, which must therefore be idempotent.
    """

    def __init__(self, method: Callable) -> None:
        self.method = method

    def __get__(self, instance: Any, owner: type) -> Callable:
        if instance is None:
            return self.method
        bound_method = functools.partial(self.method, instance)
        # If it is already open, the lookup comes from a debugger or similar, not from `with`.
        if not instance.is_open:
            weakref.finalize(bound_method, instance.close)
        return bound_method
