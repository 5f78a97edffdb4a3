"""Find a small circuit of edges for GPT-2's greater-than task (Hanna et al. 2023)."""

import random

import hookpatch as hp

draw, model = random.Random(0), hp.wrap("gpt2")
clean, corrupted, later, earlier = [], [], [], []
while len(clean) < 32:
    noun = draw.choice(["war", "voyage", "dispute", "project", "marriage"])
    century, year = draw.randint(11, 17), draw.randint(2, 98)
    prompt = f"The {noun} lasted from the year {century}{{:02}} to the year {century}"
    if {len(model.tokens(prompt.format(n))) for n in (year, 1)} == {13}:
        clean.append(prompt.format(year))
        corrupted.append(prompt.format(1))
        later.append({f"{n:02}" for n in range(year + 1, 100)})
        earlier.append({f"{n:02}" for n in range(year + 1)})

task = model, clean, corrupted, hp.prob_diff(later, earlier)
scores = hp.score_edges(*task, method="eap-ig", verify=10)
print(scores, hp.faithfulness(*task, scores, [50, 100, 200, 400]), sep="\n\n")
found = hp.smallest_circuit(*task, recovery=0.9)
print(found)
found.edges.plot().savefig("greater_than.png")
