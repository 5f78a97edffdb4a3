"""Jobs that tests kill, resume and distribute: `python long_job.py DIRECTORY [KIND]`."""

import os
import signal
import sys
from pathlib import Path

import numpy as np

import hookpatch as hp

from support.cases import make_prompt_pairs, sum_weighted_logits
from support.zoo import build_tiny_model


def run_job(kind, model, count=7, **options):
    """Run the job `kind` on `count` examples and return its values."""
    clean, corrupted = make_prompt_pairs([9, 6, 8, 9, 5, 7, 9][:count])
    if kind == "capture":
        return hp.capture(model, clean, "resid_post", batch_size=1, **options)["resid_post"].numpy()
    if kind == "edges":
        return hp.score_edges(
            model,
            clean,
            corrupted,
            sum_weighted_logits,
            method="eap-ig",
            steps=2,
            batch_size=2,
            **options,
        ).values
    if kind == "learned":  # Each step's 8 pairs are split across the ranks.
        pairs = make_prompt_pairs([6, 5] * 32)
        return (
            hp.score_edges(model, *pairs, sum_weighted_logits, method="learned", steps=3, **options)
            .select(20)
            .edge_mask
        )
    if kind == "mean":
        return hp.ablation_sweep(
            model, clean, sum_weighted_logits, fill="mean", reference=corrupted, **options
        ).effect.values
    result = hp.patch_sweep(
        model, clean, corrupted, sum_weighted_logits, site="head", batch_size=2, **options
    )
    return (
        np.concatenate([result.patched, result.interval()]) if count > 1 else result.patched.values
    )


def kill_after_two_shards(directory):
    fsync = os.fsync

    def fsync_or_kill(descriptor):
        if len(list(directory.glob("*/part-*"))) >= 2:
            os.kill(os.getpid(), signal.SIGKILL)
        fsync(descriptor)

    os.fsync = fsync_or_kill


if __name__ == "__main__":
    module, directory = build_tiny_model("llama"), Path(sys.argv[1])
    if "RANK" not in os.environ:
        kill_after_two_shards(directory)
        run_job(sys.argv[2], module, checkpoint=directory)
    results = {
        f"{k} {n}": run_job(k, module, n, distributed=True)
        for k in ("sweep", "edges", "mean")
        for n in (7, 1)
    }
    results["learned 7"] = run_job("learned", module, distributed=True)
    try:
        run_job("sweep", module, 2 + int(os.environ["RANK"]), distributed=True)
    except hp.InputError as error:
        results["refusal"] = np.array(str(error))
    np.savez(directory / os.environ["RANK"], **results)
