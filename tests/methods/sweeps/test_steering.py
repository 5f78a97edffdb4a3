"""Steering, compared with the raw-hook reference."""

import pytest
import torch

import hookpatch as hp

from references.hooks import Reference
from support.cases import SCALE, assert_close, make_prompt_pairs, sum_weighted_logits
from support.models import get_shared_model

INPUTS = make_prompt_pairs([7, 5])[0]
VECTORS = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("rung", ["tokens", "plain"])
@pytest.mark.parametrize("pos", [None, [-1]])
def test_steering_matches_reference(pos, rung, tmp_path):
    model, vectors = get_shared_model("llama"), {"one": VECTORS[0], "each": VECTORS}
    options = {"scales": [-2, 0, 0.5], "layers": [1, 3], "pos": pos, "rung": rung}
    result = hp.steering_sweep(model, INPUTS, sum_weighted_logits, vectors, **options)
    assert result.by == ("vector", "layer", "scale") and not result.effect.sel(scale=0).any()
    for name, layer, scale in [("one", 1, -2), ("each", 1, 0.5), ("each", 3, -2)]:
        term, cell = scale * VECTORS[layer * (name == "each")], [("resid_post", layer, None, pos)]
        logits = Reference(model.module).run_patched(INPUTS[1], term.add, cell)
        actual = result.patched.sel(example=1, vector=name, layer=layer, scale=scale)
        assert_close(actual.values, sum_weighted_logits(logits[-1]), SCALE)
    result.plot()
    result.save(tmp_path / "result")
    assert str(hp.load(tmp_path / "result")) == str(result) and "scale=-2" in str(result)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vector": VECTORS[:3]}, r"\(64,\), or \(4, 64\)"),
        ({"vector": VECTORS, "scales": []}, "finite numbers"),
        ({"vector": VECTORS, "site": "lm_head"}, "a kind of site"),
        ({"vector": VECTORS[:, :16], "site": "head"}, "For a head, name it"),
        ({"vector": "happy"}, "not a tensor"),
    ],
)
def test_invalid_steering_arguments_raise(arguments, message):
    with pytest.raises(hp.HookpatchError, match=message):
        hp.steering_sweep(get_shared_model("llama"), INPUTS, sum_weighted_logits, **arguments)
