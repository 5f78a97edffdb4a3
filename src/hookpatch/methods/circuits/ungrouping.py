"""Runs circuits in which query heads that share a key and a value head have separate edges.

MIB's circuits have this form. The model computes one key and one value for each group, so attention
runs once for each member index, and each query head's output is taken from its member's call.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from hookpatch.engine import Pass
from hookpatch.hooks.state import StopPass, attach_pre_hook, patch_attribute
from hookpatch.hooks.tensors import find_input_tensor, replace_input_tensor
from hookpatch.methods.circuits.edge_inputs import MaskedInputProvider
from hookpatch.methods.circuits.layer import Layer
from hookpatch.methods.circuits.stream import ResidualStream


def ungroup_query_heads(
    forward_pass: Pass, stream: ResidualStream, provider: MaskedInputProvider
) -> None:
    """Run attention once for each group member, in the layers where the members' edges differ."""
    graph = stream.graph
    for i, layer in enumerate(stream.layers):
        kept = provider.kept[
            :, graph.get_first_reader_index(i) : graph.get_first_reader_index(i + 1)
        ]
        if (kept != kept[0]).any():
            _patch_attention_by_member(forward_pass, layer, provider, graph.kv_heads)


def _patch_attention_by_member(
    forward_pass: Pass, layer: Layer, provider: MaskedInputProvider, group_count: int
) -> None:
    assert layer.block.output_projection is not None
    attention = layer.block.attention_call.module
    member_count = len(provider.kept)
    forward = attention.forward
    by_member: dict[int, Tensor] = {}

    def run_all_members(*args: Any, **kwargs: Any) -> Any:
        for member in range(1, member_count):
            provider.member = member
            with suppress(StopPass):
                forward(*args, **kwargs)
        provider.member = 0
        return forward(*args, **kwargs)

    def collect_heads(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        heads = find_input_tensor(module, args, kwargs)
        assert heads is not None
        by_member[provider.member] = heads.unflatten(-1, (group_count, member_count, -1))[
            ..., provider.member, :
        ]
        if provider.member:
            raise StopPass
        merged_heads = torch.stack(
            [by_member.pop(member) for member in range(member_count)], dim=-2
        )
        return replace_input_tensor(module, args, kwargs, merged_heads.flatten(-3))

    forward_pass.enter_context(patch_attribute(attention, "forward", run_all_members))
    forward_pass.enter_context(
        attach_pre_hook(layer.block.output_projection.module, collect_heads, prepend=True)
    )
