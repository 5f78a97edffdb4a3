"""The `attn_scores` site, and the model's attention mask when scores or patterns are edited."""

from unittest import mock

import numpy as np
import pytest
import torch

import hookpatch as hp
from hookpatch.adapters.attention_call import Attention
from hookpatch.engine.executors.packed import attention_layout, baseline, forward_pass

from references.hooks import Reference, generate_greedy
from support.cases import RUNGS, SCALE, assert_close, make_prompt_pairs, sum_weighted_logits
from support.models import get_shared_model
from support.zoo import WINDOW, build_tiny_model

CLEAN, CORRUPTED = make_prompt_pairs([9, 9, 7])
# Fused attention, sinks with a sliding window, and a softmax in the model's own code.
FAMILIES = ["llama", "gpt_oss", "bloom"]


def build_reference(family):
    return Reference(build_tiny_model(family, attn_implementation="eager"))


def compute_masked_logits(family, ids, key):
    """Return the last logits with `key` hidden from the last query, by the model's own mask."""
    mask = torch.full((1, 1, len(ids), len(ids)), -torch.inf).triu(1)
    mask[..., -1, key] = -torch.inf
    if family == "gpt_oss":
        window = torch.full_like(mask, -torch.inf).tril(-WINDOW)
        mask = {"full_attention": mask, "sliding_attention": mask + window}
    return Reference(get_shared_model(family).module).compute_logits(
        {"input_ids": ids[None], "attention_mask": mask}
    )


@pytest.mark.parametrize("rung", RUNGS)
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_knockout_matches_native_attention_mask(family, rung):
    site = hp.Site("attn_scores", pos=-1, key=-2)
    cells = [site, site.where(head=range(4))]
    result = hp.ablation_sweep(
        get_shared_model(family), CLEAN, sum_weighted_logits, site=cells, fill=-torch.inf, rung=rung
    )
    expected = [
        [sum_weighted_logits(compute_masked_logits(family, ids, -2)[-1])] * 2 for ids in CLEAN
    ]
    assert_close(result.patched.values, expected, SCALE)


@pytest.mark.parametrize("layout", ["AttentionGroups", "PaddedRows", "LongRows"])
def test_every_attention_layout_masks_and_patches_scores(layout):
    def run_sweeps(rung):
        model, site = get_shared_model("llama"), hp.Site("attn_scores", 1)
        with hp.HookManager(model) as hooks:
            hooks.patch(hp.Site("attn_scores", 2, key=[0, 1]), -torch.inf)
            return hp.patch_sweep(
                model, CLEAN, CORRUPTED, sum_weighted_logits, site=site, rung=rung
            ).patched

    def choose_layout(sequence_metadata, device, indices):
        return getattr(attention_layout, layout)(sequence_metadata, indices)

    with (
        mock.patch.object(forward_pass, "choose_attention_layout", choose_layout),
        mock.patch.object(baseline, "choose_attention_layout", choose_layout),
    ):
        assert_close(run_sweeps("tokens").values, run_sweeps("plain").values, SCALE)


def test_masking_only_edit_avoids_eager_attention():
    model, site = get_shared_model("llama"), hp.Site("attn_scores", pos=-1, key=-2)
    model.check()
    with mock.patch.object(Attention, "_run_eager", side_effect=AssertionError):
        hp.ablation_sweep(model, CLEAN, sum_weighted_logits, site=site, by="layer", fill=-torch.inf)
        with hp.HookManager(model) as hooks:
            hooks.patch(site, -torch.inf)
            logits = model(CLEAN[0]).logits[0]
    assert_close(logits, compute_masked_logits("llama", CLEAN[0], -2), SCALE)


@pytest.mark.parametrize("family", FAMILIES)
def test_patching_scores_matches_patching_pattern_without_sinks(family):
    result = hp.patch_sweep(
        get_shared_model(family), CLEAN, CORRUPTED, sum_weighted_logits, site="attn_scores_L1"
    )
    reference = build_reference(family)
    expected = [
        sum_weighted_logits(
            reference.run_patched(CORRUPTED[2], CLEAN[2], [("pattern", 1, head, None)])[-1]
        )
        for head in range(4)
    ]
    assert_close(result.patched.values[2, 0], expected, SCALE)


