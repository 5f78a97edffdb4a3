"""`Model.generate`: transformers' generation, batched so that padding does not affect results."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from hookpatch.adapters.decoding import StopTracker, build_decoding_settings
from hookpatch.adapters.probe import use_probe_mode
from hookpatch.adapters.tolerance import is_within_tolerance
from hookpatch.adapters.wrapper import DECODER_INPUT_IDS, INPUT_IDS, Batch, ModelWrapper
from hookpatch.backends.unsharding import is_tensor_parallel
from hookpatch.errors import InputError, validate_minimum
from hookpatch.hooks.state import preserve_rng_state, use_eval_mode
from hookpatch.inputs.chats import is_chat
from hookpatch.inputs.encoder import Encoder, is_single_prompt, normalize_inputs
from hookpatch.inputs.examples import Examples, group_indices
from hookpatch.utils import compat

_PADDING_SENSITIVE_SETTINGS = (
    *("max_length", "min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"),
)
"""Generation settings that would treat a short prompt's padding as part of the prompt."""


def generate_continuations(
    encoder: Encoder, inputs: Any, *, seed: int | None = None, **kwargs: Any
) -> Any:
    wrapper = encoder.wrapper
    prompts = normalize_inputs(inputs)
    if not wrapper.can_generate:
        raise InputError(f"{wrapper.name} does not generate text.")
    examples = encoder.encode(prompts)
    settings = build_decoding_settings(wrapper, kwargs)
    validate_context_length(wrapper, examples, settings.get("max_new_tokens") or 1)
    if is_tensor_parallel(wrapper.module):
        seed = _synchronize_ranks(wrapper, examples, seed, bool(settings.get("do_sample")))
    with use_eval_mode(wrapper.module), seed_rng(seed, wrapper.device):
        if isinstance(prompts, list) and not settings.get("return_dict_in_generate"):
            continuations = _generate_new_ids(encoder, examples, settings)
        else:
            batch = (
                dict(prompts)
                if isinstance(prompts, Mapping)
                else _build_single_batch(encoder, examples, settings)
            )
            needs_tokenizer = settings.get("stop_strings") and "tokenizer" not in settings
            tokenizer = {"tokenizer": encoder.require_tokenizer()} if needs_tokenizer else {}
            return wrapper.generate_tokens(batch, settings | tokenizer)
    if isinstance(prompts[0], str) or is_chat(prompts[0]):
        stop_token_ids = StopTracker(settings, encoder.tokenizer).stop_token_ids
        # An encoder-decoder starts a new text, whereas any other model continues the prompt.
        decode = encoder.decode if wrapper.is_encoder_decoder else encoder.decode_continuation
        continuations = [
            decode(ids[:-1] if ids[-1:] and ids[-1] in stop_token_ids else ids)
            for ids in continuations
        ]
    return (
        continuations[0] if len(continuations) == 1 and is_single_prompt(inputs) else continuations
    )


def _synchronize_ranks(
    wrapper: ModelWrapper, examples: Examples, seed: int | None, is_sampling: bool
) -> int | None:
    """Return the sampling seed for all ranks. Raise if the prompts differ between ranks."""
    rank_group = wrapper.rank_group
    assert rank_group is not None
    prompts_hash = hash(tuple(tuple(examples.get_token_ids(i) or ()) for i in range(len(examples))))
    if not rank_group.is_same_on_all_ranks(prompts_hash):
        raise InputError("The ranks of a tensor-parallel model must be given the same prompts.")
    if seed is None and is_sampling:
        seed = int(torch.randint(2**62, (), device="cpu"))
    return None if seed is None else rank_group.gather_integers(seed)[0]


def validate_context_length(wrapper: ModelWrapper, examples: Examples, new_tokens: int) -> None:
    """Raise `InputError` if the longest prompt plus `new_tokens` exceeds the context length."""
    validate_minimum("max_new_tokens", new_tokens, 1)
    max_length = max(examples.get_token_count(i) or 0 for i in range(len(examples)))
    if not wrapper.is_encoder_decoder and max_length + new_tokens - 1 > (
        wrapper.context_length or torch.inf
    ):
        raise InputError(
            f"A prompt of {max_length} tokens and {new_tokens} new ones do not fit the model's "
            f"context of {wrapper.context_length}."
        )


