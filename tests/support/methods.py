"""Every public call that runs a model, as a function from the model to its numeric output."""

import copy
import tempfile
import warnings

import numpy as np
import torch

import hookpatch as hp

from references.bases import TopKAutoencoder
from support.cases import make_prompt_pairs
from support.processes import IS_EXHAUSTIVE

CLEAN, CORRUPTED = ([ids.tolist() for ids in side] for side in make_prompt_pairs([7, 5, 7]))
METRIC = hp.logit_diff(5, 6)
EDGES = [("input", "mlp_L0"), ("mlp_L0", "mlp_L3"), ("mlp_L3", "logits")]
KNOCKOUT_CELLS = [hp.Site("attn_scores", 3, key=1), hp.Site("attn_scores", 2, head=1, key=0)]
AUTOENCODER = TopKAutoencoder(64)
VECTOR = torch.linspace(-1, 1, 64)
TEXTS = [ids.tolist() for ids in make_prompt_pairs([30] * 8)[0]]


def _get_task_arguments(model, metric=METRIC):
    return model, CLEAN, CORRUPTED, metric


def _make_sweep_fn(metric=METRIC, **options):
    options = {"site": "head", "rung": "tokens", "layers": [1, 3]} | options
    return lambda model: hp.patch_sweep(*_get_task_arguments(model, metric), **options).patched


def _run_resumed_sweep(model):
    with tempfile.TemporaryDirectory() as directory:
        return [_make_sweep_fn(checkpoint=directory)(model) for _ in range(2)][1]


def _run_manual_hooks(model):
    with hp.HookManager(model) as hooks:
        cache = hooks.cache("resid_post", "pattern", hp.Site("head_out", 2, head=1, pos=-1))
        hooks.patch(hp.Site("head", 2, head=[0, 1], pos=3), VECTOR[:1])
        model.generate(CLEAN, max_new_tokens=2)
    return cache["resid_post"].float().cpu()


def _run_with_persistent_edits(model):
    with hp.HookManager(model) as hooks:
        hooks.patch(hp.Site("mlp_out", 0, pos=-1), VECTOR.expand(3, -1))
        hooks.patch(hp.Site("attn_out", 2), torch.neg)
        return np.append(
            _make_sweep_fn()(model), hp.faithfulness(*_get_task_arguments(model), EDGES).circuit
        )


def _run_causal_trace(model):
    with warnings.catch_warnings(action="ignore"):  # A random model does not predict the answer.
        return hp.causal_trace(model, CLEAN, slice(1, 3), 5, samples=2).patched


def _run_model_check(model):
    report = model.check()
    return [len(report.sites), report.rung == "tokens"]


def _run_unequal_length_sweep(model):
    shorter = [ids[1:] for ids in CORRUPTED]
    return hp.patch_sweep(model, CLEAN, shorter, align="ends", rung="tokens").patched


def _make_feature_site(model):
    device = next(model.module.parameters()).device
    return hp.Site("resid_post", 1, basis=copy.deepcopy(AUTOENCODER).to(device))


def _compute_explained_variance(model):
    site = hp.features(
        model, _make_feature_site(model).basis, site="mlp_L1", texts=TEXTS, check=False
    )
    return site.basis.explained_variance


def _run_subspace_learning(model):
    result = hp.learn_subspace(
        *_get_task_arguments(model), layers=[1, 3], pos=-1, rank=2, steps=2, rung="tokens"
    )
    return np.append(result.learned.patched, result.mean_difference.patched)


def _run_node_faithfulness(model):
    nodes = ["attn_L1_H0", "mlp_L2"]
    return hp.faithfulness(
        *_get_task_arguments(model), nodes, fill="mean", reference=CORRUPTED
    ).circuit


def _run_learned_edge_scoring(model):
    """Rankings are sensitive to rounding, so only the last circuit and top score are returned."""
    with warnings.catch_warnings(action="ignore"):  # Ignore the warning about too few pairs.
        scores = hp.score_edges(
            model, *make_prompt_pairs([5] * 21), METRIC, method="learned", steps=2
        )
    return np.append(scores.held_out.circuit[:, -1], np.nanmax(scores.values))


