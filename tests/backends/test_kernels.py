"""Models with optimized kernels: Hub kernels, FP8 and MXFP4 experts, and compiled code."""

import copy
import types

import accelerate
import numpy as np
import pytest
import torch
from transformers.integrations import finegrained_fp8, mxfp4
from typer.testing import CliRunner

import hookpatch as hp
from hookpatch.cli import app

from support import mock_kernels
from support.cases import SCALE, assert_close, make_prompt_pairs, sum_weighted_logits
from support.methods import METHODS
from support.mock_kernels import launch_kernel, map_hub_kernels, reload_model
from support.models import snapshot_state
from support.zoo import build_tiny_model

TASK = *make_prompt_pairs(), sum_weighted_logits


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_hub_kernels_preserve_all_sites_and_are_restored(family):
    calls = []
    with map_hub_kernels(calls=calls):
        module = reload_model(build_tiny_model(family))
    state_before = snapshot_state(module)
    assert hp.wrap(module).check().sites == hp.wrap(build_tiny_model(family)).check().sites
    assert snapshot_state(module) == state_before and not calls
    module(TASK[0][0][None])
    assert set(calls) == {"norm", "rotary"}


@pytest.mark.parametrize("precision", ["float32", "native"])
@pytest.mark.parametrize("name", ["k", "attribution", "eap-ig", "direct", "patchscope", "by hand"])
def test_analysis_with_hub_kernels_matches_analysis_without(name, precision):
    calls = []
    with map_hub_kernels(calls=calls):
        model = hp.wrap(reload_model(build_tiny_model("llama")), precision=precision)
    expected = METHODS[name](hp.wrap(build_tiny_model("llama")))
    np.testing.assert_allclose(METHODS[name](model), expected, rtol=1e-3, atol=1e-3)
    assert bool(calls) == (precision == "native" or name == "by hand")


def test_hub_kernels_work_with_accelerate_offloading(tmp_path):
    with map_hub_kernels():
        module = reload_model(build_tiny_model("llama"))
    accelerate.disk_offload(module, tmp_path, execution_device="cpu")
    actual, expected = (
        hp.patch_sweep(m, *TASK, site="q") for m in (module, build_tiny_model("llama"))
    )
    assert_close(actual.patched.values, expected.patched.values, SCALE)


