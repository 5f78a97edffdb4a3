"""`Encoder`: converts every accepted input type to `Examples`, and handles special tokens."""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookpatch.adapters.wrapper import DECODER_INPUT_IDS, INPUT_IDS, RAW_INPUT, ModelWrapper
from hookpatch.errors import InputError
from hookpatch.hooks.tensors import convert_to_tensor
from hookpatch.inputs.batches import split_batch
from hookpatch.inputs.chats import Chat, ChatRenderer, is_chat
from hookpatch.inputs.examples import Examples, ExampleTensors
from hookpatch.inputs.pairs import Pairs
from hookpatch.inputs.tables import is_table
from hookpatch.inputs.texts import read_texts
from hookpatch.utils import compat
from hookpatch.utils.containers import to_builtin
from hookpatch.utils.text import decode_bytes, join_labels

type Inputs = (
    str | Chat | Sequence[Any] | Tensor | np.ndarray | Mapping[str, Any] | Pairs | Examples
)
"""Text, a chat, token ids or a list of any of those; a tensor with a leading batch axis; the
model's keyword arguments; a table that `read_texts` accepts; or `Pairs`, for its clean prompts."""


def normalize_inputs(inputs: Any) -> Any:
    """Return one or more prompts as a list. Tensors, mappings and `Examples` are unchanged."""
    if is_table(inputs):
        return _read_table_inputs(inputs)
    if isinstance(inputs, Tensor | Mapping | Examples):
        return inputs
    if isinstance(inputs, Pairs):
        return normalize_inputs(inputs.clean)
    if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "biuf":
        return torch.tensor(inputs, device="cpu")
    if not hasattr(inputs, "__len__") or isinstance(inputs, set | frozenset | bytes):
        raise InputError(
            f"A {type(inputs).__name__} is not an input: give text, a chat, a list of either, "
            "a tensor, or a mapping of the model's keyword arguments."
        )
    if is_single_prompt(inputs):
        return [inputs if isinstance(inputs, str) else list(map(to_builtin, inputs))]
    return [list(item) if is_chat(item) else item for item in inputs]


def is_single_prompt(inputs: Any) -> bool:
    """Whether `inputs` is one text, chat or list of token ids, and not a collection of them."""
    if isinstance(inputs, Pairs) or is_table(inputs):
        return False
    are_ids = len(inputs) > 0 and all(isinstance(token, int | np.integer) for token in inputs)
    return isinstance(inputs, str) or is_chat(inputs) or are_ids


def _read_table_inputs(table: Any) -> list[Any]:
    """Return a table's texts or chats; or its rows, if it is a Dataset of the model's tensors."""
    is_dataset = hasattr(table, "with_format") and isinstance(table, Sized)
    first_row = next(iter(table), None) if is_dataset else None
    values = first_row.values() if isinstance(first_row, dict) else [None]
    holds_tensors = all(isinstance(value, Tensor) for value in values)
    return list(table) if holds_tensors else read_texts(table)


