"""Sites with a basis: invariants, and every method compared with the raw-hook reference."""

import copy

import numpy as np
import pytest
import torch

import hookpatch as hp

from references.bases import NormalizingAutoencoder, TopKAutoencoder, patch_latents
from references.hooks import Reference
from support.cases import RUNGS, SCALE, assert_close, make_prompt_pairs, sum_weighted_logits
from support.models import get_shared_model, snapshot_state

CLEAN, CORRUPTED = make_prompt_pairs([7, 7, 6])
FAMILIES = ["gpt2", "llama", "gpt_neox", "opt", "bloom"]
SAE = TopKAutoencoder(64)
SITE = hp.Site("resid_post", 1, basis=SAE)


def run_sweep(model, site, method=hp.patch_sweep, **options):
    return method(model, CLEAN, CORRUPTED, sum_weighted_logits, site=site, **options)


def compute_reference_metric(
    model, site, example, new=None, feature=None, positions=None, target=CORRUPTED
):
    """Return the metric with a site's latents taken from the clean run or the function `new`."""
    reference = Reference(model.module)
    new = new or reference.read_activations(CLEAN[example], site.kind, site.layer)[0]
    with reference.hook_site(
        site.kind, site.layer, lambda x: patch_latents(site.basis, x, new, feature, positions)
    ):
        return sum_weighted_logits(reference.compute_logits(target[example])[-1])


def compute_latents(model, inputs, site=SITE):
    with torch.no_grad():
        return site.basis.encode(
            Reference(model.module).read_activations(inputs, site.kind, site.layer)[0].flatten(1)
        )


@pytest.mark.parametrize("basis", [SAE, NormalizingAutoencoder(64)], ids=["plain", "normalising"])
@pytest.mark.parametrize("family", FAMILIES)
def test_latents_plus_error_equal_whole_site_and_identity_edit_is_exact(family, basis):
    model, full = get_shared_model(family), hp.Directions(torch.randn(64, 64) / 8 + torch.eye(64))
    before = snapshot_state(model.module)
    for kind in ("resid_post", "attn_out" if family == "llama" else "head", "mlp_out"):
        whole, site = hp.Site(kind, 1), hp.Site(kind, 1, basis=basis)
        error = site.where(feature="error")
        cells = [whole, (site, error), (error, site), whole.where(basis=full), site]
        *same, partial = run_sweep(model, cells, rung="tokens").patched.values.T
        for values in same[1:]:
            assert_close(values, same[0], SCALE)
        assert abs(partial - same[0]).max() > 1e-3
        with hp.HookManager(model) as hooks:
            hooks.patch(site, torch.clone)
            hooks.patch(error, torch.clone)
            logits = model(CLEAN[0][None]).logits
        assert torch.equal(logits, model(CLEAN[0][None]).logits)
    assert snapshot_state(model.module) == before and all(
        p.grad is None for p in basis.parameters()
    )


@pytest.mark.parametrize(
    ("family", "kind", "rung", "basis"),
    [
        *((family, "resid_post", "tokens", SAE) for family in FAMILIES),
        *(("llama", "resid_pre", rung, NormalizingAutoencoder(64)) for rung in RUNGS),
        *(("gpt2", kind, "tokens", SAE) for kind in ("mlp_out", "attn_out", "head")),
    ],
)
def test_feature_sweep_matches_reference(family, kind, rung, basis):
    model, site = get_shared_model(family), hp.Site(kind, 1, basis=basis)
    result = run_sweep(model, site, rung=rung)
    pairs = zip(CLEAN, CORRUPTED, strict=True)
    differs = [
        (compute_latents(model, a, site) != compute_latents(model, b, site)).any(0)
        for a, b in pairs
    ]
    assert (
        result.patched["feature"].values.tolist()
        == torch.stack(differs).any(0).nonzero()[:, 0].tolist()
    )
    assert result.by == ("feature",) and (result.rung == rung or family == "bloom")
    for feature in [*result.top(2)["feature"], int(result.patched["feature"][-1])]:
        expected = [compute_reference_metric(model, site, i, feature=feature) for i in range(3)]
        assert_close(result.patched.sel(feature=feature).values, expected, SCALE)
    error = run_sweep(model, [site.where(feature="error")], rung=rung).patched[:, 0]
    assert_close(
        error.values,
        [compute_reference_metric(model, site, i, feature="error") for i in range(3)],
        SCALE,
    )