METHODS = {
    "check": _run_model_check,
    **{kind: _make_sweep_fn(site=kind) for kind in ("head", "head_out", "k", "pattern", "mlp_in")},
    **{rung: _make_sweep_fn(hp.prob({5, 6}), rung=rung) for rung in ("layers", "stacked", "plain")},
    "kl": _make_sweep_fn(hp.kl_divergence(at=slice(2, None))),
    "margin": _make_sweep_fn(hp.logit_diff(5)),
    "own metric": _make_sweep_fn(lambda logits, example: logits[:, 5] * example),
    "unequal pairs": _run_unequal_length_sweep,
    "checkpoint": _run_resumed_sweep,
    "standing": _run_with_persistent_edits,
    "score": lambda m: hp.score(m, CLEAN, hp.loss(), per_token=True),
    "mean": lambda m: hp.ablation_sweep(m, CLEAN, hp.loss(), fill="mean", site="head").patched,
    "resample": lambda m: hp.ablation_sweep(m, CLEAN, METRIC, fill="resample", layers=1).patched,
    "steering": lambda m: hp.steering_sweep(m, CLEAN, METRIC, VECTOR, rung="tokens").patched,
    "paths": lambda m: (
        hp.path_sweep(*_get_task_arguments(m), receivers=[hp.Site("q", 2, head=0)]).patched
    ),
    "attribution": lambda m: (
        hp.attribution_sweep(*_get_task_arguments(m), site="head", steps=2).patched
    ),
    "causal_trace": _run_causal_trace,
    "layer_trace": lambda m: hp.layer_trace(m, CLEAN, CORRUPTED).sweep.patched,
    "find_circuit": lambda m: (
        hp.find_circuit(*_get_task_arguments(m), top_k=3, random_sets=1).validation
    ),
    "eap-ig": lambda m: (
        hp.score_edges(*_get_task_arguments(m), method="eap-ig", steps=2, rung="tokens").values
    ),
    "exact edges": lambda m: hp.score_edges(*_get_task_arguments(m), method="eap", verify=9).exact,
    "faithfulness": lambda m: (
        hp.faithfulness(*_get_task_arguments(m), EDGES, rung="tokens").circuit
    ),
    "mean edges": lambda m: hp.faithfulness(*_get_task_arguments(m), EDGES, fill="mean").circuit,
    "search": lambda m: hp.smallest_circuit(*_get_task_arguments(m), recovery=0.1).held_out.clean,
    "learned edges": _run_learned_edge_scoring,
    "edges by position": lambda m: (
        hp.score_edges(*_get_task_arguments(m), method="eap", pos=-1).by_pos
    ),
    "nodes": _run_node_faithfulness,
    "features": lambda m: _make_sweep_fn(site=_make_feature_site(m), layers=None)(m),
    "features, estimated": lambda m: (
        hp.attribution_sweep(*_get_task_arguments(m), site=_make_feature_site(m)).patched
    ),
    "a basis on the CPU": _make_sweep_fn(site=hp.Site("mlp_out", basis=hp.Directions(VECTOR))),
    "codes": lambda m: hp.capture(m, CLEAN, site := _make_feature_site(m))[site],
    "fit": _compute_explained_variance,
    "subspaces": _run_subspace_learning,
    "direct": lambda m: hp.logit_attribution(m, CLEAN, METRIC).effect,
    "attention": lambda m: hp.attention(m, CLEAN).pattern,
    "top examples": lambda m: hp.top_examples(m, TEXTS, k=3).value,
    "keys": _make_sweep_fn(site=hp.Site("pattern", key=[1, -2])),
    "knockout": lambda m: (
        hp.ablation_sweep(
            m, CLEAN, METRIC, site=KNOCKOUT_CELLS, fill=-torch.inf, rung="tokens"
        ).patched
    ),
    "keys, estimated": lambda m: (
        hp.attribution_sweep(*_get_task_arguments(m), site="pattern", by="key").patched
    ),
    "vectors": lambda m: hp.patchscope(m, VECTOR, CLEAN, target_layer=1).top_probs,
    "unembed": lambda m: m.unembed(VECTOR),
    "lens": lambda m: hp.logit_lens(m, CLEAN, tokens=5).prob(5),
    "fitted lens": lambda m: hp.logit_lens(m, CLEAN, f=hp.Affine.fit(m, TEXTS)).top_prob,
    "patchscope": lambda m: (
        hp.patchscope(m, CLEAN, CORRUPTED, source_layer=[0, 2], max_new_tokens=3).surprisal
    ),
    "capture": lambda m: hp.capture(m, CLEAN, ["head", hp.Site("resid_post", pos=-1)])[
        "head"
    ].float(),
    "by hand": _run_manual_hooks,
    "generate": lambda m: m.generate(CLEAN, max_new_tokens=3, min_new_tokens=3),
}

ANALYSES = sorted(METHODS.keys() - {"by hand", "generate"})
"""The methods that accept `precision=`. The others always use the model's native arithmetic."""


# These repeat the code of other entries with other options, or chain many of them.
_VARIANTS = {
    *("head_out", "k", "mlp_in", "layers", "stacked", "margin", "own metric", "unequal pairs"),
    *("standing", "resample", "layer_trace", "exact edges", "mean edges", "a basis on the CPU"),
    *("features, estimated", "keys, estimated", "find_circuit", "search", "learned edges"),
}
MAIN_METHODS = {name: METHODS[name] for name in METHODS if IS_EXHAUSTIVE or name not in _VARIANTS}
"""The methods to run where calls are slow: on sharded models and on a simulated 16-bit device."""
_FLOAT64_METHODS = (
    "kl",
    "mean",
    "direct",
    "top examples",
    "fitted lens",
    "subspaces",
    "eap-ig",
    "fit",
)


def get_scenario_methods(scenario):
    """Return the methods to run on a simulated device."""
    if scenario == "older tf32":  # Only one flag differs from "newer tf32", and all calls share it.
        return {name: METHODS[name] for name in ("head", "attribution", "generate")}
    if "mps" in scenario and not IS_EXHAUSTIVE:  # MPS differs only in having no float64.
        return {name: METHODS[name] for name in ("head", "by hand", *_FLOAT64_METHODS)}
    return METHODS if "two devices" in scenario else MAIN_METHODS
