"""Learned circuits compared with EAP-IG's, and published results. Most need `BENCHMARK_DATA`."""

import functools

import numpy as np
import pandas as pd
import plain
import public
from bench_features import PYTHIA, make_agreement_pairs
from bench_memory import measure_memory_growth, run_in_subprocess
from harness import (
    MIXED_TEMPLATES,
    format_cost_row,
    format_memory_row,
    format_value_row,
    make_ioi_pairs,
    make_task,
    register_benchmark,
    time_call,
    wrap_fresh_model,
)

import hookpatch as hp

SIZES, SEEDS = [32, 64, 162], range(3)
score_edges = functools.partial(hp.score_edges, progress=False)
faithfulness = functools.partial(hp.faithfulness, progress=False)


def compute_kl_curve(model, tested, scores):
    curve = faithfulness(model, *tested[:2], hp.kl_divergence(), scores, SIZES)
    return curve.circuit.mean("example").values


def format_kl_rows(task, learned, of_eap_ig, fraction):
    for size, learned_kl, eap_ig_kl in zip(SIZES, np.transpose(learned), of_eap_ig, strict=True):
        job = f"{task}: KL at {size} edges, where EAP-IG has {eap_ig_kl:.3g}"
        yield format_value_row(job, learned_kl, most=fraction * eap_ig_kl)


def _time_forward_and_backward():
    model, pairs = wrap_fresh_model("gpt2"), make_ioi_pairs(32, MIXED_TEMPLATES)
    batch, metric = (
        plain.make_text_batch(model, pairs.clean),
        plain.make_logit_diff_fn(model, pairs),
    )
    seconds, _ = time_call(lambda: metric(model.module(**batch).logits).sum().backward(), 5)
    model.module.zero_grad()
    return seconds


@register_benchmark
@public.require_data
def learning_ioi():
    model = wrap_fresh_model("gpt2")
    training_data, tested = (
        public.make_ioi_task(model.tokenizer, *part) for part in ((768, False), (504, True))
    )
    first = public.make_ioi_task(model.tokenizer, 256, False)
    eap_ig = score_edges(model, *first, method="eap-ig")
    curve = faithfulness(model, *tested, eap_ig)
    yield format_value_row("IOI: CMD of EAP-IG", curve.cmd)
    yield format_value_row("IOI: CPR of EAP-IG", curve.cpr)
    for objective in ("faithful", "metric"):
        learn = functools.partial(score_edges, method="learned", objective=objective)
        runs = [
            time_call(lambda f=learn, n=n: f(wrap_fresh_model("gpt2"), *training_data, seed=n))
            for n in SEEDS
        ]
        seconds, rankings = zip(*runs, strict=True)
        job, baseline = f"IOI: learning, {objective}", "50 passes with backward of 32 pairs"
        yield format_cost_row(job, np.mean(seconds), baseline, 50 * _time_forward_and_backward(), 1)
        curves = [faithfulness(model, *tested, scores) for scores in rankings]
        if objective == "metric":
            yield format_value_row("IOI: CPR", [curve.cpr for curve in curves], least=8.5)
            continue
        yield format_value_row("IOI: CMD", [curve.cmd for curve in curves], most=0.005)
        learned = [compute_kl_curve(model, tested, scores) for scores in rankings]
        yield from format_kl_rows("IOI", learned, compute_kl_curve(model, tested, eap_ig), 1 / 3)


def _compare_with_eap_ig(task, model, training_data, tested):
    learned_kl, eap_ig_kl = (
        compute_kl_curve(model, tested, score_edges(model, *training_data, method=method))
        for method in ("learned", "eap-ig")
    )
    return format_kl_rows(task, [learned_kl], eap_ig_kl, 1)


@register_benchmark
def learning_agreement():
    model = wrap_fresh_model(PYTHIA)
    pairs = make_agreement_pairs(model, 1000)
    parts = [
        (split.clean, split.corrupted, hp.logit_diff(" are", " is")) for split in pairs.split()
    ]
    yield from _compare_with_eap_ig("agreement in Pythia-70m", model, *parts)


@register_benchmark
@public.require_data
def learning_greater_than():
    halves = (public.load_greater_than_task(rows) for rows in (slice(500), slice(500, None)))
    yield from _compare_with_eap_ig("greater-than", wrap_fresh_model("gpt2"), *halves)


def _measure_learning_memory(pairs):
    task = make_task("gpt2", make_ioi_pairs(pairs, MIXED_TEMPLATES))
    return measure_memory_growth(lambda: score_edges(*task, method="learned", steps=18))


@register_benchmark
def learning_memory():
    for pairs in (96, 960):
        yield format_memory_row(
            f"learning from {pairs} pairs", run_in_subprocess(_measure_learning_memory, pairs), 2
        )


@register_benchmark
@public.require_data
def published_greater_than():
    task = wrap_fresh_model("gpt2"), *public.load_greater_than_task(slice(None))
    for method in ("eap", "eap-ig"):
        kept = faithfulness(*task, score_edges(*task, method=method).select(200))
        yield format_value_row(f"greater-than: the top 200 edges by {method}", kept.circuit.mean())
    yield format_value_row("greater-than: the whole model", kept.clean.mean())


@register_benchmark
@public.require_data
def published_smallest():
    task = wrap_fresh_model("gpt2"), *public.load_greater_than_task(slice(None))
    seconds, result = time_call(lambda: hp.smallest_circuit(*task, recovery=0.955, progress=False))
    job = f"greater-than: `smallest_circuit` in {seconds:.0f} s"
    yield format_value_row(f"{job}, its edges", len(result.edges), most=60)
    yield format_value_row(f"{job}, held out", result.held_out.circuit.mean(), least=0.745)


# Wang et al. 2022, figure 2, by the position at which each class of heads acts.
WANG_CIRCUIT_HEADS = {
    "last": "9.9 10.0 9.6 10.10 10.6 10.2 10.1 11.2 9.7 9.0 11.9 10.7 11.10 7.3 7.9 8.6 8.10",
    "S2": "5.5 5.8 5.9 6.9 0.1 0.10 3.0",
    "after S1": "2.2 4.11",
}


@register_benchmark
@public.require_data
def published_ioi_heads():
    model = wrap_fresh_model("gpt2")
    table = pd.DataFrame(public.generate_ioi_records(model.tokenizer, 504, tested=True))
    subjects = [
        [i for i, token in enumerate(model.tokens(text)) if token == subject]
        for text, subject in zip(table.clean, table.foil, strict=True)
    ]
    first, second = np.transpose(subjects).tolist()
    positions = {
        "last": -1,
        "S2": hp.PerExample(second),
        "after S1": hp.PerExample([i + 1 for i in first]),
    }
    heads = [
        hp.Site("head", int(layer), head=int(head), pos=positions[position])
        for position, names in WANG_CIRCUIT_HEADS.items()
        for layer, head in (name.split(".") for name in names.split())
    ]
    task = [*table.clean], [*table.corrupted], hp.logit_diff([*table.answer], [*table.foil])
    kept = faithfulness(model, *task, heads, fill="mean", reference=[*table.three_names])
    fraction = float(kept.circuit.mean() / kept.clean.mean())
    yield format_value_row(
        f"IOI: the share of the logit difference that {len(heads)} heads keep", fraction
    )
