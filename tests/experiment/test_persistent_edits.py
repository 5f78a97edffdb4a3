"""An analysis inside a `HookManager` runs the model with that manager's persistent edits."""

import copy
import os
from contextlib import ExitStack

import numpy as np
import pytest
import torch

import hookpatch as hp

from references.hooks import Reference, generate_greedy, hook_input, hook_output
from support.cases import (
    RUNGS,
    SCALE,
    add_steering_vector,
    assert_close,
    get_unpadded_ids,
    make_prompt_pairs,
    sum_weighted_logits,
)
from support.models import get_shared_model
from support.special import build_word_tokenizer
from support.zoo import build_tiny_model

CLEAN, CORRUPTED = make_prompt_pairs([9, 6, 8])


def make_noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("rung", RUNGS)
def test_per_example_tensor_edit_and_text_position_edit_match_reference(rung):
    model, table = hp.wrap(build_tiny_model("llama"), build_word_tokenizer()), make_noise(3, 9, 64)
    clean, corrupted = ([ids.clone() for ids in side] for side in (CLEAN, CORRUPTED))
    for i, at in enumerate([1, 2, 0]):
        clean[i][at] = corrupted[i][at] = 3
    with hp.HookManager(model) as hooks:
        hooks.patch(hp.Site("mlp_out", 0), table)
        hooks.patch(hp.Site("resid_post", 1, pos="t3"), add_steering_vector)
        result = hp.patch_sweep(
            model, clean, corrupted, sum_weighted_logits, site="head", rung=rung
        )
    assert result.rung == rung
    reference = Reference(model.module)
    for i, at in enumerate([1, 2, 0]):
        with (
            reference.hook_site("mlp_out", 0, lambda x, i=i: table[i, : len(x)]),
            reference.hook_site(
                "resid_post", 1, reference.make_patch_fn(add_steering_vector, None, [at])
            ),
        ):
            for layer in range(4):
                logits = reference.run_patched(corrupted[i], clean[i], [("head", layer, 1, None)])
                assert_close(
                    result.patched.values[i, layer, 1], sum_weighted_logits(logits[-1]), SCALE
                )


def test_token_mixing_edit_falls_back_and_matches_reference():
    model, reference = get_shared_model("gpt2"), Reference(get_shared_model("gpt2").module)
    with hp.HookManager(model) as hooks:
        hooks.patch(hp.Site("mlp_out", 1), lambda x: x - x.mean(1, keepdim=True))
        result = hp.patch_sweep(
            model, CLEAN, CORRUPTED, sum_weighted_logits, site="head", rung="tokens"
        )
    with reference.hook_site("mlp_out", 1, lambda x: x - x.mean(0)):
        logits = reference.run_patched(CORRUPTED[1], CLEAN[1], [("head", 0, 1, None)])
    assert result.rung == "layers"
    assert_close(result.patched.values[1, 0, 1], sum_weighted_logits(logits[-1]), SCALE)


def test_edit_function_closing_over_per_example_rows_is_rejected():
    rows = make_noise(3, 64)
    with (
        pytest.raises(hp.InputError, match="does not fit"),
        hp.HookManager(get_shared_model("gpt2")) as hooks,
    ):
        hooks.patch(hp.Site("mlp_out", 1, pos=-1), lambda x: x + rows)
        hp.patch_sweep(
            get_shared_model("gpt2"), *make_prompt_pairs([6] * 3), sum_weighted_logits, site="head"
        )


@pytest.mark.parametrize(
    ("pos", "tokens"), [(-1, [4]), (None, [0, 1, 2, 3, 4, 5]), (hp.GENERATED, [5])]
)
def test_edit_positions_resolve_with_teacher_forced_answer(pos, tokens):
    model, ids = hp.wrap(build_tiny_model("gpt2"), build_word_tokenizer()), [2, 5, 6, 7, 8]
    with hp.HookManager(model) as hooks:
        hooks.patch(hp.Site("resid_post", 0, pos=pos), add_steering_vector)
        actual = hp.score(model, [ids], hp.logprob(" t10 t11"), rung="tokens")
    logits = Reference(model.module).run_patched(
        [*ids, 10], add_steering_vector, [("resid_post", 0, None, tokens)]
    )
    assert_close(actual.item(), logits.log_softmax(-1)[[4, 5], [10, 11]].sum(), 1)


