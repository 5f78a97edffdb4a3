"""Weights quantized by bitsandbytes and torchao. `nox -s quantized` installs those packages."""

import warnings

import pytest
import torch
import transformers

import hookpatch as hp

from references.hooks import Reference
from support.cases import SCALE, assert_close, make_prompt_pairs, sum_weighted_logits
from support.zoo import build_randomized_model, build_tiny_model

CLEAN, CORRUPTED = make_prompt_pairs()


def test_torchao_model_matches_float32_on_dequantized_weights(tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    module, reference = (
        build_tiny_model("llama").bfloat16(),
        build_tiny_model("llama").bfloat16().float(),
    )
    quantization.quantize_(module.model, quantization.Int8WeightOnlyConfig())
    for name, layer in module.model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            reference.model.get_submodule(name).weight.data = layer.weight.dequantize().float()
    logits = Reference(reference).run_patched(CORRUPTED[0], CLEAN[0], [("head", 1, 2, None)])
    for _ in range(2):
        result = hp.patch_sweep(
            module, CLEAN, CORRUPTED, sum_weighted_logits, site="head", checkpoint=tmp_path
        )
        assert_close(result.patched.values[0, 1, 2], sum_weighted_logits(logits[-1]), SCALE)
    assert len(list(tmp_path.glob("*/*"))) == 1


class CustomLinear(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + 0.03 * x


def test_quantized_layer_keeps_its_custom_forward():
    quantization = pytest.importorskip("torchao.quantization")
    module, x = (
        build_randomized_model(lambda: torch.nn.Sequential(CustomLinear(64, 64))),
        torch.ones(2, 64),
    )
    quantization.quantize_(module, quantization.Int8WeightOnlyConfig())
    assert_close(hp.score(module, x, hp.logit(3)).values, module(x)[:, 3].detach(), 1)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_run", [False, True])
def test_bitsandbytes_is_dequantized_or_reports_noise_floor(bits, has_run, tmp_path):
    """On some CPUs, the first forward pass of a 4-bit layer repacks its weight."""
    pytest.importorskip("bitsandbytes")
    build_tiny_model("llama", intermediate_size=128).save_pretrained(tmp_path / "model")
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    options = {"dtype": torch.bfloat16, "quantization_config": config, "device_map": "cpu"}
    model = hp.wrap(tmp_path / "model", **options)
    if has_run:
        Reference(model.module).compute_logits(CLEAN[0])
    with warnings.catch_warnings(action="ignore"):
        first, resumed = (
            hp.patch_sweep(
                model,
                CLEAN,
                CORRUPTED,
                sum_weighted_logits,
                site="head",
                checkpoint=tmp_path / "work",
            )
            for _ in range(2)
        )
    native_score = sum_weighted_logits(Reference(model.module).compute_logits(CLEAN[0])[-1].float())
    assert float(first.clean[0]) == pytest.approx(float(native_score), abs=0.1 * SCALE)
    assert resumed.patched.equals(first.patched)
    assert (first.top(16)["abs_effect"] >= first.noise_floor).all()
    assert first.noise_floor > 0 if bits == 8 else has_run or first.noise_floor == 0
