"""Finds a block's residual stream, and the branches that are added to it, in the trace.

The residual stream is the path from a block's input to its output that has no weight matrix, only
additions, norms, constant scales and reshapes. Every other operand of those additions is a branch.
This covers pre-norm, post-norm, parallel blocks, branch norms and additions inside a submodule.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from hookpatch.adapters.layout import Layout
from hookpatch.adapters.trace import ALIAS_FUNCTIONS, Call, TraceNode

_ADD_FUNCTIONS = ("add", "add_", "__add__", "__iadd__")
_SCALE_FUNCTIONS = ("mul", "mul_", "__mul__", "__rmul__", "__imul__", "div", "div_", "__truediv__")
_FUSED_ATTENTION_FUNCTIONS = (
    "attention",
    "scaled_dot_product_attention",
    "multi_head_attention_forward",
)
_CONVOLUTION_FUNCTIONS = ("conv1d", "conv2d")


def is_norm(call: Call) -> bool:
    name = type(call.module).__name__.lower()
    return "norm" in name and not call.children and call.input_shape == call.output_shape


def is_projection(call: Call) -> bool:
    """Whether `call` runs a linear layer, including quantized and adapter-wrapped ones."""
    module = call.module
    has_matrix = getattr(getattr(module, "weight", None), "ndim", 0) == 2
    is_linear = hasattr(module, "in_features") or has_matrix
    return is_linear and not isinstance(module, nn.Embedding) and not is_norm(call)


def _get_rescaling_source(node: TraceNode) -> TraceNode | None:
    """Return the node that was normalized, scaled or reshaped to produce `node`, if any."""
    for call in node.returned_by:
        if is_norm(call) and call.input is not node:
            return call.input
    is_scale = node.function in _SCALE_FUNCTIONS + _ADD_FUNCTIONS and len(node.inputs) == 1
    return node.inputs[0] if is_scale or node.function in ALIAS_FUNCTIONS else None


def _find_stream_path(node: TraceNode, start: TraceNode) -> list[TraceNode]:
    """Return the residual stream's nodes from `start` to `node`, or [] if there is no path."""
    if node is start or node.timestamp < start.timestamp:
        return [start] if node is start else []
    source = _get_rescaling_source(node)
    for parent in [source] if source else node.inputs if node.function in _ADD_FUNCTIONS else ():
        if path := _find_stream_path(parent, start):
            return [*path, node]
    return []


@dataclass(eq=False)
class Branch:
    """A term that is added to the residual stream.

    The term is positional argument `argument_index` of the addition `sum_node`. `nodes` are the
    nodes that computed it, and `attention_nodes` are the attention calls among them.
    """

    sum_node: TraceNode
    argument_index: int
    nodes: list[TraceNode]
    attention_nodes: list[TraceNode]

    @property
    def term(self) -> TraceNode:
        term = self.sum_node.arguments[self.argument_index]
        assert term is not None
        return term

    @property
    def is_token_mixer(self) -> bool:
        return bool(self.attention_nodes) or any(
            node.function in _CONVOLUTION_FUNCTIONS for node in self.nodes
        )

    def _iter_rescaling_chain(self) -> Iterator[TraceNode]:
        """Yield `term`, then each earlier node that was only normalized, scaled or reshaped."""
        node: TraceNode | None = self.term
        while node:
            yield node
            node = _get_rescaling_source(node)

    def find_last_projection(self) -> Call | None:
        """Return the linear layer that produces `term`, up to a norm or a constant scale."""
        calls = (
            call for node in self._iter_rescaling_chain() for call in reversed(node.returned_by)
        )
        return next(filter(is_projection, calls), None)

    @property
    def is_gated(self) -> bool:
        """Whether the block itself multiplies `term` by an input-dependent factor."""
        nodes = list(self._iter_rescaling_chain())
        return nodes[-1].function in _SCALE_FUNCTIONS and not any(
            node.returned_by for node in nodes
        )


