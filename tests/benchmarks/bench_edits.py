"""Interventions other than activation patching: persistent edits, fills, steering and loss."""

import random
from contextlib import ExitStack

import numpy as np
import plain
import torch
from bench_sweeps import compare_with_baseline
from harness import (
    MIXED_TEMPLATES,
    check_max_difference,
    format_cost_row,
    format_speedup_row,
    make_ioi_pairs,
    make_task,
    register_benchmark,
    time_call,
    time_interleaved,
    time_sampled_cells,
    wrap_fresh_model,
)

import hookpatch as hp

from references.hooks import hook_input, hook_output

HEADS = list(np.ndindex(12, 12))
_ANTONYMS = (
    "hot cold, early late, wet dry, generous stingy, ascend descend, loud quiet, rigid flexible, "
    "ancient modern, buy sell, timid bold, fertile barren, thick thin, enter leave, win lose, "
    "opaque transparent, rich poor, frequent rare, praise blame, inhale exhale, sharp dull, "
    "humble proud, deep shallow, lend borrow, tame wild, scarce abundant, open shut, smooth rough, "
    "guilty innocent, sober drunk, major minor"
)


def get_head_slice(head):
    return slice(64 * head, 64 * head + 64)


@register_benchmark
def edits_persistent():
    pairs, module = make_ioi_pairs(8, MIXED_TEMPLATES), wrap_fresh_model("gpt2").module
    values = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    verbs = [" gave", " handed", " threw", " passed", " waved", " lent", " passed", " apologised"]

    def run_sweep(is_edited):
        model, *task = make_task("gpt2", pairs)
        with hp.HookManager(model) as hooks:
            if is_edited:
                hooks.patch(hp.Site("head", 9, head=9, pos=-1), values)
                hooks.patch(hp.Site("mlp_out", 4, pos=hp.PerExample(verbs)), lambda x: x / 2)
            return hp.patch_sweep(model, *task, site="head", progress=False)

    edited, bare = time_interleaved(lambda: run_sweep(True), lambda: run_sweep(False))
    job, result, model = (
        "144 heads under two standing edits",
        run_sweep(True),
        wrap_fresh_model("gpt2"),
    )
    yield format_cost_row(job, edited, "with no edits", bare, 1.25)

    clean, corrupted = (
        plain.make_text_batch(model, side) for side in (pairs.clean, pairs.corrupted)
    )
    is_verb = clean["input_ids"] == torch.tensor([model.tokenizer.encode(v)[:1] for v in verbs])

    def fill_head(z):
        z[:, -1, get_head_slice(9)] = values
        return z

    blocks = module.transformer.h
    with (
        hook_input(blocks[9].attn.c_proj, fill_head),
        hook_output(blocks[4].mlp, lambda x: torch.where(is_verb[..., None], x / 2, x)),
    ):
        metric = plain.make_logit_diff_fn(model, pairs)
        baseline_seconds, baseline_values = plain.time_sweep(
            module, clean, corrupted, metric, "head", HEADS
        )
    yield format_speedup_row(
        job,
        edited,
        "plain loop",
        baseline_seconds,
        None,
        compare_with_baseline(result, baseline_values),
    )


def make_ten_shot_prompts(words, count):
    """Return prompts with correct examples, prompts with shuffled examples, and the answers."""
    generator, correct_prompts, shuffled, answers = random.Random(0), [], [], []
    for _ in range(count):
        *shots, (word, answer) = generator.sample(words, 11)
        questions, right = zip(*shots, strict=True)
        for prompts, shown in ((correct_prompts, right), (shuffled, generator.sample(right, 10))):
            lines = (f"Q: {q}\nA: {a}\n\n" for q, a in zip(questions, shown, strict=True))
            prompts.append("".join(lines) + f"Q: {word}\nA:")
        answers.append(f" {answer}")
    return correct_prompts, shuffled, answers


