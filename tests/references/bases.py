"""Small autoencoders and a reference for patching latents. No code is shared with hookpatch."""

import torch
from torch import nn


class TopKAutoencoder(nn.Module):
    """A random top-k autoencoder with a large reconstruction error."""

    def __init__(self, width, features=None, k=6, seed=0):
        super().__init__()
        generator, features = torch.Generator().manual_seed(seed), features or 2 * width
        rows = torch.randn(2, features, width, generator=generator) / width**0.5
        self.reads, self.writes = nn.Parameter(rows[0]), nn.Parameter(rows[0] + rows[1] / 2)
        self.bias, self.k = nn.Parameter(torch.randn(width, generator=generator) / 50), k

    def encode(self, x):
        preactivations = (x - self.bias) @ self.reads.T
        return preactivations * (preactivations >= preactivations.topk(self.k).values[..., -1:])

    def decode(self, codes):
        return codes @ self.writes + self.bias


class NormalizingAutoencoder(TopKAutoencoder):
    """Like SAELens's normalizing SAEs: `decode` undoes the last `encode`'s scale, and only once."""

    def encode(self, x):
        self.scale = x.norm(dim=-1, keepdim=True)
        return super().encode(x / self.scale)

    def decode(self, codes):
        return super().decode(codes) * vars(self).pop("scale")


class PCAAutoencoder(nn.Module):
    """An autoencoder made of the top `count` principal components of `[token, d]` activations."""

    def __init__(self, x, count):
        super().__init__()
        self.register_buffer("mean", x.mean(0))
        self.register_buffer(
            "rows", torch.linalg.svd(x - self.mean, full_matrices=False).Vh[:count]
        )

    def encode(self, x):
        return (x - self.mean) @ self.rows.T

    def decode(self, codes):
        return codes @ self.rows + self.mean


def train_autoencoder(sae, x, rebuild=None, steps=150, rate=3e-3, size=256):
    """Train `sae` with Adam on `[token, d]` activations `x`, and return it."""
    optimizer = torch.optim.Adam(sae.parameters(), rate)
    for _ in range(steps):
        batch = x[torch.randint(len(x), (size,))]
        reconstruction = rebuild(batch) if rebuild else sae.decode(sae.encode(batch))
        (reconstruction - batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return sae


def decode_latents(basis, x, codes):
    basis.encode(x)
    return basis.decode(codes)


@torch.no_grad()
def patch_latents(basis, x, new, feature=None, positions=None):
    """Return `x`, `[pos, ...]`, with the latents `feature` (or the error term) taken from `new`.

    `new` is another run's activation, or a function of the latents.
    """
    target, rows = x.flatten(1), slice(None) if positions is None else positions
    codes = basis.encode(target)
    if feature == "error":
        source = new.flatten(1)
        patched = (
            source
            - decode_latents(basis, source, basis.encode(source))
            + decode_latents(basis, source, codes)
        )
    else:
        new_latents = new(codes) if callable(new) else basis.encode(new.flatten(1))
        patched_latents, columns = codes.clone(), slice(None) if feature is None else feature
        patched_latents[:, columns] = new_latents[:, columns]
        patched = (
            target
            + decode_latents(basis, target, patched_latents)
            - decode_latents(basis, target, codes)
        )
    result = target.clone()
    result[rows] = patched[rows]
    return result.reshape(x.shape)
