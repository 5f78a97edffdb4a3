"""Resolving indices and text spans to token positions."""

import pytest

import hookpatch as hp

from support.cases import CLEAN, CORRUPTED
from support.models import build_model_with_tokenizer
from support.special import build_sentencepiece_tokenizer
from support.zoo import build_tiny_model


def get_tokens_at_position(model, text, pos):
    with hp.HookManager(model) as hooks:
        cache = hooks.cache(site := hp.Site(path="", input=True, pos=pos))
        model(text)
    return model.tokenizer.convert_ids_to_tokens(cache[site].flatten().tolist())


@pytest.mark.parametrize(
    ("text", "pos", "expected"),
    [
        ("The Eiffel Tower is in", "Eiffel Tower", ["ĠE", "iff", "el", "ĠTower"]),
        ("The Eiffel Tower is in", hp.Span("Eiffel", token="last"), ["el"]),
        (CLEAN, hp.Span("John", occurrence=1, offset=1), ["Ġgave"]),
        ("Johnson met John", "John", ["ĠJohn"]),
        ("Co-founder of x", "x", ["Ġx"]),
        ("a 😀 b", "😀", ["ĠðŁĺ", "Ģ"]),
        ("a 😀 b", "b", ["Ġb"]),
        ("a b c", [0, -1, slice(2, 3)], ["<|endoftext|>", "Ġc", "Ġb"]),
    ],
)
def test_position_resolves_to_expected_tokens(text_model, text, pos, expected):
    assert get_tokens_at_position(text_model, text, pos) == expected


def test_span_is_found_with_lowercasing_tokenizer():
    model = build_model_with_tokenizer("google-bert/bert-base-uncased")
    assert get_tokens_at_position(model, "I saw New York's port.", "New York") == ["new", "york"]


@pytest.mark.parametrize(
    ("pos", "message"),
    [
        ("Paris", "'Paris' is not in example 0"),
        ("John", "occurs 2 times"),
        ("text", "is not in"),
        ("Mar", "is not in"),
        (hp.Span("John", occurrence=2), "no occurrence 2"),
        (hp.Span("drink", offset=2), "reaches outside"),
        (15, "Position 15 is outside"),
        (1.5, "not a position"),
        (hp.GENERATED, "there are none here"),
        ({"a": ["Mary", "store"]}, "2 positions for 1"),
    ],
)
def test_invalid_positions_raise(text_model, pos, message):
    with pytest.raises(hp.InputError, match=message):
        hp.patch_sweep(text_model, CLEAN, CORRUPTED, pos=pos)


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ("i saw 🦙🐪🐫🦒 near a lake", "near"),
        ("鹦鹉喜欢吃葡萄", "葡萄"),
        ("鹦鹉喜欢吃葡萄", "喜欢"),
        ("🦙🐪🐫🦒 a", "a"),
    ],
)
def test_span_after_byte_tokens_matches_tokenizer_offsets(text, word):
    tokenizer, start = build_sentencepiece_tokenizer(), text.index(word)
    model = hp.wrap(build_tiny_model("llama", vocab_size=len(tokenizer)), tokenizer)
    offsets = tokenizer(text, return_offsets_mapping=True).offset_mapping
    expected = [i for i, (a, b) in enumerate(offsets) if a < start + len(word) and b > start]
    with hp.HookManager(model) as hooks:
        hooks.patch(hp.Site("embed", pos=word), 0)
        cache = hooks.cache("embed")
        model(text)
    assert (cache["embed"][0] == 0).all(-1).nonzero()[:, 0].tolist() == expected
