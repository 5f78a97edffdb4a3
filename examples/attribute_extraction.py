"""Read a country's capital out of its state in an unrelated sentence, with no training."""

import hookpatch as hp

facts = {
    "France": ("Last spring they travelled across France", "Paris"),
    "Japan": ("The firm opened its first shop in Japan", "Tokyo"),
    "Egypt": ("Cotton has long been grown in Egypt", "Cairo"),
    "Russia": ("The winter was harsh in Russia", "Moscow"),
}
prompts, capitals = map(list, zip(*facts.values(), strict=True))
scope = hp.patchscope(
    "gpt2",
    prompts,
    "The capital city of x",
    source_pos=list(facts),
    source_layer=range(0, 12, 2),
    target_layer=[0, 2, 4],
    max_new_tokens=10,
)
found = scope.contains(capitals)
print("The share of countries, by layers:", found.mean("example").to_pandas(), sep="\n")
print("At any pair of layers:", found.any(["source_layer", "target_layer"]).values)
