"""Split products, on emulated tensor cores, against float64 products and float32 models."""

import copy

import numpy as np
import pytest
import torch

import hookpatch as hp
from hookpatch.backends import split_products
from hookpatch.backends.split_products import multiply_grouped_split, multiply_split

from references.hooks import Reference
from support.cases import SCALE, assert_close, make_prompt_pairs, sum_weighted_logits
from support.methods import ANALYSES, METHODS
from support.models import SMOL, load_pretrained, snapshot_state
from support.tensor_cores import emulate_tensor_cores
from support.zoo import build_tiny_model

HALF_DTYPES = [torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def tensor_cores():
    with emulate_tensor_cores():
        yield


def copy_in_both_dtypes(module, dtype=torch.bfloat16):
    """Return a copy of `module` in `dtype`, and a float32 copy of those rounded weights."""
    half = copy.deepcopy(module).to(dtype)
    return half, copy.deepcopy(half).float()


def assert_product_close(actual, x, weight, significant_bits=16):
    expected = x.double() @ weight.double()
    row_errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert actual.dtype == torch.float32 and row_errors.max() < 2.0**-significant_bits


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(("term_count", "significant_bits"), [(2, 16), (3, 20)])
@pytest.mark.parametrize(
    ("x_shape", "weight_shape"),
    [
        ((48,), (48, 20)),
        ((2, 5, 48), (48, 20)),
        ((3, 100, 48), (48, 20)),
        ((3, 5, 48), (3, 48, 20)),
    ],
)
def test_split_product_and_gradient_match_float64(
    dtype, term_count, significant_bits, x_shape, weight_shape
):
    x, weight = torch.randn(x_shape, requires_grad=True), torch.randn(weight_shape).to(dtype)
    output = multiply_split(x, weight, term_count)
    output_gradient = torch.randn_like(output)
    [gradient] = torch.autograd.grad(output.add_(0), x, output_gradient)
    assert_product_close(output, x, weight, significant_bits)
    assert_product_close(gradient, output_gradient, weight.mT, significant_bits)


def test_float16_split_product_handles_rows_outside_float16_range():
    x, weight = torch.randn(4, 48), torch.randn(48, 20).half()
    x *= torch.tensor([[1e-20], [1e-6], [1e6], [1e20]])
    assert_product_close(multiply_split(x, weight, 2), x, weight)
    assert not multiply_split(0 * x, weight, 2).any()


@pytest.mark.parametrize("row_counts", [[3, 0, 5, 1], [2, 400, 0, 90, 7, 1, 300, 5], [0, 0]])
def test_grouped_split_product_and_gradient_match_float32(row_counts):
    """The two rows after the last offset belong to no expert, as under expert parallelism."""
    weights = torch.randn(len(row_counts), 24, 8).bfloat16()
    x = torch.randn(sum(row_counts) + 2, 24, requires_grad=True)
    *groups, unused = x.split([*row_counts, 2])
    products = [rows @ weight.float() for rows, weight in zip(groups, weights, strict=True)]
    expected = torch.cat([*products, 0 * unused[:, :8]])
    actual = multiply_grouped_split(x, weights, torch.tensor(row_counts).cumsum(0).int(), 2)
    gradients = [torch.autograd.grad(y.sin().sum(), x)[0] for y in (actual, expected)]
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4)
    torch.testing.assert_close(*gradients, rtol=0, atol=5e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ANALYSES)
def test_every_analysis_matches_float32(name):
    half, full = map(hp.wrap, copy_in_both_dtypes(build_tiny_model("llama")))
    state_before = snapshot_state(half.module)
    np.testing.assert_allclose(METHODS[name](half), METHODS[name](full), rtol=1e-3, atol=1e-3)
    assert half.wrapper.term_count == 2 and snapshot_state(half.module) == state_before


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "mixtral", "gpt_oss", "mamba", "bloom"])
def test_sweep_matches_float32_reference(family, dtype):
    (half, full), (clean, corrupted) = (
        copy_in_both_dtypes(build_tiny_model(family), dtype),
        make_prompt_pairs(),
    )
    options = {"site": "resid_post", "pos": slice(None), "rung": "tokens"}
    result = hp.patch_sweep(half, clean, corrupted, sum_weighted_logits, **options)
    edits = [[("resid_post", layer, None, [pos])] for layer, pos in np.ndindex(4, 13)]
    expected = [
        sum_weighted_logits(Reference(full).run_patched(corrupted[0], clean[0], e)[-1])
        for e in edits
    ]
    assert_close(result.patched.values[0].ravel(), expected, SCALE)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm", "deepgemm"])
