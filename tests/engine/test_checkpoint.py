"""Resuming long tasks from checkpoints."""

import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch

import hookpatch as hp
from hookpatch.engine.runner import checkpoint

from references.hooks import hook_output
from support import long_job
from support.cases import make_prompt_pairs, sum_weighted_logits
from support.processes import ENVIRONMENT
from support.zoo import build_tiny_model


def list_shards(directory):
    return set(Path(directory).glob("*/part-*"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.parametrize("kind", ["sweep", "edges", "capture"])
@pytest.mark.slow
def test_task_resumes_after_sigkill(kind, tmp_path):
    killed = subprocess.run(
        [sys.executable, long_job.__file__, tmp_path, kind],
        env=ENVIRONMENT,
        check=False,
        timeout=300,
    )
    assert killed.returncode == -signal.SIGKILL and len(saved_shards := list_shards(tmp_path)) == 2
    resumed = long_job.run_job(kind, build_tiny_model("llama"), checkpoint=tmp_path)
    np.testing.assert_allclose(
        resumed,
        long_job.run_job(kind, build_tiny_model("llama"), checkpoint=tmp_path / "whole"),
        atol=1e-4,
    )
    np.testing.assert_allclose(
        resumed, long_job.run_job(kind, build_tiny_model("llama")), atol=1e-4
    )
    assert saved_shards < list_shards(tmp_path) and len(list_shards(tmp_path)) == len(
        list_shards(tmp_path / "whole")
    )


def test_task_resumes_after_failed_write(tmp_path, monkeypatch):
    def fail_after_two_shards(descriptor):
        if len(list_shards(tmp_path)) == 2:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", fail_after_two_shards)
        with pytest.raises(hp.InputError, match="No space left"):
            long_job.run_job("sweep", build_tiny_model("llama"), checkpoint=tmp_path)
    resumed = long_job.run_job("sweep", build_tiny_model("llama"), checkpoint=tmp_path)
    np.testing.assert_allclose(
        resumed, long_job.run_job("sweep", build_tiny_model("llama")), atol=1e-4
    )


def test_cells_are_saved_in_shards_and_not_recomputed(tmp_path, monkeypatch):
    monkeypatch.setattr("hookpatch.engine.tasks.scoring._CELLS_PER_CHECKPOINT", 5)
    task = hp.wrap(build_tiny_model("gpt2")), *make_prompt_pairs(), sum_weighted_logits
    first = hp.patch_sweep(*task, site="head", checkpoint=tmp_path)
    monkeypatch.setattr(checkpoint.Checkpoint, "save_shard", pytest.fail)
    assert len(list_shards(tmp_path)) == 4
    assert hp.patch_sweep(*task, site="head", checkpoint=tmp_path).patched.equals(first.patched)
    np.testing.assert_allclose(first.patched, hp.patch_sweep(*task, site="head").patched, atol=1e-4)


def test_checkpoint_of_different_task_is_not_reused(tmp_path):
    clean, corrupted = make_prompt_pairs()
    tuned = build_tiny_model("gpt2")
    with torch.no_grad():
        tuned.transformer.h[2].mlp.c_fc.weight[3, 5] += 1e-3
    base_arguments = {
        "model": build_tiny_model("gpt2"),
        "clean": clean,
        "corrupted": corrupted,
        "metric": hp.logit(5),
        "site": "head",
    }
    changes = [
        *(
            {},
            {"model": tuned},
            {"corrupted": make_prompt_pairs(seed=1)[1]},
            {"direction": "noise"},
            {"site": "v"},
            {"pos": -1},
        ),
        *(
            {"metric": metric}
            for metric in (
                hp.logit([5, 5, 6]),
                hp.logit(5, at=6),
                lambda x, e: x[:, 1],
                lambda x, e: x[:, 2],
                *(lambda x, e, n=n: (x.argmax(-1) == n) + 0 * x[:, 0] + x[:, 3] for n in (7, 8)),
            )
        ),
    ]
    for change in changes:
        expected = hp.patch_sweep(**base_arguments | change)
        assert hp.patch_sweep(**base_arguments | change, checkpoint=tmp_path).patched.equals(
            expected.patched
        )
    for reference in (clean, corrupted):
        hp.ablation_sweep(
            base_arguments["model"], clean, fill="mean", reference=reference, checkpoint=tmp_path
        )
    assert len(list(tmp_path.iterdir())) == len(changes) + 2
    # This hook changes one token, which the first example does not have.
    rare_token = next(
        token
        for token in corrupted[2].tolist()
        if token not in clean[0] and token not in corrupted[0]
    )
    with base_arguments["model"].transformer.wte.register_forward_hook(
        lambda _, ids, x: x * (ids[0] != rare_token)[..., None]
    ):
        assert hp.patch_sweep(**base_arguments, checkpoint=tmp_path).patched.equals(
            hp.patch_sweep(**base_arguments).patched
        )
    assert hp.patch_sweep(**base_arguments, checkpoint=tmp_path, rung="plain").rung == "plain"


@pytest.mark.parametrize("change", ["standing patch", "hook", "config", "swapped weights"])
def test_small_model_change_invalidates_checkpoint(change, tmp_path):
    module = build_tiny_model("phi").bfloat16()
    module.lm_head.bias.data.fill_(-100)
    task, attention = (
        (module, *make_prompt_pairs(), hp.logit_diff(5, 6)),
        module.model.layers[1].self_attn,
    )
    before = hp.patch_sweep(*task, site="head", checkpoint=tmp_path)
    with ExitStack() as stack:
        if change == "standing patch":
            stack.enter_context(hp.HookManager(module)).patch(hp.Site("attn_out", 1), 0)
        elif change == "hook":
            stack.enter_context(hook_output(attention, lambda x: x * 0.5))
        elif change == "config":
            attention.scaling *= 0.5
        else:
            attention.dense.weight.data = attention.dense.weight.data.flip(1)
        actual, expected = (
            hp.patch_sweep(*task, site="head", checkpoint=c) for c in (tmp_path, None)
        )
    assert actual.patched.equals(expected.patched) and not actual.patched.equals(before.patched)
