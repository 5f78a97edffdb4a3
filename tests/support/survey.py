"""Compares every site and method of hookpatch with the reference, on one tiny model family."""

import inspect
import sys
from unittest import mock

import numpy as np
import torch
import xarray as xr

import hookpatch as hp
from hookpatch.engine import budget

from references.direct import compute_direct_effect
from references.hooks import MLP_NORMS, Reference, find_blocks, get_first_tensor, hook_output
from support.cases import assert_close, make_prompt_pairs, sum_weighted_logits
from support.zoo import build_tiny_model

KINDS = [
    *("embed", "resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_in", "mlp_out", "neuron"),
    *("head", "head_out", "q", "k", "v", "pattern"),
]
PER_HEAD_KINDS = ("head", "head_out", "q", "k", "v", "pattern")
# Patching each key at a token is equivalent to patching its value at that token.
EQUIVALENT_KINDS = {"resid_mid": "resid_post", "mlp_in": "mlp_out", "head_out": "head"}


def survey_family(family, **options):
    """Return each site's status ("yes" or its error message) and the executor. Mismatches raise."""
    module = build_tiny_model(family, **options)
    reference = Reference(build_tiny_model(family, **options | {"attn_implementation": "eager"}))
    if not _matches_eager_attention(module, reference):
        module = build_tiny_model(family, **options | {"attn_implementation": "eager"})
    model, report = hp.wrap(module), {}
    check_report = model.check()
    for kind in KINDS:
        report[kind] = check_report.refused.get(kind, "yes")
        if kind in check_report.sites:
            site_reference = reference if kind in ("q", "k", "v", "pattern") else Reference(module)
            compare_kind(model, site_reference, kind, check_report.sites[kind])
    report["attn_scores"] = check_report.refused.get("attn_scores", "yes")
    if "attn_scores" in check_report.sites:
        compare_knockout(model, reference, check_report.sites)
    report["rung"] = compare_default_call(model, check_report.sites)
    compare_paths(model)
    report["edges"] = compare_edges(model, reference, has_v="v" in check_report.sites)
    report["direct"] = compare_direct_effects(model, check_report.sites)
    return report | {"lens": check_report.refused.get("lens", "yes")}


def compare_knockout(model, reference, sites):
    """Masking a key divides the other weights by 1 minus its weight, with or without a sink."""
    [ids], _ = make_prompt_pairs([9])
    layer = sites["attn_scores"][-1]

    def hide_key(mask):
        mask = mask.clone()
        mask[-1, :, -2] = -torch.inf
        return mask

    def mask_key(pattern):
        pattern = pattern.clone()
        pattern[-1] /= 1 - pattern[-1, :, -2:-1]
        pattern[-1, :, -2] = 0
        return pattern

    site = hp.Site("attn_scores", layer, pos=-1, key=-2)
    cells = [site, site.where(head=range(model.sizes.heads or reference.get_head_count(layer)))]
    result = hp.ablation_sweep(
        model, [ids], sum_weighted_logits, site=cells, fill=-torch.inf, rung="tokens"
    )
    kind, edit = ("pattern", mask_key) if "pattern" in sites else ("mask", hide_key)
    with reference.hook_site(kind, layer, edit):
        logits = reference.compute_logits(ids)[-1]
    assert_close(result.patched.values[0], [sum_weighted_logits(logits)] * 2, logits.norm())


def compare_default_call(model, sites):
    """Return the executor of a sweep with default options that needs several microbatches.

    The memory budget is scaled down to these models, or the sweep would fit in one forward pass.
    """
    clean, corrupted = make_prompt_pairs([13, 13, 13, 10, 13, 7] * 2)
    reference, kind = Reference(model.module), "resid_pre" if "resid_pre" in sites else None
    positions = slice(None) if kind else None  # Use position indices as columns, not named roles.
    with mock.patch.object(budget, "_CPU_TENSOR_BYTES", 2**17):
        result = hp.patch_sweep(model, clean, corrupted, sum_weighted_logits, pos=positions)
    scale = reference.compute_logits(clean[0])[-1].norm()
    for i in (0, 5, 10):
        assert_close(
            result.clean.values[i],
            sum_weighted_logits(reference.compute_logits(clean[i])[-1]),
            scale,
        )
        for row, layer in enumerate(sites[kind] if kind else ()):
            logits = reference.run_patched(corrupted[i], clean[i], [(kind, layer, None, [6])])
            assert_close(result.patched.values[i, row, 6], sum_weighted_logits(logits[-1]), scale)
    return result.rung