def test_feature_sweep_by_site_and_position_matches_reference(tmp_path):
    model, sites = (
        get_shared_model("llama"),
        [SITE, hp.Site("mlp_out", 2, basis=TopKAutoencoder(64, 40, seed=1))],
    )
    result = run_sweep(model, sites, by=("feature", "pos"), pos=[4, -1], checkpoint=tmp_path)
    assert result.by == ("site", "feature", "pos")
    assert (
        result.absent[0, 1, :, 0].values.tolist()
        == (result.patched["feature"] >= 40).values.tolist()
    )
    for name, feature, pos in result.top(4)[["site", "feature", "pos"]].values:
        site = next(site for site in sites if site.name == name)
        expected = compute_reference_metric(model, site, 1, feature=feature, positions=[pos])
        assert_close(
            result.patched.sel(example=1, site=name, feature=feature, pos=pos).values,
            expected,
            SCALE,
        )
    assert result.top(1)["name"].item() == "{}_F{}@{}".format(
        *(result.top(1)[axis].item() for axis in ("site", "feature", "pos"))
    ).replace("_features", "")
    result.save(tmp_path / "result")
    assert str(hp.load(tmp_path / "result")) == str(result)


def test_checkpoint_distinguishes_bases(tmp_path):
    model, sites = (
        get_shared_model("llama"),
        [SITE.where(basis=TopKAutoencoder(64, seed=seed)) for seed in (1, 2)],
    )
    resumed = [run_sweep(model, site, by="layer", checkpoint=tmp_path).patched for site in sites]
    assert_close(resumed[1].values, run_sweep(model, sites[1], by="layer").patched.values, SCALE)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("rung", ["tokens", "plain"])
def test_edits_in_one_cell_apply_in_order(rung):
    model, whole = get_shared_model("gpt2"), hp.Site("resid_post", 1, pos=-1)
    a, b = run_sweep(model, SITE).top(2)["feature"].tolist()
    cells = [
        (SITE.where(feature=a), SITE.where(feature=b), SITE.where(feature=a)),
        SITE.where(feature=[a, b]),
        (SITE, whole),
        (whole, SITE),
        (SITE.where(pos=slice(-1)), whole),
    ]
    result = run_sweep(model, cells, rung=rung).patched.values.T
    for actual, expected in ((0, 1), (2, 4), (3, 4)):
        assert_close(result[actual], result[expected], SCALE)


@pytest.mark.parametrize(
    ("fill", "function", "is_sparse"),
    [
        ("zero", torch.zeros_like, True),
        (torch.neg, torch.neg, True),
        (1, torch.ones_like, False),
        (torch.exp, torch.exp, False),
    ],
)
def test_feature_ablation_matches_reference(fill, function, is_sparse):
    model = get_shared_model("llama")
    result = hp.ablation_sweep(model, CLEAN, sum_weighted_logits, site=SITE, fill=fill, pos=-1)
    active = torch.stack([compute_latents(model, ids)[-1] for ids in CLEAN]).any(0)
    assert result.patched.sizes["feature"] == (active.sum() if is_sparse else 128)
    feature = result.top(1)["feature"].item()
    expected = [
        compute_reference_metric(model, SITE, i, function, feature, [-1], CLEAN) for i in range(3)
    ]
    assert_close(result.patched.sel(feature=feature).values, expected, SCALE)


def test_mean_ablation_uses_mean_of_latents():
    model = get_shared_model("llama")
    mean = torch.stack([compute_latents(model, ids)[-1] for ids in CLEAN]).mean(0)
    result = hp.ablation_sweep(model, CLEAN, sum_weighted_logits, site=SITE, fill="mean", pos=-1)
    feature = result.top(1)["feature"].item()
    expected = compute_reference_metric(
        model, SITE, 2, lambda codes: mean.expand_as(codes), feature, [-1], CLEAN
    )
    assert_close(result.patched.sel(feature=feature, example=2).values, expected, SCALE)


