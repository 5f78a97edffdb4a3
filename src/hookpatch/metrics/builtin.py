"""Built-in metrics, and `custom_metric` for user-defined ones."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from hookpatch.errors import InputError, validate_choice
from hookpatch.hooks.row_mixing import validate_row_independence
from hookpatch.hooks.sites import Position
from hookpatch.inputs.answers import Answers, AnswerTokenizer, TokenIds, broadcast_answers
from hookpatch.inputs.positions import pad_indices
from hookpatch.metrics.scorer import LogitReadout, Scorer

type Reference = Literal["clean", "unedited"]
type TokenizedAnswers = list[list[TokenIds]]
"""For each example, the token ids of each alternative answer."""


@dataclass(frozen=True)
class Metric:
    """A specification of how to score a run. Create one with a function such as `logit_diff`."""

    name: str
    build_scorer: Callable[..., Scorer]
    """Builds the `Scorer` from `name` and any tokenized answers and foils."""
    answers: Any = None
    foils: Any = None
    at: Position | None = None
    supports_multi_token_answers: bool = False
    """Whether multi-token answers can be scored."""
    many_positions: bool = False
    """Whether `at` may name several tokens, whose values are then averaged."""
    compares_tokens: bool = False
    """Whether each readout token is compared with the corresponding token of the clean run."""
    predicts_input: bool = False
    """Whether `at` selects the predicted tokens, whose logits are one position earlier."""
    reference: Reference | None = None
    """The run from which a divergence is measured. With None, the calling method decides."""

    def bind_dataset(self, answer_tokenizer: AnswerTokenizer) -> Scorer:
        example_count = len(answer_tokenizer.prompts)
        arguments = {"answers": self.answers, "foils": self.foils}
        answer_lists = [
            broadcast_answers(value, example_count, argument_name)
            for argument_name, value in arguments.items()
            if value is not None
        ]
        tokenized = answer_tokenizer.tokenize_answers(*answer_lists)
        if not self.supports_multi_token_answers:
            for token_lists in tokenized:
                _validate_single_token_answers(self.name, token_lists, answer_tokenizer)
        if len(tokenized) == 2:
            _validate_disjoint_answers(*tokenized, answer_tokenizer=answer_tokenizer)
        scorer = self.build_scorer(self.name, *tokenized)
        scorer.answers, scorer.foils, *_ = (
            *([*map(answer_tokenizer.format_answer, token_list)] for token_list in tokenized),
            None,
            None,
        )
        scorer.uses_unedited = self.reference == "unedited"
        if tokenized:
            scorer.answer_ids = [
                {tokens[0] for tokens in token_lists} for token_lists in tokenized[0]
            ]
        return scorer


type MetricLike = Metric | Callable[[Tensor, Tensor], Tensor] | None
"""A metric, a function `(logits, example) -> [rows]`, or None for the clean run's top logit."""


def logit(answer: Answers, *, at: Position | None = None) -> Metric:
    """The answer's raw logit. For a set of answers, the log-sum-exp of their logits.

    `at` selects the token whose logits are read. The default is the last token, or the mask token
    of a masked language model.

    Returns:
        A metric, for any `metric` argument.

    Example:
        >>> metric = hp.logit(" Paris")
        >>> round(hp.score("gpt2", "The Eiffel Tower is in the city of", metric).item(), 2)
        -90.9
    """
    return Metric("logit", _build_logit_scorer, _require_answer(answer), at=at)


def logit_diff(
    answer: Answers, foil: Answers | None = None, *, at: Position | None = None
) -> Metric:
    """The answer's logit minus the foil's. With no `foil`, minus each run's highest other logit.

    Returns:
        A metric, for any `metric` argument.

    Example:
        >>> metric = hp.logit_diff(" Paris", " Rome")
        >>> round(hp.score("gpt2", "The Eiffel Tower is in the city of", metric).item(), 2)
        2.74
    """
    build = _build_margin_scorer if foil is None else _build_logit_scorer
    return Metric("logit_diff", build, _require_answer(answer), foil, at)


def prob(answer: Answers, *, at: Position | None = None) -> Metric:
    """The probability of the full answer, which may have several tokens, summed over a set.

    Returns:
        A metric, for any `metric` argument.

    Example:
        >>> metric = hp.prob({" Paris", " London"})
        >>> round(hp.score("gpt2", "The Eiffel Tower is in the city of", metric).item(), 2)
        0.15
    """
    build = functools.partial(_build_sequence_scorer, finish=np.exp)
    return Metric("prob", build, _require_answer(answer), at=at, supports_multi_token_answers=True)


def logprob(answer: Answers, *, at: Position | None = None) -> Metric:
    """The logarithm of `prob`.

    Returns:
        A metric, for any `metric` argument.

    Example:
        >>> metric = hp.logprob(" New York")
        >>> round(hp.score("gpt2", "The Eiffel Tower is in the city of", metric).item(), 2)
        -3.74
    """
    build = functools.partial(_build_sequence_scorer, finish=np.asarray)
    return Metric(
        "logprob", build, _require_answer(answer), at=at, supports_multi_token_answers=True
    )


