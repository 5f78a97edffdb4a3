"""An optimized executor that fails falls back to a slower one, and the result records why."""

import pytest
import torch

import hookpatch as hp
from hookpatch.engine.executors.dense import BatchedExecutor, LayerSkippingExecutor
from hookpatch.engine.executors.packed.executor import PackedExecutor
from hookpatch.engine.tasks import decoding

from support.cases import SCALE, assert_close, make_prompt_pairs, sum_weighted_logits
from support.models import get_shared_model
from support.zoo import build_tiny_model

TASK = *make_prompt_pairs(), sum_weighted_logits


def raise_error(*arguments):
    raise IndexError("planted fault")


def shift_scores(scores):
    return scores + 0.1


def run_out_of_memory(scores):
    raise torch.OutOfMemoryError("planted")


FAULTS = {
    raise_error: r"raised IndexError \(planted fault\)",
    shift_scores: "failed verification",
    run_out_of_memory: "ran out of memory on one example",
}


def inject_fault(monkeypatch, executor, fault):
    """Pass the scores of `executor`, and of no subclass, through `fault`."""
    run = executor.run_requests

    def run_faulty(self, requests):
        scores = run(self, requests)
        return fault(scores) if type(self) is executor else scores

    monkeypatch.setattr(executor, "run_requests", run_faulty)


@pytest.mark.expects_fallback
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("executor", [PackedExecutor, LayerSkippingExecutor, BatchedExecutor])
def test_executor_failure_warns_and_is_recorded_on_result(executor, fault, monkeypatch, tmp_path):
    expected = hp.patch_sweep(get_shared_model("gpt2"), *TASK, site="head", rung="plain")
    inject_fault(monkeypatch, executor, fault)
    with pytest.warns(hp.FallbackWarning, match=f"'{executor.name}' {FAULTS[fault]}") as warnings:
        result = hp.patch_sweep(get_shared_model("gpt2"), *TASK, site="head", rung=executor.name)
    assert result.rung != executor.name
    assert_close(result.patched.values, expected.patched.values, SCALE)
    assert result.fallbacks == [str(warning.message) for warning in warnings]
    result.save(tmp_path / "result")
    assert result.fallbacks[0] in str(hp.load(tmp_path / "result"))


@pytest.mark.expects_fallback
def test_failure_in_cached_decoding_is_reported(monkeypatch):
    task, options = (
        (get_shared_model("gpt2"), TASK[0]),
        {"source_layer": [0, 1], "max_new_tokens": 3},
    )
    expected = hp.patchscope(*task, **options)
    monkeypatch.setattr(decoding, "_preallocate_cache", raise_error)
    with pytest.warns(hp.FallbackWarning, match="Cached decoding raised IndexError"):
        result = hp.patchscope(*task, **options)
    assert result.token_ids.equals(expected.token_ids) and len(result.fallbacks) == 1


def test_declared_executor_limitation_falls_back_silently():
    with hp.HookManager(get_shared_model("gpt2")) as hooks:
        hooks.patch(hp.Site("resid_post", 1), lambda x: x - x.mean(1, keepdim=True))
        result = hp.patch_sweep(get_shared_model("gpt2"), *TASK, site="head", rung="tokens")
    assert (result.rung, result.fallbacks) == ("layers", [])


def test_user_metric_error_propagates_without_fallback_warning():
    with pytest.raises(IndexError, match="planted fault"):
        hp.patch_sweep(
            get_shared_model("gpt2"), *make_prompt_pairs(), raise_error, site="head", rung="tokens"
        )


def build_model_with_tied_experts():
    """Experts 0 and 1 have router scores equal to six digits, and outputs that differ by 1%."""
    module = build_tiny_model("mixtral")
    mlp = module.model.layers[1].mlp
    mlp.gate.weight.data[1] = mlp.gate.weight.data[0] * (1 + 1e-6)
    mlp.experts.gate_up_proj.data[1] = mlp.experts.gate_up_proj.data[0]
    mlp.experts.down_proj.data[1] = mlp.experts.down_proj.data[0] * 1.01
    return module


def test_executor_with_different_routing_tie_break_is_accepted(monkeypatch):
    module, initialize, run = (
        build_model_with_tied_experts(),
        PackedExecutor.__init__,
        PackedExecutor.run_requests,
    )
    weight = module.model.layers[1].mlp.gate.weight.data
    expected = hp.patch_sweep(module, *TASK, site="head", rung="plain")

    def call_with_swapped_scores(method, *arguments):
        weight[[0, 1]] = weight[[1, 0]]
        result = method(*arguments)
        weight[[0, 1]] = weight[[1, 0]]
        return result

    monkeypatch.setattr(
        PackedExecutor, "__init__", lambda *a: call_with_swapped_scores(initialize, *a)
    )
    monkeypatch.setattr(
        PackedExecutor, "run_requests", lambda *a: call_with_swapped_scores(run, *a)
    )
    result = hp.patch_sweep(module, *TASK, site="head", rung="tokens")
    assert result.rung == "tokens" and abs(result.patched - expected.patched).max() > 1e-3 * SCALE


@pytest.mark.expects_fallback
def test_routing_tie_does_not_mask_larger_error(monkeypatch):
    inject_fault(monkeypatch, PackedExecutor, lambda scores: scores + 0.5)
    result = hp.patch_sweep(build_model_with_tied_experts(), *TASK, site="head", rung="tokens")
    assert result.rung == "layers"


def test_first_call_in_inference_mode_does_not_slow_later_gradients():
    model = hp.wrap(build_tiny_model("llama"))
    with torch.inference_mode():
        hp.score(model, TASK[0], sum_weighted_logits)
    assert hp.attribution_sweep(model, *TASK, site="head", rung="tokens").rung == "tokens"


@pytest.mark.parametrize(
    ("family", "site", "expected_rung"),
    [
        ("beam", "mlp_out", "layers"),  # Its blocks take a scale for each position.
        ("xmod", "resid_pre", "layers"),  # Its blocks take a language for each example.
        ("jetmoe", "resid_mid", "tokens"),  # Its attention has no output projection to join at.
        ("xlm", "transformer.ffns.0.act", "layers"),  # All layers share this module.
    ],
)
def test_unusual_family_needs_no_fallback(family, site, expected_rung):
    site = hp.Site(path=site, call=2) if "." in site else site
    actual, expected = (
        hp.patch_sweep(
            get_shared_model(family),
            *make_prompt_pairs([9, 9]),
            sum_weighted_logits,
            site=site,
            rung=rung,
        )
        for rung in ("tokens", "plain")
    )
    assert (actual.rung, actual.fallbacks) == (expected_rung, [])
    assert_close(actual.patched.fillna(0).values, expected.patched.fillna(0).values, SCALE)
