"""Fitted maps between layers."""

import numpy as np
import pytest
import torch

import hookpatch as hp

from references.hooks import Reference, generate_greedy
from support.cases import assert_close, get_unpadded_ids, make_prompt_pairs
from support.models import get_shared_model
from support.zoo import build_tiny_model


def test_affine_fit_matches_least_squares_across_model_widths(tmp_path):
    source, target, texts = (
        get_shared_model("gpt2"),
        hp.wrap(build_tiny_model("gpt2", n_embd=96, n_layer=8)),
        make_prompt_pairs([12, 9] * 20)[0],
    )
    with pytest.raises(hp.InputError, match=r"width 64.*96.*Affine\.fit"):
        hp.patchscope(source, texts[:1], source_layer=1, target_model=target)
    with pytest.raises(hp.InputError, match="more than 64 tokens"):
        hp.Affine.fit(source, texts[:2])
    hp.Affine.fit(source, texts, target_model=target, ridge=0).save(tmp_path / "f")
    f, references = hp.load(tmp_path / "f"), [Reference(model.module) for model in (source, target)]
    x, y = (
        torch.cat([r.read_activations(ids, "resid_post", n)[0][1:] for ids in texts])
        for r, n in zip(references, (1, 3), strict=True)
    )
    padded = np.c_[x.double(), np.ones(len(x))]
    assert_close(
        f.between(1, 3)(x), padded @ np.linalg.lstsq(padded, y.double().numpy())[0], y.abs().max()
    )
    result = hp.patchscope(
        source, texts[:1], texts[1:2], source_layer=1, f=f, target_model=target, max_new_tokens=3
    )
    state = f.between(1, 3)(references[0].read_activations(texts[0], "resid_post", 1)[0][-1])
    assert get_unpadded_ids(result.token_ids[0]) == generate_greedy(
        references[1],
        texts[1],
        3,
        [("resid_post", 3, lambda x: x.index_put((torch.tensor(8),), state))],
    )


def test_fitted_lens_agrees_more_with_final_prediction():
    model, texts = get_shared_model("gpt2"), make_prompt_pairs([12] * 60)[0]
    plain, tuned = (
        hp.logit_lens(model, texts[:10], f=f) for f in (None, hp.Affine.fit(model, texts[10:]))
    )
    final = plain.top_id.isel(layer=-1)
    assert (tuned.top_id == final)[:, :3, 1:].mean() > (plain.top_id == final)[:, :3, 1:].mean()
