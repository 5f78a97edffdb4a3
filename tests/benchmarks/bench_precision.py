"""Models in 16 bits, against float32 arithmetic on the same weights."""

import copy
import functools

import bfloat16
import numpy as np
import peers
import plain
import torch
from bench_sweeps import SMOL
from harness import (
    format_cost_row,
    load_module_and_tokenizer,
    make_ioi_pairs,
    register_benchmark,
    time_interleaved,
)

import hookpatch as hp

from support.tensor_cores import emulate_tensor_cores

MODELS = {"GPT-2": "gpt2", "Pythia-70m": "EleutherAI/pythia-70m", "SmolLM2": SMOL}
PAIRS = make_ioi_pairs(8)


def copy_in_both_dtypes(name, dtype):
    """Return a model in 16 bits, and one in float32 with the very same weights."""
    half = copy.deepcopy(load_module_and_tokenizer(name)[0]).to(dtype)
    return half, copy.deepcopy(half).float()


def make_module_task(module, name):
    model = hp.wrap(module, load_module_and_tokenizer(name)[1])
    return model, PAIRS.clean, PAIRS.corrupted, hp.logit_diff(PAIRS.answers, PAIRS.foils)


def run_sweep(module, name, site="head"):
    return hp.patch_sweep(*make_module_task(module, name), site=site, progress=False)


def format_error_row(job, actual, expected, largest_allowed=None):
    """Format error statistics, excluding cells whose effect is exactly 0 in both results."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    is_nonzero = np.nan_to_num(expected) != 0
    errors, effects = np.abs(actual - expected)[is_nonzero], np.abs(expected)[is_nonzero]
    relative_error, goal = np.median(errors) / np.median(effects), ""
    if largest_allowed:
        goal = f"largest under {largest_allowed}" + " (missed)" * int(
            errors.max() >= largest_allowed
        )
    medians = f"median error {np.median(errors):.1e} | median effect | {np.median(effects):.1e}"
    return f"| {job} | {medians} | {relative_error:.3%} | {goal} | {errors.max():.0e} |"


def compute_gradient_results(module, name):
    task = make_module_task(module, name)
    edges = hp.score_edges(*task, method="eap", progress=False)
    return hp.attribution_sweep(*task, site="head", progress=False).effect, edges


@register_benchmark
def precision_errors():
    """Use split products on emulated tensor cores, since a CPU upcasts and so adds no error."""
    for label, name in MODELS.items():
        for dtype in (torch.bfloat16, torch.float16):
            modules, job = (
                copy_in_both_dtypes(name, dtype),
                f"{label} in {str(dtype).removeprefix('torch.')}",
            )
            with emulate_tensor_cores():
                effects = [run_sweep(module, name).effect for module in modules]
                heads, edges = zip(
                    *(compute_gradient_results(m, name) for m in modules), strict=True
                )
            # Pythia's rounding error in float32 itself is above the target.
            yield format_error_row(f"{job}: heads", *effects, None if "Pythia" in label else 0.001)
            yield format_error_row(f"{job}: attribution", *heads)
            yield format_error_row(f"{job}: edge scores", *(scores.values for scores in edges))


@register_benchmark
def precision_speed():
    """A CPU upcasts each weight as it is used."""
    for label, name in MODELS.items():
        for dtype in (torch.bfloat16, torch.float16):
            calls = [
                functools.partial(run_sweep, module, name)
                for module in copy_in_both_dtypes(name, dtype)
            ]
            half, full = time_interleaved(*calls)
            job = f"{label} heads in {str(dtype).removeprefix('torch.')}"
            yield format_cost_row(job, half, "float32", full, 1.2)


@register_benchmark
def precision_transformer_lens():
    half, full = copy_in_both_dtypes("gpt2", torch.bfloat16)
    model = make_module_task(half, "gpt2")[0]
    sides = [
        plain.make_text_batch(model, side)["input_ids"] for side in (PAIRS.clean, PAIRS.corrupted)
    ]
    metric = plain.make_logit_diff_fn(model, PAIRS)
    with emulate_tensor_cores():
        result = run_sweep(half, "gpt2")
    with bfloat16.EmulatedProducts():
        _, means = peers.time_transformer_lens_sweep(*sides, metric, "head", torch.bfloat16)
        effects = means.float() - peers.score_with_transformer_lens(
            sides[1], metric, torch.bfloat16
        )
    job, expected = "GPT-2 heads in bfloat16", run_sweep(full, "gpt2").effect.mean("example")
    yield format_error_row(
        f"{job}, mean of 8 pairs: hookpatch", result.effect.mean("example"), expected
    )
    yield format_error_row(f"{job}, mean of 8 pairs: TransformerLens", effects, expected)
