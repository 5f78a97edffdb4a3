"""Models other than causal language models, and models that are wrapped."""

import copy
import functools

import numpy as np
import pytest
import torch
import transformers

import hookpatch as hp

from references.hooks import Reference, estimate_derivative, hook_input, hook_output
from support import special
from support.cases import SCALE, assert_close, make_prompt_pairs, sum_weighted_logits
from support.models import SMOL, get_shared_model, load_pretrained, snapshot_state
from support.special import build_word_tokenizer
from support.zoo import build_tiny_config, build_tiny_model


@pytest.mark.parametrize("name", ["gpt2", "EleutherAI/pythia-70m", SMOL])
def test_pretrained_model_head_sweep_matches_reference(name):
    model, pairs = load_pretrained(name), hp.read_pairs()[:3]
    layer = model.module.config.num_hidden_layers * 3 // 4
    metric = hp.logit_diff(pairs.answers, pairs.foils)
    result = hp.patch_sweep(
        model, pairs.clean, pairs.corrupted, metric, site="head", layers=[layer]
    )
    head = int(result.top(1)["head"][0])
    start = [] if name == SMOL else [model.tokenizer.bos_token_id]
    texts = [pairs.corrupted[0], pairs.clean[0], " Mary", " John"]
    target, source, [mary], [john] = (model.tokenizer.encode(text) for text in texts)
    logits = Reference(model.module).run_patched(
        start + target, start + source, [("head", layer, head, None)]
    )[-1]
    assert result.rung == "tokens" and model.module.dtype == torch.float32
    assert_close(
        result.patched.values[0, 0, head], logits[mary] - logits[john], np.ptp(logits.numpy())
    )


PIXELS = torch.randn(2, 1, 3, 224, 224, generator=torch.Generator().manual_seed(0))


def tokenize_text(model, text):
    return dict(model.tokenizer(text, return_tensors="pt"))


@pytest.mark.slow
def test_bert_is_scored_at_mask_token():
    model = hp.wrap("google-bert/bert-base-uncased")
    clean, corrupted = (f"The capital of {country} is [MASK]." for country in ("France", "Italy"))
    result = hp.patch_sweep(
        model, clean, corrupted, hp.logit_diff("Paris", "Rome"), site="head", layers=[8, 11]
    )
    paris, rome = model.tokenizer.convert_tokens_to_ids(["paris", "rome"])
    for row, layer in enumerate([8, 11]):
        logits = Reference(model.module).run_patched(
            tokenize_text(model, corrupted), tokenize_text(model, clean), [("head", layer, 3, None)]
        )
        assert_close(result.patched.values[0, row, 3], logits[6, paris] - logits[6, rome], 10)
    assert result.rung == "tokens" and result.accuracy == 1
    with pytest.raises(hp.InputError, match="0 mask tokens"):
        hp.patch_sweep(model, "It is red.", "It is blue.")


@pytest.mark.slow
def test_classifier_accepts_label_names():
    model = hp.wrap("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    clean, corrupted = (
        ["A great film.", "I loved every minute."],
        ["A terrible film.", "I hated every minute."],
    )
    result = hp.patch_sweep(
        model, clean, corrupted, hp.logit_diff("POSITIVE", "NEGATIVE"), site="head"
    )
    logits = Reference(model.module).run_patched(
        tokenize_text(model, corrupted[1]), tokenize_text(model, clean[1]), [("head", 4, 2, None)]
    )
    assert_close(result.patched.values[1, 4, 2], logits[1] - logits[0], 5)
    assert result.rung == "tokens" and result.answers == ["POSITIVE"] * 2
    assert hp.layer_trace(model, clean, corrupted).checks_passed
    with pytest.raises(hp.InputError, match="Nearest: 'POSITIVE'"):
        hp.patch_sweep(model, clean, corrupted, hp.logit("positive"))


@pytest.mark.slow
def test_vision_transformer_head_sweep_matches_reference():
    model = hp.wrap("google/vit-base-patch16-224")
    result = hp.patch_sweep(
        model, *PIXELS, hp.logit("tabby, tabby cat"), site="head", layers=[10], pos=0
    )
    logits = Reference(model.module).run_patched(PIXELS[1, 0], PIXELS[0, 0], [("head", 10, 5, [0])])
    assert_close(result.patched.values[0, 0, 5], logits[281], 1)
    assert result.rung == "tokens"


