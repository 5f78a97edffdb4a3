"""Runs some modules of a block on only a subset of a packed sequence's tokens."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookpatch.adapters.blocks import Block
from hookpatch.adapters.derived import get_plain_weight
from hookpatch.adapters.trace import Call
from hookpatch.engine.executors.passes import HookFunctions
from hookpatch.hooks.hook_points import Hooks, ModuleInput
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.hooks.state import patch_attribute
from hookpatch.hooks.tensors import (
    find_first_tensor,
    find_input_tensor,
    map_tensors,
    replace_first_tensor,
)


def _call_on_tokens(
    call: Call, forward: Callable, selection: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Call `forward` with each per-token argument indexed by `selection`."""
    stream = find_input_tensor(call.module, args, kwargs)
    assert stream is not None

    def select_tokens(tensor: Tensor) -> Tensor:
        return tensor[:, selection] if tensor.shape[:2] == stream.shape[:2] else tensor

    return forward(*map_tensors(select_tokens, args), **map_tensors(select_tokens, kwargs))


def trim_attention(hooks: Hooks, block: Block, token_count: int, baseline_heads: Tensor) -> None:
    """Run attention on the first `token_count` tokens only; the rest first change after it."""
    attention_call = block.attention_call
    projection = block.output_projection
    assert projection is not None
    forward = functools.partial(
        _call_on_tokens, attention_call, attention_call.module.forward, slice(token_count)
    )
    hooks.enter_context(patch_attribute(attention_call.module, "forward", forward))
    hooks.add_hook(
        ModuleInput(projection.module), lambda z: torch.cat([z, baseline_heads[None]], 1)
    )


def trim_after_attention(
    hooks: HookFunctions, block: Block, tokens: np.ndarray, hooked_sites: Sequence[ResolvedSite]
) -> None:
    """Run the modules after attention on only `tokens`, the ascending indices that are read."""
    token_index = hooks.indices.add_array(tokens)

    def call_trimmed(call: Call, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        stream = find_input_tensor(call.module, args, kwargs)
        assert stream is not None
        selection = token_index(stream.device)[: np.searchsorted(tokens, stream.shape[1])]
        if len(selection) in (0, stream.shape[1]):
            return forward(*args, **kwargs)
        output = _call_on_tokens(call, forward, selection, *args, **kwargs)
        partial_output = find_first_tensor(output)
        assert partial_output is not None
        full_output = partial_output.new_zeros(*stream.shape[:2], partial_output.shape[-1])
        return replace_first_tensor(
            output, full_output.index_copy_(1, selection.to(partial_output.device), partial_output)
        )

    projection = block.output_projection
    start = projection.start if projection else block.attention_call.end
    if projection and get_plain_weight(projection.module) is None:
        start = projection.end  # The weight matrix may be recovered by calling its `forward`.

    def is_trimmed(call: Call) -> bool:
        shapes = (call.input_shape or (), call.output_shape or ())
        is_per_token = all(shape[:-1] == block.shape[:2] for shape in shapes)
        is_hooked = any(
            call.is_active_at(resolved_site.trace_order) for resolved_site in hooked_sites
        )
        return call.start >= start and is_per_token and not is_hooked

    for call in block.call.find_outermost_calls(is_trimmed):
        if any(parameter.ndim > 1 for parameter in call.module.parameters()):
            forward = functools.partial(call_trimmed, call, call.module.forward)
            hooks.enter_context(patch_attribute(call.module, "forward", forward))
