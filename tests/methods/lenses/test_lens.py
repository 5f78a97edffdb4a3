"""The logit lens."""

import math

import numpy as np
import pytest
import xarray as xr

import hookpatch as hp

from references.hooks import Reference, hook_output
from support.cases import BOS, add_steering_vector, assert_close, make_prompt_pairs
from support.models import get_shared_model


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "cohere", "opt", "mamba"])
def test_lens_matches_final_logits_and_last_layer_patchscope(family):
    model, (inputs, _) = get_shared_model(family), make_prompt_pairs([6, 4])
    lens, logits = (
        hp.logit_lens(model, inputs, tokens=[7]),
        Reference(model.module).compute_logits(inputs[1]),
    )
    assert_close(lens.top_prob.values[1, -1, :4], logits.softmax(-1).amax(-1), 1)
    assert_close(lens.prob(9).values[1, -1, :4], logits.softmax(-1)[:, 9], 0.1)
    assert (
        lens.rank(7).values[1, -1, :4].tolist()
        == logits.argsort(descending=True).argsort()[:, 7].tolist()
    )
    scope = hp.patchscope(
        model, inputs, [[5]], source_layer=range(4), target_layer=-1, source_pos=None
    )
    np.testing.assert_array_equal(scope.top_tokens[..., 0], lens.top_token)
    np.testing.assert_allclose(scope.top_probs[..., 0], lens.top_prob, atol=1e-5)


def test_lens_query_raises_after_model_changes():
    model = get_shared_model("gpt2")
    with hook_output(model.module.transformer.h[1], add_steering_vector):
        lens = hp.logit_lens(model, make_prompt_pairs([5])[0])
    with pytest.raises(hp.InputError, match="has changed"):
        lens.rank(7)


@pytest.mark.parametrize(("space", "token"), [("", "Paris"), (" ", "Paris"), ("", " Paris")])
def test_lens_token_is_tokenized_like_an_answer(gpt2, space, token):
    prompt = "The Eiffel Tower is in the city of"
    ids = [BOS, *gpt2.tokenizer.encode(prompt)]
    logits = Reference(gpt2.module).compute_logits(ids)[-1]
    expected = int((logits > logits[gpt2.tokenizer.encode(" Paris")]).sum())
    lens = hp.logit_lens(gpt2, prompt + space, layers=-1, tokens=token)
    assert lens.rank(token)[0, 0, -1] == expected < 2 and lens.spelling(token).item() == " Paris"


@pytest.mark.slow
def test_lens_with_text_exceeding_header_limit_round_trips(tmp_path):
    shape, axes = (2100, 32, 128), ("example", "layer", "pos")
    ids = xr.DataArray(np.arange(math.prod(shape)).reshape(shape) % 5000, dims=axes)
    words = ids.copy(data=np.array([f" a long token {i}" for i in range(5000)], object)[ids])
    arrays = {"tokens": words[:, 0], "top_token": words, "top_id": ids, "top_prob": ids}
    hp.LensResult("model", arrays).save(tmp_path / "lens")
    assert (hp.load(tmp_path / "lens").top_token.values == words.values).all()
