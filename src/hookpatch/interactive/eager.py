"""Runs a `HookManager`'s model eagerly, since a compiled graph ignores hooks that are added later.

Only the model's forward passes are affected, so the user's other functions still compile.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hookpatch.adapters.wrapper import ModelWrapper
from hookpatch.hooks.state import force_eager_mode, patch_attribute
from hookpatch.hooks.undo_log import UndoEntry
from hookpatch.utils import compat


def disable_compilation(wrapper: ModelWrapper) -> Iterator[UndoEntry]:
    """Yield undo entries that make calls of the model, or of its base model, run eagerly."""
    if not compat.get_eager_stance_setting():
        return
    entry_modules = [wrapper.module, wrapper.base_model]
    if wrapper.is_encoder_decoder:
        entry_modules += [wrapper.base_model.get_encoder(), wrapper.base_model.get_decoder()]
    elif wrapper.is_transformers_model:
        entry_modules.append(wrapper.base_model.base_model)
    for module in dict.fromkeys(entry_modules):
        yield patch_attribute(module, compat.COMPILED_CALL, None)
        # A compiled caller guards on `forward`, so replacing it discards that caller's graph.
        for name in ("forward", compat.CALL_WITH_HOOKS):
            yield patch_attribute(module, name, _wrap_in_eager_mode(getattr(module, name)))


def _wrap_in_eager_mode(function: Callable) -> Callable:
    @functools.wraps(function)
    def run_eagerly(*args: Any, **kwargs: Any) -> Any:
        with force_eager_mode():
            return function(*args, **kwargs)

    return torch.compiler.disable(run_eagerly)