def test_feature_steering_matches_reference():
    model, site = get_shared_model("llama"), SITE.where(feature=5)
    result = hp.steering_sweep(model, CLEAN, sum_weighted_logits, 2.0, site=site, scales=[-1])
    assert_close(
        result.patched[0, 0, 0].values,
        compute_reference_metric(model, SITE, 0, lambda c: c - 2, 5, None, CLEAN),
        SCALE,
    )


@pytest.mark.parametrize("basis", [SAE, NormalizingAutoencoder(64)], ids=["plain", "normalising"])
@pytest.mark.parametrize(
    ("family", "kind"), [("gpt2", "resid_post"), ("opt", "head"), ("bloom", "mlp_out")]
)
def test_feature_attribution_matches_finite_differences(family, kind, basis):
    model, site = get_shared_model(family), hp.Site(kind, 1, basis=basis)
    reference, exact = (
        Reference(copy.deepcopy(model.module).double()),
        copy.deepcopy(basis).double(),
    )
    source = reference.read_activations(CLEAN[0], kind, 1)[0]

    def score_interpolation(feature, share):
        with reference.hook_site(
            kind, 1, lambda x: x.lerp(patch_latents(exact, x, source, feature), share)
        ):
            return sum_weighted_logits(reference.compute_logits(CORRUPTED[0])[-1])

    def estimate_feature_derivative(feature, step=0.003):
        return (score_interpolation(feature, step) - score_interpolation(feature, -step)) / (
            2 * step
        )

    result = run_sweep(model, site, hp.attribution_sweep, rung="tokens", verify=1)
    estimates = result.effect[0].where(~result.exact, 0)
    for feature in estimates["feature"].values[np.argsort(-abs(estimates.values))[:3]].tolist():
        assert_close(
            estimates.sel(feature=feature).values, estimate_feature_derivative(feature), SCALE
        )
    error = run_sweep(model, [site.where(feature="error")], hp.attribution_sweep)
    assert_close(error.effect[0, 0].values, estimate_feature_derivative("error"), SCALE)


def test_path_sweep_accepts_feature_senders_and_receivers():
    model, sender = get_shared_model("gpt2"), hp.Site("mlp_out", 1)
    full = hp.Directions(torch.linalg.qr(torch.randn(64, 64)).Q)
    receiver = hp.Site("mlp_in", 3)

    def run_path_sweep(site, receivers, **options):
        return run_sweep(model, site, hp.path_sweep, receivers=receivers, **options).patched.values

    whole = run_path_sweep([sender], [receiver])
    assert_close(
        run_path_sweep([sender.where(basis=full)], [receiver.where(basis=full)], by="site"),
        whole,
        SCALE,
    )
    both = [receiver.where(basis=SAE), receiver.where(basis=SAE, feature="error")]
    assert_close(run_path_sweep([sender], both, rung="tokens"), whole, SCALE)
    # Only the logits read the last MLP, so path patching there equals ordinary patching.
    last = hp.Site("mlp_out", 3, basis=SAE)
    assert_close(run_path_sweep(last, "logits"), run_sweep(model, last).patched.values, SCALE)


