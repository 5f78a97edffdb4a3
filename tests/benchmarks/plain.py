"""The baseline loop: raw hooks, all examples in one batch, and one forward pass for each cell."""

from contextlib import ExitStack

import torch
from harness import time_sampled_cells

from references.hooks import (
    MLP_PATTERNS,
    OUTPUT_PROJECTION_PATTERNS,
    find_blocks,
    find_modules,
    hook_input,
    hook_output,
)


def make_text_batch(model, prompts):
    """Pad on the left, so that only the last position needs logits."""
    ids = [torch.tensor(model.encoder.tokenize_prompt(prompt)) for prompt in prompts]
    mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(i) for i in ids], True, 0, "left")
    batch = {"input_ids": torch.nn.utils.rnn.pad_sequence(ids, True, 0, "left")}
    if not mask.all():
        batch |= {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    return batch | {"use_cache": False, "logits_to_keep": 1}


def make_logit_diff_fn(model, pairs):
    answers, foils = (
        torch.tensor([model.tokenizer.encode(text, add_special_tokens=False) for text in texts])
        for texts in (pairs.answers, pairs.foils)
    )
    return lambda logits: (logits[:, -1].gather(1, answers) - logits[:, -1].gather(1, foils))[:, 0]


def register_edit_hook(module, kind, layer, edit):
    block = find_blocks(module)[layer] if isinstance(layer, int) else layer
    if kind == "resid_pre":
        return hook_input(block, edit)
    if kind == "head":
        return hook_input(find_modules(block, OUTPUT_PROJECTION_PATTERNS)[0], edit)
    mlp = find_modules(block, MLP_PATTERNS)[0]
    if kind == "neuron":
        return hook_input(find_modules(mlp, ["c_proj|down_proj"])[0], edit)
    return hook_output(mlp, edit)


def get_cell_index(module, kind, cell, width):
    """Return the activation index that a cell, (layer, head or position or neuron), selects."""
    if kind == "head":
        size = width // module.config.num_attention_heads
        return ..., slice(cell[1] * size, (cell[1] + 1) * size)
    return (..., cell[1]) if kind == "neuron" else (slice(None), cell[1])


@torch.no_grad()
def time_sweep(module, source, target, metric, kind, cells, fill=None, seconds=6):
    """Return the seconds for all cells, and each example's value in those that were run."""
    blocks = find_blocks(module)

    def record_activations():
        cache = {}
        with ExitStack() as stack:
            for layer in {cell[0] for cell in cells}:
                stack.enter_context(
                    register_edit_hook(
                        module, kind, blocks[layer], lambda x, n=layer: cache.setdefault(n, x)
                    )
                )
            metric(module(**source).logits)
        if source is not target:
            metric(module(**target).logits)
        return {layer: fill(x) for layer, x in cache.items()} if fill else cache

    def run_cell(cache, cell):
        def edit(x):
            x, index = x.clone(), get_cell_index(module, kind, cell, x.shape[-1])
            x[index] = cache[cell[0]][index]
            return x

        with register_edit_hook(module, kind, blocks[cell[0]], edit):
            return metric(module(**target).logits).float().cpu().numpy()

    return time_sampled_cells(record_activations, run_cell, cells, seconds)
