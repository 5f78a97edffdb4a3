"""Tokenization of answers."""

import pytest

import hookpatch as hp

from references.hooks import Reference
from support.cases import CLEAN, CORRUPTED, assert_close, encode_with_bos
from support.models import SMOL, build_model_with_tokenizer
from support.special import build_sentencepiece_tokenizer
from support.zoo import build_tiny_model

HEAD = hp.Site("head", 1, head=2)


@pytest.mark.parametrize(("space", "answer"), [("", "Mary"), (" ", "Mary"), (" ", " Mary")])
def test_misplaced_space_is_normalized_between_prompt_and_answer(gpt2, space, answer):
    result = hp.patch_sweep(gpt2, CLEAN + space, CORRUPTED + space, hp.logit(answer), site=[HEAD])
    logits = Reference(gpt2.module).compute_logits(encode_with_bos(gpt2, CLEAN))
    assert result.answers == [" Mary"]
    assert_close(result.clean.values[0], logits[-1, 5335], 10)


def test_answer_is_not_merged_with_last_prompt_token(gpt2):
    clean, corrupted = (f"The war lasted from the year 17{n} to the year 17" for n in ("32", "01"))
    result = hp.patch_sweep(gpt2, clean, corrupted, hp.prob("52"), site=[HEAD])
    assert result.answers == ["52"] and result.tokens[0][-1] == " 17"


def test_standalone_space_token_stays_in_prompt():
    result = hp.patch_sweep(
        build_model_with_tokenizer(SMOL), "1 + 2 = ", "1 + 3 = ", hp.logit("3"), site=[HEAD]
    )
    assert result.tokens[0][-1] == " " and result.answers == ["3"]


def test_leading_space_is_chosen_separately_for_numbers_and_words(gpt2):
    clean = ["The war lasted from the year 1732 to the year 17", CLEAN]
    result = hp.ablation_sweep(gpt2, clean, hp.logprob(["52", "Mary"]), site=[HEAD])
    assert result.answers == ["52", " Mary"]


def test_sentencepiece_leading_spaces_are_preserved():
    tokenizer = build_sentencepiece_tokenizer()
    model = hp.wrap(build_tiny_model("llama", vocab_size=len(tokenizer)), tokenizer)
    forced_token_options = {"sequence_bias": {(tokenizer.convert_tokens_to_ids("▁a"),): 100.0}}
    assert model.tokens("ba a")[-2:] == ["a", " a"]
    assert hp.ablation_sweep(model, "b", hp.logit(" a"), site="head").answers == [" a"]
    assert model.generate("b", max_new_tokens=2, **forced_token_options) == " a a"
    assert hp.patchscope(model, "b", source_layer=0, **forced_token_options).text.item() == " a"
