"""`HookManager`: caches and patches activations for the duration of a `with` block."""

import functools
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from hookpatch.backends.unsharding import unshard_tensor_parallel
from hookpatch.errors import HookpatchError, InputError, SiteError
from hookpatch.hooks.edits import (
    PERSISTENT_EDITS,
    FunctionValue,
    Patch,
    PersistentEdit,
    apply_writes,
    is_mask_value,
    select_layer_value,
    validate_patch,
)
from hookpatch.hooks.hook_points import Hooks
from hookpatch.hooks.paths import (
    expand_glob,
    get_modules_by_path,
    get_shared_module_error,
    parse_site,
)
from hookpatch.hooks.resolved_sites import ResolvedSite, get_base_sites, get_module_hook_point
from hookpatch.hooks.sites import Site
from hookpatch.hooks.state import (
    IS_INTERNAL_PASS,
    attach_forward_hook,
    hide_changes_from_copies,
    register_entry,
)
from hookpatch.hooks.tensors import convert_to_tensor, iter_tensors
from hookpatch.hooks.token_selection import TokenSelection, from_user_shape, to_user_shape
from hookpatch.hooks.undo_log import UndoLog, reliable_exit
from hookpatch.interactive.cache import ActivationChunk, Cache, Recording
from hookpatch.interactive.decode_state import DecodeState
from hookpatch.interactive.eager import disable_compilation
from hookpatch.interactive.generation_tracker import GenerationTracker
from hookpatch.interactive.latents import SharedLatents
from hookpatch.interactive.paths import PathTracer
from hookpatch.model import ModelLike, wrap


@dataclass
class _HookRequest:
    """One site passed to `cache` or `patch`, and whether its hook has fired."""

    site: Site
    fired: bool = False
    persistent_edits: list[PersistentEdit] = field(default_factory=list)
    """The same patch as persistent edits, which analyses inside the `with` block apply."""
    multi_output_sites: set[Site] = field(default_factory=set)
    """The patched sites whose module returned several tensors. Only the first was patched."""

    @property
    def is_unused(self) -> bool:
        return not (self.fired or any(edit.fired for edit in self.persistent_edits))


