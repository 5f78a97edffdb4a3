"""The same sweeps in TransformerLens and nnsight, using each library's documented API."""

import functools

import torch
from harness import time_call, time_sampled_cells

_SWEEPS = {
    "head": "get_act_patch_attn_head_out_all_pos",
    "resid_pre": "get_act_patch_resid_pre",
    **{kind: f"get_act_patch_attn_head_{kind}_all_pos" for kind in ("q", "k", "v", "pattern")},
}


@functools.cache
def _load_bridge(dtype):
    from transformer_lens import TransformerBridge

    bridge = TransformerBridge.boot_transformers("gpt2", device="cpu", dtype=dtype)
    bridge(torch.zeros(1, 4, dtype=torch.long))
    return bridge


@torch.no_grad()
def time_transformer_lens_sweep(clean, corrupted, metric, kind, dtype=torch.float32):
    """Return the seconds for a whole sweep, and the mean metric in each cell."""
    from transformer_lens import patching

    bridge, sweep = _load_bridge(dtype), getattr(patching, _SWEEPS[kind])

    def run():
        _, cache = bridge.run_with_cache(clean)
        return sweep(bridge, corrupted, cache, lambda logits: metric(logits.float()).mean())

    return time_call(run)


@torch.no_grad()
def time_nnsight_head_sweep(module, clean, corrupted, metric, cells):
    from nnsight import NNsight

    model = NNsight(module)

    def record_heads():
        with model.trace(**clean):
            heads = [block.attn.c_proj.input for block in model.transformer.h].save()
        return heads

    def run_cell(heads, cell):
        layer, head_slice = cell[0], slice(64 * cell[1], 64 * cell[1] + 64)
        with model.trace(**corrupted):
            model.transformer.h[layer].attn.c_proj.input[..., head_slice] = heads[layer][
                ..., head_slice
            ]
            logits = model.output.logits.save()
        return metric(logits).numpy()

    return time_sampled_cells(record_heads, run_cell, cells)


@torch.no_grad()
def score_with_transformer_lens(ids, metric, dtype):
    return metric(_load_bridge(dtype)(ids).float()).mean()


def make_transformer_lens_attribution(ids, answers, foils):
    """Return a function that gives `[example, head]` direct effects."""
    from transformer_lens import TransformerBridge
    from transformer_lens.tools.analysis import direct_logit_attribution

    bridge = TransformerBridge.boot_transformers("gpt2", device="cpu")
    bridge.enable_compatibility_mode()  # Folds the norm into the weights, as attribution requires.
    bridge.eval()(ids[:1])

    @torch.no_grad()
    def run():
        result = direct_logit_attribution(bridge, ids, answers, foils, unit="head")
        return result.attribution[:144].T.numpy()

    return run


def time_transformer_lens_das(name, clean, corrupted, answers, cells, **options):
    """Return the seconds for all (layer, position) cells. Those of one layer cost the same."""
    from transformer_lens import TransformerBridge
    from transformer_lens.tools.analysis.interchange import fit_das

    bridge = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32).eval()
    bridge(clean[:1])

    def fit_cell(layer, pos):
        at, targets = torch.full([len(clean)], pos), torch.zeros(len(clean), dtype=torch.long)
        position_options = {"base_positions": at, "source_positions": at, "rank": 1}
        task = corrupted, clean, targets, lambda ids: bridge(ids)[:, -1, answers]
        fit_das(bridge, f"blocks.{layer}.hook_out", *task, **position_options, **options)

    by_layer = {
        layer: time_call(functools.partial(fit_cell, layer, pos))[0]
        for layer, pos in dict(cells).items()
    }
    return sum(by_layer[layer] for layer, _ in cells)
