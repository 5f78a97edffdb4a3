"""Each method gives the same result on a GPU as on the CPU."""

import numpy as np
import pytest
import torch

import hookpatch as hp

from support.methods import ANALYSES, METHODS
from support.zoo import build_tiny_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("name", METHODS)
def test_gpu_result_matches_cpu(name):
    actual, expected = (
        METHODS[name](hp.wrap(build_tiny_model("llama").cuda())),
        METHODS[name](hp.wrap(build_tiny_model("llama"))),
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", METHODS)
def test_multi_device_model_matches_cpu(name):
    accelerate = pytest.importorskip("accelerate")
    last = torch.cuda.device_count() - 1 or "cpu"
    device_map = {f"model.layers.{i}": 0 if i < 2 else last for i in range(4)}
    device_map |= {
        "model.embed_tokens": 0,
        "model.rotary_emb": 0,
        "model.norm": last,
        "lm_head": last,
    }
    dispatched = accelerate.dispatch_model(build_tiny_model("llama"), device_map)
    np.testing.assert_allclose(
        METHODS[name](hp.wrap(dispatched)),
        METHODS[name](hp.wrap(build_tiny_model("llama"))),
        rtol=1e-3,
        atol=1e-3,
    )


@pytest.mark.parametrize("name", ANALYSES)
def test_split_products_match_cpu_float32(name):
    model = hp.wrap(build_tiny_model("llama").bfloat16().cuda())
    expected = METHODS[name](hp.wrap(build_tiny_model("llama").bfloat16().float()))
    np.testing.assert_allclose(METHODS[name](model), expected, rtol=1e-3, atol=1e-3)
    assert model.wrapper.term_count == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("name", ["head", "attribution", "patchscope"])
def test_split_products_match_cpu_float32_in_other_families(name, family, dtype):
    expected = METHODS[name](hp.wrap(build_tiny_model(family).to(dtype).float()))
    actual = METHODS[name](hp.wrap(build_tiny_model(family).to("cuda", dtype)))
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


def test_measured_footprint_bounds_peak_allocation():
    module, ids = (
        build_tiny_model("llama").cuda().requires_grad_(False),
        torch.randint(128, (512, 7)).cuda(),
    )
    footprint = hp.wrap(module).get_structure().footprint
    torch.cuda.reset_peak_memory_stats()
    bytes_before = torch.cuda.memory_allocated()
    module.model(inputs_embeds=module.model.embed_tokens(ids).requires_grad_(), use_cache=False)
    peak_elements = (torch.cuda.max_memory_allocated() - bytes_before) / 4 / ids.numel()
    assert peak_elements < footprint.total_elements + footprint.peak_elements < 4 * peak_elements
