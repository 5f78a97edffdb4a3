"""A model that transformers shards over two gloo ranks gives the unsharded results on each rank."""

import json

import numpy as np
import pytest
from transformers.distributed import DistributedConfig

import hookpatch as hp

from support import sharded_job
from support.processes import run_two_ranks
from support.zoo import build_tiny_model


@pytest.mark.slow
@pytest.mark.parametrize("scenario", sharded_job.SCENARIOS)
def test_every_call_matches_unsharded_result(scenario, tmp_path):
    run_two_ranks(sharded_job.__file__, scenario, tmp_path)
    for rank in range(2):
        failures = json.loads((tmp_path / f"{rank}.json").read_text())
        assert failures == dict.fromkeys(sharded_job.list_calls(scenario))


@pytest.mark.slow
def test_sweep_command_with_tensor_parallelism(text_model, tmp_path):
    module = build_tiny_model(
        "llama", vocab_size=len(text_model.tokenizer) + 1, num_hidden_layers=2
    )
    module.save_pretrained(tmp_path / "model")
    text_model.tokenizer.save_pretrained(tmp_path / "model")
    arguments = "--model", tmp_path / "model", "--output", tmp_path, "--tensor-parallel"
    output = run_two_ranks("-m", "hookpatch", "sweep", *arguments).stdout
    expected = hp.patch_sweep(hp.wrap(module, text_model.tokenizer), hp.read_pairs(), site="head")
    actual = hp.load(tmp_path / "sweep.safetensors")
    np.testing.assert_allclose(actual.effect, expected.effect, atol=1e-4)
    assert output.count("2 layers by 4 heads") == 1


def test_pipeline_parallelism_is_rejected():
    module = build_tiny_model("llama")
    module.config.distributed_config = DistributedConfig()
    module.config.distributed_config.pp_size = 2
    with pytest.raises(hp.InputError, match="pipeline parallelism"):
        hp.wrap(module)