@pytest.mark.parametrize("kind", ["resid_post", "mlp_out", "head"])
def test_direct_effects_equal_latents_times_decoder_rows(kind):
    sae = TopKAutoencoder(128 if kind == "head" else 64)
    model, site = get_shared_model("llama"), hp.Site(kind, 2, basis=sae)
    core, metric = model.module, hp.logit_diff(5, 6)
    result = hp.logit_attribution(model, CLEAN[:1], metric, site=site)
    final = Reference(core).read_activations(CLEAN[0], "resid_post", 3)[0][-1]
    scale = (final.square().mean() + core.config.rms_norm_eps).rsqrt()
    direction = (core.lm_head.weight[5] - core.lm_head.weight[6]) * core.model.norm.weight * scale
    if kind == "head":
        direction = direction @ core.model.layers[2].self_attn.o_proj.weight
    codes = compute_latents(model, CLEAN[0], site)[-1]
    assert result.effect["feature"].values.tolist() == codes.nonzero()[:, 0].tolist()
    assert_close(
        result.effect[0].values, (codes * (sae.writes @ direction))[codes != 0].detach(), 1
    )
    x = Reference(core).read_activations(CLEAN[0], kind, 2)[0][-1].flatten()
    error = hp.logit_attribution(model, CLEAN[:1], metric, site=site.where(feature="error"))
    assert_close(error.effect.item(), ((x - sae.decode(codes)) @ direction).detach(), 1)


@pytest.mark.parametrize("to_disk", [False, True])
def test_capture_stores_latents_sparsely(to_disk, tmp_path):
    model, wide = get_shared_model("gpt2"), hp.Site("resid_post", basis=TopKAutoencoder(64, 4096))
    sites = [
        wide,
        SITE.where(feature=[3, 5], pos=-1),
        SITE.where(feature="error"),
        SITE.where(pos=2),
    ]
    path = tmp_path / "codes" if to_disk else None
    activations = hp.capture(
        model, CLEAN, sites, save_to=path, batch_size=2, checkpoint=tmp_path / "parts"
    )
    expected = [compute_latents(model, ids, wide.where(layer=1)) for ids in CLEAN]
    assert activations[wide].shape == (4, 3, 7, 4096) and not activations[wide][:, 2, 6].any()
    assert_close(activations[wide.where(layer=1)][2, :6], expected[2], 1)
    assert_close(
        activations.mean(wide)[1],
        torch.cat([example_latents[1:] for example_latents in expected]).mean(0),
        1,
    )
    assert len(activations.sparse(wide).values()) == 4 * 20 * 6
    assert not to_disk or path.stat().st_size < 20_000
    codes, x = (
        compute_latents(model, CLEAN[0]),
        Reference(model.module).read_activations(CLEAN[0], "resid_post", 1)[0],
    )
    assert_close(activations[sites[1]][0], codes[-1, [3, 5]], 1)
    assert_close(activations[sites[2]][0], (x - SAE.decode(codes)).detach(), 1)
    assert_close(
        activations.mean(sites[3]), sum(compute_latents(model, ids)[2] for ids in CLEAN) / 3, 1
    )
    with pytest.raises(KeyError):
        activations[wide.where(basis=TopKAutoencoder(64, 4096, seed=1))]


def test_top_examples_ranks_feature_activations():
    model = get_shared_model("gpt2")
    top = hp.top_examples(model, CLEAN, SITE.where(pos=slice(1, None)), k=2)
    codes = torch.cat([compute_latents(model, ids)[1:] for ids in CLEAN])
    assert top.value.dims == ("layer", "feature", "rank") and "128 features" in str(top)
    assert_close(top.value[0].values, codes.topk(2, dim=0).values.T, 1)


@pytest.mark.parametrize("rung", ["tokens", "plain"])
def test_cached_latents_patch_back_in_direct_calls_and_analyses(rung):
    model, error = get_shared_model("llama"), SITE.where(feature="error")
    with hp.HookManager(model) as hooks:
        clean = hooks.cache(SITE, error)
        model(CLEAN[0][None])
    with hp.HookManager(model) as hooks:
        hooks.patch(SITE, clean[SITE])
        cache = hooks.cache("resid_post", SITE)
        hooks.patch(error, clean[error])
        live = sum_weighted_logits(model(CORRUPTED[0][None]).logits[0, -1]).detach()
        persistent = hp.score(model, CORRUPTED[:1], sum_weighted_logits, rung=rung)
    expected = sum_weighted_logits(model(CLEAN[0][None]).logits[0, -1]).detach()
    assert_close([live, persistent.item()], [expected] * 2, SCALE)
    assert torch.equal(cache[SITE], clean[SITE])


