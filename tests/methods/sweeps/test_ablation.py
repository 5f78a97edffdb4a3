"""Ablation, compared with the raw-hook reference."""

import pytest
import torch

import hookpatch as hp

from references.hooks import Reference
from support.cases import SCALE, assert_close, make_prompt_pairs, sum_weighted_logits
from support.models import get_shared_model


@pytest.mark.parametrize("lengths", [(7, 7, 7), (7, 4, 9)])
@pytest.mark.parametrize("fill", ["zero", "mean"])
def test_ablation_matches_reference(fill, lengths):
    model, (inputs, reference_inputs) = get_shared_model("llama"), make_prompt_pairs(lengths)
    options = {"reference": reference_inputs} if fill == "mean" else {}
    result = hp.ablation_sweep(
        model, inputs, sum_weighted_logits, fill=fill, site="head", **options
    )
    reference = Reference(model.module)
    activations = [reference.read_activations(ids, "head", 2)[0] for ids in reference_inputs]
    if len(set(lengths)) == 1:
        mean = torch.stack(activations).mean(0)
    else:
        first, rest = (
            torch.cat([z[part] for z in activations]).mean(0) for part in (slice(1), slice(1, None))
        )
        mean = torch.stack([first, *[rest] * 8])
    value = mean * (fill == "mean")
    expected = [
        sum_weighted_logits(
            reference.run_patched(ids, lambda x: value[: len(x)], [("head", 2, 1, None)])[-1]
        )
        for ids in inputs
    ]
    assert_close(result.patched.values[:, 2, 1], expected, 10)
    assert not hasattr(result, "corrupted")
    with pytest.raises(AttributeError, match="no second run"):
        _ = result.recovery


def test_resample_ablation_uses_another_example():
    model, (inputs, _) = get_shared_model("gpt2"), make_prompt_pairs([6, 8, 6, 8])
    result = hp.ablation_sweep(
        model, inputs, sum_weighted_logits, fill="resample", by="layer", reference=inputs
    )
    assert_close(result.patched.values[:, 0], result.clean.values[[2, 3, 0, 1]], 10)
    with pytest.raises(hp.InputError, match="as reference="):
        hp.ablation_sweep(model, inputs[:1], fill="resample")


@pytest.mark.parametrize("rung", ["tokens", "plain"])
@pytest.mark.parametrize("by", [("layer", "head"), ("layer", "head", "pos")])
def test_mean_is_computed_over_ablated_positions(by, rung):
    model, (inputs, reference_inputs) = (
        get_shared_model("gpt2"),
        (make_prompt_pairs(n)[0] for n in ([7, 4], [9, 5, 6])),
    )
    options = {"site": "head", "by": by, "pos": -1, "rung": rung}
    result = hp.ablation_sweep(
        model, inputs, sum_weighted_logits, fill="mean", reference=reference_inputs, **options
    )
    reference = Reference(model.module)
    mean = torch.stack(
        [reference.read_activations(ids, "head", 2)[0][-1] for ids in reference_inputs]
    ).mean(0)
    logits = reference.run_patched(inputs[1], mean.expand_as, [("head", 2, 3, [-1])])
    assert_close(result.patched[1, 2, 3].item(), sum_weighted_logits(logits[-1]), SCALE)


TABLE = torch.randn(4, 2, 1, 4, 16, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("rung", ["tokens", "plain"])
@pytest.mark.parametrize(
    ("fill", "by_hand"),
    [
        (0.5, lambda x: torch.full_like(x, 0.5)),
        (TABLE, TABLE[2, 1].expand_as),
        (lambda x: x.flip(-1) + x.ndim, lambda x: x.flip(-1) + 3),
    ],
)
def test_fill_accepts_scalar_tensor_or_function(fill, by_hand, rung):
    model, inputs = get_shared_model("gpt2"), make_prompt_pairs([7, 4])[0]
    result = hp.ablation_sweep(
        model, inputs, sum_weighted_logits, fill=fill, site="head", rung=rung
    )
    logits = Reference(model.module).run_patched(inputs[1], by_hand, [("head", 2, 3, None)])
    assert result.rung == rung
    assert_close(result.patched[1, 2, 3].item(), sum_weighted_logits(logits[-1]), SCALE)


def test_tensor_fill_has_one_row_per_named_position():
    model, inputs = get_shared_model("gpt2"), make_prompt_pairs([6, 6])[0]
    table, pos = TABLE.reshape(4, 2, 64)[:2], {"a": [4, 2], "b": [1, 2]}
    result = hp.ablation_sweep(
        model, inputs, sum_weighted_logits, fill=table, site=hp.Site("mlp_out", 1), pos=pos
    )
    logits = Reference(model.module).run_patched(
        inputs[1], table[1, 1].expand_as, [("mlp_out", 1, None, [2])]
    )
    assert_close(result.patched.values[1, 0, 1], sum_weighted_logits(logits[-1]), SCALE)
