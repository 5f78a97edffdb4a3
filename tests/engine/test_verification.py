"""Executors that do not support a model are skipped in advance or rejected by verification."""

import numpy as np
import pytest
import torch
from torch import nn

import hookpatch as hp
from hookpatch.engine.executors.packed.executor import PackedExecutor

from references.hooks import Reference, hook_output
from support import special
from support.cases import SCALE, assert_close, make_prompt_pairs, sum_weighted_logits
from support.models import get_shared_model
from support.zoo import build_randomized_model, build_tiny_model


def test_user_hook_disables_packing_and_matches_reference():
    module, (clean, corrupted) = build_tiny_model("gpt2"), make_prompt_pairs([9, 9])

    def steer_last_token(x):
        return torch.cat([x[:, :-1], x[:, -1:] * 1.5], 1)

    with hook_output(module.transformer.h[1], steer_last_token):
        result = hp.patch_sweep(module, clean, corrupted, sum_weighted_logits, site="head")
        logits = Reference(module).run_patched(corrupted[0], clean[0], [("head", 2, 1, None)])
    assert result.rung == "layers"
    assert_close(result.patched.values[0, 2, 1], sum_weighted_logits(logits[-1]), SCALE)


@pytest.mark.expects_fallback
def test_incorrect_packed_executor_falls_back(monkeypatch):
    """The injected error is small and affects only patched runs."""
    original_run = PackedExecutor.run_requests
    monkeypatch.setattr(PackedExecutor, "run_requests", lambda *args: original_run(*args) * 1.001)
    assert (
        hp.patch_sweep(get_shared_model("gpt2"), *make_prompt_pairs(), site="head").rung == "layers"
    )


def test_sweep_handles_prompts_on_both_sides_of_rope_threshold():
    module = special.build_longrope_phi3()
    clean, corrupted = make_prompt_pairs([12, 6])
    result = hp.patch_sweep(module, clean, corrupted, sum_weighted_logits, site="head")
    assert result.rung == "tokens"
    for i in range(2):
        logits = Reference(module).run_patched(corrupted[i], clean[i], [("head", 1, 2, None)])
        assert_close(result.patched.values[i, 1, 2], sum_weighted_logits(logits[-1]), SCALE)


def assert_matches_reference_executor(*arguments, rung="tokens", **options):
    """Return the executor that the sweep used. Other tests validate the reference executor."""
    actual, expected = (hp.patch_sweep(*arguments, rung=r, **options) for r in (rung, "plain"))
    for name in ("patched", "clean", "corrupted"):
        values = (getattr(result, name).fillna(0).values for result in (actual, expected))
        assert_close(*values, SCALE)
    return actual.rung


def test_classifier_is_scored_at_each_examples_pooled_token():
    module = special.build_classifier()
    clean, corrupted = [[5, 6, 7, 8], [11, 12, 13, 0]], [[5, 20, 7, 8], [11, 21, 13, 0]]
    result = hp.patch_sweep(
        module, clean, corrupted, sum_weighted_logits, site="head", rung="tokens"
    )
    assert result.rung == "tokens"
    for i in range(2):
        logits = Reference(module).run_patched(corrupted[i], clean[i], [("head", 1, 2, None)])
        assert_close(result.patched.values[i, 1, 2], sum_weighted_logits(logits), SCALE)


def test_image_token_patch_affects_earlier_image_tokens():
    module = special.build_gemma3()
    clean, corrupted = (special.make_image_inputs(module, range(10, 16), seed) for seed in (0, 1))
    result = hp.patch_sweep(module, clean, corrupted, sum_weighted_logits, rung="tokens")
    expected = [
        sum_weighted_logits(
            Reference(module).run_patched(corrupted, clean, [("resid_pre", 0, None, [pos])])[-1]
        )
        for pos in range(2, 6)
    ]
    assert result.rung == "tokens"
    assert_close(result.patched.values[0, 0, 2:6], expected, SCALE)


def test_flash_attention_never_receives_dense_mask(caplog):
    with caplog.at_level("DEBUG", "hookpatch"):
        module = special.build_mock_flash_model("llama")
        assert (
            assert_matches_reference_executor(
                module, *make_prompt_pairs(), sum_weighted_logits, site="head"
            )
            == "layers"
        )
    assert not caplog.records


@pytest.mark.parametrize(
    ("family", "config"), [("gemma4_text", {}), ("llama4_text", {"floor_scale": 16})]
)
def test_shared_kv_and_position_dependent_blocks_match_reference_executor(family, config):
    options = {"site": "head", "batch_size": 6}
    assert_matches_reference_executor(
        build_tiny_model(family, **config),
        *make_prompt_pairs([9] * 6),
        sum_weighted_logits,
        **options,
    )


class Stage(nn.Module):
    def __init__(self, keeps):
        super().__init__()
        self.linear, self.keeps = nn.Linear(8, 8), keeps

    def forward(self, x, skips):
        x = self.linear(x).tanh()
        skips += [x] * self.keeps
        return x


class SkipConnectionModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(Stage(keeps=i == 1) for i in range(4))

    def forward(self, x):
        skips = []
        for stage in self.stages:
            x = stage(x, skips)
        return x + sum(skips)


def test_layer_skipping_reruns_module_that_mutates_its_arguments():
    clean, corrupted = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0))
    options = {"site": "stages.*", "batch_size": 8}
    rung = assert_matches_reference_executor(
        build_randomized_model(SkipConnectionModel),
        clean,
        corrupted,
        sum_weighted_logits,
        **options,
    )
    assert rung == "layers"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.expects_fallback
def test_verification_detects_position_dependent_wrapper(dtype, count):
    """All logits are near -100, as GPT-2's are, and that must not increase the tolerance."""
    module = build_tiny_model("phi")
    module.lm_head.bias.data.fill_(-100)
    module.model.layers[1].mlp = special.LastTokenSteered(module.model.layers[1].mlp)
    task = module.to(dtype), *make_prompt_pairs([8] * count), hp.logit_diff(5, 6)
    actual, expected = (hp.patch_sweep(*task, site="head", rung=r) for r in ("tokens", "plain"))
    assert actual.rung != "tokens"
    np.testing.assert_allclose(actual.clean, expected.clean, atol=1e-4)


@pytest.mark.expects_fallback
def test_results_of_incorrect_executor_are_removed_from_checkpoint(monkeypatch, tmp_path):
    """The executor is correct on its first microbatch, which is saved, and wrong on later ones."""
    original_run, task = (
        PackedExecutor.run_requests,
        (get_shared_model("gpt2"), *make_prompt_pairs([9] * 6), sum_weighted_logits),
    )

    def corrupt_later_microbatches(rung, requests):
        return original_run(rung, requests) + 50.0 * (0 not in rung.microbatch.sequences)

    with monkeypatch.context() as patch:
        patch.setattr(PackedExecutor, "run_requests", corrupt_later_microbatches)
        options = {"site": "head", "batch_size": 2, "checkpoint": tmp_path}
        assert assert_matches_reference_executor(*task, **options) == "layers"
    assert assert_matches_reference_executor(*task, **options) in ("layers", "plain")


class DropoutLinear(nn.Linear):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.5)


@pytest.mark.parametrize("rung", [None, "layers"])
def test_nondeterministic_model_is_rejected(rung):
    module = nn.Sequential(DropoutLinear(4, 32), nn.Linear(32, 2))
    with pytest.raises(hp.InputError, match="different outputs each time"):
        hp.patch_sweep(module, *torch.randn(2, 8, 4), hp.logit_diff(0, 1), rung=rung)