def compare_direct_effects(model, sites):
    """Compare the direct effect of the last layer, and of all layers, with the reference."""
    [ids], reference, metric = (
        make_prompt_pairs([9])[0],
        Reference(model.module),
        hp.logit_diff(5, 7),
    )
    try:
        kinds = [kind for kind in ("attn_out", "mixer_out", "mlp_out") if kind in sites]
        effects = [
            hp.logit_attribution(model, [ids], metric, site=kind).effect[0]
            for kind in kinds or ["mlp_out"]
        ]
        by_layer = xr.concat(effects, "kind", join="outer").sum("kind").values
    except hp.SiteError as refusal:
        return str(refusal)
    last_layer = sites["resid_post"][-1]
    [final_stream] = reference.read_activations(ids, "resid_post", last_layer)
    vectors = [
        final_stream[-1] - reference.read_activations(ids, "resid_pre", layer)[0][-1]
        for layer in (last_layer, 0)
    ]
    actual = by_layer[-1], by_layer.sum()
    expected = (
        [
            compute_direct_effect(reference, ids, v, lambda x: x[5] - x[7], centres, last_layer)
            for v in vectors
        ]
        for centres in (False, True)
    )
    assert any(np.allclose(actual, candidate, rtol=1e-3, atol=1e-3) for candidate in expected)
    return "yes"


def _matches_eager_attention(module, eager):
    """In older transformers, SDPA drops the softcap or bypasses the reference's attention hook."""
    ids, source = make_prompt_pairs()[0][0], inspect.getsource(sys.modules[type(module).__module__])
    bypasses_interface = (
        "scaled_dot_product_attention" in source and "attention_interface" not in source
    )
    return not bypasses_interface and torch.allclose(
        Reference(module).compute_logits(ids), eager.compute_logits(ids), atol=1e-3
    )


def compare_kind(model, reference, kind, layers):
    clean, corrupted = make_prompt_pairs()
    unit, positions = (1 if kind in (*PER_HEAD_KINDS, "neuron") else None), [5, 6, 9]
    if kind in ("k", "v"):
        unit = 0
    axis = {"neuron": unit} if kind == "neuron" else {"head": unit}
    cells = [hp.Site(kind, layer, pos=positions, **axis) for layer in layers or [None]]
    result = hp.patch_sweep(model, clean, corrupted, sum_weighted_logits, site=cells, rung="tokens")
    if model.module.config.model_type not in MLP_NORMS or kind == "head_out":
        kind = EQUIVALENT_KINDS.get(kind, kind)
    expected = [
        [
            sum_weighted_logits(
                reference.run_patched(target, source, [(kind, layer, unit, positions)])[-1]
            )
            for layer in layers or [None]
        ]
        for source, target in zip(clean[1:], corrupted[1:], strict=True)
    ]
    scale = reference.compute_logits(clean[0])[-1].norm()
    try:
        assert_close(result.patched.values[1:], expected, scale)
        if cells[0].kind in ("resid_mid", "mlp_in"):
            assert_is_submodule_input(model, reference, hp.Site(cells[0].kind, layers[0]), clean[0])
    except AssertionError as error:
        raise AssertionError(f"{kind} on the {result.rung} rung: {error}") from None