@pytest.mark.slow
def test_resnet_sweep_by_module_path_matches_reference():
    model = hp.wrap("microsoft/resnet-50")
    result = hp.patch_sweep(
        model, *PIXELS, hp.logit(281), site="resnet.encoder.stages.2.layers.*.layer"
    )
    branch, recorded = model.module.resnet.encoder.stages[2].layers[3].layer, []
    with (
        torch.no_grad(),
        hook_output(branch, lambda x: recorded.append(x.clone()) or recorded[0].clone()),
    ):
        model.module(PIXELS[0])
        expected = model.module(PIXELS[1]).logits[0, 281]
    assert_close(result.patched.values[0, 3], expected, 10)
    assert result.rung == "layers"
    with pytest.raises(hp.SiteError, match="module path"):
        hp.patch_sweep(model, *PIXELS, site="head")


@pytest.mark.parametrize(
    ("stack", "path"),
    [
        ("encoder", "encoder.block.2.layer.0.SelfAttention.o"),
        ("decoder", "decoder.block.2.layer.0.SelfAttention.o"),
        ("cross", "decoder.block.2.layer.1.EncDecAttention.o"),
    ],
)
def test_encoder_decoder_head_sweep_matches_reference(stack, path):
    model, recorded = load_pretrained("google-t5/t5-small"), []
    clean, corrupted = (
        f"translate English to German: The {noun} is old." for noun in ("house", "dog")
    )
    result = hp.patch_sweep(
        model, clean, corrupted, hp.logprob(" Das Haus"), site="head", stack=stack
    )
    answer = model.tokenizer.encode("Das Haus", add_special_tokens=False)

    def patch_head(x):
        recorded.append(x)
        x, prompt = x.clone(), slice(None if stack == "encoder" else 1)
        x[:, prompt, 64:128] = recorded[0][:, prompt, 64:128]
        return x

    with torch.no_grad(), hook_input(model.module.get_submodule(path), patch_head):
        for text in (clean, corrupted):
            logits = model.module(
                **tokenize_text(model, text), decoder_input_ids=torch.tensor([[0, *answer[:-1]]])
            ).logits
    assert_close(
        result.patched.values[0, 2, 1],
        logits[0].log_softmax(-1)[range(len(answer)), answer].sum(),
        10,
    )
    assert result.rung == "layers"


def test_encoder_decoder_supports_all_sites_and_requires_stack():
    model = load_pretrained("google-t5/t5-small")
    assert set(model.check().refused) == {"lens"}
    with pytest.raises(hp.SiteError, match="stack='encoder', 'decoder' or 'cross'"):
        hp.patch_sweep(model, "a b", "a c", site="head")


def assert_same_sweeps(module, expected_module):
    before = snapshot_state(module)
    for kind in ("resid_mid", "head", "head_out", "neuron", "v"):
        by = "layer" if kind in ("resid_mid", "neuron") else None
        actual, expected = (
            hp.patch_sweep(
                m,
                *make_prompt_pairs(),
                hp.logit_diff(5, 6),
                site=kind,
                by=by,
                pos=[5, 6],
                rung=rung,
            )
            for m, rung in ((module, None), (expected_module, "plain"))
        )
        assert actual.rung == "tokens"
        assert_close(actual.patched.values, expected.patched.values, 1)
    assert snapshot_state(module) == before


def test_lora_model_matches_merged_weights():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False
    )
    adapted = peft.get_peft_model(build_tiny_model("llama"), config).eval()
    assert_same_sweeps(adapted, copy.deepcopy(adapted).merge_and_unload())


