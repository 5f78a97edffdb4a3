"""Attention patterns and their scores."""

import numpy as np
import pytest
import torch
import xarray as xr

import hookpatch as hp

from support.cases import assert_close
from support.zoo import build_tiny_model

PROMPTS = [[5, 6, 7, 5, 6, 5], [8, 9, 8]]


@pytest.fixture(scope="module")
def found():
    return hp.attention(build_tiny_model("mistral"), PROMPTS, layers=[1, 3])


@pytest.fixture(scope="module")
def expected():
    """Each example's `[layer, head, pos, key]` patterns, from transformers' `output_attentions`."""
    module = build_tiny_model("mistral", attn_implementation="eager")
    outputs = (module(torch.tensor([ids]), output_attentions=True) for ids in PROMPTS)
    return [torch.cat(output.attentions).detach()[[1, 3]] for output in outputs]


def test_patterns_match_output_attentions(found, expected):
    assert_close(found.pattern.values[0], expected[0], 1)
    assert_close(found.pattern.values[1, :, :, :3, :3], expected[1], 1)
    assert np.isnan(found.pattern.values[1, :, :, 3:]).all()


@pytest.mark.parametrize(
    ("habit", "keys"),
    [
        ("duplicate", {(0, 3): [0], (0, 4): [1], (0, 5): [0, 3], (1, 2): [0]}),
        ("induction", {(0, 3): [1], (0, 4): [2], (0, 5): [1, 4], (1, 2): [1]}),
        ("previous", {(i, q): [q - 1] for i in (0, 1) for q in range(1, len(PROMPTS[i]))}),
    ],
)
def test_head_score_averages_over_queries_with_matching_key(found, expected, habit, keys):
    weights = [
        expected[i][:, :, query, key_indices].sum(-1) for (i, query), key_indices in keys.items()
    ]
    assert_close(found.score(habit).values, torch.stack(weights).mean(0), 1)


def test_induction_score_finds_known_gpt2_heads(gpt2):
    words = torch.randint(1000, 20000, (4, 25), generator=torch.Generator().manual_seed(0))
    ids = torch.cat([torch.full((4, 1), 50256), words, words], 1)
    top = hp.attention(gpt2, ids).score("induction").to_series().nlargest(5)
    assert sorted(top.index) == [(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)]


def test_attention_result_round_trips_and_plots(found, tmp_path):
    found.save(tmp_path / "attention")
    loaded = hp.load(tmp_path / "attention")
    xr.testing.assert_identical(loaded.score("induction"), found.score("induction"))
    [image] = loaded.plot("attn_L3_H2", example=1).axes[0].images
    assert (image.get_array() == found.pattern.values[1, 1, 2, :3, :3]).all()
    with pytest.raises(hp.InputError, match="not among the heads"):
        found.plot("attn_L0_H2")
