"""One result of each type, on text that renders as HTML or mathtext unless it is escaped."""

import functools
import warnings

import hookpatch as hp

from references.bases import TopKAutoencoder

MARKUP_TEXT = '</script><img src=x onerror="window.ran=1"> $a$ \\\n😀 &amp;'
CLEAN = [f"{MARKUP_TEXT} {name} went" for name in ("Mary", "Anna", "Tom", "Paul")]
CORRUPTED = [f"{MARKUP_TEXT} John went"] * 4
METRIC = hp.logit_diff(" home", " out")


def _get_task_arguments(model):
    return model, CLEAN, CORRUPTED, METRIC


def _get_edge_scores(model):
    return get_result(model, "edge scores")


RESULT_BUILDERS = {
    "heads": lambda m: hp.patch_sweep(*_get_task_arguments(m), site="head"),
    "positions": lambda m: hp.patch_sweep(
        *_get_task_arguments(m), pos={MARKUP_TEXT: -1, "constructor": -2}
    ),
    "keys": lambda m: hp.ablation_sweep(m, CLEAN, METRIC, site="pattern_L1", by=("head", "key")),
    "bars": lambda m: hp.logit_attribution(m, CLEAN, METRIC),
    "trace": lambda m: hp.causal_trace(m, CLEAN[0], "Mary", " home", samples=2),
    "layer trace": lambda m: hp.layer_trace(m, CLEAN, CORRUPTED),
    "attention": lambda m: hp.attention(m, [CLEAN[0], "Hi there"]),
    "lens": lambda m: hp.logit_lens(m, CLEAN),
    "scope": lambda m: hp.patchscope(m, CLEAN[0], "x", source_layer=[0, 1], source_pos=None),
    "top examples": lambda m: hp.top_examples(m, CLEAN, layers=0),
    "circuit": lambda m: hp.find_circuit(
        *_get_task_arguments(m), top_k=12, edge_threshold=0, random_sets=1
    ),
    "edge scores": lambda m: hp.score_edges(*_get_task_arguments(m), method="eap"),
    "edge set": lambda m: _get_edge_scores(m).select(40),
    "edges by position": lambda m: hp.score_edges(
        *_get_task_arguments(m), method="eap", pos={MARKUP_TEXT: -1}
    ).select(40),
    "nodes": lambda m: hp.faithfulness(*_get_task_arguments(m), ["attn_L1_H0", "mlp_L0"]),
    "features": lambda m: hp.patch_sweep(
        *_get_task_arguments(m), site=hp.Site("mlp_out", 1, basis=TopKAutoencoder(64))
    ),
    "subspaces": lambda m: hp.learn_subspace(
        *_get_task_arguments(m), pos={MARKUP_TEXT: -1, "b": -2}, steps=1
    ),
    "curve": lambda m: hp.faithfulness(
        *_get_task_arguments(m), _get_edge_scores(m), sizes=[0, 10, 200]
    ),
    "smallest": lambda m: hp.smallest_circuit(*_get_task_arguments(m), recovery=0.1),
}


@functools.cache
def get_result(model, name):
    with warnings.catch_warnings(action="ignore"):  # A random model does not predict the answer.
        return RESULT_BUILDERS[name](model)
