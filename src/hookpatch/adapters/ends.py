"""Runs the code before and after the blocks, by calling the model with its blocks bypassed.

This applies any embedding scale, final norm, softcap and projection without identifying them.
"""

import functools
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hookpatch.adapters.derived import get_plain_weight
from hookpatch.adapters.probe import use_probe_mode
from hookpatch.adapters.site_validation import generate_noise_like
from hookpatch.adapters.structure import ModelStructure
from hookpatch.adapters.tolerance import is_within_tolerance
from hookpatch.adapters.trace import Call
from hookpatch.adapters.wrapper import INPUT_IDS, Batch, get_logits
from hookpatch.hooks.hook_points import ModuleOutput
from hookpatch.hooks.state import (
    IS_INTERNAL_PASS,
    StopPass,
    attach_pre_hook,
    disable_inference_mode,
    patch_attribute,
    set_context_variable,
    set_grad_mode,
    stop_pass,
)
from hookpatch.hooks.tensors import find_input_tensor, map_tensors, replace_first_tensor

type Arguments = tuple[tuple, dict[str, Any]]
LENS_UNSUPPORTED_REASON = "its logits do not follow from each position's last state alone"
_lens_unsupported_reasons: weakref.WeakKeyDictionary[ModelStructure, str | None] = (
    weakref.WeakKeyDictionary()
)


@contextmanager
def _bypass_blocks(structure: ModelStructure) -> Iterator[ExitStack]:
    def return_input(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        stream = find_input_tensor(call.module, args, kwargs)
        assert stream is not None
        return replace_first_tensor(call.output_template, stream)

    with ExitStack() as stack:
        for block in structure.get_blocks():
            identity_forward = functools.partial(return_input, block.call)
            stack.enter_context(patch_attribute(block.call.module, "forward", identity_forward))
        yield stack


def capture_block_arguments(structure: ModelStructure, batch: Batch) -> list[Arguments]:
    """Return each block's `(args, kwargs)`. Only the first block's residual stream is valid."""
    arguments: list[Arguments] = []

    def record_arguments(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        arguments.append((args, kwargs))

    with _bypass_blocks(structure) as stack, suppress(StopPass):
        for block in structure.get_blocks():
            stack.enter_context(attach_pre_hook(block.call.module, record_arguments, prepend=True))
        ModuleOutput(structure.get_blocks()[-1].call.module).attach_hook(stack, stop_pass)
        structure.wrapper(batch)
    return arguments


def unembed_states(
    structure: ModelStructure, stream: Tensor, vocab_indices: Tensor | None = None
) -> Tensor:
    """Return the logits `[rows, vocab]` of the final hidden states `stream`, `[rows, d]`.

    If vocabulary indices are given, only their logits are computed.
    """
    batch = structure.example
    if INPUT_IDS in batch:
        batch = {INPUT_IDS: batch[INPUT_IDS][:, :1].repeat(len(stream), 1)}
    with _bypass_blocks(structure) as stack, set_context_variable(IS_INTERNAL_PASS, True):
        last_block_output = ModuleOutput(structure.get_blocks()[-1].call.module)
        last_block_output.attach_hook(stack, lambda block_output: stream[:, None].to(block_output))
        if vocab_indices is not None:
            stack.enter_context(_restrict_vocabulary(structure, vocab_indices))
        return get_logits(structure.wrapper(batch)).reshape(len(stream), -1)


def find_pooled_positions(structure: ModelStructure, batch: Batch) -> np.ndarray | None:
    """Return, for each row of `batch`, the position whose final hidden state a classifier reads.

    This can be the first, the last or the last non-padding position, and is found from the
    gradient. Return None if the classifier reads several positions.
    """
    streams: list[Tensor] = []

    def insert_gradient_leaf(block_output: Tensor) -> Tensor:
        streams.append(generate_noise_like(block_output).requires_grad_())
        stack.enter_context(set_grad_mode(True))
        return streams[0]

    with disable_inference_mode(), set_grad_mode(False), _bypass_blocks(structure) as stack:
        ModuleOutput(structure.get_blocks()[-1].call.module).attach_hook(
            stack, insert_gradient_leaf
        )
        logits = get_logits(structure.wrapper(map_tensors(torch.clone, batch)))
        [gradient] = torch.autograd.grad(logits, streams, generate_noise_like(logits.detach()))
    is_read = gradient.any(-1).cpu().numpy()
    return is_read.argmax(1) if (is_read.sum(1) == 1).all() else None


def _restrict_vocabulary(structure: ModelStructure, vocab_indices: Tensor) -> Any:
    """Patch the last linear layer to compute only the given vocabulary indices."""
    calls = structure.trace.root.iter_calls()
    head = [call.module for call in calls if isinstance(call.module, nn.Linear)][-1]
    if get_plain_weight(head) is None:
        raise LookupError("The unembedding is not a plain matrix.")
    vocab_indices = vocab_indices.to(head.weight.device)
    weight = head.weight[vocab_indices]
    bias = None if head.bias is None else head.bias[vocab_indices]
    return patch_attribute(head, "forward", lambda x: torch.nn.functional.linear(x, weight, bias))


def get_lens_unsupported_reason(structure: ModelStructure) -> str | None:
    """Return why `unembed_states` cannot reproduce the model's logits, or None if it can."""
    if structure not in _lens_unsupported_reasons:
        _lens_unsupported_reasons[structure] = _check_lens_support(structure)
    return _lens_unsupported_reasons[structure]


def _check_lens_support(structure: ModelStructure) -> str | None:
    wrapper = structure.wrapper
    if wrapper.is_encoder_decoder or not (
        structure.is_transformer and structure.has_per_token_logits
    ):
        return "it needs one stack of blocks, and logits for each token"
    if not structure.has_head:
        return "the model was loaded without its head"
    final_states: list[Tensor] = []

    def record_final_state(stream: Tensor) -> Tensor:
        final_states.append(stream[0].clone())
        return stream

    with use_probe_mode(wrapper):
        with ExitStack() as stack:
            ModuleOutput(structure.get_blocks()[-1].call.module).attach_hook(
                stack, record_final_state
            )
            logits = get_logits(wrapper(structure.example))[0]
        with suppress(RuntimeError, ValueError, IndexError, KeyError, TypeError, AttributeError):
            if is_within_tolerance(
                unembed_states(structure, final_states[0][-len(logits) :]), logits, wrapper.dtype
            ):
                return None
    return LENS_UNSUPPORTED_REASON
