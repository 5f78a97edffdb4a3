"""Every executor is compared with the raw-hook reference."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hookpatch as hp
from hookpatch.adapters import kernels
from hookpatch.engine.executors.packed import baseline, forward_pass
from hookpatch.engine.executors.packed.padded_rows import PaddedRows
from hookpatch.utils import compat

from references.hooks import Reference
from support.cases import (
    RUNGS,
    SCALE,
    assert_close,
    datasets,
    families,
    make_prompt_pairs,
    sum_weighted_logits,
)
from support.models import get_shared_model
from support.zoo import build_tiny_model

members = st.tuples(
    st.sampled_from(["resid_pre", "resid_post", "attn_out", "mlp_out", "head", "neuron"]),
    st.integers(0, 3),
    st.sampled_from([None, 0, 3]),
    st.sampled_from([None, [0], [-1], [0, -1]]),
)


def make_site(kind, layer, unit, positions):
    axis = {"head": {"head": unit}, "neuron": {"neuron": unit}}.get(kind, {})
    return hp.Site(kind, layer, pos=positions, **axis)


@pytest.mark.parametrize("rung", RUNGS)
@given(
    families,
    datasets,
    st.lists(st.lists(members, min_size=1, max_size=3), min_size=1, max_size=4),
    st.booleans(),
)
def test_random_cells_match_reference(rung, family, dataset, cells, noise):
    model, (clean, corrupted) = get_shared_model(family), dataset
    cells = [[(k, n, u if k in ("head", "neuron") else None, p) for k, n, u, p in c] for c in cells]
    sites = [tuple(make_site(*member) for member in cell) for cell in cells]
    direction = "noise" if noise else "denoise"
    result = hp.patch_sweep(
        model, clean, corrupted, sum_weighted_logits, site=sites, direction=direction, rung=rung
    )
    reference, (targets, sources) = Reference(model.module), dataset[:: 1 if noise else -1]
    expected = [
        [sum_weighted_logits(reference.run_patched(target, source, cell)[-1]) for cell in cells]
        for target, source in zip(targets, sources, strict=True)
    ]
    assert result.rung == rung
    assert_close(result.patched.values, expected, SCALE)
    assert_close(
        result.clean.values,
        [sum_weighted_logits(reference.compute_logits(ids)[-1]) for ids in clean],
        SCALE,
    )


@pytest.mark.parametrize("rung", RUNGS)
@pytest.mark.parametrize("kind", ["q", "k", "v", "pattern", "head"])
@pytest.mark.slow
def test_head_sweep_by_position_matches_reference(kind, rung):
    module, (clean, corrupted) = (
        build_tiny_model("mistral", attn_implementation="eager"),
        make_prompt_pairs([7, 6]),
    )
    by = ("layer", "pos", "head")
    result = hp.patch_sweep(
        module,
        clean,
        corrupted,
        sum_weighted_logits,
        site=kind,
        by=by,
        layers=[1, 3],
        pos=slice(None),
        rung=rung,
    )
    assert result.rung == rung
    assert result.patched.shape == (2, 2, 7, 2 if kind in "kv" else 4)
    for example, layer, pos, head in np.ndindex(2, 2, 6, result.patched.shape[-1]):
        logits = Reference(module).run_patched(
            corrupted[example], clean[example], [(kind, 2 * layer + 1, head, [pos])]
        )
        assert_close(
            result.patched.values[example, layer, pos, head], sum_weighted_logits(logits[-1]), SCALE
        )
    assert result.patched[1, :, 6].isnull().all()


def test_onednn_kernel_is_used_when_faster(monkeypatch):
    module, dataset, used = build_tiny_model("gpt2", n_embd=256), make_prompt_pairs(), []
    expected = hp.patch_sweep(module, *dataset, sum_weighted_logits, site="head", rung="plain")
    linear = compat.run_onednn_linear
    monkeypatch.setattr(kernels, "measure_onednn_speedup", lambda transposed: 2.0)
    monkeypatch.setattr(
        compat, "run_onednn_linear", lambda x, *rest: used.append(x.shape[1]) or linear(x, *rest)
    )
    result = hp.patch_sweep(module, *dataset, sum_weighted_logits, site="head")
    assert result.rung == "tokens" and max(used) > 100
    assert_close(result.patched.values, expected.patched.values, abs(expected.patched).max())


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("kind", ["head", "pattern", "resid_pre"])
def test_long_sequences_match_reference(family, kind):
    """One prompt differs near its start and one later, so they take different attention paths."""
    options = {"max_position_embeddings": 1024, "sliding_window": 400}
    clean = make_prompt_pairs([700, 640])[0]
    corrupted = [
        ids.index_fill(0, torch.tensor(at), 3) for ids, at in zip(clean, (2, 380), strict=True)
    ]
    head = None if kind == "resid_pre" else 1
    cells = [hp.Site(kind, layer, head=head) for layer in (0, 2)]
    module = build_tiny_model(family, **options)
    result = hp.patch_sweep(
        module, clean, corrupted, sum_weighted_logits, site=cells, rung="tokens"
    )
    reference = Reference(build_tiny_model(family, attn_implementation="eager", **options))
    assert result.rung == "tokens"
    for i, cell in np.ndindex(2, 2):
        logits = reference.run_patched(corrupted[i], clean[i], [(kind, 2 * cell, head, None)])
        assert_close(result.patched.values[i, cell], sum_weighted_logits(logits[-1]), SCALE)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_oss"])
@pytest.mark.parametrize("kind", ["head", "k", "pattern", "resid_pre"])
def test_padded_rows_layout_matches_reference_executor(family, kind, monkeypatch):
    """Accelerators use this attention layout for sequences whose tokens are mostly recomputed."""
    for module in (baseline, forward_pass):
        monkeypatch.setattr(module, "choose_attention_layout", lambda p, _, i: PaddedRows(p, i))
    actual, expected = (
        hp.patch_sweep(
            get_shared_model(family),
            *make_prompt_pairs(),
            sum_weighted_logits,
            site=kind,
            rung=rung,
        )
        for rung in ("tokens", "plain")
    )
    assert actual.rung == "tokens"
    assert_close(actual.patched.fillna(0).values, expected.patched.fillna(0).values, SCALE)
