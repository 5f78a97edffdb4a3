"""`make_pairs`: build a dataset from templates, with each slot as a named position."""

import functools
import itertools
import random
import re
import string
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hookpatch.errors import InputError, validate_minimum, warn
from hookpatch.hooks.sites import Position, Span
from hookpatch.inputs.answers import tokenize_continuation
from hookpatch.inputs.encoder import Encoder
from hookpatch.inputs.pairs import Pairs
from hookpatch.inputs.spans import DecodedPrompt
from hookpatch.model import ModelLike, wrap
from hookpatch.utils.containers import to_builtin, to_list

type Templates = str | Sequence[str]
_MAX_SAMPLES_PER_PAIR = 50
_MIN_SAMPLE_BUDGET = 2000
_FORMATTER = string.Formatter()


class _PairTexts(NamedTuple):
    """The four texts of one pair, before or after their slots are filled."""

    clean: str
    corrupted: str
    answer: str
    foil: str


def make_pairs(
    model: ModelLike,
    clean: Templates,
    corrupted: Templates,
    *,
    answer: Templates,
    foil: Templates | None = None,
    fills: Mapping[str, Sequence[Any]],
    n: int = 100,
    seed: int = 0,
) -> Pairs:
    """Fill templates at random, and return `n` distinct pairs that suit the model's tokenizer.

    A sample is skipped if its two prompts are identical or differ in token count, or if an answer
    has several tokens. A warning is emitted if fewer than `n` pairs can be made.

    Args:
        clean, corrupted, answer, foil: Templates with slots, as for `str.format`. Lists of
            templates are matched by index and used in rotation.
        fills: The values of each slot. Slots with the same list of values never get the same value.
            A value may be a tuple, whose elements are `{noun[0]}` and `{noun[1]}`.

    Returns:
        `Pairs`, whose `.positions` are `last` and the slots common to all clean templates. The
        second occurrence of a slot, or of any of its elements, is named like `B2`.
        `.left_out` counts the skipped samples.

    Example:
        >>> names = ["Mary", "John", "Anna", "Tom"]
        >>> pairs = hp.make_pairs(
        ...     "gpt2", "{A} met {B}. {B} waved to", "{A} met {B}. {A} waved to",
        ...     answer=" {A}", foil=" {B}", fills={"A": names, "B": names}, n=6,
        ... )
        >>> len(pairs), list(pairs.positions)
        (6, ['A', 'B', 'B2', 'last'])
    """
    validate_minimum("n", n, 1)
    validate_minimum("seed", seed, 0, maximum=None)
    templates = _zip_templates(clean, corrupted, answer, "" if foil is None else foil)
    pools = _build_value_pools(templates, fills)
    encoder = wrap(model).encoder
    samples = _sample_fills(
        templates, pools, random.Random(seed), max(_MIN_SAMPLE_BUDGET, _MAX_SAMPLES_PER_PAIR * n)
    )
    accepted = []
    skip_counts = Counter[str]()
    pair_filter = _PairFilter(encoder)
    for template, values, texts in samples:
        if reason := pair_filter.find_rejection_reason(template, texts):
            skip_counts[reason] += 1
            continue
        accepted.append(
            (texts, values, dict(_find_slot_positions(encoder, template.clean, values)))
        )
        if len(accepted) == n:
            break
    if len(accepted) < n:
        reasons = "".join(f" {count} fills gave {reason}." for reason, count in skip_counts.items())
        if not accepted:
            raise InputError(f"No pair can be made from these templates.{reasons}")
        warn(f"Only {len(accepted)} of the {n} pairs can be made.{reasons} Give more values.")
    return _build_pairs(accepted, dict(skip_counts))


def _zip_templates(*arguments: Templates) -> list[_PairTexts]:
    template_lists: list[list[Any]] = list(map(to_list, arguments))
    count = max(map(len, template_lists))
    if any(len(templates) not in (1, count) for templates in template_lists):
        raise InputError(
            f"The lists of templates differ in length: {list(map(len, template_lists))}."
        )
    if not all(isinstance(template, str) for templates in template_lists for template in templates):
        raise InputError("A template must be text, as in 'The {noun} is'.")
    return [
        _PairTexts(*(templates[i % len(templates)] for templates in template_lists))
        for i in range(count)
    ]


def _parse_slots(template: str) -> Iterator[tuple[str, str, str]]:
    """Yield each slot's name, the part of `template` before the slot, and the slot's source."""
    prefix = ""
    try:
        parts = list(_FORMATTER.parse(template))
    except ValueError as error:
        raise InputError(
            f"{template!r} is not a valid template: {error}. Double a literal brace."
        ) from None
    for text, field, format_spec, conversion in parts:
        prefix += text.replace("{", "{{").replace("}", "}}")
        if field is not None:
            conversion_suffix = f"!{conversion}" if conversion else ""
            slot = "{" + field + conversion_suffix + f":{format_spec}" + "}"
            yield re.split(r"[.\[]", field)[0], prefix, slot
            prefix += slot