def test_gradients_flow_to_cached_latents():
    model = get_shared_model("llama")
    with hp.HookManager(model) as hooks:
        cache = hooks.cache(SITE, hp.Site("resid_post", 1), detach=False)
        total = sum_weighted_logits(model(CLEAN[0][None]).logits[0, -1])
    by_code, by_x = torch.autograd.grad(total, list(cache.values()))
    assert_close(by_code, (by_x @ SAE.writes.T).detach(), SCALE)


def test_direction_is_projected_out_of_every_layer_during_generation():
    model, rows = get_shared_model("llama"), torch.randn(2, 64)
    with hp.HookManager(model) as hooks:
        hooks.patch(hp.Site("resid_post", basis=hp.Directions(rows)), 0)
        cache = hooks.cache("resid_post")
        model.generate(CLEAN[0].tolist(), max_new_tokens=3, min_new_tokens=3)
        swept = hp.patch_sweep(
            model, CLEAN, CORRUPTED, sum_weighted_logits, site="head", rung="tokens"
        )
    assert cache["resid_post"].shape[2] == 9 and swept.rung == "tokens"
    assert (cache["resid_post"] @ rows.T).abs().max() < 1e-4 * cache["resid_post"].abs().max()


@pytest.mark.parametrize("kind", ["head", "q", "v"])
def test_full_rank_basis_on_one_head_matches_whole_head(kind):
    model, head = get_shared_model("gpt2"), hp.Site(kind, 2, head=1)
    cells = [head, head.where(basis=hp.Directions(torch.eye(16).flip(0) * 2))]
    assert_close(*run_sweep(model, cells, rung="tokens").patched.values.T, SCALE)


def test_basis_applies_to_site_given_by_module_path():
    net, x = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2)), torch.randn(5, 3)
    site = hp.Site(path="0", basis=hp.Directions(torch.eye(4)[1:3]))
    result = hp.ablation_sweep(net, x, hp.logit(0), site=site)
    assert_close(result.effect[:, 0].values, -(net[0](x) * net[1].weight[0])[:, 1:3].detach(), 1)
    with hp.HookManager(net) as hooks:
        hooks.patch(site.where(feature=1), 0)
        assert_close(net(x)[:, 0].detach(), result.patched[:, 0, 1].values, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: hp.Site("resid_post", feature=3), "feature= does not apply"),
        (lambda m: hp.Site("pattern", basis=SAE), "basis= does not apply"),
        (lambda m: hp.Site("resid_post", basis=torch.ones(64)), r"hp.Directions\(matrix\)"),
        (lambda m: run_sweep(m, SITE.where(feature=128)), "there are 128 features"),
        (lambda m: run_sweep(m, SITE.where(basis=TopKAutoencoder(32))), "fails on vectors of 64"),
        (lambda m: run_sweep(m, SITE.where(basis=TopKAutoencoder(64).bfloat16())), r"\.float\(\)"),
        (lambda m: run_sweep(m, SITE.where(feature="error"), by="feature"), "no axis of features"),
        (lambda m: run_sweep(m, "resid_post", by="feature"), "can vary by layer, pos"),
        (
            lambda m: hp.patch_sweep(m, CLEAN, CLEAN, site=SITE),
            "No feature's activation would change",
        ),
        (
            lambda m: run_sweep(m, [(SITE, SITE.where(basis=None))], hp.attribution_sweep),
            "each basis",
        ),
    ],
)
def test_invalid_basis_arguments_raise(call, message):
    with pytest.raises(hp.HookpatchError, match=message):
        call(get_shared_model("llama"))


def test_edge_scoring_rejects_basis_edit_on_attn_out():
    model = get_shared_model("llama")
    with hp.HookManager(model) as hooks:
        hooks.patch(hp.Site("attn_out", 1, basis=SAE), 0)
        with pytest.raises(hp.SiteError, match="cannot be divided among heads"):
            hp.score_edges(model, CLEAN, CORRUPTED, sum_weighted_logits, method="eap")
        model(CLEAN)