def test_offloaded_weights_stay_offloaded(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    device_map = {
        "model.embed_tokens": "cpu",
        "model.layers": "disk",
        "model.norm": "cpu",
        "model.rotary_emb": "cpu",
        "lm_head": "disk",
    }
    offloaded = accelerate.dispatch_model(
        build_tiny_model("llama"), device_map, offload_dir=tmp_path
    )
    assert_same_sweeps(offloaded, build_tiny_model("llama"))
    assert offloaded.lm_head.weight.is_meta


def test_model_without_output_head_is_rejected():
    with pytest.raises(hp.InputError, match="gives no logits"):
        hp.patch_sweep(build_tiny_model("gpt2").transformer, *make_prompt_pairs())


def test_wrapped_model_detects_replaced_modules():
    model = hp.wrap(build_tiny_model("gpt2"))
    hp.patch_sweep(model, *make_prompt_pairs(), site="head")
    model.module.transformer.h[1] = build_tiny_model("gpt2", seed=1).transformer.h[1]
    actual, expected = (
        hp.patch_sweep(m, *make_prompt_pairs(), site="head") for m in (model, model.module)
    )
    assert actual.patched.equals(expected.patched)


def test_directory_loads_declared_class_and_rejects_pickle_weights(tmp_path):
    module = transformers.GPT2ForSequenceClassification(build_tiny_model("gpt2").config).to(
        torch.bfloat16
    )
    module.save_pretrained(tmp_path)
    loaded = hp.wrap(tmp_path)
    assert (type(loaded.module), loaded.module.dtype, loaded.tokenizer) == (
        type(module),
        torch.float32,
        None,
    )
    (tmp_path / "model.safetensors").unlink()
    torch.save(module.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(hp.InputError, match="could not be loaded"):
        hp.wrap(tmp_path)


@pytest.mark.parametrize("precision", [torch.float32, torch.float16, torch.bfloat16, "autocast"])
def test_masked_lm_is_scored_at_mask_token_in_any_precision(precision):
    """The weights are small, so that tokens barely influence each other."""
    config = build_tiny_config("bert", is_decoder=False, initializer_range=0.02)
    torch.manual_seed(0)
    module, ids = transformers.BertForMaskedLM(config).eval(), [5, 6, special.MASK, 2]
    expected = Reference(module).compute_logits(ids)[2]
    model = hp.wrap(
        module if precision == "autocast" else module.to(precision), build_word_tokenizer()
    )
    with torch.autocast("cpu", enabled=precision == "autocast"):
        result = hp.ablation_sweep(model, [ids], sum_weighted_logits, site="mlp_out", by="layer")
    assert float(result.clean[0]) == pytest.approx(float(sum_weighted_logits(expected)), abs=0.05)


def test_interior_zero_in_attention_mask_is_preserved():
    batch = {"input_ids": torch.tensor([[1, 5, 6, 7, 8]])}
    batch["attention_mask"] = torch.tensor([[1, 1, 0, 1, 1]])
    result = hp.ablation_sweep(get_shared_model("gpt2"), batch, sum_weighted_logits, site="head")
    expected = Reference(get_shared_model("gpt2").module).compute_logits(batch)[-1]
    assert_close(result.clean.values[0], sum_weighted_logits(expected), SCALE)


@pytest.mark.parametrize(
    "build", [special.build_llava, special.build_gemma3, special.build_qwen2_vl]
)
def test_processor_image_batch_is_split_into_examples(build):
    module = build()
    examples = [special.make_image_inputs(module, [10 + seed, 11], seed) for seed in range(3)]
    batch = {key: torch.cat([example[key] for example in examples]) for key in examples[0]}
    result = hp.ablation_sweep(module, batch, sum_weighted_logits, site="head")
    expected = [
        sum_weighted_logits(Reference(module).compute_logits(example)[-1]) for example in examples
    ]
    assert_close(result.clean.values, expected, SCALE)


@pytest.mark.parametrize("build", [special.build_llava, special.build_qwen2_vl])
def test_attribution_steps_interpolate_between_images(build):
    module = build()
    pair = [special.make_image_inputs(module, [10, 11], seed) for seed in range(2)]

    def compute_derivative_at(share):
        pixels = pair[1]["pixel_values"].lerp(pair[0]["pixel_values"], share)
        first, other = (Reference(module).read_activations(x, "resid_pre", 1)[0] for x in pair)
        between = pair[0] | {"pixel_values": pixels}
        return estimate_derivative(
            lambda t: sum_weighted_logits(
                Reference(module).run_patched(
                    between, lambda x: x + t * (first - other), [("resid_pre", 1, None, None)]
                )[-1]
            )
        )

    result = hp.attribution_sweep(module, *pair, sum_weighted_logits, layers=1, by="layer", steps=2)
    assert result.effect.item() == pytest.approx(
        (compute_derivative_at(0.25) + compute_derivative_at(0.75)) / 2, rel=0.01
    )


@pytest.mark.parametrize("stack", ["encoder", "decoder"])
def test_whisper_sweep_on_audio_matches_reference(stack):
    module, generator = special.build_whisper(), torch.Generator().manual_seed(0)
    clean, corrupted = (
        {"input_features": sound, "decoder_input_ids": torch.tensor([[1, 9]])}
        for sound in torch.randn(2, 1, 8, 20, generator=generator)
    )
    model, metric = hp.wrap(module, build_word_tokenizer()), hp.logit_diff(" t5", " t6")
    result = hp.patch_sweep(
        model, clean, corrupted, metric, site="mlp_out", stack=stack, by="layer"
    )
    reference = Reference(module, getattr(module.model, stack).layers)
    logits = reference.run_patched(corrupted, clean, [("mlp_out", 0, None, None)])[-1]
    assert_close(result.patched.values[0, 0], logits[5] - logits[6], 1)


def test_zeroed_layer_passes_site_validation():
    module = build_tiny_model("llama")
    module.model.layers[0].self_attn.o_proj.weight.data.zero_()
    effect = hp.patch_sweep(module, *make_prompt_pairs(), sum_weighted_logits, site="head").effect
    assert abs(effect[:, 0]).max() < 1e-4 < abs(effect[:, 2]).min()


def test_dynamic_rope_scaling_is_independent_of_earlier_inputs():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    build = functools.partial(
        build_tiny_model, "llama", max_position_embeddings=8, rope_parameters=rope
    )
    clean, corrupted = make_prompt_pairs([20, 12, 6])
    result = hp.patch_sweep(build(), clean, corrupted, sum_weighted_logits, site="head")
    expected = [sum_weighted_logits(Reference(build()).compute_logits(ids)[-1]) for ids in clean]
    assert_close(result.clean.values, expected, SCALE)


def test_torch_dtype_option_is_accepted(tmp_path):
    build_tiny_model("llama").save_pretrained(tmp_path)
    assert hp.wrap(tmp_path, torch_dtype=torch.bfloat16).module.dtype == torch.bfloat16


def test_model_loads_directly_onto_requested_device(tmp_path, monkeypatch):
    build_tiny_model("llama").save_pretrained(tmp_path)
    load_options = {}

    def record_load_options(name, **options):
        load_options.update(options)
        return build_tiny_model("llama")

    monkeypatch.setattr(transformers.LlamaForCausalLM, "from_pretrained", record_load_options)
    monkeypatch.setattr(transformers.PreTrainedModel, "to", pytest.fail)
    hp.wrap(tmp_path, device="meta")
    assert load_options["device_map"] == {"": "meta"}


def test_sizes_match_config():
    assert hp.wrap(build_tiny_model("llama")).sizes == (4, 4, 2, 64, 32, 96, 128)
    assert hp.wrap(build_tiny_model("mamba")).sizes[:5] == (4, None, None, 64, None)


def test_unembed_of_final_hidden_states_matches_logits():
    module, ids = build_tiny_model("gemma2"), make_prompt_pairs([5])[0][0]
    [states] = Reference(module).read_activations(ids, "resid_post", 3)
    assert_close(hp.wrap(module).unembed(states), Reference(module).compute_logits(ids), SCALE)
    with pytest.raises(hp.InputError, match="vectors of 64"):
        hp.wrap(module).unembed(torch.ones(3))


@pytest.mark.parametrize(
    "site",
    [
        hp.Site("head", 2, head=1),
        hp.Site("mlp_out", 0, pos=-1),
        hp.Site("attn_out", 1),
        hp.Site("neuron", 3, neuron=7),
        hp.Site("k", 1, head=0),
    ],
)
def test_site_name_parses_back_to_same_site(site):
    activations = hp.capture(
        build_tiny_model("llama"), make_prompt_pairs([5])[0], [site.name, site]
    )
    assert torch.equal(activations[site.name], activations[site])
