"""Records one forward pass: which modules ran, and how data flowed between torch functions.

Only tensors that depend on the input become nodes, which excludes weights, masks and positions.
The trace stores shapes but no values, so it is the same in any precision and for any weights.
"""

import bisect
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hookpatch.adapters.attention import reroute_attention
from hookpatch.adapters.attention_call import Attention, CallUpdater, MatrixGetter
from hookpatch.adapters.footprint import AllocationTracker, Footprint
from hookpatch.hooks.hook_points import CallSite, Operand, get_call_site
from hookpatch.hooks.modes import FunctionMode
from hookpatch.hooks.state import attach_forward_hook, attach_pre_hook
from hookpatch.hooks.tensors import (
    KeyPath,
    find_first_tensor,
    find_input_tensor,
    iter_tensors,
    map_tensors,
)
from hookpatch.utils import compat

# Functions that preserve the values, and change at most the shape, dtype or device.
ALIAS_FUNCTIONS = frozenset(
    {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "contiguous", "clone"}
    | {"to", "type", "type_as", "float", "half", "bfloat16", "dropout", "detach", "expand_as"}
)
OPAQUE_KERNEL = "opaque_kernel"
"""The `function` of a node that a module computed without calling any torch function."""
_PYTHON_CONVERSIONS = frozenset({"item", "tolist", "numpy", "__bool__", "__int__", "__float__"})
_TORCH_MODULE_ATTRIBUTES = compat.BASE_MODULE_ATTRIBUTES - {compat.BUFFERS_ATTRIBUTE}


def is_factory_function(function: str) -> bool:
    """Whether the torch `function` uses only the shape or dtype of its argument, not its values."""
    return function.startswith("new_") or function.endswith("_like")


class AttentionRecord(NamedTuple):
    """The properties of one call of transformers' attention function."""

    is_causal: bool
    """Whether `mask=None` implies a causal mask."""
    supports_dense_masks: bool
    has_materialized_scores: bool
    """Whether the function materializes a full query-by-key matrix for each head."""
    mask_timestamp: int
    """The timestamp at which the most recent of the call's masks and biases was created."""


class Output(NamedTuple):
    """One of the tensors that a module returned."""

    keys: KeyPath
    shape: tuple[int, ...]
    node: TraceNode | None


@dataclass(eq=False)
class TraceNode:
    """One version of an input-dependent tensor. An in-place operation creates a new node."""

    function: str
    shape: tuple[int, ...]
    timestamp: int
    inputs: tuple[TraceNode, ...] = ()
    arguments: tuple[TraceNode | None, ...] = ()
    """The node of each positional argument, or None for an argument that has no node."""
    owner: Call | None = None
    line: CallSite | None = None
    occurrence: int = 0
    returned_by: list[Call] = field(default_factory=list)
    """The module calls that returned this tensor, innermost first."""
    last_read_timestamp: int = 0
    """The timestamp at which a torch function last read this tensor."""
    attention_record: AttentionRecord | None = None

    @property
    def origin(self) -> TraceNode:
        """The node that this one aliases, found by following `ALIAS_FUNCTIONS` backwards."""
        return self.inputs[0].origin if self.function in ALIAS_FUNCTIONS else self

    def get_operand(self, argument: int | None) -> Operand:
        """Return the hook point at positional `argument` of `function`, or its result if None."""
        assert self.owner is not None and self.line is not None
        return Operand(self.owner.module, self.line, self.occurrence, argument)

    def find_ancestors(self, predicate: Callable[[TraceNode], bool]) -> list[TraceNode]:
        """Return this node and its ancestors, oldest first, stopping where `predicate` is false."""
        visited = set()
        pending = [self]
        while pending:
            node = pending.pop()
            if node not in visited and predicate(node):
                visited.add(node)
                pending.extend(node.inputs)
        return sorted(visited, key=lambda node: node.timestamp)


