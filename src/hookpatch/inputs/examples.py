"""`Examples`: model inputs stored per example, without padding.

Analyses batch examples of different lengths only where padding is known not to affect results.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hookpatch.adapters.wrapper import CONCAT_SUFFIX, DECODER_INPUT_IDS, INPUT_IDS, Batch
from hookpatch.errors import InputError

type ExampleTensors = dict[str, Tensor]


@dataclass(frozen=True)
class Examples:
    items: list[ExampleTensors]
    """Each example's tensors by argument name, without a batch axis."""
    shared: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments that are common to all examples."""

    def __len__(self) -> int:
        return len(self.items)

    @property
    def has_only_token_ids(self) -> bool:
        """Whether the examples are token ids, with no mask, image or other argument."""
        return not self.shared and all(
            item.keys() <= {INPUT_IDS, DECODER_INPUT_IDS} for item in self.items
        )

    def has_same_shared_arguments(self, other: Examples) -> bool:
        """Whether `shared` holds the same keys and identical objects in `self` and `other`."""
        return self.shared.keys() == other.shared.keys() and all(
            value is other.shared[key] for key, value in self.shared.items()
        )

    def get_token_ids(self, i: int, decoder: bool = False) -> list[int] | None:
        ids = self.items[i].get(DECODER_INPUT_IDS if decoder else INPUT_IDS)
        return None if ids is None else ids.tolist()

    def get_token_count(self, i: int, decoder: bool = False) -> int | None:
        """Return the token count of example `i`, or None if it is not a token sequence."""
        keys = (DECODER_INPUT_IDS,) if decoder else (INPUT_IDS, "inputs_embeds")
        return next((len(self.items[i][key]) for key in keys if key in self.items[i]), None)

    def get_shapes(self, i: int) -> tuple[tuple[str, torch.Size], ...]:
        return tuple((key, tensor.shape) for key, tensor in self.items[i].items())

    def select_examples(self, indices: Iterable[int]) -> Examples:
        return Examples([self.items[i] for i in indices], self.shared)

    def build_batch(self, indices: Iterable[int]) -> Batch:
        """Stack the examples at `indices`, which must have the same shape, into a batch."""
        items = [self.items[i] for i in indices]
        return {key: torch.stack([item[key] for item in items]) for key in items[0]} | self.shared

    def build_padded_batch(self, pad_id: int, left: bool = False) -> Batch:
        """Pad all examples to the same length and stack them, adding an attention mask."""
        items = [
            {"attention_mask": torch.ones_like(item[INPUT_IDS])} | item
            if INPUT_IDS in item
            else item
            for item in self.items
        ]
        batch = dict(self.shared)
        for key in dict.fromkeys(key for item in items for key in item):
            values = [item[key] for item in items if key in item]
            if len(values) < len(items) and not key.endswith(CONCAT_SUFFIX):
                raise InputError(f"Only some of the examples have {key!r}.")
            is_joined = key.endswith(CONCAT_SUFFIX)
            batch[key] = (
                values if is_joined else _stack_padded(values, pad_id * (key == INPUT_IDS), left)
            )
        return batch

    def pad_to_max_length(self) -> Examples:
        """Right-pad examples that hold only token ids. A causal model ignores the padding."""
        if self.items[0].keys() != {INPUT_IDS}:
            return self
        return Examples(
            [{INPUT_IDS: ids} for ids in self.build_padded_batch(0)[INPUT_IDS]], self.shared
        )

    def append_tokens(self, suffixes: Sequence[Sequence[int]]) -> Examples:
        """Return the examples with `suffixes[i]` appended to the tokens of example `i`."""
        pairs = zip(self.items, suffixes, strict=True)
        return Examples([_append_tokens(item, suffix) for item, suffix in pairs], self.shared)


def group_indices(keys: Iterable[Hashable]) -> Iterator[list[int]]:
    """Yield, for each distinct key, the indices at which it occurs."""
    groups = defaultdict(list)
    for i, key in enumerate(keys):
        groups[key].append(i)
    yield from groups.values()


def get_per_token_keys(item: ExampleTensors, decoder: bool = False) -> list[str]:
    """Return the keys of `item` that have one entry for each token, such as ids and masks."""
    prefix = "decoder_" if decoder else ""
    main_key = next(
        (prefix + key for key in (INPUT_IDS, "inputs_embeds") if prefix + key in item), None
    )
    if main_key is None:
        return []
    other_keys = [
        key
        for key, value in item.items()
        if key.startswith("decoder_") == decoder
        and key.endswith(("_ids", "_mask"))
        and value.shape[:1] == item[main_key].shape[:1]
    ]
    return list(dict.fromkeys([main_key, *other_keys]))


def _stack_padded(tensors: list[Tensor], pad_id: int, left: bool) -> Tensor:
    if len({tensor.shape for tensor in tensors}) == 1:
        return torch.stack(tensors)
    if any(tensor.is_floating_point() for tensor in tensors):
        raise InputError("Only token sequences can be padded; run other shapes one by one.")
    side = "left" if left else "right"
    return torch.nn.utils.rnn.pad_sequence(tensors, True, pad_id, side)


def _append_tokens(item: ExampleTensors, suffix: Sequence[int]) -> ExampleTensors:
    """Append `suffix` to `item`, extending masks, token types and positions as generation does."""
    if not suffix:
        return item
    decoder = DECODER_INPUT_IDS in item
    main_key = DECODER_INPUT_IDS if decoder else INPUT_IDS
    if main_key not in item:
        raise InputError("An answer of several tokens needs prompts given as text or token ids.")
    extensions = {}
    for key in get_per_token_keys(item, decoder):
        extensions[key] = item[key][-1:].repeat_interleave(len(suffix), 0)
        if key.endswith("position_ids"):
            extensions[key] += torch.arange(1, len(suffix) + 1, device=extensions[key].device)
    extensions[main_key] = item[main_key].new_tensor(suffix)
    return item | {key: torch.cat([item[key], extension]) for key, extension in extensions.items()}
