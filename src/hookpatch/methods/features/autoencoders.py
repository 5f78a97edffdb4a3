"""Adapts SAELens and sparsify autoencoders to the basis protocol, without importing either."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from hookpatch.adapters.kernels import FastMatmulMode
from hookpatch.errors import InputError
from hookpatch.hooks.basis import validate_basis

_UNFOLDED_NORMALIZATIONS = ("expected_average_only_in", "covariance_whitening")


@dataclass(frozen=True, eq=False, repr=False)
class Autoencoder:
    """A basis that wraps `sae` and returns dense latents, whichever library `sae` is from."""

    MADE_OF = ("sae", "is_centred", "input_bias")

    sae: Any
    is_centred: bool = False
    """Whether each token's mean is subtracted before encoding."""
    explained_variance: float = float("nan")
    active_features: float = float("nan")
    """The mean number of nonzero latents per token."""
    input_bias: Tensor | None = None
    """A constant in the model's activation that was absent from the SAE's training data."""
    _attributes: dict[str, Any] = field(default_factory=dict)
    """Attributes that the SAE set on itself during the last call, which its `decode` may need."""

    def encode(self, x: Tensor) -> Tensor:
        tokens = x.reshape(-1, x.shape[-1])
        tokens = tokens - tokens.mean(-1, keepdim=True) if self.is_centred else tokens
        tokens = tokens if self.input_bias is None else tokens - self.input_bias.to(tokens)
        with FastMatmulMode(), self._isolate_attributes():
            latents = self.sae.encode(tokens[:, None] if self._expects_head_axis else tokens)
        if self._returns_top_k_indices:
            dense = latents.top_acts.new_zeros(len(tokens), self.sae.num_latents)
            latents = dense.scatter(1, latents.top_indices, latents.top_acts)
        return latents.to_dense().reshape(*x.shape[:-1], -1)

    def decode(self, codes: Tensor) -> Tensor:
        tokens = codes.reshape(-1, codes.shape[-1])
        with FastMatmulMode(), self._isolate_attributes(self._attributes):
            if (
                self._returns_top_k_indices
            ):  # sparsify's `decode` gives inactive features no gradient.
                decoded = tokens @ self.sae.W_dec + self.sae.b_dec
            else:
                decoded = self.sae.decode(tokens)
        decoded = decoded.reshape(*codes.shape[:-1], -1)
        return decoded if self.input_bias is None else decoded + self.input_bias.to(decoded)

    @contextmanager
    def _isolate_attributes(self, initial: dict[str, Any] | None = None) -> Iterator[None]:
        """Restore the SAE's attributes on exit, and save those that it set, such as `d_head`."""
        attributes = getattr(self.sae, "__dict__", {})
        original = dict(attributes)
        attributes |= initial or {}
        try:
            yield
        finally:
            stored = {k: v for k, v in attributes.items() if original.get(k, self) is not v}
            self._attributes.clear()
            self._attributes.update(stored)
            attributes.clear()
            attributes |= original

    @property
    def _expects_head_axis(self) -> bool:
        """Whether SAELens flattens a head axis. The input is already flat, so it gets one head."""
        return getattr(self.sae, "hook_z_reshaping_mode", False)

    @property
    def _returns_top_k_indices(self) -> bool:
        return type(self.sae).__module__.partition(".")[0] == "sparsify"

    def __repr__(self) -> str:
        suffix = ", centred" if self.is_centred else ""
        return (
            f"<{type(self.sae).__name__}{suffix}: explains "
            f"{self.explained_variance:.0%} with {self.active_features:.0f} active features>"
        )


def validate_autoencoder(sae: Any) -> None:
    validate_basis(sae)
    config = getattr(sae, "cfg", None)
    name = type(sae).__name__
    if getattr(config, "transcode", False) or "Transcoder" in name:
        raise InputError(f"This {name} is a transcoder: it decodes to another site than it reads.")
    if getattr(config, "skip_connection", False):
        raise InputError(f"This {name} has a skip connection, which bypasses its features.")
    if (scaling := getattr(config, "normalize_activations", None)) in _UNFOLDED_NORMALIZATIONS:
        raise InputError(
            f"This {name} expects its input scaled by {scaling}, and does not do that itself. "
            "Fold that into its weights, as SAELens does when it saves a trained one."
        )
    if hasattr(sae, "encode_with_predictions"):
        raise InputError(
            f"This {name} depends on earlier tokens, and a basis must encode each token "
            "independently."
        )


def get_sae_metadata(sae: Any, name: str) -> Any:
    """Return the field `name` of the SAE's SAELens metadata, or None if it is missing."""
    return getattr(getattr(getattr(sae, "cfg", None), "metadata", None), name, None)


def has_weight_processing(sae: Any, option: str) -> bool:
    """Whether the SAE's metadata shows that TransformerLens processed weights with `option`."""
    return bool((get_sae_metadata(sae, "model_from_pretrained_kwargs") or {}).get(option))


def is_trained_on_centred_inputs(sae: Any) -> bool:
    return has_weight_processing(sae, "center_writing_weights")
