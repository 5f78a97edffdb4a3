"""Tiny random models that `zoo` does not build, their inputs, and offline tokenizers."""

import inspect

import tokenizers
import torch
import transformers
from torch import nn

from support.zoo import VOCAB, build_randomized_model, build_tiny_config, build_tiny_model

IMAGE, VIDEO, IMAGE_START, IMAGE_END = range(VOCAB - 4, VOCAB)
PAD, MASK = 0, 3
_TEXT_CONFIG = {
    **{"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4},
    **{"num_attention_heads": 4, "num_key_value_heads": 2},
    **{"pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": 2},
}
_VISION_CONFIG = {
    **{"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "image_size": 16},
}


def build_word_tokenizer():
    """Return a tokenizer in which "t5 t6" is the ids 5 and 6."""
    special = {"pad_token": "t0", "cls_token": "t1", "sep_token": "t2", "mask_token": "t3"}
    words = {f"t{i}": i for i in range(VOCAB)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "t0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    for name, word in special.items():  # As added tokens, they would match inside "t12".
        setattr(fast, name, word)
    return fast


def build_sentencepiece_tokenizer():
    """Return a Llama 2 style tokenizer with single letters and byte fallback."""
    letters = [chr(code) for code in range(ord("a"), ord("z") + 1)]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *letters, "▁a", "▁b"]
    return transformers.LlamaTokenizer(
        vocab={piece: i for i, piece in enumerate(pieces)},
        merges=[("▁", "a"), ("▁", "b")],
        add_bos_token=True,
    )


def build_masked_lm():
    config = build_tiny_config("bert", is_decoder=False)
    return build_randomized_model(lambda: transformers.BertForMaskedLM(config))


def build_classifier():
    """Return a decoder that classifies from its last token that is not padding."""
    config = build_tiny_config("gpt2", pad_token_id=PAD, num_labels=7)
    return build_randomized_model(lambda: transformers.GPT2ForSequenceClassification(config))


def build_longrope_phi3():
    """Return a model whose rotary scale changes for prompts of more than 8 tokens."""
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 8}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    return build_tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=8)


def build_llava():
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**_TEXT_CONFIG),
        vision_config=transformers.CLIPVisionConfig(**_VISION_CONFIG, patch_size=8),
        image_token_index=IMAGE,
        image_seq_length=4,
    )
    return build_randomized_model(lambda: transformers.LlavaForConditionalGeneration(config))


def build_gemma3():
    """Return a model in which the tokens of an image attend to each other bidirectionally."""
    config = transformers.Gemma3Config(
        text_config=_TEXT_CONFIG | {"head_dim": 16, "query_pre_attn_scalar": 16},
        vision_config=_VISION_CONFIG | {"patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
        boi_token_index=IMAGE_START,
        eoi_token_index=IMAGE_END,
    )
    return build_randomized_model(lambda: transformers.Gemma3ForConditionalGeneration(config))


def build_qwen2_vl():
    """Return a model that takes the patches of all images along one axis."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2VLConfig(
        text_config=_TEXT_CONFIG | {"rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2}
        | {"patch_size": 4},
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=IMAGE_START,
        vision_end_token_id=IMAGE_END,
    )
    return build_randomized_model(lambda: transformers.Qwen2VLForConditionalGeneration(config))


def make_image_inputs(model, text, seed):
    """Return the model inputs for one random image followed by the token ids `text`."""
    ids = torch.tensor([[1, IMAGE_START, *[IMAGE] * 4, IMAGE_END, *text]])
    generator, is_image = torch.Generator().manual_seed(seed), (ids == IMAGE).long()
    if model.config.model_type == "qwen2_vl":
        patches, grid = torch.randn(16, 96, generator=generator), torch.tensor([[1, 4, 4]])
        image = {"pixel_values": patches, "image_grid_thw": grid}
        if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
            image["mm_token_type_ids"] = is_image
        return {"input_ids": ids} | image
    types = {"token_type_ids": is_image} if model.config.model_type == "gemma3" else {}
    return {
        "input_ids": ids,
        "pixel_values": torch.randn(1, 3, 16, 16, generator=generator),
    } | types


def build_whisper():
    config = transformers.WhisperConfig(
        **{"vocab_size": VOCAB, "d_model": 32, "max_source_positions": 10, "num_mel_bins": 8},
        **{f"{half}_layers": 2 for half in ("encoder", "decoder")},
        **{f"{half}_attention_heads": 2 for half in ("encoder", "decoder")},
        **{f"{half}_ffn_dim": 48 for half in ("encoder", "decoder")},
        **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1},
        begin_suppress_tokens=None,
    )
    return build_randomized_model(lambda: transformers.WhisperForConditionalGeneration(config))


class LastTokenSteered(nn.Module):
    """Wraps a module and adds a vector to the last token's output, without using a hook."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        output = self.inner(x)
        output[:, -1] += torch.linspace(-9, 9, x.shape[-1]).to(output)
        return output


def _run_mock_flash_attention(
    module, query, key, value, mask, scaling=None, sliding_window=None, **kwargs
):
    """Follows flash attention's interface: `mask` marks only padding; the window is an argument."""
    assert mask is None or mask.ndim == 2, "On a GPU this would be an index out of bounds."
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    keys = torch.arange(key.shape[2])
    distance = keys[-query.shape[2] :, None] - keys
    is_visible = (distance >= 0) & (distance < (sliding_window or len(keys)))
    is_visible = is_visible if mask is None else is_visible & mask[:, None, None].bool()
    output = nn.functional.scaled_dot_product_attention(
        query, key, value, is_visible, scale=scaling
    )
    return output.transpose(1, 2).contiguous(), None


def build_mock_flash_model(family, **options):
    masks = transformers.AttentionMaskInterface
    transformers.AttentionInterface.register("padding_masks_only", _run_mock_flash_attention)
    masks.register("padding_masks_only", masks()["flash_attention_2"])
    return build_tiny_model(family, attn_implementation="padding_masks_only", **options)
