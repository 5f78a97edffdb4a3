"""`ModelStructure`: a model's traced structure, and its validated resolved sites."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from hookpatch.adapters.blocks import Block
from hookpatch.adapters.calibration import calibrate_arithmetic
from hookpatch.adapters.causality import has_equal_prefix_logits, is_causal
from hookpatch.adapters.footprint import Footprint
from hookpatch.adapters.layout import Layout
from hookpatch.adapters.output_sample import (
    compute_probe_sample,
    describe_library_state,
    is_same_sample,
)
from hookpatch.adapters.probe import PROBE_ROW_COUNT, build_probe_batch, use_probe_mode
from hookpatch.adapters.site_kinds import MissingComponentError, SiteResolver
from hookpatch.adapters.site_validation import validate_sites
from hookpatch.adapters.stacks import find_blocks
from hookpatch.adapters.trace import OPAQUE_KERNEL, Call, TraceNode, trace_forward_pass
from hookpatch.adapters.wrapper import (
    DECODER_INPUT_IDS,
    INPUT_IDS,
    RAW_INPUT,
    Batch,
    ModelWrapper,
    get_logits,
)
from hookpatch.backends.quantization import has_noisy_layers
from hookpatch.errors import InputError, SiteError
from hookpatch.hooks.hook_points import ModuleOutput, Operand
from hookpatch.hooks.paths import get_modules_by_path
from hookpatch.hooks.resolved_sites import ResolvedSite, apply_basis
from hookpatch.hooks.sites import Site, Stack
from hookpatch.hooks.tensors import get_forward_parameter_names
from hookpatch.hooks.undo_log import restore_state_on_error
from hookpatch.utils import compat


class ModelStructure:
    """The structure of a model, inferred by tracing it on `example`, a batch of size 1."""

    @restore_state_on_error
    def __init__(self, wrapper: ModelWrapper, layout: Layout, example: Batch) -> None:
        self.wrapper = wrapper
        self.layout = layout
        self.example = example
        self.modules = get_modules_by_path(wrapper.module)
        self._resolved_sites: dict[
            tuple[str, str | None], dict[int | None, ResolvedSite | SiteError]
        ] = {}
        self._stacks: dict[str | None, list[Block]] = {}
        batch = {
            key: value.to(wrapper.device) if isinstance(value, Tensor) else value
            for key, value in build_probe_batch(wrapper, example).items()
        }
        inputs = [v for key, v in batch.items() if isinstance(v, Tensor) and "mask" not in key]
        outputs = []
        with use_probe_mode(wrapper):
            self.trace = trace_forward_pass(
                wrapper.module, inputs, lambda: outputs.append(wrapper(batch))
            )
        logits = get_logits(outputs[0])
        self.logits_shape = tuple(logits.shape)
        self.has_head = not (wrapper.is_transformers_model and _is_missing_logits(outputs[0]))
        self._has_equal_prefix_logits = has_equal_prefix_logits(logits)
        self.is_known_deterministic = False
        """True once two runs on the same input have been verified to match."""
        _validate_batch_first(self.trace.root)
        self.has_routers = any(node.function == "topk" for node in self.trace.nodes)
        self.has_noisy_layers = has_noisy_layers(wrapper.module, wrapper.weight_dtype)
        """Whether some quantized layers cannot be dequantized, and so round in any precision."""
        self.tolerance = calibrate_arithmetic(
            wrapper,
            batch,
            logits,
            has_routers=self.has_routers,
            has_noisy_layers=self.has_noisy_layers,
        )
        """The maximum difference between two correct runs of an analysis."""
        self._output_sample = compute_probe_sample(wrapper, example)
        self._library_state = describe_library_state(wrapper)

    def is_current(self) -> bool:
        """Whether the model still produces the same outputs as when it was traced."""
        state = describe_library_state(self.wrapper)
        # The ranks of a sharded model must all take the same branch.
        if state is not None and state == self._library_state and not self.wrapper.rank_group:
            return True
        try:
            sample = compute_probe_sample(self.wrapper, self.example)
        except Exception as error:  # Retracing the model will report the error.
            if compat.is_out_of_memory(error):
                raise
            return False
        is_same = is_same_sample(self.wrapper, self._output_sample, sample, torch.float32)
        self._library_state = state if is_same else None
        return is_same

    @property
    def has_rounding_noise(self) -> bool:
        """Whether analyses have larger rounding errors than float32 arithmetic."""
        return self.has_noisy_layers or self.wrapper.has_native_rounding

    @cached_property
    def weight_count(self) -> int:
        """The number of weights, which approximates the multiplications per token."""
        return max(1, sum(weight.numel() for weight in self.wrapper.module.parameters()))

    @cached_property
    def opaque_calls(self) -> list[Call]:
        """The module calls whose output is written by a custom kernel that torch cannot trace."""
        return [
            node.owner for node in self.trace.nodes if node.function == OPAQUE_KERNEL and node.owner
        ]

    @cached_property
    def footprint(self) -> Footprint:
        """The per-token allocations of the traced pass, up to the end of the last block."""
        last_call = self.trace.root
        if self.is_transformer and not self.wrapper.is_encoder_decoder:
            last_call = self.get_blocks()[-1].call
        token_count = PROBE_ROW_COUNT * (self.get_sequence_length() or 1)
        return Footprint._make(
            max(self.max_activation_width, count / token_count) for count in last_call.footprint
        )

    @cached_property
    def is_causal(self) -> bool:
        """Whether each token's logits are independent of all later input tokens."""
        has_tokens = INPUT_IDS in self.example and not self.wrapper.is_encoder_decoder
        if not (
            has_tokens
            and self.has_per_token_logits
            and self.logits_shape[1] == self.get_sequence_length()
        ):
            return False
        return is_causal(self.wrapper, self.example, self._has_equal_prefix_logits)

    @property
    def display_name(self) -> str:
        """The model's name in error messages. It notes quantization, a common cause of errors."""
        prefix = "quantized " if self.has_noisy_layers else ""
        return prefix + type(self.wrapper.base_model).__name__

    @property
    def has_per_token_logits(self) -> bool:
        """Whether the model returns logits per token rather than per example."""
        return len(self.logits_shape) == 3 and self.get_sequence_length(decoder=True) is not None

    def get_sequence_length(self, decoder: bool = False) -> int | None:
        """Return the sequence length of the traced example, or None if it is not a sequence."""
        decoder_keys = [DECODER_INPUT_IDS] if decoder else []
        for key in (*decoder_keys, INPUT_IDS, "inputs_embeds"):
            if key in self.example:
                return self.example[key].shape[1]
        if self.is_transformer:
            return self.get_blocks(self.main_stack)[0].shape[1]
        features = self.example.get(RAW_INPUT)
        return features.shape[1] if features is not None and features.ndim == 3 else None

    @cached_property
    def final_softmax(self) -> Operand | None:
        """The hook point at the input of the final softmax, if the model returns probabilities."""
        node = self.trace.root.output and self.trace.root.output.origin
        if node and node.function in ("softmax", "log_softmax") and node.arguments:
            return node.get_operand(0)
        return None

    @cached_property
    def max_activation_width(self) -> int:
        """The maximum element count per position of any activation before the logits."""

        def is_logits_node(node: TraceNode) -> bool:  # A 16-bit unembedding computes logit chunks.
            owner = node.owner
            shape = owner.output_shape if owner and not owner.children else node.shape
            return shape == self.logits_shape

        sizes = [math.prod(node.shape) for node in self.trace.nodes if not is_logits_node(node)]
        return max(
            1, max(sizes, default=1) // (PROBE_ROW_COUNT * (self.get_sequence_length() or 1))
        )

    @cached_property
    def scores_per_key(self) -> int:
        """The maximum number of elements that attention stores per query-key pair."""
        blocks = self.get_blocks(self.main_stack) if self.is_transformer else []
        return max((block.scores_per_key for block in blocks), default=0)

    @property
    def main_stack(self) -> Stack | None:
        return "encoder" if self.wrapper.is_encoder_decoder else None

    @cached_property
    def is_transformer(self) -> bool:
        try:
            return bool(self.get_blocks(self.main_stack))
        except SiteError:
            return False

    @cached_property
    def full_sequence_end(self) -> int:
        """The trace timestamp up to which all positions run when only the last logits are kept."""
        if not self.is_transformer:
            return 0
        blocks = self.get_blocks(self.main_stack)
        stack = blocks[0].call.parent
        can_drop_positions_early = (
            stack and stack.parent and "logits_to_keep" in get_forward_parameter_names(stack.module)
        )
        return blocks[0].call.start if can_drop_positions_early else blocks[-1].call.end

    @cached_property
    def component_kinds(self) -> list[str]:
        """The site kinds that write to the residual stream: heads, other token mixers and MLPs."""
        blocks = self.get_blocks()
        has_mixers = any(block.mixer_branches for block in blocks)
        # Without mixers, heads and MLPs are always listed, so that resolving them reports errors.
        is_present = {
            "head": not has_mixers or any(block.attention_nodes for block in blocks),
            "mixer_out": has_mixers,
            "mlp_out": not has_mixers or any(block.mlp_branches for block in blocks),
        }
        return [kind for kind in is_present if is_present[kind]]

    def get_stack_call(self, stack: str | None) -> Call:
        """Return the call of the encoder, the decoder or the whole model."""
        if (stack is None) == self.wrapper.is_encoder_decoder:
            raise SiteError(
                "it is an encoder-decoder, so pass stack='encoder', 'decoder' or 'cross'"
                if stack is None
                else "it is not an encoder-decoder, so omit stack="
            )
        core = self.wrapper.base_model
        if stack is None:
            # Beside a language model, a vision tower has blocks of its own, and may be larger.
            calls = (
                self.trace.calls.get(core.get_decoder())
                if self.wrapper.placeholder_token_ids
                else None
            )
            return calls[0] if calls else self.trace.root
        return self.trace.calls[core.get_encoder() if stack == "encoder" else core.get_decoder()][0]

    def get_blocks(self, stack: str | None = None) -> list[Block]:
        if stack not in self._stacks:
            blocks = find_blocks(
                self.trace, self.get_stack_call(stack), self.layout, PROBE_ROW_COUNT
            )
            ids = self.example.get(INPUT_IDS if stack in (None, "encoder") else DECODER_INPUT_IDS)
            if ids is not None and blocks[0].shape[1] != ids.shape[1]:
                raise SiteError("its stream has other positions than the input's tokens")
            self._stacks[stack] = blocks
        return self._stacks[stack]

    def resolve_site(self, site: Site) -> list[ResolvedSite]:
        """Return the validated resolved sites for `site`.

        If `site.layer` is None, the result covers every layer that has this site kind.
        """
        try:
            by_layer = self._get_validated_sites(site)
            if site.layer is None:
                results = [
                    resolved_site
                    for resolved_site in by_layer.values()
                    if not isinstance(resolved_site, MissingComponentError)
                ]
                results = results or list(by_layer.values())
            else:
                results = [by_layer[self.normalize_layer_index(site.layer, site.stack)]]
            first_error = next(
                (
                    resolved_site
                    for resolved_site in results
                    if isinstance(resolved_site, SiteError)
                ),
                None,
            )
            if first_error:
                raise SiteError(str(first_error))
        except SiteError as reason:
            message = f"{site!r} is refused on this {self.display_name}: {reason}."
            raise SiteError(message, reason.reason) from None
        return [
            apply_basis(resolved_site, site)
            for resolved_site in results
            if isinstance(resolved_site, ResolvedSite)
        ]

    def normalize_layer_index(self, layer: int, stack: str | None = None) -> int:
        """Return `layer` as a non-negative index, or raise `SiteError` if it does not exist."""
        layers = [block.layer for block in self.get_blocks(stack)]
        layer_index = layer + layers[-1] + 1 if layer < 0 else layer
        if layer_index not in layers:
            raise SiteError(f"there is no layer {layer}; the layers are 0 to {layers[-1]}")
        return layer_index

    @restore_state_on_error
    def validate_site_kinds(self, sites: Sequence[Site]) -> None:
        """Validate the kinds of `sites` in one pass and cache the results. Bisect on failure."""
        results_by_kind = {}
        candidates = []
        for key in dict.fromkeys((str(site.kind), site.stack) for site in sites):
            if key not in self._resolved_sites:
                # `resolve_site` raises the same error later, and reports it.
                with suppress(SiteError):
                    results_by_kind[key], kind_candidates = self._build_candidates(*key)
                    candidates += kind_candidates
        try:
            if candidates:
                with use_probe_mode(self.wrapper):
                    validate_sites(self.wrapper, self.example, candidates)
        except SiteError as reason:
            if len(results_by_kind) > 1:
                kinds = [Site(kind, stack=stack) for kind, stack in results_by_kind]
                self.validate_site_kinds(kinds[: len(kinds) // 2])
                return self.validate_site_kinds(kinds[len(kinds) // 2 :])
            for by_layer in results_by_kind.values():
                by_layer |= {
                    resolved_site.site.layer: SiteError(str(reason))
                    for resolved_site, _ in candidates
                }
        self._resolved_sites |= results_by_kind

    def _get_validated_sites(self, site: Site) -> dict[int | None, ResolvedSite | SiteError]:
        key = str(site.kind), site.stack
        self.validate_site_kinds([site])
        return self._resolved_sites.get(key) or self._build_candidates(*key)[0]

    def _build_candidates(
        self, kind: str, stack: str | None
    ) -> tuple[
        dict[int | None, ResolvedSite | SiteError], list[tuple[ResolvedSite, SiteResolver | None]]
    ]:
        in_decoder = stack == "decoder" or (stack == "cross" and kind not in ("k", "v"))
        if kind == "embed":
            resolved_site = replace(self._resolve_embedding(stack), in_decoder=in_decoder)
            return {None: resolved_site}, [(resolved_site, None)]
        results_by_layer: dict[int | None, ResolvedSite | SiteError] = {}
        candidates: list[tuple[ResolvedSite, SiteResolver | None]] = []
        for block_index, block in enumerate(self.get_blocks(stack)):
            resolver = SiteResolver(block, Site(kind, block.layer, stack=stack))
            try:
                resolved_site = _locate_resolved_site(
                    resolver.resolve_site(), None if stack else block_index, in_decoder
                )
            except SiteError as reason:
                results_by_layer[block.layer] = type(reason)(f"in layer {block.layer}, {reason}")
            else:
                results_by_layer[block.layer] = resolved_site
                candidates.append((resolved_site, resolver))
        return results_by_layer, candidates

    def _resolve_embedding(self, stack: str | None) -> ResolvedSite:
        def is_token_embedding(call: Call) -> bool:
            if self.layout.embed is not None:
                return call.path == self.layout.embed
            if stack is None and self.wrapper.is_transformers_model:
                return call.module is self.wrapper.embedding
            return isinstance(call.module, nn.Embedding) and call.input is not None

        root_call = self.get_stack_call(stack)
        call = next(
            filter(is_token_embedding, (root_call if stack else self.trace.root).iter_calls()), None
        )
        shape = (call and call.output_shape) or ()
        if call is None or shape[:-1] != (
            PROBE_ROW_COUNT,
            self.get_sequence_length(decoder=stack == "decoder"),
        ):
            raise SiteError("no module gives one embedding for each of its tokens")
        site = Site("embed", stack=stack)
        return ResolvedSite(site, ModuleOutput(call.module), trace_order=call.end, width=shape[-1])


def _locate_resolved_site(
    resolved_site: ResolvedSite, block: int | None, in_decoder: bool
) -> ResolvedSite:
    key_bias = resolved_site.key_bias and _locate_resolved_site(
        resolved_site.key_bias, block, in_decoder
    )
    return replace(resolved_site, block=block, in_decoder=in_decoder, key_bias=key_bias)


def _is_missing_logits(output: object) -> bool:
    return isinstance(output, Mapping) and "logits" not in output


def _validate_batch_first(root: Call) -> None:
    """Raise `InputError` if the model treats the first input axis as time, not as the batch."""
    for call in root.iter_calls():
        shape = call.input_shape or ()
        is_time_first = getattr(call.module, "batch_first", True) is False and len(shape) == 3
        if is_time_first and shape[0] == PROBE_ROW_COUNT != shape[1]:
            raise InputError(
                f"{call.path or 'The model'} has batch_first=False, and so takes the input's "
                "first axis for time, where hookpatch counts examples. Wrap the model in a module "
                "that takes [example, pos, ...] and transposes it."
            )
