"""The tokens at which each neuron has its largest activations."""

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import hookpatch as hp

from references.hooks import Reference
from support.cases import assert_close, make_prompt_pairs
from support.models import get_shared_model


def compute_reference_top_k(model, texts, kind, layer, k):
    """Return `[neuron, rank]` values, examples and positions, by sorting every activation."""
    values = torch.cat(
        [Reference(model.module).read_activations(ids, kind, layer)[0] for ids in texts]
    )
    token_indices = torch.tensor(
        [(i, pos) for i, ids in enumerate(texts) for pos in range(len(ids))]
    )
    top = values.T.topk(min(k, len(values)))
    return top.values, *token_indices[top.indices].unbind(-1)


@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=9),
    st.integers(1, 12),
    st.sampled_from([None, 1, 3]),
    st.sampled_from(["neuron", "resid_post"]),
)
def test_top_examples_match_full_sort(lengths, k, batch_size, kind):
    model, texts = get_shared_model("llama"), make_prompt_pairs(lengths)[0]
    for i, ids in enumerate(texts):
        ids[0] = 4 + i  # Identical prefixes would give tied activations.
    top = hp.top_examples(model, texts, kind, k=k, layers=[0, 2], batch_size=batch_size)
    values, examples, positions = compute_reference_top_k(model, texts, kind, 2, k)
    assert_close(top.value.sel(layer=2).values, values, 1)
    is_same = (top.example[1].values == examples.numpy()) & (top.pos[1].values == positions.numpy())
    assert is_same.mean() > 0.995  # Rounding may swap two values that nearly tie.


def test_kind_and_path_sites_select_same_neurons_and_positions():
    model, texts = get_shared_model("gpt2"), make_prompt_pairs([6, 9, 7])[0]
    last_activations = [
        Reference(model.module).read_activations(ids, "neuron", 1)[0][-1, [7, 3]] for ids in texts
    ]
    expected = torch.stack(last_activations).T.sort(descending=True)
    for site in (
        hp.Site("neuron", 1, neuron=[7, 3], pos=-1),
        hp.Site(path="transformer.h.1.mlp.act", neuron=[7, 3], pos=-1),
    ):
        top = hp.top_examples(model, texts, site)
        assert_close(top.value.values[0], expected.values, 1)
        assert top.example.values[0].tolist() == expected.indices.tolist()
        assert top.value["neuron"].values.tolist() == [7, 3]


def test_context_surrounds_token_and_bos_is_not_ranked(text_model, tmp_path):
    texts = ["a <b> c", "one two"]
    top = hp.top_examples(text_model, texts, "neuron_L0_N5", k=99)
    frame = top.to_frame().sort_values(["example", "pos"])
    assert frame["token"].tolist() == ["a", " <", "b", ">", " c", "one", " two"]
    assert frame["context"].iloc[1] == "<|endoftext|>a[[ <]]b> c"
    assert frame["context"].iloc[-1] == "<|endoftext|>one[[ two]]"
    top.save(tmp_path / "top")
    xr.testing.assert_equal(hp.load(tmp_path / "top").context, top.context)
    assert "[[ two]]" in str(top)
    page = top._repr_html_()
    assert "&lt;|endoftext|&gt;" in page and "<|endoftext|>" not in page and "<b>" not in page


def test_context_keeps_multi_token_characters_intact(text_model):
    text = "a 日本語のテキスト b"
    frame = hp.top_examples(text_model, text, hp.Site("neuron", 0, neuron=[5, 5]), k=99).to_frame()
    assert len(frame) == len(text_model.tokenizer.encode(text)) and all(frame["token"])
    whole = frame["context"].str.replace("[[", "").str.replace("]]", "")
    assert all(part in f"<|endoftext|>{text}" for part in whole)
    assert "<|endoftext|>a 日[[本]]語" in frame["context"].tolist()


def test_invalid_top_examples_arguments_raise():
    model, texts = get_shared_model("gpt2"), make_prompt_pairs()[0]
    with pytest.raises(hp.SiteError, match="no single axis"):
        hp.top_examples(model, texts, "head")
    with pytest.raises(hp.InputError, match="not in this result"):
        hp.top_examples(model, texts, layers=1).to_frame(layer=2)
    with pytest.raises(hp.InputError, match="NaN"), hp.HookManager(model) as hooks:
        hooks.patch(hp.Site("resid_pre", 0, pos=-1), np.nan)
        hp.top_examples(model, texts)
