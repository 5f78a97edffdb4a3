"""Tiny random causal language models, one per Hugging Face architecture, built from configs.

Set HF_HUB_OFFLINE=1: with the `kernels` package installed, importing GPT-Neo looks up Hub kernels.
"""

import copy
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCAB = 128
HIDDEN = 64
LAYERS = 4
HEADS = 4
WINDOW = 4

# Each size with the names that config classes give it. A name is set only where it is a field.
_NAMES_BY_SIZE: list[tuple[float, str]] = [
    (VOCAB, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    (HIDDEN, "hidden_size d_model n_embd emb_dim embed_dim"),
    (LAYERS, "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers"),
    (LAYERS, "num_decoder_layers num_encoder_layers"),
    (1, "depth num_blocks first_k_dense_replace num_dense_layers n_group topk_group n_groups"),
    (HEADS, "num_attention_heads num_heads n_head n_heads swa_num_attention_heads"),
    (HEADS, "decoder_attention_heads encoder_attention_heads"),
    (HEADS, "num_decoder_attention_heads num_encoder_attention_heads"),
    (2, "num_key_value_heads swa_num_key_value_heads"),
    (32, "head_dim swa_head_dim kv_channels dim_head"),
    (WINDOW, "sliding_window sliding_window_size window_size attention_window_size"),
    (WINDOW, "attention_chunk_size"),
    (128, "max_position_embeddings n_positions n_ctx max_seq_len"),
    (96, "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dff dim_ff"),
    (96, "d_inner intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size"),
    (96, "mlp_only_intermediate_size"),
    # Mixture of experts.
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (2, "num_experts_per_tok moe_k moe_topk moe_top_k"),
    (48, "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size"),
    (48, "shared_experts_intermediate_size moe_shared_expert_intermediate_size"),
    (48, "expert_ffn_hidden_size"),
    # Latent and sparse attention.
    (24, "kv_lora_rank q_lora_rank o_lora_rank v_head_dim"),
    (16, "qk_nope_head_dim index_head_dim"),
    (32, "indexer_head_dim"),
    (8, "qk_rope_head_dim rotary_dim"),
    (2, "index_n_heads index_num_heads indexer_n_heads o_groups"),
    # State-space layers and linear attention.
    (8, "mamba_n_heads mamba_num_heads state_size ssm_state_size mamba_d_state"),
    (8, "chunk_size mamba_chunk_size"),
    (16, "mamba_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim"),
    (4, "linear_num_heads linear_num_value_heads"),
    (2, "linear_num_key_heads"),
    (2 * HIDDEN, "mamba_d_ssm"),
    # Side streams.
    (8, "hidden_size_per_layer_input laurel_rank hc_lowrank adapter_rank"),
    # Multipliers that default to 1 but are not 1 in released checkpoints.
    (0.5, "residual_multiplier attention_multiplier lm_head_multiplier attention_out_multiplier"),
    (2.0, "logits_scaling"),
]
_SIZES = {name: size for size, names in _NAMES_BY_SIZE for name in names.split()}

_SET_EVEN_IF_NONE = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")

# Lists with one entry per layer.
_PER_LAYER = ("layer_types", "mlp_layer_types", "layers_block_type")

_HYBRID = ["linear_attention", "full_attention"] * 2
_SLIDING = ["sliding_attention", "full_attention"] * 2
_WINDOWED = {"use_sliding_window": True, "sliding_window": WINDOW, "layer_types": _SLIDING}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}

_OVERRIDES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4}},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4_text": {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "helium": {"head_dim": HIDDEN // HEADS},
    "jamba": {"attn_layer_period": 3, "attn_layer_offset": 0},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8, "head_dim": 16},
    "mixtral": {"sliding_window": WINDOW},
    "phi3": {"sliding_window": WINDOW},
    "phimoe": {"sliding_window": WINDOW},
    "qwen2": _WINDOWED,
    "qwen3": _WINDOWED,
    "qwen3_moe": {"use_sliding_window": True, "sliding_window": WINDOW},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {
        "attn_layers": ["local"] * LAYERS,
        "axial_pos_embds_dim": [32, 32],
        "attention_head_size": 32,
    },
    "roc_bert": {"enable_shape": False, "enable_pronunciation": False, "shape_vocab_size": 8},
    "smollm3": _WINDOWED,
    "starcoder2": {"sliding_window": WINDOW},
    "xlstm": {"num_blocks": LAYERS, "hidden_size": 2 * HIDDEN},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}

_UNSUPPORTED: frozenset[str] = frozenset(
    {
        "blt",  # These four cannot be shrunk by setting fields by name.
        "cohere_compass_text",
        "dots3_note",
        "dots3_note_text",
        "gemma3n",  # Needs timm; gemma3n_text is covered.
        "gemma4_assistant",  # Draft models, which take no token ids.
        "gemma4_unified_assistant",
        "musicgen",  # Audio codebooks.
        "musicgen_melody",
    }
)

FAMILIES: list[str] = sorted(set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) - _UNSUPPORTED)


def _get_field_names(config: PreTrainedConfig) -> list[str]:
    return [field.name for field in dataclasses.fields(config)]


def _shrink_config(default: PreTrainedConfig, overrides: dict[str, Any]) -> PreTrainedConfig:
    """Return a small config of the same class as `default`."""
    kwargs: dict[str, Any] = {}
    for name in _get_field_names(default):
        value = vars(default).get(default.attribute_map.get(name, name))
        if isinstance(value, PreTrainedConfig):
            kwargs[name] = _shrink_config(value, overrides.pop(name, {}))
        elif name in _SIZES and (value is not None or name in _SET_EVEN_IF_NONE):
            kwargs[name] = _SIZES[name]
        elif name in _PER_LAYER and value:
            kinds = itertools.cycle(dict.fromkeys(value))
            kwargs[name] = list(itertools.islice(kinds, LAYERS))
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id") and value is not None:
            kwargs[name] = value if isinstance(value, int) and value < 3 else 0
        elif name == "is_decoder":
            kwargs[name] = True
    if "qk_rope_head_dim" in kwargs:  # Latent attention has no grouped heads.
        kwargs["num_key_value_heads"] = HEADS
        kwargs.pop("head_dim", None)
    return type(default)(**kwargs | overrides)


def build_tiny_config(model_type: str, **overrides: Any) -> PreTrainedConfig:
    """Return the config that `build_tiny_model` builds from."""
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"This version of transformers has no {model_type}.")
    overrides = copy.deepcopy(_OVERRIDES.get(model_type, {}) | overrides)
    return _shrink_config(CONFIG_MAPPING[model_type](), overrides)


def build_tiny_model(
    model_type: str, *, seed: int = 0, attn_implementation: str | None = None, **overrides: Any
) -> PreTrainedModel:
    """Build a random float32 model. `overrides` are config fields."""
    config = build_tiny_config(model_type, **overrides)
    options = {"dtype": torch.float32, "attn_implementation": attn_implementation}
    return build_randomized_model(lambda: AutoModelForCausalLM.from_config(config, **options), seed)


def build_randomized_model(build: Callable[[], Any], seed: int = 0) -> Any:
    """Build a model in eval mode, leaving the global random state untouched.

    Matrices are scaled so that every sublayer affects the logits. Biases and norm gains are
    perturbed from 0 and 1, because those values would hide bugs.
    """
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = build()
        for name, parameter in model.named_parameters():
            if parameter.ndim < 2:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
            else:
                is_conv = "conv" in name and parameter.ndim == 3
                parameter.normal_(std=0.5 if is_conv else HIDDEN**-0.5)
    return model.eval()
