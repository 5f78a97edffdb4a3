"""Logit attribution, top examples, and the size of an HTML page."""

import copy
import functools
import tempfile
from pathlib import Path

import peers
import plain
import torch
from bench_memory import measure_memory_growth, measure_peak_memory, run_in_subprocess
from harness import (
    MIXED_TEMPLATES,
    check_max_difference,
    format_cost_row,
    format_memory_row,
    format_speedup_row,
    load_module_and_tokenizer,
    make_ioi_pairs,
    register_benchmark,
    time_interleaved,
    wrap_fresh_model,
)

import hookpatch as hp


@register_benchmark
@torch.no_grad()
def looking_direct():
    model, pairs = wrap_fresh_model("gpt2"), make_ioi_pairs(64, MIXED_TEMPLATES)
    batch = plain.make_text_batch(model, pairs.clean)

    def attribute_heads_and_neurons():
        return [hp.logit_attribution(model, pairs, site=site) for site in ("head", "neuron")]

    calls = (
        functools.partial(hp.logit_attribution, model, pairs, site=s) for s in ("head", "neuron")
    )
    *cost, baseline_cost = time_interleaved(
        *calls, attribute_heads_and_neurons, lambda: model.module(**batch)
    )
    for seconds, writers in zip(cost, ("heads", "neurons", "heads, then all neurons"), strict=True):
        job = f"`logit_attribution`, all {writers}, 64 prompts"
        yield format_cost_row(job, seconds, "a plain pass", baseline_cost, 1.3)


@torch.no_grad()
def _fold_value_biases(module):
    """Return an equivalent GPT-2 with its value biases folded, as TransformerLens does."""
    module = copy.deepcopy(module)
    for block in module.transformer.h:
        qkv, out, values = block.attn.c_attn, block.attn.c_proj, slice(2 * 768, None)
        constant = qkv.bias[values] + block.ln_1.bias @ qkv.weight[:, values]
        qkv.bias[values] -= constant
        out.bias += constant @ out.weight
    return module


def _make_attribution_calls():
    """Return hookpatch's call and TransformerLens's, which needs prompts of equal length."""
    module, tokenizer = load_module_and_tokenizer("gpt2")
    model, pairs = hp.wrap(_fold_value_biases(module), tokenizer), make_ioi_pairs(64)
    ids = plain.make_text_batch(model, pairs.clean)["input_ids"]
    answers = (
        [model.tokenizer.encode(t)[0] for t in texts] for texts in (pairs.answers, pairs.foils)
    )
    return (
        lambda: hp.logit_attribution(model, pairs, site="head").effect.values.reshape(64, -1),
        peers.make_transformer_lens_attribution(ids, *map(torch.tensor, answers)),
    )


def _measure_attribution_memory(call_index):
    return measure_memory_growth(_make_attribution_calls()[call_index])


@register_benchmark
def looking_direct_beside_transformer_lens():
    calls, job = (
        _make_attribution_calls(),
        "`logit_attribution`, all heads, 64 prompts of one length",
    )
    max_difference = check_max_difference(*(call() for call in calls), 1e-4)
    cost, baseline_cost = time_interleaved(*calls)
    yield format_speedup_row(job, cost, "TransformerLens", baseline_cost, 2, max_difference)
    cost, baseline_cost = (
        run_in_subprocess(_measure_attribution_memory, call_index) for call_index in (0, 1)
    )
    yield format_cost_row(job, cost, "TransformerLens", baseline_cost, 0.5, "GB")


def _make_random_ids(count, length=64):
    return torch.randint(1000, 20000, (count, length), generator=torch.Generator().manual_seed(0))


def _run_top_examples(model, count):
    hp.top_examples(model, _make_random_ids(count), "neuron", progress=False)


@register_benchmark
def looking_top_examples():
    model = wrap_fresh_model("gpt2")
    cost, baseline_cost = time_interleaved(
        lambda: _run_top_examples(model, 200),
        lambda: hp.capture(model, _make_random_ids(200), "neuron", progress=False),
        repeats=3,
    )
    yield format_cost_row(
        "`top_examples`, all neurons, 200 texts of 64 tokens", cost, "`capture`", baseline_cost, 1.3
    )
    for count in (100, 1000):
        yield format_memory_row(
            f"`top_examples`, all neurons, {count:,} texts",
            measure_peak_memory(_run_top_examples, count),
            1.5,
        )


@register_benchmark
def looking_page():
    with tempfile.TemporaryDirectory() as directory:
        hp.attention(wrap_fresh_model("gpt2"), _make_random_ids(1, 128)).to_html(
            path := Path(directory) / "page.html"
        )
        size = path.stat().st_size
    script = (Path(hp.__file__).parent / "visualization" / "pages" / "page.js").stat().st_size
    yield format_cost_row("a page of 144 heads at 128 tokens", size / 1e6, "the limit", 3, 1, "MB")
    yield format_cost_row("its script", script / 1e3, "the limit", 200, 1, "KB")
