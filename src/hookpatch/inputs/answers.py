"""Conversion of answers (text, ids or class labels) to the token ids that continue each prompt."""

import functools
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from hookpatch.errors import InputError, format_suggestions
from hookpatch.inputs.chats import get_prefill, is_chat
from hookpatch.inputs.encoder import Encoder, normalize_inputs
from hookpatch.inputs.examples import Examples
from hookpatch.inputs.pairs import get_alternatives
from hookpatch.utils.containers import to_builtin

type Answer = str | int | Set[str | int]
"""Text, a token id or a classifier's label. A set holds alternatives."""
type Answers = Answer | Sequence[Answer] | np.ndarray | Tensor
"""One answer for all examples, or a list with one for each example."""
type TokenIds = tuple[int, ...]
type RawAnswers = list[list[str | int]]
"""For each example, its alternative answers before tokenization."""
type TokenComparator = Callable[[list[list[int]], list[list[int]]], float]
"""Returns how much likelier the first token ids are than the second, summed over the clean runs."""


def broadcast_answers(answer: Any, count: int, argument_name: str = "answers") -> RawAnswers:
    """Broadcast `answer` to `count` examples, and return each example's list of alternatives."""
    answer = to_builtin(answer)
    answers = answer if isinstance(answer, list | tuple) else [answer] * count
    if len(answers) != count:
        raise InputError(
            f"There are {len(answers)} {argument_name} for {count} example(s). A list gives one "
            "for each example; a set holds alternatives."
        )
    return [get_alternatives(example_answer, i) for i, example_answer in enumerate(answers)]


def tokenize_continuation(encoder: Encoder, text: str) -> TokenIds:
    """Return the token ids of `text` when it follows an anchor string whose tokens do not change.

    Tokenized alone, `text` may gain a leading space. Appended to the real prompt, it may merge
    with the prompt's last token.
    """
    for anchor in ("\n", "=", "a"):
        anchor_ids = encoder.tokenize_text(anchor)
        joined_ids = encoder.tokenize_text(anchor + text)
        if joined_ids[: len(anchor_ids)] == anchor_ids and len(joined_ids) > len(anchor_ids):
            return tuple(joined_ids[len(anchor_ids) :])
    raise InputError(f"The answer {text!r} gives no tokens.")


def move_trailing_space(
    encoder: Encoder, prompts: Sequence[Any], answers: RawAnswers | None
) -> tuple[list[Any], set[int]]:
    """Strip trailing spaces from each text or chat prefill where they belong to the next token.

    Return the inputs, and the indices of the examples whose answers must now start with a space.
    A space is kept if the tokenizer would not merge it with the answer, as happens before a digit
    with some tokenizers.
    """
    stripped_indices = set()

    def strip_prompt(i: int, prompt: Any) -> Any:
        text = _get_continued_text(prompt)
        if not text.endswith(" ") or not text.strip():
            return prompt
        answer = answers[i][0] if answers and i < len(answers) else "1"
        answer = answer if isinstance(answer, str) else encoder.decode_continuation([answer])
        ids = encoder.tokenize_text(text)
        if not answer.startswith(" ") and encoder.tokenize_text(text + answer)[: len(ids)] == ids:
            return prompt
        stripped_indices.add(i)
        text = text.rstrip(" ")
        return text if isinstance(prompt, str) else [*prompt[:-1], {**prompt[-1], "content": text}]

    return [
        [strip_prompt(i, item) for i, item in enumerate(inputs)]
        if isinstance(inputs, list)
        else inputs
        for inputs in map(normalize_inputs, prompts)
    ], stripped_indices


def _get_continued_text(prompt: Any) -> str:
    """Return the text that an answer continues: `prompt` itself, or a chat's prefill."""
    if is_chat(prompt):
        with suppress(InputError):  # The encoder reports this error later, with the example index.
            prompt = get_prefill(prompt)
    return prompt if isinstance(prompt, str) else ""


class _AnswerVariants(NamedTuple):
    spaced: TokenIds
    unspaced: TokenIds
    character_class: tuple[bool, bool] | None
    """`(isalpha, isdigit)` of the answer's first character, or None if both variants are equal."""


