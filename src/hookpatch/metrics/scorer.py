"""`Scorer`: a metric bound to a dataset, with the properties that the engine needs to evaluate it.

A scorer computes one value for each readout token. A run's score is the sum or the mean of those
values, so the logits of a long text never have to be in memory all at once.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from hookpatch.inputs.positions import pad_indices


@dataclass
class LogitReadout:
    """The logits at a set of readout tokens, in at least float32 precision."""

    logits: Tensor
    """`[token, vocab]`, or `[token, len(vocab_indices)]` if `vocab_indices` is set."""
    run_indices: Tensor
    """`[token]`: the index of the run that each token belongs to."""
    next_token_ids: Tensor
    """`[token]`: the id of the next token in the same run, or -1."""
    clean_logits: Callable[[], Tensor]
    """Returns the full-vocabulary logits of the same tokens in the clean run."""
    vocab_indices: Tensor | None = None

    def __post_init__(self) -> None:
        self.logits = upcast_logits(self.logits)

    @property
    def clean(self) -> Tensor:
        return upcast_logits(self.clean_logits()).to(self.logits.device)

    def select_run_rows(self, table: Tensor) -> Tensor:
        """Index `table`, `[run, ...]`, by each token's run, and return `[token, ...]`."""
        return table[self.run_indices].to(self.logits.device)

    def gather_logits(self, ids: Tensor) -> Tensor:
        """Return the logits at `ids`, `[token, k]`, with -inf where an id is -1."""
        ids = ids.to(self.logits.device)
        index = ids.clamp(min=0)
        if self.vocab_indices is not None:
            index = torch.searchsorted(self.vocab_indices.to(ids.device), index)
        return self.logits.gather(-1, index).masked_fill(ids < 0, -torch.inf)

    def compute_logprob(self, ids: Tensor) -> Tensor:
        """Return the logarithm of the summed probability of `ids`, `[token, k]`."""
        return self.gather_logits(ids).logsumexp(-1) - self.logits.logsumexp(-1)


def upcast_logits(logits: Tensor) -> Tensor:
    return logits if logits.dtype == torch.float64 else logits.float()


@dataclass
class Scorer:
    name: str
    score: Callable[[LogitReadout], Tensor]
    """Computes one value for each readout token."""
    higher_is_better: bool = True
    vocab_indices: Tensor | None = None
    """The sorted vocabulary indices of the logits that `score` reads, or None for all."""
    uses_clean: bool = False
    """Whether `score` reads the clean run's logits, which must then be stored."""
    uses_unedited: bool = False
    """Whether the clean logits are computed without persistent edits."""
    raw_logits: bool = True
    """Whether to read the input of the model's final softmax, if it has one."""
    needs_classes: bool = True
    """Whether the metric is constant on a model with a single logit."""
    is_margin: bool = False
    """Whether a positive value means that the answer is ranked above its competitors."""
    is_linear: bool = False
    """Whether the value is a weighted sum of logits, and so can be decomposed additively."""
    uses_clean_prediction: bool = False
    """Whether each example's answer is the top prediction of its clean run."""
    answers: list[str] | None = None
    foils: list[str] | None = None
    answer_ids: list[set[int]] | None = None
    """For each example, the first token id of each answer. Used to compute accuracy."""
    runs: list[tuple[int, tuple[int, ...]]] = field(default_factory=list)
    """`(example index, teacher-forced tokens)` of each run. Empty if runs are just the examples."""
    output_transform: Callable[[np.ndarray], np.ndarray] = np.asarray
    """With `runs`, maps the log-sum-exp of an example's run scores to the example's value."""
    summand_fn: Callable[[Tensor], Tensor] | None = torch.clone
    """Maps a run's score to its additive term of the example's value; None if not additive."""
    has_zero_gradient_at_clean: bool = False
    """Whether the gradient at the clean run is zero by construction."""

    def reduce_token_values(self, token_values: Tensor, counts: np.ndarray) -> Tensor:
        """Reduce token values, `[row, k]`, to scores, `[row]`. Entries beyond `counts` must be 0.

        The log-probabilities of an answer's tokens are summed. Any other metric is averaged.
        """
        if self.runs or token_values.shape[1] == 1:
            return token_values.sum(1)
        return token_values.sum(1) / torch.from_numpy(counts).to(token_values)

    def compute_answer_ranks(self, logits: Tensor, runs: np.ndarray) -> Tensor:
        """Return how many `logits`, `[run, vocab]`, exceed the top answer logit of each run."""
        if not self.answer_ids:
            return torch.zeros(len(runs), dtype=torch.long, device="cpu")
        examples = [self.runs[run][0] if self.runs else run for run in runs]
        ids = torch.from_numpy(pad_indices([list(self.answer_ids[i]) for i in examples]))
        ids = ids.where(ids >= 0, ids[:, :1]).to(logits.device)
        return (logits > logits.gather(1, ids).amax(1, keepdim=True)).sum(-1)

    def reduce_runs(self, values: np.ndarray) -> np.ndarray:
        """Reduce per-run `values`, `[run, ...]`, to per-example values, `[example, ...]`."""
        if not self.runs:
            return values
        starts = np.unique([example for example, _ in self.runs], return_index=True)[1]
        with np.errstate(invalid="ignore"):
            return self.output_transform(np.logaddexp.reduceat(values, starts, axis=0))