def test_capture_lens_and_patchscope_apply_per_example_edits():
    model, rows = get_shared_model("llama"), 3 * make_noise(3, 64)
    with hp.HookManager(model) as hooks:
        hooks.patch(hp.Site("resid_post", 0, pos=hp.PerExample([1, 2, -1])), rows)
        captured = hp.capture(model, CLEAN, "resid_post")["resid_post", 2]
        lens = hp.logit_lens(model, CLEAN, layers=-1).top_id
        scope = hp.patchscope(model, CLEAN, source_layer=[1, 2], max_new_tokens=3)
    reference = Reference(model.module)
    for i, (ids, at) in enumerate(zip(CLEAN, [1, 2, 7], strict=True)):
        edit = (
            "resid_post",
            0,
            reference.make_patch_fn(lambda x, i=i: rows[i].expand_as(x), None, [at]),
        )
        with reference.hook_site(*edit):
            assert_close(
                captured[i, : len(ids)], reference.read_activations(ids, "resid_post", 2)[0], SCALE
            )
            assert (
                lens.values[i, 0, : len(ids)].tolist()
                == reference.compute_logits(ids).argmax(-1).tolist()
            )
        assert get_unpadded_ids(scope.token_ids[i, 1]) == generate_greedy(reference, ids, 3, [edit])


def test_hook_manager_on_submodule_applies_to_analysis():
    module = build_tiny_model("gpt2")
    with hp.HookManager(module.transformer.h[1]) as hooks:
        hooks.patch("mlp", torch.neg)
        actual = hp.score(module, CLEAN, sum_weighted_logits)
    with hook_output(module.transformer.h[1].mlp, torch.neg):
        assert_close(
            actual.values,
            [sum_weighted_logits(Reference(module).compute_logits(x)[-1]) for x in CLEAN],
            SCALE,
        )


def test_checkpoint_key_includes_values_bound_to_edit_function(tmp_path):
    model, scores = get_shared_model("gpt2"), []
    for scale in (1.0, 1.0001, 1.0):
        with hp.HookManager(model) as hooks:
            hooks.patch(hp.Site("head", 3, head=0), lambda x, scale=scale: x * scale)
            scores.append(hp.score(model, CLEAN, sum_weighted_logits, checkpoint=tmp_path))
    assert len(list(tmp_path.iterdir())) == 2 and scores[0].equals(scores[2])


