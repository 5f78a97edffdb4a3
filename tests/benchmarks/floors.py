"""Lower bounds on run time: the required matmul FLOPs divided by the measured peak FLOP rate."""

import numpy as np
from harness import measure_peak_flops

from references.hooks import MLP_PATTERNS, OUTPUT_PROJECTION_PATTERNS, find_blocks, find_modules


def _count_flops_per_token(module):
    """Return the FLOPs for one token in the weight matrices of `module`."""
    return sum(2 * weight.numel() for weight in module.parameters() if weight.ndim == 2)


def estimate_sweep_seconds(model, pairs, kind):
    """Return the minimum seconds to patch every head, or the stream at every layer and position.

    A sequence is counted from its first changed token and from its patched layer. In the last
    block, only one token is needed after attention. Attention and the logits are not counted.
    """
    blocks = find_blocks(model.module)
    block_flops, layer_count = _count_flops_per_token(blocks[0]), len(blocks)
    post_attention_flops = _count_flops_per_token(
        find_modules(blocks[0], MLP_PATTERNS)[0]
    ) + _count_flops_per_token(find_modules(blocks[0], OUTPUT_PROJECTION_PATTERNS)[0])

    def count_sequence_flops(tokens, first_layer):
        return (
            tokens * (layer_count - first_layer) * block_flops - (tokens - 1) * post_attention_flops
        )

    total, prefixes = 0, set()
    for prompts in zip(pairs.clean, pairs.corrupted, strict=True):
        clean, corrupted = (model.encoder.tokenize_prompt(prompt) for prompt in prompts)
        prefixes |= {tuple(ids[: n + 1]) for ids in (clean, corrupted) for n in range(len(ids))}
        differing = len(clean) - np.flatnonzero(np.not_equal(clean, corrupted))
        if kind == "head":
            rows = [
                count_sequence_flops(differing[0], n)
                - differing[0] * (block_flops - post_attention_flops)
                for n in range(layer_count)
            ]
            total += model.module.config.num_attention_heads * sum(rows)
        else:
            total += sum(count_sequence_flops(tokens, 0) for tokens in differing)
            total += sum(
                count_sequence_flops(t + 1, n)
                for t in range(differing[0])
                for n in range(1, layer_count)
            )
    return (total + len(prefixes) * layer_count * block_flops) / measure_peak_flops()


def estimate_decoding_seconds(module, tokens):
    """Return the minimum seconds to generate `tokens` tokens, none shared between sequences."""
    blocks = sum(map(_count_flops_per_token, find_blocks(module)))
    return (
        tokens
        * (blocks + _count_flops_per_token(module.get_output_embeddings()))
        / measure_peak_flops()
    )
