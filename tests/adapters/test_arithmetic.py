"""Analyses of a 16-bit model match float32 arithmetic on the same weights."""

import copy
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import hookpatch as hp

from support import special
from support.cases import SCALE, assert_close, make_prompt_pairs, sum_weighted_logits
from support.methods import ANALYSES, METHODS
from support.models import load_pretrained, snapshot_state
from support.zoo import build_randomized_model, build_tiny_model

HALF_DTYPES = [torch.bfloat16, torch.float16]


def copy_in_both_dtypes(module, dtype):
    """Return a model in 16 bits, and the same weights in float32."""
    half = module.to(dtype)
    return half, copy.deepcopy(half).float()


@pytest.mark.parametrize("name", ANALYSES)
@pytest.mark.slow
def test_half_precision_analysis_matches_float32(name):
    half, full = map(hp.wrap, copy_in_both_dtypes(build_tiny_model("llama"), torch.bfloat16))
    before = snapshot_state(half.module)
    np.testing.assert_allclose(METHODS[name](half), METHODS[name](full), rtol=1e-3, atol=1e-3)
    assert snapshot_state(half.module) == before


class CustomForwardModel(nn.Module):
    """A custom model whose forward pass uses the coding pattern that `habit` selects."""

    def __init__(self, habit):
        super().__init__()
        self.habit, self.table, self.cached = habit, nn.Parameter(torch.randn(128, 16)), None
        self.norm, self.lstm = nn.LayerNorm(16), nn.LSTM(16, 16, batch_first=True)
        self.start, self.inner, self.out = nn.Identity(), nn.Linear(16, 16), nn.Linear(16, 128)

    def forward(self, ids):
        x = self.start(self.table[ids])
        if self.habit == "adds in place":
            x += self.inner(self.norm(x))
            return self.out(x)[:, -1]
        if self.habit == "caches" and self.cached is None:
            self.cached = torch.eye(16).to(self.table.dtype)
        with torch.autocast("cpu", enabled=self.habit == "autocasts"):
            x = self.inner(x if self.cached is None else x @ self.cached)
        return self.out(self.lstm(x)[0] if self.habit == "recurs" else x)[:, -1]


@pytest.mark.parametrize("habit", ["adds in place", "caches", "autocasts", "recurs"])
def test_upcasting_handles_custom_forward_patterns(habit):
    half, full = copy_in_both_dtypes(
        build_randomized_model(lambda: CustomForwardModel(habit)), torch.bfloat16
    )
    full.habit, ids = habit.replace("autocasts", ""), make_prompt_pairs([5])[0][0][None]
    assert_close(
        hp.score(half, ids, sum_weighted_logits).values,
        [sum_weighted_logits(full(ids)[0].detach())],
        1,
    )
    assert half(ids).dtype == torch.bfloat16


