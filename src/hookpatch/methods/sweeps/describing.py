"""Builds the metadata (`SweepMetadata`) of a sweep result from an experiment and its scores."""

import functools

from hookpatch.experiment.experiment import Experiment, Scores
from hookpatch.hooks.sites import format_position, normalize_position
from hookpatch.results.sweep import SweepMetadata


def build_sweep_metadata(
    experiment: Experiment, scores: Scores, method: str, kind: str | None, stack: str | None
) -> SweepMetadata:
    scorer = experiment.scorer
    clean = experiment.edit_builder.clean
    clean_top_ids = scores.clean_top.tolist()
    get_label = functools.cache(experiment.model.encoder.get_token_label)
    at = experiment.metric.at
    examples = experiment.examples.tolist()
    tokens = None
    correct = None

    def select_examples(values: list | None) -> list | None:
        return values and [values[i] for i in examples]

    if clean.get_token_ids(0) is not None:
        tokens = [list(map(get_label, clean.get_token_ids(i) or [])) for i in examples]
    answers = select_examples(scorer.answers)
    if answer_ids := select_examples(scorer.answer_ids):
        correct = [top_id in ids for top_id, ids in zip(clean_top_ids, answer_ids, strict=True)]
    elif scorer.uses_clean_prediction:
        answers = [
            experiment.answer_tokenizer.format_answer([(top_id,)]) for top_id in clean_top_ids
        ]
    return SweepMetadata(
        method=method,
        model=experiment.model.name,
        metric=scorer.name,
        higher_is_better=scorer.higher_is_better,
        rung=scores.rung,
        kind=kind,
        stack=stack,
        tokens=tokens,
        answers=answers,
        foils=select_examples(scorer.foils),
        correct=correct,
        aligned=len(experiment.pairing.clean_to_corrupted.keys() & set(examples)),
        doubts=scores.warnings,
        noise_floor=scores.noise_floor,
        direction=experiment.direction,
        is_margin=scorer.is_margin,
        read_at=None if at is None else format_position(normalize_position(at)),
    )
