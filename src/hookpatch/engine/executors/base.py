"""`Executor`: the base class of the strategies that run requests on one microbatch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from hookpatch.adapters.tolerance import is_within_tolerance
from hookpatch.engine.budget import Budget
from hookpatch.engine.executors.passes import LogitChunk, Pass
from hookpatch.engine.executors.requests import Request, RequestBuilder
from hookpatch.engine.plan import Microbatch, PlanInputs
from hookpatch.hooks.edits import Edit
from hookpatch.hooks.resolved_sites import ActivationStore, ResolvedSite, get_base_sites
from hookpatch.inputs.positions import pad_indices
from hookpatch.metrics.scorer import LogitReadout, Scorer


@dataclass
class Readout:
    """The parts of the baseline logits that are kept for one `PlanInputs`."""

    first_logits: Tensor
    """`[sequence, vocab]`: the logits at each sequence's first readout position."""
    last_logits: Tensor
    """`[sequence, vocab]`: the logits at each sequence's last readout position."""
    token_scores: Tensor
    """`[sequence, k]`: the metric's value at each readout position, padded with zeros."""


class Executor(ABC):
    """Runs the baseline passes of its microbatch on construction, and stores their outputs."""

    name: str
    target_activations: ActivationStore
    source_activations: ActivationStore
    vocab_indices: Tensor | None = None
    """The vocabulary indices that the metric needs, if the executor can unembed only those."""
    has_verified_gradients = False
    """Whether a pass of this microbatch has been checked for breaks in the gradient path."""

    def __init__(self, microbatch: Microbatch, budget: Budget) -> None:
        self.microbatch = microbatch
        self.plan = microbatch.plan
        self.structure = microbatch.structure
        self.budget = budget
        self.readouts: dict[PlanInputs, Readout] = {}
        self.computed_tokens = 0.0
        """The number of tokens computed so far. A token that skips layers counts as a fraction."""
        self._clean_logits = torch.empty(0, device="cpu")
        if self.plan.needs_unedited_pass:
            unedited_executor = type(self)(
                Microbatch(self.plan.remove_edits(), microbatch.sequences), budget
            )
            self._clean_logits = unedited_executor._clean_logits
        self._next_token_ids = {
            inputs: _get_next_token_ids(microbatch, inputs) for inputs in self.plan.all_inputs
        }

    @abstractmethod
    def open_pass(self, requests: Sequence[Request]) -> Pass:
        """Return a pass over the rows of `requests`, in order, with their writes attached."""

    @abstractmethod
    def read_activations(
        self, requests: Sequence[Request], resolved_sites: Sequence[ResolvedSite]
    ) -> ActivationStore:
        """Return `[row, pos, ...]` at each site, before any cell's edit there, and stop early."""

    @abstractmethod
    def get_memory_fraction(self, sequences: np.ndarray, starts: np.ndarray) -> float:
        """Return the fraction of a pass's memory budget that rows of `sequences` use."""

    def should_add_request(
        self, requests: Sequence[Request], used_fraction: float, request: Request
    ) -> bool:
        """Whether to add `request` to a pass whose `requests` use `used_fraction` of the budget."""
        return used_fraction + self.get_memory_fraction(request.sequences, request.starts) <= 1

    @cached_property
    def cells_per_request(self) -> int:
        """The number of similar cells per request, small enough that requests fill passes well."""
        sequences = np.arange(len(self.microbatch))
        return max(1, int(1 / (8 * self.get_memory_fraction(sequences, 0 * sequences))))

    @cached_property
    def request_builder(self) -> RequestBuilder:
        return RequestBuilder(self.microbatch, self.target_activations, self.source_activations)

    @property
    def scorer(self) -> Scorer:
        assert self.plan.scorer is not None
        return self.plan.scorer

    @property
    def inputs_clean_first(self) -> list[PlanInputs]:
        return self.plan.all_inputs[:: -1 if self.plan.is_source_clean else 1]

    def store_readout(self, inputs: PlanInputs, logit_chunks: Iterable[LogitChunk]) -> None:
        """Store the `Readout` of all baseline logits of `inputs`. Pass the clean inputs first."""
        readout_positions = self.microbatch.get_readout_positions(inputs)
        scorer = self.plan.scorer
        rows = np.arange(len(self.microbatch))
        first_and_last: list[Tensor] = []
        token_scores = None
        is_reference = inputs is self.plan.clean_inputs and not self.plan.needs_unedited_pass
        if scorer and scorer.uses_clean and is_reference:
            logit_chunks = list(logit_chunks)
            self._clean_logits = _scatter_values(logit_chunks, readout_positions.shape)
        for row, readout_index, values in logit_chunks:
            first_and_last = first_and_last or [
                values.new_empty(len(rows), *values.shape[1:]) for _ in range(2)
            ]
            for end_logits, end_index in zip(
                first_and_last, (0 * rows, (readout_positions >= 0).sum(1) - 1), strict=True
            ):
                end_logits[row[readout_index == end_index[row]]] = values[
                    readout_index == end_index[row]
                ]
            scores = (
                self.score_tokens(inputs, row, readout_index, values)
                if scorer
                else values.new_zeros(len(row))
            )
            token_scores = _scatter_values(
                [LogitChunk(row, readout_index, scores)], readout_positions.shape, token_scores
            )
        assert token_scores is not None
        self.readouts[inputs] = Readout(first_and_last[0], first_and_last[1], token_scores)

    def score_tokens(
        self,
        inputs: PlanInputs,
        sequences: np.ndarray,
        readout_index: np.ndarray,
        logits: Tensor,
        is_full_vocab: bool = True,
    ) -> Tensor:
        """Return the metric's value for each token in `logits`.

        If `is_full_vocab` is false, `logits` holds only the entries of `vocab_indices`.
        """
        reading = LogitReadout(
            logits,
            run_indices=torch.from_numpy(self.microbatch.sequences[sequences]),
            next_token_ids=torch.from_numpy(self._next_token_ids[inputs][sequences, readout_index]),
            clean_logits=lambda: self._clean_logits[sequences, readout_index],
            vocab_indices=None if is_full_vocab else self.vocab_indices,
        )
        return self.scorer.score(reading)

    def get_baseline_scores(self, inputs: PlanInputs | None = None) -> Tensor:
        """Return each sequence's baseline score on `inputs`, by default the target inputs."""
        inputs = inputs or self.plan.target
        readout_counts = (self.microbatch.get_readout_positions(inputs) >= 0).sum(1)
        return self.scorer.reduce_token_values(self.readouts[inputs].token_scores, readout_counts)

    def score_rows(self, sequences: np.ndarray, logit_chunks: Iterable[LogitChunk]) -> Tensor:
        """Return the score of each row of a patched pass, given the rows' sequences and logits."""
        target = self.plan.target
        token_scores = self.readouts[target].token_scores[sequences]
        for row, readout_index, values in logit_chunks:
            scores = self.score_tokens(
                target, sequences[row], readout_index, values, is_full_vocab=False
            )
            token_scores[row, readout_index] = scores.to(token_scores)
        return self.scorer.reduce_token_values(
            token_scores, (self.microbatch.get_readout_positions(target) >= 0).sum(1)[sequences]
        )

    def run_requests(self, requests: Sequence[Request]) -> Tensor:
        """Return the score of each row of `requests`."""
        with self.open_pass(requests) as forward_pass:
            return self.score_rows(forward_pass.sequences, forward_pass.compute_logits())

    def has_baseline_logits(self, request: Request, inputs: PlanInputs) -> bool:
        """Whether the last logits of `request` match its sequences' baseline logits on `inputs`."""
        last_readout_index = (self.microbatch.get_readout_positions(self.plan.target) >= 0).sum(
            1
        ) - 1
        expected = self.readouts[inputs].last_logits
        expected = expected if self.vocab_indices is None else expected[:, self.vocab_indices]
        actual = expected.clone()
        with self.open_pass([request]) as forward_pass:
            for row, readout_index, values in forward_pass.compute_logits():
                sequences = forward_pass.sequences[row]
                actual[sequences[readout_index == last_readout_index[sequences]]] = values[
                    readout_index == last_readout_index[sequences]
                ]
        return is_within_tolerance(
            actual[request.sequences], expected[request.sequences], self.structure.tolerance
        )

    def get_baseline_outputs(self, row: int) -> list[Tensor]:
        """Return baseline outputs of the sequence in `row`, to compare with another executor's."""
        if self.readouts:
            return [
                self.readouts[inputs].last_logits[row, None] for inputs in self.plan.scored_inputs
            ]
        outputs = []
        for resolved_site in get_base_sites(self.plan.resolved_sites):
            positions = self.microbatch.get_edit_positions(
                self.plan.target, Edit(resolved_site, None)
            )
            length = (positions[row] >= 0).sum()
            values = self.target_activations[resolved_site][row, :length]
            outputs.append(
                values[..., :length]
                if resolved_site.has_key_axis and not resolved_site.site.stack
                else values
            )
        return outputs


def _get_next_token_ids(microbatch: Microbatch, inputs: PlanInputs) -> np.ndarray:
    """Return `[sequence, k]`: the token id after each readout position, or -1."""
    if inputs.readout_positions is None:
        return np.empty(0)
    in_decoder = microbatch.structure.wrapper.is_encoder_decoder
    readout_positions = microbatch.get_readout_positions(inputs)
    rows = [
        inputs.examples.get_token_ids(sequence, in_decoder) or []
        for sequence in microbatch.sequences
    ]
    ids = pad_indices([*rows, range(readout_positions.max() + 2)])[:-1]
    return np.take_along_axis(ids, readout_positions + 1, axis=1)


def _scatter_values(
    logit_chunks: Sequence[LogitChunk], shape: tuple[int, ...], table: Tensor | None = None
) -> Tensor:
    """Write the values of `logit_chunks` into `table`, `[row, k, ...]`, which defaults to zeros."""
    template = logit_chunks[0].values
    table = template.new_zeros(*shape, *template.shape[1:]) if table is None else table
    for row, readout_index, values in logit_chunks:
        table[row, readout_index] = values
    return table
