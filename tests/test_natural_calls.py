"""Regression tests for ordinary calls that once computed something other than what was asked."""

import copy
import pickle
import resource
import sys

import numpy as np
import peft
import psutil
import pytest
import torch
import transformers

import hookpatch as hp

from references.bases import TopKAutoencoder
from references.hooks import Reference, hook_input, hook_output
from support.cases import (
    RUNGS,
    SCALE,
    add_steering_vector,
    assert_close,
    make_prompt_pairs,
    sum_weighted_logits,
)
from support.models import get_shared_model, snapshot_state
from support.zoo import build_tiny_model

CLEAN, CORRUPTED = make_prompt_pairs([7, 7, 5])
METRIC = hp.logit_diff(5, 7)


def compute_kl(reference_logits, logits):
    expected, actual = reference_logits.log_softmax(-1), logits.log_softmax(-1)
    return (expected.exp() * (expected - actual)).sum(-1)


@pytest.mark.parametrize("rung", RUNGS)
def test_kl_under_edit_uses_unedited_reference_in_score_or_on_request(rung):
    model, reference = get_shared_model("llama"), Reference(get_shared_model("llama").module)
    with hp.HookManager(model) as hooks:
        hooks.patch("resid_post_L1", add_steering_vector)
        scored = hp.score(model, CLEAN, hp.kl_divergence(), rung=rung)
        from_clean = hp.score(model, CLEAN, hp.kl_divergence(reference="clean"), rung=rung)
        metric = hp.kl_divergence(reference="unedited")
        swept = hp.ablation_sweep(model, CLEAN, metric, site="mlp_L2", by=(), rung=rung)
    for i, ids in enumerate(CLEAN):
        unedited = reference.compute_logits(ids)[-1]
        with reference.hook_site("resid_post", 1, add_steering_vector):
            edited = reference.compute_logits(ids)[-1]
            ablated = reference.run_patched(ids, torch.zeros_like, [("mlp_out", 2, None, None)])[-1]
        assert_close(scored.values[i], compute_kl(unedited, edited), SCALE)
        assert_close(swept.patched.values[i], compute_kl(unedited, ablated), SCALE)
    assert not from_clean.any()


@pytest.mark.parametrize("uses_criterion", [False, True])
def test_generation_cache_ends_when_each_sequence_stops(uses_criterion):
    model, rows = get_shared_model("llama"), [ids.tolist() for ids in CLEAN[1:]]

    def force_token(row, ids):
        """The shorter prompt's third new token is 3, which ends it."""
        return [3 if ids[0] == 0 and len(ids) == 9 else 10 + len(ids)]

    settings = {"max_new_tokens": 6, "eos_token_id": 3, "prefix_allowed_tokens_fn": force_token}
    if uses_criterion:
        criterion = transformers.EosTokenCriteria(settings.pop("eos_token_id"))
        settings["stopping_criteria"] = transformers.StoppingCriteriaList([criterion])
    generated, whole = hp.Site("resid_post", 2, pos=hp.GENERATED), hp.Site("mlp_out")

    def cache_generation(inputs):
        with hp.HookManager(model) as hooks:
            cache = hooks.cache(generated, whole)
            mask = torch.tensor([[0] * (7 - len(ids)) + [1] * len(ids) for ids in inputs])
            ids = torch.tensor([[0] * (7 - len(ids)) + ids for ids in inputs])
            model.module.generate(ids, attention_mask=mask, do_sample=False, **settings)
        return cache

    cache, unbatched = cache_generation(rows), [cache_generation([ids]) for ids in rows]
    assert cache.mask_of(generated).sum(1).tolist() == [5, 2]
    assert not cache[generated][1, 2:].any()
    assert_close(
        cache.mean(generated),
        torch.cat([single_cache[generated][0] for single_cache in unbatched]).mean(0),
        1,
    )
    after_first = [
        single_cache[whole][:, 0, 8 - len(ids) :]
        for single_cache, ids in zip(unbatched, rows, strict=True)
    ]
    assert_close(cache.mean(whole), torch.cat(after_first, 1).mean(1), 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.mean(0, keepdim=True).expand_as(x),
        lambda x: x.flip(0),
        lambda x: x[:1],
        lambda x: x[torch.randperm(len(x))],
        lambda x: x / x.norm(),
    ],
)
def test_function_that_mixes_examples_is_rejected(function):
    model = get_shared_model("llama")
    with pytest.raises(hp.InputError, match=r"function at .* mixes examples"):
        hp.ablation_sweep(model, CLEAN, METRIC, site="mlp_L0", fill=function)
    with pytest.raises(hp.InputError, match="mixes examples"), hp.HookManager(model) as hooks:
        hooks.patch("mlp_L0", function)
        hp.score(model, CLEAN, METRIC)
    with pytest.raises(hp.InputError, match=r"metric .* mixes examples"):
        hp.score(model, CLEAN, lambda logits, _: function(logits).expand_as(logits)[:, 5])
    with pytest.raises(hp.InputError, match="mapping f mixes examples"):
        hp.logit_lens(model, CLEAN, f=lambda x: function(x).expand_as(x))


