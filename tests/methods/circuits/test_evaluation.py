"""Running a model with only a subset of its edges."""

import copy
import json

import numpy as np
import pytest

import hookpatch as hp

from references.edges import EdgeReference
from references.hooks import Reference, hook_output
from support.cases import assert_close, make_prompt_pairs, sum_weighted_logits
from support.models import get_shared_model
from support.zoo import build_tiny_model

FAMILIES = ["gpt2", "gpt_neox", "llama", "gemma2", "olmo2"]
DATASET = make_prompt_pairs([8, 6])


@pytest.mark.parametrize("rung", ["tokens", "plain"])
@pytest.mark.parametrize("family", FAMILIES)
def test_circuit_faithfulness_matches_reference(family, rung):
    model = get_shared_model(family)
    all_edges = list(
        hp.score_edges(model, *DATASET, sum_weighted_logits, method="eap")
        .to_frame()
        .iloc[:, :3]
        .itertuples(index=False)
    )
    for kept in (all_edges[:40], all_edges[::2], all_edges[:-1], []):
        result, ablated = (
            hp.faithfulness(model, *DATASET, sum_weighted_logits, kept, rung=rung),
            set(all_edges) - set(kept),
        )
        expected = [
            sum_weighted_logits(EdgeReference(model.module).ablate_edges(*pair, ablated))
            for pair in zip(*DATASET, strict=True)
        ]
        assert_close(result.circuit.values, expected, 10)
    assert_close(result.circuit.values, result.corrupted.values, 10)


def test_mean_ablation_outside_circuit_matches_reference():
    model, (clean, corrupted) = get_shared_model("gemma2"), make_prompt_pairs([6, 6, 6])
    scores, edges = (
        hp.score_edges(model, clean, corrupted, sum_weighted_logits, method="eap"),
        EdgeReference(model.module),
    )
    result = hp.faithfulness(
        model, clean, corrupted, sum_weighted_logits, scores.select(100), fill="mean"
    )
    terms = [edges.run(ids)[1] for ids in corrupted]
    means = {name: sum(example_terms[name] for example_terms in terms) / 3 for name in terms[0]}
    ablated = set(scores.select(len(scores))) - set(scores.select(100))
    assert_close(
        result.circuit.values,
        [sum_weighted_logits(edges.run(ids, ablated, means)[0][-1]) for ids in clean],
        10,
    )


@pytest.fixture(scope="module")
def scores():
    return hp.score_edges(get_shared_model("llama"), *DATASET, hp.kl_divergence(), method="eap-ig")


def ungroup_kv_heads(module):
    """Return an equivalent Llama with one key-value head for each query head."""
    weights = {
        name: w.unflatten(0, (2, -1)).repeat_interleave(2, 0).flatten(0, 1)
        if name.endswith(("k_proj.weight", "v_proj.weight"))
        else w
        for name, w in module.state_dict().items()
    }
    ungrouped = build_tiny_model("llama", num_key_value_heads=4)
    ungrouped.load_state_dict(weights)
    return ungrouped


def test_mib_curve_uses_ungrouped_pruned_edges(scores, tmp_path):
    task = get_shared_model("llama"), *DATASET, hp.kl_divergence()
    curve = hp.faithfulness(*task, scores)
    fractions = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1]
    # Files that MIB writes do not record the number of key-value heads.
    scores.to_mib(tmp_path / "mib.json")
    written = json.loads((tmp_path / "mib.json").read_text())
    del written["cfg"]["n_key_value_heads"]
    (tmp_path / "mib.json").write_text(json.dumps(written))
    mib_scores, recoveries = hp.load(tmp_path / "mib.json"), {}
    assert hp.faithfulness(*task, mib_scores).cpr == pytest.approx(curve.cpr, abs=1e-4)
    ungrouped_task = hp.wrap(ungroup_kv_heads(task[0].module)), *task[1:]
    for rank in ("absolute", "signed"):
        circuits = (
            mib_scores.select(int(s * len(written["edges"])), rank).pruned() for s in fractions
        )
        recoveries[rank] = np.array(
            [hp.faithfulness(*ungrouped_task, edges).recovery for edges in circuits]
        )
    np.testing.assert_allclose(curve.recovery, recoveries["absolute"], atol=1e-4)
    area = lambda y: sum(np.diff(fractions) * (y[1:] + y[:-1]) / 2)  # noqa: E731
    assert (curve.cpr, curve.cmd) == pytest.approx(
        (area(recoveries["signed"]), area(abs(1 - recoveries["absolute"]))), abs=1e-4
    )
    assert hp.faithfulness(*task, scores, [5, 0.5]).recovery["size"].values.tolist() == [
        5,
        len(scores) // 2,
    ]
    curve.plot().savefig(tmp_path / "curve.png")
    curve.save(tmp_path / "curve")
    assert str(hp.load(tmp_path / "curve")) == str(curve)


@pytest.mark.parametrize("corrupted", ["I ate the", "I never ate the"])
def test_empty_circuit_equals_corrupted_run_with_multi_token_answer(text_model, corrupted):
    result = hp.faithfulness(
        text_model, "I saw the", corrupted, hp.logprob(" Eiffel Tower"), [], align="ends"
    )
    assert_close(result.circuit.values, result.corrupted.values, 1)


def test_lora_edge_faithfulness_matches_merged_weights():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(build_tiny_model("llama"), config).eval()
    merged = copy.deepcopy(adapted).merge_and_unload()
    scores = hp.score_edges(merged, *DATASET, sum_weighted_logits, method="eap")
    actual, expected = (
        hp.faithfulness(m, *DATASET, sum_weighted_logits, scores, [0, 50])
        for m in (adapted, merged)
    )
    assert_close(actual.circuit.values, expected.circuit.values, 10)


@pytest.mark.parametrize("part", "qkv")
def test_qkv_edges_are_distinguished_without_attention_interface(part):
    module, (clean, corrupted), recorded = (
        get_shared_model("gpt_neo").module,
        make_prompt_pairs([8]),
        [],
    )
    frame = hp.score_edges(module, clean, corrupted, sum_weighted_logits, method="eap").to_frame()
    ablated = frame["target"].str.startswith("attn_L1_") & (frame["input"] == part)
    projection = module.get_submodule(f"transformer.h.1.attn.attention.{part}_proj")
    with hook_output(projection, lambda x: recorded.append(x) or recorded[0]):
        _, expected = (Reference(module).compute_logits(ids[0]) for ids in (corrupted, clean))
    result = hp.faithfulness(module, clean, corrupted, sum_weighted_logits, frame[~ablated])
    assert_close(result.circuit.values[0], sum_weighted_logits(expected[-1]), 10)
