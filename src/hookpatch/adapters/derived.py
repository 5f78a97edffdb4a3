"""Hook points for tensors that a model defines implicitly but never materializes."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hookpatch.adapters.attention_call import MASK_THRESHOLD
from hookpatch.backends.unsharding import gather_tensor
from hookpatch.errors import SiteError
from hookpatch.hooks.hook_points import ModuleInput, Operand
from hookpatch.hooks.state import attach_forward_hook
from hookpatch.hooks.tensors import HookFunction, find_input_tensor
from hookpatch.utils import compat


def get_plain_weight(module: nn.Module) -> Tensor | None:
    """Return the `[in, out]` weight of a plain, unsharded linear layer, or None for any other."""
    is_local = _is_plain_linear(module) and not compat.is_dtensor(module.weight)
    return _get_matrix(module) if is_local else None


def _is_plain_linear(module: nn.Module) -> bool:
    if type(module) is not nn.Linear and not compat.is_transposed_linear(module):
        return False
    weight = module.weight
    is_stored = isinstance(weight, nn.Parameter) and not weight.is_meta
    return is_stored and not compat.is_quantized(module) and not compat.is_offloaded(module)


def _get_matrix(module: Any) -> Tensor:
    weight = gather_tensor(module.weight)
    return weight if compat.is_transposed_linear(module) else weight.T


def get_effective_weight(module: nn.Module, sample_input: Tensor) -> Tensor:
    """Return the effective `[in, out]` matrix of a linear layer, even if adapted or offloaded."""
    if _is_plain_linear(module):
        return _get_matrix(module)
    if compat.is_activated_lora(module):
        raise SiteError(
            "An activated LoRA applies another matrix after its invocation tokens, so this method "
            "cannot divide the layer among heads or neurons. Exact sweeps can."
        )
    # Large inputs prevent the weights from being lost to rounding when the bias is added.
    width = sample_input.shape[-1]
    scale = 256
    basis = (
        torch.eye(width + 1, width, dtype=sample_input.dtype, device=sample_input.device) * scale
    )
    outputs = module.forward(basis[None])[0]
    return (outputs[:-1] - outputs[-1]) / scale


@dataclass(frozen=True)
class HeadTerms:
    """Each head's output times its slice of the output projection: `[..., head, d]`."""

    projection: nn.Module
    head_count: int

    def attach_hook(self, stack: ExitStack, hook_fn: HookFunction) -> None:
        def edit_head_terms(
            module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Tensor
        ) -> Any:
            z = find_input_tensor(module, args, kwargs)
            assert z is not None
            if compat.is_activated_lora(module):
                old = self._run_each_head(z, kwargs)
            else:
                old = self._multiply_by_head(z)
            new = hook_fn(old)
            return None if new is old else output + (new - old).sum(-2).to(output)

        # Prepend the hook, so that edits to the projection's full output see the updated sum.
        stack.enter_context(
            attach_forward_hook(self.projection, edit_head_terms, with_kwargs=True, prepend=True)
        )

    def _multiply_by_head(self, z: Tensor) -> Tensor:
        weight = get_effective_weight(self.projection, z).unflatten(0, (self.head_count, -1))
        by_head = z.to(weight).reshape(-1, *weight.shape[:2]).transpose(0, 1)
        return torch.bmm(by_head, weight).transpose(0, 1).unflatten(0, z.shape[:-1])

    def _run_each_head(self, z: Tensor, kwargs: dict[str, Any]) -> Tensor:
        """Run the projection once per head, for a layer whose matrix depends on the token."""
        head_masks = torch.eye(self.head_count, device=z.device).repeat_interleave(
            z.shape[-1] // self.head_count, dim=1
        )
        bias = self.projection.forward(torch.zeros_like(z), **kwargs)
        terms = [
            self.projection.forward(z * head_mask.to(z), **kwargs) - bias
            for head_mask in head_masks
        ]
        return torch.stack(terms, dim=-2)


@dataclass(frozen=True)
class SharedNormInput:
    """The residual stream input of `reader`, where attention and the MLP share one `norm`."""

    norm: nn.Module
    reader: nn.Module

    def attach_hook(self, stack: ExitStack, hook_fn: HookFunction) -> None:
        streams: list[Tensor] = []

        def record_stream(stream: Tensor) -> Tensor:
            streams[:] = [stream]
            return stream

        def renormalize_stream(normed: Tensor) -> Tensor:
            old = streams.pop()
            new = hook_fn(old)
            return normed if new is old else self.norm.forward(new)

        ModuleInput(self.norm).attach_hook(stack, record_stream)
        ModuleInput(self.reader).attach_hook(stack, renormalize_stream)


@dataclass(frozen=True)
class SoftmaxPart:
    """The "scores" or the "pattern" of attention that calls softmax directly in model code."""

    softmax: Operand
    part: str

    def attach_hook(self, stack: ExitStack, hook_fn: Callable[..., Tensor]) -> None:
        def edit_scores(args: tuple) -> tuple:
            if self.part != "scores":
                return args
            is_masked = _find_masked_keys(args[0])
            old = args[0].masked_fill(is_masked, -torch.inf)
            new = hook_fn(old, lambda scores: scores.masked_fill(is_masked, -torch.inf))
            # The second fill blocks the NaN gradient of a fully masked row.
            return args if new is old else (new.masked_fill(new.isneginf(), -torch.inf), *args[1:])

        def edit_pattern(args: tuple, pattern: Tensor) -> Tensor:
            scores = args[0]
            pattern = pattern.masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
            if self.part != "pattern":
                return pattern
            return hook_fn(pattern, lambda new: new.masked_fill(_find_masked_keys(scores), 0))

        self.softmax.intercept_call(stack, edit_scores, edit_pattern)


def _find_masked_keys(scores: Tensor) -> Tensor:
    """Return True where `scores`, which include the mask, are far below their row's maximum."""
    return scores.isneginf() | (scores < scores.amax(-1, keepdim=True) - MASK_THRESHOLD)
