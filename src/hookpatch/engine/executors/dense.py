"""Executors that call the model's `forward` on full sequences, and so support any module."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookpatch.adapters.probe import PROBE_ROW_COUNT, is_per_example
from hookpatch.adapters.trace import Call
from hookpatch.adapters.wrapper import get_logits
from hookpatch.engine.budget import Budget
from hookpatch.engine.executors.base import Executor
from hookpatch.engine.executors.passes import LogitChunk, Pass
from hookpatch.engine.executors.requests import Request, collect_writes, concatenate_sequences
from hookpatch.engine.executors.writes import get_persistent_writes
from hookpatch.engine.plan import Microbatch, PlanInputs
from hookpatch.errors import InputError
from hookpatch.hooks.resolved_sites import ActivationStore, ResolvedSite
from hookpatch.hooks.state import StopPass, patch_attribute, stub_forward
from hookpatch.hooks.tensors import map_tensors
from hookpatch.inputs.examples import Examples


class DensePass(Pass):
    """Runs `sequences` of `inputs` as the rows of one batch, with their persistent edits."""

    def __init__(
        self, microbatch: Microbatch, inputs: PlanInputs, sequences: np.ndarray, budget: Budget
    ) -> None:
        super().__init__(len(sequences))
        self.microbatch = microbatch
        self.inputs = inputs
        self.sequences = sequences
        self.budget = budget
        self.add_writes([get_persistent_writes(microbatch, inputs, sequences)], runs_once=False)

    def get_token_indices(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        return self.sequences[:, None], np.arange(length)[None]

    def compute_logits(self) -> Iterator[LogitChunk]:
        readout_positions = self.microbatch.get_readout_positions(self.inputs)
        lengths = self.inputs.lengths[self.microbatch.sequences]
        row, readout_index = np.nonzero(readout_positions[self.sequences] >= 0)
        offset_from_end = readout_positions[self.sequences][row, readout_index] - lengths[0]
        logits = self._compute_batch_logits(last=int(-offset_from_end.min()))
        if not self.microbatch.structure.has_per_token_logits:
            yield LogitChunk(
                row, readout_index, logits.reshape(len(row), *(logits.shape[1:] or [1]))
            )
            return
        if -offset_from_end.min() > logits.shape[1]:
            raise InputError(
                f"This model gives logits for its last {logits.shape[1]} position(s) only."
            )
        for chunk in self.budget.get_logit_slices(len(row)):
            yield LogitChunk(
                row[chunk], readout_index[chunk], logits[row[chunk], offset_from_end[chunk]]
            )

    def _compute_batch_logits(self, last: int) -> Tensor:
        softmax = self.microbatch.structure.final_softmax
        scorer = self.microbatch.plan.scorer
        before_softmax: list[Tensor] = []

        def store_logits(logits: Tensor) -> Tensor:
            before_softmax.append(logits)
            return logits

        if softmax and scorer and scorer.raw_logits:
            self.add_hook(softmax, store_logits)
        output = self._run_forward(last)
        logits = before_softmax[-1] if before_softmax else get_logits(output)
        if logits.shape[:1] != (self.row_count,):
            raise InputError(
                f"The model's output, {tuple(logits.shape)}, has no row for each example."
            )
        return logits

    def run_until_read(self) -> ActivationStore:
        """Run until all requested activations are read, and return them."""
        with suppress(StopPass):
            self._run_forward(last=1)
        return self.activation_store

    def _run_forward(self, last: int) -> Any:
        structure = self.microbatch.structure
        examples = self.microbatch.get_examples(self.inputs)
        unique_rows, inverse_indices = np.unique(self.sequences, return_inverse=True)
        index = torch.from_numpy(inverse_indices)
        unique_batch = Examples(examples.items).build_batch(unique_rows.tolist())
        batch = map_tensors(lambda tensor: tensor[index], unique_batch) | examples.shared
        # Keep all positions if a hook function runs after the model would drop the earlier ones.
        output = structure.wrapper(
            batch, last=last if self.last_hook_order <= structure.full_sequence_end else None
        )
        self.validate_hooks_fired()
        return output


class BatchedExecutor(Executor):
    """Runs many cells in one pass, as rows of one batch."""

    name = "stacked"

    def __init__(self, microbatch: Microbatch, budget: Budget) -> None:
        super().__init__(microbatch, budget)
        plan = self.plan
        activation_stores = {}
        for inputs in self.inputs_clean_first:
            with self._open_baseline_pass(inputs) as forward_pass:
                resolved_sites = (
                    plan.resolved_sites if inputs is plan.target else plan.source_resolved_sites
                )
                forward_pass.add_reads(resolved_sites, then_stop=inputs.readout_positions is None)
                if inputs.readout_positions is None:
                    forward_pass.run_until_read()
                else:
                    self.store_readout(inputs, forward_pass.compute_logits())
            activation_stores[inputs is plan.target] = forward_pass.activation_store
            self.computed_tokens += len(microbatch) * self._get_sequence_length()
        self.target_activations = activation_stores[True]
        self.source_activations = activation_stores.get(False, ActivationStore())

    def _get_sequence_length(self) -> int:
        return self.budget.count_positions(self.plan.target.examples, self.microbatch.sequences[0])

    def _get_computed_fraction(self, requests: Sequence[Request]) -> float:
        """Return the fraction of the model that a pass of `requests` runs."""
        return 1

    def _open_baseline_pass(self, inputs: PlanInputs) -> DensePass:
        return DensePass(self.microbatch, inputs, np.arange(len(self.microbatch)), self.budget)

    def open_pass(
        self, requests: Sequence[Request], read_sites: Sequence[ResolvedSite] = ()
    ) -> DensePass:
        forward_pass = DensePass(
            self.microbatch, self.plan.target, concatenate_sequences(requests), self.budget
        )
        forward_pass.add_reads(read_sites, then_stop=True)
        forward_pass.add_writes(collect_writes(requests))
        self.computed_tokens += (
            forward_pass.row_count
            * self._get_sequence_length()
            * self._get_computed_fraction(requests)
        )
        return forward_pass

    def read_activations(
        self, requests: Sequence[Request], resolved_sites: Sequence[ResolvedSite]
    ) -> ActivationStore:
        with self.open_pass(requests, resolved_sites) as forward_pass:
            return forward_pass.run_until_read()

    def get_memory_fraction(self, sequences: np.ndarray, starts: np.ndarray) -> float:
        return self.budget.get_dense_memory_fraction(
            len(sequences), self.plan.target, self.microbatch.sequences[0]
        )


class ReferenceExecutor(BatchedExecutor):
    """Runs one pass per cell, on the same batch as the baseline pass. It makes no assumptions."""

    name = "plain"
    cells_per_request = 1

    def should_add_request(
        self, requests: Sequence[Request], used_fraction: float, request: Request
    ) -> bool:
        return False

    def _expand_to_microbatch(self, request: Request) -> list[Request]:
        writes = [write.remap_rows(request.sequences) for write in request.writes]
        all_rows = np.arange(len(self.microbatch))
        return [Request(request.cells[0] + 0 * all_rows, all_rows, 0 * all_rows, writes)]

    def run_requests(self, requests: Sequence[Request]) -> Tensor:
        return super().run_requests(self._expand_to_microbatch(*requests))[requests[0].sequences]

    def read_activations(
        self, requests: Sequence[Request], resolved_sites: Sequence[ResolvedSite]
    ) -> ActivationStore:
        activation_store = super().read_activations(
            self._expand_to_microbatch(*requests), resolved_sites
        )
        return ActivationStore(
            {
                resolved_site: values[requests[0].sequences]
                for resolved_site, values in activation_store.items()
            }
        )


class LayerSkippingExecutor(BatchedExecutor):
    """A `BatchedExecutor` that replays the outputs of modules that finish before the first edit."""

    name = "layers"

    def _open_baseline_pass(self, inputs: PlanInputs) -> DensePass:
        forward_pass = super()._open_baseline_pass(inputs)
        if inputs is self.plan.target and inputs.readout_positions is not None:
            self._outputs: dict[Call, Any] = {}
            orders = {resolved_site.trace_order for resolved_site in self.plan.resolved_sites}
            for call in {call for order in orders for call in self._find_replayable_calls(order)}:
                caching_forward = functools.partial(self._cache_output, call, call.module.forward)
                forward_pass.enter_context(patch_attribute(call.module, "forward", caching_forward))
        return forward_pass

    def _get_computed_fraction(self, requests: Sequence[Request]) -> float:
        return (
            1
            - min(request.first_site.trace_order for request in requests)
            / self.structure.trace.root.end
        )

    def _cache_output(self, call: Call, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        self._outputs[call] = map_tensors(torch.clone, output)
        return output

    def _find_replayable_calls(self, order: int) -> Iterator[Call]:
        calls = self.structure.trace.calls
        # A site that selects one call of a module counts the earlier calls, so those must run.
        resolved_sites = *self.plan.resolved_sites, *self.plan.persistent_resolved_sites
        counted_modules = {
            getattr(resolved_site.point, "module", None)
            for resolved_site in resolved_sites
            if resolved_site.call
        }

        def can_replay(call: Call) -> bool:
            has_batch_axis = (call.output_shape or ())[:1] == (PROBE_ROW_COUNT,)
            is_independent = len(calls[call.module]) == 1 and not call.has_side_effects
            has_counted_call = counted_modules and any(
                inner.module in counted_modules for inner in call.iter_calls()
            )
            return call.end <= order and has_batch_axis and is_independent and not has_counted_call

        finished = self.structure.trace.root.find_outermost_calls(can_replay)
        # A module without parameters is cheap to run, and may modify its input in place.
        return (call for call in finished if next(call.module.parameters(), None) is not None)

    def open_pass(
        self, requests: Sequence[Request], read_sites: Sequence[ResolvedSite] = ()
    ) -> DensePass:
        forward_pass = super().open_pass(requests, read_sites)
        rows = forward_pass.indices.add_array(forward_pass.sequences)

        def select_rows(tensor: Tensor) -> Tensor:
            has_batch_axis = is_per_example(tensor, len(self.microbatch))
            return tensor[rows(tensor.device)] if has_batch_axis else tensor.clone()

        for call in self._find_replayable_calls(
            min(request.first_site.trace_order for request in requests)
        ):
            if call in self._outputs:
                replay = functools.partial(map_tensors, select_rows, self._outputs[call])
                forward_pass.enter_context(stub_forward(call.module, replay))
        return forward_pass

    def should_add_request(
        self, requests: Sequence[Request], used_fraction: float, request: Request
    ) -> bool:
        # A pass starts at its earliest request, so later requests are added only to a small pass.
        is_worthwhile = (
            used_fraction < 0.15
            or request.first_site.trace_order == requests[0].first_site.trace_order
        )
        return is_worthwhile and super().should_add_request(requests, used_fraction, request)
