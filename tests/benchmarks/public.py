"""Public datasets, read from the directory in `BENCHMARK_DATA`. The documentation lists them."""

import functools
import itertools
import json
import os
import random
from pathlib import Path

import pandas as pd

import hookpatch as hp

DATA_DIRECTORY = Path(os.environ["BENCHMARK_DATA"]) if "BENCHMARK_DATA" in os.environ else None
HELD_OUT_TEMPLATES = (15, 43, 45, 47, 49, 55, 56, 59, 66)


def require_data(benchmark):
    @functools.wraps(benchmark)
    def run_or_skip():
        return (
            benchmark() if DATA_DIRECTORY else [f"| {benchmark.__name__} | needs BENCHMARK_DATA |"]
        )

    return run_or_skip


def generate_ioi_records(tokenizer, count, tested, seed=0):
    """Fill MIB's templates, with the names in either order. `three_names` has 3 unrelated names."""
    templates, names, places, objects = (
        json.loads((DATA_DIRECTORY / "mib_ioi" / f"{name}.json").read_text())
        for name in ("templates", "names", "places", "objects")
    )
    # Each "an" template duplicates an "a" template, and no object starts with a vowel.
    templates = [
        template
        for i, template in enumerate(templates)
        if (i in HELD_OUT_TEMPLATES) == tested and " an {" not in template
    ]
    names = [name for name in names if len(tokenizer.encode(f" {name}")) == 1]
    generator = random.Random(seed)
    for template in itertools.islice(itertools.cycle(templates), count):
        io, subject, *others = generator.sample(names, 5)
        first, second = generator.sample([io, subject], 2)
        slot_values = {"place": generator.choice(places), "object": generator.choice(objects)}
        names_by_side = {
            "clean": (first, second, subject),
            "corrupted": (first, second, io),
            "three_names": others,
        }
        texts = {
            side: template.format(name_A=a, name_B=b, name_C=c, **slot_values)
            for side, (a, b, c) in names_by_side.items()
        }
        yield texts | {"answer": f" {io}", "foil": f" {subject}"}


def make_ioi_task(tokenizer, count, tested):
    """Return (clean, corrupted, metric)."""
    table = pd.DataFrame(generate_ioi_records(tokenizer, count, tested))
    return [*table.clean], [*table.corrupted], hp.logit_diff([*table.answer], [*table.foil])


def load_greater_than_task(rows):
    """Return (clean, corrupted, metric): the probability of later years minus that of the rest."""
    table = pd.read_csv(DATA_DIRECTORY / "greater_than.csv")[rows]
    later = [{f"{n:02}" for n in range(year + 1, 100)} for year in table.label]
    earlier = [{f"{n:02}" for n in range(year + 1)} for year in table.label]
    return [*table.clean], [*table.corrupted], hp.prob_diff(later, earlier)
