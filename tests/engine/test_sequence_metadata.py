"""The index arithmetic of the packed executor, against tables that are worked out by hand."""

import numpy as np
import pytest

from hookpatch.engine.executors.packed.metadata import SequenceMetadata

STARTS, ENDS, LENGTH = np.array([0, 2, 3]), np.array([4, 3, 5]), 5


def build_metadata(**options):
    return SequenceMetadata(np.arange(3), STARTS, ENDS, LENGTH, **options)


def test_new_tokens_are_packed_in_row_major_order():
    metadata = build_metadata()
    assert metadata.row.tolist() == [0, 0, 0, 0, 1, 2, 2]
    assert metadata.pos.tolist() == [0, 1, 2, 3, 2, 3, 4]
    assert metadata.row_offsets.tolist() == [0, 4, 5, 7]
    assert metadata.token_indices.tolist() == [
        [0, 1, 2, 3, -1],
        [-1, -1, 4, -1, -1],
        [-1, -1, -1, 5, 6],
    ]


def test_row_inherits_prefix_slots_from_previous_row():
    assert build_metadata().kv_slots.tolist() == [
        [0, 1, 2, 3, -1],
        [0, 1, 4, -1, -1],
        [0, 1, 4, 5, 6],
    ]


def test_new_slots_follow_stored_slots_and_prefixes_use_inherited_slots():
    inherited_slots = np.array([[0, 1, 2, 3, -1], [4, 5, 6, -1, -1], [7, 8, 9, 10, 11]])
    metadata = build_metadata(stored_slot_count=12, inherited_slots=inherited_slots)
    assert metadata.kv_slots.tolist() == [
        [12, 13, 14, 15, -1],
        [4, 5, 16, -1, -1],
        [7, 8, 9, 17, 18],
    ]


@pytest.mark.parametrize(("stage", "expected"), [(0, 0), (1, 5), (3, 5), (4, 7), (9, 7)])
def test_token_count_includes_rows_up_to_stage(stage, expected):
    metadata = build_metadata(stages=np.array([1, 1, 4]))
    assert metadata.count_tokens_through_stage(stage) == expected
