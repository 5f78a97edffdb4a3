"""Jobs on large random models, each paired with the raw hooks that a user would write for it.

The baselines compute in the model's own bfloat16. `bench_gpu.py` times these jobs on a GPU, and
`operation_counts.py` counts their operations on the simulated device.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
import transformers

import hookpatch as hp

METRIC = hp.logit_diff(5, 6)
BATCHED_LOOP_TOKENS = 16_384
EAP_IG_STEPS = 5


class Job(NamedTuple):
    run_hookpatch: Callable
    """Takes a wrapped model."""
    run_baseline: Callable
    """Takes a module."""


def get_llama_config(width_divisor=1):
    """Return the shape of Llama 3 8B, with every width divided by `width_divisor`."""
    return transformers.LlamaConfig(
        hidden_size=4096 // width_divisor,
        intermediate_size=14336 // width_divisor,
        vocab_size=128256 // width_divisor,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    )


def build_model(config, device):
    torch.manual_seed(0)
    with torch.device(device):
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return module.eval().requires_grad_(False)


def make_pairs(count, length, changed_index=0):
    """Return clean and corrupted token ids that differ at `changed_index` alone."""
    generator = torch.Generator().manual_seed(0)
    clean = torch.randint(1000, 2000, (count, length), generator=generator, device="cpu")
    corrupted = clean.clone()
    corrupted[:, changed_index] += 1000
    return clean, corrupted


def compute_metric(module, **inputs):
    logits = module(**inputs, use_cache=False, logits_to_keep=1).logits[:, -1].float()
    return logits[:, 5] - logits[:, 6]


def hook_heads(stack, module, layer, edit):
    """Pass the input of a layer's output projection, as `[row, pos, head, d]`, through `edit`."""

    def edit_input(_, args):
        heads = args[0].unflatten(-1, (module.config.num_attention_heads, -1))
        return edit(heads).flatten(-2)

    projection = module.model.layers[layer].self_attn.o_proj
    stack.enter_context(projection.register_forward_pre_hook(edit_input))


def run_with_heads(module, **inputs):
    """Return the metric, and each layer's heads."""
    heads = {}
    with ExitStack() as stack:
        for layer in range(len(module.model.layers)):
            hook_heads(stack, module, layer, lambda x, layer=layer: heads.setdefault(layer, x))
        return compute_metric(module, **inputs), list(heads.values())


@torch.no_grad()
def sweep_heads(module, clean, corrupted, cells, cells_per_pass):
    """Return `[cell, example]` effects of patching each (layer, head) of `cells`."""
    clean, corrupted = clean.to(module.device), corrupted.to(module.device)
    _, clean_heads = run_with_heads(module, input_ids=clean)
    baseline = compute_metric(module, input_ids=corrupted)
    effects = []
    for start in range(0, len(cells), cells_per_pass):
        batch = cells[start : start + cells_per_pass]
        slots_by_layer = defaultdict(list)
        for slot, (layer, head) in enumerate(batch):
            slots_by_layer[layer].append((slot, head))

        def patch_heads(x, layer, slots):
            by_cell = x.clone().unflatten(0, (-1, len(clean)))
            for slot, head in slots:
                by_cell[slot, :, :, head] = clean_heads[layer][:, :, head]
            return by_cell.flatten(0, 1)

        with ExitStack() as stack:
            for layer, slots in slots_by_layer.items():
                hook_heads(stack, module, layer, lambda x, n=layer, s=slots: patch_heads(x, n, s))
            patched = compute_metric(module, input_ids=corrupted.repeat(len(batch), 1))
        effects.append(patched.view(len(batch), -1) - baseline)
    return torch.cat(effects).cpu().numpy()


def list_heads(module):
    return list(np.ndindex(module.config.num_hidden_layers, module.config.num_attention_heads))