def test_gradient_through_tensor_modified_in_place_raises():
    module, ids = (
        build_randomized_model(lambda: CustomForwardModel("adds in place")).bfloat16(),
        make_prompt_pairs([5])[0][0][None],
    )
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        hp.attribution_sweep(module, ids, ids // 2, sum_weighted_logits, site="start")


def test_mixed_dtype_model_resumes_from_checkpoint(tmp_path):
    module = build_tiny_model("llama").bfloat16()
    module.model.embed_tokens.float()
    hp.patch_sweep(
        module, *make_prompt_pairs(), sum_weighted_logits, site="head", checkpoint=tmp_path
    )
    saved = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*")}
    hp.patch_sweep(
        module, *make_prompt_pairs(), sum_weighted_logits, site="head", checkpoint=tmp_path
    )
    assert saved and saved == {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*")}


def test_effects_below_bfloat16_logit_resolution_are_preserved():
    module = build_tiny_model("phi")
    module.lm_head.bias.data.fill_(-100)
    actual, expected = (
        hp.patch_sweep(
            variant, *make_prompt_pairs(), hp.logit_diff(5, 6), site="head"
        ).effect.values
        for variant in copy_in_both_dtypes(module, torch.bfloat16)
    )
    assert np.median(abs(actual - expected)) < 0.02 * np.median(abs(expected))


def test_direct_call_and_hook_manager_use_native_precision():
    module, ids = build_tiny_model("llama").bfloat16(), make_prompt_pairs([7])[0][0][None]
    with hp.HookManager(module) as hooks:
        cache = hooks.cache("resid_post", "pattern")
        logits = hp.wrap(module)(ids).logits
    assert torch.equal(logits, module(ids).logits) and cache["pattern"].dtype == torch.bfloat16


def test_autograd_graph_retains_no_upcast_weight_copies(monkeypatch):
    module, live_storages, max_live_count = (
        build_tiny_model("llama").bfloat16(),
        weakref.WeakSet(),
        [0],
    )
    upcast = torch.Tensor.float

    def upcast_and_count(tensor):
        full = upcast(tensor)
        if tensor.dtype == torch.bfloat16 and tensor.ndim == 2:
            live_storages.add(full.untyped_storage())
            max_live_count[0] = max(max_live_count[0], len(live_storages))
        return full

    model = hp.wrap(module)
    model.check()
    monkeypatch.setattr(torch.Tensor, "float", upcast_and_count)
    hp.attribution_sweep(
        model, *make_prompt_pairs(), sum_weighted_logits, site="head", rung="plain"
    )
    assert 0 < max_live_count[0] <= 3


def test_flash_attention_is_substituted_during_analysis():
    half, full = (
        special.build_mock_flash_model("mistral").bfloat16(),
        build_tiny_model("mistral").bfloat16().float(),
    )
    actual, expected = (
        hp.score(module, make_prompt_pairs()[0], sum_weighted_logits) for module in (half, full)
    )
    assert_close(actual.values, expected.values, SCALE)
    assert half.config._attn_implementation == "padding_masks_only"


def test_offloaded_weights_keep_their_dtype(tmp_path):
    import accelerate

    half, full = copy_in_both_dtypes(build_tiny_model("llama"), torch.bfloat16)
    accelerate.disk_offload(half, tmp_path, execution_device="cpu")
    actual, expected = (
        hp.score(module, make_prompt_pairs()[0], sum_weighted_logits) for module in (half, full)
    )
    assert_close(actual.values, expected.values, SCALE)
    assert {parameter.dtype for parameter in half.parameters()} == {torch.bfloat16}


def test_autocast_does_not_change_analysis_results():
    module = build_tiny_model("gpt2")
    with torch.autocast("cpu"):
        actual = hp.score(module, make_prompt_pairs()[0], sum_weighted_logits)
        assert torch.is_autocast_enabled("cpu")
    assert actual.equals(hp.score(module, make_prompt_pairs()[0], sum_weighted_logits))


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_pythia_supports_pattern_site_in_half_precision(dtype):
    module = copy.deepcopy(load_pretrained("EleutherAI/pythia-70m").module).to(dtype)
    assert "pattern" in hp.wrap(module).check().sites


class Int8Linear(torch.nn.Module):
    """A linear layer with int8 weights, which also quantizes its input."""

    def __init__(self, linear):
        super().__init__()
        self.in_features, self.step = linear.in_features, linear.weight.abs().max().item() / 127
        self.register_buffer("qweight", (linear.weight / self.step).round().detach().char())

    def forward(self, x):
        step = x.abs().amax(-1, keepdim=True) / 127
        return (x / step).round() @ self.qweight.T.to(x) * step * self.step


def test_top_excludes_cells_below_noise_floor():
    module = build_tiny_model("llama")
    for block in module.model.layers:
        block.mlp.up_proj = Int8Linear(block.mlp.up_proj)
    module.model.layers[0].self_attn.o_proj.weight.data[:, :32] *= 3e-3
    with pytest.warns(hp.HookpatchWarning, match="noise floor"):
        result = hp.patch_sweep(module, *make_prompt_pairs(), sum_weighted_logits, site="head")
    ranked, sizes = set(result.top(16)["name"]), abs(result.effect).mean("example")
    assert 0 < sizes[0, 0] < result.noise_floor < 0.1 * sizes.max()
    assert "attn_L0_H0" not in ranked and len(ranked) > 10


def test_tf32_flags_still_inherit_global_setting_after_analysis(monkeypatch):
    backends = torch.backends
    flags = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul
    recorded = []

    def record_switches(logits, example):
        recorded.extend(flag.fp32_precision for flag in flags)
        return logits[:, 0]

    monkeypatch.setattr(backends, "fp32_precision", "tf32")
    hp.score(build_tiny_model("llama"), make_prompt_pairs()[0], record_switches)
    assert set(recorded) == {"ieee"}
    assert [flag.fp32_precision for flag in flags] == ["tf32"] * 3
    backends.fp32_precision = "ieee"
    assert [flag.fp32_precision for flag in flags] == ["ieee"] * 3
