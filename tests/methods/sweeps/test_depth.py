"""Sweeps of models that are not transformers."""

import pytest
import torch
import xarray as xr

import hookpatch as hp
from hookpatch import toy

from support.cases import assert_close

X = toy.xor_task(256, seed=99)[0]


@pytest.mark.parametrize("rung", ["layers", "stacked", "plain"])
def test_generic_module_is_swept_in_execution_order(rung):
    net, corrupted = toy.train(steps=20), toy.corrupt(X)
    result = hp.patch_sweep(net, X, corrupted, hp.logit(1), rung=rung)
    names = ["input", *(f"main.{i}" for i in range(6)), "main", "skip", "concat", "hidden.0"]
    assert result.patched["site"].values.tolist()[:11] == names and result.rung == rung
    expected = net.logits(net.hidden(torch.cat([net.main(X), corrupted], 1)))[:, 1].detach()
    assert_close(result.patched.sel(site="main.3").values, expected, 1)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.slow
def test_layer_trace_identifies_known_causal_branch(frozen):
    nets = [toy.train(freeze_main=frozen, seed=seed) for seed in range(5)]
    traces = [hp.layer_trace(net, X, toy.corrupt(X)) for net in nets]
    recovery = xr.concat([trace.sweep.recovery for trace in traces], "seed").mean("seed")
    assert float(recovery.sel(site="main.0")) == pytest.approx(0.01 if frozen else 0.98, abs=0.03)
    assert float(recovery.sel(site="skip")) == pytest.approx(0.99 if frozen else 0.02, abs=0.03)
    assert float(recovery.sel(site="concat")) == pytest.approx(1, abs=1e-6)
    for net, trace in zip(nets, traces, strict=True):
        assert trace.checks_passed and all(p.grad is None for p in net.parameters())
        assert (trace.verdict, trace.flip_layer) == (
            ("late", "skip") if frozen else ("early", "main.0")
        )
        assert_close(trace.sweep.clean.values, net.compute_logits(X).amax(1).detach(), 1)
        assert f"Peak layer: {trace.peak_layer}" in str(trace)


def test_layer_trace_reports_shared_effect_as_distributed():
    net = toy.BranchedMLP()
    with torch.no_grad():  # Both branches pass x0 through, so they contribute equally.
        for layer in (*net.main[::2], net.hidden[0], net.logits):
            layer.weight.zero_()[0, 0], layer.bias[:] = 1, 0
        net.hidden[0].weight[0, 12] = 1
    trace = hp.layer_trace(net, X.abs(), X.abs() / 2, target=0)
    assert float(trace.sweep.recovery.sel(site="skip")) == pytest.approx(0.5)
    assert (trace.verdict, trace.peak_layer, trace.flip_layer) == ("distributed", "concat", None)


def test_layer_trace_without_corruption_warns_once_and_reports_raw_effects():
    with pytest.warns(hp.HookpatchWarning, match="no gap") as caught:
        trace = hp.layer_trace(toy.BranchedMLP(), X, X)
        assert "+0.000" in str(trace)
    assert len(caught) == 1 and (trace.sweep.effect == 0).all() and trace.checks_passed
    assert trace.verdict is trace.peak_layer is trace.flip_layer is None
