"""Hooks for q, k, v, scores and pattern, installed where transformers calls its attention function.

The model's own attention function still runs with the model's own mask, so read-only hooks leave
the output bitwise identical. Registering a new implementation would change how masks are built.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hookpatch.adapters.attention_call import Attention, AttentionLike
from hookpatch.hooks.state import patch_attribute, register_entry
from hookpatch.hooks.tensors import HookFunction
from hookpatch.utils import compat

type _Handlers = list[tuple[str, Callable]]
"""The `(part, handler)` pairs of one module, in registration order."""


@dataclass(frozen=True)
class AttentionPart:
    """A hook point in a module's attention: "q", "k", "v", "scores", "pattern" or "output".

    The part "key_bias" is added to the scores of all heads. It masks keys without materializing
    per-head scores.
    """

    module: nn.Module
    part: str

    def attach_hook(self, stack: ExitStack, hook_fn: HookFunction) -> None:
        stack.enter_context(_register_handler(self.module, self.part, hook_fn))


def reroute_attention(module: nn.Module, route: Callable[[Attention], AttentionLike]) -> Any:
    """Let `route` replace the `Attention` calls of `module`, after q, k and v are edited."""
    return _register_handler(module, "route", route)


_handlers: dict[object, tuple[nn.Module, str, Callable]] = {}
"""The `(module, part, handler)` of each active handler, in registration order."""


@contextmanager
def _register_handler(module: nn.Module, part: str, handler: Callable) -> Iterator[None]:
    with _install_dispatcher(), register_entry(_handlers, (module, part, handler)):
        yield


def _install_dispatcher() -> AbstractContextManager:
    """Return a context manager that routes transformers' attention calls to `_dispatch_call`."""
    interface = compat.get_attention_interface()
    if interface is None:  # No model can be using the interface.
        return nullcontext()
    current = interface.get_interface
    original = getattr(current, "undispatched", current)

    def get_interface(self: Any, name: str, default: Callable) -> Callable:
        return functools.partial(_dispatch_call, original(self, name, default), default)

    vars(get_interface)["undispatched"] = original
    return patch_attribute(interface, "get_interface", get_interface)


def _dispatch_call(function: Callable, eager: Callable, /, *args: Any, **kwargs: Any) -> Any:
    caller = args[0] if args else kwargs["module"]
    handlers = [entry[1:] for entry in list(_handlers.values()) if entry[0] is caller]
    if not handlers:
        return function(*args, **kwargs)

    parameter_names = ("module", "query", "key", "value", "attention_mask")
    module, q, k, v, mask = (
        *args[:5],
        *(kwargs.pop(name, None) for name in parameter_names[len(args) :]),
    )
    q, k, v = (_apply_handlers(handlers, *part) for part in zip("qkv", (q, k, v), strict=True))
    original_call = Attention(module, q, k, v, mask, args[5:], kwargs, function, eager)
    parts = {part for part, _ in handlers}
    if parts & {"scores", "key_bias", "pattern"}:
        original_call.validate_pattern()
    call = _apply_handlers(handlers, "route", original_call)
    if "scores" in parts:
        call = _edit_scores(call, handlers)
    elif "key_bias" in parts:
        call = _edit_key_bias(call, handlers)
    output, weights = call.compute_attention()
    if "pattern" in parts:
        old_pattern = call.read_matrix(Attention.compute_pattern, 0)
        new_pattern = _apply_handlers(handlers, "pattern", old_pattern, _build_constraint(call, 0))
        if new_pattern is not old_pattern:
            output = (
                output
                + call.replace_matrix(
                    new_pattern - old_pattern, 0, Attention.replace_pattern
                ).compute_attention()[0]
            )
            weights = None if weights is None else new_pattern
    return _apply_handlers(handlers, "output", output), weights


def _apply_handlers(handlers: _Handlers, part: str, value: Any, *constraint: HookFunction) -> Any:
    for name, handler in handlers:
        if name == part:
            value = handler(value, *constraint)
    return value


def _build_constraint(call: AttentionLike, hidden_key_value: float) -> HookFunction:
    """Return a function that resets an attention matrix to `hidden_key_value` at masked keys."""
    get_masked_keys = functools.cache(lambda: call.read_matrix(Attention.find_masked_keys, True))
    return lambda matrix: matrix.masked_fill(get_masked_keys(), hidden_key_value)


def _edit_key_bias(call: AttentionLike, handlers: _Handlers) -> AttentionLike:
    old_bias = call.read_matrix(Attention.compute_key_bias, -torch.inf)
    new_bias = _apply_handlers(handlers, "key_bias", old_bias)
    return (
        call
        if new_bias is old_bias
        else call.replace_matrix(new_bias, -torch.inf, Attention.apply_key_bias)
    )


def _edit_scores(call: AttentionLike, handlers: _Handlers) -> AttentionLike:
    scores = old_scores = call.read_matrix(Attention.compute_scores, -torch.inf)
    constraint = _build_constraint(call, -torch.inf)
    for part, handler in handlers:
        if part == "scores":
            scores = handler(scores, constraint)
        elif part == "key_bias":
            bias = call.read_matrix(Attention.compute_key_bias, -torch.inf)
            new_bias = handler(bias)
            scores = scores if new_bias is bias else scores + new_bias
    return (
        call
        if scores is old_scores
        else call.replace_matrix(scores, -torch.inf, Attention.replace_scores)
    )