def assert_is_submodule_input(model, reference, site, ids):
    """Assert that `site` is the input of a submodule of the block, and not the block's output."""
    block, recorded = reference.blocks[site.layer], []
    with hp.HookManager(model) as hooks:
        cache = hooks.cache(site)
        handles = [
            module.register_forward_pre_hook(lambda _, args: recorded.extend(args[:1]))
            for module in list(block.modules())[1:]
        ]
        handles.append(
            block.register_forward_hook(lambda _, __, out: recorded.append(get_first_tensor(out)))
        )
        reference.compute_logits(ids)
    for handle in handles:
        handle.remove()
    value = cache[site].flatten()
    matches = [torch.is_tensor(x) and torch.equal(x.flatten(), value) for x in recorded]
    assert any(matches[:-1]) and not matches[-1]


def compare_edges(model, reference, has_v):
    """Ablating all edges into a reader, or out of a writer, equals patching it with raw hooks."""
    pairs = [side[1:] for side in make_prompt_pairs()]
    try:
        scores = hp.score_edges(model, *pairs, sum_weighted_logits, method="eap", verify=3)
    except hp.SiteError as error:
        assert "Edges are refused" in str(error)
        return str(error)
    frame, (clean, corrupted) = scores.to_frame(), (side[1] for side in pairs)
    scale = reference.compute_logits(clean)[-1].norm()
    ablation_masks = {
        ("v", 2, 0): frame["target"].str.fullmatch("attn_L2_(H|KV)0") & (frame["input"] == "v"),
        ("head", 1, None): frame["target"].str.startswith("attn_L1_"),
        ("attn_out", 2, None): frame["source"].str.startswith("attn_L2_"),
        ("mlp_out", 1, None): frame["target"] == "mlp_L1",
        ("resid_pre", 0, None): frame["source"] != "",
    }
    if not has_v:
        values = ablation_masks.pop(("v", 2, 0))
        ablation_masks["pattern", 2, 0] = (frame["target"] == "attn_L2_H0") & ~values
    for site, is_ablated in ablation_masks.items():
        result = hp.faithfulness(model, *pairs, sum_weighted_logits, frame[~is_ablated])
        expected = reference.run_patched(clean, corrupted, [(*site, None)])
        assert_close(result.circuit.values[1], sum_weighted_logits(expected[-1]), scale)
    without_top_edge = hp.faithfulness(model, *pairs, sum_weighted_logits, frame[1:])
    assert_close(
        frame["exact"][0], float((without_top_edge.clean - without_top_edge.circuit).mean()), scale
    )
    by_gradient = hp.attribution_sweep(
        model, *pairs, sum_weighted_logits, site=[hp.Site("mlp_in", 1)], direction="noise"
    )
    assert_close(
        frame["score"][ablation_masks["mlp_out", 1, None]].sum(),
        -float(by_gradient.effect.mean()),
        scale,
    )
    return "yes"


def compare_paths(model):
    """Patch the outputs of a sample of linear layers by module path, on one pair."""
    (clean,), (corrupted,) = make_prompt_pairs([9])
    reference, names = Reference(model.module), {m: n for n, m in model.module.named_modules()}
    linear = [
        m
        for block in find_blocks(model.module)
        for m in block.modules()
        if hasattr(m, "in_features") or hasattr(m, "nf")
    ]
    executed = {}
    handles = [m.register_forward_pre_hook(lambda m, _: executed.setdefault(m)) for m in linear]
    reference.compute_logits(clean)
    for handle in handles:
        handle.remove()
    sampled, expected = list(executed)[:: len(executed) // 4], []
    for module in sampled:
        values = []
        with hook_output(module, lambda x, values=values: values.append(x.clone()) or x):
            reference.compute_logits(clean)
        with hook_output(module, lambda x, values=values: values.pop(0)):
            expected.append(sum_weighted_logits(reference.compute_logits(corrupted)[-1]))
    cells = [hp.Site(path=names[module]) for module in sampled]
    result = hp.patch_sweep(model, [clean], [corrupted], sum_weighted_logits, site=cells)
    assert_close(result.patched.values[0], expected, reference.compute_logits(clean)[-1].norm())
