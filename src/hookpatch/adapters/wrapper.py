"""`ModelWrapper`: a uniform way to call a module, whether or not it comes from transformers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hookpatch.adapters.rotary import (
    get_max_unscaled_length,
    get_scaled_context_length,
    reset_rope_scaling,
)
from hookpatch.backends.quantization import find_quantized_layers
from hookpatch.backends.rank_group import RankGroup, find_rank_group
from hookpatch.backends.upcasting import HALF_DTYPES, TERM_COUNT, downcast_tensors
from hookpatch.errors import InputError
from hookpatch.hooks.tensors import find_first_tensor, get_forward_parameter_names, map_tensors
from hookpatch.utils import compat
from hookpatch.utils.provenance import Precision

type Batch = dict[str, Any]
"""A model's keyword arguments. Token ids use `INPUT_IDS`, and other unnamed tensors `RAW_INPUT`."""
INPUT_IDS = "input_ids"
DECODER_INPUT_IDS = "decoder_input_ids"
RAW_INPUT = "input"

CONCAT_SUFFIX = "[]"
"""The suffix of a batch key, as in "pixel_values[]", that has several items for each example.

The batch stores `[example, item, ...]`, and the model receives the items concatenated on one axis.
"""

_CONTEXT_FIELDS = ("max_position_embeddings", "n_positions", "max_seq_len", "block_size")


