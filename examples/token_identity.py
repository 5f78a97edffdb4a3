"""Decode each layer's next-token prediction by a prompt that repeats tokens, beside the lens."""

import pandas as pd

import hookpatch as hp

model = hp.wrap("gpt2")
texts = [
    "The committee met on Tuesday to discuss the budget for the coming year",
    "She opened the window because the room had become far too warm",
    "Most rivers in the north of the country flow into the Atlantic Ocean",
]
scopes = {
    "identity": {"target": "cat -> cat; 135 -> 135; hello -> hello; ?"},
    "lens": {"target": "?", "target_layer": -1},
}
columns = {}
for name, arguments in scopes.items():
    scope = hp.patchscope(
        model, texts, source_layer=range(12), source_pos=slice(2, 12), **arguments
    )
    for measure in ("precision_at_1", "surprisal"):
        columns[name, measure] = getattr(scope, measure).mean(["example", "source_pos"]).to_series()
print(pd.DataFrame(columns).round(2))
