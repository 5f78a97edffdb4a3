"""The small synthetic input that is used to trace a model and validate its sites."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from hookpatch.adapters.arithmetic import use_arithmetic
from hookpatch.adapters.kernels import use_fast_kernels
from hookpatch.adapters.wrapper import DECODER_INPUT_IDS, INPUT_IDS, RAW_INPUT, Batch, ModelWrapper
from hookpatch.hooks.state import preserve_rng_state

PROBE_ROW_COUNT = 2
# An odd length is unlikely to equal a head or expert count, which would make axes ambiguous.
_PROBE_LENGTH = 7
_PROBE_DECODER_LENGTH = 5
PERTURBED_POSITION = -2
"""The only position at which the two rows of token ids differ. It is used to test causality."""


@contextmanager
def use_probe_mode(wrapper: ModelWrapper) -> Iterator[None]:
    """Set up the model for synthetic inputs: upcast every weight and preserve the RNG state.

    Upcasting makes the inferred structure independent of the precision that the user chose.
    """
    with use_arithmetic(wrapper, 0), preserve_rng_state(wrapper.device), use_fast_kernels(wrapper):
        yield


def build_default_example(wrapper: ModelWrapper) -> Batch | None:
    """Return a synthetic example with batch size 1, or None if the input format is unknown."""
    if wrapper.embedding is not None:
        return _build_token_example(wrapper)
    if wrapper.is_encoder_decoder and (mel_bin_count := wrapper.get_config_value("num_mel_bins")):
        frame_count = 2 * wrapper.get_config_value(
            "max_source_positions"
        )  # The encoder has a stride of 2.
        audio_inputs = {
            wrapper.base_model.main_input_name: _build_random_features(
                wrapper, (1, mel_bin_count, frame_count)
            )
        }
        return audio_inputs | {
            DECODER_INPUT_IDS: 11 + 3 * torch.arange(_PROBE_DECODER_LENGTH, device="cpu")[None]
        }
    image_size = wrapper.get_config_value("image_size") or 224
    channel_count = wrapper.get_config_value("num_channels")
    if channel_count is None:
        return None
    shape = (
        1,
        channel_count,
        *(image_size if isinstance(image_size, tuple | list) else (image_size, image_size)),
    )
    return {RAW_INPUT: _build_random_features(wrapper, shape)}


def _build_random_features(wrapper: ModelWrapper, shape: tuple[int, ...]) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(
        wrapper.dtype
    )


def _build_token_example(wrapper: ModelWrapper) -> Batch:
    vocab_size = getattr(wrapper.embedding, "num_embeddings", 32)
    ids = (11 + 3 * torch.arange(_PROBE_LENGTH, device="cpu")[None]) % vocab_size
    if not wrapper.is_encoder_decoder:
        return {INPUT_IDS: ids}
    if isinstance(eos_id := wrapper.get_config_value("eos_token_id"), int):
        ids[0, -1] = eos_id  # Some classifiers pool at the EOS token.
    return {INPUT_IDS: ids, DECODER_INPUT_IDS: ids[:, :_PROBE_DECODER_LENGTH].clone()}


def repeat_example(example: Batch, row_count: int) -> Batch:
    """Return a batch that contains `row_count` copies of `example`."""
    return {
        key: value.repeat_interleave(row_count, 0) if is_per_example(value, 1) else value
        for key, value in example.items()
    }


def is_per_example(value: object, example_count: int) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and len(value) == example_count


def can_perturb_token(wrapper: ModelWrapper, example: Batch) -> bool:
    """Whether `example` has a token at `PERTURBED_POSITION` that is safe to change.

    Image and video placeholder tokens must not be changed.
    """
    if INPUT_IDS not in example or example[INPUT_IDS].shape[1] <= -PERTURBED_POSITION:
        return False
    token = int(example[INPUT_IDS][0, PERTURBED_POSITION])
    return not {token, abs(token - 1)} & set(wrapper.placeholder_token_ids.values())


def build_probe_batch(wrapper: ModelWrapper, example: Batch) -> Batch:
    batch = repeat_example(example, PROBE_ROW_COUNT)
    if can_perturb_token(wrapper, example):
        batch[INPUT_IDS][1, PERTURBED_POSITION] = (
            batch[INPUT_IDS][1, PERTURBED_POSITION] - 1
        ).abs()
    return batch
