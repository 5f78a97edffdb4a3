"""Site detection in a custom transformer that is not a Hugging Face model."""

import pytest
import torch
from torch import nn

import hookpatch as hp

from references.hooks import hook_input
from support.cases import assert_close, make_prompt_pairs, sum_weighted_logits


class Attention(nn.Module):
    def __init__(self, weigh):
        super().__init__()
        self.qkv, self.proj, self.weigh = nn.Linear(16, 48), nn.Linear(16, 16), weigh

    def forward(self, x):
        q, k, v = (t.unflatten(-1, (4, 4)).transpose(1, 2) for t in self.qkv(x).chunk(3, -1))
        return self.proj(self.weigh(q, k, v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, weigh):
        super().__init__()
        self.ln1, self.attn, self.ln2 = nn.LayerNorm(16), Attention(weigh), nn.LayerNorm(16)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, x):
        x = x + self.attn(self.ln1(x))
        return x + self.mlp(self.ln2(x))


class CustomTransformer(nn.Module):
    def __init__(self, weigh, listed):
        super().__init__()
        self.tokens, self.out = nn.Embedding(128, 16), nn.Linear(16, 128)
        self.one, self.two = Block(weigh), Block(weigh)
        if listed:
            self.blocks = nn.ModuleList([self.one, self.two])

    def forward(self, idx):
        return self.out(self.two(self.one(self.tokens(idx)))), None


def compute_fused_attention(q, k, v):
    return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def compute_linear_attention(q, k, v):
    return (q @ k.mT).tril() @ v / 4


@pytest.mark.parametrize(
    ("weigh", "layout", "refused"),
    [
        (compute_fused_attention, None, {"attn_scores", "pattern"}),
        (
            compute_linear_attention,
            hp.Layout(blocks=["one", "two"], attention="attn", heads=4),
            {"q", "k", "v", "attn_scores", "pattern"},
        ),
    ],
)
def test_custom_transformer_head_sweep_matches_reference(weigh, layout, refused):
    torch.manual_seed(0)
    module, (clean, corrupted), recorded = (
        CustomTransformer(weigh, listed=layout is None),
        make_prompt_pairs(),
        [],
    )
    model = hp.wrap(module, layout=layout)
    assert set(model.check().refused) == refused
    result = hp.patch_sweep(model, clean, corrupted, sum_weighted_logits, site="head")
    with (
        torch.no_grad(),
        hook_input(
            module.one.attn.proj,
            lambda x: recorded.append(x) or torch.cat([recorded[0][..., :4], x[..., 4:]], -1),
        ),
    ):
        module(clean[2][None])
        expected = sum_weighted_logits(module(corrupted[2][None])[0][0, -1])
    assert_close(result.patched.values[2, 0, 0], expected, 10)


def test_undetected_blocks_error_suggests_layout():
    with pytest.raises(hp.SiteError, match=r"hp\.Layout"):
        hp.patch_sweep(
            CustomTransformer(compute_fused_attention, listed=False),
            *make_prompt_pairs(),
            site="head",
        )
