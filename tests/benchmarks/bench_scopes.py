"""Patchscopes, the lens, and generation under hooks."""

from contextlib import ExitStack

import floors
import numpy as np
import plain
import torch
from harness import (
    check_max_difference,
    format_cost_row,
    format_speedup_row,
    register_benchmark,
    time_call,
    wrap_fresh_model,
)

import hookpatch as hp

from references.hooks import hook_output


@register_benchmark
@torch.no_grad()
def scope_grid():
    source, target, layers = "Co-founder of company Apple", "Co-founder of x", range(12)
    seconds, result = time_call(
        lambda: hp.patchscope(
            wrap_fresh_model("gpt2"),
            source,
            target,
            source_layer=layers,
            target_layer=layers,
            max_new_tokens=20,
            progress=False,
        ),
        repeats=3,
    )
    model = wrap_fresh_model("gpt2")
    blocks, ids = (
        model.module.transformer.h,
        plain.make_text_batch(model, [target] * 144)["input_ids"],
    )

    def run_raw_hooks():
        states = []
        with ExitStack() as stack:
            for block in blocks:
                stack.enter_context(hook_output(block, lambda x: states.append(x[0, -1]) or x))
            model.module(**plain.make_text_batch(model, [source]))

        def write_states(x, layer):
            if x.shape[1] > 1:
                x[layer::12, -1] = torch.stack(states)
            return x

        with ExitStack() as stack:
            for layer, block in enumerate(blocks):
                stack.enter_context(hook_output(block, lambda x, n=layer: write_states(x, n)))
            mask = torch.ones_like(ids)
            return model.module.generate(
                ids, attention_mask=mask, max_new_tokens=20, do_sample=False, pad_token_id=50256
            )

    baseline_seconds, sequences = time_call(run_raw_hooks, 3)
    tokens = result.token_ids.values.reshape(144, 20)
    max_difference = check_max_difference(
        np.where(tokens < 0, 50256, tokens), sequences[:, ids.shape[1] :], 0
    )
    job = "`patchscope`, 12 by 12, 20 tokens"
    yield format_speedup_row(
        job, seconds, "one batched `generate`", baseline_seconds, 2.5, max_difference
    )
    yield format_cost_row(
        job,
        seconds,
        "its floor",
        floors.estimate_decoding_seconds(model.module, (tokens >= 0).sum()),
        1.4,
    )


@register_benchmark
def scope_steering():
    model, vector = wrap_fresh_model("gpt2"), torch.full([768], 0.1)
    ids, options = (
        plain.make_text_batch(model, ["Once upon a time"])["input_ids"],
        {"max_new_tokens": 40, "min_new_tokens": 40},
    )

    def generate_steered():
        with hp.HookManager(model) as hooks:
            hooks.patch(hp.Site("resid_post", 6, pos=hp.GENERATED), vector.add)
            model.generate(ids, **options)

    times = [
        (
            time_call(generate_steered)[0],
            time_call(lambda: model.module.generate(ids, pad_token_id=0, **options))[0],
        )
        for _ in range(5)
    ]
    seconds, baseline_seconds = np.median(times, 0)
    yield format_speedup_row(
        "steered generation, 40 tokens", seconds, "plain `generate`", baseline_seconds, 0.95
    )
