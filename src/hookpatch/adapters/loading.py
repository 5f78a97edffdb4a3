"""Loads a model and its tokenizer by name, with no pickles and no remote code."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
lazy import transformers
lazy from transformers import AutoTokenizer

from hookpatch.adapters.wrapper import ModelWrapper
from hookpatch.errors import InputError

_HUB_OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token"),
    "trust_remote_code",
)


def get_hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of `options` that control where files are loaded from."""
    return {"trust_remote_code": False} | {k: options[k] for k in _HUB_OPTIONS if k in options}


def load_pretrained(name: str, *, device: str | None = None, **options: Any) -> nn.Module:
    """Load the architecture that a checkpoint declares.

    The default dtype is float32 on the CPU, and the checkpoint's own on an accelerator.
    """
    hub_kwargs = get_hub_options(options)
    if device is not None and _validate_device(device).type != "cpu":
        options["device_map"] = {"": device}  # Avoids holding the whole model in CPU memory.
    default_dtype = "auto" if _is_loaded_on_accelerator(options) else torch.float32
    legacy_dtype = options.pop("torch_dtype", None)  # The older name of `dtype`.
    dtype = options.pop("dtype", None) or legacy_dtype or default_dtype
    options = hub_kwargs | {"dtype": dtype, "use_safetensors": True} | options
    try:
        base_name = _find_adapter_base(name, hub_kwargs)
        # An adapter's revision and subfolder are not those of its base model.
        base_hub_kwargs = {
            key: hub_kwargs[key] for key in hub_kwargs.keys() - {"revision", "subfolder"}
        }
        config: Any = options.get("config") or transformers.AutoConfig.from_pretrained(
            base_name or name, **(base_hub_kwargs if base_name else hub_kwargs)
        )
        declared_classes = (
            getattr(transformers, class_name, None) for class_name in config.architectures or ()
        )
        architecture = next(filter(None, declared_classes), None) or _get_auto_model_class(config)
        module = architecture.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise InputError(f"The model {name!r} could not be loaded: {error}") from error
    if base_name:
        module.name_or_path = name  # Results must not be labelled as the base model's.
    return module


def _find_adapter_base(name: str, hub_kwargs: dict[str, Any]) -> str | None:
    """Return the base model's name if `name` contains only a PEFT adapter, and None otherwise."""
    locations = {key: hub_kwargs[key] for key in hub_kwargs.keys() - {"trust_remote_code"}}

    def find_file(file_name: str) -> str | None:
        with suppress(OSError):
            return transformers.utils.cached_file(name, file_name, **locations)
        return None

    if find_file("config.json") or not (config_path := find_file("adapter_config.json")):
        return None
    config = json.loads(Path(config_path).read_bytes())
    if not transformers.utils.is_peft_available():
        raise InputError("it is an adapter, which needs `pip install peft`.")
    if not find_file("adapter_model.safetensors"):
        raise InputError("the adapter has no adapter_model.safetensors, and pickles are not read.")
    is_plain_lora = config.get("peft_type") == "LORA" and not config.get("alora_invocation_tokens")
    if not is_plain_lora or config.get("task_type") not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
        raise InputError(
            "only a plain LoRA adapter of a language model loads by name. Load this adapter with "
            "peft, and pass the PeftModel."
        )
    if not config.get("base_model_name_or_path"):
        raise InputError("its adapter_config.json has no base_model_name_or_path.")
    return config["base_model_name_or_path"]


def _is_loaded_on_accelerator(options: dict[str, Any]) -> bool:
    """Whether these options of `from_pretrained` put any weight on an accelerator."""
    device_map = options.get("device_map")
    is_sharded = any(options.get(name) for name in ("tp_plan", "tp_size", "distributed_config"))
    if is_sharded or device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        return _has_accelerator()
    devices = device_map.values() if isinstance(device_map, dict) else [device_map]
    return any(str(device) not in ("None", "cpu", "disk") for device in devices)


def _has_accelerator() -> bool:
    return torch.accelerator.is_available()


def _get_auto_model_class(config: Any) -> Any:
    is_encoder_decoder = getattr(config, "is_encoder_decoder", False)
    return (
        transformers.AutoModelForSeq2SeqLM
        if is_encoder_decoder
        else transformers.AutoModelForCausalLM
    )


def _validate_device(device: str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device {device!r} cannot be used: {error}") from error


def resolve_tokenizer(
    wrapper: ModelWrapper, tokenizer_or_name: Any, options: dict[str, Any]
) -> Any:
    """Return `tokenizer_or_name`, loading it if it is a name.

    If it is None, load the model's own tokenizer, or return None if the model has none.
    """
    if tokenizer_or_name is not None and not isinstance(tokenizer_or_name, str):
        return tokenizer_or_name
    name = tokenizer_or_name or getattr(wrapper.base_model, "name_or_path", "")
    if not name or (
        tokenizer_or_name is None and wrapper.embedding is None and not wrapper.can_generate
    ):
        return None
    tokenizer = _load_tokenizer(
        name, get_hub_options(options), is_required=tokenizer_or_name is not None
    )
    base_name = getattr(wrapper.config, "name_or_path", "")
    # An adapter with no tokenizer uses that of its base model.
    if tokenizer is None and tokenizer_or_name is None and base_name not in ("", name):
        return _load_tokenizer(base_name, get_hub_options({}), is_required=False)
    return tokenizer


def _load_tokenizer(name: str, hub_kwargs: dict[str, Any], is_required: bool) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **hub_kwargs)
    except (OSError, ValueError, TypeError) as error:
        if not is_required:
            return None
        raise InputError(f"The tokenizer {name!r} could not be loaded: {error}") from error
    # A directory with no tokenizer files still loads, as a tokenizer with only special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None
