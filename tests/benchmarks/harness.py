"""Benchmark utilities: timing, comparing results, and formatting Markdown rows."""

import functools
import itertools
import random
import sys
import time
import timeit
from pathlib import Path

import numpy as np
import torch

import hookpatch as hp
from hookpatch.adapters.structure import ModelStructure
from hookpatch.engine.runner.verification import Verifier
from hookpatch.utils import compat

sys.path.append(str(Path(__file__).parent.parent))  # For `references` and `support`.

BENCHMARKS = {}
HEADER = (
    "| job | hookpatch | baseline | its time | ratio | target | largest difference |\n"
    + "|---" * 7
    + "|"
)
NAMES = [
    "Mary",
    "John",
    "Laura",
    "Peter",
    "Daniel",
    "Grace",
    "Ruth",
    "Simon",
    "Henry",
    "Clara",
    "Anna",
    "Martin",
    "Oliver",
    "Jane",
    "Helen",
    "Frank",
]
IOI_TEMPLATE = "When {a} and {b} went to the store, {s} gave a drink to"
MIXED_TEMPLATES = [
    IOI_TEMPLATE,
    "Once {a} and {b} reached the station, {s} handed a ticket to",
    "As {b} and {a} were leaving the garden, {s} threw an apple to",
    "Then {b} and {a} had a long meeting, and {s} passed a note to",
    "{a} and {b} met, and {s} waved to",
    "After the long and dull lecture, {a} and {b} walked home, and {s} lent a book to",
    "While {b} and {a} were cooking dinner, {s} slowly passed the salt to",
    "Yesterday {a} and {b} argued. Later, {s} apologised to",
]


def register_benchmark(function):
    BENCHMARKS[function.__name__] = function
    return function


@functools.lru_cache(maxsize=1)
def load_module_and_tokenizer(name):
    """Return a module and its tokenizer, with the weights paged in and the imports done."""
    model = hp.wrap(name)
    model.check()
    for export in hp.__all__:
        getattr(hp, export)
    return model.module, model.tokenizer


def wrap_fresh_model(name):
    """Return a newly wrapped model, so that a timed call includes tracing and site validation."""
    return hp.wrap(*load_module_and_tokenizer(name))


def make_ioi_pairs(count, templates=(IOI_TEMPLATE,), prefix=""):
    """Return pairs in which the corruption repeats the other name."""
    name_pairs = list(itertools.permutations(NAMES, 2))
    random.Random(0).shuffle(name_pairs)
    rows = [
        (*(prefix + template.format(a=a, b=b, s=s) for s in (b, a)), f" {a}", f" {b}")
        for _, template, (a, b) in zip(
            range(count), itertools.cycle(templates), itertools.cycle(name_pairs)
        )
    ]
    return hp.Pairs(*map(list, zip(*rows, strict=True)), records=[{}] * count)


def make_task(name, pairs):
    return (
        wrap_fresh_model(name),
        pairs.clean,
        pairs.corrupted,
        hp.logit_diff(pairs.answers, pairs.foils),
    )


class CheckTimer:
    """Records the fraction of each long timed call that is spent in the given methods."""

    def __init__(self, name, checks, target=None):
        """`checks` are pairs of a class and the name of its method."""
        self.name = name
        self.checks = checks
        self.target = target
        self.total_seconds = 0
        self.fractions = []
        self._is_in_check = False

    def patch_checks(self):
        for owner, name in self.checks:
            setattr(owner, name, self._wrap_check(getattr(owner, name)))

    def _wrap_check(self, check):
        def run_timed_check(*arguments):
            if self._is_in_check:
                return check(*arguments)
            start = time.perf_counter()
            self._is_in_check = True
            try:
                return check(*arguments)
            finally:
                self._is_in_check = False
                self.total_seconds += time.perf_counter() - start

        return run_timed_check


CHECK_TIMERS = [
    CheckTimer(
        "verification",
        [(Verifier, "verify_microbatch"), (ModelStructure, "is_current")],
        target=0.25,
    ),
    CheckTimer(
        "tracing and site validation",
        [(ModelStructure, "__init__"), (ModelStructure, "validate_site_kinds")],
    ),
]