class HookManager:
    """Reads and edits activations of any `nn.Module` in a `with` block, then restores the module.

    Example:
        >>> model = hp.wrap("gpt2")
        >>> with hp.HookManager(model) as hooks:
        ...     hooks.patch(hp.Site("head", 9, head=9), 0)
        ...     cache = hooks.cache("resid_post")
        ...     logits = model("Hello there").logits
        >>> cache["resid_post", 3].shape
        torch.Size([1, 3, 768])

    Reads and edits at one site apply in the order that they were registered. An analysis inside the
    block runs the model with these edits, and does not fill any cache. A site whose hook never
    fired raises `SiteError` at the end of the block.
    """

    def __init__(self, model: ModelLike) -> None:
        self.model = wrap(model)
        self._hooks: Hooks | None = None
        self._undo_log = UndoLog()

    @property
    def is_open(self) -> bool:
        return self._hooks is not None

    def __enter__(self) -> Self:
        if self.is_open:
            raise HookpatchError("This HookManager is already in use; create a new one.")
        self._modules = get_modules_by_path(self.model.module)
        self._undo_log = UndoLog()
        self._requests: list[_HookRequest] = []
        self._uses_scores = False
        self._recordings: list[Recording] = []
        self._path_tracer = paths = PathTracer(self.model)
        self._hooks = hooks = Hooks()
        self._latents = latents = SharedLatents(hooks)
        hooks.callback(latents.clear_cache)
        on_pass = functools.partial(_begin_pass, hooks, paths, latents)
        on_prompt = functools.partial(_clear_recordings, self._recordings)
        self._generation_tracker = self._undo_log.run_function(
            lambda: GenerationTracker(self.model, hooks, on_pass, on_prompt)
        )
        wrapper = self.model.wrapper
        for undo_entry in itertools.chain(
            unshard_tensor_parallel(wrapper.module),
            disable_compilation(wrapper),
            [hide_changes_from_copies()],
        ):
            self._enter_context(undo_entry)
        return self

    @reliable_exit
    def __exit__(self, error_type: type | None, *_: object) -> None:
        self.close()
        if error_type is not None:
            return
        if unfired_sites := [repr(request.site) for request in self._requests if request.is_unused]:
            raise SiteError(
                f"{', '.join(unfired_sites)} never fired. The model was not run in the `with` "
                "block, does not call that module, or generated no token there."
            )
        for request in self._requests:
            for site in request.multi_output_sites:
                self._path_tracer.validate_first_output_used(site)

    def close(self) -> None:
        """Remove all hooks from the model, as exiting the `with` block does."""
        if self._hooks is not None:
            self._hooks.close()
        self._undo_log.revert_changes()
        self._hooks = None

    def cache(self, *sites: Site | str, detach: bool = True) -> Cache:
        """Return a mapping that is filled with the activations at `sites` as the model runs.

        With `detach=False`, the cached tensors are the ones that the model continues with. So
        gradients can be taken with respect to them, or to a stack of all layers.
        """
        cache = Cache()
        for key, request, resolved_by_site in [(key, *self._resolve_sites(key)) for key in sites]:
            self._add_request(request)
            for site, resolved_sites in resolved_by_site.items():
                recordings = [Recording(site, resolved_site) for resolved_site in resolved_sites]
                self._recordings += recordings
                for resolved_site, recording in zip(resolved_sites, recordings, strict=True):
                    self._add_hook(
                        request,
                        resolved_site,
                        functools.partial(self._record_activation, recording, detach),
                    )
                is_glob_match = site != request.site
                name = key if not is_glob_match else site.path if isinstance(key, str) else site
                cache.add_recordings(name or site, site, recordings)
        return cache

    def patch(self, site: Site | str, value: Patch) -> None:
        """Replace the activation at `site` with `value`: a tensor, a number, or a function of it.

        Edits are out of place and differentiable. A tensor is broadcast to the site's shape. For a
        site kind without a `layer`, it may have an additional leading axis that indexes layers.
        """
        validate_patch(value)
        value = convert_to_tensor(value) if isinstance(value, np.ndarray) else value
        request, resolved_by_site = self._resolve_sites(site)
        # The key bias is applied before the scores. To preserve the registration order, it is used
        # only if no earlier request hooks the scores.
        is_for_all_heads = request.site.kind == "attn_scores" and request.site.head is None
        uses_key_bias = is_for_all_heads and is_mask_value(value) and not self._uses_scores
        self._add_request(request, uses_key_bias)
        for matched_site, resolved_sites in resolved_by_site.items():
            request.persistent_edits.append(PersistentEdit(self.model.module, matched_site, value))
            self._enter_context(register_entry(PERSISTENT_EDITS, request.persistent_edits[-1]))
            if matched_site.path and not matched_site.input and matched_site.output is None:
                output_hook = functools.partial(_record_multiple_outputs, request, matched_site)
                self._enter_context(
                    attach_forward_hook(self._modules[matched_site.path], output_hook)
                )
            for i, resolved_site in enumerate(resolved_sites):
                layer_index_and_count = (
                    (i, len(resolved_sites))
                    if matched_site.kind and matched_site.layer is None
                    else None
                )
                resolved_site = (
                    resolved_site.key_bias
                    if uses_key_bias and resolved_site.key_bias
                    else resolved_site
                )
                self._add_hook(
                    request,
                    resolved_site,
                    functools.partial(
                        self._write_activation, matched_site, value, layer_index_and_count
                    ),
                )

    def _add_request(self, request: _HookRequest, uses_key_bias: bool = False) -> None:
        self._requests.append(request)
        self._uses_scores |= request.site.kind == "attn_scores" and not uses_key_bias

    def _get_open_hooks(self) -> Hooks:
        if self._hooks is None:
            raise HookpatchError("Use it in a block: `with hp.HookManager(model) as hooks:`.")
        return self._hooks

    def _enter_context(self, undo_entry: AbstractContextManager) -> None:
        self._undo_log.run_function(lambda: self._get_open_hooks().enter_context(undo_entry))

    def _resolve_sites(
        self, key: Site | str
    ) -> tuple[_HookRequest, dict[Site, list[ResolvedSite]]]:
        """Return a request for `key`, and the resolved sites of each match. No hook is attached."""
        self._get_open_hooks()
        site = parse_site(key, self._modules)
        if site.kind is None:
            sites = expand_glob(site, self._modules)
            return _HookRequest(site), {
                matched_site: [self._resolve_path_site(matched_site)] for matched_site in sites
            }
        # Skip verification: a manager uses no optimizations, and a training loop should not be
        # slowed by a trace in each step.
        resolved_sites = self.model.get_structure(verify=False).resolve_site(site)
        for resolved_site in resolved_sites:
            resolved_site.resolve_unit_indices(site)
        return _HookRequest(site), {site: get_base_sites(resolved_sites)}

    def _resolve_path_site(self, site: Site) -> ResolvedSite:
        module = self._modules[site.path or ""]
        wrapper = self.model.wrapper
        in_decoder = (
            wrapper.is_encoder_decoder and module not in wrapper.base_model.get_encoder().modules()
        )
        in_decoder &= bool(site.path) or not site.input
        if site.pos is not None:
            self._path_tracer.request_layout(site)
        return ResolvedSite(
            site, get_module_hook_point(site, module), call=site.call, in_decoder=in_decoder
        )

    def _add_hook(
        self,
        request: _HookRequest,
        resolved_site: ResolvedSite,
        action: Callable[..., Tensor | None],
    ) -> None:
        """Call `action(resolved_site, activation, call)` whenever `resolved_site` is reached.

        `action` returns the new activation, or None if it did not apply to this call.
        """
        hooks = self._get_open_hooks()
        path = resolved_site.site.path

        def apply_action(raw: Tensor) -> Tensor:
            if IS_INTERNAL_PASS.get():
                return raw
            call = 0 if path is None else hooks.call_counts[resolved_site.point] - 1
            is_repeated_call = call and path and resolved_site.call is None
            if is_repeated_call and (error := get_shared_module_error(path or "", self._modules)):
                raise error
            is_path_with_pos = path is not None and resolved_site.site.pos is not None
            effective_site = (
                self._path_tracer.resolve_layout(resolved_site, raw)
                if is_path_with_pos
                else resolved_site
            )
            activation = effective_site.read_activation(raw, self._get_row_count(effective_site))
            bound_action = functools.partial(action, effective_site, call=call)
            if request.site.basis is None:
                result = self._apply_with_all_keys(effective_site, activation, bound_action)
            else:
                result = self._latents.apply_in_basis(
                    request.site, effective_site, raw, activation, bound_action
                )
            request.fired |= result is not None
            new = (
                raw
                if result is None or result is activation
                else effective_site.to_raw_tensor(raw, result)
            )
            if request.site.basis is not None:
                self._latents.last_output = new
            return new

        self._undo_log.run_function(
            lambda: hooks.add_hook(resolved_site.point, apply_action, resolved_site.call)
        )

    def _get_decode_state(self, resolved_site: ResolvedSite) -> DecodeState | None:
        return self._generation_tracker.decode_states[resolved_site.in_decoder]

    def _get_row_count(self, resolved_site: ResolvedSite) -> int:
        decode_state = self._get_decode_state(resolved_site)
        row_count = decode_state.row_count if decode_state else self._path_tracer.example_count
        if row_count is None and resolved_site.tensor_layout == "flat":
            raise SiteError(
                f"{resolved_site.site!r} needs the whole model to be called, on tokens."
            )
        return row_count or 1

    def _apply_with_all_keys(
        self,
        resolved_site: ResolvedSite,
        activation: Tensor,
        action: Callable[[Tensor], Tensor | None],
    ) -> Tensor | None:
        """Call `action` on a pattern with one key for each token so far, whatever the KV cache has.

        A sliding-window cache lacks the earliest keys, and a static cache has unused final slots.
        """
        decode_state = self._get_decode_state(resolved_site)
        if (
            not resolved_site.has_key_axis
            or resolved_site.site.stack == "cross"
            or not decode_state
            or decode_state.end == activation.shape[-1]
        ):
            return action(activation)
        dropped_count = max(0, decode_state.end - activation.shape[-1])
        unused_count = max(0, activation.shape[-1] - decode_state.end)
        hidden_key_value = resolved_site.site.hidden_key_value
        full_pattern = pad(activation, (dropped_count, -unused_count), value=hidden_key_value)
        new = action(full_pattern)
        if new is None or new is full_pattern:
            return None if new is None else activation
        return pad(new, (-dropped_count, unused_count), value=hidden_key_value)

    def _get_position_indices(
        self, resolved_site: ResolvedSite, site: Site, activation: Tensor
    ) -> np.ndarray | None:
        """Return the indices of `site.pos` in `activation`, with -1 for positions outside it."""
        if site.pos is None:
            return None
        decode_state = self._get_decode_state(resolved_site)
        if decode_state is None and activation.ndim > 2:
            decode_state = DecodeState(self.model.encoder, len(activation), 0, activation.shape[1])
        if decode_state is None or not _has_position_axis(decode_state, resolved_site, activation):
            raise SiteError(
                f"{site!r}: its shape {tuple(activation.shape)} has no axis of positions."
            )
        columns = decode_state.resolve_columns(site.pos)
        first_column = decode_state.end - activation.shape[1]
        if (
            site.kind not in ("k", "v")
            and ((columns >= 0) & (columns < decode_state.first_computed_column)).any()
        ):
            raise InputError(
                f"{site!r} names one of the {decode_state.first_computed_column} tokens that "
                "came in a cache, which do not run again. Run the whole prompt inside the `with` "
                "block."
            )
        return np.maximum(columns - first_column, -1)

    def _get_key_indices(
        self, resolved_site: ResolvedSite, site: Site, activation: Tensor
    ) -> np.ndarray | None:
        """Return the indices of `site.key` along the last axis of an attention pattern."""
        if site.key is None:
            return None
        decode_state = self._get_decode_state(resolved_site.key_site) or DecodeState(
            self.model.encoder, len(activation), 0, activation.shape[-1]
        )
        # An encoder runs once for all the beams or samples of a prompt.
        return decode_state.resolve_columns(site.key).repeat(
            len(activation) // decode_state.row_count, axis=0
        )

    def _write_activation(
        self,
        site: Site,
        value: Any,
        layer_index_and_count: tuple | None,
        resolved_site: ResolvedSite,
        activation: Tensor,
        call: int,
    ) -> Tensor | None:
        if (site.pos, site.key) != (None, None) and self._generation_tracker.is_auxiliary_pass:
            return None
        columns = self._get_position_indices(resolved_site, site, activation)
        keys = self._get_key_indices(resolved_site, site, activation)
        if columns is not None:
            columns = columns[:, (columns >= 0).any(0)]
        if any(selection is not None and not selection.size for selection in (columns, keys)):
            return None
        decode_state = self._get_decode_state(resolved_site)

        def compute_new_value(old: Tensor) -> Any:
            if callable(value):
                return value(old)
            new = torch.as_tensor(value, dtype=old.dtype, device=old.device)
            new = (
                select_layer_value(new, old.ndim, site, *layer_index_and_count)
                if layer_index_and_count
                else new
            )
            is_per_prompt = (
                decode_state
                and new.ndim == old.ndim
                and len(new) * decode_state.rows_per_prompt == len(old)
            )
            # Repeat each prompt's value for all of its beams or samples.
            return (
                new.repeat_interleave(decode_state.rows_per_prompt, 0)
                if decode_state and is_per_prompt
                else new
            )

        selection = TokenSelection.from_site(site, resolved_site, activation, columns, keys)
        return apply_writes(
            activation, [(selection, FunctionValue(compute_new_value, site).apply_to_batch)]
        )

    def _record_activation(
        self,
        recording: Recording,
        detach: bool,
        resolved_site: ResolvedSite,
        activation: Tensor,
        call: int,
    ) -> Tensor | None:
        decode_state = self._get_decode_state(resolved_site)
        site = recording.site
        if self._generation_tracker.is_auxiliary_pass:
            return None
        if decode_state and decode_state.uses_beam_search:
            raise InputError("Beam search reorders rows, so its activations cannot be cached.")
        if call == (resolved_site.call or 0) and not (
            decode_state and decode_state.is_continuation and recording.chunks_by_call
        ):
            recording.chunks_by_call.clear()
        columns = self._get_position_indices(resolved_site, site, activation)
        slots = None
        if columns is not None:
            slots = np.flatnonzero((columns >= 0).any(0))
            if not len(slots):
                return None
            columns = columns[:, slots]
        elif decode_state and _has_position_axis(decode_state, resolved_site, activation):
            slots = np.arange(decode_state.end - activation.shape[1], decode_state.end)
        elif decode_state and decode_state.is_continuation:
            raise SiteError(f"{site!r} has no axis of positions to join generated tokens on.")
        if (
            keys := self._get_key_indices(resolved_site, site, activation)
        ) is not None and not keys.size:
            return None
        selection = TokenSelection.from_site(site, resolved_site, activation, columns, keys)
        values = selection.gather_values(activation.detach() if detach else activation)
        chunks = recording.chunks_by_call.setdefault(call, [])
        # Every decode step returns the cached keys again, so drop the chunks that it supersedes.
        while chunks and _is_chunk_superseded(slots, chunks[-1]):
            chunks.pop()
        chunk = ActivationChunk(values, slots, None if columns is None else columns >= 0)
        if decode_state and slots is not None:
            local_columns = np.arange(activation.shape[1]) if columns is None else columns
            absolute_columns = np.where(
                local_columns < 0, -1, local_columns + decode_state.end - activation.shape[1]
            )
            chunk = chunk.mask_padding(
                decode_state, np.broadcast_to(absolute_columns, values.shape[:2])
            )
        chunks.append(chunk)
        if detach:
            return activation
        user_tensor = to_user_shape(values, site)
        if (
            torch.is_grad_enabled()
            and user_tensor.is_floating_point()
            and not user_tensor.requires_grad
        ):
            user_tensor = user_tensor.detach().requires_grad_()  # The model's weights are frozen.
        chunks[-1] = chunks[-1]._replace(user_tensor=user_tensor)
        return apply_writes(
            activation, [(selection, lambda old: from_user_shape(user_tensor, site))]
        )


