"""`Pairs` as a value, and as an argument."""

import numpy as np
import pandas as pd
import pytest
import torch

import hookpatch as hp

PAIRS = hp.read_pairs()
RECORDS = [
    {"clean": "a b", "corrupted": "a c", "correct_idx": [3, 4], "incorrect_idx": 5, "note": "x"},
    {"clean": "d b", "corrupted": "d c", "correct_idx": 6, "incorrect_idx": 7, "note": "y"},
]


def test_pairs_are_indexed_by_list_mask_or_slice():
    for index in ([1, -1], np.isin(range(16), [1, 15]), slice(1, None, 14)):
        subset = PAIRS[index]
        assert subset.answers == [" Laura", " Karen"]
        assert subset.positions["IO"] == [hp.Span("Laura"), hp.Span("Karen")]
    assert len(PAIRS[[]]) == 0 and PAIRS[3].answers == [" Ruth"]


def test_split_partitions_pairs_deterministically():
    first, second = PAIRS.split(0.25, seed=1)
    assert (len(first), len(second)) == (4, 12)
    assert sorted(first.clean + second.clean) == sorted(PAIRS.clean)
    assert first == PAIRS.split(0.25, seed=1)[0] != PAIRS.split(0.25, seed=2)[0]
    with pytest.raises(hp.InputError, match="leaves one part empty"):
        PAIRS.split(0.01)


@pytest.mark.parametrize("form", [list, pd.DataFrame])
def test_in_memory_records_round_trip_through_file(form, tmp_path):
    hp.read_pairs(form(RECORDS)).save(tmp_path / "pairs.json")
    pairs = hp.read_pairs(tmp_path / "pairs.json")
    assert (pairs.clean, pairs.answers, pairs.foils) == (["a b", "d b"], [{3, 4}, 6], [5, 7])
    assert pairs.records[1]["note"] == "y"


def test_missing_field_or_position_error_names_record():
    with pytest.raises(hp.InputError, match=r"record 2 \(from 0\) has no 'corrupted'"):
        hp.read_pairs(pd.DataFrame([*RECORDS, {"clean": "e"}]))
    with pytest.raises(hp.InputError, match=r"record 1 \(from 0\): the position 'A' is None"):
        hp.read_pairs([RECORDS[0] | {"named_positions": {"A": 1}}, RECORDS[1]])


def test_pairs_argument_supplies_both_inputs_and_metric(text_model):
    pairs = PAIRS[:3]
    metric, vector = hp.logit_diff(pairs.answers, pairs.foils), torch.ones(64)
    explicit_arguments, heads = (
        (pairs.clean, pairs.corrupted, metric),
        {"site": "head", "layers": 1},
    )
    for call in (hp.patch_sweep, hp.attribution_sweep):
        assert call(text_model, pairs, **heads).patched.equals(
            call(text_model, *explicit_arguments, **heads).patched
        )
    ablated = hp.ablation_sweep(text_model, pairs.clean, metric, **heads)
    assert hp.ablation_sweep(text_model, pairs, **heads).patched.equals(ablated.patched)
    assert hp.score(text_model, pairs).equals(hp.score(text_model, pairs.clean, metric))
    steered = hp.steering_sweep(text_model, pairs.clean, metric, vector)
    assert hp.steering_sweep(text_model, pairs, vector=vector).patched.equals(steered.patched)
    empty_circuit = hp.faithfulness(text_model, pairs, edges=[])
    assert empty_circuit.circuit.equals(
        hp.faithfulness(text_model, *explicit_arguments, []).circuit
    )


def test_positional_metric_after_pairs_is_rejected(text_model):
    with pytest.raises(hp.InputError, match="by keyword"):
        hp.patch_sweep(text_model, PAIRS, hp.kl_divergence())


def test_single_string_as_answers_is_rejected():
    with pytest.raises(hp.InputError, match="answers must be a list"):
        hp.Pairs(PAIRS.clean[:5], PAIRS.corrupted[:5], " Mary")


def test_positions_and_lists_round_trip_through_pandas():
    assert hp.read_pairs(pd.json_normalize(PAIRS.records)).positions == PAIRS.positions
    for cell in ("['a', 'b']", np.array(["a", "b"]), {"a", "b"}):
        frame = pd.DataFrame([{"clean": "x", "corrupted": "y", "answer": cell}])
        assert hp.read_pairs(frame).answers == [{"a", "b"}]