def time_call(function, repeats=1):
    """Return the median seconds of a call, and its result."""
    times = []
    for _ in range(repeats):
        check_starts = [timer.total_seconds for timer in CHECK_TIMERS]
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
        for timer, check_start in zip(CHECK_TIMERS, check_starts, strict=True):
            if times[-1] > 2:
                timer.fractions.append((timer.total_seconds - check_start) / times[-1])
    return float(np.median(times)), result


@functools.cache
def measure_peak_flops():
    """Return the peak float32 FLOP rate of any matmul kernel, on a well-optimized shape."""
    x, weight = torch.randn(480, 768), torch.randn(3072, 768)
    kernels = (lambda: x @ weight.T, lambda: compat.run_onednn_linear(x, weight, None))
    seconds = min(min(timeit.repeat(kernel, number=5, repeat=10)) / 5 for kernel in kernels)
    return 2 * len(x) * weight.numel() / seconds


def time_sampled_cells(prepare, run_cell, cells, seconds=6):
    """Time a loop over equal-cost cells by running a random sample for `seconds` and extrapolating.

    Return the estimated seconds for all cells, and the values of the cells that ran.
    """
    setup, state = time_call(prepare)
    values, start = {}, time.perf_counter()
    for cell in random.Random(0).sample(list(cells), len(cells)):
        values[cell] = run_cell(state, cell)
        if time.perf_counter() - start > seconds:
            break
    return setup + (time.perf_counter() - start) * len(cells) / len(values), values


def check_max_difference(actual, expected, tolerance):
    largest = float(np.abs(np.asarray(actual, float) - np.asarray(expected, float)).max())
    assert largest <= tolerance, f"The results differ by {largest}."
    return largest


def format_speedup_row(job, cost, baseline=None, theirs=None, target=None, differs=None):
    if baseline is None:
        return f"| {job} | {cost:.3g} s | | | | | |"
    ratio = theirs / cost
    target_text = "" if target is None else f"{target:.3g}x" + " (missed)" * int(ratio < target)
    gap = "" if differs is None else f"{differs:.0e}"
    timings = f"{cost:.3g} s | {baseline} | {theirs:.3g} s | {ratio:.3g}x"
    return f"| {job} | {timings} | {target_text} | {gap} |"


def format_cost_row(job, cost, baseline, theirs, most=None, unit="s"):
    """Format the row of a job whose cost may be at most `most` times its baseline's."""
    target_text = (
        "" if most is None else f"at most {most}" + " (missed)" * int(cost > most * theirs)
    )
    spec = ",d" if isinstance(cost, int) else ".3g"
    costs = f"{cost:{spec}} {unit} | {baseline} | {theirs:{spec}} {unit}"
    return f"| {job} | {costs} | costs {cost / theirs:.2f} of it | {target_text} | |"


def time_interleaved(*functions, repeats=5):
    """Return each function's median seconds. Runs alternate, so that system load affects all."""
    return np.median(
        [[time_call(function)[0] for function in functions] for _ in range(repeats)], 0
    )


def format_memory_row(job, gigabytes, limit):
    target_text = f"under {limit} GB" + " (missed)" * (gigabytes >= limit)
    return f"| {job} | {gigabytes:.2f} GB | | | | {target_text} | |"


def format_value_row(job, values, least=None, most=None):
    """Format the row of a quantity other than a cost. The target applies to the mean of seeds."""
    mean, each = np.mean(values), ", ".join(f"{value:.3g}" for value in np.ravel(values))
    is_missed = (least is not None and mean < least) or (most is not None and mean > most)
    target_text = f"at least {least:.3g}" if least else f"at most {most:.3g}" if most else ""
    figure = f"{mean:.3g}" + f" ({each})" * (np.size(values) > 1)
    return f"| {job} | {figure} | | | | {target_text}{' (missed)' * int(is_missed)} | |"
