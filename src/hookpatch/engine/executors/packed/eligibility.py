"""Determines from a model's trace and inputs which optimizations of the packed executor apply."""

import numpy as np
import torch
from torch import Tensor, nn

from hookpatch.adapters.blocks import Block
from hookpatch.adapters.ends import capture_block_arguments
from hookpatch.adapters.stacks import get_non_sequential_reason
from hookpatch.adapters.structure import ModelStructure
from hookpatch.adapters.wrapper import INPUT_IDS
from hookpatch.engine.executors.packed.reach import is_per_token_tensor
from hookpatch.hooks.state import get_user_hooks
from hookpatch.hooks.tensors import iter_tensors
from hookpatch.inputs.examples import Examples
from hookpatch.utils import compat


def can_pack(structure: ModelStructure) -> bool:
    """Whether positions interact only in attention calls that can be rerouted."""
    wrapper = structure.wrapper
    if (
        not wrapper.is_transformers_model
        or wrapper.is_encoder_decoder
        or not structure.is_transformer
    ):
        return False
    if _has_user_hooks(wrapper.module):
        return False  # A user's hook may depend on rows and positions in undetectable ways.
    if any(map(compat.is_activated_lora, wrapper.module.modules())):
        # Such layers get their offsets from the model's `forward`, which packing bypasses.
        return False
    blocks = structure.get_blocks()
    if get_non_sequential_reason(blocks):
        return False
    return all(_is_packable_block(block, blocks[0].call.start) for block in blocks)


def _is_packable_block(block: Block, first_start: int) -> bool:
    """Whether `block` mixes tokens only in one attention call, whose mask is built beforehand."""
    attending = (
        block.attention_nodes[0].attention_record if len(block.attention_nodes) == 1 else None
    )
    if (
        attending is None
        or not attending.supports_dense_masks
        or attending.mask_timestamp > first_start
    ):
        return False
    # A block that generates its own position indices would number the whole packed sequence.
    counts_positions = any(
        block.shape[1] in call.arange_lengths for call in block.call.iter_calls()
    )
    return not (counts_positions or block.has_convolution or _has_unpackable_argument(block))


def _has_unpackable_argument(block: Block) -> bool:
    """Whether an argument varies by example or position, but is neither per-token nor a mask."""
    row_count, length, _ = block.shape
    return any(
        shape == (row_count,) or (len(shape) == 4 and shape[2] == length != shape[3])
        for shape in block.call.argument_shapes
    )


def can_trim(structure: ModelStructure) -> bool:
    """Whether each output projection takes `[example, pos, d]`, so that rows can join there."""
    return all(
        block.output_projection is None
        or (block.output_projection.input_shape or ())[:-1] == block.shape[:2]
        for block in structure.get_blocks()
    )


def _has_user_hooks(root: nn.Module) -> bool:
    return any(get_user_hooks(module) for module in root.modules())


def can_mix_lengths(structure: ModelStructure, examples: Examples) -> bool:
    """Whether a token's block arguments are independent of the length of its prompt.

    This is false for rotary embeddings that rescale beyond some length.
    """
    if not (examples.has_only_token_ids and structure.is_causal):
        return False
    lengths = [len(item[INPUT_IDS]) for item in examples.items]
    if min(lengths) == max(lengths):
        return True
    if structure.wrapper.is_rope_rescaled_at(max(lengths)):
        return False
    longest_ids = examples.items[int(np.argmax(lengths))][INPUT_IDS]
    # Position 0 has no rotation at any scale, so one token would show no difference.
    shortest_length = max(2, min(lengths))

    def get_per_token_block_inputs(length: int) -> list[Tensor]:
        tensors = iter_tensors(
            capture_block_arguments(structure, {INPUT_IDS: longest_ids[None, :length]})
        )
        return [
            tensor[:, :shortest_length]
            for _, tensor in tensors
            if is_per_token_tensor(tensor, length)
        ]

    try:
        long_inputs = get_per_token_block_inputs(len(longest_ids))
        short_inputs = get_per_token_block_inputs(shortest_length)
        return len(long_inputs) == len(short_inputs) and all(
            map(torch.allclose, long_inputs, short_inputs, strict=True)
        )
    except Exception:  # The model cannot run with its blocks stubbed out.
        return False
