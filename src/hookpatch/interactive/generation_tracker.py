"""Tracks forward passes, and classifies each as a new prompt or as the next decode step.

The classification never relies on shapes. In `generate`, a call to `prepare_inputs_for_generation`
marks each step. In a user's decoding loop, a pass continues the previous one if it receives the
same KV cache object that the previous pass returned.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeGuard

from torch import Tensor, nn
lazy from transformers import StoppingCriteriaList

from hookpatch.adapters.decoding import find_irregular_setting, get_config_settings
from hookpatch.adapters.wrapper import INPUT_IDS, find_cache
from hookpatch.errors import InputError
from hookpatch.hooks.state import (
    IS_INTERNAL_PASS,
    attach_forward_hook,
    attach_pre_hook,
    patch_attribute,
)
from hookpatch.hooks.tensors import find_input_tensor, get_forward_parameter_names
from hookpatch.interactive.decode_state import DecodeState
from hookpatch.model import PADDING_MASK, Model
from hookpatch.utils import compat

_UNKNOWN_CACHE_REASON = (
    "the pass was given a cache that the last pass did not return, so its tokens may be a new "
    "prompt or may be generated. Keep to one cache, or open a HookManager for each prompt"
)
_UNKNOWN_CACHE_LENGTH_REASON = (
    "the pass was given a cache that does not say how many tokens it holds. Run the whole prompt "
    "inside the `with` block"
)


class _GenerationStep(NamedTuple):
    """The inputs that `generate` has prepared for its next forward pass."""

    ids: Tensor
    """The ids of all tokens so far, including those in the KV cache."""
    mask: Tensor | None
    is_first: bool


class GenerationTracker:
    """Keeps `decode_states[in_decoder]` up to date. A state is None for non-token inputs.

    `on_pass` is called before each forward pass. It receives the arguments by name if the root
    module was called, and otherwise None. `on_prompt` is called when a new prompt begins.
    """

    def __init__(
        self,
        model: Model,
        stack: ExitStack,
        on_pass: Callable[[dict[str, Any] | None], None],
        on_prompt: Callable[[], None],
    ) -> None:
        self.encoder = model.encoder
        self.wrapper = model.wrapper
        self.on_pass = on_pass
        self.on_prompt = on_prompt
        self.decode_states: dict[bool, DecodeState | None] = {False: None, True: None}
        self.is_auxiliary_pass = False
        """Whether `generate` runs this pass for another purpose, such as language detection."""
        self._generation_settings: dict[str, Any] | None = None
        self._step: _GenerationStep | None = None
        self._outermost_module: nn.Module | None = None
        self._last_cache: Callable[[], Any] = lambda: None
        self._attach_hooks(stack)

    def _attach_hooks(self, stack: ExitStack) -> None:
        wrapper = self.wrapper
        core = self.wrapper.base_model
        entry_modules = [wrapper.module, core]
        if wrapper.is_encoder_decoder:
            for in_decoder, stack_module in (
                (False, core.get_encoder()),
                (True, core.get_decoder()),
            ):
                begin_hook = functools.partial(self._begin_pass, in_decoder)
                stack.enter_context(
                    attach_pre_hook(stack_module, _skip_internal_passes(begin_hook), prepend=True)
                )
            stack.enter_context(
                attach_forward_hook(core.get_decoder(), _skip_internal_passes(self._record_cache))
            )
        elif wrapper.is_transformers_model:
            entry_modules.append(core.base_model)  # The model may be called without its head.
        for entry_module in dict.fromkeys(entry_modules):
            stack.enter_context(
                attach_pre_hook(
                    entry_module, _skip_internal_passes(self._enter_module), prepend=True
                )
            )
            stack.enter_context(
                attach_forward_hook(
                    entry_module, _skip_internal_passes(self._exit_module), always_call=True
                )
            )
        if wrapper.can_generate:
            generate = self._wrap_generate(core.generate)
            prepare = core.prepare_inputs_for_generation
            stack.enter_context(patch_attribute(core, "generate", generate))
            stack.enter_context(
                patch_attribute(core, prepare.__name__, self._wrap_prepare_inputs(prepare))
            )

    def _enter_module(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if self._outermost_module in (None, module):
            self._outermost_module = module
            self.on_pass(
                _bind_arguments(module, args, kwargs) if module is self.wrapper.module else None
            )
            if not self.wrapper.is_encoder_decoder:
                self._begin_pass(False, module, args, kwargs)

    def _exit_module(self, module: nn.Module, args: tuple, output: Any) -> None:
        if self._outermost_module is module:
            self._outermost_module = None
            self._record_cache(module, args, output)

    def _record_cache(self, module: nn.Module, args: tuple, output: Any) -> None:
        items = output.values() if isinstance(output, Mapping) else output
        for item in items if isinstance(output, Mapping | tuple) else ():
            if compat.is_cache(item):
                self._last_cache = weakref.ref(item)

    def _wrap_generate(self, generate: Callable) -> Callable:
        @functools.wraps(generate)
        def run_tracked_generate(*args: Any, **kwargs: Any) -> Any:
            if IS_INTERNAL_PASS.get():
                return generate(*args, **kwargs)
            generation_config = args[1] if len(args) > 1 else kwargs.get("generation_config")
            settings = (
                get_config_settings(self.wrapper.base_model.generation_config)
                | get_config_settings(generation_config)
                | kwargs
            )
            if name := find_irregular_setting(settings):
                raise InputError(
                    f"A HookManager cannot follow positions under {name}; leave it out."
                )
            self._generation_settings = settings
            self.decode_states = {False: None, True: None}
            self.on_pass(None)
            try:
                with patch_attribute(
                    StoppingCriteriaList, "__call__", self._wrap_stopping_criteria()
                ):
                    return generate(*args, **kwargs)
            finally:
                self._generation_settings = None
                self._step = None
                self.is_auxiliary_pass = False

        return run_tracked_generate

    def _wrap_stopping_criteria(self) -> Callable:
        """Return a `StoppingCriteriaList.__call__` that records which rows have stopped."""
        check_criteria = StoppingCriteriaList.__call__

        def check_and_record(criteria: Any, input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            is_done = check_criteria(criteria, input_ids, *args, **kwargs)
            decode_state = self.decode_states[self.wrapper.is_encoder_decoder]
            if (
                decode_state
                and not decode_state.uses_beam_search
                and is_done.shape == (decode_state.row_count,)
            ):
                decode_state.stop_rows(is_done.cpu().numpy())
            return is_done

        return check_and_record

    def _wrap_prepare_inputs(self, prepare: Callable) -> Callable:
        @functools.wraps(prepare)  # `generate` reads its signature.
        def prepare_and_record(input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not IS_INTERNAL_PASS.get():
                prefix = "decoder_" if self.wrapper.is_encoder_decoder else ""
                mask = kwargs.get(prefix + "attention_mask")
                self._step = _GenerationStep(input_ids, mask, compat.is_first_step(kwargs))
            return prepare(input_ids, *args, **kwargs)

        return prepare_and_record

    def _begin_pass(self, in_decoder: bool, module: nn.Module, args: tuple, kwargs: dict) -> None:
        ids = kwargs.get(INPUT_IDS, find_input_tensor(module, args, kwargs))
        ids = ids if _is_matrix(ids) and not ids.is_floating_point() else None
        arguments = _bind_arguments(module, args, kwargs)
        tokens = arguments.get("inputs_embeds") if ids is None else ids
        self.is_auxiliary_pass = False
        if tokens is None:
            return self._start_prompt(in_decoder, None)
        mask = arguments.get("attention_mask", None if in_decoder else PADDING_MASK.get())
        mask = mask if _is_matrix(mask) else None
        cache = find_cache(arguments)
        (row_count, width) = tokens.shape[:2]
        start = _get_cache_length(cache)
        if mask is not None and start is not None and not mask[:, start + width :].any():
            mask = mask[:, : start + width]  # A static cache's mask covers its unused slots too.
        if mask is not None and mask.shape[1] > width:
            start = mask.shape[1] - width
        new_state = DecodeState(
            self.encoder, row_count, start or 0, (start or 0) + width, None if start else ids, mask
        )
        new_state.unknown_position_reason = _UNKNOWN_CACHE_LENGTH_REASON if start is None else None
        if self._generation_settings is not None and in_decoder == self.wrapper.is_encoder_decoder:
            return self._track_generate_step(in_decoder, new_state, self._generation_settings)
        return self._track_manual_step(in_decoder, new_state, cache)

    def _track_generate_step(
        self, in_decoder: bool, new_state: DecodeState, settings: dict[str, Any]
    ) -> None:
        decode_state = self.decode_states[in_decoder]
        step = self._step
        self._step = None
        if step is None:
            if decode_state is not None:
                raise InputError(
                    "generate() ran the model between two of its steps, and a HookManager cannot "
                    "determine the token positions of that pass."
                )
            self.is_auxiliary_pass = True
        elif decode_state is None or step.is_first:
            new_state.is_generating = True
            new_state.uses_beam_search = (settings.get("num_beams") or 1) > 1
            rows_per_prompt = max(
                settings.get(name) or 1 for name in ("num_beams", "num_return_sequences")
            )
            new_state.rows_per_prompt = (
                rows_per_prompt if new_state.row_count % rows_per_prompt == 0 else 1
            )
            new_state.ids = step.ids if step.ids.shape[1] == new_state.end else new_state.ids
            new_state.mask = step.mask if _is_matrix(step.mask) else new_state.mask
            self._start_prompt(in_decoder, new_state)
        else:
            decode_state.start = decode_state.end + 1 - new_state.width
            decode_state.end = decode_state.end + 1

    def _track_manual_step(self, in_decoder: bool, new_state: DecodeState, cache: Any) -> None:
        decode_state = self.decode_states[in_decoder]
        if decode_state and cache is not None and decode_state.row_count == new_state.row_count:
            start = decode_state.end if new_state.unknown_position_reason else new_state.start
            if start >= decode_state.prompt_width and cache is self._last_cache():
                decode_state.start = start
                decode_state.end = start + new_state.width
                return
            if start >= decode_state.prompt_width:
                new_state.unknown_position_reason = _UNKNOWN_CACHE_REASON
        self._start_prompt(in_decoder, new_state)

    def _start_prompt(self, in_decoder: bool, decode_state: DecodeState | None) -> None:
        self.decode_states[in_decoder] = decode_state
        if not in_decoder:
            self.on_prompt()


def _skip_internal_passes(action: Callable[..., None]) -> Callable[..., None]:
    return lambda *args: None if IS_INTERNAL_PASS.get() else action(*args)


def _bind_arguments(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(get_forward_parameter_names(module)[1:], args, strict=False)) | kwargs


def _is_matrix(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.ndim == 2


def _get_cache_length(cache: Any) -> int | None:
    """Return the number of tokens in `cache`, or None if it is non-empty but has no length."""
    if cache is None:
        return 0
    try:
        return int(cache.get_seq_length())
    except AttributeError, ValueError:  # The cache stores no keys, as in a recurrent model.
        has_state = getattr(cache, "has_previous_state", True)
        return None if (has_state() if callable(has_state) else has_state) else 0