@contextmanager
def seed_rng(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seed sampling on `device`, and restore the RNG state on exit. A `seed` of None is a no-op."""
    with nullcontext() if seed is None else preserve_rng_state(device):
        if seed is not None:
            (torch.default_generator if device.type == "cpu" else torch).manual_seed(seed)
        yield


def _build_padded_batch(wrapper: ModelWrapper, examples: Examples) -> Batch:
    """Pad each prompt with its own first token, which a repetition penalty counts only once."""
    batch = examples.build_padded_batch(wrapper.pad_id, left=not wrapper.is_encoder_decoder)
    if INPUT_IDS in batch and not wrapper.is_encoder_decoder:
        first_tokens = torch.stack([item[INPUT_IDS][:1] for item in examples.items])
        batch[INPUT_IDS] = batch[INPUT_IDS].where(
            batch["attention_mask"].cummax(1).values.bool(), first_tokens
        )
    return batch


def _build_single_batch(encoder: Encoder, examples: Examples, settings: dict[str, Any]) -> Batch:
    """Return all examples as one batch, for a call that returns transformers' output unchanged."""
    wrapper = encoder.wrapper
    if len(_group_examples(wrapper, examples, settings)) > 1:
        raise _build_padding_error(wrapper, "With return_dict_in_generate")
    return examples.build_padded_batch(wrapper.pad_id, left=not wrapper.is_encoder_decoder)


def _generate_new_ids(encoder: Encoder, examples: Examples, settings: dict[str, Any]) -> list[Any]:
    wrapper = encoder.wrapper
    pending_batches = _group_examples(encoder.wrapper, examples, settings)
    # A HookManager's values and its cache assume a single batch that holds all prompts.
    is_managed = "generate" in vars(wrapper.base_model)
    if len(pending_batches) > 1 and is_managed:
        raise _build_padding_error(wrapper, "Under a HookManager")
    ids_by_example: dict[int, list[list[int]]] = {}
    while pending_batches:
        example_indices = pending_batches.pop(0)
        batch = _build_padded_batch(wrapper, examples.select_examples(example_indices))
        stops = StopTracker(settings, encoder.tokenizer)
        prompt_width = batch[DECODER_INPUT_IDS if wrapper.is_encoder_decoder else INPUT_IDS].shape[
            1
        ]
        try:
            rows = stops.get_new_tokens(
                wrapper.generate_tokens(batch, stops.settings), prompt_width
            )
        except RuntimeError as error:
            if not compat.is_out_of_memory(error) or len(example_indices) == 1 or is_managed:
                raise
            if wrapper.rank_group:  # One rank cannot retry alone.
                raise
            pending_batches += [
                example_indices[: len(example_indices) // 2],
                example_indices[len(example_indices) // 2 :],
            ]
            continue
        rows_per_example = len(rows) // len(example_indices)
        ids_by_example |= {
            example: rows[i * rows_per_example : (i + 1) * rows_per_example]
            for i, example in enumerate(example_indices)
        }
    return [ids for i in range(len(examples)) for ids in ids_by_example[i]]


def _build_padding_error(wrapper: ModelWrapper, condition: str) -> InputError:
    return InputError(
        f"Padding changes what {wrapper.name} generates with these settings. {condition}, give it "
        "prompts of one length at a time."
    )


def _group_examples(
    wrapper: ModelWrapper, examples: Examples, settings: dict[str, Any]
) -> list[list[int]]:
    """Return one group of example indices if padding has no effect, or else one for each shape."""
    by_shape = list(group_indices(map(examples.get_shapes, range(len(examples)))))
    if len(by_shape) == 1 or not examples.has_only_token_ids:
        return by_shape
    max_length = max(examples.get_token_count(i) or 0 for i in range(len(examples)))
    is_padding_sensitive = any(settings.get(name) for name in _PADDING_SENSITIVE_SETTINGS)
    is_padding_sensitive |= wrapper.is_rope_rescaled_at(
        max_length + (settings.get("max_new_tokens") or 0)
    )
    if wrapper.is_encoder_decoder or (
        not is_padding_sensitive and _is_padding_invariant(wrapper, examples)
    ):
        return [list(range(len(examples)))]
    return by_shape


def _is_padding_invariant(wrapper: ModelWrapper, examples: Examples) -> bool:
    """Whether the shortest prompt gets the same logits alone as when batched with the longest.

    This is false for many models.
    """
    two_steps = {"min_new_tokens": 2, "max_new_tokens": 2, "output_logits": True}
    settings = build_decoding_settings(wrapper, two_steps | {"return_dict_in_generate": True})

    def generate_logits(rows: list[int]) -> Tensor:
        output = wrapper.generate_tokens(
            _build_padded_batch(wrapper, examples.select_examples(rows)), settings
        )
        return torch.stack(output.logits)[:, 0]

    order = sorted(range(len(examples)), key=lambda i: examples.get_token_count(i) or 0)
    with use_probe_mode(wrapper):
        return is_within_tolerance(
            generate_logits([order[0], order[-1]]), generate_logits(order[:1]), wrapper.dtype
        )