def _begin_pass(
    hooks: Hooks, paths: PathTracer, latents: SharedLatents, arguments: dict[str, Any] | None
) -> None:
    latents.clear_cache()
    if arguments is not None:
        paths.record_input(arguments)
    hooks.call_counts.clear()  # This must follow any trace, whose forward pass is counted too.


def _record_multiple_outputs(
    request: _HookRequest, site: Site, module: object, args: tuple, output: Any
) -> None:
    if len(list(iter_tensors(output))) > 1:
        request.multi_output_sites.add(site)


def _clear_recordings(recordings: list[Recording]) -> None:
    for recording in recordings:
        recording.chunks_by_call.clear()


def _is_chunk_superseded(slots: np.ndarray | None, earlier_chunk: ActivationChunk) -> bool:
    is_comparable = (
        earlier_chunk.valid is None and slots is not None and earlier_chunk.slots is not None
    )
    return is_comparable and slots[0] <= earlier_chunk.slots[0]  # type: ignore[index]


def _has_position_axis(
    decode_state: DecodeState, resolved_site: ResolvedSite, activation: Tensor
) -> bool:
    """Whether axis 1 of `activation` indexes the last columns of `decode_state`."""
    if activation.ndim < 2 or len(activation) != decode_state.row_count:
        return False
    if resolved_site.site.kind in ("k", "v"):
        return activation.shape[1] <= decode_state.end
    is_last_only = decode_state.is_generating and activation.ndim == 3 and activation.shape[1] == 1
    is_sequence = activation.ndim > 2 or not activation.is_floating_point()
    return is_sequence and (activation.shape[1] == decode_state.width or is_last_only)
