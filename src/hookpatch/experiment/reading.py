"""Finds the positions at which a metric reads logits, and checks that the model supports it."""

import numpy as np

from hookpatch.adapters.probe import use_probe_mode
from hookpatch.adapters.tolerance import is_within_tolerance
from hookpatch.adapters.wrapper import get_logits
from hookpatch.errors import InputError
from hookpatch.experiment.edit_builder import EditBuilder
from hookpatch.hooks.sites import normalize_position
from hookpatch.inputs.pairing import get_aligned_range, is_contiguous_slice
from hookpatch.inputs.positions import Prompt, pad_indices
from hookpatch.metrics.builtin import Metric
from hookpatch.metrics.scorer import Scorer


def get_readout_positions(edit_builder: EditBuilder, metric: Metric) -> np.ndarray:
    """Return the `[sequence, k]` token indices whose logits `metric` reads, in ascending order.

    A forced answer is read at every position that predicts one of its tokens.
    """
    if not edit_builder.structure.has_per_token_logits:
        return np.zeros((len(edit_builder.example_indices), 1), dtype=int)
    prompts = edit_builder.model.get_prompts(edit_builder.target, edit_builder.answers_in_decoder)
    indices = [_get_prompt_readout_positions(edit_builder, metric, prompt) for prompt in prompts]
    return pad_indices(
        [
            [*indices[i], *range(indices[i][-1] + 1, indices[i][-1] + 1 + len(forced_tokens))]
            for i, forced_tokens in zip(
                edit_builder.example_indices, edit_builder.forced_tokens, strict=True
            )
        ]
    )


def _get_prompt_readout_positions(
    edit_builder: EditBuilder, metric: Metric, prompt: Prompt
) -> list[int]:
    if metric.at is not None:
        indices = _resolve_metric_positions(edit_builder, metric, prompt)
    else:
        indices = (
            prompt.resolve_position(slice(None))
            if metric.predicts_input
            else _get_default_positions(edit_builder, prompt)
        )
    return (
        _get_predicting_positions(indices, prompt, edit_builder)
        if metric.predicts_input
        else sorted(indices)
    )


def _get_predicting_positions(
    target_indices: list[int], prompt: Prompt, edit_builder: EditBuilder
) -> list[int]:
    """Return the index before each of `target_indices`, whose logits predict that token.

    Image placeholders are skipped, and so are tokens whose predecessor is masked out.
    """
    ids = prompt.ids or []
    placeholders = edit_builder.structure.wrapper.placeholder_token_ids.values()
    unmasked_indices = set(prompt.resolve_position(slice(None)))
    indices = [
        pos - 1
        for pos in target_indices
        if pos - 1 in unmasked_indices and ids[pos] not in placeholders
    ]
    if not indices:
        hint = ""
        if edit_builder.answers_in_decoder:
            hint = " Give the text to score as decoder_input_ids."
        raise InputError(
            f"Nothing predicts the first token, and {prompt} has no other to score.{hint}"
        )
    return sorted(indices)


def _resolve_metric_positions(
    edit_builder: EditBuilder, metric: Metric, prompt: Prompt
) -> list[int]:
    in_decoder = edit_builder.answers_in_decoder
    at = normalize_position(metric.at)
    indices = edit_builder.get_prompts(in_decoder)[prompt.index].resolve_position(at)
    if len(indices) > 1 and not metric.many_positions:
        raise InputError(f"at={at!r} names {len(indices)} tokens of {prompt}, not one.")
    if prompt.index in edit_builder.alignment and not in_decoder:
        aligned_indices = edit_builder.alignment[prompt.index][indices]
        # A metric that compares with the clean run needs every token to be aligned.
        includes_unaligned = is_contiguous_slice(at) and not metric.compares_tokens
        indices = (
            list(get_aligned_range(aligned_indices[aligned_indices >= 0], at))
            if includes_unaligned
            else aligned_indices.tolist()
        )
    if min(indices, default=-1) < 0:
        raise InputError(f"at={at!r} names a token that has no aligned token in {prompt}.")
    return indices


def _get_default_positions(edit_builder: EditBuilder, prompt: Prompt) -> list[int]:
    """Return the index of the last token, or of the mask token for a masked language model."""
    wrapper = edit_builder.structure.wrapper
    if (
        wrapper.can_generate
        or not wrapper.is_transformers_model
        or edit_builder.structure.is_causal
    ):
        return [prompt.length - 1]
    mask_token_id = getattr(edit_builder.model.tokenizer, "mask_token_id", None)
    indices = [i for i, token in enumerate(prompt.ids or []) if token == mask_token_id]
    if len(indices) != 1:
        raise InputError(
            f"There are {len(indices)} mask tokens in {prompt}. Put in one, or tell the metric "
            "where to read with at=."
        )
    return indices


def validate_metric(
    edit_builder: EditBuilder, metric: Metric, scorer: Scorer, class_count: int
) -> None:
    """Raise `InputError` if `metric` cannot be computed from the model's output."""
    structure = edit_builder.structure
    name = edit_builder.model.name
    has_logits = (
        len(structure.logits_shape) <= 2 + structure.has_per_token_logits and structure.has_head
    )
    if scorer.raw_logits and not has_logits:
        raise InputError(
            f"{name} gives no logits, only a tensor of shape "
            f"{('example', *structure.logits_shape[1:])}. Load it with its head, or give a "
            "metric of your own."
        )
    if class_count == 1 and scorer.needs_classes:
        raise InputError(
            f"{scorer.name} compares classes, and this model gives one logit. Use hp.logit(0)."
        )
    if metric.at is not None and not structure.has_per_token_logits:
        raise InputError("at= does not apply: this model gives one output for each example.")
    has_ids = edit_builder.clean.get_token_ids(0, edit_builder.answers_in_decoder) is not None
    if metric.predicts_input and not (has_ids and _is_next_token_predictor(edit_builder)):
        raise InputError(
            f"{scorer.name} needs a model that predicts the next token; {name} does not."
        )
    i, forced_tokens = max(scorer.runs, key=lambda run: bool(run[1]), default=(0, ()))
    if forced_tokens and (metric.at is not None or not _is_next_token_predictor(edit_builder)):
        raise InputError(
            f"The answer of example {i} has {len(forced_tokens) + 1} tokens. Only a model that "
            "predicts the next token, read at the prompt's end, can score it whole."
        )


def _is_next_token_predictor(edit_builder: EditBuilder) -> bool:
    """Whether the logits at the prompt's last token are independent of forced tokens after it."""
    wrapper = edit_builder.structure.wrapper
    if wrapper.is_encoder_decoder or not edit_builder.structure.is_causal:
        return wrapper.is_encoder_decoder
    if edit_builder.clean.has_only_token_ids:
        return True
    # Token type ids can make attention bidirectional over the prompt and the appended answer.
    extended = edit_builder.clean.select_examples([0, 0]).append_tokens([[1], [2]])
    with use_probe_mode(wrapper):
        first, second = get_logits(wrapper(extended.build_batch([0, 1]), last=2))[:, -2:-1]
    return is_within_tolerance(first, second, wrapper.dtype)
