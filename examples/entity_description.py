"""Have GPT-2 describe what it has made of a name, layer by layer. It is often wrong."""

import hookpatch as hp

target = (
    "Kenya: a country in East Africa, Marie Curie: a Polish physicist and chemist, "
    "Toyota: a Japanese car maker, x"
)
entities = ["Alexander the Great", "New York City"]
scope = hp.patchscope("gpt2", entities, target, source_layer=range(10), max_new_tokens=10)
print(scope)
