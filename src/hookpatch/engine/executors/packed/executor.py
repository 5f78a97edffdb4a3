"""The fastest executor, which calls the model's blocks on only the tokens that a patch can affect.

Rows join one growing packed sequence at the block of their first write, so each block runs once for
many cells. A row holds only the tokens that its first change can affect, and takes the keys and
values of earlier tokens from the baseline pass.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from torch import Tensor

from hookpatch.adapters.ends import find_pooled_positions, unembed_states
from hookpatch.adapters.tolerance import is_within_tolerance
from hookpatch.engine.budget import Budget
from hookpatch.engine.errors import UnsupportedError
from hookpatch.engine.executors.base import Executor
from hookpatch.engine.executors.packed.baseline import BaselinePass
from hookpatch.engine.executors.packed.forward_pass import PackedForwardPass
from hookpatch.engine.executors.passes import LogitChunk
from hookpatch.engine.executors.requests import Request, collect_writes, concatenate_sequences
from hookpatch.engine.executors.writes import get_persistent_writes
from hookpatch.engine.plan import Microbatch, PlanInputs
from hookpatch.hooks.edits import get_table_lookup
from hookpatch.hooks.resolved_sites import ActivationStore, ResolvedSite


class PackedExecutor(Executor):
    """Runs packed passes. `trim` also skips the unneeded parts of a row's first and last block."""

    name = "tokens"

    def __init__(self, microbatch: Microbatch, budget: Budget, trim: bool = True) -> None:
        super().__init__(microbatch, budget)
        plan = self.plan
        self.trim = trim
        self.source_activations = ActivationStore()
        passes = self._run_baseline_passes()
        self.baseline, self.baseline_rows = passes[plan.target]
        self.computed_tokens += sum(
            baseline.token_count for baseline in {baseline for baseline, _ in passes.values()}
        )
        self.target_activations = self.baseline.gather_activations(
            self.baseline_rows, plan.resolved_sites
        )
        if plan.source:
            source, rows = passes[plan.source]
            self.source_activations = source.gather_activations(rows, plan.source_resolved_sites)
        if plan.target.readout_positions is None:
            return
        readout_positions = {
            inputs: self._get_readout_positions(inputs) for inputs in plan.scored_inputs
        }
        self.readout_positions = readout_positions[plan.target]
        for inputs in (inputs for inputs in self.inputs_clean_first if inputs in readout_positions):
            (baseline, rows) = passes[inputs]
            (row, readout_index) = np.nonzero(readout_positions[inputs] >= 0)
            states = baseline.final_stream[
                baseline.kv_slots[rows[row], readout_positions[inputs][row, readout_index]]
            ]
            self.store_readout(inputs, self.unembed_states(row, readout_index, states))
        self.vocab_indices = self._get_vocab_indices()

    def _run_baseline_passes(self) -> dict[PlanInputs, tuple[BaselinePass, np.ndarray]]:
        """Return the baseline pass of each `PlanInputs`, and its row indices in that pass."""
        microbatch = self.microbatch
        plan = self.plan
        rows = np.arange(len(self.microbatch))
        target = plan.target
        source = plan.source
        if source and 2 * len(microbatch) <= (self.budget.max_rows or np.inf):
            source_examples = microbatch.get_examples(source)
            target_examples = microbatch.get_examples(target)
            if source_examples.get_shapes(0) == target_examples.get_shapes(
                0
            ) and source_examples.has_same_shared_arguments(target_examples):
                joint_pass = BaselinePass(microbatch, [source, target], plan.resolved_sites)
                return {target: (joint_pass, 2 * rows + 1), source: (joint_pass, 2 * rows)}
        resolved_sites = plan.resolved_sites, plan.source_resolved_sites
        return {
            inputs: (BaselinePass(microbatch, [inputs], sites), rows)
            for inputs, sites in zip(plan.all_inputs, resolved_sites, strict=False)
        }

    def _get_readout_positions(self, inputs: PlanInputs) -> np.ndarray:
        if self.structure.has_per_token_logits:
            return self.microbatch.get_readout_positions(inputs)
        batch = self.microbatch.get_examples(inputs).build_batch(range(len(self.microbatch)))
        if (positions := find_pooled_positions(self.structure, batch)) is None:
            raise UnsupportedError("The classifier does not read exactly one position.")
        return positions[:, None]

    def unembed_states(
        self, row: np.ndarray, readout_index: np.ndarray, states: Tensor
    ) -> Iterator[LogitChunk]:
        """Yield the logits of the final hidden `states`, `[token, d]`, in chunks."""
        chunks = (
            self.budget.get_logit_slices(len(row)) if self.vocab_indices is None else [slice(None)]
        )
        for chunk in chunks:
            yield LogitChunk(
                row[chunk],
                readout_index[chunk],
                unembed_states(self.structure, states[chunk], self.vocab_indices),
            )

    def _get_vocab_indices(self) -> Tensor | None:
        """Return the scorer's vocabulary indices if unembedding only those matches, else None."""
        vocab_indices = self.plan.scorer.vocab_indices if self.plan.scorer else None
        if vocab_indices is None:
            return None
        states = self.baseline.final_stream[
            self.baseline.kv_slots[self.baseline_rows, self.readout_positions[:, 0]]
        ]
        expected = self.readouts[self.plan.target].first_logits[:, vocab_indices]
        with suppress(LookupError, RuntimeError):
            actual = unembed_states(self.structure, states, vocab_indices)
            if is_within_tolerance(
                actual.flatten()[None], expected.flatten()[None], self.structure.tolerance
            ):
                return vocab_indices
        return None

    def get_start_positions(self, sequences: np.ndarray, first_changes: np.ndarray) -> np.ndarray:
        """Return each row's first computed position, at most its last readout position."""
        return self.baseline.recompute_starts[
            self.baseline_rows[sequences],
            np.minimum(first_changes, self.readout_positions.max(1)[sequences]),
        ]

    def get_memory_fraction(self, sequences: np.ndarray, starts: np.ndarray) -> float:
        token_count = int(
            (
                self.baseline.ends[self.baseline_rows[sequences]]
                - self.get_start_positions(sequences, starts)
            ).sum()
        )
        return self.budget.get_memory_fraction(len(sequences), token_count, self.baseline.length)

    def open_pass(
        self, requests: Sequence[Request], read_sites: Sequence[ResolvedSite] = ()
    ) -> _PackedPass:
        forward_pass = _PackedPass(self, requests)
        forward_pass.add_reads(read_sites)
        forward_pass.add_writes(collect_writes(requests), forward_pass.locate)
        self.computed_tokens += forward_pass.count_tokens()
        return forward_pass

    def read_activations(
        self, requests: Sequence[Request], resolved_sites: Sequence[ResolvedSite]
    ) -> ActivationStore:
        with self.open_pass(requests, resolved_sites) as forward_pass:
            forward_pass.run_blocks(
                last=max(resolved_site.block or 0 for resolved_site in resolved_sites)
            )
        activation_store = ActivationStore()
        for resolved_site, packed_values in forward_pass.activation_store.items():
            activation_store[resolved_site] = self.target_activations[resolved_site][
                forward_pass.sequences
            ]
            row, pos = np.nonzero(
                (forward_pass.token_indices >= 0)
                & (forward_pass.token_indices < packed_values.shape[1])
            )
            activation_store[resolved_site][row, pos] = packed_values[
                0, forward_pass.token_indices[row, pos]
            ]
        return activation_store


