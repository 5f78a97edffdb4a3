"""Determines whether a model is causal. This is a structural property, so no tolerance is used."""

import torch
from torch import Tensor

from hookpatch.adapters.probe import (
    PERTURBED_POSITION,
    PROBE_ROW_COUNT,
    can_perturb_token,
    use_probe_mode,
)
from hookpatch.adapters.wrapper import INPUT_IDS, Batch, ModelWrapper, get_logits
from hookpatch.hooks.hook_points import Hooks, ModuleOutput
from hookpatch.hooks.state import disable_inference_mode, set_grad_mode
from hookpatch.hooks.tensors import map_tensors


def has_equal_prefix_logits(probe_logits: Tensor) -> bool:
    """Whether the two probe rows have bitwise equal logits before the perturbed token."""
    is_per_token = probe_logits.ndim == 3 and len(probe_logits) == PROBE_ROW_COUNT
    return is_per_token and torch.equal(*probe_logits[:, :PERTURBED_POSITION])


def is_causal(wrapper: ModelWrapper, example: Batch, logits_match: bool) -> bool:
    """Whether changing the token at `PERTURBED_POSITION` affects no earlier token's logits.

    If `logits_match`, the earlier logits are bitwise equal and the model is causal. Otherwise the
    difference may be rounding, for example when experts receive different numbers of tokens. The
    gradient is then tested, because it is exactly 0 where there is no dependency.
    """
    if not can_perturb_token(wrapper, example):
        return wrapper.can_generate
    if logits_match:
        return True
    gradient = _compute_prefix_logit_gradient(wrapper, example)
    if gradient is None or not gradient.any():  # Some kernels propagate no gradient.
        return wrapper.can_generate
    return not gradient[0, PERTURBED_POSITION].any()


@disable_inference_mode()
def _compute_prefix_logit_gradient(wrapper: ModelWrapper, example: Batch) -> Tensor | None:
    """Return the gradient `[1, pos, d]` at the token embeddings, or None if it is unavailable."""
    zeros: list[Tensor] = []

    def add_zero(embeddings: Tensor) -> Tensor:
        zeros.append(torch.zeros_like(embeddings, requires_grad=True))
        return embeddings + zeros[0]

    assert wrapper.embedding is not None
    with use_probe_mode(wrapper), set_grad_mode(True), Hooks() as hooks:
        hooks.add_hook(ModuleOutput(wrapper.embedding), add_zero, call=0)
        try:
            earlier_logits = get_logits(wrapper(map_tensors(torch.clone, example)))[
                :, :PERTURBED_POSITION
            ]
            [gradient] = torch.autograd.grad(
                earlier_logits, zeros, torch.randn_like(earlier_logits)
            )
        except RuntimeError:
            return None
    token_count = example[INPUT_IDS].shape[1]
    is_per_token = gradient.shape[:-1].numel() == token_count  # Some models insert extra tokens.
    return gradient.nan_to_num().reshape(1, token_count, -1) if is_per_token else None
