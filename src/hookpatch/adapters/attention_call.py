"""`Attention`: one call of transformers' attention function, with its scores and its pattern.

An *attention matrix* is a tensor `[example, head, pos, key]`, such as the scores or the pattern.
These come from the model's own eager function, which applies its softcaps, biases and sinks.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from hookpatch.adapters.tolerance import is_within_tolerance
from hookpatch.errors import SiteError
from hookpatch.hooks.modes import FunctionMode
from hookpatch.utils import compat

MASK_THRESHOLD = 9e3
"""The minimum by which a mask lowers a masked key's score. The oldest models use 10,000."""
_ADD_FUNCTIONS = frozenset({"add", "add_", "__add__", "__iadd__", "__radd__"})
_NO_PATTERN_MESSAGE = (
    "The pattern cannot be rebuilt under this attention function. Load the model with "
    "attn_implementation='sdpa' or 'eager'."
)

type MatrixGetter = Callable[[Attention], Tensor]
type CallUpdater = Callable[[Attention, Tensor], Attention]


class AttentionLike(Protocol):
    """An `Attention`, or a substitute that does the same computation in another tensor layout.

    `hidden_key_value` fills an attention matrix at keys that exist in only one of the two layouts.
    """

    def compute_attention(self) -> tuple[Tensor, Any]:
        """Return the output, `[example, pos, head, d_head]`, and the attention weights, if any."""

    def read_matrix(self, get_matrix: MatrixGetter, hidden_key_value: float) -> Tensor:
        """Apply the getter to the underlying calls, and return the matrix in the hooks' layout."""

    def replace_matrix(
        self, matrix: Tensor, hidden_key_value: float, update: CallUpdater
    ) -> AttentionLike:
        """Return a copy in which `update` gives each underlying call its slice of the matrix."""


