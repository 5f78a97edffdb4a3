"""Splitting a batch of model keyword arguments into individual examples."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from hookpatch.adapters.probe import is_per_example
from hookpatch.adapters.wrapper import CONCAT_SUFFIX, INPUT_IDS, ModelWrapper
from hookpatch.errors import InputError
from hookpatch.inputs.examples import Examples, ExampleTensors, get_per_token_keys

_MASK_KEYS = {False: "attention_mask", True: "decoder_attention_mask"}
_MEDIA_KEYS = {
    "image": ("pixel_values", "pixel_attention_mask", "image_grid_thw", "image_sizes"),
    "video": ("pixel_values_videos", "video_grid_thw", "second_per_grid_ts"),
}


def split_batch(batch: Mapping[str, Any], wrapper: ModelWrapper) -> Examples:
    """Split `batch` into unpadded examples, each with its own images and videos."""
    batch = {key: value for key, value in batch.items() if key != "labels" and value is not None}
    tensors = (batch[key] for key in (INPUT_IDS, "inputs_embeds", *batch) if key in batch)
    example_count = next(
        (len(tensor) for tensor in tensors if isinstance(tensor, Tensor) and tensor.ndim), None
    )
    if example_count is None or isinstance(batch.get(INPUT_IDS), list):
        raise InputError(
            "A mapping of inputs must hold tensors; have the tokenizer return_tensors='pt'."
        )
    if INPUT_IDS in batch and batch[INPUT_IDS].ndim == 1:
        raise InputError("input_ids needs a first axis of examples, as input_ids[None] gives it.")
    items: list[ExampleTensors] = [{} for _ in range(example_count)]
    for modality, placeholder_id in (
        wrapper.placeholder_token_ids.items() if INPUT_IDS in batch else ()
    ):
        media = {key: batch.pop(key) for key in _MEDIA_KEYS[modality] if key in batch}
        for item, example_media in zip(
            items, _split_media(media, batch[INPUT_IDS] == placeholder_id, modality), strict=True
        ):
            item |= example_media
    shared = {}
    for key, value in batch.items():
        if is_per_example(value, example_count) or (
            is_per_example(value, 1) and key.endswith("_ids")
        ):
            for i, item in enumerate(items):
                item[key] = value[i % len(value)]
        else:
            shared[key] = value
    return Examples([_strip_padding(dict(sorted(item.items()))) for item in items], shared)


def _split_media(
    media: dict[str, Tensor], is_placeholder: Tensor, modality: str
) -> list[ExampleTensors]:
    """Split the image or video arguments in `media` by example.

    Each argument concatenates all examples, with one entry for each image or for each patch.
    """
    token_counts = is_placeholder.sum(1).cpu().numpy()
    if not media:
        return [{} for _ in token_counts]
    grid = media.get(f"{modality}_grid_thw")
    sizes = np.ones(min(map(len, media.values())), int)
    sizes = sizes if grid is None else grid.prod(1).cpu().numpy()
    image_offsets = _compute_image_offsets(token_counts, sizes, modality)
    patch_offsets = np.concatenate([[0], sizes.cumsum()])[image_offsets]
    items: list[ExampleTensors] = [{} for _ in token_counts]
    for key, value in media.items():
        if len(value) not in (image_offsets[-1], patch_offsets[-1]):
            raise _build_split_error(modality)
        bounds = image_offsets if len(value) == image_offsets[-1] else patch_offsets
        for item, start, end in zip(items, bounds, bounds[1:], strict=False):
            item |= {key + CONCAT_SUFFIX: value[start:end]} if end > start else {}
    return items


def _compute_image_offsets(
    token_counts: np.ndarray, sizes: np.ndarray, modality: str
) -> np.ndarray:
    """Return the index of each example's first image, followed by the total image count.

    An image is assumed to fill a number of placeholder tokens proportional to its entry in `sizes`.
    """
    if len(token_counts) == 1:
        return np.array([0, len(sizes)])
    if len(sizes) == len(token_counts) and (token_counts.all() or not token_counts.any()):
        return np.arange(len(token_counts) + 1)
    image_ends = np.concatenate([[0], sizes.cumsum()]) * token_counts.sum()
    example_ends = np.concatenate([[0], token_counts.cumsum()]) * sizes.sum()
    if not token_counts.any() or not np.isin(example_ends, image_ends).all():
        raise _build_split_error(modality)
    return np.searchsorted(image_ends, example_ends)


def _build_split_error(modality: str) -> InputError:
    return InputError(
        f"Cannot determine which {modality}s belong to which example. Give a list of mappings, "
        "with one example in each."
    )


def _strip_padding(item: ExampleTensors) -> ExampleTensors:
    """Strip masked tokens from both ends. Interior masked tokens are kept, along with the mask."""
    for decoder, mask_key in _MASK_KEYS.items():
        keys = get_per_token_keys(item, decoder)
        if mask_key not in keys or item[mask_key].ndim > 1:
            continue
        unmasked = item[mask_key].nonzero()[:, 0]
        kept_range = slice(unmasked[0], unmasked[-1] + 1) if len(unmasked) else slice(0)
        item |= {key: item[key][kept_range] for key in keys}
        if item[mask_key].all():
            del item[mask_key]
    return item
