"""Circuits of components and of edges, and causal tracing."""

import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import plain
import torch
from bench_sweeps import compare_with_baseline
from harness import (
    MIXED_TEMPLATES,
    check_max_difference,
    format_speedup_row,
    make_ioi_pairs,
    make_task,
    register_benchmark,
    time_call,
    time_sampled_cells,
    wrap_fresh_model,
)

import hookpatch as hp

from references.hooks import hook_input, hook_output

HEADS = list(np.ndindex(12, 12))


def make_batches(pairs):
    model = wrap_fresh_model("gpt2")
    sides = (plain.make_text_batch(model, side) for side in (pairs.clean, pairs.corrupted))
    return model.module, *sides, plain.make_logit_diff_fn(model, pairs)


def time_command(*arguments):
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "hookpatch", *map(str, arguments)]
        return time_call(
            lambda: subprocess.run(command, cwd=directory, check=True, capture_output=True)
        )[0]


@register_benchmark
def circuit_command():
    pairs = make_ioi_pairs(8, MIXED_TEMPLATES[:4])
    with tempfile.TemporaryDirectory() as directory:
        path, rows = (
            Path(directory) / "pairs.json",
            zip(pairs.clean, pairs.corrupted, pairs.answers, strict=True),
        )
        path.write_text(json.dumps([{"clean": a, "corrupted": b, "target": c} for a, b, c in rows]))
        seconds = time_command("run", "--dataset", path, "--top-k", 10)
    baseline_seconds, _ = plain.time_sweep(*make_batches(pairs), "head", HEADS, seconds=5)
    yield format_speedup_row(
        "`hookpatch run --top-k 10`, 8 pairs",
        seconds,
        "plain 144-head sweep",
        baseline_seconds,
        28 / 15,
    )


@register_benchmark
@torch.no_grad()
def circuit_paths():
    pairs = make_ioi_pairs(8)
    module, clean, corrupted, metric = make_batches(pairs)
    heads = [block.attn.c_proj for block in module.transformer.h]
    reader, columns = module.transformer.h[8].attn.c_attn, slice(1536 + 6 * 64, 1536 + 7 * 64)

    def record_heads(batch):
        activations = []
        with ExitStack() as stack:
            for projection in heads:
                stack.enter_context(hook_input(projection, lambda x: activations.append(x) or x))
            module(**batch)
        return activations

    def run_cell(runs, cell, to_logits):
        frozen, head_slice, received = list(runs[1]), slice(64 * cell[1], 64 * cell[1] + 64), []
        frozen[cell[0]] = frozen[cell[0]].slice_scatter(
            runs[0][cell[0]][..., head_slice], -1, head_slice.start, head_slice.stop
        )
        with ExitStack() as stack:
            for projection, value in zip(heads, frozen, strict=True):
                stack.enter_context(hook_input(projection, lambda x, value=value: value))
            stack.enter_context(
                hook_output(reader, lambda x: received.append(x[..., columns]) or x)
            )
            logits = module(**corrupted).logits
        if not to_logits:
            with hook_output(
                reader, lambda x: x.slice_scatter(received[0], -1, columns.start, columns.stop)
            ):
                logits = module(**corrupted).logits
        return metric(logits).numpy()

    for receivers, cells in (("logits", HEADS), (hp.Site("v", 8, head=6), HEADS[:96])):
        to_logits = receivers == "logits"
        seconds, result = time_call(
            lambda r=receivers: hp.path_sweep(
                *make_task("gpt2", pairs), receivers=r, progress=False
            )
        )
        baseline_seconds, values = time_sampled_cells(
            lambda: (record_heads(clean), record_heads(corrupted)),
            lambda s, c, t=to_logits: run_cell(s, c, t),
            cells,
            5,
        )
        job = f"`path_sweep` into {'the logits' if to_logits else 'v of 8.6'}"
        yield format_speedup_row(
            job, seconds, "plain loop", baseline_seconds, 15, compare_with_baseline(result, values)
        )


@register_benchmark
def circuit_edges():
    pairs = make_ioi_pairs(32, MIXED_TEMPLATES)
    module, clean, _, metric = make_batches(pairs)

    def run_forward_and_backward():
        metric(module(**clean).logits).sum().backward()
        module.zero_grad()

    forward_backward_seconds = time_call(run_forward_and_backward, 3)[0]
    with torch.no_grad():
        forward = time_call(lambda: module(**clean), 3)[0]
        single_pair_seconds = time_call(lambda: module(**make_batches(pairs[:1])[1]), 9)[0]
    for method, passes in (("eap", 1.5), ("eap-ig", 3)):
        seconds, scores = time_call(
            lambda m=method: hp.score_edges(*make_task("gpt2", pairs), method=m, progress=False)
        )
        yield format_speedup_row(
            f"`score_edges`, {method}, 32 mixed pairs",
            seconds,
            f"{passes} passes with backward",
            passes * forward_backward_seconds,
            1,
        )
    task = make_task("gpt2", pairs)
    hp.faithfulness(*task, [], progress=False)
    for size in (300, 16_000):
        seconds, _ = time_call(
            lambda k=size: hp.faithfulness(*task, scores.select(k), progress=False)
        )
        yield format_speedup_row(
            f"`faithfulness`, {size:,} edges, model checked before",
            seconds,
            "3 forward passes",
            3 * forward,
            1,
        )
    seconds, _ = time_call(
        lambda: hp.score_edges(*make_task("gpt2", pairs[:1]), method="exact", progress=False)
    )
    yield format_speedup_row(
        "`score_edges`, exact, 1 pair",
        seconds,
        "a pass for each edge",
        32_491 * single_pair_seconds,
        15,
    )


@register_benchmark
@torch.no_grad()
def circuit_tracing():
    fact = "The famous Space Needle is located in downtown", "Space Needle", " Seattle"
    seconds, result = time_call(
        lambda: hp.causal_trace(wrap_fresh_model("gpt2"), *fact, noise=0.4, progress=False)
    )
    model = wrap_fresh_model("gpt2")
    batch, blocks = plain.make_text_batch(model, [fact[0]] * 10), model.module.transformer.h
    noise = torch.zeros(*batch["input_ids"].shape, 768)
    noise[:, 3:6] = 0.4 * torch.randn(10, 3, 768, generator=torch.Generator().manual_seed(0))
    [answer] = model.tokenizer.encode(fact[2])

    def record_states():
        states = []
        with ExitStack() as stack:
            for block in blocks:
                stack.enter_context(hook_output(block, lambda x: states.append(x) or x))
            model.module(**batch)
        return states

    def run_cell(states, cell):
        layer, pos = cell
        with (
            hook_output(model.module.transformer.wte, noise.add),
            hook_output(blocks[layer], lambda x: x.select_scatter(states[layer][:, pos], 1, pos)),
        ):
            return float(model.module(**batch).logits[:, -1].softmax(-1)[:, answer].mean())

    baseline_seconds, values = time_sampled_cells(
        record_states, run_cell, list(np.ndindex(result.patched.shape[1:])), 5
    )
    max_difference = check_max_difference(
        [result.patched.values[(0, *cell)] for cell in values], list(values.values()), 1e-4
    )
    yield format_speedup_row(
        "`causal_trace`, 10 tokens", seconds, "plain loop", baseline_seconds, 6, max_difference
    )
