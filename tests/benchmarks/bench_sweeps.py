"""Exact sweeps, compared with a raw-hook loop and with other libraries."""

import copy
import functools
from contextlib import ExitStack
from unittest import mock

import floors
import numpy as np
import peers
import plain
import torch
import transformers
from harness import (
    MIXED_TEMPLATES,
    NAMES,
    check_max_difference,
    format_cost_row,
    format_speedup_row,
    load_module_and_tokenizer,
    make_ioi_pairs,
    register_benchmark,
    time_call,
    wrap_fresh_model,
)

import hookpatch as hp
from hookpatch.engine.executors.packed import forward_pass

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def compare_with_baseline(result, values):
    """Return the maximum difference from the baseline `values`, asserting a scaled tolerance."""
    actual = [result.patched.values[(slice(None), *cell)] for cell in values]
    scale = max(10, float(abs(result.clean).max()))  # Logits have a spread of 10 or so.
    return check_max_difference(actual, list(values.values()), 1e-4 * scale)


def benchmark_text_sweep(job, name, pairs, kind, plain_target=None, lens_target=None, repeats=3):
    model, metric = wrap_fresh_model(name), hp.logit_diff(pairs.answers, pairs.foils)
    sweep = functools.partial(hp.patch_sweep, site=kind, progress=False)
    seconds, result = time_call(
        lambda: sweep(wrap_fresh_model(name), pairs.clean, pairs.corrupted, metric), repeats
    )
    clean, corrupted = (
        plain.make_text_batch(model, side) for side in (pairs.clean, pairs.corrupted)
    )
    baseline_metric, cells = (
        plain.make_logit_diff_fn(model, pairs),
        list(np.ndindex(result.patched.shape[1:])),
    )
    if plain_target:
        baseline_seconds, values = plain.time_sweep(
            model.module, clean, corrupted, baseline_metric, kind, cells
        )
        yield format_speedup_row(
            job,
            seconds,
            "plain loop",
            baseline_seconds,
            plain_target,
            compare_with_baseline(result, values),
        )
        yield format_cost_row(
            job, seconds, "its floor", floors.estimate_sweep_seconds(model, pairs, kind), 1.4
        )
    if lens_target:
        baseline_seconds, means = peers.time_transformer_lens_sweep(
            clean["input_ids"], corrupted["input_ids"], baseline_metric, kind
        )
        max_difference = check_max_difference(result.patched.mean("example"), means, 1e-3)
        yield format_speedup_row(
            job, seconds, "TransformerLens", baseline_seconds, lens_target, max_difference
        )
    if lens_target and kind == "head":
        baseline_seconds, values = peers.time_nnsight_head_sweep(
            copy.deepcopy(model.module), clean, corrupted, baseline_metric, cells
        )
        yield format_speedup_row(
            job, seconds, "nnsight", baseline_seconds, None, compare_with_baseline(result, values)
        )


@register_benchmark
def sweep_gpt2_heads():
    yield from benchmark_text_sweep("GPT-2, 144 heads", "gpt2", make_ioi_pairs(8), "head", 15, 20)


@register_benchmark
def sweep_gpt2_positions():
    yield from benchmark_text_sweep(
        "GPT-2, layer by position", "gpt2", make_ioi_pairs(8), "resid_pre", 45, 55, repeats=5
    )


@register_benchmark
def sweep_gpt2_first_word():
    rest = " went to the store with a friend, and then gave a drink to"
    names = [[f" {name}" for name in half] for half in (NAMES[:8], NAMES[8:])]
    pairs = hp.Pairs(*([name + rest for name in half] for half in names), *names, [])
    yield from benchmark_text_sweep(
        "GPT-2 heads, differing at the first word", "gpt2", pairs, "head", 6
    )


@register_benchmark
def sweep_gpt2_mixed():
    yield from benchmark_text_sweep(
        "GPT-2 heads, 32 mixed pairs", "gpt2", make_ioi_pairs(32, MIXED_TEMPLATES), "head", 12
    )


@register_benchmark
def sweep_gpt2_prefix():
    tokenizer = load_module_and_tokenizer("gpt2")[1]
    story = " ".join(f"On day {n} the weather in the valley changed again." for n in range(30))
    pairs = make_ioi_pairs(8, prefix=tokenizer.decode(tokenizer.encode(story)[:200]) + " ")
    yield from benchmark_text_sweep(
        "GPT-2 heads, after 200 shared tokens", "gpt2", pairs, "head", 60
    )


@register_benchmark
def sweep_gpt2_attention():
    for kind in ("q", "k", "v", "pattern"):
        yield from benchmark_text_sweep(
            f"GPT-2, `{kind}` of 144 heads", "gpt2", make_ioi_pairs(8), kind, None, 15, 1
        )


@register_benchmark
def sweep_gpt2_check():
    seconds, _ = time_call(lambda: wrap_fresh_model("gpt2").check(), 3)
    yield format_speedup_row("wrap and fully check GPT-2", seconds, "the limit", 0.5, 1)
    seconds, _ = time_call(
        lambda: wrap_fresh_model("gpt2").get_structure().resolve_site(hp.Site("head")), 3
    )
    yield format_speedup_row(
        "wrap GPT-2 and prove `head`, as on first use", seconds, "the limit", 0.5, 1
    )


