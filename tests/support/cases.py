"""Small datasets, a test metric, and a comparison with a scaled tolerance."""

import torch
from hypothesis import strategies as st

from support.zoo import VOCAB

CLEAN = "When Mary and John went to the store, John gave a drink to"
CORRUPTED = "When Mary and John went to the store, Mary gave a drink to"
BOS = 50256
RUNGS = ["tokens", "layers", "stacked", "plain"]
WEIGHTS = torch.randn(2 * VOCAB, generator=torch.Generator().manual_seed(1))
SCALE = 10  # The typical magnitude of the weighted metric on the tiny models.


def sum_weighted_logits(logits, example=None):
    """A metric that depends on every logit: their sum with fixed random weights."""
    return logits @ WEIGHTS[: logits.shape[-1]].to(logits)


def make_prompt_pairs(lengths=(13, 13, 10), seed=0):
    """Return variable-length prompt pairs with shared prefixes, longer than any sliding window."""
    generator = torch.Generator().manual_seed(seed)
    clean = [torch.randint(4, VOCAB, (n,), generator=generator, device="cpu") for n in lengths]
    corrupted = [ids.clone() for ids in clean]
    for i, ids in enumerate(corrupted):
        changed = slice(min(3 + i, len(ids) - 1), None, 2)
        ids[changed] = 4 + (ids[changed] + 17) % (VOCAB - 4)
    return clean, corrupted


def assert_close(actual, expected, scale):
    actual, expected = torch.as_tensor(actual).double(), torch.as_tensor(expected).double()
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * float(scale))


def encode_with_bos(model, text):
    return [BOS, *model.tokenizer.encode(text)]


def get_unpadded_ids(values):
    return [i for i in values.values.tolist() if i >= 0]


def add_steering_vector(x):
    return x + torch.linspace(-3, 3, x.shape[-1])


families = st.sampled_from(["gpt2", "llama", "gpt_neox", "mistral", "gemma2"])
datasets = st.builds(
    make_prompt_pairs, st.lists(st.integers(1, 12), min_size=1, max_size=4), st.integers(0, 99)
)
