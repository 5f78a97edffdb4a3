"""`Site` has value semantics."""

import copy

import pytest

import hookpatch as hp
from hookpatch.hooks.paths import parse_site


def test_sites_are_hashable_comparable_and_validated():
    site = hp.Site("head", 3, head=[1, 2], pos=slice(1, 4))
    assert {site: 1}[copy.deepcopy(site)] == 1
    assert hp.Site("mlp_out", 0, pos="x") == hp.Site("mlp_out", 0, pos=hp.Span("x"))
    assert [hp.Site("head", 5, head=5).name, hp.Site("mlp_out", 0).name] == ["attn_L5_H5", "mlp_L0"]
    with pytest.raises(hp.SiteError, match="head= does not apply"):
        hp.Site("resid_pre", 0, head=0)


@pytest.mark.parametrize("name", ["resid_pre_L1@last", "mlp_L0_F12", "pattern_L1_H0 key=first"])
def test_site_name_with_result_label_is_rejected_with_explanation(name):
    with pytest.raises(hp.SiteError, match="a label that only its result defines"):
        parse_site(name, {})
