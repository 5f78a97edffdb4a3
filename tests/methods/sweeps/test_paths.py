"""Path patching, compared with the raw-hook reference."""

import itertools

import pytest

import hookpatch as hp

from references.edges import patch_paths
from references.hooks import Reference
from support.cases import assert_close, make_prompt_pairs, sum_weighted_logits
from support.models import get_shared_model
from support.special import build_word_tokenizer
from support.zoo import build_tiny_model

DATASET = make_prompt_pairs([9, 8, 9, 7])
RECEIVERS = {
    "logits": [],
    "v": [("v", 2, 1, None)],
    "q at two layers": [("q", 2, 0, [-1]), ("q", 3, 2, [-1, 5])],
    "k": [("k", 3, 1, [4, 6])],
    "head and MLP": [("head", 3, 1, [-1]), ("mlp_out", 2, None, None)],
}


@pytest.mark.parametrize("rung", ["tokens", "layers", "plain"])
@pytest.mark.parametrize("mlps", ["recompute", "freeze"])
@pytest.mark.parametrize("name", RECEIVERS)
@pytest.mark.slow
def test_path_sweep_matches_reference(name, mlps, rung):
    module, (clean, corrupted) = (
        build_tiny_model("llama", attn_implementation="eager"),
        make_prompt_pairs([9, 8]),
    )
    receivers = [
        hp.Site(kind, layer, head=head, pos=pos) for kind, layer, head, pos in RECEIVERS[name]
    ]
    result = hp.path_sweep(
        module,
        clean,
        corrupted,
        sum_weighted_logits,
        receivers=receivers or "logits",
        mlps=mlps,
        rung=rung,
    )
    assert result.rung == rung
    assert result.patched["layer"].values.tolist() == list(
        range({"logits": 4, "v": 2}.get(name, 3))
    )
    for i, layer, head in itertools.product(range(2), result.patched["layer"].values, [0, 3]):
        sender = "head", layer, head, None
        logits = patch_paths(
            Reference(module), corrupted[i], clean[i], sender, RECEIVERS[name], mlps == "freeze"
        )
        assert_close(result.patched.values[i, layer, head], sum_weighted_logits(logits[-1]), 10)


def test_senders_can_be_mlps_at_named_positions():
    module, (clean, corrupted) = (
        build_tiny_model("gpt2", attn_implementation="eager"),
        make_prompt_pairs([9]),
    )
    result = hp.path_sweep(
        module, clean, corrupted, sum_weighted_logits, receivers=hp.Site("v", 3), site="mlp_out",
        pos={"early": 5, "last": -1}, direction="noise",
    )  # fmt: skip
    logits = patch_paths(
        Reference(module), clean[0], corrupted[0], ("mlp_out", 1, None, [5]), [("v", 3, None, None)]
    )
    assert_close(
        result.patched.sel(layer=1, pos="early").values[0], sum_weighted_logits(logits[-1]), 10
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"receivers": []}, "either 'logits' or"),
        ({"receivers": [hp.Site("q", 0)]}, "No head comes before"),
        ({"receivers": "logits", "site": "q"}, "cannot be a sender"),
        ({"receivers": "logits", "site": "transformer.h.*.mlp"}, "cannot be a sender"),
        ({"receivers": "transformer.h.2.attn"}, "cannot be a receiver"),
        ({"receivers": hp.Site("q", 1), "layers": [2, 3]}, "No head comes before"),
        ({"receivers": "logits", "mlps": "skip"}, "'recompute', 'freeze'"),
    ],
)
def test_invalid_path_sweep_arguments_raise(arguments, message):
    with pytest.raises(hp.HookpatchError, match=message):
        hp.path_sweep(get_shared_model("gpt2"), *DATASET, **arguments)


@pytest.mark.parametrize("rung", ["tokens", "plain"])
def test_frozen_heads_pass_no_effect_to_multi_token_answer(rung):
    model = hp.wrap(build_tiny_model("gpt2"), build_word_tokenizer())
    task = model, [[2, 5, 6, 7, 8]], [[2, 9, 6, 7, 8]], hp.logprob(" t10 t11")
    result = hp.path_sweep(*task, receivers="logits", mlps="freeze", pos=1, rung=rung)
    assert abs(result.effect).max() < 1e-5


def test_senders_can_be_restricted_to_one_layer():
    task = get_shared_model("gpt2"), *make_prompt_pairs(), sum_weighted_logits
    single_layer = hp.path_sweep(*task, site="head_L1", receivers="logits")
    assert_close(
        single_layer.patched.values,
        hp.path_sweep(*task, receivers="logits").patched.values[:, [1]],
        1,
    )