def test_scores_are_scaled_dot_products_with_negative_infinity_at_masked_keys():
    activations = hp.capture(get_shared_model("llama"), CLEAN, "attn_scores_L2")["attn_scores_L2"]
    [q], [k] = (build_reference("llama").read_activations(CLEAN[2], kind, 2) for kind in "qk")
    products = torch.einsum("phd,khd->hpk", q, k.repeat_interleave(2, 1)) / q.shape[-1] ** 0.5
    expected = products + torch.full((7, 7), -torch.inf).triu(1)
    assert_close(activations[2, :, :7, :7], expected, SCALE)
    assert activations[2, :, :7, 7:].isneginf().all()


@pytest.mark.parametrize("head", [None, [0, 1, 2, 3]])
@pytest.mark.parametrize("family", FAMILIES)
def test_fully_masked_query_gets_zero_weights(family, head):
    model = get_shared_model(family)
    with hp.HookManager(model) as hooks:
        hooks.patch(hp.Site("attn_scores", 1, head=head, pos=2), -torch.inf)
        cache = hooks.cache("pattern_L1@2")
        logits = model(CLEAN[0]).logits[0]
        estimate = hp.attribution_sweep(
            model, CLEAN, CORRUPTED, sum_weighted_logits, site="mlp_L0", by=()
        )
    expected = build_reference(family).run_patched(
        CLEAN[0], torch.zeros_like, [("head", 1, None, [2])]
    )
    assert_close(logits, expected, SCALE)
    assert not cache["pattern_L1@2"].any() and np.isfinite(estimate.effect).all()


@pytest.mark.parametrize("kind", ["pattern", "attn_scores"])
@pytest.mark.parametrize("family", FAMILIES)
def test_edits_never_give_weight_to_masked_keys(family, kind):
    model = get_shared_model(family)
    [unedited] = build_reference(family).read_activations(CLEAN[0], "pattern", 0)
    with hp.HookManager(model) as hooks:
        hooks.patch(hp.Site(kind, 0), 0.25)
        pattern = hp.capture(model, CLEAN, "pattern_L0")["pattern_L0"][0]
        cache = hooks.cache("pattern_L0")
        model(CLEAN)
    assert torch.equal(pattern > 0, unedited.transpose(0, 1) > 0)
    assert_close(cache["pattern_L0"][0], pattern, 1)


def test_missing_keys_are_negative_infinity_and_mean_is_rejected():
    site = hp.Site("attn_scores", 1, head=0, pos=-1, key=slice(6, None))
    activations = hp.capture(get_shared_model("llama"), CLEAN, [site, "attn_scores_L1"])
    assert activations[site][2].isneginf().tolist() == [False, True, True]
    with pytest.raises(hp.SiteError, match="no mean over positions"):
        activations.mean("attn_scores_L1")


def test_score_edits_and_caches_apply_in_order():
    model, site = get_shared_model("llama"), hp.Site("attn_scores", 1, pos=-1, key=2)
    with hp.HookManager(model) as hooks:
        before = hooks.cache(site)
        hooks.patch(site, -torch.inf)
        after = hooks.cache(site)
        model(CLEAN[0])
    assert before[site].isfinite().all() and after[site].isneginf().all()


def test_knockout_applies_during_generation():
    def mask_key(pattern):
        pattern = pattern.clone()
        pattern[2:] /= 1 - pattern[2:, :, 1:2]
        pattern[1, :, 0] = 1
        pattern[:, :, 1] = 0
        return pattern

    model = get_shared_model("llama")
    with hp.HookManager(model) as hooks:
        hooks.patch(hp.Site("attn_scores", key=1), -torch.inf)
        actual = model.generate([ids.tolist() for ids in CLEAN], max_new_tokens=3, min_new_tokens=3)
    edits = [("pattern", layer, mask_key) for layer in range(4)]
    assert actual == [generate_greedy(build_reference("llama"), ids, 3, edits) for ids in CLEAN]


def test_score_attribution_matches_finite_differences():
    model, site = get_shared_model("llama"), hp.Site("attn_scores", 3, head=1)
    estimate = hp.attribution_sweep(model, CLEAN, CORRUPTED, sum_weighted_logits, site=site, by=())
    clean_scores = hp.capture(model, CLEAN[:1], site)[site].nan_to_num(0, 0, 0)

    def score_step(step):
        with hp.HookManager(model) as hooks:
            hooks.patch(site, lambda x: x + step * (clean_scores - x.nan_to_num(0, 0, 0)))
            return float(sum_weighted_logits(model(CORRUPTED[0]).logits[0, -1].detach()))

    expected = (score_step(1e-2) - score_step(-1e-2)) / 2e-2
    assert estimate.effect.values[0] == pytest.approx(expected, abs=5e-3)
