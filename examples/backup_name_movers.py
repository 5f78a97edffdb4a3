"""With GPT-2's name movers knocked out, other heads take over (Wang et al. 2022)."""

import hookpatch as hp

model, pairs = hp.wrap("gpt2"), hp.read_pairs()
metric = hp.logit_diff(pairs.answers, pairs.foils)
task = model, pairs.clean, pairs.corrupted, metric
direct = {"receivers": "logits", "direction": "noise", "layers": [9, 10, 11]}

before = hp.path_sweep(*task, **direct)
with hp.HookManager(model) as hooks:
    hooks.patch(hp.Site("head", 9, head=[6, 9], pos=-1), 0)
    hooks.patch(hp.Site("head", 10, head=0, pos=-1), 0)
    after = hp.path_sweep(*task, **direct)

# Corrupting a head that helps lowers the metric, so its share of the work is minus its effect.
gained = (before.effect - after.effect).mean("example").to_series().sort_values(ascending=False)
print(f"logit difference: {before.clean.mean():.2f} whole, {after.clean.mean():.2f} without them")
print(gained.head(5).round(2))
assert after.clean.mean() > 0.6 * before.clean.mean()
assert gained[10, 10] > 0.2 and gained[10, 2] > 0.2
