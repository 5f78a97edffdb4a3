"""`PackedForwardPass`: one pass that the rows of many requests join, block by block."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookpatch.adapters.attention import reroute_attention
from hookpatch.adapters.attention_call import Attention
from hookpatch.engine.executors.packed.attention_layout import choose_attention_layout
from hookpatch.engine.executors.packed.baseline import BaselinePass, call_block
from hookpatch.engine.executors.packed.metadata import (
    SequenceMetadata,
    convert_to_token_major,
    locate_in_packed_sequence,
)
from hookpatch.engine.executors.packed.trimming import trim_after_attention, trim_attention
from hookpatch.engine.executors.passes import Pass
from hookpatch.engine.executors.requests import Request, collect_writes
from hookpatch.hooks.edits import TableLookup
from hookpatch.hooks.hook_points import ModuleOutput
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.hooks.tensors import HookFunction

# A row joins a block at one of three stages.
_BEFORE_ATTENTION, _AFTER_ATTENTION, _AT_OUTPUT, _STAGE_COUNT = range(4)


class PackedForwardPass(Pass):
    """Each row of `requests` resumes one of the `rows` of `baseline`, at its entry of `starts`."""

    def __init__(
        self,
        baseline: BaselinePass,
        requests: Sequence[Request],
        rows: np.ndarray,
        starts: np.ndarray,
        trim: bool,
    ) -> None:
        super().__init__(rows=1)
        self.baseline = baseline
        self.blocks = baseline.structure.get_blocks()
        self.trim = trim
        self._requests = requests
        self.hook_fns: dict[ResolvedSite, list[tuple[HookFunction, bool]]] = defaultdict(list)
        self.callback(self.hook_fns.clear)
        stages = np.concatenate(
            [
                np.full(len(request.sequences), self._get_stage(request.first_site))
                for request in requests
            ]
        )
        self.row_order = order = np.lexsort((-starts, rows, stages))
        rows = rows[order]
        starts = starts[order]
        stages = stages[order]
        if stages[0] % _STAGE_COUNT == _AFTER_ATTENTION:
            stages[0] -= 1  # Attention cannot be called on zero tokens.
        kv_slots = baseline.kv_slots[rows]
        self.sequence_metadata = SequenceMetadata(
            rows,
            starts,
            baseline.ends[rows],
            baseline.length,
            stages,
            baseline.token_count,
            kv_slots,
        )
        self._attention_layout = choose_attention_layout(
            self.sequence_metadata, baseline.final_stream.device, self.indices
        )
        self.token_indices = self.sequence_metadata.token_indices[np.argsort(order)]
        """`[row, pos]`, with rows in request order: the index in the packed sequence, or -1."""
        self.locate = functools.partial(locate_in_packed_sequence, self.token_indices)
        self._baseline_slots = self.indices.add_array(
            kv_slots[self.sequence_metadata.row, self.sequence_metadata.pos]
        )
        self._get_block_arguments = baseline.bind_block_arguments(
            rows[self.sequence_metadata.row], self.sequence_metadata.pos, self.indices
        )
        self._first_block = int(stages[0]) // _STAGE_COUNT

    def count_tokens(self) -> float:
        """Return the number of tokens, each weighted by the fraction of the blocks that it runs."""
        sequence_metadata = self.sequence_metadata
        fractions = 1 - sequence_metadata.stages / (_STAGE_COUNT * len(self.blocks))
        return float((sequence_metadata.ends - sequence_metadata.starts) @ fractions)

    def trim_last_block(self, tokens: np.ndarray) -> None:
        """Run the modules after the last block's attention on only `tokens`."""
        trim_after_attention(self, self.blocks[-1], tokens, list(self.hook_fns))

    def add_hook_fn(
        self, resolved_site: ResolvedSite, hook_fn: HookFunction, runs_once: bool = True
    ) -> None:
        """Defer `hook_fn` until its block is reached, when the rows that run there are known."""
        self.hook_fns[resolved_site].append((hook_fn, runs_once))

    def _get_stage(self, resolved_site: ResolvedSite) -> int:
        assert resolved_site.block is not None
        block = self.blocks[resolved_site.block]
        stage = _BEFORE_ATTENTION
        if resolved_site.point == ModuleOutput(block.call.module):
            stage = _AT_OUTPUT
        elif (
            self.trim
            and block.output_projection
            and resolved_site.trace_order >= block.output_projection.start
        ):
            stage = _AFTER_ATTENTION
        return resolved_site.block * _STAGE_COUNT + stage

    def run_blocks(self, last: int) -> Tensor:
        """Run through block `last`, and return the residual stream after it."""
        stream = self.baseline.final_stream[:0]
        for block_index in range(self._first_block, last + 1):
            stream = self._append_joining_rows(
                stream, self.baseline.get_block_input(block_index), block_index, _AFTER_ATTENTION
            )
            if len(stream):
                self._reroute_attention(block_index, len(stream))
                for resolved_site, hook_fn, runs_once in self._get_block_hook_fns(
                    block_index, on_joined=False
                ):
                    super().add_hook_fn(resolved_site, hook_fn, runs_once)
                stream = call_block(
                    self.blocks[block_index],
                    self._get_block_arguments(block_index, len(stream)),
                    stream,
                )
            stream = self._append_joining_rows(
                stream, self.baseline.get_block_input(block_index + 1), block_index, _AT_OUTPUT
            )
            for _, hook_fn, _ in self._get_block_hook_fns(block_index, on_joined=True):
                stream = hook_fn(stream[None])[0]
        self.validate_hooks_fired()
        return stream

    def _append_joining_rows(
        self, stream: Tensor, stored: Tensor, block_index: int, stage: int
    ) -> Tensor:
        end = self.sequence_metadata.count_tokens_through_stage(block_index * _STAGE_COUNT + stage)
        if end <= len(stream):
            return stream
        joining_slots = self._baseline_slots(stored.device)[len(stream) : end]
        return torch.cat([stream.to(stored.device), stored[joining_slots]])

    def _reroute_attention(self, block_index: int, token_count: int) -> None:
        block = self.blocks[block_index]
        stored = self.baseline.block_caches[block_index]
        sequence_metadata = self.sequence_metadata

        def route_attention(call: Attention) -> Any:
            pairs = ((stored.keys, call.k), (stored.values, call.v))
            keys, values = (torch.cat([old, convert_to_token_major(new)]) for old, new in pairs)
            return self._attention_layout.wrap_attention(call, keys, values)

        self.enter_context(reroute_attention(block.attention_call.module, route_attention))
        attending_count = sequence_metadata.count_tokens_through_stage(
            block_index * _STAGE_COUNT + _BEFORE_ATTENTION
        )
        if self.trim and self._is_attention_overwritten(block_index):
            attending_count = min(attending_count, self._attention_layout.min_token_count)
        if attending_count < token_count:
            kv_slots = self._baseline_slots(stored.heads.device)[attending_count:token_count]
            trim_attention(self, block, attending_count, stored.heads[kv_slots])

    def _is_attention_overwritten(self, block_index: int) -> bool:
        """Whether a block's attention output is entirely overwritten, as in path patching."""
        resolved_sites = [
            resolved_site for resolved_site in self.hook_fns if resolved_site.block == block_index
        ]
        pre_attention_sites = [
            resolved_site
            for resolved_site in resolved_sites
            if self._get_stage(resolved_site) % _STAGE_COUNT == _BEFORE_ATTENTION
        ]
        head_site = next(
            (
                resolved_site
                for resolved_site in resolved_sites
                if resolved_site.site.kind == "head"
            ),
            None,
        )
        if pre_attention_sites or head_site is None or len(self.hook_fns[head_site]) > 1:
            return False
        stages = self.sequence_metadata.stages[np.argsort(self.row_order)]
        written = (stages > block_index * _STAGE_COUNT + _BEFORE_ATTENTION)[:, None] | (
            self.token_indices < 0
        )
        for resolved_site, value, tokens in itertools.chain(*collect_writes(self._requests)):
            if (
                resolved_site == head_site
                and tokens.units is None
                and isinstance(value, TableLookup)
            ):
                written[tokens.row, tokens.pos] = True
        return bool(written.all())

    def _get_block_hook_fns(
        self, block_index: int, on_joined: bool
    ) -> list[tuple[ResolvedSite, HookFunction, bool]]:
        """Return the hook functions inside a block or, if `on_joined`, those on its output.

        The latter apply after more rows have joined. A module hook cannot apply them, because those
        rows have not run through the block. The joined rows already include the persistent edits of
        the block's output, which are the hook functions for which `runs_once` is false.
        """
        return [
            (resolved_site, hook_fn, runs_once)
            for resolved_site, hook_fns in self.hook_fns.items()
            for hook_fn, runs_once in hook_fns
            if resolved_site.block == block_index
            and on_joined
            == (runs_once and self._get_stage(resolved_site) % _STAGE_COUNT == _AT_OUTPUT)
        ]
