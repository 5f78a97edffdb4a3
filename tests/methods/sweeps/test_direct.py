"""Direct logit attribution."""

import pytest
import torch

import hookpatch as hp

from references.direct import compute_direct_effect
from references.hooks import Reference
from support.cases import assert_close, make_prompt_pairs
from support.models import get_shared_model, snapshot_state
from support.zoo import build_tiny_model

CLEAN, METRIC = make_prompt_pairs()[0], hp.logit_diff(5, 7)
NORM_SUBTRACTS_MEAN = {
    "gpt2": True,
    "gpt_neox": True,
    "llama": False,
    "granite": False,
    "gemma2": False,
}


def compute_expected_effect(family, kind, layer, head=None):
    """Return the reference direct effect of a site in example 1."""
    reference = Reference(get_shared_model(family).module)

    def read_last_token(kind):
        return reference.read_activations(CLEAN[1], kind, layer)[0][-1]

    if kind == "head":
        projection, z = (
            reference.get_output_projection(reference.blocks[layer]),
            read_last_token("head"),
        )
        single_head = z * (torch.arange(4) == head)[:, None]
        vector = (projection(single_head.flatten()) - projection(0 * z.flatten())).detach()
    elif family == "gemma2":  # Its norms come after the branches.
        block = reference.blocks[layer]
        norm = (
            block.post_attention_layernorm
            if kind == "attn_out"
            else block.post_feedforward_layernorm
        )
        vector = norm(read_last_token(kind)).detach()
    else:
        vector = read_last_token(kind) * getattr(reference.model.config, "residual_multiplier", 1)
    return compute_direct_effect(
        reference, CLEAN[1], vector, lambda x: x[5] - x[7], NORM_SUBTRACTS_MEAN[family]
    )


def test_gpt2_name_mover_heads_have_known_direct_effects(gpt2):
    prompt = "When John and Mary went to the shops, John gave the bag to"
    result = hp.logit_attribution(gpt2, prompt, hp.logit_diff(" Mary", " John"))
    heads = result.effect.sel(site=["attn_L9_H9", "attn_L9_H6", "attn_L10_H7"]).values[0]
    assert heads.tolist() == pytest.approx([1.9841, 1.6255, -1.3990], abs=2e-4)
    assert (result.effect.sum() + result.rest).item() == pytest.approx(3.3367, abs=2e-4)
    assert result.effect.shape == (1, 156)


@pytest.mark.parametrize("family", NORM_SUBTRACTS_MEAN)
def test_branch_direct_effects_match_reference(family):
    before = snapshot_state(get_shared_model(family).module)
    for kind in ("attn_out", "mlp_out"):
        result = hp.logit_attribution(get_shared_model(family), CLEAN, METRIC, site=kind)
        assert_close(
            result.effect.values[1],
            [compute_expected_effect(family, kind, n) for n in range(4)],
            10,
        )
    assert ("before the softcap" in str(result)) == (family == "gemma2")
    assert snapshot_state(get_shared_model(family).module) == before


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_head_direct_effects_match_reference(family):
    result = hp.logit_attribution(get_shared_model(family), CLEAN, METRIC, site="head", layers=2)
    expected = [compute_expected_effect(family, "head", 2, head=head) for head in range(4)]
    assert_close(result.effect.values[1, 0], expected, 10)


@pytest.mark.parametrize("family", ["llama", "granite", "gemma2"])
@pytest.mark.parametrize(("kind", "branch"), [("head", "attn_out"), ("neuron", "mlp_out")])
def test_heads_and_neurons_sum_to_bias_free_branch(family, kind, branch):
    parts, summed = (
        hp.logit_attribution(get_shared_model(family), CLEAN, METRIC, site=kind, by=by)
        for by in (None, "layer")
    )
    expected = [compute_expected_effect(family, branch, layer) for layer in range(4)]
    assert_close(parts.effect.sum(kind).values[1], expected, 10)
    assert_close(summed.effect.values[1], expected, 10)


def test_rest_equals_embedding_effect_after_reload(tmp_path):
    hp.logit_attribution(get_shared_model("llama"), CLEAN, METRIC).save(tmp_path / "direct")
    result = hp.load(tmp_path / "direct")
    assert_close(result.rest.values[1], compute_expected_effect("llama", "resid_pre", 0), 10)
    assert not hasattr(hp.ablation_sweep(get_shared_model("llama"), CLEAN, layers=3), "rest")


def test_duplicate_head_in_cell_counts_once():
    cells = ["attn_L1_H1", ("attn_L1_H1", "attn_L1_H1")]
    once, twice = hp.logit_attribution(
        get_shared_model("llama"), CLEAN, METRIC, site=cells
    ).effect.values.T
    assert (once == twice).all()


def test_edit_after_last_block_is_rejected():
    with (
        pytest.raises(hp.SiteError, match="after its last"),
        hp.HookManager(get_shared_model("llama")) as hooks,
    ):
        hooks.patch("model.norm", torch.neg)
        hp.logit_attribution(get_shared_model("llama"), CLEAN, METRIC)


def test_zero_ablated_head_has_zero_direct_effect():
    with hp.HookManager(get_shared_model("llama")) as hooks:
        hooks.patch("attn_L2_H1", 0)
        result = hp.logit_attribution(get_shared_model("llama"), CLEAN, METRIC, site="head")
    assert (result.effect == 0).sum() == 3 == (result.effect[:, 2, 1] == 0).sum()


@pytest.mark.parametrize(
    ("family", "kind"), [("llama", "resid_pre"), ("llama", "attn_out"), ("gemma2", "attn_out")]
)
def test_edit_between_head_and_logits_is_rejected(family, kind):
    with (
        pytest.raises(hp.SiteError, match="is refused"),
        hp.HookManager(get_shared_model(family)) as hooks,
    ):
        hooks.patch(hp.Site(kind, 2), torch.neg)
        hp.logit_attribution(get_shared_model(family), CLEAN, METRIC)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"metric": hp.prob(5)}, "prob is not linear"),
        ("llama", {"metric": hp.logit({5, 6})}, "not a set"),
        ("llama", {"site": "resid_pre"}, "Direct effects are those of"),
        ("llama", {"site": "head", "by": ("layer", "pos")}, "axis of positions"),
        ("llama", {"site": [("attn_L1_H1", "attn_out_L1")]}, "count twice"),
        ("bert", {}, "not the plain sum"),
    ],
)
def test_invalid_logit_attribution_arguments_raise(family, options, message):
    with pytest.raises(hp.HookpatchError, match=message):
        hp.logit_attribution(build_tiny_model(family), CLEAN, **options)