@dataclass
class AnswerTokenizer:
    """Tokenizes the answers of one dataset."""

    encoder: Encoder
    prompts: Examples
    class_count: int
    labels: dict[str, int] | None
    """A classifier's class indices by label, or None if the answers are tokens."""
    stripped_indices: set[int]
    """The indices of the examples whose prompts had a trailing space removed."""
    compare_tokens: TokenComparator

    def __post_init__(self) -> None:
        self._tokenize_continuation = functools.cache(
            functools.partial(tokenize_continuation, self.encoder)
        )

    def tokenize_answers(self, *answer_lists: RawAnswers) -> list[list[list[TokenIds]]]:
        """Return token ids, indexed by answer list, then by example, then by alternative."""
        variants = [
            [
                [self._tokenize_variants(answer, i) for answer in alternatives]
                for i, alternatives in enumerate(answer_list)
            ]
            for answer_list in answer_lists
        ]
        # The leading space is chosen separately for words, numbers and punctuation.
        character_classes = {
            variant.character_class
            for answer_list in variants
            for alternatives in answer_list
            for variant in alternatives
        }
        variant_by_class = {}
        for character_class in character_classes - {None}:
            candidates = [
                [
                    variant
                    for answer_list in variants
                    for variant in answer_list[i]
                    if variant.character_class == character_class
                ]
                for i in range(len(self.prompts))
            ]
            spaced, bare = (
                [
                    [variant[:2][variant_index][0] for variant in alternatives]
                    for alternatives in candidates
                ]
                for variant_index in (0, 1)
            )
            variant_by_class[character_class] = int(self.compare_tokens(spaced, bare) < 0)
        return [
            [
                list(
                    dict.fromkeys(
                        variant[:2][variant_by_class.get(variant.character_class, 0)]
                        for variant in alternatives
                    )
                )
                for alternatives in answer_list
            ]
            for answer_list in variants
        ]

    def _tokenize_variants(self, answer: str | int, i: int) -> _AnswerVariants:
        if isinstance(answer, int) or self.labels is not None:
            index = (self._get_class_index(answer, i),)
            return _AnswerVariants(index, index, None)
        ids = self.prompts.get_token_ids(i, self.encoder.wrapper.is_encoder_decoder) or []
        last_character = self.encoder.decode_continuation(ids[-1:])[-1:]
        may_need_space = not (answer[0].isspace() or last_character.isspace())
        texts = [" " + answer, " " + answer if i in self.stripped_indices else answer]
        spaced, bare = map(self._tokenize_continuation, texts if may_need_space else [answer] * 2)
        unknown_id = self.encoder.tokenizer.unk_token_id
        if unknown_id in bare and self.encoder.decode([unknown_id]) not in answer:
            raise InputError(f"The answer {answer!r} of example {i} is not in the vocabulary.")
        character_class = answer[0].isalpha(), answer[0].isdigit()
        return _AnswerVariants(spaced, bare, None if spaced == bare else character_class)

    def _get_class_index(self, answer: str | int, i: int) -> int:
        if isinstance(answer, str):
            labels = self.labels or {}
            if answer not in labels:
                hint = format_suggestions(answer.upper(), labels) or format_suggestions(
                    answer, labels
                )
                hint = hint or f" Its labels begin {list(labels)[:5]}; an index serves too."
                raise InputError(f"{answer!r} (example {i}) is not a label of this model.{hint}")
            return labels[answer]
        if not 0 <= answer < self.class_count:
            raise InputError(
                f"The answer {answer} of example {i} is not in 0 to {self.class_count - 1}."
            )
        return answer

    def format_answer(self, alternatives: list[TokenIds]) -> str:
        """Format an example's alternative answers as text, separated by "|"."""
        if self.labels is None:
            return "|".join(map(self.encoder.get_span_label, alternatives))
        return "|".join(self._labels_by_index.get(index, str(index)) for index, *_ in alternatives)

    @functools.cached_property
    def _labels_by_index(self) -> dict[int, str]:
        return {index: name for name, index in (self.labels or {}).items()}