@dataclass(eq=False)
class Block:
    """One transformer block, as recorded in the trace."""

    call: Call
    layer: int
    nodes: list[TraceNode]
    layout: Layout

    @property
    def shape(self) -> tuple[int, ...]:
        """The traced shape of the residual stream: `(rows, positions, width)`."""
        return self.call.input_shape or ()

    @cached_property
    def stream(self) -> list[TraceNode]:
        call = self.call
        return _find_stream_path(call.output, call.input) if call.input and call.output else []

    @property
    def is_purely_additive(self) -> bool:
        """Whether the output is the input plus the branches, with no norm or scale in between."""
        return all(
            node.function in ALIAS_FUNCTIONS
            or (node.function in _ADD_FUNCTIONS and len(node.inputs) == 2)
            for node in self.stream[1:]
        ) and not any(is_norm(call) for node in self.stream[1:] for call in node.returned_by)

    @cached_property
    def attention_nodes(self) -> list[TraceNode]:
        """The self-attention node, followed by the cross-attention node if there is one."""
        if self.layout.attention is not None:
            path = f"{self.call.path}.{self.layout.attention}"
            named_calls = [call for call in self.call.iter_calls() if call.path == path]
            traced_nodes = [
                node
                for node in self._find_attention_nodes()
                if named_calls and named_calls[0].is_active_at(node.timestamp)
            ]
            return traced_nodes or [call.output for call in named_calls if call.output]
        return self._find_attention_nodes()

    @property
    def attention_call(self) -> Call:
        """The call of the module that computes self-attention."""
        owner = self.attention_nodes[0].owner
        assert owner is not None
        return owner

    @cached_property
    def output_projection(self) -> Call | None:
        """The output projection of self-attention."""
        return self.find_output_projection(self.attention_nodes[0])

    @cached_property
    def has_convolution(self) -> bool:
        return any(node.function in _CONVOLUTION_FUNCTIONS for node in self.nodes)

    @cached_property
    def kv_cache_width(self) -> int:
        """The element count of one token's keys and values, or twice the width if unknown."""
        operands = self.attention_nodes[0].arguments[1:3] if self.attention_nodes else ()
        shapes = [node.shape for node in operands if node and len(node.shape) == 4]
        if len(shapes) < 2:
            return 2 * self.shape[-1]
        return sum(heads * width for _, heads, _, width in shapes)

    @property
    def scores_per_key(self) -> int:
        """The elements that attention stores per query-key pair: one per head, or 1 for a mask."""
        matrix_nodes = [
            node
            for node in self.attention_nodes
            if node.function == "softmax"
            or (node.attention_record and node.attention_record.has_materialized_scores)
        ]
        token_count = math.prod(self.shape[:2])
        head_counts = [math.prod(node.shape[:-1]) // token_count for node in matrix_nodes]
        return max(head_counts, default=min(1, len(self.attention_nodes)))

    def _find_attention_nodes(self) -> list[TraceNode]:
        sequence_length = self.shape[1]

        def is_pattern(node: TraceNode) -> bool:
            is_square = node.shape[1:][-2:] == (sequence_length, sequence_length)
            is_cross = len(node.shape) == 4 and node.shape[2] == sequence_length < node.shape[3]
            return node.function == "softmax" and (is_square or is_cross)

        nodes_by_timestamp = {
            node.timestamp: node
            for node in reversed(self.nodes)
            if node.function in _FUSED_ATTENTION_FUNCTIONS or is_pattern(node)
        }
        return [nodes_by_timestamp[timestamp] for timestamp in sorted(nodes_by_timestamp)]

    @cached_property
    def branches(self) -> list[Branch]:
        branches: list[Branch] = []
        for previous, node in zip(self.stream, self.stream[1:], strict=False):
            if (
                node.function in _ADD_FUNCTIONS
                and len(node.inputs) == 2
                and previous in node.arguments
            ):
                branches.extend(
                    self._iter_operand_branches(node, 1 - node.arguments.index(previous))
                )
        return sorted(branches, key=lambda branch: branch.term.timestamp)

    def _iter_operand_branches(self, sum_node: TraceNode, argument_index: int) -> Iterator[Branch]:
        """Yield the branch of one operand, or two if it is the sum of attention and an MLP."""
        term = sum_node.arguments[argument_index]
        if term is None:
            return
        inner = term.origin
        if (
            inner.function in _ADD_FUNCTIONS
            and len(inner.inputs) == 2
            and None not in inner.arguments
        ):
            sub_branches = [self._build_branch(inner, 0), self._build_branch(inner, 1)]
            if bool(sub_branches[0].attention_nodes) != bool(
                sub_branches[1].attention_nodes
            ) and not any(is_projection(call) for call in inner.returned_by):
                yield from sub_branches
                return
        yield self._build_branch(sum_node, argument_index)

    def _build_branch(self, sum_node: TraceNode, argument_index: int) -> Branch:
        term = sum_node.arguments[argument_index]
        stream = set(self.stream)
        assert term is not None
        nodes = term.find_ancestors(
            lambda node: node not in stream and self.call.is_active_at(node.timestamp)
        )
        return Branch(
            sum_node,
            argument_index,
            nodes,
            [node for node in self.attention_nodes if node in nodes],
        )

    @cached_property
    def mlp_branches(self) -> list[Branch]:
        """The branches that process each position independently."""
        branches = self.branches
        if len(branches) > 1 and not any(branch.is_token_mixer for branch in branches):
            return branches[1:]  # The first branch mixes positions through a recurrence.
        return [branch for branch in branches if not branch.is_token_mixer]

    @cached_property
    def mixer_branches(self) -> list[Branch]:
        """The branches that mix positions without softmax attention."""
        non_mlp_branches = (branch for branch in self.branches if branch not in self.mlp_branches)
        return [branch for branch in non_mlp_branches if not branch.attention_nodes]

    def find_attention_branch(self, attention: TraceNode) -> Branch | None:
        matches = [branch for branch in self.branches if attention in branch.attention_nodes]
        return matches[0] if len(matches) == 1 and len(matches[0].attention_nodes) == 1 else None

    def find_output_projection(self, attention: TraceNode) -> Call | None:
        """Return the linear layer that consumes the head outputs of the node `attention`."""
        attention_path = f"{self.call.path}.{self.layout.attention}"
        for call in attention.returned_by:
            # The output of this module represents an attention that cannot be traced.
            if call.path == attention_path:
                return next(reversed([*call.find_outermost_calls(is_projection)]), None)
        for call in self.call.find_outermost_calls(is_projection):
            if call.start > attention.timestamp and call.input:
                ancestors = call.input.find_ancestors(
                    lambda node: node.timestamp >= attention.timestamp
                )
                if attention in ancestors:
                    return call
        return None

    def find_reader(self, source: TraceNode, nodes: list[TraceNode]) -> Call | None:
        """Return the single module call through which all of `nodes` read `source`."""
        read_timestamps = [
            node.timestamp
            for node in nodes
            if node.function not in ALIAS_FUNCTIONS
            and any(input_node.origin is source.origin for input_node in node.inputs)
        ]

        def is_reader(call: Call) -> bool:
            takes_source = call.input is not None and call.input.origin is source.origin
            return (
                takes_source
                and call.output in nodes
                and all(map(call.is_active_at, read_timestamps))
            )

        return next(self.call.find_outermost_calls(is_reader), None) if read_timestamps else None

    def find_branch_input(self, branch: Branch) -> TraceNode | None:
        """Return the residual stream node that `branch` reads, or None unless it is unique."""
        stream = set(self.stream)
        nodes_by_origin = {
            input_node.origin: input_node
            for node in branch.nodes
            for input_node in node.inputs
            if input_node in stream
        }
        return next(iter(nodes_by_origin.values())) if len(nodes_by_origin) == 1 else None
