"""Circuits of heads and MLPs."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
import torch

import hookpatch as hp
from hookpatch.results.circuit import parse_component_name

from references.edges import patch_paths
from references.hooks import Reference
from support.cases import assert_close, make_prompt_pairs, sum_weighted_logits
from support.models import get_shared_model
from support.pictures import count_overlapping_labels
from support.zoo import build_tiny_model

DATASET = make_prompt_pairs([9, 8, 9, 7])


def make_reference_site(name):
    parts = parse_component_name(name)
    return "head" if "head" in parts else "mlp_out", parts["layer"], parts.get("head"), None


@pytest.fixture(scope="module", params=["llama", "gpt_neox"])
def found(request):
    model = get_shared_model(request.param)
    return Reference(model.module), hp.find_circuit(
        model, *DATASET, sum_weighted_logits, top_k=6, edge_threshold=0.01
    )


def score_each_pair(function):
    return np.array(
        [sum_weighted_logits(function(*pair)[-1]) for pair in zip(*DATASET, strict=True)]
    )


def test_component_ranking_and_stability_match_reference(found):
    reference, circuit = found
    names, base = (
        circuit.stability.index,
        score_each_pair(lambda clean, corrupted: reference.compute_logits(corrupted)),
    )
    effects = pd.DataFrame(
        {
            n: score_each_pair(
                lambda a, b, n=n: reference.run_patched(b, a, [make_reference_site(n)])
            )
            - base
            for n in names
        }
    )
    assert len(names) == 20 and circuit.nodes == effects.abs().mean().nlargest(6).index.tolist()
    assert_close(
        circuit.stability[["mean", "std"]].values.T.copy(),
        np.stack([effects.mean(), effects.std()]),
        10,
    )
    in_top = sum(row.abs().rank(ascending=False) <= 10 for _, row in effects.iterrows())
    assert circuit.stability["in_top_10"].tolist() == in_top.tolist()


@pytest.mark.slow
def test_edges_match_reference_path_patching(found):
    reference, circuit = found
    base, expected = (
        score_each_pair(lambda clean, corrupted: reference.compute_logits(corrupted)),
        {},
    )
    for source, target in itertools.product(circuit.nodes, [*circuit.nodes, "logits"]):
        receivers = [] if target == "logits" else [make_reference_site(target)]
        effects = (
            score_each_pair(
                lambda a, b, s=source, r=receivers: patch_paths(
                    reference, b, a, make_reference_site(s), r, True
                )
            )
            - base
        )
        if abs(effects).mean() >= 0.01:
            expected[source, target] = effects.mean()
    assert set(circuit.graph.edges) == set(expected)
    assert_close(
        [circuit.graph.edges[edge]["effect"] for edge in expected], list(expected.values()), 10
    )


def test_validation_table_matches_reference(found):
    reference, circuit = found
    cell, row = [make_reference_site(name) for name in circuit.nodes[:3]], circuit.validation.loc[3]
    clean, corrupted = (
        score_each_pair(lambda a, b: reference.compute_logits(a)),
        score_each_pair(lambda a, b: reference.compute_logits(b)),
    )
    effects = score_each_pair(lambda a, b: reference.run_patched(b, a, cell)) - corrupted
    assert circuit.validation.index.tolist() == [1, 3, 5, 6]
    assert row["recovery"] == pytest.approx(effects.mean() / (clean - corrupted).mean(), abs=1e-3)
    assert row["mean_recovery"] == pytest.approx((effects / (clean - corrupted)).mean(), abs=1e-3)
    assert_close(
        row["zero_ablated"],
        score_each_pair(lambda a, b: reference.run_patched(a, torch.zeros_like, cell)).mean(),
        10,
    )
    assert_close(
        row["corrupted_ablated"],
        score_each_pair(lambda a, b: reference.run_patched(a, b, cell)).mean(),
        10,
    )
    assert row["random_zero_ablated"] != row["zero_ablated"]


def read_strict_json(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def test_saved_files_have_expected_fields_and_round_trip(found, tmp_path):
    circuit = found[1]
    circuit.save(tmp_path, dataset="mine")
    scores, flat = (
        read_strict_json(tmp_path / f"{name}.json") for name in ("scores", "all_component_scores")
    )
    assert list(flat.values()) == sorted(flat.values(), reverse=True) and len(flat) == 20
    assert (scores["dataset"], scores["example"], scores["config"]["top_k"]) == ("mine", "all", 6)
    assert scores["score_drop"] == scores["clean_logit_diff"] - scores["corrupted_logit_diff"]
    top = scores["top_k_components"]
    assert [c["raw_score"] for c in top] == list(flat.values())[:6]
    assert (top[0]["score"], top[-1]["score"], scores["edges"][0]["normalized_weight"]) == (1, 0, 1)
    assert all(("head" in c) == (c["type"] == "attn_head") for c in top)
    assert str(hp.load(tmp_path)) == str(circuit)
    hp.load(tmp_path).save(tmp_path)
    assert read_strict_json(tmp_path / "scores.json") == scores


def test_failed_save_preserves_existing_files(found, tmp_path):
    (tmp_path / "scores.json").write_text("old")
    (tmp_path / "report.html").mkdir()
    with pytest.raises(hp.InputError, match="is a directory"):
        found[1].save(tmp_path)
    assert sorted(p.name for p in tmp_path.iterdir()) == ["report.html", "scores.json"]
    assert (tmp_path / "scores.json").read_text() == "old"


def test_report_notes_ineffective_corruption_and_failed_task(text_model, tmp_path):
    prompt = "<script>alert(1)</script> $x$"
    with pytest.warns(hp.HookpatchWarning, match="no gap"):
        circuit = hp.find_circuit(text_model, prompt, prompt, hp.logit_diff(" Mary"), top_k=3)
    assert "changes nothing" in str(circuit) and "does not do this task" in str(circuit)
    circuit.save(tmp_path)
    assert read_strict_json(tmp_path / "scores.json")["validation"][0]["recovery"] is None
    page = (tmp_path / "report.html").read_text()
    assert (
        "<|script" not in page
        and "&lt;|script" in page
        and "http" not in page.replace("http-equiv", "")
    )


@pytest.mark.parametrize("k", [10, 20, 40])
def test_plot_labels_do_not_overlap(k):
    module = build_tiny_model("gpt2", n_head=16, n_layer=3)
    figure = hp.find_circuit(
        module,
        *make_prompt_pairs([6]),
        sum_weighted_logits,
        top_k=k,
        edge_threshold=0.5,
        random_sets=1,
    ).plot()
    assert len(figure.axes[0].texts) == k + 1 and count_overlapping_labels(figure) == 0
