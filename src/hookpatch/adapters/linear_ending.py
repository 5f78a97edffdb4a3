"""Linearizes the layers after the last block, to compute each writer's contribution to a logit."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hookpatch.adapters.arithmetic import use_arithmetic
from hookpatch.adapters.ends import unembed_states
from hookpatch.adapters.structure import ModelStructure
from hookpatch.errors import SiteError
from hookpatch.hooks.modes import FunctionMode
from hookpatch.hooks.state import disable_inference_mode, set_grad_mode

_NORM_SCALE_FUNCTIONS = frozenset(
    {"pow", "__pow__", "square", "var", "std", "norm", "linalg_vector_norm", "sqrt", "rsqrt"}
)
_MAX_RELATIVE_ERROR = 1e-4


class ReadoutDirection(NamedTuple):
    """Linearized scores: each row's score is `vectors[row] @ states[row]` plus a constant."""

    vectors: Tensor
    scores: Tensor
    is_before_softcap: bool


@disable_inference_mode()
def compute_readout_direction(
    structure: ModelStructure, states: Tensor, score: Callable[[Tensor], Tensor]
) -> ReadoutDirection:
    """Return the readout direction of a linear `score` of the logits, for `[row, d]` `states`."""
    wrapper = structure.wrapper
    # Native kernels would hide the norm from the mode, and are too imprecise to test linearity.
    with use_arithmetic(wrapper, wrapper.term_count or 0), set_grad_mode(True):
        states = states.detach().to(wrapper.dtype, copy=True).requires_grad_()
        with _FrozenNormMode(structure.logits_shape[-1]) as mode:
            logits = unembed_states(structure, torch.cat([states, torch.zeros_like(states[:1])]))
        state_logits = logits[:-1]
        scores = score(state_logits)
        vectors, logit_weights = torch.autograd.grad(scores.sum(), [states, state_logits])
    terms = vectors * states.detach()
    constant = logit_weights @ logits[-1].detach()
    error = (scores.detach() - constant).to(terms) - terms.sum(1)
    magnitude = terms.abs().sum(1) + (logit_weights * state_logits.detach()).abs().sum(1).to(terms)
    if not (error.abs() <= _MAX_RELATIVE_ERROR * magnitude).all():
        raise SiteError("its logits are not linear in the last state, even with the norm frozen")
    return ReadoutDirection(vectors, scores.detach(), mode.has_softcap)


class _FrozenNormMode(FunctionMode):
    """Detaches the scale factor of each norm, and skips any logit softcap."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.vocab_size = vocab_size
        self.has_softcap = False

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name == "tanh" and args[0].shape[-1] == self.vocab_size:
            self.has_softcap = True
            return args[0]
        if name in ("layer_norm", "rms_norm"):
            return (_apply_frozen_layer_norm if name == "layer_norm" else _apply_frozen_rms_norm)(
                *args, **kwargs
            )
        result = func(*args, **kwargs)
        return result.detach() if name in _NORM_SCALE_FUNCTIONS else result


def _apply_frozen_rms_norm(
    x: Tensor, shape: Any, weight: Any = None, eps: float | None = None
) -> Tensor:
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    normed = x * (x.detach().square().mean(-1, keepdim=True) + eps).rsqrt()
    return normed if weight is None else normed * weight


def _apply_frozen_layer_norm(
    x: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    normed = _apply_frozen_rms_norm(x - x.mean(-1, keepdim=True), shape, weight, eps)
    return normed if bias is None else normed + bias
