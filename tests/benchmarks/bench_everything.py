"""Every public call on a small and a large input, on GPT-2 and on a model with grouped queries.

The models are wrapped and checked in advance, as in a notebook. Sweeps cover a subset of layers.
"""

import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import plain
import torch
from bench_circuits import time_command
from bench_sweeps import SMOL
from harness import (
    MIXED_TEMPLATES,
    format_speedup_row,
    make_ioi_pairs,
    register_benchmark,
    time_call,
    wrap_fresh_model,
)

import hookpatch as hp
from hookpatch import toy

from references.hooks import find_blocks, hook_output


def compute_entropy(logits, example=None):
    return torch.distributions.Categorical(logits=logits).entropy()


def list_sweep_jobs(model, pairs):
    """Yield each job's name, its function, and the site kind and cells of its baseline loop."""
    metric, config = hp.logit_diff(pairs.answers, pairs.foils), model.module.config
    task, layers = (
        (model, pairs.clean, pairs.corrupted),
        list(range(1, config.num_hidden_layers, 1 + config.num_hidden_layers // 6)),
    )
    layers = (
        layers
        if len(layers) * config.num_attention_heads >= 50
        else list(range(1, config.num_hidden_layers, 2))
    )
    heads = [(layer, head) for layer in layers for head in range(config.num_attention_heads)]
    head_options, middle = (
        {"site": "head", "layers": layers, "progress": False},
        config.num_hidden_layers // 2,
    )
    yield (
        "one cell",
        lambda: hp.patch_sweep(*task, metric, site=[hp.Site("head", middle, head=1)]),
        "head",
        [(middle, 1)],
    )
    yield (
        "own metric",
        lambda: hp.patch_sweep(*task, compute_entropy, **head_options),
        "head",
        heads,
    )
    yield (
        "KL, noising",
        lambda: hp.patch_sweep(*task, hp.kl_divergence(), direction="noise", **head_options),
        "head",
        heads,
    )
    yield (
        "long answers",
        lambda: hp.patch_sweep(*task, hp.logprob(" the old man"), **head_options),
        "head",
        heads,
    )
    neurons = hp.Site("neuron", middle, neuron=range(64))
    yield (
        "64 neurons",
        lambda: hp.patch_sweep(*task, metric, site=neurons, by="neuron", progress=False),
        "neuron",
        [(middle, n) for n in range(64)],
    )
    yield (
        "mean ablation",
        lambda: hp.ablation_sweep(
            model, pairs.clean, metric, fill="mean", reference=pairs.corrupted, **head_options
        ),
        "head",
        heads,
    )
    yield "attribution", lambda: hp.attribution_sweep(*task, metric, **head_options), "head", heads


def list_read_jobs(model, prompts):
    """Yield each job's name, its function, and the equivalent function with raw hooks."""
    module, batch = model.module, plain.make_text_batch(model, prompts)

    def record_states():
        activations = []
        with ExitStack() as stack:
            for block in find_blocks(module):
                stack.enter_context(hook_output(block, lambda x: activations.append(x) or x))
            module(**batch)
        return torch.stack(activations)

    def cache_with_manager():
        with hp.HookManager(model) as hooks:
            cache = hooks.cache("resid_post")
            model(prompts, logits_to_keep=1)
        return cache["resid_post"]

    def compute_lens():
        norm = module.transformer.ln_f if hasattr(module, "transformer") else module.model.norm
        return [module.lm_head(norm(layer)).softmax(-1).max(-1) for layer in record_states()[::3]]

    yield "`capture`", lambda: hp.capture(model, prompts, "resid_post"), record_states
    yield "`HookManager`", cache_with_manager, record_states
    yield (
        "`logit_lens`",
        lambda: hp.logit_lens(model, prompts, layers=slice(None, None, 3), progress=False),
        compute_lens,
    )


def benchmark_model(name, label):
    model = wrap_fresh_model(name)
    model.check()
    for size, pairs in (
        ("1 pair", make_ioi_pairs(1, MIXED_TEMPLATES[2:])),
        ("12 mixed pairs", make_ioi_pairs(12, MIXED_TEMPLATES[1:], "Well, here is the story. ")),
    ):
        for job, call, kind, cells in list_sweep_jobs(model, pairs):
            suffix = " the old" * (job == "long answers")
            clean, corrupted = (
                plain.make_text_batch(model, [p + suffix for p in side])
                for side in (pairs.clean, pairs.corrupted)
            )
            is_single_cell = len(cells) == 1
            runs = [
                plain.time_sweep(
                    model.module,
                    clean,
                    corrupted,
                    lambda x: compute_entropy(x[:, -1]),
                    kind,
                    cells,
                    seconds=0.5,
                )[0]
                for _ in range(1 + 2 * is_single_cell)
            ]
            yield format_speedup_row(
                f"{label}, {size}: {job}",
                time_call(call, 1 + 2 * is_single_cell)[0],
                "plain loop",
                np.median(runs),
                0.91 if is_single_cell else 3,
            )
        with torch.no_grad():
            for job, call, baseline_fn in list_read_jobs(model, pairs.clean):
                repeats = 3 if len(pairs) == 1 or "lens" not in job else 1
                yield format_speedup_row(
                    f"{label}, {size}: {job}",
                    time_call(call, repeats)[0],
                    "bare hooks",
                    time_call(baseline_fn, repeats)[0],
                    0.91,
                )


@register_benchmark
def everything_gpt2():
    yield from benchmark_model("gpt2", "GPT-2")


@register_benchmark
def everything_smollm2():
    yield from benchmark_model(SMOL, "SmolLM2")


@register_benchmark
@torch.no_grad()
def everything_module():
    layers = [m for _ in range(12) for m in (torch.nn.Linear(512, 512), torch.nn.ReLU())]
    nets = {"the toy, 8 examples": (toy.BranchedMLP(), torch.randn(8, 6))}
    nets["a 12-layer MLP, 2,000 examples"] = torch.nn.Sequential(*layers), torch.randn(2000, 512)
    for label, (net, x) in nets.items():

        def run_raw_hooks(net=net, x=x):
            modules, activations = list(net.modules())[1:], {}
            with ExitStack() as stack:
                for module in modules:
                    stack.enter_context(
                        hook_output(module, lambda y, m=module: activations.setdefault(m, y))
                    )
                net(x)
            for module in modules:
                with hook_output(module, lambda y, m=module: activations[m]):
                    net(-x)

        model = hp.wrap(net)
        seconds = time_call(
            lambda model=model, x=x: hp.patch_sweep(model, x, -x, progress=False), 3
        )[0]
        yield format_speedup_row(
            f"{label}: every submodule", seconds, "plain loop", time_call(run_raw_hooks, 3)[0], 0.91
        )


@register_benchmark
def everything_around():
    model, times = wrap_fresh_model("gpt2"), {}
    for count in (4, 40):
        pairs = make_ioi_pairs(count)
        task = model, pairs.clean, pairs.corrupted, hp.logit_diff(pairs.answers, pairs.foils)
        times[count], result = time_call(
            lambda task=task: hp.patch_sweep(*task, site="head", layers=[8, 9], progress=False)
        )
    yield format_speedup_row(
        "24 heads on 40 pairs", times[40], "11 times that on 4", 11 * times[4], 1
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "result"
        calls = {
            "plot and save a picture": lambda: result.plot().savefig(path),
            "interval": result.interval,
        }
        calls |= {"save and load": lambda: result.save(path) or hp.load(path)}
        yield from (format_speedup_row(job, time_call(call, 3)[0]) for job, call in calls.items())
    for job, code in (
        ("`import hookpatch`", ["-c", "import hookpatch"]),
        ("`hookpatch --help`", ["-m", "hookpatch", "--help"]),
    ):
        seconds = time_call(
            lambda code=code: subprocess.run(
                [sys.executable, *code], check=True, capture_output=True
            ),
            3,
        )[0]
        yield format_speedup_row(job, seconds, "the limit", 0.3, 1)
    for arguments in (
        ["check"],
        ["sweep"],
        ["lens", "Rome is in"],
        ["scope", "Rome", "x"],
        ["edges"],
    ):
        yield format_speedup_row(f"`hookpatch {arguments[0]}`, defaults", time_command(*arguments))
