"""Edge scores, exact and estimated."""

import numpy as np
import pytest
import torch

import hookpatch as hp

from references.edges import EdgeReference
from references.hooks import estimate_derivative
from support.cases import assert_close, make_prompt_pairs, sum_weighted_logits
from support.models import get_shared_model
from support.zoo import build_tiny_model

FAMILIES = ["gpt2", "gpt_neox", "llama", "gemma2", "olmo2"]
DATASET = make_prompt_pairs([8, 6])


def sample_edges(scores, count=12):
    frame = scores.to_frame()
    return frame.groupby("input").head(2).merge(frame.sample(count, random_state=0), how="outer")


@pytest.mark.parametrize("rung", ["tokens", "plain"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_exact_edge_scores_match_reference(family, rung):
    module = build_tiny_model(
        family,
        **{"n_layer" if family == "gpt2" else "num_hidden_layers": 2},
        **({"layer_types": ["sliding_attention", "full_attention"]} if family == "gemma2" else {}),
    )
    scores, edges = (
        hp.score_edges(module, *DATASET, sum_weighted_logits, method="exact", rung=rung),
        EdgeReference(module),
    )
    assert scores.about["rung"] == rung
    for *edge, score, _ in sample_edges(scores).itertuples(index=False):
        metric_drops = [
            sum_weighted_logits(edges.ablate_edges(*pair, []))
            - sum_weighted_logits(edges.ablate_edges(*pair, [edge]))
            for pair in zip(*DATASET, strict=True)
        ]
        assert_close(score, np.mean(metric_drops), 10)


@pytest.mark.parametrize("family", FAMILIES)
def test_eap_matches_finite_differences(family):
    module = get_shared_model(family).module
    scores, edges = (
        hp.score_edges(module, *DATASET, sum_weighted_logits, method="eap"),
        EdgeReference(build_tiny_model(family).double()),
    )
    for *edge, score, _ in sample_edges(scores, 4).itertuples(index=False):
        slopes = [
            estimate_derivative(
                lambda t, pair=pair, edge=edge: sum_weighted_logits(
                    edges.ablate_edges(*pair, [edge], t)
                )
            )
            for pair in zip(*DATASET, strict=True)
        ]
        assert score == pytest.approx(-np.mean(slopes), rel=1e-2, abs=1e-3)


@pytest.mark.parametrize("rung", ["tokens", "plain"])
def test_per_position_scores_sum_to_edge_score(rung, tmp_path):
    edges, pos = EdgeReference(build_tiny_model("llama")), {"last": -1, "middle": slice(3, 5)}
    scores = hp.score_edges(
        get_shared_model("llama"), *DATASET, sum_weighted_logits, method="eap", pos=pos, rung=rung
    )
    frame, labels = scores.to_frame(), ["@last", "@middle", "@elsewhere"]
    np.testing.assert_allclose(frame[labels].sum(axis=1), frame["score"], atol=1e-4)
    assert set(frame["pos"][frame["target"] == "logits"]) == {"last"}
    ungrouped = scores.ungrouped().to_frame()
    np.testing.assert_allclose(ungrouped[labels].sum(axis=1), ungrouped["score"], atol=1e-4)
    overlapping = {"last": -1, "rest": slice(2, None)}
    with pytest.raises(hp.InputError, match="'last' and 'rest' share a token"):
        hp.score_edges(
            get_shared_model("llama"), *DATASET, sum_weighted_logits, method="eap", pos=overlapping
        )

    def compute_metric_drop(clean, corrupted, edge):
        fractions, outside = torch.zeros(len(clean), 1, requires_grad=True), edges.run(corrupted)[1]
        logits = edges.run(clean, {edge: fractions}, outside, gradients=True)[0][-1]
        return -torch.autograd.grad(sum_weighted_logits(logits), fractions)[0][[3, 4]].sum()

    for _, row in frame[frame["pos"] == "middle"].groupby("input").head(1).iterrows():
        metric_drops = [
            compute_metric_drop(*pair, tuple(row.iloc[:3])) for pair in zip(*DATASET, strict=True)
        ]
        assert_close(row["@middle"], np.mean(metric_drops), 10)
    scores.save(tmp_path / "scores")
    assert hp.load(tmp_path / "scores").to_frame().equals(frame)
    assert {at for *_, at in scores.select(20).graph.edges(data="pos")} == set(frame["pos"][:20])


@pytest.mark.parametrize("metric", [sum_weighted_logits, hp.kl_divergence()])
@pytest.mark.slow
def test_eap_ig_input_edge_scores_sum_to_total_effect(metric):
    frame = hp.score_edges(
        get_shared_model("llama"), *DATASET, metric, method="eap-ig", steps=256
    ).to_frame()
    gap = float(
        hp.patch_sweep(get_shared_model("llama"), *DATASET, metric, site="embed").gap.mean()
    )
    expected = gap if metric is sum_weighted_logits else -gap
    assert frame[frame["source"] == "input"]["score"].sum() == pytest.approx(expected, rel=0.02)


def test_scores_are_batch_independent_and_verify_fills_exact_column():
    model = get_shared_model("llama")
    batched = hp.score_edges(model, *DATASET, sum_weighted_logits, method="eap-ig", verify=5)
    unbatched = [
        hp.score_edges(model, [a], [b], sum_weighted_logits, method="eap-ig").values
        for a, b in zip(*DATASET, strict=True)
    ]
    np.testing.assert_allclose(batched.values, np.mean(unbatched, 0), atol=1e-4)
    frame = batched.to_frame()
    assert frame["exact"].notna().tolist() == [True] * 5 + [False] * (len(frame) - 5)
    cut = hp.faithfulness(model, *DATASET, sum_weighted_logits, frame[1:])
    assert_close(frame["exact"][0], float((cut.clean - cut.circuit).mean()), 10)


@pytest.mark.parametrize(
    ("family", "reason"),
    [("bert", "post-norm"), ("mamba", "not one attention"), ("deepseek_v3", "own part")],
)
def test_models_without_edge_decomposition_are_rejected(family, reason):
    with pytest.raises(hp.SiteError, match=f"Edges are refused.*{reason}"):
        hp.score_edges(build_tiny_model(family), *DATASET, method="eap")
