"""Detects breaks in a model's autograd graph, which would make an estimate zero or incomplete.

Autograd does not report `no_grad`, `detach`, rounding, or kernels without a backward. So the
forward pass runs in a torch function mode that tracks every tensor derived from one of its leaves.
"""

import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hookpatch.adapters.structure import ModelStructure
from hookpatch.adapters.trace import is_factory_function
from hookpatch.engine.executors.passes import LogitChunk
from hookpatch.errors import InputError
from hookpatch.hooks.hook_points import get_call_site
from hookpatch.hooks.modes import FunctionMode
from hookpatch.hooks.state import attach_forward_hook
from hookpatch.hooks.tensors import find_first_tensor, find_input_tensor, iter_tensors
from hookpatch.utils import compat

_PACKAGE_DIRECTORY = str(Path(__file__).parent)
_STEP_FUNCTIONS = frozenset(
    {"round", "round_", "floor", "floor_", "ceil", "ceil_", "trunc", "sign"}
)
_FIRST_ARGUMENT_FUNCTIONS = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})
_ALLOCATING_FUNCTIONS = frozenset({"empty", "empty_like", "empty_strided", "new_empty"})
# These functions ignore the contents of their first argument, so it may be uninitialized.
_OVERWRITING_FUNCTIONS = frozenset(
    {"__setitem", "copy", "fill", "zero", "index_copy", "index_put", "scatter", "masked_scatter"}
    | {"masked_fill", "normal", "uniform", "bernoulli", "addmm", "baddbmm"}
)
_DISCRETE_DTYPES = (
    torch.bool,
    torch.int64,
)  # Masks and indices are not expected to carry gradients.


class _GraphBreak(NamedTuple):
    """The location at which a tensor was disconnected from the autograd graph."""

    location: str
    had_gradient: bool
    """Whether the tensor still required a gradient, through another path or a weight."""
    is_uninitialized: bool = False
    """Whether no torch function has written this buffer. A custom kernel may have done so."""


class GradientTracker(FunctionMode):
    """A context manager for a forward pass. Call `validate_gradient_paths` on the pass's logits."""

    def __init__(self, structure: ModelStructure) -> None:
        super().__init__()
        self._tracked = WeakIdKeyDictionary()
        self._kernel_calls = structure.opaque_calls
        self._hooks = ExitStack()

    def __enter__(self) -> Self:
        for call in self._kernel_calls:
            check = functools.partial(self._check_kernel, call.path)
            self._hooks.enter_context(attach_forward_hook(call.module, check, with_kwargs=True))
        super().__enter__()
        return self

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        super().__exit__(error_type, error, traceback)
        self._hooks.close()

    def _check_kernel(
        self, path: str, module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any
    ) -> None:
        """Track a tensor through a module that runs a custom kernel instead of torch functions."""
        source = find_input_tensor(module, args, kwargs)
        result = find_first_tensor(output)
        if source is not None and result is not None and self._is_tracked(source):
            location = self._get_break_location(source) or (
                None if result.requires_grad else f"the module {path}"
            )
            self._tracked[result] = location and _GraphBreak(location, result.requires_grad)

    def validate_gradient_paths(self, logit_chunks: Iterable[LogitChunk]) -> None:
        """Raise `InputError` if the logits depend on a leaf through a non-differentiable path."""
        if location := next(
            filter(None, (self._get_break_location(chunk.values) for chunk in logit_chunks)), None
        ):
            raise InputError(
                f"The model cuts the gradient between these sites and its output, at {location}, "
                "as no_grad, detach and kernels with no backward do. An estimate would miss that "
                "path. Patch exactly instead, with patch_sweep or method='exact'."
            )

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        output = args[0] if name == "__setitem__" else result
        if not isinstance(output, Tensor | tuple | list):
            return result
        output_tensors = [
            tensor for _, tensor in iter_tensors(output) if tensor.dtype not in _DISCRETE_DTYPES
        ]
        if output_tensors and name in _ALLOCATING_FUNCTIONS and output_tensors[0].numel():
            self._tracked[output_tensors[0]] = _GraphBreak(
                _format_call_location(func), False, is_uninitialized=True
            )
        if (
            not output_tensors
            or is_factory_function(name)
            or name in _ALLOCATING_FUNCTIONS
            or _is_softmax_stabilizer(name, output_tensors[0])
        ):
            return result
        if "out" in (kwargs or {}):
            self._mark_initialized(output_tensors[0])
        elif args and isinstance(args[0], Tensor) and name.rstrip("_") in _OVERWRITING_FUNCTIONS:
            self._mark_initialized(args[0])
        input_tensors = iter_tensors(
            args[:1] if name in _FIRST_ARGUMENT_FUNCTIONS else (args, kwargs)
        )
        if sources := [tensor for _, tensor in input_tensors if self._is_tracked(tensor)]:
            inherited_location = next(filter(None, map(self._get_break_location, sources)), None)
            for tensor in output_tensors:
                if (base := self._get_uninitialized_base(tensor)) is None:
                    location = inherited_location or (
                        _format_call_location(func) if _is_graph_break(name, tensor) else None
                    )
                    self._tracked[tensor] = location and _GraphBreak(location, tensor.requires_grad)
                else:
                    self._tracked[tensor] = self._tracked[base]
        return result

    def _get_uninitialized_base(self, tensor: Tensor) -> Tensor | None:
        base = _get_base(tensor)
        graph_break = self._tracked.get(base)
        return (
            base
            if graph_break and graph_break.is_uninitialized and not base.requires_grad
            else None
        )

    def _mark_initialized(self, tensor: Tensor) -> None:
        for buffer in (tensor, _get_base(tensor)):
            if (graph_break := self._tracked.get(buffer)) and graph_break.is_uninitialized:
                del self._tracked[buffer]

    def _is_tracked(self, tensor: Tensor) -> bool:
        base = _get_base(tensor)
        is_leaf = base.requires_grad and base.is_leaf and not isinstance(base, nn.Parameter)
        return is_leaf or tensor in self._tracked

    def _get_break_location(self, tensor: Tensor) -> str | None:
        graph_break = self._tracked.get(tensor)
        # A custom autograd function runs without gradients, and then attaches one to its output.
        is_reconnected = graph_break and tensor.requires_grad and not graph_break.had_gradient
        return graph_break.location if graph_break and not is_reconnected else None


def _get_base(tensor: Tensor) -> Tensor:
    base = compat.get_view_base(tensor)
    return tensor if base is None else base


def _is_graph_break(name: str, output: Tensor) -> bool:
    has_no_backward = output.grad_fn is not None and "NotImplemented" in output.grad_fn.name()
    return not output.requires_grad or has_no_backward or name in _STEP_FUNCTIONS


def _is_softmax_stabilizer(name: str, output: Tensor) -> bool:
    """Whether `output` is a row maximum, which a stable softmax subtracts and may detach."""
    return name in ("max", "amax") and output.shape[-1:] in ((), (1,))


def _format_call_location(function: Callable) -> str:
    line = get_call_site(function, depth=2)
    if line.code.co_filename.startswith(
        _PACKAGE_DIRECTORY
    ):  # The leaf was added with gradients disabled.
        return "the site itself"
    return f"line {line.line_number} of {line.code.co_filename}"