@register_benchmark
@torch.no_grad()
def edits_function_vectors(words=None):
    words = words or [pair.split() for pair in _ANTONYMS.split(",")]
    correct_prompts, shuffled, answers = make_ten_shot_prompts(words, 25)
    model = wrap_fresh_model("gpt2")
    module, first_token_ids = (
        model.module,
        [model.tokenizer.encode(answer)[0] for answer in answers],
    )
    options = {
        "fill": "mean",
        "reference": correct_prompts,
        "site": "head",
        "pos": -1,
        "progress": False,
    }
    seconds, result = time_call(
        lambda: hp.ablation_sweep(
            wrap_fresh_model("gpt2"), shuffled, hp.logprob(first_token_ids), **options
        ),
        3,
    )
    projections, batch = (
        [b.attn.c_proj for b in module.transformer.h],
        plain.make_text_batch(model, shuffled),
    )

    def compute_means():
        found = []
        with ExitStack() as stack:
            for projection in projections:
                stack.enter_context(
                    hook_input(projection, lambda z: found.append(z[:, -1].mean(0)) or z)
                )
            module(**plain.make_text_batch(model, correct_prompts))
        return found

    def run_cell(found, cell):
        def fill_head(z):
            z[:, -1, get_head_slice(cell[1])] = found[cell[0]][get_head_slice(cell[1])]
            return z

        with hook_input(projections[cell[0]], fill_head):
            return module(**batch).logits[:, -1].log_softmax(-1)[range(25), first_token_ids].numpy()

    baseline_seconds, values = time_sampled_cells(compute_means, run_cell, HEADS, 15)
    job = "function vectors: 144 heads, 25 ten-shot prompts"
    yield format_speedup_row(
        job, seconds, "plain loop", baseline_seconds, 30, _get_max_difference(result, values)
    )


def _get_max_difference(result, values):
    actual = [result.patched.values[(slice(None), *cell)] for cell in values]
    return check_max_difference(actual, list(values.values()), 1e-4)


@register_benchmark
@torch.no_grad()
def edits_steering():
    pairs, scales = make_ioi_pairs(16), [-8, -4, -2, -1, 1, 2, 4, 8]
    vector = torch.randn(768, generator=torch.Generator().manual_seed(0))

    def run_sweep():
        model, prompts, _, metric = make_task("gpt2", pairs)
        return hp.steering_sweep(
            model, prompts, metric, vector, scales=scales, pos=-1, progress=False
        )

    seconds, result = time_call(run_sweep, 5)
    model = wrap_fresh_model("gpt2")
    batch, metric = (
        plain.make_text_batch(model, pairs.clean),
        plain.make_logit_diff_fn(model, pairs),
    )

    def run_cell(_, cell):
        def add_vector(x):
            x[:, -1] += scales[cell[1]] * vector
            return x

        with hook_output(model.module.transformer.h[cell[0]], add_vector):
            return metric(model.module(**batch).logits).numpy()

    baseline_seconds, values = time_sampled_cells(
        lambda: model.module(**batch), run_cell, list(np.ndindex(12, 8))
    )
    job = "steering: 12 layers by 8 scales, 16 prompts"
    yield format_speedup_row(
        job, seconds, "plain loop", baseline_seconds, 15, _get_max_difference(result, values)
    )


@register_benchmark
@torch.no_grad()
def edits_loss():
    model = wrap_fresh_model("gpt2")
    story = " ".join(f"{text} a friend." for text in make_ioi_pairs(80, MIXED_TEMPLATES).clean)
    ids = torch.tensor(model.tokenizer.encode(story, verbose=False)[: 16 * 64]).view(16, 64)
    seconds, result = time_call(
        lambda: hp.ablation_sweep(model, ids, hp.loss(), site="head", progress=False)
    )

    def compute_loss():
        logprobs = model.module(ids, use_cache=False).logits[:, :-1].log_softmax(-1)
        return -logprobs.gather(2, ids[:, 1:, None]).mean((1, 2)).numpy()

    def run_cell(_, cell):
        columns = torch.arange(768)[get_head_slice(cell[1])]
        projection = model.module.transformer.h[cell[0]].attn.c_proj
        with hook_input(projection, lambda z: z.index_fill(-1, columns, 0)):
            return compute_loss()

    baseline_seconds, values = time_sampled_cells(compute_loss, run_cell, HEADS, 15)
    job = "144 heads ablated, by loss on 16 texts of 64 tokens"
    yield format_speedup_row(
        job, seconds, "plain loop", baseline_seconds, 1.5, _get_max_difference(result, values)
    )
