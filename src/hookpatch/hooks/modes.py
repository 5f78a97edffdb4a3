"""The base class of hookpatch's torch function modes, which restores torch's mode stack on exit."""

import contextlib
from collections.abc import Callable
from traceback import walk_tb
from types import TracebackType
from typing import Any

from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from hookpatch.hooks.tensors import find_first_tensor
from hookpatch.utils import compat


class FunctionMode(TorchFunctionMode):
    """A `TorchFunctionMode` that cannot remain active after Ctrl-C.

    While a mode handles a call, torch pops it from the mode stack, and a generator pushes it back.
    Ctrl-C can leave that generator suspended. Torch's `__exit__` then pops the wrong mode, and the
    generator pushes this mode when it is garbage-collected, after the `with` block has ended.
    """

    def __exit__(self, error_type: Any, error: Any, traceback: TracebackType | None) -> None:
        _close_suspended_generators(traceback)
        compat.remove_function_mode(self)


def hide_from_modes(function: Callable, name: str) -> Callable:
    """Wrap `function` as one torch function called `name`. Modes do not see the calls inside it."""

    def dispatch_call(*args: Any, **kwargs: Any) -> Any:
        tensors = (find_first_tensor((args, kwargs)),)
        if has_torch_function(tensors):
            return handle_torch_function(dispatch_call, tensors, *args, **kwargs)
        return function(*args, **kwargs)

    dispatch_call.__name__ = name
    return dispatch_call


def _close_suspended_generators(traceback: TracebackType | None) -> None:
    """Close each `@contextmanager` generator that was interrupted inside `contextlib` itself."""
    for frame, _ in walk_tb(traceback):
        if frame.f_globals is vars(contextlib):
            manager = frame.f_locals.get("self")
            if generator := getattr(manager, "gen", None):
                generator.close()
