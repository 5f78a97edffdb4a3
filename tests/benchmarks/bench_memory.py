"""Peak memory in excess of the loaded model, with each job in a subprocess (Linux only)."""

import ctypes
import multiprocessing
import re
from pathlib import Path

import torch
from bench_sweeps import SMOL, make_long_pair, run_long_baseline_sweep, run_long_sweep
from harness import (
    MIXED_TEMPLATES,
    format_cost_row,
    format_memory_row,
    make_ioi_pairs,
    register_benchmark,
    wrap_fresh_model,
)

import hookpatch as hp


def _read_status_gigabytes(field):
    return (
        int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9
    )


def measure_memory_growth(call):
    ctypes.CDLL("libc.so.6").malloc_trim(0)  # Reuse of freed memory would hide some growth.
    Path("/proc/self/clear_refs").write_text("5")  # Reset the peak resident set size.
    before = _read_status_gigabytes("VmRSS")
    call()
    return _read_status_gigabytes("VmHWM") - before


def _get_weight_gigabytes(model):
    return sum(parameter.nbytes for parameter in model.module.parameters()) / 1e9


def _measure_job_memory(job, arguments, name):
    model = wrap_fresh_model(name)
    return measure_memory_growth(lambda: job(model, *arguments))


def run_in_subprocess(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def measure_peak_memory(job, *arguments, name="gpt2"):
    return run_in_subprocess(_measure_job_memory, job, arguments, name)


def _run_head_sweep(model, count):
    pairs = make_ioi_pairs(count)
    metric = hp.logit_diff(pairs.answers, pairs.foils)
    hp.patch_sweep(model, pairs.clean, pairs.corrupted, metric, site="head", progress=False)


@register_benchmark
def memory_heads():
    for count in (8, 800):
        yield format_memory_row(
            f"GPT-2 heads, {count} pairs", measure_peak_memory(_run_head_sweep, count), 1.5
        )


def _measure_total_memory(name, dtype):
    """Return the head sweep's peak memory, including the weights, which a first call pages in."""
    model = hp.wrap(name, dtype=dtype)
    _run_head_sweep(model, 1)
    return measure_memory_growth(lambda: _run_head_sweep(model, 8)) + _get_weight_gigabytes(model)


@register_benchmark
def memory_precision():
    for label, name in (("GPT-2", "gpt2"), ("SmolLM2", SMOL)):
        half, full = (
            run_in_subprocess(_measure_total_memory, name, dtype)
            for dtype in ("bfloat16", "float32")
        )
        yield format_cost_row(
            f"{label} heads in bfloat16, with weights", half, "float32", full, 1, "GB"
        )


@register_benchmark
def memory_long_prompts():
    gigabytes, baseline_gigabytes = (
        measure_peak_memory(run_long_sweep, name=SMOL),
        measure_peak_memory(run_long_baseline_sweep, 0, name=SMOL),
    )
    job = "SmolLM2, heads of two layers, 2,048 tokens"
    yield format_cost_row(job, gigabytes, "plain loop", baseline_gigabytes, 2, "GB")
    weights = _get_weight_gigabytes(wrap_fresh_model(SMOL))
    yield format_cost_row(
        f"{job}, with weights",
        gigabytes + weights,
        "plain loop",
        baseline_gigabytes + weights,
        2,
        "GB",
    )


def _run_loss_ablation(model, texts, length, layers):
    ids = torch.randint(1000, 2000, (texts, length), generator=torch.Generator().manual_seed(0))
    hp.ablation_sweep(model, ids, hp.loss(), site="head", layers=layers, progress=False)


@register_benchmark
def memory_loss():
    for texts, length in ((16, 64), (64, 64), (256, 64), (2, 1000)):
        job = f"a layer's heads ablated by loss, {texts} texts of {length:,} tokens"
        yield format_memory_row(job, measure_peak_memory(_run_loss_ablation, texts, length, 10), 2)


def _run_long_head_sweep(model):
    hp.patch_sweep(model, *make_long_pair(1000), site="head", layers=[0, 11], progress=False)


def _run_logit_lens(model):
    hp.logit_lens(model, torch.arange(1000, 1512), progress=False)


def _run_edge_scoring(model, count):
    pairs = make_ioi_pairs(count, MIXED_TEMPLATES)
    hp.score_edges(
        model,
        pairs.clean,
        pairs.corrupted,
        hp.logit_diff(pairs.answers, pairs.foils),
        method="eap",
        progress=False,
    )


def _run_patchscope(model, count):
    hp.patchscope(
        model,
        make_ioi_pairs(count).clean,
        "The capital of x",
        source_layer=range(12),
        progress=False,
    )


@register_benchmark
def memory_others():
    yield format_memory_row(
        "GPT-2 heads of two layers, 1,000 tokens", measure_peak_memory(_run_long_head_sweep), 4
    )
    yield format_memory_row("`logit_lens`, 512 tokens", measure_peak_memory(_run_logit_lens), 1)
    for count in (32, 160):
        yield format_memory_row(
            f"`score_edges`, {count} pairs", measure_peak_memory(_run_edge_scoring, count), 2
        )
    for count in (40, 200):
        yield format_memory_row(
            f"`patchscope`, {count} prompts by 12 layers",
            measure_peak_memory(_run_patchscope, count),
            1.5,
        )