def make_sweep_job(clean, corrupted):
    cells_per_pass = max(1, BATCHED_LOOP_TOKENS // clean.numel())
    return Job(
        lambda model: hp.patch_sweep(model, clean, corrupted, METRIC, site="head", progress=False),
        lambda module: sweep_heads(module, clean, corrupted, list_heads(module), cells_per_pass),
    )


def make_capture_job(count=256, length=128):
    ids, _ = make_pairs(count, length)

    @torch.no_grad()
    def capture_last_states(module):
        batches = []
        for batch in ids.to(module.device).split(BATCHED_LOOP_TOKENS // length):
            states = module.model(batch, use_cache=False, output_hidden_states=True).hidden_states
            batches.append(torch.stack([state[:, -1] for state in states[1:]]).cpu())
        return torch.cat(batches, 1)

    site = hp.Site("resid_post", pos=-1)
    return Job(lambda model: hp.capture(model, ids, site, progress=False), capture_last_states)


def make_score_job(count=32, length=512):
    ids, _ = make_pairs(count, length)

    @torch.no_grad()
    def compute_losses(module):
        batches = ids.to(module.device).split(16)
        return [module(batch, labels=batch, use_cache=False).loss.item() for batch in batches]

    return Job(lambda model: hp.score(model, ids, hp.loss(), progress=False), compute_losses)


def embed_tokens(module, ids):
    return module.get_input_embeddings()(ids.to(module.device))


def make_attribution_job(count=128, length=30):
    clean, corrupted = make_pairs(count, length, length // 2)

    def estimate_heads(module):
        with torch.no_grad():
            _, clean_heads = run_with_heads(module, input_ids=clean.to(module.device))
        embeddings = embed_tokens(module, corrupted).requires_grad_()
        metric, heads = run_with_heads(module, inputs_embeds=embeddings)
        gradients = torch.autograd.grad(metric.sum(), heads)
        layers = zip(gradients, clean_heads, heads, strict=True)
        effects = [(slope * (new - old.detach())).sum((1, 3)) for slope, new, old in layers]
        return torch.stack(effects, 1).cpu()

    task = clean, corrupted, METRIC
    return Job(
        lambda model: hp.attribution_sweep(model, *task, site="head", progress=False),
        estimate_heads,
    )


def make_edges_job(count=32, length=20):
    """The baseline only runs EAP-IG's passes. It computes no edge's score."""
    clean, corrupted = make_pairs(count, length, length // 2)

    def run_passes(module):
        with torch.no_grad():
            compute_metric(module, input_ids=corrupted.to(module.device))
        for _ in range(EAP_IG_STEPS):
            embeddings = embed_tokens(module, clean).requires_grad_()
            torch.autograd.grad(compute_metric(module, inputs_embeds=embeddings).sum(), embeddings)

    task = clean, corrupted, METRIC
    return Job(
        lambda model: hp.score_edges(model, *task, method="eap-ig", progress=False), run_passes
    )


def make_patchscope_job(layer_count=32, new_token_count=20):
    """The baseline reads the source once, and generates for the whole grid in one batch."""
    source, target = make_pairs(1, 30, 29)
    lengths = {"max_new_tokens": new_token_count, "min_new_tokens": new_token_count}
    layers = list(range(layer_count))

    @torch.no_grad()
    def generate_grid(module):
        output = module.model(source.to(module.device), output_hidden_states=True)
        states = torch.cat([state[:, -1] for state in output.hidden_states[1 : layer_count + 1]])

        def write_states(stream, layer):
            if stream.shape[1] > 1:
                stream[layer::layer_count, -1] = states

        with ExitStack() as stack:
            for layer in layers:
                handle = module.model.layers[layer].register_forward_hook(
                    lambda _, __, stream, layer=layer: write_states(stream, layer)
                )
                stack.enter_context(handle)
            rows = target.repeat(layer_count**2, 1).to(module.device)
            return module.generate(rows, do_sample=False, pad_token_id=0, **lengths).cpu()

    options = {"source_layer": layers, "target_layer": layers, "progress": False} | lengths
    return Job(lambda model: hp.patchscope(model, source, target, **options), generate_grid)
