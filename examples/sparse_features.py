"""Train a small sparse autoencoder, and find the features by which Pythia-70m picks a pronoun."""

import torch
from torch import nn

import hookpatch as hp


class TopK(nn.Module):
    """Any object with `encode` and `decode` will do."""

    def __init__(self, x, features=1024, k=16):
        super().__init__()
        rows = nn.functional.normalize(x[torch.randperm(len(x))[:features]] - x.mean(0))
        self.reads, self.writes = nn.Parameter(rows / 10), nn.Parameter(rows)
        self.bias, self.k = nn.Parameter(x.mean(0)), k

    def encode(self, x):
        strengths = torch.relu((x - self.bias) @ self.reads.T)
        return strengths * (strengths >= strengths.topk(self.k).values[..., -1:])

    def decode(self, codes):
        return codes @ self.writes + self.bias


torch.manual_seed(0)
model, stream = hp.wrap("EleutherAI/pythia-70m"), hp.Site("resid_post", 2, pos=slice(1, None))
women = ["Mary", "Anna", "Sarah", "Laura", "Emma", "Julia", "Susan", "Alice"]
men = ["John", "Tom", "David", "Peter", "James", "Paul", "Mark", "Robert"]

# The model writes its own training text.
starts = [*(f"Yesterday {name}" for name in women + men), "The", "In", "It", "We", "A", "This"]
texts = model.generate(starts * 16, do_sample=True, seed=0, max_new_tokens=32, min_new_tokens=32)
texts = [start + text for start, text in zip(starts * 16, texts, strict=True)]
found = hp.capture(model, texts, stream)
x = found[stream][found.mask_of(stream)]
x = x[
    x.norm(dim=1) < 3 * x.norm(dim=1).median()
]  # A few tokens are huge, and would be all the loss.

sae = TopK(x)
adam = torch.optim.Adam(sae.parameters(), 2e-3)
for batch in x[torch.randint(len(x), (500, 256))]:
    (sae.decode(sae.encode(batch)) - batch).square().mean().backward()
    adam.step()
    adam.zero_grad()

features = hp.features(model, sae, site="resid_post_L2")
print(features)
pairs = hp.make_pairs(
    model, "{when} {she} said that", "{when} {he} said that", answer=" she", foil=" he",
    fills={"when": ["Then", "Later", "Today", "Yesterday"], "she": women, "he": men}, n=32,
)  # fmt: skip
each = hp.patch_sweep(model, pairs, site=features)
print(each)
each.plot().savefig("sparse_features.png")

best = each.top(10)["feature"].tolist()
cells = [features.where(feature=best), features.where(feature="error")]
ten, error = hp.patch_sweep(model, pairs, site=cells).recovery.values
print(f"Ten features recover {ten:.2f}, and what the SAE misses recovers {error:.2f}.")
assert ten > 0.5

top = hp.top_examples(model, texts, features.where(feature=best[:3]), k=5)
print(top)
tokens = {token.strip() for token in top.token.values.ravel()}
assert tokens & set(women)  # Some of the strongest fire on the names themselves.