def _build_value_pools(
    templates: list[_PairTexts], fills: Mapping[str, Sequence[Any]]
) -> list[tuple[list[str], list[Any]]]:
    """Return `(slot names, values)` for each distinct list of values in `fills`."""
    slot_names = dict.fromkeys(
        name for template in templates for text in template for name, *_ in _parse_slots(text)
    )
    if missing := [name for name in slot_names if name not in fills]:
        raise InputError(f"fills= has no values for the slots {missing}, only for {list(fills)}.")
    if "last" in slot_names:
        raise InputError("No slot may be named 'last', which names the last token.")
    pools: list[tuple[list[str], list[Any]]] = []
    for name in slot_names:
        if isinstance(fills[name], str | set | frozenset) or not hasattr(fills[name], "__len__"):
            raise InputError(f"The values of the slot {name!r} must be a list.")
        raw_values: Any = fills[name]
        values_by_repr = {repr(value): value for value in (to_builtin(raw_values))}
        values = list(values_by_repr.values())
        if shared_slots := next(
            (
                pool_slots
                for pool_slots, pool_values in pools
                if set(map(repr, pool_values)) == values_by_repr.keys()
            ),
            None,
        ):
            shared_slots.append(name)
        else:
            pools.append(([name], values))
    for slots, values in pools:
        if len(values) < len(slots):
            raise InputError(f"The slots {slots} need {len(slots)} different values or more.")
    return pools


def _sample_fills(
    templates: list[_PairTexts],
    pools: list[tuple[list[str], list]],
    rng: random.Random,
    max_samples: int,
) -> Iterator[tuple[_PairTexts, dict[str, Any], _PairTexts]]:
    """Yield `(template, slot values, filled texts)`, skipping duplicate prompt pairs."""
    seen = set()
    for template in itertools.islice(itertools.cycle(templates), max_samples):
        values = {
            name: value
            for slots, pool_values in pools
            for name, value in zip(slots, rng.sample(pool_values, len(slots)), strict=True)
        }
        try:
            texts = _PairTexts(*(text.format_map(values) for text in template))
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            raise InputError(f"The templates cannot be filled with {values}: {error}.") from None
        if texts[:2] not in seen:
            seen.add(texts[:2])
            yield template, values, texts


class _PairFilter:
    """Rejects pairs that cannot be patched and scored."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self._count_tokens = functools.cache(lambda text: len(tokenize_continuation(encoder, text)))

    def find_rejection_reason(self, template: _PairTexts, texts: _PairTexts) -> str | None:
        if texts.clean == texts.corrupted:
            return "the same prompt twice"
        if len({len(self.encoder.tokenize_prompt(prompt)) for prompt in texts[:2]}) > 1:
            return "prompts of unequal length"
        if not texts.answer or (template.foil and not texts.foil):
            return "an empty answer"
        if texts.answer.strip() == texts.foil.strip() != "":
            return "a foil that is the answer"
        if any(self._is_multi_token(answer, texts.clean) for answer in filter(None, texts[2:])):
            return "an answer of several tokens"
        return None

    def _is_multi_token(self, answer: str, prompt: str) -> bool:
        """Whether `answer` has several tokens.

        A word with no leading space is counted with one, unless `prompt` ends with a newline.
        `AnswerTokenizer` later selects the variant that the model prefers.
        """
        is_word = answer[0].isalpha() and not prompt.endswith("\n")
        return self._count_tokens(" " + answer if is_word else answer) > 1


def _find_slot_positions(
    encoder: Encoder, template: str, values: dict
) -> Iterator[tuple[str, Position]]:
    """Yield the name and position of each nonempty slot, and then of the last token."""
    prompt = template.format_map(values)
    counts = Counter[str]()
    decoded_prompt = DecodedPrompt(encoder, encoder.tokenize_prompt(prompt))
    offsets = encoder.get_token_offsets(prompt)
    for slot_name, prefix, slot in _parse_slots(template):
        counts[slot_name] += 1
        name = f"{slot_name}{counts[slot_name]}" if counts[slot_name] > 1 else slot_name
        if name != slot_name and name in values:
            name = f"{slot_name} ({counts[slot_name]})"
        end = len((prefix + slot).format_map(values).rstrip())
        text = slot.format_map(values).strip()
        tokens = [
            i
            for i, (token_start, token_end) in offsets.items()
            if text and token_start < end and token_end > end - len(text)
        ]
        if tokens:
            yield (
                name,
                _to_span(tokens, text, decoded_prompt)
                or (tuple(tokens) if tokens[1:] else tokens[0]),
            )
    yield "last", -1


def _to_span(tokens: list[int], text: str, decoded_prompt: DecodedPrompt) -> Span | None:
    """Return `tokens` as a tokenizer-independent `Span`, or None if they are part of a word."""
    occurrences = list(map(list, decoded_prompt.find_occurrences(text)))
    if tokens not in occurrences:
        return None
    return Span(text, occurrence=occurrences.index(tokens) if len(occurrences) > 1 else None)


def _build_pairs(samples: list[tuple[_PairTexts, dict, dict]], left_out: dict[str, int]) -> Pairs:
    texts, values, positions_by_pair = zip(*samples, strict=True)
    clean, corrupted, answers, foils = map(list, zip(*texts, strict=True))
    names = [
        name
        for name in positions_by_pair[0]
        if all(name in mapping for mapping in positions_by_pair)
    ]
    return Pairs(
        clean,
        corrupted,
        answers,
        foils if all(foils) else None,
        records=[{"slots": mapping} for mapping in values],
        unused=[f"slots.{name}" for name in values[0]],
        positions={name: [mapping[name] for mapping in positions_by_pair] for name in names},
        left_out=left_out,
    )