@dataclass(eq=False)
class Call:
    """One call of one module."""

    module: nn.Module
    path: str
    parent: Call | None
    start: int
    input: TraceNode | None
    input_shape: tuple[int, ...] | None
    other_inputs: tuple[TraceNode, ...]
    argument_shapes: list[tuple[int, ...]] = field(default_factory=list)
    """The shapes of all tensor arguments, including those that do not depend on the input."""
    end: int = 0
    output: TraceNode | None = None
    output_shape: tuple[int, ...] | None = None
    outputs: list[Output] = field(default_factory=list)
    """All returned tensors. `output` is the node of the first."""
    has_side_effects: bool = False
    """Whether the call stored an activation, such as shared keys, in an argument or attribute."""
    arange_lengths: list[int] = field(default_factory=list)
    """The length of each `torch.arange` that the module's own code created."""
    output_template: Any = None
    """The return value, with every tensor replaced by an empty one."""
    children: list[Call] = field(default_factory=list)
    footprint: Footprint = field(default_factory=Footprint)
    """The cumulative footprint of the pass at the end of this call."""

    def is_active_at(self, timestamp: int) -> bool:
        return self.start < timestamp < self.end

    def iter_calls(self) -> Iterator[Call]:
        """Yield this call and all nested calls, in pre-order."""
        yield self
        for child in self.children:
            yield from child.iter_calls()

    def find_outermost_calls(self, predicate: Callable[[Call], bool]) -> Iterator[Call]:
        """Yield the nested calls that satisfy `predicate`, without descending into them."""
        for child in self.children:
            yield from [child] if predicate(child) else child.find_outermost_calls(predicate)


@dataclass
class Trace:
    root: Call
    calls: dict[nn.Module, list[Call]]
    nodes: list[TraceNode]


def trace_forward_pass(root: nn.Module, inputs: list[Tensor], run: Callable[[], Any]) -> Trace:
    """Trace `run`, which must call `root` once, recording every tensor derived from `inputs`."""
    recorder = _Recorder()
    for tensor in inputs:
        recorder.nodes_by_tensor[tensor] = TraceNode("input", tuple(tensor.shape), 0)
    with ExitStack() as stack:
        for path, module in root.named_modules():
            enter = functools.partial(recorder.enter_module, path)
            stack.enter_context(attach_pre_hook(module, enter))
            stack.enter_context(attach_forward_hook(module, recorder.exit_module))
            stack.enter_context(
                reroute_attention(module, lambda call: _TracedAttention(recorder, call))
            )
        with recorder:
            run()
    return Trace(recorder.calls[root][0], dict(recorder.calls), recorder.nodes)


