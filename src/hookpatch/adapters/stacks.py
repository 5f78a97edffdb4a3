"""Finds a model's transformer blocks in its trace."""

import bisect
import itertools
from collections.abc import Iterator

from torch import nn

from hookpatch.adapters.blocks import Block
from hookpatch.adapters.layout import Layout
from hookpatch.adapters.trace import Call, Trace
from hookpatch.errors import SiteError, format_suggestions


def find_blocks(trace: Trace, within: Call, layout: Layout, row_count: int) -> list[Block]:
    """Return the blocks inside `within`: the largest module list that has a residual stream."""
    reasons = []
    for modules in _iter_candidate_lists(within.module, layout):
        calls = [
            (layer, call)
            for layer, module in enumerate(modules)
            for call in trace.calls.get(module, [])
        ]
        if not calls:
            continue
        reason = _get_missing_stream_reason([call for _, call in calls], row_count)
        if reason is None:
            blocks = [_build_block(trace, call, layer, layout) for layer, call in calls]
            if layout.blocks or any(block.branches or block.attention_nodes for block in blocks):
                return blocks
        reasons.append(reason or "its layers keep no residual stream")
        if hasattr(within.module, "config"):
            break  # In a library model, any smaller list is a component of a block.
    reason = reasons[0] if reasons else "no list of blocks was found in it"
    raise SiteError(f"{reason}. Address it by module path, or name its parts with hp.Layout")


def get_non_sequential_reason(blocks: list[Block]) -> str | None:
    """Return why `blocks` are not a plain sequential chain, or None if they are."""
    if any(
        node.timestamp > blocks[0].call.start
        for block in blocks
        for node in block.call.other_inputs
    ):
        return "its blocks pass more than the stream to one another"
    for before, after in itertools.pairwise(blocks):
        previous_output = before.call.output
        next_input = after.call.input
        if (
            previous_output is None
            or next_input is None
            or previous_output.origin is not next_input.origin
        ):
            return "its stream is changed between blocks"
    return None


def _iter_candidate_lists(root: nn.Module, layout: Layout) -> Iterator[list[nn.Module]]:
    modules = dict(root.named_modules())
    if layout.blocks is not None:
        paths = [layout.blocks] if isinstance(layout.blocks, str) else layout.blocks
        for path in paths:
            if path not in modules:
                raise SiteError(
                    f"its Layout names no module {path!r}.{format_suggestions(path, modules)}"
                )
        named_modules = [modules[path] for path in paths]
        yield list(named_modules[0].children()) if isinstance(layout.blocks, str) else named_modules
        return
    containers = [
        module for module in modules.values() if isinstance(module, nn.ModuleList | nn.Sequential)
    ]
    for container in sorted(
        containers, key=lambda module: -sum(p.numel() for p in module.parameters())
    ):
        yield list(container)


def _get_missing_stream_reason(calls: list[Call], row_count: int) -> str | None:
    shapes = {shape for call in calls for shape in (call.input_shape, call.output_shape)}
    shape = shapes.pop()
    if len({call.module for call in calls}) < len(calls):
        return "its blocks run more than once in a pass"
    if shapes or shape is None or len(shape) != 3 or shape[0] != row_count:
        return "its blocks do not pass along one [example, pos, d] tensor"
    return None


def _build_block(trace: Trace, call: Call, layer: int, layout: Layout) -> Block:
    start, end = (
        bisect.bisect(trace.nodes, timestamp, key=lambda node: node.timestamp)
        for timestamp in (call.start, call.end)
    )
    return Block(call, layer, trace.nodes[start:end], layout)