@dataclass(frozen=True)
class Encoder:
    wrapper: ModelWrapper
    bos: bool | None
    find_tokenizer: Callable[[], Any]
    chat_template_kwargs: Mapping[str, Any]

    @cached_property
    def tokenizer(self) -> Any:
        return self.find_tokenizer()

    def encode(self, inputs: Any, input_name: str = "input") -> Examples:
        """Convert `inputs` to validated examples. `input_name` identifies them in errors."""
        examples = self._build_examples(normalize_inputs(inputs), input_name)
        if not len(examples):
            raise InputError(f"There are no {input_name} examples.")
        if self.wrapper.is_encoder_decoder:
            start = {DECODER_INPUT_IDS: torch.tensor([self._get_decoder_start_id()], device="cpu")}
            items = [item if DECODER_INPUT_IDS in item else item | start for item in examples.items]
            examples = Examples(items, examples.shared)
        self.validate_examples(examples, input_name)
        return examples

    def validate_examples(self, examples: Examples, input_name: str) -> None:
        """Raise `InputError` if an example is empty, too long or has out-of-vocabulary ids."""
        context_length = self._get_context_length()
        vocab_size = self.wrapper.vocab_size
        for i, item in enumerate(examples.items):
            if INPUT_IDS not in item:
                continue
            ids = item[INPUT_IDS].tolist()
            if not ids:
                raise InputError(f"The {input_name} example {i} has no tokens.")
            if context_length and len(ids) > context_length:
                raise InputError(
                    f"The {input_name} example {i} has {len(ids)} tokens, and the model's context "
                    f"holds {context_length}. Shorten it."
                )
            if vocab_size and not 0 <= min(ids) <= max(ids) < vocab_size:
                raise InputError(
                    f"The {input_name} example {i} has token ids outside 0 to {vocab_size - 1}, "
                    "the model's vocabulary. Is the tokenizer this model's?"
                )

    def _get_context_length(self) -> int | None:
        context_length = self.wrapper.context_length
        # Models whose position ids start after the pad token id fit up to two fewer tokens.
        tokenizer_limit = getattr(self.tokenizer, "model_max_length", None)
        return (
            tokenizer_limit
            if context_length and tokenizer_limit and 0 < context_length - tokenizer_limit <= 2
            else context_length
        )

    def _build_examples(self, inputs: Any, input_name: str) -> Examples:
        if isinstance(inputs, Examples):
            return inputs
        if isinstance(inputs, Mapping):
            return split_batch(inputs, self.wrapper)
        if isinstance(inputs, Tensor):
            if inputs.ndim == 0:
                raise InputError(f"The {input_name} tensor needs a first axis of examples.")
            is_one_prompt = self.wrapper.is_transformers_model and self._is_token_ids(inputs)
            inputs = inputs[None] if is_one_prompt else inputs
            key = INPUT_IDS if len(inputs) and self._is_token_ids(inputs[0]) else RAW_INPUT
            return Examples([{key: row} for row in inputs.unbind()])
        if inputs and all(isinstance(item, Mapping) for item in inputs):
            return self._concatenate_examples(
                [split_batch(item, self.wrapper) for item in inputs], input_name
            )
        return Examples(
            [
                self._encode_example(item, f"{input_name} example {i}")
                for i, item in enumerate(inputs)
            ]
        )

    def _concatenate_examples(self, parts: list[Examples], input_name: str) -> Examples:
        if not all(part.has_same_shared_arguments(parts[0]) for part in parts):
            names = sorted({name for part in parts for name in part.shared})
            raise InputError(
                f"The {input_name} mappings differ in {names}, which has no example axis."
            )
        return Examples([item for part in parts for item in part.items], parts[0].shared)

    def _is_token_ids(self, tensor: Tensor) -> bool:
        is_integer = not tensor.is_floating_point() and tensor.dtype != torch.bool
        return is_integer and tensor.ndim == 1 and self.wrapper.embedding is not None

    def _encode_example(self, value: Any, input_name: str) -> ExampleTensors:
        if isinstance(value, str) and not value:
            raise InputError(f"The {input_name} is empty.")
        if isinstance(value, str) or is_chat(value):
            return {
                INPUT_IDS: torch.tensor(
                    self.tokenize_prompt(value, input_name), dtype=torch.long, device="cpu"
                )
            }
        try:
            tensor = convert_to_tensor(value)
        except InputError:
            raise InputError(
                f"The {input_name} is neither text, a chat nor numbers: {value!r}"
            ) from None
        if tensor.ndim == 0 or not len(tensor):
            raise InputError(f"The {input_name} is empty or missing: {value!r}")
        return {INPUT_IDS if self._is_token_ids(tensor) else RAW_INPUT: tensor}

    def tokenize_prompt(self, prompt: str | Chat, input_name: str = "input") -> list[int]:
        """Return the token ids of a text or a chat, with at most one leading BOS."""
        tokenizer = self.require_tokenizer()
        if isinstance(prompt, str):
            ids = tokenizer(prompt, verbose=False)["input_ids"]
        else:
            ids = self.tokenize_text(self._render_chat(prompt, input_name))
        bos = tokenizer.bos_token_id
        should_add_bos = self.bos
        if bos is None and should_add_bos:
            raise InputError("bos=True, but this tokenizer has no BOS token.")
        if should_add_bos is None:
            should_add_bos = ids[:1] == [bos] or (
                isinstance(prompt, str) and self._should_prepend_bos()
            )
        while ids[:1] == [bos] and (should_add_bos or not self._has_explicit_bos(prompt, ids)):
            ids = ids[1:]
        return [bos, *ids] if should_add_bos else ids

    def get_token_offsets(self, text: str) -> dict[int, tuple[int, int]]:
        """Return the character range of each token by index, or {} for a slow tokenizer."""
        if not getattr(self.require_tokenizer(), "is_fast", False):
            return {}
        offset_mapping = self.tokenizer(text, return_offsets_mapping=True, verbose=False)[
            "offset_mapping"
        ]
        return dict(
            enumerate(offset_mapping, start=len(self.tokenize_prompt(text)) - len(offset_mapping))
        )

    def _has_explicit_bos(self, prompt: Any, ids: list[int]) -> bool:
        """Whether the single leading BOS is written in `prompt`, so that `bos=False` keeps it."""
        bos = self.tokenizer.bos_token
        return isinstance(prompt, str) and prompt.startswith(bos) and ids[1:2] != ids[:1]

    def _should_prepend_bos(self) -> bool:
        tokenizer = self.tokenizer
        wrapper = self.wrapper
        is_language_model = not (
            wrapper.is_encoder_decoder or compat.is_classifier(wrapper.base_model)
        )
        bos_equals_eos = tokenizer.bos_token_id == tokenizer.eos_token_id
        return is_language_model and bos_equals_eos and tokenizer.bos_token_id is not None

    def _render_chat(self, chat: Chat, input_name: str) -> str:
        try:
            return self._chat_renderer.render_chat(chat)
        except InputError as error:
            raise InputError(f"The {input_name} {error}") from error.__cause__

    @cached_property
    def _chat_renderer(self) -> ChatRenderer:
        return ChatRenderer(self.tokenizer, self.chat_template_kwargs)

    def _get_decoder_start_id(self) -> int:
        settings = getattr(self.wrapper.base_model, "generation_config", None)
        starts = (
            getattr(settings, "decoder_start_token_id", None),
            *map(
                self.wrapper.get_config_value,
                ("decoder_start_token_id", "bos_token_id", "pad_token_id"),
            ),
        )
        return next(start for start in starts if start is not None)

    def require_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise InputError(
                "Text needs a tokenizer: hp.wrap(model, tokenizer). Or give token ids."
            )
        return self.tokenizer

    def tokenize_text(self, text: str) -> list[int]:
        """Return the token ids of `text` with no special tokens added."""
        return self.require_tokenizer()(text, add_special_tokens=False, verbose=False)["input_ids"]

    def decode(self, ids: Sequence[int]) -> str:
        if self.tokenizer is None:
            return " ".join(map(str, ids))
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def decode_continuation(self, ids: Sequence[int]) -> str:
        """Decode `ids` as the continuation of a preceding text.

        If `ids` were decoded alone, SentencePiece would drop the first token's leading space.
        """
        if self.tokenizer is None or not len(ids):
            return self.decode(ids)
        anchor_ids, anchor_text = self._anchor
        return self.decode([*anchor_ids, *ids]).removeprefix(anchor_text)

    @cached_property
    def _anchor(self) -> tuple[list[int], str]:
        ids = self.tokenize_text("a")
        return ids, self.decode(ids)

    def get_label_array(self, ids: np.ndarray) -> np.ndarray:
        """Return the label of each token in `ids`, and "" for -1."""
        unique_ids = np.flatnonzero(np.bincount(ids[ids >= 0]))
        # The extra last entry stays empty, for the id -1.
        texts = np.full(unique_ids.max(initial=0) + 2, "", dtype=object)
        texts[unique_ids] = self.get_token_labels(unique_ids.tolist())
        return texts[ids]

    def get_token_labels(self, ids: Sequence[int]) -> list[str]:
        """Return the label of each token in `ids`."""
        return list(map(self.get_token_label, ids))

    def get_token_label(self, token: int) -> str:
        """Return the token's text in context. An incomplete character is shown like `<0xE4>`."""
        text = self.decode_continuation([token])
        if self.tokenizer is None:
            return text
        piece = self.tokenizer.convert_ids_to_tokens(token) or ""
        if "\ufffd" in text:
            return self._format_byte_token(piece) or text
        return piece if text.strip() == piece in self._special_tokens else text

    def _format_byte_token(self, piece: str) -> str | None:
        """Format `piece` with undecodable bytes like `<0xE4>`, or return None if not byte-level."""
        if piece.startswith("<0x"):
            return piece
        byte_of_character = compat.get_byte_level_alphabet()
        if not set(piece) <= byte_of_character.keys():
            return None
        return decode_bytes(bytes(map(byte_of_character.__getitem__, piece)))

    def get_span_label(self, ids: Sequence[int]) -> str:
        """Return `decode_continuation(ids)`, with undecodable bytes formatted like `<0xE4>`."""
        text = self.decode_continuation(ids)
        return join_labels(self.get_token_labels(ids)) if "\ufffd" in text else text

    @cached_property
    def _special_tokens(self) -> set[str]:
        return set(self.tokenizer.all_special_tokens)
