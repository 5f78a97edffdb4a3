"""Random bfloat16 models of real sizes. Without a GPU, only the operation counts are reported."""

import functools
import subprocess
import sys
from pathlib import Path

import large_jobs
import numpy as np
import torch
import transformers
from harness import (
    format_cost_row,
    format_memory_row,
    format_speedup_row,
    format_value_row,
    register_benchmark,
    time_call,
)
from large_jobs import METRIC, list_heads, make_pairs, sweep_heads

import hookpatch as hp

from support.processes import ENVIRONMENT

PRECISIONS = ("float32", "native")
CONFIGS = {
    "8B Llama": large_jobs.get_llama_config(),
    # The layers of Qwen3-30B-A3B, and a quarter of its depth.
    "Qwen3 MoE": transformers.Qwen3MoeConfig(num_hidden_layers=12, head_dim=128),
}
GPU_MEMORY_GIGABYTES = 80


def register_gpu_benchmark(function):
    return register_benchmark(function) if torch.cuda.is_available() else function


@functools.lru_cache(maxsize=1)
def get_models(name="8B Llama"):
    """Return a wrapped model for each precision. They share one module."""
    module = large_jobs.build_model(CONFIGS[name], "cuda")
    return {precision: hp.wrap(module, precision=precision) for precision in PRECISIONS}


def time_on_gpu(function, *arguments, repeats=3):
    """Return the median seconds of a call after one warm-up call, and its result."""

    def run_to_completion():
        result = function(*arguments)
        torch.cuda.synchronize()
        return result

    warm_up_seconds, _ = time_call(run_to_completion)
    return time_call(run_to_completion, repeats if warm_up_seconds < 3 else 1)


def time_hookpatch(job, model):
    seconds, result = time_on_gpu(job.run_hookpatch, model)
    assert not result.fallbacks, result.fallbacks
    return seconds


def estimate_loop_seconds(module, pairs, cells_per_pass, pass_count):
    """Time `pass_count` passes of a loop and twice as many, and scale the difference to all."""
    cells = list_heads(module)
    sample = (cells * 2)[: cells_per_pass * pass_count]
    short, long = (
        time_on_gpu(sweep_heads, module, *pairs, some, cells_per_pass, repeats=2)[0]
        for some in (sample, sample * 2)
    )
    return (long - short) * len(cells) / len(sample)


def compare_sweep(label, pairs, targets, name="8B Llama"):
    """`targets` has the speed-up to reach for some of the (precision, loop) pairs."""
    models = get_models(name)
    module = models["float32"].module
    batched_cell_count = max(1, large_jobs.BATCHED_LOOP_TOKENS // pairs[0].numel())
    loops = {
        "plain loop": estimate_loop_seconds(module, pairs, 1, 12),
        "batched loop": estimate_loop_seconds(module, pairs, batched_cell_count, 2),
    }
    for precision, model in models.items():
        torch.cuda.reset_peak_memory_stats()
        seconds = time_hookpatch(large_jobs.make_sweep_job(*pairs), model)
        job = f"{name}, {label}, {precision}"
        for loop, loop_seconds in loops.items():
            yield format_speedup_row(
                job, seconds, loop, loop_seconds, targets.get((precision, loop))
            )
        yield format_memory_row(job, torch.cuda.max_memory_allocated() / 1e9, GPU_MEMORY_GIGABYTES)


def compare_with_bare_hooks(label, job):
    models = get_models()
    bare_seconds, _ = time_on_gpu(job.run_baseline, models["native"].module)
    for precision, max_cost in zip(PRECISIONS, (2.7, 1.15), strict=True):
        seconds = time_hookpatch(job, models[precision])
        yield format_cost_row(
            f"{label}, {precision}", seconds, "bare hooks", bare_seconds, max_cost
        )


@register_gpu_benchmark
def gpu_heads():
    targets = {
        ("float32", "plain loop"): 10,
        ("float32", "batched loop"): 2.5,
        ("native", "batched loop"): 4,
    }
    yield from compare_sweep("8 pairs of 15 tokens", make_pairs(8, 15, 10), targets)


@register_gpu_benchmark
def gpu_many_pairs():
    targets = {("float32", "batched loop"): 4, ("native", "batched loop"): 8}
    yield from compare_sweep("32 pairs of 60 tokens", make_pairs(32, 60, 50), targets)


@register_gpu_benchmark
def gpu_capture():
    yield from compare_with_bare_hooks("`capture`", large_jobs.make_capture_job())


@register_gpu_benchmark
def gpu_score():
    yield from compare_with_bare_hooks("`score`", large_jobs.make_score_job())


@register_gpu_benchmark
def gpu_attribution():
    yield from compare_with_bare_hooks("`attribution_sweep`", large_jobs.make_attribution_job())


@register_gpu_benchmark
def gpu_edges():
    yield from compare_with_bare_hooks("EAP-IG", large_jobs.make_edges_job())


@register_gpu_benchmark
def gpu_patchscope():
    yield from compare_with_bare_hooks("`patchscope`", large_jobs.make_patchscope_job())


@register_gpu_benchmark
def gpu_long_prompt():
    yield from compare_sweep("1 pair of 2,048 tokens", make_pairs(1, 2048, 2030), {})


@register_gpu_benchmark
def gpu_errors():
    """The reference is raw hooks on a float32 copy of the weights."""
    models, pairs, layers = get_models(), make_pairs(4, 15, 10), [1, 16]
    module = models["float32"].module
    cells = [cell for cell in list_heads(module) if cell[0] in layers]
    effects = {"bare bfloat16 hooks": sweep_heads(module, *pairs, cells, 1)}
    for precision, model in models.items():
        result = hp.patch_sweep(model, *pairs, METRIC, site="head", layers=layers, progress=False)
        effects[precision] = result.effect.values.reshape(len(pairs[0]), -1).T
    expected = sweep_heads(module.float(), *pairs, cells, len(cells))
    get_models.cache_clear()
    yield format_value_row("8B Llama, median effect of a head", np.median(abs(expected)))
    for name, values in effects.items():
        limit = 0.001 if name == "float32" else None
        yield format_value_row(
            f"8B Llama, largest error, {name}", abs(values - expected).max(), most=limit
        )


@register_gpu_benchmark
def gpu_experts():
    yield from compare_sweep("8 pairs of 15 tokens", make_pairs(8, 15, 10), {}, "Qwen3 MoE")


@register_benchmark
def operation_counts():
    """Run in a subprocess, because the simulated device is registered for the whole process."""
    program = Path(__file__).with_name("operation_counts.py")
    output = subprocess.check_output([sys.executable, program], env=ENVIRONMENT, text=True)
    yield from output.splitlines()
