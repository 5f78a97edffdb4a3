"""Hook points, where a tensor can be intercepted, and `Hooks`, which attaches functions to them.

A hook function maps a tensor to a tensor. A read-only hook function returns its argument, and the
model then continues with the same tensor object.
"""

import functools
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from hookpatch.hooks.modes import FunctionMode
from hookpatch.hooks.state import attach_forward_hook, attach_pre_hook, patch_attribute
from hookpatch.hooks.tensors import (
    HookFunction,
    KeyPath,
    find_first_tensor,
    find_input_tensor,
    get_nested_item,
    replace_first_tensor,
    replace_input_tensor,
)
from hookpatch.utils import compat


class HookPoint(Protocol):
    """A hashable location in a forward pass at which a tensor can be intercepted."""

    def attach_hook(self, stack: ExitStack, hook_fn: HookFunction) -> None:
        """Apply `hook_fn` to the tensor at this hook point until `stack` closes.

        If `Hooks` supplied `hook_fn`, it accepts a second argument: a constraint on every write.
        """


class Hooks(ExitStack):
    """Applies hook functions at hook points in the order added, and removes them all on exit."""

    def __init__(self) -> None:
        super().__init__()
        self._hook_fns: dict[HookPoint, list[tuple[int | None, HookFunction]]] = {}
        self.callback(self._hook_fns.clear)  # They may hold tensors in a cycle with `self`.
        self.call_counts: Counter[HookPoint] = Counter()
        """The number of times each hook point was reached. Clear it before each forward pass."""

    def add_hook(self, point: HookPoint, hook_fn: HookFunction, call: int | None = None) -> None:
        """Apply `hook_fn` at `point` on every call, or only on the call with index `call`."""
        if point not in self._hook_fns:
            self._hook_fns[point] = []
            point.attach_hook(self, functools.partial(self._apply_hook_fns, point))
        self._hook_fns[point].append((call, hook_fn))

    def _apply_hook_fns(
        self, point: HookPoint, tensor: Tensor, constraint: HookFunction | None = None
    ) -> Tensor:
        self.call_counts[point] += 1
        for call, hook_fn in self._hook_fns[point]:
            if call is None or call == self.call_counts[point] - 1:
                new = hook_fn(tensor)
                tensor = constraint(new) if constraint and new is not tensor else new
        return tensor


@dataclass(frozen=True)
class ModuleInput:
    """The hook point at a module's first tensor argument, whether positional or keyword."""

    module: nn.Module

    def attach_hook(self, stack: ExitStack, hook_fn: HookFunction) -> None:
        def hook(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
            old = find_input_tensor(module, args, kwargs)
            if old is None or (new := hook_fn(old)) is old:
                return None
            return replace_input_tensor(module, args, kwargs, new)

        stack.enter_context(attach_pre_hook(self.module, hook))


@dataclass(frozen=True)
class KeywordArgument:
    """The hook point at the keyword argument `name` of a module."""

    module: nn.Module
    name: str

    def attach_hook(self, stack: ExitStack, hook_fn: HookFunction) -> None:
        def hook(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
            return args, kwargs | {self.name: hook_fn(kwargs[self.name])}

        stack.enter_context(attach_pre_hook(self.module, hook))


@dataclass(frozen=True)
class ModuleOutput:
    """The hook point at the first tensor of a module's output, or of the output item at `keys`."""

    module: nn.Module
    keys: KeyPath = ()
    runs_first: bool = False
    """Whether this hook runs before the module's other forward hooks."""

    def attach_hook(self, stack: ExitStack, hook_fn: HookFunction) -> None:
        def hook(module: nn.Module, args: tuple, output: Any) -> Any:
            old = find_first_tensor(get_nested_item(output, self.keys))
            if old is None or (new := hook_fn(old)) is old:
                return None
            return replace_first_tensor(output, new, self.keys)

        stack.enter_context(attach_forward_hook(self.module, hook, prepend=self.runs_first))


class CallSite(NamedTuple):
    """A torch function's name, and the source line that calls it."""

    function: str
    code: CodeType
    line_number: int


def get_call_site(function: Callable, depth: int = 1) -> CallSite:
    """Return the call site of `function`. `__torch_function__` is `depth` frames up the stack."""
    frame = sys._getframe(depth)
    while frame.f_back and (
        frame.f_code.co_name == "__torch_function__"
        or frame.f_globals.get("__name__") in compat.DISPATCH_MODULES
    ):
        frame = frame.f_back
    return CallSite(getattr(function, "__name__", ""), frame.f_code, frame.f_lineno)


type _EditArguments = Callable[[tuple], tuple]
type _EditResult = Callable[[tuple, Tensor], Tensor]
"""Maps the edited arguments and the result to a new result."""


@dataclass(frozen=True)
class Operand:
    """The hook point at an argument or the result of a torch function in a module's `forward`.

    It reaches tensors that cross no module boundary, such as `term` in `stream + term * scale`. The
    call is identified by its source line, so operations in other hooks cannot be mistaken for it.
    """

    module: nn.Module
    line: CallSite
    occurrence: int
    argument: int | None
    """The index of the positional argument, or None for the result."""

    def attach_hook(self, stack: ExitStack, hook_fn: HookFunction) -> None:
        def edit_arguments(args: tuple) -> tuple:
            i = self.argument
            return args if i is None else (*args[:i], hook_fn(args[i]), *args[i + 1 :])

        def edit_result(args: tuple, result: Tensor) -> Tensor:
            return hook_fn(result) if self.argument is None else result

        self.intercept_call(stack, edit_arguments, edit_result)

    def intercept_call(
        self, stack: ExitStack, edit_arguments: _EditArguments, edit_result: _EditResult
    ) -> None:
        """Apply `edit_arguments` to the call's positional arguments, and `edit_result` after it."""
        forward = self.module.forward

        @functools.wraps(forward)
        def run_intercepted_forward(*args: Any, **kwargs: Any) -> Any:
            with _OperandInterceptor(self, edit_arguments, edit_result):
                return forward(*args, **kwargs)

        stack.enter_context(patch_attribute(self.module, "forward", run_intercepted_forward))


class _OperandInterceptor(FunctionMode):
    def __init__(
        self, operand: Operand, edit_arguments: _EditArguments, edit_result: _EditResult
    ) -> None:
        super().__init__()
        self.operand = operand
        self.edit_arguments = edit_arguments
        self.edit_result = edit_result
        self.call_count = 0

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        line = self.operand.line
        if getattr(func, "__name__", "") != line.function or get_call_site(func) != line:
            return func(*args, **kwargs)
        self.call_count += 1
        if self.call_count - 1 != self.operand.occurrence:
            return func(*args, **kwargs)
        new_args = self.edit_arguments(args)
        result = self.edit_result(new_args, func(*new_args, **kwargs))
        is_in_place = line.function.endswith("_") and not line.function.endswith("__")
        return args[0].copy_(result) if is_in_place and result is not args[0] else result
