"""A few heads carry the task of a few-shot prompt, and their sum sets it in a prompt with no shots.

The method is that of Todd et al. (2024). The task is to name a country's capital.
"""

import random

import hookpatch as hp

CAPITALS = {
    **{"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Spain": "Madrid", "Cuba": "Havana"},
    **{"Germany": "Berlin", "Russia": "Moscow", "China": "Beijing", "Egypt": "Cairo"},
    **{"Greece": "Athens", "England": "London", "Ireland": "Dublin", "Poland": "Warsaw"},
    **{"Iran": "Tehran", "Iraq": "Baghdad", "Austria": "Vienna", "Norway": "Oslo"},
    **{"Thailand": "Bangkok", "Syria": "Damascus", "Sweden": "Stockholm"},
}
model, draw = hp.wrap("gpt2"), random.Random(0)


def prompt(country, shots):
    shown = draw.sample(sorted(CAPITALS.keys() - {country}), shots)
    return "".join(f"{name}: {CAPITALS[name]}\n" for name in shown) + f"{country}:"


metric = hp.logprob([f" {capital}" for capital in CAPITALS.values()])
taught, bare = ([prompt(country, shots) for country in CAPITALS] for shots in (8, 0))

# Which heads, given their mean over taught prompts, help most where nothing was taught?
heads = hp.ablation_sweep(model, bare, metric, fill="mean", reference=taught, site="head", pos=-1)
best = heads.to_frame().nlargest(10, "effect")
site = hp.Site("head_out", pos=-1)
means = hp.capture(model, taught, site).mean(site)
vector = means[best["layer"].tolist(), best["head"].tolist()].sum(0)

steered = hp.steering_sweep(model, bare, metric, vector, scales=[1, 2], pos=-1)
print(best[["layer", "head", "effect"]], steered, sep="\n")
assert steered.effect.mean("example").max() > 2