def prob_diff(answers: Answers, foils: Answers, *, at: Position | None = None) -> Metric:
    """The summed probability of the answers minus that of the foils.

    Returns:
        A metric, for any `metric` argument.

    Example:
        >>> metric = hp.prob_diff({" Paris", " Lyon"}, {" Rome", " Milan"})
        >>> round(hp.score("gpt2", "The Eiffel Tower is in the city of", metric).item(), 2)
        0.06
    """
    return Metric(
        "prob_diff", _build_prob_diff_scorer, _require_answer(answers), _require_answer(foils), at
    )


def kl_divergence(*, at: Position | None = None, reference: Reference | None = None) -> Metric:
    """KL(reference run || this run), in nats. Lower is better.

    Args:
        at: The readout position. If it selects several tokens, their values are averaged.
        reference: "clean" is the clean run, with the edits of any open `HookManager`, and
            "unedited" is that run without them. The default is "unedited" in `score`, which then
            measures what those edits change, and "clean" in every other call.

    Returns:
        A metric, for any `metric` argument.

    Example:
        >>> metric = hp.kl_divergence(at=slice(None))
        >>> round(hp.score("gpt2", "The Eiffel Tower is in the city of", metric).item(), 2)
        0.0
    """
    if reference is not None:
        validate_choice("reference", reference, ("clean", "unedited"))

    def score_tokens(reading: LogitReadout) -> Tensor:
        # Near a divergence of 0, rounding error would dominate float32 log-probability differences.
        dtype = torch.float32 if reading.logits.is_mps else torch.float64
        reference_logprobs, logprobs = (
            logits.to(dtype).log_softmax(-1) for logits in (reading.clean, reading.logits)
        )
        return (
            reference_logprobs.exp()
            * (reference_logprobs - logprobs).where(reference_logprobs > -torch.inf, 0)
        ).sum(-1)

    build = functools.partial(
        Scorer,
        score=score_tokens,
        higher_is_better=False,
        uses_clean=True,
        has_zero_gradient_at_clean=True,
    )
    return Metric(
        "kl_divergence",
        build,
        at=at,
        many_positions=True,
        compares_tokens=True,
        reference=reference,
    )


def loss(at: Position | None = None) -> Metric:
    """Next-token cross-entropy on the inputs themselves, in nats. Lower is better.

    `at` selects the predicted tokens, whose losses are averaged. The default is every token except
    the first and image tokens.

    Returns:
        A metric, for any `metric` argument.

    Example:
        >>> metric = hp.loss(at="Tower")
        >>> round(hp.score("gpt2", "The Eiffel Tower is in the city of", metric).item(), 2)
        0.02
    """

    def score_tokens(reading: LogitReadout) -> Tensor:
        return -reading.compute_logprob(reading.next_token_ids[:, None])

    build = functools.partial(Scorer, score=score_tokens, higher_is_better=False)
    return Metric("loss", build, at=at, many_positions=True, predicts_input=True)


def custom_metric(
    function: Callable[[Tensor, Tensor], Tensor],
    *,
    at: Position | None = None,
    higher_is_better: bool = True,
) -> Metric:
    """Wrap `function(logits, example) -> [rows]`. With default options, a bare function also works.

    `logits` is `[rows, vocab]` in float32, with one row for each readout token, and `example` holds
    each row's example index. If `at` selects several tokens, their values are averaged.

    Returns:
        A metric, for any `metric` argument.

    Example:
        >>> metric = hp.custom_metric(lambda x, example: x.softmax(-1).amax(-1), at=[-2, -1])
        >>> round(hp.score("gpt2", "The Eiffel Tower is in the city of", metric).item(), 2)
        0.18
    """
    name = getattr(function, "__name__", "metric").replace("<lambda>", "metric")

    def score_tokens(reading: LogitReadout) -> Tensor:
        logits = reading.logits.clone()  # `function` may modify its argument in place.
        examples = reading.run_indices.to(logits.device)

        def score_first_example(rows: Tensor) -> Tensor:
            return torch.as_tensor(function(rows, examples[:1].repeat(len(rows))), device="cpu")

        validate_row_independence(function, score_first_example, logits[:1], "The metric function")
        values = torch.as_tensor(function(logits, examples), device="cpu")
        if values.shape != (len(logits),):
            raise InputError(
                f"The metric {name} gave shape {tuple(values.shape)} for logits of shape "
                f"{tuple(logits.shape)}. It must give one value for each row, and not average."
            )
        return values

    def build_scorer(name: str) -> Scorer:
        return Scorer(name, score_tokens, higher_is_better, raw_logits=False, needs_classes=False)

    return Metric(name, build_scorer, at=at, many_positions=True)


