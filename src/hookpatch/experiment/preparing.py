"""Builds an `Experiment` from the user's arguments, and rejects bad input before the main work."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hookpatch.adapters.wrapper import INPUT_IDS
from hookpatch.engine import Options, Plan, score_cells
from hookpatch.errors import InputError, validate_choice
from hookpatch.experiment.edit_builder import EditBuilder
from hookpatch.experiment.experiment import Experiment
from hookpatch.experiment.reading import get_readout_positions, validate_metric
from hookpatch.inputs.answers import AnswerTokenizer, broadcast_answers, move_trailing_space
from hookpatch.inputs.encoder import Inputs, normalize_inputs
from hookpatch.inputs.pairing import Align, PatchDirection, align_pairs
from hookpatch.inputs.pairs import Pairs
from hookpatch.inputs.positions import pad_indices
from hookpatch.metrics.builtin import Metric, MetricLike, logit_diff, to_metric
from hookpatch.metrics.scorer import LogitReadout, Scorer
from hookpatch.model import ModelLike, wrap
from hookpatch.utils import compat


def prepare_experiment(
    model: ModelLike, inputs: Inputs, metric: MetricLike, options: Options
) -> Experiment:
    """Return an experiment on one set of inputs."""
    return _build_experiment(model, {"input": inputs}, metric, options)


def prepare_paired_experiment(
    model: ModelLike,
    clean: Inputs,
    corrupted: Inputs | None,
    metric: MetricLike,
    direction: PatchDirection,
    align: Align,
    options: Options,
) -> Experiment:
    """Return an experiment on clean and corrupted inputs."""
    validate_choice("direction", direction, ("denoise", "noise"))
    if isinstance(corrupted, Pairs) or (isinstance(clean, Pairs) and corrupted is not None):
        raise InputError(
            "A Pairs object supplies both the clean and the corrupted inputs, so pass the "
            "remaining arguments by keyword, as in metric=... For other corrupted inputs, give "
            "pairs.clean first."
        )
    if isinstance(clean, Pairs):
        corrupted = clean.corrupted
        align = align or clean.align
    if corrupted is None:
        raise InputError("There are no corrupted inputs. To knock sites out, use ablation_sweep.")
    named_inputs = {"clean": clean, "corrupted": corrupted}
    return replace(
        _build_experiment(model, named_inputs, metric, options, align), direction=direction
    )


def _build_experiment(
    model_like: ModelLike,
    named_inputs: dict[str, Inputs],
    metric_like: MetricLike,
    options: Options,
    align: Align = None,
) -> Experiment:
    pairs = next((inputs for inputs in named_inputs.values() if isinstance(inputs, Pairs)), None)
    if metric_like is None and pairs and pairs.answers:
        metric_like = logit_diff(pairs.answers, pairs.foils)
    model = wrap(model_like)
    metric = to_metric(metric_like)
    if model.wrapper.rank_group:  # The model is sharded, so all ranks run every pass together.
        options = replace(options, distributed=False)
    encoder = model.encoder
    input_sets = list(map(normalize_inputs, named_inputs.values()))
    space_prefixed_examples = set[int]()
    is_text = (
        isinstance(input_sets[0], list)
        and input_sets[0]
        and not isinstance(input_sets[0][0], Mapping)
    )
    has_answers = metric.answers is not None and is_text
    if metric.predicts_input:
        _validate_labels(input_sets)
    else:
        answers = broadcast_answers(metric.answers, len(input_sets[0])) if has_answers else None
        input_sets, space_prefixed_examples = move_trailing_space(encoder, input_sets, answers)
    clean, *corrupted = map(encoder.encode, input_sets, named_inputs, strict=True)
    pairings = [align_pairs(encoder, clean, examples, align) for examples in corrupted]
    edit_builder = EditBuilder(model, clean)
    answer_tokenizer = _build_answer_tokenizer(
        edit_builder, metric, space_prefixed_examples, options
    )
    scorer = metric.bind_dataset(answer_tokenizer)
    validate_metric(edit_builder, metric, scorer, answer_tokenizer.class_count)
    edit_builder = EditBuilder(model, clean, runs=scorer.runs) if scorer.runs else edit_builder
    plan_inputs = edit_builder.build_plan_inputs(get_readout_positions(edit_builder, metric))
    example_indices = np.arange(len(clean))
    experiment = Experiment(
        metric, scorer, answer_tokenizer, options, (edit_builder,), (plan_inputs,), example_indices
    )
    experiment = replace(experiment, named_positions=pairs.positions if pairs else {})
    return experiment.replace_corrupted(corrupted[0], pairings[0]) if corrupted else experiment


def _validate_labels(input_sets: list) -> None:
    """Raise `InputError` if a batch has `labels` that differ from its unmasked input ids."""
    for batch in (
        item for inputs in input_sets for item in (inputs if isinstance(inputs, list) else [inputs])
    ):
        if isinstance(batch, Mapping) and (labels := batch.get("labels")) is not None:
            ids = batch.get(INPUT_IDS)
            mask = batch.get("attention_mask")
            same_shape = ids is not None and ids.shape == labels.shape
            if not same_shape or ((labels != ids) * (1 if mask is None else mask)).any():
                raise InputError(
                    "The loss is of the inputs themselves, and would ignore these labels. Choose "
                    "tokens with hp.loss(at=...), and give a decoder's as decoder_input_ids."
                )


def _build_answer_tokenizer(
    edit_builder: EditBuilder, metric: Metric, space_prefixed_examples: set[int], options: Options
) -> AnswerTokenizer:
    model = edit_builder.model
    structure = edit_builder.structure
    clean = edit_builder.clean
    wrapper = structure.wrapper
    class_count = structure.logits_shape[-1] if len(structure.logits_shape) > 1 else 1
    is_classifier = compat.is_classifier(wrapper.base_model)
    has_ids = clean.get_token_ids(0, wrapper.is_encoder_decoder) is not None
    has_tokens = structure.has_per_token_logits and has_ids and not is_classifier
    has_tokens |= not wrapper.is_transformers_model and model.tokenizer is not None
    label_names = wrapper.get_config_value("id2label") or {}
    labels = None if has_tokens else {name: int(i) for i, name in label_names.items()}
    compute_margin = functools.partial(_compute_logit_margin, edit_builder, metric, options)
    return AnswerTokenizer(
        model.encoder, clean, class_count, labels, space_prefixed_examples, compute_margin
    )


def _compute_logit_margin(
    edit_builder: EditBuilder, metric: Metric, options: Options, first_ids: list, second_ids: list
) -> float:
    """Return the logits of `first_ids` minus those of `second_ids`, summed over clean prompts."""
    tables = [torch.from_numpy(pad_indices(ids)) for ids in (first_ids, second_ids)]

    def score_margin(reading: LogitReadout) -> Tensor:
        first_logits, second_logits = (
            reading.gather_logits(reading.select_run_rows(table)) for table in tables
        )
        return (first_logits - second_logits).nansum(-1)

    # Answer tokenization is a property of the dataset, so persistent edits must not affect it.
    plan_inputs = replace(
        edit_builder.build_plan_inputs(get_readout_positions(edit_builder, metric)),
        persistent_edits=(),
    )
    plan = Plan(edit_builder.structure, plan_inputs, Scorer("vote", score_margin))
    return float(score_cells(plan, options.derive_preliminary_options()).target.sum())
