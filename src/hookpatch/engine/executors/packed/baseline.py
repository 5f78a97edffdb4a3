"""The baseline pass of the packed executor, which computes each shared prompt prefix only once."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookpatch.adapters.attention import reroute_attention
from hookpatch.adapters.attention_call import Attention
from hookpatch.adapters.blocks import Block
from hookpatch.adapters.ends import Arguments, capture_block_arguments
from hookpatch.engine.executors.packed.attention_layout import (
    AttentionLayout,
    choose_attention_layout,
)
from hookpatch.engine.executors.packed.metadata import SequenceMetadata, convert_to_token_major
from hookpatch.engine.executors.packed.persistent_edits import PersistentEdits
from hookpatch.engine.executors.packed.reach import (
    compute_edit_signatures,
    find_recompute_starts,
    get_shared_prefix_lengths,
    is_per_token_tensor,
)
from hookpatch.engine.executors.passes import HookFunctions
from hookpatch.engine.executors.writes import get_persistent_writes
from hookpatch.engine.plan import Microbatch, PlanInputs
from hookpatch.hooks.hook_points import ModuleInput
from hookpatch.hooks.resolved_sites import ActivationStore, ResolvedSite, get_base_sites
from hookpatch.hooks.tensors import (
    find_first_tensor,
    find_input_tensor,
    map_tensors,
    replace_input_tensor,
)
from hookpatch.inputs.examples import Examples
from hookpatch.utils.transfers import IndexBuffer

_EMPTY_TENSOR = torch.empty(0, device="cpu")


@dataclass
class BlockCache:
    """One block's input and attention tensors for each KV slot, where patched rows need them."""

    stream: Tensor = _EMPTY_TENSOR
    keys: Tensor = _EMPTY_TENSOR
    values: Tensor = _EMPTY_TENSOR
    heads: Tensor = _EMPTY_TENSOR