@pytest.mark.slow
def test_run_command_on_a_default_model_with_hub_kernels(text_model, tmp_path):
    config = {"vocab_size": len(text_model.tokenizer), "num_hidden_layers": 2}
    build_tiny_model("llama", **config).save_pretrained(tmp_path / "model")
    text_model.tokenizer.save_pretrained(tmp_path / "model")
    arguments = ["--model", tmp_path / "model", "--output", tmp_path, "--example-index", 0]
    with map_hub_kernels(), pytest.warns(hp.HookpatchWarning):  # A random model has low accuracy.
        result = CliRunner().invoke(app, ["run", "--top-k", "3", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    assert len(hp.load(tmp_path).nodes) == 3


def test_native_gradient_through_hub_kernel_without_backward_raises():
    with map_hub_kernels(mock_kernels.run_inference_kernel):
        module = reload_model(build_tiny_model("llama"))
    with pytest.raises(hp.InputError, match="kernels with no backward"):
        hp.attribution_sweep(hp.wrap(module, precision="native"), *TASK, site="head")
    actual, expected = (
        hp.attribution_sweep(m, *TASK, site="head") for m in (module, build_tiny_model("llama"))
    )
    assert_close(actual.effect.values, expected.effect.values, SCALE)


def run_whole_mlp_as_kernel(mlp, x):
    return launch_kernel(torch.zeros(x.shape), lambda: type(mlp).forward(mlp, x))


def run_gate_as_kernel(mlp, x):
    """The gradient still passes through `up_proj`, so the estimate would be partial, and not 0."""
    up = mlp.up_proj(x)
    gate = launch_kernel(torch.empty(up.shape), lambda: mlp.act_fn(x @ mlp.gate_proj.weight.T))
    return mlp.down_proj(gate.view(up.shape) * up)


@pytest.mark.parametrize("forward", [run_whole_mlp_as_kernel, run_gate_as_kernel])
@pytest.mark.parametrize("name", ["attribution", "subspaces"])
def test_gradient_methods_reject_kernel_without_backward(name, forward):
    module = build_tiny_model("llama")
    mlp = module.model.layers[2].mlp
    mlp.forward = types.MethodType(forward, mlp)
    with pytest.raises(hp.InputError, match="kernels with no backward"):
        METHODS[name](hp.wrap(module))
    expected = METHODS["head"](hp.wrap(build_tiny_model("llama")))
    assert_close(METHODS["head"](hp.wrap(module)).values, expected.values, 1)


def test_in_place_write_to_empty_tensor_is_not_an_opaque_kernel():
    def scale_by_buffer(mlp, x):
        scales = torch.empty(x.shape[-1])
        scales[:].fill_(1)
        output = torch.empty(x.shape)
        output[...] = type(mlp).forward(mlp, x)
        return output * scales

    module = build_tiny_model("llama")
    mlp = module.model.layers[2].mlp
    mlp.forward = types.MethodType(scale_by_buffer, mlp)
    actual, expected = (
        METHODS["attribution"](hp.wrap(m)) for m in (module, build_tiny_model("llama"))
    )
    assert_close(actual.values, expected.values, 1)


@pytest.mark.parametrize("method", [hp.patch_sweep, hp.attribution_sweep])
def test_fp8_layers_and_experts_are_dequantized(method, monkeypatch):
    monkeypatch.setattr(finegrained_fp8, "fp8_linear", mock_kernels.run_fp8_kernel)
    module = build_tiny_model("qwen3_moe").bfloat16()
    reference = mock_kernels.quantize_to_fp8(module)
    actual, expected = (method(m, *TASK, site="head") for m in (module, reference))
    assert_close(actual.effect.values, expected.effect.values, SCALE)
    assert actual.noise_floor == 0


@pytest.fixture
def mxfp4_and_reference(monkeypatch):
    """Return GPT-OSS with MXFP4 MLPs whose kernel accepts only bfloat16, and a float32 copy."""
    if not hasattr(mxfp4, "Mxfp4GptOssMLP"):
        pytest.skip("This version of transformers builds MXFP4 MLPs only on a GPU.")
    module = build_tiny_model("gpt_oss", num_experts_per_tok=4, num_local_experts=4).bfloat16()
    reference, original_mlps = copy.deepcopy(module).float(), {}
    for layer in module.model.layers:
        mlp = mxfp4.Mxfp4GptOssMLP(layer.mlp.router, mxfp4.Mxfp4GptOssExperts(module.config))
        original_mlps[mlp], layer.mlp = layer.mlp, mlp

    def run_kernel(mlp, x):
        assert x.dtype == torch.bfloat16
        return launch_kernel(torch.empty_like(x), lambda: original_mlps[mlp](x)[0]), None

    monkeypatch.setattr(mxfp4, "megablocks_moe_forward", run_kernel)
    return module, reference


def test_mxfp4_experts_run_in_bfloat16_with_a_noise_floor(mxfp4_and_reference):
    module, reference = mxfp4_and_reference
    with pytest.warns(hp.HookpatchWarning, match="noise floor"):
        actual = hp.patch_sweep(module, *TASK, site="mlp_out", by="layer", rung="tokens")
    expected = hp.patch_sweep(reference, *TASK, site="mlp_out", by="layer")
    assert actual.rung == "tokens"
    assert abs(actual.effect - expected.effect).mean() < actual.noise_floor < 0.02 * SCALE
    with pytest.raises(hp.InputError, match="kernels with no backward"):
        hp.attribution_sweep(module, *TASK, site="head")


def test_open_hook_manager_allows_other_functions_to_compile():
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    add_one = torch.compile(lambda x: x + 1, backend=record_graph)
    with hp.HookManager(build_tiny_model("llama")):
        add_one(torch.ones(3))
    assert len(graphs) == 1


def compile_wrapper(module):
    return torch.compile(module, backend="eager")


def compile_in_place(module):
    module.compile(backend="eager")
    return module


def compile_forward(module):
    module.forward = torch.compile(module.forward, backend="eager")
    return module


def compile_block(module):
    module.model.layers[0].compile(backend="eager")
    return module


def compile_caller(module):
    return torch.compile(lambda ids: module(ids + 0), backend="eager")


@pytest.mark.slow
@pytest.mark.parametrize(
    "compile_model",
    [compile_wrapper, compile_in_place, compile_forward, compile_block, compile_caller],
)
def test_edits_apply_to_previously_compiled_model(compile_model):
    module, reference = (build_tiny_model("llama", num_hidden_layers=1) for _ in range(2))
    run, ids = compile_model(module), TASK[0][0][None]
    unedited = run(ids).logits
    reference.model.layers[0].mlp.down_proj.weight.data.zero_()
    with hp.HookManager(module) as hooks:
        hooks.patch("model.layers.0.mlp.act_fn", 0)
        torch.testing.assert_close(run(ids).logits, reference(ids).logits)
    assert torch.equal(run(ids).logits, unedited)