def test_mean_that_would_drop_single_token_example_is_rejected():
    activations = hp.capture(get_shared_model("llama"), [[20], [6, 7]], "resid_post")
    with pytest.raises(hp.InputError, match="example 0 has no other"):
        activations.mean("resid_post")


def test_rest_counts_nested_cells_once():
    def get_rest(site):
        return hp.logit_attribution(get_shared_model("llama"), CLEAN, METRIC, site=site).rest.values

    stream = hp.Site("resid_post", basis=hp.Directions(torch.eye(64)))
    assert_close(get_rest(stream), np.zeros(3), SCALE)
    assert_close(get_rest(["attn_out_L3", "attn_L3", "attn_out_L3"]), get_rest("attn_out_L3"), 1)
    with pytest.raises(hp.InputError, match="overlap in part"):
        get_rest([hp.Site("resid_post", 3, basis=TopKAutoencoder(64)), "mlp_L0"])


def test_attribution_summary_reports_verified_cell_count():
    result = hp.attribution_sweep(
        get_shared_model("llama"), CLEAN, CORRUPTED, METRIC, site="head", verify=2
    )
    assert "2 of 16 cells were verified" in str(result) and "Ran " not in str(result)


def test_module_path_sweep_edits_only_selected_feature():
    model, directions = get_shared_model("gemma3_text"), torch.linalg.qr(torch.randn(64, 8)).Q.T
    site = hp.Site(path="model.layers.2.mlp", basis=hp.Directions(directions), feature=5)
    result = hp.ablation_sweep(model, CLEAN[:1], sum_weighted_logits, site=site)
    projector = directions[5:6].T @ directions[5:6]
    with hook_output(model.module.model.layers[2].mlp, lambda x: x - x @ projector):
        expected = sum_weighted_logits(Reference(model.module).compute_logits(CLEAN[0])[-1])
    assert_close(result.patched.item(), expected, SCALE)
    by_feature = hp.ablation_sweep(model, CLEAN, site=site.where(feature=[1, 5]), by="feature")
    assert by_feature.patched["feature"].values.tolist() == [1, 5]


def test_hybrid_model_token_mixers_are_components_and_writers():
    model = get_shared_model("qwen3_5_text")
    mixer, reference, outputs = (
        model.module.model.layers[0].linear_attn,
        Reference(model.module),
        [],
    )
    with hook_output(mixer, lambda x: outputs.append(x) or x):
        reference.compute_logits(CLEAN[0])
    with hook_output(mixer, lambda x: outputs[0]):
        expected = reference.compute_logits(CORRUPTED[0])[-1]
    circuit = hp.find_circuit(model, CLEAN[:1], CORRUPTED[:1], METRIC, top_k=2, random_sets=1)
    assert_close(circuit.scores.patched.sel(site="mixer_L0").item(), expected[5] - expected[7], 10)
    assert circuit.plot_heads().axes[0].get_xticklabels()[0].get_text() == "mixer"
    direct = hp.logit_attribution(model, CLEAN[:1], METRIC)
    [final] = reference.read_activations(CLEAN[0], "resid_post", 3)
    scale = (1 + model.module.model.norm.weight) / final[-1].square().mean().sqrt()
    direction = (model.module.lm_head.weight[5] - model.module.lm_head.weight[7]) * scale
    assert_close(direct.effect.sel(site="mixer_L0").item(), direction @ outputs[0][0, -1], SCALE)
    assert_close(
        direct.rest.item(), direction @ model.module.model.embed_tokens.weight[CLEAN[0][-1]], 10
    )


def test_direct_path_to_logits_bypasses_later_token_mixers():
    model = get_shared_model("qwen3_5_text")
    task = model, CLEAN[:1], CORRUPTED[:1], METRIC
    result = hp.path_sweep(*task, receivers="logits", mlps="freeze", site=["mlp_L0"])
    reference = Reference(model.module)
    [new], [old] = (
        reference.read_activations(side[0], "mlp_out", 0) for side in (CLEAN, CORRUPTED)
    )
    with reference.hook_site("resid_post", 3, lambda x: x + new - old):
        expected = reference.compute_logits(CORRUPTED[0])[-1]
    assert_close(result.patched.item(), expected[5] - expected[7], SCALE)


def test_logit_attribution_accounts_for_residual_stream_scale():
    module = build_tiny_model("gemma4_unified_text", final_logit_softcapping=None)
    for layer in module.model.layers:
        layer.layer_scalar.fill_(0.6)
    result, reference = hp.logit_attribution(module, CLEAN[:1], METRIC), Reference(module)
    [final], [first] = (
        reference.read_activations(CLEAN[0], *at) for at in (("resid_post", 3), ("embed", None))
    )
    scale = module.model.norm.weight / final[-1].square().mean().sqrt()
    direction = (module.lm_head.weight[5] - module.lm_head.weight[7]) * scale
    assert_close(result.rest.item(), 0.6**4 * direction @ first[-1], 1)


