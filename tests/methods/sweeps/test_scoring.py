"""Metrics over multiple positions, in `hp.score` and in sweeps."""

import pytest
import torch
from torch.nn.functional import cross_entropy

import hookpatch as hp

from references.hooks import Reference
from support.cases import RUNGS, SCALE, assert_close, make_prompt_pairs, sum_weighted_logits
from support.models import get_shared_model
from support.special import build_llava, build_masked_lm, make_image_inputs

CLEAN, CORRUPTED = make_prompt_pairs([9, 6, 8])


def compute_token_losses(logits, ids):
    return cross_entropy(logits[:-1], ids[1:], reduction="none")


def test_loss_matches_cross_entropy_per_example_and_per_token():
    model = get_shared_model("gpt2")
    by_token = hp.score(model, CLEAN, hp.loss(), per_token=True)
    for i, ids in enumerate(CLEAN):
        output = model.module(ids[None], labels=ids[None])
        assert_close(hp.score(model, CLEAN, hp.loss()).values[i], output.loss.detach(), 1)
        assert_close(
            by_token.values[i, 1 : len(ids)],
            compute_token_losses(output.logits[0].detach(), ids),
            1,
        )
    assert by_token.notnull().sum("pos").values.tolist() == [8, 5, 7]


@pytest.mark.parametrize("rung", RUNGS)
@pytest.mark.parametrize("at", [None, slice(-3, None)])
def test_sweep_loss_uses_target_runs_tokens(rung, at, monkeypatch):
    monkeypatch.setattr("hookpatch.engine.budget.Budget.max_logit_rows", 7)
    model, cells = (
        get_shared_model("llama"),
        [hp.Site("head", 1, head=2), hp.Site("mlp_out", 2, pos=[4, 5])],
    )
    result = hp.patch_sweep(model, CLEAN, CORRUPTED, hp.loss(at), site=cells, rung=rung)
    assert result.rung == rung and ("loss at -3:" in str(result)) == (at is not None)
    for i, ids in enumerate(CORRUPTED):
        for k, cell in enumerate([("head", 1, 2, None), ("mlp_out", 2, None, [4, 5])]):
            logits = Reference(model.module).run_patched(ids, CLEAN[i], [cell])
            assert_close(
                result.patched.values[i, k], compute_token_losses(logits, ids)[at or ...].mean(), 1
            )


@pytest.mark.parametrize("rung", ["tokens", "plain"])
def test_kl_and_custom_metric_average_over_positions(rung):
    model, at = get_shared_model("gpt2"), slice(2, None)
    options = {"site": [hp.Site("head", 1, head=2)], "direction": "noise", "rung": rung}
    kl, custom = (
        hp.patch_sweep(model, CLEAN, CORRUPTED, metric, **options).patched.values[:, 0]
        for metric in (hp.kl_divergence(at=at), hp.custom_metric(sum_weighted_logits, at=at))
    )
    for i, ids in enumerate(CLEAN):
        clean = Reference(model.module).compute_logits(ids)[at].log_softmax(-1)
        logits = Reference(model.module).run_patched(ids, CORRUPTED[i], [("head", 1, 2, None)])[at]
        assert_close(kl[i], (clean.exp() * (clean - logits.log_softmax(-1))).sum(-1).mean(), 1)
        assert_close(custom[i], sum_weighted_logits(logits).mean(), SCALE)


def test_loss_rejects_masked_lm_and_single_token_input():
    with pytest.raises(hp.InputError, match="predicts the next token"):
        hp.score(build_masked_lm(), CLEAN, hp.loss())
    with pytest.raises(hp.InputError, match="no other to score"):
        hp.score(get_shared_model("gpt2"), [[5]], hp.loss())


def test_loss_excludes_image_and_masked_tokens():
    module = build_llava()
    example = make_image_inputs(module, [10, 11], seed=0)
    example["attention_mask"] = torch.tensor([[1, 1, 1, 1, 1, 1, 0, 1, 1]])
    expected = compute_token_losses(
        Reference(module).compute_logits(example), example["input_ids"][0]
    )[[0, 7]].mean()
    assert_close(hp.score(module, example, hp.loss()).item(), expected, 1)
    with pytest.raises(hp.InputError, match="ignore these labels"):
        hp.score(module, example | {"labels": -100 + 0 * example["input_ids"]}, hp.loss())
