"""`analysis_mode`: the context in which every analysis runs a model.

The model is in eval mode, `HookManager` hooks ignore its passes, autocast and TF32 are disabled,
and activations are unsharded on every rank. In float32 precision, 16-bit and quantized weights are
also upcast on use, and optimized kernels are replaced by their reference implementations.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from hookpatch.adapters.wrapper import ModelWrapper
from hookpatch.backends import reference_kernels, unsharding
from hookpatch.backends.quantization import upcast_quantized_layers
from hookpatch.backends.upcasting import TERM_COUNT, Upcasting
from hookpatch.hooks.state import (
    IS_INTERNAL_PASS,
    override_setting,
    patch_attribute,
    preserve_tensor_attributes,
    set_context_variable,
    use_eval_mode,
)
from hookpatch.hooks.undo_log import UndoEntry
from hookpatch.utils import compat
from hookpatch.utils.provenance import get_provenance, report_fallback

_PREPARED_MODULES: ContextVar[frozenset[tuple[nn.Module, bool]]] = ContextVar(
    "hookpatch_prepared", default=frozenset()
)
"""The `(module, is_native)` pairs that an enclosing `use_arithmetic` context has set up."""


def analysis_mode(wrapper: ModelWrapper) -> AbstractContextManager:
    """Return a context manager that runs `wrapper` in its configured `precision`."""
    if wrapper.precision == "native":
        get_provenance().precision = "native"
    if wrapper.split_failure_reason:
        report_fallback(wrapper.split_failure_reason)
    return use_arithmetic(wrapper, wrapper.term_count)


@contextmanager
def use_arithmetic(wrapper: ModelWrapper, term_count: int | None) -> Iterator[None]:
    """Run `wrapper` for an analysis, with `term_count` as the value of `TERM_COUNT`."""
    key = wrapper.module, term_count is None
    with (
        set_context_variable(IS_INTERNAL_PASS, True),
        set_context_variable(TERM_COUNT, term_count),
        ExitStack() as stack,
    ):
        stack.enter_context(use_eval_mode(wrapper.module))
        if key not in _PREPARED_MODULES.get():
            stack.enter_context(
                set_context_variable(_PREPARED_MODULES, _PREPARED_MODULES.get() | {key})
            )
            for patch in _iter_patches(wrapper, is_native=term_count is None):
                stack.enter_context(patch)
        yield


def _iter_patches(wrapper: ModelWrapper, is_native: bool) -> Iterator[AbstractContextManager]:
    """Yield the temporary patches in order. Enter each one before requesting the next."""
    module = wrapper.module
    yield from (override_setting(*switch) for switch in compat.iter_tf32_disabling_settings())
    yield from _disable_autocast(wrapper.device.type, also_in_model=not is_native)
    if wrapper.has_16_bit_weights:
        yield from reference_kernels.use_dense_attention(wrapper.base_model)
    if not is_native:
        yield from reference_kernels.disable_hub_kernels(module)
    if not is_native and wrapper.has_16_bit_weights:
        yield from reference_kernels.use_reference_experts(module)
        yield from _upcast_half_weights(module)
    # The unsharding mode is entered after `Upcasting`, so `Upcasting` sees only local shards.
    if wrapper.rank_group:
        yield from unsharding.disable_fsdp_hooks(module)
        yield from unsharding.unshard_activations(module)
    if not is_native:
        yield from upcast_quantized_layers(module, wrapper.weight_dtype)


def _upcast_half_weights(module: nn.Module) -> Iterator[AbstractContextManager]:
    yield preserve_tensor_attributes(module)
    # A recurrent layer rejects an input whose dtype differs from that of its weights.
    recurrent_layers = (
        submodule for submodule in module.modules() if isinstance(submodule, nn.RNNBase)
    )
    yield from (
        patch_attribute(layer, "check_input", lambda *_: None) for layer in recurrent_layers
    )
    mode = Upcasting()
    saved_tensor_hooks = torch.autograd.graph.saved_tensors_hooks(
        mode.pack_saved_tensor, mode.unpack_saved_tensor
    )
    yield UndoEntry(
        saved_tensor_hooks.__enter__,
        functools.partial(compat.exit_saved_tensors_hooks, saved_tensor_hooks),
    )
    yield mode


def _disable_autocast(device_type: str, also_in_model: bool) -> Iterator[UndoEntry]:
    """Disable autocast. With `also_in_model`, the model's own code cannot re-enable it."""
    set_enabled: Any = torch.set_autocast_enabled
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        yield UndoEntry(
            lambda: set_enabled(device_type, False), lambda: set_enabled(device_type, True)
        )
    thread_id = threading.get_ident()

    def set_autocast_unless_analysis_thread(*arguments: Any) -> None:
        *device_types, is_enabled = arguments
        set_enabled(*device_types, is_enabled and threading.get_ident() != thread_id)

    if also_in_model:
        yield patch_attribute(torch, "set_autocast_enabled", set_autocast_unless_analysis_thread)