def test_head_out_accounts_for_activated_lora():
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        target_modules=["o_proj"],
        alora_invocation_tokens=[2, 3],
        init_lora_weights=False,
    )
    module = peft.get_peft_model(build_tiny_model("llama"), config).eval()
    clean, corrupted = (torch.tensor([[9, token, 2, 3, 8]]) for token in (20, 30))
    projection, heads = module.base_model.model.model.layers[1].self_attn.o_proj, []
    with torch.no_grad(), hook_input(projection, lambda x: heads.append(x) or x):
        module(input_ids=clean)
    with hook_input(projection, lambda x: torch.cat([heads[0][..., :32], x[..., 32:]], -1)):
        expected = sum_weighted_logits(module(input_ids=corrupted).logits[0, -1].detach())
    task = module, clean, corrupted, sum_weighted_logits
    result = hp.patch_sweep(*task, site="head_out", layers=1, rung="tokens")
    assert_close(result.patched.values[0, 0, 0], expected, SCALE)
    with pytest.raises(hp.SiteError, match="activated LoRA"):
        hp.score_edges(*task, method="eap")


def test_lora_directory_loads_with_base_model(tmp_path, text_model):
    text_model.module.save_pretrained(tmp_path / "base")
    text_model.tokenizer.save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, fan_in_fan_out=True)
    adapted = peft.get_peft_model(base, config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    model = hp.wrap(tmp_path / "adapter")
    expected = adapted(torch.tensor([[50256, 15496]])).logits[0, -1, 5].detach()
    assert_close(hp.score(model, "Hello", hp.logit(5)).item(), expected, SCALE)
    assert model.name == str(tmp_path / "adapter")
    (tmp_path / "adapter/adapter_model.safetensors").rename(tmp_path / "adapter/adapter_model.bin")
    with pytest.raises(hp.InputError, match="pickles are not read"):
        hp.wrap(tmp_path / "adapter")


def test_deepcopy_inside_hook_manager_is_independent_and_unedited():
    module, ids = build_tiny_model("llama"), CLEAN[0][None]
    expected, state = module(ids).logits, snapshot_state(module)
    with hp.HookManager(module) as hooks:
        hooks.patch("mlp_L1", 0)
        module(ids)
        duplicate = copy.deepcopy(module)
    assert snapshot_state(duplicate)[0] == state[0]
    module.lm_head.weight.data.zero_()
    assert torch.equal(duplicate(ids).logits, expected)


def test_rope_threshold_is_detected_despite_single_token_prompt():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    module = build_tiny_model(
        "llama", rope_parameters=rope | {"original_max_position_embeddings": 8}
    )
    inputs = [list(range(3, 15)), list(range(20, 26)), [30]]
    expected = [sum_weighted_logits(Reference(module).compute_logits(ids)[-1]) for ids in inputs]
    assert_close(
        hp.score(module, inputs, sum_weighted_logits, rung="tokens").values, expected, SCALE
    )


def test_positions_resolve_with_static_cache_attention_mask():
    model, inputs = get_shared_model("bloom"), []
    with hp.HookManager(model) as hooks:
        hooks.patch("resid_post_L1@-1", 0)
        with hook_input(model.module.transformer.h[2], lambda x: inputs.append(x) or x):
            model.generate(CLEAN[:2], max_new_tokens=4, cache_implementation="static")
    assert (inputs[0] == 0).all(-1).nonzero().tolist() == [[0, 6], [1, 6]]


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_result_exceeding_address_space_limit_is_rejected():
    model, inputs = hp.wrap(build_tiny_model("llama")), [[5] * 128] * 1500
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**31, limits[1]))
    try:
        with pytest.raises(hp.InputError, match=r"would take 1\.6 GB"):
            hp.attention(model, inputs)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def test_too_many_positions_are_rejected_before_expansion():
    with pytest.raises(hp.InputError, match="limit of 1,000,000"):
        hp.PerExample(range(10**9))


def test_lens_result_is_picklable():
    lens = hp.logit_lens(get_shared_model("llama"), CLEAN, tokens=5)
    assert pickle.loads(pickle.dumps(lens)).rank(5).equals(lens.rank(5))


def test_resampling_is_uniform_over_non_identical_examples():
    model, inputs = get_shared_model("llama"), [[9]] * 200 + [[10], [11]]
    result = hp.ablation_sweep(model, inputs, sum_weighted_logits, site="embed", fill="resample")
    donors = abs(result.patched.values[:200] - result.clean.values[-3:]).argmin(1)
    assert np.bincount(donors).tolist() == pytest.approx([0, 100, 100], abs=25) and donors.all()