@pytest.mark.parametrize("method", ["exact", "eap"])
@pytest.mark.parametrize(
    ("site", "weights"),
    [
        (hp.Site("attn_out", 0), "0.self_attn.o_proj"),
        (hp.Site("head_out", 0), "0.self_attn.o_proj"),
        (hp.Site("head", 0), "0.self_attn.o_proj"),
        ("model.layers.0.self_attn", "0.self_attn.o_proj"),
        ("model.layers.1.self_attn.v_proj", "1.self_attn.v_proj"),
        (hp.Site("mlp_out", 0), "0.mlp.down_proj"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_edge_scores_under_block_edit_match_equivalent_weight_edit(site, weights, method):
    module = build_tiny_model("llama", num_hidden_layers=2)
    edited = copy.deepcopy(module)
    edited.model.layers.get_submodule(weights).weight.data.mul_(0.3)
    task, options = (CLEAN, CORRUPTED, sum_weighted_logits), {"method": method, "rung": "tokens"}
    expected = hp.score_edges(edited, *task, **options)
    with hp.HookManager(module) as hooks:
        hooks.patch(site, lambda x: x * 0.3)
        actual = hp.score_edges(module, *task, **options)
        circuit = hp.faithfulness(module, *task, expected.select(20)).circuit
    assert actual.about["rung"] == "tokens"
    assert_close(np.nan_to_num(actual.values), np.nan_to_num(expected.values), SCALE)
    assert_close(
        circuit.values, hp.faithfulness(edited, *task, expected.select(20)).circuit.values, SCALE
    )


@pytest.mark.parametrize(
    ("site", "reason"),
    [
        (hp.Site("resid_post", 0), "edits the stream"),
        (hp.Site("resid_pre", 1), "edits the stream"),
        (hp.Site("resid_mid", 1), "edits the stream"),
        (hp.Site("mlp_in", 1), "edits the stream"),
        ("model.layers.1.input_layernorm", "edits the stream"),
        (hp.Site("attn_out", 1), "not affine"),
    ],
    ids=str,
)
def test_edge_scoring_rejects_edits_it_would_bypass(site, reason):
    with (
        pytest.raises(hp.SiteError, match=reason),
        hp.HookManager(get_shared_model("llama")) as hooks,
    ):
        hooks.patch(site, torch.relu)
        hp.score_edges(
            get_shared_model("llama"), CLEAN, CORRUPTED, sum_weighted_logits, method="eap"
        )


@pytest.mark.parametrize(
    ("hook", "path"),
    [(hook_output, ""), (hook_output, "self_attn.o_proj"), (hook_input, "self_attn.k_proj")],
)
def test_edge_scoring_rejects_hooks_it_would_bypass(hook, path):
    module = build_tiny_model("llama")
    with ExitStack() as stack:
        stack.enter_context(hook(module.model.layers[1].get_submodule(path), lambda x: x * 0.5))
        with pytest.raises(hp.SiteError, match="Edges are refused"):
            hp.score_edges(module, CLEAN, CORRUPTED, sum_weighted_logits, method="eap")


def clip_max_magnitude(x):
    """Rescale only those examples whose largest absolute value exceeds 2.9."""
    return x / (x.abs().amax((-2, -1), keepdim=True) / 2.9).clamp(min=1)


@pytest.mark.parametrize("layer", [1, 3])
def test_edit_function_receives_whole_sequences(layer):
    model, (clean, corrupted) = get_shared_model("gpt2"), make_prompt_pairs([9] * 12)
    with hp.HookManager(model) as hooks:
        hooks.patch(hp.Site("mlp_out", layer), clip_max_magnitude)
        actual = hp.patch_sweep(
            model, clean, corrupted, sum_weighted_logits, site="head", layers=0, rung="tokens"
        )
    reference = Reference(model.module)
    with reference.hook_site("mlp_out", layer, clip_max_magnitude):
        for i, head in np.ndindex(12, 4):
            logits = reference.run_patched(corrupted[i], clean[i], [("head", 0, head, None)])
            assert_close(actual.patched.values[i, 0, head], sum_weighted_logits(logits[-1]), SCALE)


@pytest.mark.parametrize("layer", [1, 3])
def test_cell_fill_function_receives_whole_span(layer):
    def fill_with_mean(x):
        return x.mean(-2, keepdim=True).expand_as(x)

    site = [hp.Site("mlp_out", layer, pos=slice(2, None))]
    actual = hp.ablation_sweep(
        get_shared_model("gpt2"),
        CLEAN,
        sum_weighted_logits,
        fill=fill_with_mean,
        site=site,
        rung="tokens",
    )
    logits = Reference(get_shared_model("gpt2").module).run_patched(
        CLEAN[1],
        lambda x: fill_with_mean(x[2:])[:1].expand_as(x),
        [("mlp_out", layer, None, range(2, 6))],
    )
    assert actual.rung == "tokens"
    assert_close(actual.patched.values[1, 0], sum_weighted_logits(logits[-1]), SCALE)


def test_pattern_edit_function_receives_no_padding_keys():
    module, site = (
        build_tiny_model("llama", attn_implementation="eager"),
        hp.Site("pattern", 1, head=[0, 2], pos=-1),
    )
    with hp.HookManager(module) as hooks:
        hooks.patch(site, lambda x: torch.ones_like(x) / x.shape[-1])
        actual = hp.score(module, CLEAN, sum_weighted_logits, rung="tokens")
        expected = [sum_weighted_logits(module(ids[None]).logits[0, -1]).item() for ids in CLEAN]
    assert_close(actual.values, expected, SCALE)


def test_resampling_source_example_uses_its_own_edits():
    model, site = get_shared_model("gpt2"), [hp.Site("resid_post", 3)]
    with hp.HookManager(model) as hooks:
        hooks.patch(hp.Site("mlp_out", 0, pos=hp.PerExample([1, 4])), 3 * make_noise(2, 64))
        result = hp.ablation_sweep(
            model, make_prompt_pairs([6, 6])[0], sum_weighted_logits, fill="resample", site=site
        )
    assert_close(result.patched.values[::-1, 0].copy(), result.clean.values, SCALE)


def test_slice_position_includes_inserted_token():
    model, (clean, corrupted) = get_shared_model("llama"), ([[5, 6, 7, 8]], [[5, 6, 30, 7, 8]])
    with hp.HookManager(model) as hooks:
        hooks.patch(hp.Site("mlp_out", 1, pos=slice(None)), 0)
        actual = hp.patch_sweep(model, clean, corrupted, hp.loss(slice(1, None)), align="ends")
    with Reference(model.module).hook_site("mlp_out", 1, torch.zeros_like):
        ids = torch.tensor(corrupted)
        assert_close(actual.corrupted.item(), model.module(ids, labels=ids).loss.detach(), 1)


def test_causal_trace_applies_per_example_edit_to_every_sample():
    model, rows = get_shared_model("gpt2"), 3 * make_noise(3, 64)
    with hp.HookManager(model) as hooks, pytest.warns(hp.HookpatchWarning):
        hooks.patch(hp.Site("resid_post", 0, pos=-1), rows)
        trace = hp.causal_trace(model, CLEAN, 1, 5, samples=4)
        expected = model(CLEAN).logits[:, -1].softmax(-1)[:, 5].detach()
    assert_close(trace.clean.values, expected, 0.1)


def test_checkpoint_detects_change_in_external_state(tmp_path, monkeypatch):
    def run_ablation(**options):
        scaled = lambda x: x * float(os.getenv("STRENGTH"))  # noqa: E731
        return hp.ablation_sweep(
            get_shared_model("gpt2"),
            CLEAN,
            sum_weighted_logits,
            fill=scaled,
            site="head",
            **options,
        )

    for strength in "02":
        monkeypatch.setenv("STRENGTH", strength)
        assert_close(
            run_ablation(checkpoint=tmp_path).patched.values, run_ablation().patched.values, SCALE
        )
