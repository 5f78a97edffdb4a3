"""Public calls on sharded models. Run by torchrun: `sharded_job.py SCENARIO DIRECTORY`.

Each rank writes a JSON object that maps each call to its traceback, or to null on success.
"""

import json
import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig

import hookpatch as hp
from hookpatch.backends.unsharding import gather_tensor
from hookpatch.engine.executors.packed.executor import PackedExecutor

from support.methods import CLEAN, CORRUPTED, MAIN_METHODS, METHODS, METRIC, VECTOR
from support.models import snapshot_state
from support.tensor_cores import emulate_tensor_cores
from support.zoo import build_tiny_model

RANK = int(os.environ.get("RANK", 0))
TASK = CLEAN, CORRUPTED, METRIC


def sweep_neurons_by_path(model):
    """Neurons 0 and -1 lie on different ranks."""
    site = hp.Site(path="model.layers.0.mlp.act_fn", neuron=[0, -1])
    return hp.patch_sweep(model, *TASK, site=site, by="neuron").patched


def sweep_distributed(model):
    is_sharded = model.wrapper.rank_group is not None
    return hp.patch_sweep(model, *TASK, site="head", layers=1, distributed=is_sharded).patched


def reject_inputs_that_differ_by_rank(model):
    if model.wrapper.rank_group:
        with pytest.raises(hp.InputError, match="give every rank the same arguments"):
            hp.score(model, CORRUPTED if RANK else CLEAN, METRIC)
    return 0


def reject_edits_that_differ_by_rank(model):
    if model.wrapper.rank_group:
        with (
            pytest.raises(hp.InputError, match="different activations"),
            hp.HookManager(model) as hooks,
        ):
            hooks.patch(hp.Site("mlp_out", 3, pos=2), VECTOR * RANK / 100)
            model(CLEAN)
        with pytest.raises(hp.InputError, match="different activations"):
            model.unembed(VECTOR + RANK)
    return 0


def sample_the_same_tokens_on_both_ranks(model):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(RANK)
        tokens = model.generate(CLEAN[:1], do_sample=True, min_new_tokens=5, max_new_tokens=5)
    by_rank = [torch.tensor(tokens) for _ in range(2)]
    dist.all_gather(by_rank, torch.tensor(tokens))
    assert torch.equal(*by_rank) or not model.wrapper.rank_group
    return 0


def compute_weight_gradients_in_a_manager(model):
    ids = torch.tensor(CLEAN[:1])
    with hp.HookManager(model) as hooks:
        hooks.patch(hp.Site("head", 1, head=3), torch.neg)
        model.module(ids, labels=ids).loss.backward()
    gradients = [gather_tensor(parameter.grad).flatten() for parameter in model.module.parameters()]
    model.module.zero_grad()
    return 100 * torch.cat(gradients)


def sweep_with_lora(model):
    with torch.random.fork_rng(devices=[]), tempfile.TemporaryDirectory() as directory:
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False)
        peft.get_peft_model(build_tiny_model("qwen3"), config).save_pretrained(directory)
        adapted = peft.PeftModel.from_pretrained(model.module, directory).eval()
    values = [METHODS[name](hp.wrap(adapted)) for name in ("head", "attribution", "by hand")]
    adapted.unload()
    return np.concatenate([np.ravel(value) for value in values])


def fall_back_on_all_ranks(model):
    run = PackedExecutor.run_requests
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        if model.wrapper.rank_group:
            patch.setattr(PackedExecutor, "run_requests", lambda *arguments: run(*arguments) + 1)
        result = hp.patch_sweep(model, *TASK, site="head", layers=1, rung="tokens")
    assert len(result.fallbacks) == bool(model.wrapper.rank_group)
    return result.patched


def run_native_forward_afterwards(model):
    return model.module(torch.tensor(CLEAN[:1])).logits.detach().float()


CALLS = METHODS | {
    function.__name__: function
    for function in (
        sweep_neurons_by_path,
        sweep_distributed,
        reject_edits_that_differ_by_rank,
        sample_the_same_tokens_on_both_ranks,
        reject_inputs_that_differ_by_rank,
        fall_back_on_all_ranks,
        run_native_forward_afterwards,
    )
}
EVERY_CALL = [name for name in CALLS if name in MAIN_METHODS or name not in METHODS]
FEW_CALLS = ["head", "pattern", "checkpoint", "attribution", "direct", "patchscope"]
CALLS |= {"weight gradients": compute_weight_gradients_in_a_manager, "lora": sweep_with_lora}
TP = {"tp_plan": "auto"}
# Each entry is (family, dtype, transformers' distributed options, call names).
SCENARIOS = {
    "every call": [("llama", torch.float32, TP, EVERY_CALL)],
    "other models": [
        ("llama", torch.float32, {"fsdp_size": 2}, [*FEW_CALLS, "eap-ig", "by hand"]),
        ("qwen3", torch.bfloat16, TP, ["head", "direct", "patchscope", "eap-ig"]),
        ("qwen3", torch.float32, TP, ["weight gradients", "lora"]),
        ("gpt_oss", torch.float32, TP, ["pattern", "attribution"]),
        ("qwen3_moe", torch.bfloat16, TP | {"ep_size": 2}, ["head", "attribution"]),
        ("phi3", torch.float32, TP, ["eap-ig"]),
    ],
}


def list_calls(scenario):
    return [f"{i} {name}" for i, (*_, names) in enumerate(SCENARIOS[scenario]) for name in names]


def get_failure(call, sharded, unsharded):
    try:
        state_before = snapshot_state(sharded.module)
        np.testing.assert_allclose(call(sharded), call(unsharded), rtol=1e-3, atol=1e-3)
        assert call is sweep_with_lora or snapshot_state(sharded.module) == state_before
    except Exception, pytest.fail.Exception:
        return "".join(traceback.format_exc().splitlines(True)[-30:])
    return None


def main(scenario, directory):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", hp.FallbackWarning)
    dist.init_process_group("gloo")
    failures = {}
    for i, (family, dtype, options, names) in enumerate(SCENARIOS[scenario]):
        module, checkpoint = build_tiny_model(family).to(dtype), Path(directory, f"model-{i}")
        module.save_pretrained(checkpoint)
        dist.barrier()
        sharded = hp.wrap(checkpoint, dtype=dtype, distributed_config=DistributedConfig(**options))
        assert any(type(p).__name__ == "DTensor" for p in sharded.module.parameters())
        unsharded = hp.wrap(module)
        with emulate_tensor_cores():
            failures |= {f"{i} {n}": get_failure(CALLS[n], sharded, unsharded) for n in names}
    Path(directory, f"{RANK}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
