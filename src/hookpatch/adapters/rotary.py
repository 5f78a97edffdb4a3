"""Rotary position embeddings whose scale depends on the length of the input."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from hookpatch.hooks.state import patch_attribute
from hookpatch.utils import compat


def get_scaled_context_length(context: int, parameters: Any) -> int:
    """Return the maximum token count, given the configured `context` and the RoPE `parameters`."""
    if not isinstance(parameters, dict):
        return context
    original_length = parameters.get("original_max_position_embeddings") or context
    return max(context, int(original_length * (parameters.get("factor") or 1)))


def get_max_unscaled_length(context: int | None, parameters: Any) -> float:
    """Return the maximum sequence length for which the RoPE frequencies are not rescaled."""
    if not isinstance(parameters, dict):
        return math.inf
    layer_type_limits = [
        get_max_unscaled_length(context, layer_parameters)
        for layer_parameters in parameters.values()
    ]
    limits = {"longrope": parameters.get("original_max_position_embeddings"), "dynamic": context}
    return min([limits.get(parameters.get("rope_type", "")) or math.inf, *layer_type_limits])


@contextmanager
def reset_rope_scaling(root: nn.Module, parameters: Any) -> Iterator[None]:
    """Temporarily reset the dynamic RoPE state of `root` to that of a newly loaded model.

    Dynamic scaling caches the frequencies of the longest input so far, which would make a prompt's
    result depend on earlier inputs.
    """
    with ExitStack() as stack:
        for module in root.modules() if "dynamic" in str(parameters) else ():
            # A model with several layer types has one prefixed frequency buffer for each type.
            old_buffers = getattr(module, compat.BUFFERS_ATTRIBUTE)
            for name in [
                name for name in old_buffers if name.endswith(compat.ORIGINAL_FREQUENCIES)
            ]:
                prefix = name.removesuffix(compat.ORIGINAL_FREQUENCIES)
                buffers = getattr(module, compat.BUFFERS_ATTRIBUTE) | {
                    f"{prefix}inv_freq": old_buffers[name]
                }
                length = module.original_max_seq_len
                stack.enter_context(patch_attribute(module, compat.BUFFERS_ATTRIBUTE, buffers))
                stack.enter_context(patch_attribute(module, f"{prefix}max_seq_len_cached", length))
        yield
