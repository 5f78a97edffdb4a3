"""Token alignment between clean and corrupted prompts."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from hookpatch.errors import InputError, validate_choice
from hookpatch.inputs.encoder import Encoder
from hookpatch.inputs.examples import Examples

type PatchDirection = Literal["denoise", "noise"]
"""The direction of a patch: clean into corrupted ("denoise"), or the reverse ("noise")."""
type Align = Literal["ends"] | None


@dataclass(frozen=True)
class PairAlignment:
    """Token alignments, keyed by the index of each example whose two prompts differ in length.

    An alignment holds, for each token, the index of its counterpart in the other prompt, or -1.
    """

    clean_to_corrupted: dict[int, np.ndarray] = field(default_factory=dict)
    corrupted_to_clean: dict[int, np.ndarray] = field(default_factory=dict)


def align_pairs(
    encoder: Encoder, clean: Examples, corrupted: Examples, align: Align
) -> PairAlignment:
    """Validate that `clean` and `corrupted` match, and align prompts of different lengths."""
    if align is not None:
        validate_choice("align", align, ("ends",))
    if len(clean) != len(corrupted):
        raise InputError(f"There are {len(clean)} clean examples and {len(corrupted)} corrupted.")
    alignment = PairAlignment()
    for i in range(len(clean)):
        if dict(clean.get_shapes(i)) == dict(corrupted.get_shapes(i)):
            continue
        clean_ids = clean.get_token_ids(i)
        corrupted_ids = corrupted.get_token_ids(i)
        if clean_ids is None or corrupted_ids is None or len(clean_ids) == len(corrupted_ids):
            shapes = [
                {key: tuple(shape) for key, shape in examples.get_shapes(i)}
                for examples in (clean, corrupted)
            ]
            raise InputError(f"Example {i} is {shapes[0]} when clean and {shapes[1]} corrupted.")
        if align is None:
            raise InputError(
                f"The prompts of example {i} differ in length.\n"
                f"  clean, {len(clean_ids)} tokens: {encoder.get_token_labels(clean_ids)}\n"
                f"  corrupted, {len(corrupted_ids)} tokens: "
                f"{encoder.get_token_labels(corrupted_ids)}\n"
                "Reword one, or align their starts and ends with align='ends' (--align ends)."
            )
        alignment.clean_to_corrupted[i] = _align_tokens(clean_ids, corrupted_ids)
        alignment.corrupted_to_clean[i] = _align_tokens(corrupted_ids, clean_ids)
    return alignment


def _align_tokens(ids: list[int], other_ids: list[int]) -> np.ndarray:
    prefix_length = next(
        (i for i, (a, b) in enumerate(zip(ids, other_ids, strict=False)) if a != b),
        min(len(ids), len(other_ids)),
    )
    # The last tokens are always aligned.
    prefix_length = min(prefix_length, len(ids) - 1, len(other_ids) - 1)
    indices = np.arange(len(ids))
    right_aligned = indices + len(other_ids) - len(ids)
    return np.where(
        indices < prefix_length,
        indices,
        np.where(right_aligned >= prefix_length, right_aligned, -1),
    )


def is_contiguous_slice(pos: object) -> bool:
    """Whether `pos` is a contiguous slice, which also covers tokens inserted within its range."""
    return isinstance(pos, slice) and pos.step in (None, 1)


def get_aligned_range(alignment: np.ndarray, pos: Any) -> range:
    """Return the other prompt's range for the slice `pos`, given the `alignment` of its tokens."""
    if not len(alignment):
        return range(0)
    return range(0 if pos.start in (None, 0) else alignment.min(), alignment.max() + 1)