class _Recorder(FunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.nodes_by_tensor = WeakIdKeyDictionary()
        self.nodes: list[TraceNode] = []
        self.calls: dict[nn.Module, list[Call]] = defaultdict(list)
        self.is_paused = False
        self._call_stack: list[Call] = []
        self._timestamps_by_line: dict[CallSite, list[int]] = defaultdict(list)
        self._timestamp = 0
        self._container_arguments: dict[Call, tuple[Any, tuple[TraceNode, ...]]] = {}
        self._mask_timestamps = WeakIdKeyDictionary()
        self._allocations = AllocationTracker()

    def _advance_timestamp(self) -> int:
        self._timestamp += 1
        return self._timestamp

    def _get_node(self, value: Any) -> TraceNode | None:
        return self.nodes_by_tensor.get(value) if isinstance(value, Tensor) else None

    def _collect_nodes(self, value: Any) -> tuple[TraceNode, ...]:
        if isinstance(value, tuple | list | Mapping):
            items = value.values() if isinstance(value, Mapping) else value
            return tuple(node for item in items for node in self._collect_nodes(item))
        return (node,) if (node := self._get_node(value)) else ()

    def enter_module(
        self, path: str, module: nn.Module, args: tuple, kwargs: dict[str, Any]
    ) -> None:
        tensor = find_input_tensor(module, args, kwargs)
        argument_nodes = self._collect_nodes((args, kwargs))
        node = self._get_node(tensor)
        parent = self._call_stack[-1] if self._call_stack else None
        other_nodes = tuple(other for other in argument_nodes if other is not node)
        call = Call(
            module, path, parent, self._advance_timestamp(), node, _get_shape(tensor), other_nodes
        )
        call.argument_shapes = [tuple(value.shape) for _, value in iter_tensors((args, kwargs))]
        if parent:
            parent.children.append(call)
        self.calls[module].append(call)
        self._call_stack.append(call)
        containers = [value for value in (*args, *kwargs.values()) if not torch.is_tensor(value)]
        self._container_arguments[call] = containers, self._collect_nodes(containers)

    def exit_module(self, module: nn.Module, args: tuple, output: Any) -> None:
        call = self._call_stack[-1]
        tensor = find_first_tensor(output)
        if call.input and not self._get_node(tensor) and _get_shape(tensor) == call.input_shape:
            # A Triton or CUDA kernel wrote the output through a pointer, bypassing function modes.
            node = TraceNode(
                OPAQUE_KERNEL,
                call.input.shape,
                self._advance_timestamp(),
                (call.input,),
                owner=call,
            )
            self._add_node(node, tensor)
        call.footprint = self._allocations.footprint
        self._call_stack.pop()
        call.end, call.output, call.output_shape = (
            self._advance_timestamp(),
            self._get_node(tensor),
            _get_shape(tensor),
        )
        call.outputs = [
            Output(keys, tuple(t.shape), self._get_node(t)) for keys, t in iter_tensors(output)
        ]
        call.output_template = map_tensors(lambda t: t.new_empty(0), output)
        if call.output:
            call.output.returned_by.append(call)
        containers, initial_nodes = self._container_arguments.pop(call)
        call.has_side_effects |= self._collect_nodes(containers) != initial_nodes
        if self._collect_nodes(
            [value for name, value in vars(module).items() if name not in _TORCH_MODULE_ATTRIBUTES]
        ):
            for enclosing in (*self._call_stack, call):
                enclosing.has_side_effects = True

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        output = args[0] if name == "__setitem__" else result
        if self.is_paused or not self._call_stack:
            return result
        if name in _PYTHON_CONVERSIONS and (node := self._get_node(args[0])):
            node.last_read_timestamp = self._advance_timestamp()
        if find_first_tensor(output) is None:
            return result
        self._record_metadata(name, output)
        if is_factory_function(name):
            return result
        line = get_call_site(func)
        self._timestamps_by_line[line].append(self._advance_timestamp())
        if name not in ALIAS_FUNCTIONS:
            self.record_operation(name, output, args, kwargs or {}, line)
            if args and output is args[0] and (base := compat.get_view_base(output)) is not None:
                self.record_operation(
                    "filled", base, (base, output), {}, line
                )  # A write through a view.
        elif args and output is not args[0]:
            self.record_operation(name, output, args[:1], {}, line)
        return result

    def _record_metadata(self, name: str, output: Any) -> None:
        """Record `arange` lengths and mask creation times, even for input-independent tensors."""
        if name == "arange":
            self._call_stack[-1].arange_lengths.append(len(output))
        if isinstance(output, Tensor) and output.ndim == 4:
            self._mask_timestamps[output] = self._timestamp

    def record_attention(self, call: Attention, output: Tensor) -> None:
        self.record_operation("attention", output, (call.q, call.k, call.v), {}, None)
        if node := self._get_node(output):
            masks = (mask for _, mask in iter_tensors((call.mask, call.args, call.kwargs)))
            mask_timestamp = max((self._mask_timestamps.get(mask, 0) for mask in masks), default=0)
            is_eager = call.function is call.eager_function
            node.attention_record = AttentionRecord(
                call.is_causal, call.supports_dense_masks, is_eager, mask_timestamp
            )

    def record_operation(
        self, name: str, output: Any, args: Any, kwargs: Any, line: CallSite | None
    ) -> None:
        inputs = self._collect_nodes((args, kwargs))
        owner = self._call_stack[-1]
        if not inputs:
            return
        timestamps = self._timestamps_by_line[line] if line else [self._advance_timestamp()]
        occurrence = len(timestamps) - 1 - bisect.bisect(timestamps, owner.start)
        arguments = tuple(map(self._get_node, args))
        for node in inputs:
            node.last_read_timestamp = self._timestamp
        for tensor in output if isinstance(output, tuple | list) else [output]:
            if isinstance(tensor, Tensor):
                shape = tuple(tensor.shape)
                node = TraceNode(
                    name, shape, self._timestamp, inputs, arguments, owner, line, occurrence
                )
                self._add_node(node, tensor)

    def _add_node(self, node: TraceNode, tensor: Any) -> None:
        self.nodes_by_tensor[tensor] = node
        self.nodes.append(node)
        with compat.disable_torch_functions():
            self._allocations.add_tensor(tensor)


@dataclass
class _TracedAttention:
    """Records a call of transformers' attention function as one node, for any implementation."""

    recorder: _Recorder
    call: Attention

    def compute_attention(self) -> tuple[Tensor, Any]:
        output, weights = self._run_untraced(self.call.compute_attention)
        self.recorder.record_attention(self.call, output)
        return output, weights

    def read_matrix(self, get_matrix: MatrixGetter, hidden_key_value: float) -> Tensor:
        """Read a matrix for an open `HookManager`, untraced because it is not model code."""
        return self._run_untraced(lambda: get_matrix(self.call))

    def replace_matrix(
        self, matrix: Tensor, hidden_key_value: float, update: CallUpdater
    ) -> Attention:
        return update(self.call, matrix)

    def _run_untraced(self, function: Callable[[], Any]) -> Any:
        self.recorder.is_paused = True
        result = function()
        self.recorder.is_paused = False
        return result


def _get_shape(tensor: Tensor | None) -> tuple[int, ...] | None:
    return None if tensor is None else tuple(tensor.shape)