def to_metric(metric: Any) -> Metric:
    if metric is None:
        build = functools.partial(
            Scorer,
            score=_compute_centered_top_logit,
            uses_clean=True,
            needs_classes=False,
            uses_clean_prediction=True,
            is_linear=True,
        )
        return Metric("top logit - mean logit", build)
    if isinstance(metric, Metric):
        return metric
    if getattr(metric, "__module__", None) == __name__:
        raise InputError(f"Call the metric to make it: hp.{metric.__name__}(...).")
    if not callable(metric):
        raise InputError(f"{metric!r} is not a metric. Try hp.logit_diff(answer, foil).")
    return custom_metric(metric)


def _compute_centered_top_logit(reading: LogitReadout) -> Tensor:
    logits = reading.logits
    top = logits.gather(-1, reading.clean.argmax(-1, keepdim=True))[:, 0]
    return top - logits.mean(-1) if logits.shape[-1] > 1 else top


def _build_id_table(answers: TokenizedAnswers) -> Tensor:
    return torch.from_numpy(
        pad_indices([[tokens[0] for tokens in alternatives] for alternatives in answers])
    )


def _build_logit_scorer(name: str, *tokenized: TokenizedAnswers) -> Scorer:
    tables = [_build_id_table(answers) for answers in tokenized]

    def score_tokens(reading: LogitReadout) -> Tensor:
        answer, *foil = (
            reading.gather_logits(reading.select_run_rows(table)).logsumexp(-1) for table in tables
        )
        return answer - foil[0] if foil else answer

    ids = torch.cat([table.flatten() for table in tables])
    has_foil = len(tables) == 2
    columns = ids[ids >= 0].unique()
    flags: Any = {"needs_classes": has_foil, "is_margin": has_foil}
    is_linear = all(table.shape[1] == 1 for table in tables)
    return Scorer(name, score_tokens, vocab_indices=columns, is_linear=is_linear, **flags)


def _build_margin_scorer(name: str, answers: TokenizedAnswers) -> Scorer:
    table = _build_id_table(answers)

    def score_tokens(reading: LogitReadout) -> Tensor:
        ids = reading.select_run_rows(table)
        other_logits = reading.logits.scatter(-1, ids.where(ids >= 0, ids[:, :1]), -torch.inf)
        return reading.gather_logits(ids).logsumexp(-1) - other_logits.amax(-1)

    return Scorer(name, score_tokens, is_margin=True, is_linear=table.shape[1] == 1)


def _build_prob_diff_scorer(
    name: str, answers: TokenizedAnswers, foils: TokenizedAnswers
) -> Scorer:
    tables = _build_id_table(answers), _build_id_table(foils)

    def score_tokens(reading: LogitReadout) -> Tensor:
        answer, foil = (
            reading.compute_logprob(reading.select_run_rows(table)).exp() for table in tables
        )
        return answer - foil

    return Scorer(name, score_tokens, is_margin=True)


def _build_sequence_scorer(name: str, answers: TokenizedAnswers, finish: Callable) -> Scorer:
    """Build a scorer of full answers. Alternatives differing only in the last token share a run."""
    runs: dict[tuple[int, TokenIds], list[int]] = {}
    for example, alternatives in enumerate(answers):
        for tokens in alternatives:
            # An answer that extends another is already included in that one's probability.
            if not any(tokens[:n] in alternatives for n in range(1, len(tokens))):
                runs.setdefault((example, tokens[:-1]), []).append(tokens[-1])
    last_token_ids = torch.from_numpy(pad_indices(list(runs.values())))

    def score_tokens(reading: LogitReadout) -> Tensor:
        forced_ids = pad(
            reading.next_token_ids[:, None], (0, last_token_ids.shape[1] - 1), value=-1
        )
        return reading.compute_logprob(
            forced_ids.where(forced_ids[:, :1] >= 0, last_token_ids[reading.run_indices])
        )

    summand = torch.exp if finish is np.exp else torch.clone if len(runs) == len(answers) else None
    return Scorer(name, score_tokens, runs=list(runs), output_transform=finish, summand_fn=summand)


def _require_answer(answer: Any) -> Any:
    if answer is None:
        raise InputError("The answer is None; give text, an id or a label.")
    return answer


def _validate_single_token_answers(
    name: str, answers: TokenizedAnswers, answer_tokenizer: AnswerTokenizer
) -> None:
    for i, alternatives in enumerate(answers):
        for tokens in alternatives:
            if len(tokens) > 1:
                raise InputError(
                    f"{name} needs answers of one token, and "
                    f"{answer_tokenizer.format_answer([tokens])!r} in example {i} is "
                    f"{answer_tokenizer.encoder.get_token_labels(tokens)}. "
                    "hp.logprob and hp.prob score longer answers whole."
                )


def _validate_disjoint_answers(
    answers: TokenizedAnswers, foils: TokenizedAnswers, *, answer_tokenizer: AnswerTokenizer
) -> None:
    for i, (example_answers, example_foils) in enumerate(zip(answers, foils, strict=True)):
        if shared := [tokens for tokens in example_answers if tokens in example_foils]:
            raise InputError(
                f"{answer_tokenizer.format_answer(shared)!r} is both answer and foil in example "
                f"{i}."
            )
