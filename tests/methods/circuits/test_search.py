"""The search for a small circuit."""

import pytest

import hookpatch as hp
from hookpatch.methods.circuits import scoring
from hookpatch.methods.circuits.evaluation import CircuitRunner

from support.cases import assert_close, make_prompt_pairs
from support.models import get_shared_model


def test_search_finds_pruned_circuit_that_meets_recovery_target():
    model, (clean, corrupted) = get_shared_model("gpt2"), make_prompt_pairs([6] * 6)
    result = hp.smallest_circuit(model, clean, corrupted, hp.kl_divergence(), recovery=0.5)
    assert result.searched.recovery >= 0.5 - 1e-4 and 0 < len(result.edges) < result.unpruned
    all_pairs_result = hp.faithfulness(
        model, clean, corrupted, hp.kl_divergence(), list(result.edges)
    )
    for part in (result.searched.circuit, result.held_out.circuit):
        assert_close(part.values, all_pairs_result.circuit.sel(example=part["example"]).values, 1)
    assert not set(result.searched.circuit["example"].values) & set(part["example"].values)


@pytest.mark.slow
def test_search_uses_learned_ranking_when_it_needs_fewer_edges(monkeypatch):
    monkeypatch.setitem(scoring._DEFAULT_STEPS, "learned", 40)
    task = get_shared_model("llama"), *make_prompt_pairs([6] * 32), hp.kl_divergence()
    result = hp.smallest_circuit(*task, recovery=0.5)
    searched = [[side[i] for i in result.searched.clean["example"].values] for side in task[1:3]]
    eap_ig = hp.score_edges(task[0], *searched, task[3], method="eap-ig")
    assert "learned" in result.edges.scores.heading
    assert result.unpruned < hp.smallest_circuit(*task, recovery=0.5, scores=eap_ig).unpruned


def test_search_resumes_from_checkpoint(tmp_path, monkeypatch):
    task, scores, runs = (
        (get_shared_model("gpt2"), *make_prompt_pairs([6] * 4), hp.kl_divergence()),
        CircuitRunner.score_circuit,
        [],
    )

    def count_or_interrupt(runner, kept):
        runs.append(kept)
        if len(runs) == stop:
            raise KeyboardInterrupt
        return scores(runner, kept)

    monkeypatch.setattr(CircuitRunner, "score_circuit", count_or_interrupt)
    stop = None
    expected = hp.smallest_circuit(*task, recovery=0.5)
    full_run_count, stop = len(runs), 2 * len(runs) - 10
    with pytest.raises(KeyboardInterrupt):
        hp.smallest_circuit(*task, recovery=0.5, checkpoint=tmp_path)
    assert list(hp.smallest_circuit(*task, recovery=0.5, checkpoint=tmp_path).edges) == list(
        expected.edges
    )
    assert len(runs) - stop < full_run_count / 2