def test_gradients_through_experts_do_not_upcast_expert_weights(implementation, monkeypatch):
    half, full = copy_in_both_dtypes(build_tiny_model("qwen3_moe"))
    half.config._experts_implementation = implementation
    model, upcast_sizes, upcast = hp.wrap(half), [], torch.Tensor.float
    model.check()

    def record_upcast(tensor):
        upcast_sizes.append(tensor.numel() * (tensor.dtype == torch.bfloat16 and tensor.ndim > 1))
        return upcast(tensor)

    expected = hp.attribution_sweep(
        full, *make_prompt_pairs(), sum_weighted_logits, site="head"
    ).effect
    monkeypatch.setattr(torch.Tensor, "float", record_upcast)
    actual = hp.attribution_sweep(
        model, *make_prompt_pairs(), sum_weighted_logits, site="head"
    ).effect
    assert_close(actual.values, expected.values, SCALE)
    assert half.config._experts_implementation == implementation
    token_embeddings_size = 6 * 13 * half.config.hidden_size
    assert max(upcast_sizes) <= token_embeddings_size


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", SMOL])
def test_pretrained_model_head_effects_match_float32(name):
    model, pairs = load_pretrained(name), hp.read_pairs()[:2]
    half, full = (hp.wrap(module, model.tokenizer) for module in copy_in_both_dtypes(model.module))
    actual, expected = (hp.patch_sweep(m, pairs, site="head", layers=[9]) for m in (half, full))
    assert half.wrapper.term_count == 2 and actual.rung == "tokens"
    assert abs(actual.effect - expected.effect).max() < 0.001


def test_model_that_amplifies_rounding_uses_three_terms():
    """Large opposite features cancel in each MLP's output, which magnifies their rounding."""
    module = build_tiny_model("llama")
    for layer in module.model.layers:
        for projection in (layer.mlp.gate_proj, layer.mlp.up_proj):
            projection.weight.data[0] *= 64
            projection.weight.data[1] = projection.weight.data[0]
        layer.mlp.up_proj.weight.data[1] *= -1 - 2**-7
        layer.mlp.down_proj.weight.data[:, :2] = 1
    half, full = map(hp.wrap, copy_in_both_dtypes(module))
    actual, expected = (
        hp.score(model, make_prompt_pairs()[0], hp.logit(5)) for model in (half, full)
    )
    assert half.wrapper.term_count == 3
    assert abs(actual - expected).max() < 0.001


def raise_unsupported_device(x, weight, term_count):
    raise RuntimeError("out_dtype needs compute capability 8.0")


def drop_low_terms_of_large_products(x, weight, term_count):
    return (x if x.numel() < 256 * x.shape[-1] else x.bfloat16().float()) @ weight.float()


def drop_low_terms_of_logits(x, weight, term_count):
    return (x.bfloat16().float() if weight.shape[-1] == 128 else x) @ weight.float()


@pytest.mark.expects_fallback
@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (raise_unsupported_device, "compute capability"),
        (drop_low_terms_of_large_products, "is off by"),
        (drop_low_terms_of_logits, "differ from float32"),
    ],
)
def test_faulty_split_product_falls_back_to_upcasting(kernel, reason, monkeypatch):
    monkeypatch.setattr(split_products, "_multiply_scaled", kernel)
    half, full = copy_in_both_dtypes(build_tiny_model("llama"))
    with pytest.warns(hp.FallbackWarning, match=reason):
        actual = hp.score(half, make_prompt_pairs()[0], sum_weighted_logits)
    assert reason in actual.fallbacks[0]
    assert_close(
        actual.values, hp.score(full, make_prompt_pairs()[0], sum_weighted_logits).values, SCALE
    )
