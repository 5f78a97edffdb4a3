"""Encoding text, chats and tensors as examples."""

import pytest
import torch

import hookpatch as hp

from support.cases import CLEAN, CORRUPTED
from support.models import SMOL, build_model_with_tokenizer

HEAD = hp.Site("head", 1, head=2)


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("typed", ["", "<|endoftext|>"])
def test_text_gets_exactly_one_bos_token(adds_bos, typed):
    model = build_model_with_tokenizer("gpt2", add_bos_token=adds_bos)
    assert model.tokens(typed + "Hi there") == ["<|endoftext|>", "Hi", " there"]
    assert hp.wrap(model, bos=False).tokens("Hi there") == ["Hi", " there"]
    result = hp.patch_sweep(model, CLEAN, CORRUPTED, hp.logit(" Mary"), site=[HEAD])
    assert result.answers == [" Mary"]


def test_chat_uses_template_without_duplicate_bos():
    model, chat = build_model_with_tokenizer(SMOL), [{"role": "user", "content": "Hi"}]
    expected = model.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert "".join(model.tokens(chat)) == "".join(hp.wrap(model, bos=True).tokens(chat)) == expected
    assert model.tokens("Hi") == ["Hi"]
    assert hp.wrap(model, bos=True).tokens("Hi") == ["<|im_start|>", "Hi"]


def test_token_id_inputs_are_not_modified(text_model):
    result = hp.patch_sweep(text_model, torch.tensor([[15496, 612]]), torch.tensor([[15496, 994]]))
    assert result.tokens == [["Hello", " there"]]


@pytest.mark.parametrize(
    ("clean", "corrupted", "metric", "message"),
    [
        ([], [], None, "no clean examples"),
        (["a", ""], ["b", "c"], None, "clean example 1 is empty"),
        (["a", None], ["b", "c"], None, "neither text"),
        ("a " * 200, "b " * 200, None, "context holds 128"),
        (["a", "b"], ["c"], None, "2 clean examples and 1 corrupted"),
        (
            ["a b c", "a b"],
            ["a b d", "a b c"],
            None,
            r"(?s)example 1 differ.*' b'\].*' c'\].*align",
        ),
        ([[60000]], [[3]], None, "outside 0 to 50256"),
        ("a", "b", hp.logit(" Eiffel"), r"\[' E', 'iff', 'el'\]"),
        ("a", "b", hp.logit([" x", " y"]), "2 answers for 1"),
        ("a", "b", hp.logit(60000), "not in 0 to 50256"),
        ("a", "b", hp.logit(""), "give text"),
        ("a", "b", hp.logit_diff(" x", " x"), "both answer and foil"),
        ("a", "b", hp.kl_divergence, "Call the metric"),
        ("a", "b", lambda logits, example: logits.mean(), "one value for each row"),
    ],
)
def test_invalid_inputs_raise_descriptive_errors(text_model, clean, corrupted, metric, message):
    with pytest.raises(hp.InputError, match=message):
        hp.patch_sweep(text_model, clean, corrupted, metric)


def test_partial_character_tokens_are_labelled_by_bytes(text_model):
    assert text_model.tokens(" 北")[1:] == [" <0xE5>", "<0x8C>", "<0x97>"]
