"""`StackedCache`: cached layers stacked into one tensor that exposes the layers' gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hookpatch.utils import compat


def stack_layers(layers: Sequence[Tensor]) -> Tensor:
    """Stack `layers` along a new first axis, on the device of the first layer."""
    stack = torch.stack([layer.to(layers[0].device) for layer in layers])
    if not stack.requires_grad:
        return stack
    stack = stack.as_subclass(StackedCache)
    stack.layers = list(layers)
    return stack


class StackedCache(Tensor):
    """A stack of cached activations that redirects gradient queries to the original `layers`.

    The stack is built after the forward pass, so the model's output depends only on `layers`. An
    integer index returns the original layer tensor. Otherwise it behaves as an ordinary tensor.
    """

    layers: list[Tensor]

    def retain_grad(self) -> None:
        for layer in self.layers:
            layer.retain_grad()

    @property
    def grad(self) -> Tensor | None:  # type: ignore[override]
        return _stack_gradients([layer.grad for layer in self.layers], self.layers)

    def register_hook(self, hook: Callable) -> Any:
        raise TypeError("Register the hook on one layer of the cache, as in cache[kind, layer].")

    @classmethod
    def __torch_function__(
        cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__getitem__ and isinstance(args[0], cls) and type(args[1]) is int:
            return args[0].layers[args[1]]
        with compat.disable_subclass_functions():
            if func is torch.autograd.grad:
                return _compute_gradients(*args, **kwargs or {})
            return func(*args, **kwargs or {})


def _compute_gradients(outputs: Any, inputs: Sequence[Tensor], **options: Any) -> tuple:
    input_groups = [
        tensor.layers if isinstance(tensor, StackedCache) else [tensor] for tensor in inputs
    ]
    gradients = iter(
        torch.autograd.grad(
            outputs, [leaf for input_group in input_groups for leaf in input_group], **options
        )
    )
    return tuple(
        _stack_gradients([next(gradients) for _ in input_group], input_group)
        if isinstance(tensor, StackedCache)
        else next(gradients)
        for tensor, input_group in zip(inputs, input_groups, strict=True)
    )


def _stack_gradients(gradients: Sequence[Tensor | None], layers: list[Tensor]) -> Tensor | None:
    if all(gradient is None for gradient in gradients):
        return None
    pairs = zip(gradients, layers, strict=True)
    filled = [
        torch.zeros_like(layer) if gradient is None else gradient for gradient, layer in pairs
    ]
    return torch.stack([gradient.to(layers[0].device) for gradient in filled])
