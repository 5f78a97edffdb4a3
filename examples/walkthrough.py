"""From a template to the main heads of GPT-2's indirect-object circuit (Wang et al. 2022)."""

import hookpatch as hp

model, names = hp.wrap("gpt2"), ["Mary", "John", "Anna", "Tom", "Laura", "Peter", "Grace", "Sam"]
clean = "When {A} and {B} went to the {place}, {B} gave a drink to"
corrupted = "When {A} and {B} went to the {place}, {A} gave a drink to"
fills = {"A": names, "B": names, "place": ["store", "park", "old harbour"]}
pairs = hp.make_pairs(model, clean, corrupted, answer=" {A}", foil=" {B}", fills=fills, n=24)

stream = hp.patch_sweep(model, pairs)
stream.plot().savefig("stream.png")

direct = hp.logit_attribution(model, pairs, site="head")
direct.plot().savefig("direct.png")
movers = direct.top(5).query("effect > 0")["name"].tolist()

hp.attention(model, pairs).plot(movers[0]).savefig("attention.png")

heads = hp.patch_sweep(model, pairs, site="head", direction="noise")
heads.plot().savefig("heads.png")

queries = [name.replace("attn", "q") for name in movers]
paths = hp.path_sweep(model, pairs, receivers=queries, direction="noise")
paths.plot().savefig("paths.png")
inhibitors = paths.top(5).query("effect < 0")["name"].tolist()

circuit = hp.find_circuit(model, pairs, top_k=14)
circuit.plot(edges=40).savefig("circuit.png")
circuit.to_html("circuit.html")

print(movers, inhibitors, circuit.nodes, sep="\n")
assert set(movers) == {"attn_L9_H9", "attn_L9_H6", "attn_L10_H0"}
assert set(inhibitors) == {"attn_L8_H6", "attn_L8_H10", "attn_L7_H9", "attn_L7_H3"}
assert {"attn_L5_H5", "attn_L3_H0", "attn_L10_H7", "attn_L11_H10"} <= set(circuit.nodes)
