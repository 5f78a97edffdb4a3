"""Output samples, which detect whether saved or cached results are still valid for a model.

A hash cannot cover state in a closure, a private attribute or another library. Every saved or
cached result therefore stores a few model outputs, which are recomputed and compared before reuse.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from hookpatch.adapters.arithmetic import use_arithmetic
from hookpatch.adapters.tolerance import Tolerance, is_within_tolerance
from hookpatch.adapters.wrapper import INPUT_IDS, Batch, ModelWrapper, get_logits
from hookpatch.hooks.state import get_original_attribute, get_user_hooks, preserve_rng_state
from hookpatch.utils import compat
from hookpatch.utils.contents import get_custom_attributes

_ELEMENTS_PER_OUTPUT = 64
_SETTING_TYPES = int | float | str | list | tuple
_PROBE_TOKEN_COUNT = 2  # The minimum for one token to attend to another.


def take_output_sample(outputs: Iterable[Tensor]) -> Tensor:
    """Return evenly spaced elements of each output, as one row on the CPU."""
    flat_outputs = (output.detach().flatten() for output in outputs)
    parts = [flat[:: 1 + len(flat) // _ELEMENTS_PER_OUTPUT].cpu() for flat in flat_outputs]
    return torch.cat([part.double() for part in parts])[None]


def is_same_sample(
    wrapper: ModelWrapper, stored: Tensor, recomputed: Tensor, tolerance: torch.dtype | Tolerance
) -> bool:
    """Whether two samples are equal within `tolerance`, on every rank of a sharded model."""
    differs = not is_within_tolerance(recomputed, stored, tolerance)
    rank_group = wrapper.rank_group
    return not (rank_group.is_true_on_any_rank(differs) if rank_group else differs)


def compute_probe_sample(wrapper: ModelWrapper, example: Batch) -> Tensor:
    """Return a sample of the model's output on `example`, using the cheapest forward pass."""
    if wrapper.can_generate and example.keys() == {INPUT_IDS}:
        example = {INPUT_IDS: example[INPUT_IDS][:, :_PROBE_TOKEN_COUNT]}
    # Many CPUs are far slower at 16-bit products than at upcasting.
    term_count = wrapper.term_count if wrapper.device.type == "cpu" else None
    with use_arithmetic(wrapper, term_count), preserve_rng_state(wrapper.device):
        return take_output_sample([get_logits(wrapper(example))])


def describe_library_state(wrapper: ModelWrapper) -> list[Any] | None:
    """Return a snapshot of the model's state if it runs only library code, and None otherwise.

    It covers all state of torch, transformers and peft, so an unchanged snapshot makes an output
    sample unnecessary. On a GPU, computing a sample can take as long as a short analysis.
    """
    state: list[Any] = [repr(getattr(wrapper.config, "__dict__", None))]
    for module in wrapper.module.modules():
        forward = get_original_attribute(module, "forward") or type(module).forward
        package = getattr(forward, "__module__", "").partition(".")[0]
        if package not in ("torch", "transformers", "peft") or get_user_hooks(module):
            return None
        state.append(forward)
        values = (
            (name, get_original_attribute(module, name)) for name in get_custom_attributes(module)
        )
        state += [
            (name, repr(value)) for name, value in values if isinstance(value, _SETTING_TYPES)
        ]
        state += compat.get_tensor_versions(module)
    return state
