"""Batch size limits and out-of-memory recovery."""

import pytest
import torch

import hookpatch as hp

from references.hooks import hook_output
from support.cases import RUNGS, SCALE, assert_close, make_prompt_pairs, sum_weighted_logits
from support.zoo import build_tiny_model


@pytest.mark.parametrize("rung", RUNGS[1:])
def test_batch_size_limits_rows_of_every_forward_pass(rung):
    model, rows = hp.wrap(build_tiny_model("gpt2")), []
    model.check()
    with hook_output(model.module.lm_head, lambda x: rows.append(len(x)) or x):
        hp.patch_sweep(model, *make_prompt_pairs([8] * 7), site="head", batch_size=3, rung=rung)
    assert max(rows) == 3


def test_out_of_memory_error_halves_batch_size():
    model, dataset = hp.wrap(build_tiny_model("gpt2")), make_prompt_pairs([9] * 6)
    expected = hp.patch_sweep(model, *dataset, sum_weighted_logits, site="head")

    def raise_if_too_large(x):
        if x.shape[:-1].numel() > 100:
            raise torch.OutOfMemoryError
        return x

    mlp = model.module.transformer.h[2].mlp
    mlp.forward = lambda x: raise_if_too_large(type(mlp).forward(mlp, x))
    result = hp.patch_sweep(model, *dataset, sum_weighted_logits, site="head")
    assert result.rung == "tokens"
    assert_close(result.patched.values, expected.patched.values, SCALE)
