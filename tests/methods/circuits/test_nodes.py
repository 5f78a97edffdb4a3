"""Circuits of heads and MLPs, each at its own positions."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch

import hookpatch as hp

from references.hooks import Reference
from support.cases import SCALE, assert_close, make_prompt_pairs, sum_weighted_logits
from support.models import get_shared_model

CLEAN, CORRUPTED = make_prompt_pairs([8, 6, 8])
HEADS = [hp.Site("head", 0, head=1, pos=[3, -1]), "attn_L2_H3", hp.Site("head", 2, head=0, pos=-1)]
KEPT = {("head", 0): [([3, -1], 1)], ("head", 2): [(slice(None), 3), (-1, 0)], ("mlp_out", 1): [4]}


def compute_reference_circuit_metric(model, ids, kept, kinds, fills):
    """Return the metric with all of `kinds`, except `kept`, set to their mean over `fills`."""
    reference = Reference(model.module)
    with ExitStack() as stack:
        fill_activations = {
            (kind, layer): torch.stack(
                [reference.read_activations(fill_ids, kind, layer)[0] for fill_ids in fills]
            )
            for kind in kinds
            for layer in range(4)
        }
        for site, values in fill_activations.items():

            def ablate_site(x, site=site, values=values):
                new = values.mean(0)
                for index in kept.get(site, []):
                    new[index] = x[index]
                return new

            stack.enter_context(reference.hook_site(*site, ablate_site))
        return sum_weighted_logits(reference.compute_logits(ids)[-1])


@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox"])
@pytest.mark.parametrize("mlps", [[], [hp.Site("mlp_out", 1, pos=4)]])
def test_nodes_outside_circuit_are_corrupted(family, mlps):
    model, kinds = get_shared_model(family), ["head", *["mlp_out"] * len(mlps)]
    result = hp.faithfulness(
        model, CLEAN, CORRUPTED, sum_weighted_logits, HEADS + mlps, rung="tokens"
    )
    for actual, kept in ((result.circuit, KEPT), (result.corrupted, {})):
        pairs = zip(CLEAN, CORRUPTED, strict=True)
        assert_close(
            actual.values,
            [compute_reference_circuit_metric(model, a, kept, kinds, [b]) for a, b in pairs],
            SCALE,
        )
    assert result.to_frame()["nodes"].item() == 3 + len(mlps)


@pytest.mark.filterwarnings("ignore:For 1 example")
@pytest.mark.parametrize("reference", [None, make_prompt_pairs([6, 8, 7, 6, 8], seed=3)[0]])
def test_mean_ablation_averages_over_same_length_prompts(reference):
    model = get_shared_model("gpt2")
    task = model, CLEAN, CORRUPTED, sum_weighted_logits, HEADS
    result = hp.faithfulness(*task, fill="mean", reference=reference)
    same_length_prompts = (
        [fill_ids for fill_ids in reference or CORRUPTED if len(fill_ids) == len(ids)]
        for ids in CLEAN
    )
    expected = [
        compute_reference_circuit_metric(model, a, KEPT, ["head"], b)
        for a, b in zip(CLEAN, same_length_prompts, strict=True)
    ]
    assert_close(result.circuit.values, expected, SCALE)


def test_find_circuit_faithfulness_keeps_only_top_components():
    task = get_shared_model("gpt2"), CLEAN, CORRUPTED, sum_weighted_logits
    circuit = hp.find_circuit(*task, top_k=20, random_sets=1)
    top = circuit.nodes[:10]
    assert any(name.startswith("mlp") for name in top)
    expected = hp.faithfulness(*task, top).recovery.values
    assert_close(circuit.validation["faithfulness"][10], expected, 10)
    np.testing.assert_allclose(circuit.validation["faithfulness"][20], 1, atol=1e-3)


@pytest.mark.parametrize(
    ("nodes", "options", "message"),
    [
        (["resid_post_L1"], {}, "A node is a head, a token mixer or an MLP"),
        (["mlp_L0", ("input", "mlp_L0")], {}, "either edges or sites"),
        (HEADS, {"reference": CLEAN}, "with fill='mean'"),
        (HEADS, {"fill": "mean", "reference": CLEAN[:1]}, "a prompt of 6 tokens"),
        (HEADS, {"sizes": [1]}, "give EdgeScores"),
    ],
)
def test_invalid_node_arguments_raise(nodes, options, message):
    with pytest.raises(hp.HookpatchError, match=message):
        hp.faithfulness(
            get_shared_model("gpt2"), CLEAN, CORRUPTED, sum_weighted_logits, nodes, **options
        )


def test_degenerate_mean_ablation_warns_or_raises():
    model = get_shared_model("gpt2")
    with pytest.warns(hp.HookpatchWarning, match="For 1 example, no other prompt has the same"):
        hp.faithfulness(model, CLEAN, CORRUPTED, sum_weighted_logits, {"attn_L2_H3"}, fill="mean")
    swapped = [CORRUPTED[1], CORRUPTED[0], CORRUPTED[2]]
    with pytest.raises(hp.InputError, match="Some pairs differ in length"):
        hp.faithfulness(
            model, CLEAN, swapped, sum_weighted_logits, HEADS, fill="mean", align="ends"
        )
