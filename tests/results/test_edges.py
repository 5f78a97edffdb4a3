"""Edge sets, their plots and their files."""

import json

import numpy as np
import pytest

import hookpatch as hp
from hookpatch.results.circuit_graph import CircuitGraph

from support.cases import make_prompt_pairs, sum_weighted_logits
from support.models import get_shared_model
from support.pictures import count_overlapping_labels

DATASET = make_prompt_pairs([8, 6])


@pytest.fixture(scope="module")
def scores():
    return hp.score_edges(get_shared_model("llama"), *DATASET, hp.kl_divergence(), method="eap-ig")


def test_gpt2_graph_has_32491_edges_and_prunes_dangling_edges():
    wiring = CircuitGraph(12, 12, 12, False, 768)
    assert wiring.valid_edge_mask.sum() == 32_491
    path = [("input", "attn_L0_H1", "v"), ("attn_L0_H1", "mlp_L0"), ("mlp_L0", "logits")]
    dangling = [("input", "mlp_L3"), ("mlp_L5", "logits"), ("attn_L0_H2", "mlp_L0")]
    assert (
        wiring.prune_dangling_edges(wiring.build_edge_mask(path + dangling))
        == wiring.build_edge_mask(path)
    ).all()
    with pytest.raises(hp.InputError, match="not an edge of this model"):
        wiring.build_edge_mask([("mlp_L3", "mlp_L1")])


def test_edge_set_round_trips_through_safetensors_and_mib_json(scores, tmp_path):
    circuit = scores.select(30)
    circuit.save(tmp_path / "a.safetensors")
    circuit.to_mib(tmp_path / "a.json")
    for name in ("a.safetensors", "a.json"):
        loaded = hp.load(tmp_path / name)
        np.testing.assert_allclose(loaded.values, scores.values)
        assert list(loaded.circuit) == list(circuit)
    written = json.loads((tmp_path / "a.json").read_text())
    shared = (
        scores.to_frame().set_index(["source", "target", "input"]).loc["mlp_L0", "attn_L2_KV1", "v"]
    )
    assert written["edges"]["m0->a2.h3<v>"]["score"] == pytest.approx(shared["score"] / 2)
    written["edges"]["m3->m1"] = {"score": 1}
    (tmp_path / "a.json").write_text(json.dumps(written))
    with pytest.raises(hp.InputError, match="'m3->m1' is not an edge"):
        hp.load(tmp_path / "a.json")
    with pytest.raises(hp.InputError, match="These edges are of a model"):
        hp.faithfulness(get_shared_model("gpt2"), *DATASET, sum_weighted_logits, circuit)


@pytest.mark.parametrize("k", [30, 200])
def test_edge_plot_has_no_overlapping_labels(scores, k):
    circuit = scores.select(k)
    assert circuit.graph.number_of_edges() == k and count_overlapping_labels(circuit.plot()) == 0


def test_ungrouped_qwen_graph_matches_mib_edge_count():
    assert CircuitGraph(24, 14, 2, False, 896).ungrouped.valid_edge_mask.sum() == 179_749
