"""Attribution patching, compared with finite differences."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
from torch import nn

import hookpatch as hp
from hookpatch import toy

from references.hooks import Reference, estimate_derivative
from support.cases import assert_close, make_prompt_pairs, sum_weighted_logits
from support.models import get_shared_model, snapshot_state
from support.zoo import build_tiny_model

DATASET = make_prompt_pairs([8, 6])


@pytest.mark.parametrize("rung", ["tokens", "layers", "plain"])
@pytest.mark.parametrize(
    "kind",
    [
        "embed",
        "resid_pre",
        "resid_post",
        "attn_out",
        "mlp_out",
        "neuron",
        "head",
        "q",
        "k",
        "v",
        "pattern",
    ],
)
def test_attribution_matches_finite_differences(kind, rung):
    module, (clean, corrupted) = (
        build_tiny_model("gpt2", attn_implementation="eager").double(),
        DATASET,
    )
    axis = (
        "neuron"
        if kind == "neuron"
        else "head"
        if kind in ("head", "q", "k", "v", "pattern")
        else None
    )
    layer, unit = None if kind == "embed" else 1, axis and 2
    site = hp.Site(kind, layer, **{axis: unit} if axis else {})
    result = hp.attribution_sweep(
        module,
        clean,
        corrupted,
        sum_weighted_logits,
        site=site,
        by="pos",
        pos=slice(None),
        rung=rung,
    )
    reference = Reference(module)
    [source] = reference.read_activations(clean[1], kind, layer)
    expected = estimate_derivative(
        lambda t: sum_weighted_logits(
            reference.run_patched(
                corrupted[1], lambda x: x.lerp(source, t), [(kind, layer, unit, [4])]
            )[-1]
        ),
        1e-3,
    )
    assert float(result.effect[1, 4]) == pytest.approx(expected, rel=1e-3) and expected
    assert (result.effect[:, :3] == 0).all()


def test_head_out_attribution_matches_head_attribution():
    model = get_shared_model("gptj")
    head, head_out = (
        hp.attribution_sweep(model, *DATASET, sum_weighted_logits, site=kind)
        for kind in ("head", "head_out")
    )
    assert_close(head_out.effect.values, head.effect.values, 10)


@pytest.mark.parametrize("metric", [sum_weighted_logits, hp.kl_divergence(), hp.prob({5, 6})])
@pytest.mark.slow
def test_integrated_gradients_sum_to_total_gap(metric):
    result = hp.attribution_sweep(
        get_shared_model("gpt2"), *DATASET, metric, site="embed", by=(), steps=64, direction="noise"
    )
    np.testing.assert_allclose(
        result.patched, result.corrupted, atol=0.01 * float(abs(result.gap).max())
    )
    stream = hp.attribution_sweep(
        get_shared_model("gpt2"),
        *DATASET,
        metric,
        layers=0,
        by="layer",
        steps=64,
        direction="noise",
    )
    np.testing.assert_allclose(stream.patched[:, 0], result.patched, rtol=1e-3)


def test_attribution_supports_non_transformer_module():
    net, x = toy.train(steps=50), toy.xor_task(16)[0]
    result = hp.attribution_sweep(
        net, x, toy.corrupt(x), hp.logit(1), site=["hidden", "logits"], steps=2
    )
    assert_close(result.recovery.values, [1, 1], 1)


def test_verify_computes_and_marks_exact_values_for_top_cells():
    estimate, checked = (
        hp.attribution_sweep(
            get_shared_model("llama"), *DATASET, sum_weighted_logits, site="head", verify=n
        )
        for n in (0, 3)
    )
    exact, top = (
        hp.patch_sweep(get_shared_model("llama"), *DATASET, sum_weighted_logits, site="head"),
        estimate.top(3),
    )
    assert checked.exact.sum() == 3 and checked.exact.values[top["layer"], top["head"]].all()
    assert_close(
        checked.patched.values, exact.patched.where(checked.exact, estimate.patched).values, 10
    )
    assert "exact" in checked.top() and "estimate" in str(checked)


@pytest.mark.parametrize("outer", [torch.no_grad, torch.inference_mode, ExitStack])
def test_gradients_are_independent_of_grad_mode_and_training_state(outer):
    def compute_estimates(module):
        sweep = hp.attribution_sweep(module, *DATASET, hp.logit_diff(5, 6), site="head", steps=2)
        return sweep.effect.values, hp.score_edges(
            module, *DATASET, hp.logit_diff(5, 6), method="eap"
        ).values

    module = build_tiny_model("gpt2").train()
    module.gradient_checkpointing_enable()
    module.transformer.h[:2].requires_grad_(False)
    before = snapshot_state(module)
    with outer():
        actual = compute_estimates(module)
    assert snapshot_state(module) == before
    for values, expected in zip(actual, compute_estimates(build_tiny_model("gpt2")), strict=True):
        np.testing.assert_allclose(values, expected, atol=1e-5)


def test_zero_or_invalid_gradient_configurations_raise():
    model = get_shared_model("gpt2")
    with pytest.raises(hp.InputError, match="zero by construction"):
        hp.attribution_sweep(model, *DATASET, hp.kl_divergence(), direction="noise")
    with pytest.raises(hp.InputError, match="zero by construction"):
        hp.score_edges(model, *DATASET, hp.kl_divergence(), method="eap")
    with pytest.raises(hp.InputError, match="no gradient"):
        hp.attribution_sweep(model, *DATASET, lambda logits, example: logits.argmax(-1).float())
    with pytest.raises(hp.InputError, match="count the stream once for each"):
        hp.attribution_sweep(model, *DATASET, by="pos")


class BrokenGradientModel(nn.Module):
    def __init__(self, cut):
        super().__init__()
        self.backbone, self.probe, self.cut = nn.Linear(4, 8), nn.Linear(8, 2), cut

    def forward(self, x):
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.cut != "no_grad"):
            features = self.backbone(x)
        cuts = {
            "no_grad": lambda: features,
            "detach": features.detach,
            "one of two paths": lambda: features + features.detach().square(),
            "rounding": lambda: (features * 8).round(),
            "numpy": lambda: torch.from_numpy(features.detach().numpy()),
        }
        return self.probe(cuts[self.cut]())


@pytest.mark.parametrize("cut", ["no_grad", "detach", "one of two paths", "rounding", "numpy"])
def test_broken_gradient_path_is_rejected(cut):
    x = 3 + torch.randn(4, 4)  # The offset keeps the mean gap between x and -x away from 0.
    task = BrokenGradientModel(cut), x, -x, hp.logit_diff(0, 1)
    with pytest.raises(hp.InputError, match=r"gradient.*Patch exactly"):
        hp.attribution_sweep(*task, site=["backbone", "probe"])
    assert hp.attribution_sweep(*task, site=["probe"]).recovery.item() == pytest.approx(1)