class _PackedPass(PackedForwardPass):
    def __init__(self, executor: PackedExecutor, requests: Sequence[Request]) -> None:
        self.executor = executor
        self.sequences = concatenate_sequences(requests)
        starts = executor.get_start_positions(
            self.sequences, np.concatenate([request.starts for request in requests])
        )
        super().__init__(
            executor.baseline,
            requests,
            executor.baseline_rows[self.sequences],
            starts,
            executor.trim,
        )
        persistent_writes = get_persistent_writes(
            executor.microbatch, executor.plan.target, self.sequences
        )
        persistent_writes = [
            write for write in persistent_writes if write.resolved_site.block is not None
        ]
        kv_slots = self.sequence_metadata.kv_slots[np.argsort(self.row_order)]
        executor.baseline.persistent_edits.attach_writes(
            self, [persistent_writes], self.token_indices, kv_slots
        )
        # A function edit in the last block may depend on tokens whose logits are not read.
        writes = itertools.chain(persistent_writes, *(request.writes for request in requests))
        last_block_writes = (
            write for write in writes if write.resolved_site.block == len(self.blocks) - 1
        )
        self._trims_last_block = self.trim and all(
            get_table_lookup(write.value) for write in last_block_writes
        )

    def get_token_indices(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        return self.sequences[self.row_order][self.sequence_metadata.row][
            None
        ], self.sequence_metadata.pos[None]

    def compute_logits(self) -> Iterator[LogitChunk]:
        readout_positions = self.executor.readout_positions[self.sequences]
        tokens = np.where(
            readout_positions < 0,
            -1,
            np.take_along_axis(self.token_indices, readout_positions, axis=1),
        )
        row, readout_index = np.nonzero(tokens >= 0)
        if self._trims_last_block:
            self.trim_last_block(np.sort(tokens[row, readout_index]))
        read_tokens = self.indices.add_array(tokens[row, readout_index])
        stream = self.run_blocks(last=len(self.blocks) - 1)
        states = stream[read_tokens(stream.device)]
        self.close()  # Unembedding calls the blocks again as stubs, so remove the hooks first.
        yield from self.executor.unembed_states(row, readout_index, states)