@dataclass
class Attention:
    """One call of an attention function. Tensors are `[example, head, pos, d_head]`."""

    module: nn.Module
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Any
    args: tuple
    kwargs: dict[str, Any]
    function: Callable
    eager_function: Callable
    edited_scores: Tensor | None = None
    """If set, replaces the input of the softmax."""
    fully_masked_rows: Tensor | None = None
    """`[example, head or 1, pos, 1]`: True for queries whose keys were all masked by an edit."""

    @property
    def is_causal(self) -> bool:
        """Whether `mask=None` implies a causal mask. It never does in eager attention."""
        is_causal_flag = self.kwargs.get("is_causal")
        is_causal_flag = (
            getattr(self.module, "is_causal", True) if is_causal_flag is None else is_causal_flag
        )
        return bool(is_causal_flag) and self.function is not self.eager_function

    @property
    def supports_dense_masks(self) -> bool:
        """Whether `function` is known to accept any mask of shape `[example, 1, pos, key]`.

        Other functions, such as flash attention, interpret the mask as a padding mask. A dense mask
        makes them index out of bounds, which leaves a GPU unusable.
        """
        return self.function is self.eager_function or compat.is_sdpa(self.function)

    def compute_attention(self) -> tuple[Tensor, Any]:
        if self.fully_masked_rows is None:
            return self._call_function(self.function, self.mask)
        if self.edited_scores is None and self.supports_dense_masks:
            output, weights = self._call_function(self.function, self.mask)
        else:
            output, weights = self._run_eager()
        if self.function is self.eager_function and weights is not None:
            weights = weights.masked_fill(self.fully_masked_rows, 0)
        else:
            weights = None
        return output.masked_fill(self.fully_masked_rows.transpose(1, 2), 0).to(
            self.q.dtype
        ), weights

    def read_matrix(self, get_matrix: MatrixGetter, hidden_key_value: float) -> Tensor:
        return get_matrix(self)

    def replace_matrix(
        self, matrix: Tensor, hidden_key_value: float, update: CallUpdater
    ) -> Attention:
        return update(self, matrix)

    def compute_pattern(self) -> Tensor:
        pattern = self._run_eager()[1].to(self.q.dtype)
        return (
            pattern
            if self.fully_masked_rows is None
            else pattern.masked_fill(self.fully_masked_rows, 0)
        )

    def compute_scores(self) -> Tensor:
        """Return the input of the softmax, with -inf at masked keys."""
        try:
            self._run_eager(_raise_scores_captured)
        except _ScoresCaptured as found:
            return found.scores.masked_fill(self.find_masked_keys(), -torch.inf)
        raise SiteError("its attention function does not add the mask to its scores")

    def compute_key_bias(self) -> Tensor:
        """Return a bias `[example, 1, pos, key]` that is -inf at masked keys and 0 elsewhere."""
        is_masked = self.find_masked_keys().all(1, keepdim=True)
        return self.q.new_zeros(()).masked_fill(is_masked, -torch.inf)

    def find_masked_keys(self) -> Tensor:
        """Return `[example, head or 1, pos, key]`: True where a query cannot attend to a key."""
        if self.edited_scores is not None:
            is_masked = self.edited_scores.isneginf()
        else:
            is_masked = self._get_additive_mask(self.q.dtype) < -MASK_THRESHOLD
        if self.fully_masked_rows is not None:
            is_masked = is_masked | self.fully_masked_rows
        return is_masked.expand(len(self.q), -1, self.q.shape[2], -1)

    def replace_scores(self, scores: Tensor) -> Attention:
        empty_rows = scores.isneginf().all(-1, keepdim=True)
        return replace(
            self, edited_scores=scores.masked_fill(empty_rows, 0), fully_masked_rows=empty_rows
        )

    def apply_key_bias(self, bias: Tensor) -> Attention:
        """Return a copy of this call that also masks the keys at which `bias` is -inf."""
        is_masked = self.find_masked_keys() | bias.isneginf()
        empty_rows = is_masked.all(-1, keepdim=True)
        mask = self._get_additive_mask(self.q.dtype).masked_fill(is_masked, -torch.inf)
        # The softmax of an all -inf row is NaN, so such a row runs unmasked and is then zeroed.
        return replace(self, mask=mask.masked_fill(empty_rows, 0), fully_masked_rows=empty_rows)

    def replace_pattern(self, pattern: Tensor) -> Attention:
        """Return a call whose output is the values weighted by `pattern`."""

        def compute_weighted_values(
            module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any
        ) -> tuple:
            values = v.repeat_interleave(pattern.shape[1] // v.shape[1], dim=1)
            return (pattern.to(values.dtype) @ values).transpose(1, 2), None

        return replace(
            self, args=(), kwargs={}, function=compute_weighted_values, fully_masked_rows=None
        )

    def validate_pattern(self) -> None:
        """Raise `SiteError` if an unknown `function` does not match the eager pattern."""
        if not self.supports_dense_masks:
            output, _ = self.compute_attention()
            expected, _ = self.replace_pattern(self.compute_pattern()).compute_attention()
            is_attended = output.any(-1, keepdim=True)  # The output is zero at padding positions.
            if not is_within_tolerance(expected * is_attended, output, output.dtype):
                raise SiteError(_NO_PATTERN_MESSAGE)

    def _run_eager(self, on_scores: Callable[[Tensor], Tensor] | None = None) -> tuple[Tensor, Any]:
        """Run eager attention, in at least float32 if it replaces a fused kernel.

        Fused attention keeps its scores in float32 regardless of the model's dtype.
        """
        dtype = self.q.dtype
        if self.function is not self.eager_function:
            dtype = torch.promote_types(dtype, torch.float32)
        call = replace(self, q=self.q.to(dtype), k=self.k.to(dtype), v=self.v.to(dtype))
        mask = self._get_additive_mask(dtype)
        if self.edited_scores is not None:
            on_scores = self.edited_scores.to
        if on_scores is None:
            return call._call_function(self.eager_function, mask)
        with _ScoreInterceptor(mask, on_scores):
            return call._call_function(self.eager_function, mask)

    def _get_additive_mask(self, dtype: torch.dtype) -> Tensor:
        """Return the 4D additive mask that is equivalent to the masking done by `function`."""
        mask = self.mask
        query_count = self.q.shape[2]
        key_count = self.k.shape[2]
        if isinstance(mask, Tensor) and mask.ndim == 4:
            return to_additive_mask(mask[..., :key_count], dtype)
        if self.supports_dense_masks:
            is_visible = self.q.new_ones(1, 1, query_count, key_count, dtype=torch.bool)
            return to_additive_mask(
                is_visible.tril() if self.is_causal and query_count > 1 else is_visible, dtype
            )
        if mask is not None and not isinstance(mask, Tensor):
            raise SiteError(_NO_PATTERN_MESSAGE)
        # In flash attention, the queries align with the last keys and the window is a keyword.
        key_indices = torch.arange(key_count, device=self.q.device)
        distance = key_indices[None, None, key_count - query_count :, None] - key_indices
        is_visible = distance.abs() < (self.kwargs.get("sliding_window") or key_count)
        is_visible &= (distance >= 0) | (not self.is_causal)
        if mask is not None:
            is_visible = is_visible & mask[:, None, None, -key_count:].bool()
        return to_additive_mask(is_visible, dtype)

    def _call_function(self, function: Callable, mask: Any) -> tuple[Tensor, Any]:
        return function(self.module, self.q, self.k, self.v, mask, *self.args, **self.kwargs)


def to_additive_mask(mask: Any, dtype: torch.dtype) -> Any:
    """Convert a boolean `mask` to an additive one, which every attention function accepts."""
    if isinstance(mask, Tensor) and mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)
    return mask


class _ScoreInterceptor(FunctionMode):
    """Applies `on_scores` to the sum of the attention scores and `mask`.

    The softmax's argument is unsuitable: a model with sinks appends them and shifts each row.
    """

    def __init__(self, mask: Tensor, on_scores: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._masks = [mask]
        self._on_scores = on_scores

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if not any(argument is mask for argument in args for mask in self._masks):
            return result
        if getattr(func, "__name__", "") in _ADD_FUNCTIONS:
            return self._on_scores(result)
        if isinstance(result, Tensor):  # The function may slice or cast the mask first.
            self._masks.append(result)
        return result


class _ScoresCaptured(Exception):
    """Carries the scores out of the eager function, aborting it before the softmax."""

    def __init__(self, scores: Tensor) -> None:
        self.scores = scores


def _raise_scores_captured(scores: Tensor) -> Tensor:
    raise _ScoresCaptured(scores)