class BaselinePass:
    """Runs examples of one shape, or token ids of mixed lengths on a causal model.

    Rows alternate between the entries of `all_inputs`, so that each prompt follows its paired
    prompt, with which it shares the longest prefix. The pass reads `resolved_sites`, and stores the
    tensors from which rows that are patched at those sites resume.
    """

    def __init__(
        self,
        microbatch: Microbatch,
        all_inputs: list[PlanInputs],
        resolved_sites: Sequence[ResolvedSite],
    ) -> None:
        self.structure = microbatch.structure
        blocks = microbatch.structure.get_blocks()
        items = [
            inputs.examples.items[sequence]
            for sequence in microbatch.sequences
            for inputs in all_inputs
        ]
        examples = Examples(items, all_inputs[0].examples.shared)
        rows = np.arange(len(items))
        persistent_writes = [
            [
                write.remap_rows(rows[i :: len(all_inputs)])
                for write in get_persistent_writes(microbatch, inputs, rows[: len(microbatch)])
            ]
            for i, inputs in enumerate(all_inputs)
        ]
        with HookFunctions(len(rows)) as hook_fns:
            hook_fns.add_writes(
                [
                    [write for write in writes if write.resolved_site.block is None]
                    for writes in persistent_writes
                ]
            )
            self.arguments = capture_block_arguments(
                self.structure, examples.pad_to_max_length().build_batch(rows)
            )
        persistent_writes = [
            [write for write in writes if write.resolved_site.block is not None]
            for writes in persistent_writes
        ]
        embedded = find_input_tensor(blocks[0].call.module, *self.arguments[0])
        assert embedded is not None
        self.length = embedded.shape[1]
        self.ends = np.array([examples.get_token_count(i) or self.length for i in rows.tolist()])
        self.recompute_starts = find_recompute_starts(
            blocks, self.arguments, len(rows), self.length
        )
        """`[example, pos]`: the first position to recompute after a change at each position."""
        edit_signatures = compute_edit_signatures(persistent_writes, len(rows), self.length)
        max_prefix_lengths = np.minimum(self.ends, np.roll(self.ends, 1))
        starts = np.minimum(
            get_shared_prefix_lengths([self.arguments, edit_signatures], self.recompute_starts),
            max_prefix_lengths,
        )
        sequence_metadata = SequenceMetadata(rows, starts, self.ends, self.length)
        self.kv_slots = sequence_metadata.kv_slots
        self.token_count = len(sequence_metadata.row)
        is_read = any(inputs.readout_positions is not None for inputs in all_inputs)
        is_patched = is_read and microbatch.plan.target in all_inputs
        self._patched_blocks = {
            resolved_site.block or 0 for resolved_site in resolved_sites if is_patched
        }
        self.persistent_edits = PersistentEdits()
        self.final_stream = embedded
        self.block_caches: list[BlockCache] = []
        block_count = (
            len(blocks)
            if is_read
            else 1 + max(resolved_site.block or 0 for resolved_site in resolved_sites)
        )
        self._activation_store = self._run_blocks(
            sequence_metadata, blocks[:block_count], persistent_writes, resolved_sites
        )

    def _run_blocks(
        self,
        sequence_metadata: SequenceMetadata,
        blocks: list[Block],
        persistent_writes: list,
        resolved_sites: Sequence[ResolvedSite],
    ) -> ActivationStore:
        with HookFunctions(1) as hook_fns:
            device = self.final_stream.device
            arguments = self.bind_block_arguments(
                sequence_metadata.row, sequence_metadata.pos, hook_fns.indices
            )
            attention_layout = choose_attention_layout(sequence_metadata, device, hook_fns.indices)
            tokens = hook_fns.indices.add_array(
                sequence_metadata.row * self.length + sequence_metadata.pos
            )
            self.final_stream = self.final_stream.flatten(0, 1)[tokens(device)]
            # Patched rows apply persistent edits themselves, so store tensors before those edits.
            self.block_caches = [
                self._attach_block_cache(hook_fns, i, attention_layout) for i in range(len(blocks))
            ]
            self.persistent_edits.attach_writes(
                hook_fns,
                persistent_writes,
                sequence_metadata.token_indices,
                sequence_metadata.kv_slots,
            )
            hook_fns.add_reads(resolved_sites)
            for i, block in enumerate(blocks):
                if self._patched_blocks & {i - 1, i}:
                    self.block_caches[i].stream = self.final_stream
                self.final_stream = call_block(
                    block, arguments(i, self.token_count), self.final_stream.clone()
                )
            hook_fns.validate_hooks_fired()
        return hook_fns.activation_store

    def _attach_block_cache(
        self, hook_fns: HookFunctions, block_index: int, attention_layout: AttentionLayout
    ) -> BlockCache:
        """Return a record that is filled in when the block at `block_index` runs."""
        block = self.structure.get_blocks()[block_index]
        patched_blocks = self._patched_blocks
        stored = BlockCache()

        def route_attention(call: Attention) -> Any:
            keys, values = (
                convert_to_token_major(tensor).contiguous() for tensor in (call.k, call.v)
            )
            if block_index >= min(patched_blocks, default=np.inf):
                stored.keys = keys
                stored.values = values
            return attention_layout.wrap_attention(call, keys, values)

        def store_heads(heads: Tensor) -> Tensor:
            stored.heads = heads[0]
            return heads

        hook_fns.enter_context(reroute_attention(block.attention_call.module, route_attention))
        if block.output_projection and block_index in patched_blocks:
            hook_fns.add_hook(ModuleInput(block.output_projection.module), store_heads)
        return stored

    def get_block_input(self, block_index: int) -> Tensor:
        """Return the residual stream before block `block_index`, which may be one past the last."""
        return (
            self.block_caches[block_index].stream
            if block_index < len(self.block_caches)
            else self.final_stream
        )

    def gather_activations(
        self, rows: np.ndarray, resolved_sites: Sequence[ResolvedSite]
    ) -> ActivationStore:
        kv_slots = IndexBuffer().add_array(self.kv_slots[rows])
        packed_values = (
            (resolved_site, self._activation_store[resolved_site])
            for resolved_site in get_base_sites(resolved_sites)
        )
        return ActivationStore(
            {
                resolved_site: values[0, kv_slots(values.device)]
                for resolved_site, values in packed_values
            }
        )

    def bind_block_arguments(
        self, row: np.ndarray, pos: np.ndarray, indices: IndexBuffer
    ) -> Callable[[int, int], Arguments]:
        """Return a function of a block index and `token_count` that returns the block's arguments.

        The arguments cover the first `token_count` of the tokens at `row` and `pos`.
        """
        gathered: dict[int, Tensor] = {}
        row_index = indices.add_array(row)
        pos_index = indices.add_array(pos)

        def select_tokens(tensor: Tensor, token_count: int) -> Tensor:
            if not is_per_token_tensor(tensor, self.length):
                return tensor  # Masks, which are gathered as attention needs them.
            if id(tensor) not in gathered:
                rows = row_index(tensor.device) % len(tensor)
                gathered[id(tensor)] = tensor[rows, pos_index(tensor.device)][None]
            return gathered[id(tensor)][:, :token_count]

        def get_arguments(block_index: int, token_count: int) -> Arguments:
            module = self.structure.get_blocks()[block_index].call.module
            without_stream = replace_input_tensor(
                module, *self.arguments[block_index], torch.empty(0, device="cpu")
            )
            select = functools.partial(select_tokens, token_count=token_count)
            return map_tensors(select, without_stream)

        return get_arguments


def call_block(block: Block, arguments: Arguments, stream: Tensor) -> Tensor:
    """Run `block` on `stream`, a packed sequence of shape `[token, d]`."""
    args, kwargs = replace_input_tensor(block.call.module, *arguments, stream[None])
    output = find_first_tensor(block.call.module(*args, **kwargs))
    assert output is not None
    return output[0]
