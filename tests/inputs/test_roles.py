"""The default position columns (roles) for examples whose tokens are not aligned."""

import pytest
import torch

import hookpatch as hp

from references.hooks import Reference
from support.cases import SCALE, assert_close, sum_weighted_logits
from support.models import get_shared_model

CLEAN = [[5, 6, 7, 8, 9, 10], [5, 6, 11, 7, 8, 9, 12, 10]]
CORRUPTED = [[5, 6, 20, 8, 9, 10], [5, 6, 11, 20, 8, 9, 12, 10]]
ROLES = {
    "first": ([0], [0]),
    "before": ([1], [1, 2]),
    "changed": ([2], [3]),
    "next": ([3], [4]),
    "after": ([4], [5, 6]),
    "last": ([5], [7]),
}


def get_position_columns(*sides, **options):
    call = hp.patch_sweep if len(sides) > 1 else hp.ablation_sweep
    return (
        call(get_shared_model("gpt2"), *sides, sum_weighted_logits, layers=0, **options)
        .effect["pos"]
        .values.tolist()
    )


def test_role_column_patches_all_its_positions():
    model = get_shared_model("gpt2")
    result = hp.patch_sweep(model, CLEAN, CORRUPTED, sum_weighted_logits, layers=2)
    assert result.effect["pos"].values.tolist() == list(ROLES)
    for role, positions in ROLES.items():
        for i, example_positions in enumerate(positions):
            cell = [("resid_pre", 2, None, example_positions)]
            logits = Reference(model.module).run_patched(CORRUPTED[i], CLEAN[i], cell)
            assert_close(
                result.patched.sel(pos=role).values[i, 0], sum_weighted_logits(logits[-1]), SCALE
            )


@pytest.mark.parametrize(
    ("sides", "expected"),
    [
        (([[5, 6, 7], [8, 6, 7]], [[5, 9, 7], [8, 9, 7]]), [0, 1, 2]),
        (([[5, 6, 7], [8, 6, 7]], [[5, 9, 7], [9, 6, 7]]), ["first", "changed", "next", "last"]),
        (([[5, 6, 7], [8, 9, 7]],), [0, 1, 2]),
        (([[5, 6, 7], [8, 7]],), ["first", "middle", "last"]),
    ],
)
def test_columns_are_indices_only_when_examples_align(sides, expected):
    assert get_position_columns(*sides) == expected


def test_slice_position_selects_index_columns():
    assert get_position_columns(CLEAN, CORRUPTED, pos=slice(None)) == list(range(8))


def test_inserted_token_marks_next_token_as_changed():
    sides = [[5, 6, 7, 8], [5, 7, 8]], [[5, 6, 9, 7, 8], [5, 9, 7, 8]]
    assert get_position_columns(*sides, align="ends") == ["first", "before", "changed", "last"]


def test_mean_and_tensor_fills_apply_per_role():
    model, values = get_shared_model("gpt2"), torch.arange(2 * 8 * 64.0).sin().view(2, 8, 64)
    reference, site = Reference(model.module), hp.Site("resid_pre", 2)
    last_activations = torch.stack(
        [reference.read_activations(ids, "resid_pre", 2)[0][-1] for ids in CLEAN]
    )
    for fill, last in (("mean", last_activations.mean(0)), (values, values[0, 5])):
        result = hp.ablation_sweep(model, CLEAN, sum_weighted_logits, fill=fill, site=site)
        logits = reference.run_patched(CLEAN[0], last.expand_as, [("resid_pre", 2, None, [5])])
        assert_close(
            result.patched.sel(pos="last").values[0, 0], sum_weighted_logits(logits[-1]), SCALE
        )


def test_first_layer_effect_is_only_at_changed_position(gpt2):
    pairs = hp.read_pairs()
    for result, changed in (
        (hp.patch_sweep(gpt2, pairs, layers=0), "S2"),
        (hp.patch_sweep(gpt2, pairs.clean, pairs.corrupted, layers=0), "changed"),
    ):
        assert (result.effect.drop_sel(pos=changed) == 0).all()
        assert_close(result.patched.sel(pos=changed).values[:, 0], result.clean.values, 100)