def time_within_functions(functions, call):
    """Return the seconds that `call` spends in `functions`, each (owner, name), and in total."""
    spent = []

    def wrap_with_timer(function):
        def counting(*arguments, **options):
            seconds, result = time_call(lambda: function(*arguments, **options))
            spent.append(seconds)
            return result

        return counting

    with ExitStack() as stack:
        for owner, name in functions:
            stack.enter_context(
                mock.patch.object(owner, name, wrap_with_timer(getattr(owner, name)))
            )
        total_seconds, _ = time_call(call)
    return sum(spent), total_seconds


@register_benchmark
def sweep_many_cells():
    """The model is narrow, so that a forward pass holds thousands of cells, as on a GPU."""
    sizes = {"n_embd": 8, "n_head": 2, "n_layer": 64, "n_inner": 256, "vocab_size": 50}
    model = hp.wrap(transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval())
    model.check()
    task, by = (model, [list(range(8))], [list(range(1, 9))]), ("layer", "neuron", "pos")
    block_seconds, total_seconds = time_within_functions(
        [(forward_pass, "call_block")],
        lambda: hp.patch_sweep(*task, hp.logit_diff(5, 6), site="neuron", by=by, progress=False),
    )
    microseconds_per_cell, job = (
        1e6 * (total_seconds - block_seconds) / (64 * 256 * 8),
        "131,072 cells: outside the blocks, for each",
    )
    yield format_cost_row(job, microseconds_per_cell, "the limit", 10, 1, "µs")


def make_long_pair(length):
    """Return random prompts that differ at their second token."""
    clean = torch.randint(1000, 2000, (1, length), generator=torch.Generator().manual_seed(0))
    return clean, clean.select_scatter(clean[:, 1] + 1, 1, 1)


def run_long_sweep(model):
    task = model, *make_long_pair(2048), hp.logit_diff(5, 6)
    return hp.patch_sweep(*task, site="head", layers=[14, 15], progress=False)


def run_long_baseline_sweep(model, seconds=20):
    sides = (
        {"input_ids": ids, "use_cache": False, "logits_to_keep": 1} for ids in make_long_pair(2048)
    )
    cells = [(layer, head) for layer in (14, 15) for head in range(9)]
    return plain.time_sweep(
        model.module, *sides, lambda x: x[:, -1, 5] - x[:, -1, 6], "head", cells, seconds=seconds
    )


@register_benchmark
def sweep_smollm2_long():
    model = wrap_fresh_model(SMOL)
    seconds, result = time_call(lambda: run_long_sweep(model))
    baseline_seconds, values = run_long_baseline_sweep(model)
    values = {(layer - 14, head): value for (layer, head), value in values.items()}
    job = "SmolLM2, heads of two layers, 2,048 tokens"
    yield format_speedup_row(
        job, seconds, "plain loop", baseline_seconds, 1.8, compare_with_baseline(result, values)
    )


@register_benchmark
def sweep_smollm2_heads():
    yield from benchmark_text_sweep(
        "SmolLM2-135M, 270 heads", SMOL, make_ioi_pairs(8), "head", 13, repeats=1
    )


def benchmark_encoder_heads(job, name, clean, corrupted, metric, baseline_metric):
    sweep = functools.partial(hp.patch_sweep, site="head", progress=False)
    module = load_module_and_tokenizer(name)[0]
    seconds, result = time_call(lambda: sweep(wrap_fresh_model(name), clean, corrupted, metric))
    baseline_seconds, values = plain.time_sweep(
        module, clean, corrupted, baseline_metric, "head", list(np.ndindex(12, 12))
    )
    yield format_speedup_row(
        job, seconds, "plain loop", baseline_seconds, 3, compare_with_baseline(result, values)
    )


@register_benchmark
def sweep_bert_heads():
    name, pairs = "google-bert/bert-base-uncased", make_ioi_pairs(8)
    tokenizer = load_module_and_tokenizer(name)[1]
    clean, corrupted = (
        dict(tokenizer([f"{text} [MASK]." for text in side], return_tensors="pt"))
        for side in (pairs.clean, pairs.corrupted)
    )
    at_mask = plain.make_logit_diff_fn(wrap_fresh_model(name), pairs)
    metric = hp.logit_diff(pairs.answers, pairs.foils)
    yield from benchmark_encoder_heads(
        "BERT, 144 heads", name, clean, corrupted, metric, lambda logits: at_mask(logits[:, :-2])
    )


@register_benchmark
def sweep_vit_heads():
    pixels = torch.randn(2, 2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    clean, corrupted = ({"pixel_values": half} for half in pixels)
    yield from benchmark_encoder_heads(
        "ViT, 144 heads, 2 images", "google/vit-base-patch16-224", clean, corrupted,
        hp.logit_diff(281, 207), lambda logits: logits[:, 281] - logits[:, 207],
    )  # fmt: skip
