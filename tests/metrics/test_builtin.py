"""The built-in metrics, compared with their formulas."""

import pytest
import torch

import hookpatch as hp
from hookpatch import toy

from references.hooks import Reference
from support.cases import assert_close, encode_with_bos, make_prompt_pairs, sum_weighted_logits
from support.models import get_shared_model

CELL = [("head", 1, 2, None)]


METRICS = {
    "logit": (hp.logit(5), lambda x, clean: x[5]),
    "set": (hp.logit({5, 9}), lambda x, clean: (x[5].exp() + x[9].exp()).log()),
    "logit_diff": (hp.logit_diff(5, 9), lambda x, clean: x[5] - x[9]),
    "no foil": (hp.logit_diff(5), lambda x, clean: x[5] - max(*x[:5], *x[6:])),
    "prob": (hp.prob({5, 9}), lambda x, clean: x.softmax(0)[[5, 9]].sum()),
    "logprob": (hp.logprob(5), lambda x, clean: x.softmax(0)[5].log()),
    "prob_diff": (
        hp.prob_diff({5, 6}, {9}),
        lambda x, clean: x.softmax(0)[[5, 6, 9]] @ torch.tensor([1.0, 1, -1]),
    ),
    "kl": (
        hp.kl_divergence(),
        lambda x, clean: clean.softmax(0) @ (clean.softmax(0) / x.softmax(0)).log(),
    ),
    "default": (None, lambda x, clean: x[clean.argmax()] - x.mean()),
}


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "cohere"])  # Plain, capped and scaled logits.
@pytest.mark.parametrize("name", METRICS)
def test_metrics_match_their_formulas(family, name):
    model, (clean, corrupted), (metric, formula) = (
        get_shared_model(family),
        make_prompt_pairs(),
        METRICS[name],
    )
    result, reference = (
        hp.patch_sweep(model, clean, corrupted, metric, site="head"),
        Reference(model.module),
    )
    expected = [
        formula(
            reference.run_patched(target, source, CELL)[-1], reference.compute_logits(source)[-1]
        )
        for source, target in zip(clean, corrupted, strict=True)
    ]
    assert result.rung == "tokens" and result.higher_is_better == (name != "kl")
    assert_close(result.patched.values[:, 1, 2], expected, max(0.1, *map(abs, expected)))


def test_custom_metric_receives_example_indices_and_at_selects_position():
    model, (clean, corrupted), answers = (
        get_shared_model("gpt2"),
        make_prompt_pairs(),
        torch.tensor([5, 6, 7]),
    )
    custom = hp.custom_metric(
        lambda logits, example: logits.gather(1, answers[example, None])[:, 0], at=6
    )
    reference = Reference(model.module)
    expected = [
        reference.run_patched(corrupted[i], clean[i], CELL)[6, answers[i]] for i in range(3)
    ]
    for metric in (custom, hp.logit(answers, at=6)):
        result = hp.patch_sweep(model, clean, corrupted, metric, site="head")
        assert_close(result.patched.values[:, 1, 2], expected, 1)


@pytest.mark.parametrize("rung", ["tokens", "plain"])
def test_multi_token_answers_are_fully_scored_and_not_patched(text_model, rung):
    answers = [{" Eiffel Tower", " Paris", " Paris Hilton", " Big Ben"}, " New York"]
    clean, corrupted = ["I saw the", "We all went to"], ["I ate the", "We all ran to"]
    result = hp.patch_sweep(
        text_model, clean, corrupted, hp.logprob(answers), site="head", rung=rung
    )

    def compute_logprob(i, answer):
        source, target = (encode_with_bos(text_model, side[i]) for side in (clean, corrupted))
        tokens = text_model.tokenizer.encode(answer)
        logits = Reference(text_model.module).run_patched(
            target + tokens, source + tokens, [("head", 1, 2, range(len(target)))]
        )
        return logits[len(target) - 1 : -1].log_softmax(-1)[range(len(tokens)), tokens].sum()

    first = torch.stack(
        [compute_logprob(0, answer) for answer in (" Eiffel Tower", " Paris", " Big Ben")]
    )
    assert_close(
        result.patched.values[:, 1, 2], [first.logsumexp(0), compute_logprob(1, " New York")], 1
    )


X = toy.xor_task(256, seed=99)[0]


def test_metric_may_modify_logits_in_place():
    def halve_logits_in_place(logits, example):
        return sum_weighted_logits(logits.div_(2))

    actual, whole = (
        hp.patch_sweep(get_shared_model("gpt2"), *make_prompt_pairs(), m, site="head")
        for m in (halve_logits_in_place, sum_weighted_logits)
    )
    assert_close(2 * actual.effect.values, whole.effect.values, 10)


def test_probability_metric_rejects_single_logit_output():
    net = torch.nn.Sequential(torch.nn.Linear(6, 1))
    with pytest.raises(hp.InputError, match="one logit"):
        hp.patch_sweep(net, X, -X, hp.prob(0))
