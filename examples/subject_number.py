"""Map where Pythia-70m holds a subject's number, by learning one direction in each cell."""

import hookpatch as hp

model = hp.wrap("EleutherAI/pythia-70m")
people = "guard pilot doctor teacher farmer author driver dancer officer student lawyer artist"
nouns = [(noun, f"{noun}s") for noun in people.split()]
pairs = hp.make_pairs(
    model,
    "The {subject[1]} {preposition} the {adjective} {other}",
    "The {subject[0]} {preposition} the {adjective} {other}",
    answer=" are",
    foil=" is",
    fills={
        "subject": nouns,
        "preposition": ["near", "behind", "beside", "with"],
        "adjective": ["old", "young", "tall", "new"],
        "other": ["car", "cars", "house", "houses", "tree", "trees"],
    },
    n=200,
)
found = hp.learn_subspace(model, pairs, pos=slice(2, None))
print(found)
found.plot().savefig("subject_number.png")

# One direction holds the number: at the subject at first, and at the last token in the end.
learned, whole = found.learned.recovery, found.whole.recovery
assert learned.sel(layer=0, pos=2) > 0.85 and learned.sel(layer=5, pos=6) > 0.85
assert learned.sel(layer=0, pos=6) < 0.1 and abs(found.random.recovery).max() < 0.1
# In between, learning finds more than the model uses. That is what the note warns of.
assert learned.sel(layer=4, pos=6) > whole.sel(layer=4, pos=6) + 0.1 and found.notes
