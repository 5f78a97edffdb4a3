"""Reads and writes an activation in a basis, such as the features of a sparse autoencoder.

The model only computes the activation `x`. A basis decomposes it into the latents, `encode(x)`, and
the reconstruction error, `x - decode(latents)`. A write to either adds only the resulting
difference to `x`. So a write to the latents preserves the error, and a no-op write preserves `x`.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from hookpatch.errors import InputError, SiteError
from hookpatch.hooks.state import disable_inference_mode, set_grad_mode
from hookpatch.utils.contents import iter_contents

type BasisComponent = Literal["codes", "error", "context"]
"""The latents ("codes"), the reconstruction error, or the "context".

For a basis that normalizes its input, the context is the activation whose scale `decode` restores.
"""
_PROBE_TOKEN_COUNT = 4


class Basis(Protocol):
    """Any object with `encode` and `decode`, which operate on the last axis of `[token, d]`."""

    def encode(self, x: Tensor, /) -> Tensor: ...

    def decode(self, latents: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class SavedBasis:
    """The placeholder for a basis in a saved file, which stores its name but not its weights."""

    name: str

    def encode(self, x: Tensor) -> Tensor:
        raise SiteError(f"A file does not hold the weights of {self.name}; give the basis itself.")

    decode = encode


def validate_basis(basis: object) -> None:
    if not all(callable(getattr(basis, name, None)) for name in ("encode", "decode")):
        hint = ""
        if hasattr(basis, "shape"):
            hint = " For a matrix, write hp.Directions(matrix)."
        elif isinstance(basis, str | tuple):
            hint = " Give the SAE itself, as its own library loads it."
        raise SiteError(f"A basis needs encode() and decode(); {type(basis)} lacks them.{hint}")


def get_basis_weights(value: object) -> list[Tensor]:
    """Return the floating-point tensors of a basis, including those of nested modules and bases."""
    if isinstance(value, Tensor):
        return [value] if value.is_floating_point() else []
    if isinstance(value, nn.Module):
        members: Iterable = [*value.parameters(), *value.buffers()]
    else:
        members = getattr(value, "__dict__", {}).values() if hasattr(value, "decode") else ()
    return [weight for member in members for weight in get_basis_weights(member)]


def get_basis_name(basis: Basis) -> str:
    """Return the name of `basis` in files: its class, and a hash of its weights and settings."""
    if isinstance(basis, SavedBasis):
        return basis.name
    digest = hashlib.sha256()
    for item in iter_contents(basis, {}):
        # An array whose last axis has length 1 holds the scales that `encode` saved for `decode`.
        if isinstance(item, Tensor | np.ndarray | float | int) and np.shape(item)[-1:] != (1,):
            values = item.detach().cpu().float() if isinstance(item, Tensor) else item
            digest.update(np.asarray(values).tobytes())
    return f"{type(basis).__name__} {digest.hexdigest()[:12]}"


@dataclass(frozen=True)
class BasisTransform:
    """Applies a basis to the activation at a resolved site. Heads are concatenated first."""

    basis: Basis = field(compare=False)
    basis_id: int
    """`id(basis)`, which is compared instead of `basis` because a basis may be unhashable."""
    has_heads: bool
    units: tuple[int, ...] | None
    """The indices of the heads or neurons that the basis receives, or None for all."""

    @classmethod
    def from_basis(
        cls, basis: Basis, has_heads: bool = False, units: tuple | None = None
    ) -> BasisTransform:
        return cls(basis, id(basis), has_heads, units)

    def compute_component(self, activation: Tensor, component: BasisComponent) -> Tensor:
        x = self.get_vectors(activation)
        if component == "context":
            return x
        latents = self.encode(x)
        return latents if component == "codes" else x - self.decode(latents, x)

    def get_vectors(self, activation: Tensor) -> Tensor:
        """Return the `[..., d]` input of the basis from `activation`, in at least float32."""
        if self.units is not None:
            activation = activation[self._unit_index]
        activation = activation.flatten(-2) if self.has_heads else activation
        return activation.to(torch.promote_types(activation.dtype, torch.float32))

    def add_delta(self, activation: Tensor, delta: Tensor) -> Tensor:
        """Return `activation` plus `delta`, which is shaped like the result of `get_vectors`."""
        delta = delta.unflatten(-1, (-1, activation.shape[-1])) if self.has_heads else delta
        if self.units is None:
            return (activation + delta).to(activation.dtype)
        activation = activation.clone()
        activation[self._unit_index] += delta
        return activation

    def encode(self, x: Tensor) -> Tensor:
        return self._call_basis("encode", x)

    def decode(self, latents: Tensor, like: Tensor) -> Tensor:
        """Decode `latents`. Call it once, right after `encode`, whose scaling it may invert."""
        return self._call_basis("decode", latents, like.shape[-1])

    def decode_with_context(self, context: Tensor, latents: Tensor) -> Tensor:
        self.encode(context)
        return self.decode(latents, context)

    def compute_latent_gradients(self, x: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Return the latents of `x`, and `gradient` backpropagated from `x` to those latents."""
        with disable_inference_mode():
            latents = self.encode(x.clone()).detach()
            with set_grad_mode(True):
                leaf = latents.detach().requires_grad_()
                decoded = self.decode(leaf, x)
            if not decoded.requires_grad:
                raise SiteError(f"{self._class_name}.decode has no gradient.")
            return latents, torch.autograd.grad(decoded, leaf, gradient.to(decoded))[0]

    @torch.no_grad()
    def validate_token_independence(self, width: int) -> None:
        """Raise `InputError` if the basis is random, or a token's latents depend on the batch."""
        generator = torch.Generator().manual_seed(0)
        probe_tokens, other_tokens = torch.randn(
            2, _PROBE_TOKEN_COUNT, width, generator=generator, device="cpu"
        )

        def run_with_other_tokens(other_tokens: Tensor) -> Tensor:
            x = torch.cat([probe_tokens, other_tokens])
            latents = self.encode(x)
            return torch.cat([latents, self.decode(latents, x)], dim=1)[:_PROBE_TOKEN_COUNT]

        if not run_with_other_tokens(other_tokens).allclose(
            run_with_other_tokens(10 * other_tokens), 1e-3, 1e-5, equal_nan=True
        ):
            raise InputError(
                f"This {self._class_name} gives a token latents that vary between calls or with "
                "the rest of the batch, as BatchTopK and dropout do in training. Use its inference "
                "variant, or call .eval()."
            )

    @property
    def _class_name(self) -> str:
        """The class name of the user's basis, even if `hp.features` has wrapped it."""
        return type(getattr(self.basis, "sae", self.basis)).__name__

    @property
    def _unit_index(self) -> tuple:
        units = list(self.units or ())
        return (..., units, slice(None)) if self.has_heads else (..., units)

    @cached_property
    def _largest_weight(self) -> Tensor | None:
        """The largest weight, which determines the device and dtype of the basis's inputs."""
        weight = max(get_basis_weights(self.basis), key=Tensor.numel, default=None)
        if weight is not None and weight.element_size() < 4:
            raise SiteError(
                f"This {self._class_name} computes in {weight.dtype}, whose rounding is "
                "larger than most features' effects. Convert it with .float()."
            )
        return weight

    def _call_basis(
        self, method_name: str, inputs: Tensor, expected_width: int | None = None
    ) -> Tensor:
        name = f"{self._class_name}.{method_name}"
        tokens = inputs.reshape(-1, inputs.shape[-1])
        tokens = tokens if self._largest_weight is None else tokens.to(self._largest_weight)
        try:
            outputs: Any = getattr(self.basis, method_name)(tokens)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:
            raise SiteError(f"{name} fails on vectors of {tokens.shape[1]}: {error}") from error
        has_valid_shape = (
            isinstance(outputs, Tensor) and outputs.ndim == 2 and len(outputs) == len(tokens)
        )
        if not has_valid_shape or expected_width not in (None, outputs.shape[1]):
            shape = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
            raise SiteError(
                f"{name} must give one vector for each token, and gave {shape} for "
                f"{tuple(tokens.shape)}. hp.features adapts the SAEs of SAELens and sparsify."
            )
        return outputs.to_dense().to(inputs).reshape(*inputs.shape[:-1], -1)


class DecomposedActivation:
    """An activation decomposed into replaceable `components`, whose writes are applied jointly.

    Applying writes separately would differ, as `encode(decode(latents))` need not equal `latents`.
    """

    def __init__(self, basis_transform: BasisTransform, activation: Tensor) -> None:
        self.basis_transform = basis_transform
        self._activation = activation
        x = basis_transform.get_vectors(activation)
        latents = basis_transform.encode(x)
        self._decoded = basis_transform.decode(latents, x)
        self.components: dict[BasisComponent, Tensor] = {
            "codes": latents,
            "error": x - self._decoded,
            "context": x,
        }
        self._original_components = dict(self.components)

    def get_activation(self) -> Tensor:
        """Return the activation plus the difference that the writes to `components` cause."""
        components = self.components
        original = self._original_components
        delta = components["error"] - original["error"]
        if (
            components["codes"] is not original["codes"]
            or components["context"] is not original["context"]
        ):
            decoded = self.basis_transform.decode_with_context(
                components["context"], components["codes"]
            )
            delta = delta + (decoded - self._decoded)
        return self.basis_transform.add_delta(self._activation, delta)