class ModelWrapper:
    """Calls a module, and exposes the properties that are known without running it."""

    def __init__(self, module: nn.Module, precision: Precision = "float32") -> None:
        self.module = module
        self.precision = precision
        self.term_count: int | None = None if precision == "native" else 0
        """The value of `TERM_COUNT` in analyses. `calibrate_arithmetic` may raise it from 0."""
        self.split_failure_reason: str | None = None
        """The reason why split products are disabled on a device that supports them."""
        get_base_model = getattr(module, "get_base_model", None)
        self.base_model: Any = get_base_model() if get_base_model else module
        """The module without its PEFT wrapper, whose `forward` hides the model's signature."""
        self.config = getattr(self.base_model, "config", None)
        self.forward_parameters = get_forward_parameter_names(self.base_model)
        self.is_transformers_model = hasattr(self.base_model, "main_input_name")

    @property
    def name(self) -> str:
        return getattr(self.base_model, "name_or_path", "") or type(self.base_model).__name__

    def get_config_value(self, name: str) -> Any:
        """Return the field `name` of the config or of its `text_config`, or None."""
        configs = (self.config, getattr(self.config, "text_config", None))
        return next(
            (value for config in configs if (value := getattr(config, name, None)) is not None),
            None,
        )

    @property
    def is_encoder_decoder(self) -> bool:
        return (
            bool(self.get_config_value("is_encoder_decoder"))
            and DECODER_INPUT_IDS in self.forward_parameters
        )

    @property
    def can_generate(self) -> bool:
        return self.is_transformers_model and self.base_model.can_generate()

    @property
    def embedding(self) -> nn.Module | None:
        """The token embedding module, or None if the model does not take token ids."""
        if not self.is_transformers_model:
            return next(
                (module for module in self.module.modules() if isinstance(module, nn.Embedding)),
                None,
            )
        if self.base_model.main_input_name != INPUT_IDS:
            return None
        # An encoder may have its own embedding module, tied to the model's.
        encoder_embedding = (
            getattr(self.base_model.get_encoder(), "embed_tokens", None)
            if self.is_encoder_decoder
            else None
        )
        return encoder_embedding or self.base_model.get_input_embeddings()

    @property
    def vocab_size(self) -> int | None:
        """The number of input token ids, or None if it cannot be determined reliably."""
        return (
            getattr(self.embedding, "num_embeddings", None) if self.is_transformers_model else None
        )

    @property
    def context_length(self) -> int | None:
        """The maximum number of tokens that the model supports."""
        configured_length = self._configured_context_length
        return configured_length and get_scaled_context_length(
            configured_length, self.get_config_value("rope_parameters")
        )

    def is_rope_rescaled_at(self, width: float) -> bool:
        """Whether a batch padded to `width` tokens rescales RoPE, even for its shorter prompts."""
        return width > get_max_unscaled_length(
            self._configured_context_length, self.get_config_value("rope_parameters")
        )

    @property
    def _configured_context_length(self) -> int | None:
        return next(
            (
                length
                for name in _CONTEXT_FIELDS
                if (length := self.get_config_value(name) or 0) > 0
            ),
            None,
        )

    @property
    def placeholder_token_ids(self) -> dict[str, int]:
        """The placeholder token ids of "image" and "video" inputs, for those that the model has."""
        ids = {
            modality: self.get_config_value(f"{modality}_token_id")
            for modality in ("image", "video")
        }
        return {modality: token for modality, token in ids.items() if token is not None}

    @property
    def pad_id(self) -> int:
        ids = (self.get_config_value(name) for name in ("pad_token_id", "eos_token_id"))
        return next((i for i in ids if isinstance(i, int) and i >= 0), 0)

    @property
    def device(self) -> torch.device:
        """The device for inputs. Offloaded (meta) weights are skipped, as they move their input."""
        devices = (parameter.device for parameter in self.module.parameters())
        return next((device for device in devices if device.type != "meta"), torch.device("cpu"))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of probes, metrics and learned tensors: at least float32."""
        return torch.promote_types(self.weight_dtype, torch.float32)

    @property
    def activation_dtype(self) -> torch.dtype:
        """The dtype in which the model computes during an analysis."""
        return self.weight_dtype if self.precision == "native" else self.dtype

    @property
    def has_native_rounding(self) -> bool:
        """Whether analyses use the model's own 16-bit or quantized arithmetic."""
        is_native = self.precision == "native"
        return is_native and (self.has_16_bit_weights or bool(find_quantized_layers(self.module)))

    @property
    def rank_group(self) -> RankGroup | None:
        """The ranks over which the weights are sharded, if they are."""
        return find_rank_group(self.module)

    @property
    def weight_dtype(self) -> torch.dtype:
        dtypes = (p.dtype for p in self.module.parameters() if p.is_floating_point())
        return next(dtypes, torch.float32)

    @property
    def has_16_bit_weights(self) -> bool:
        return any(
            p.is_floating_point() and p.element_size() == 2 for p in self.module.parameters()
        )

    def build_arguments(self, batch: Batch) -> tuple[tuple, Batch]:
        """Convert `batch` to the module's `(args, kwargs)`, on the module's device."""
        device = self.device
        kwargs = dict(map_tensors(lambda tensor: tensor.to(device), batch))
        for key in [key for key in kwargs if key.endswith(CONCAT_SUFFIX)]:
            kwargs[key.removesuffix(CONCAT_SUFFIX)] = torch.cat(list(kwargs.pop(key)))
        if INPUT_IDS in kwargs and "attention_mask" in self.forward_parameters:
            # Without a mask, some models treat every occurrence of the pad token id as padding.
            kwargs.setdefault("attention_mask", torch.ones_like(kwargs[INPUT_IDS]))
        positional_keys = [
            key
            for key in (INPUT_IDS, RAW_INPUT)
            if key in kwargs and key not in self.forward_parameters
        ]
        return tuple(kwargs.pop(key) for key in positional_keys), kwargs

    def __call__(self, batch: Batch, *, last: int | None = None) -> Any:
        """Run a forward pass with no KV cache. Logits before the `last` positions are optional."""
        if TERM_COUNT.get() is None and (dtype := self.activation_dtype) in HALF_DTYPES:
            batch = downcast_tensors(batch, dtype)
        args, kwargs = self.build_arguments(batch)
        if "use_cache" in self.forward_parameters or (
            self.is_transformers_model and self.get_config_value("use_cache")
        ):
            kwargs["use_cache"] = False
        if last and "logits_to_keep" in self.forward_parameters:
            kwargs["logits_to_keep"] = last
        with reset_rope_scaling(self.module, self.get_config_value("rope_parameters")):
            return self.module(*args, **kwargs)

    def generate_tokens(self, batch: Batch, settings: dict[str, Any]) -> Any:
        args, kwargs = self.build_arguments(batch)
        with reset_rope_scaling(self.module, self.get_config_value("rope_parameters")):
            return self.module.generate(*args, **kwargs | settings)  # type: ignore[operator]


def find_cache(values: Mapping[str, Any]) -> Any:
    """Return the cache in `values`, a model's arguments or outputs, under any of its names."""
    return next((values[name] for name in compat.CACHE_NAMES if values.get(name) is not None), None)


def get_logits(output: Any) -> Tensor:
    """Return the logits in a model's output, or else its first tensor."""
    named_logits = (
        output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    )
    logits = find_first_tensor(output if named_logits is None else named_logits)
    if logits is None:
        raise InputError(f"The model returned a {type(output).__name__} with no tensor in it.")
    return logits
