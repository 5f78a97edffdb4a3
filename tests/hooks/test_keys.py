"""Reading and writing an attention pattern at selected key positions."""

import re

import numpy as np
import pytest
import torch
from transformers import BartConfig, BartForConditionalGeneration

import hookpatch as hp

from references.hooks import Reference, estimate_derivative, generate_greedy
from support.cases import (
    RUNGS,
    SCALE,
    assert_close,
    encode_with_bos,
    make_prompt_pairs,
    sum_weighted_logits,
)
from support.models import get_shared_model
from support.zoo import build_tiny_model

CLEAN, CORRUPTED = make_prompt_pairs([9, 9, 7])
KEYS = [[2, 4], [5], [0]]


def make_key_edit(keys, new, head=slice(None), pos=slice(None)):
    """Return an edit of `[pos, head, key]` that writes `new(pattern)` only at `keys`.

    Keys that the causal mask or the sliding window hides are not modified.
    """

    def edit_pattern(pattern):
        is_selected = torch.zeros_like(pattern, dtype=torch.bool)
        is_selected[pos, head, keys] = True
        is_selected &= pattern > 0
        return torch.where(is_selected, new(pattern), pattern)

    return edit_pattern


def compute_reference_metric(reference, ids, layer, edit):
    with reference.hook_site("pattern", layer, edit):
        return sum_weighted_logits(reference.compute_logits(ids)[-1])


@pytest.fixture(scope="module", params=["gpt2", "mistral"])
def model(request):
    return get_shared_model(request.param)


@pytest.fixture(scope="module")
def reference(model):
    return Reference(build_tiny_model(model.module.config.model_type, attn_implementation="eager"))


@pytest.mark.parametrize("rung", RUNGS)
@pytest.mark.parametrize(
    ("fill", "new"),
    [("zero", torch.zeros_like), (0.3, lambda w: 0 * w + 0.3), (torch.sqrt, torch.sqrt)],
)
def test_ablation_applies_per_example_keys(model, reference, rung, fill, new):
    site = hp.Site("pattern", 1, key=hp.PerExample(KEYS))
    actual = hp.ablation_sweep(
        model, CLEAN, sum_weighted_logits, site=site, fill=fill, by="head", rung=rung
    )
    expected = [
        [
            compute_reference_metric(reference, ids, 1, make_key_edit(keys, new, head))
            for head in range(4)
        ]
        for ids, keys in zip(CLEAN, KEYS, strict=True)
    ]
    assert_close(actual.patched.values, expected, SCALE)


@pytest.mark.parametrize("rung", RUNGS)
def test_fill_function_receives_no_padding_keys(model, reference, rung):
    def average_over_keys(weights):
        return weights.mean(-1, keepdim=True).expand_as(weights)

    def compute_expected(ids):
        edit = make_key_edit(slice(1, None), lambda w: w[..., 1:].mean(-1, keepdim=True), pos=-1)
        return compute_reference_metric(reference, ids, 1, edit)

    site = hp.Site("pattern", 1, pos=-1, key=slice(1, None))
    actual = hp.ablation_sweep(
        model, CLEAN, sum_weighted_logits, site=site, fill=average_over_keys, by=(), rung=rung
    )
    assert_close(actual.patched.values, list(map(compute_expected, CLEAN)), SCALE)
    assert actual.top(1)["name"].item() == "pattern_L1 key=1:"


def test_pattern_edit_preserves_causal_mask(model, reference):
    with hp.HookManager(model) as hooks:
        hooks.patch(hp.Site("pattern", 1, key=[4, 6]), 0.3)
        actual = model(CLEAN).logits[0]
    with reference.hook_site("pattern", 1, make_key_edit([4, 6], lambda w: 0 * w + 0.3)):
        assert_close(actual, reference.compute_logits(CLEAN[0]), SCALE)
    assert_close(actual[:4], reference.compute_logits(CLEAN[0])[:4], SCALE)


@pytest.mark.parametrize("rung", RUNGS)
def test_sweep_by_position_and_key_matches_reference(model, reference, rung):
    site = hp.Site("pattern", 2, pos=[-2, -1], key=slice(3, None))
    actual = hp.patch_sweep(
        model, CLEAN, CORRUPTED, sum_weighted_logits, site=site, by=("key", "pos"), rung=rung
    )
    expected = np.full((3, 6, 2), np.nan)
    for i, (clean, corrupted) in enumerate(zip(CLEAN, CORRUPTED, strict=True)):
        [other] = reference.read_activations(clean, "pattern", 2)
        for key, pos in np.ndindex(len(clean) - 3, 2):
            edit = make_key_edit(key + 3, lambda _, other=other: other, pos=pos - 2)
            expected[i, key, pos] = compute_reference_metric(reference, corrupted, 2, edit)
    np.testing.assert_allclose(actual.patched, expected, atol=1e-4 * SCALE)
    assert actual.by == ("key", "pos") and re.fullmatch(
        r"pattern_L2@-[12] key=\d", actual.top(1)["name"].item()
    )


def test_attribution_by_key_matches_finite_differences(model, reference):
    site, clean, corrupted = hp.Site("pattern", 1, head=2), CLEAN[0], CORRUPTED[0]
    actual = hp.attribution_sweep(model, clean, corrupted, sum_weighted_logits, site=site, by="key")
    [other] = reference.read_activations(clean, "pattern", 1)

    def make_interpolation_fn(key):
        return lambda step: compute_reference_metric(
            reference, corrupted, 1, make_key_edit(key, lambda own: own.lerp(other, step), 2)
        )

    np.testing.assert_allclose(
        actual.effect[0],
        [estimate_derivative(make_interpolation_fn(k)) for k in range(9)],
        atol=2e-3,
    )


@pytest.mark.parametrize(
    ("site", "index"),
    [
        (hp.Site("pattern", 1, key=2), np.s_[:, :, 2]),
        (hp.Site("pattern", 1, key=[4, 1], pos=-1), np.s_[:, -1, [4, 1]]),
        (hp.Site("pattern", 1, head=3, key=-2, pos=-1), np.s_[3, -1, -2]),
    ],
)
def test_keys_are_read_correctly_from_variable_length_prompts(model, reference, site, index):
    with hp.HookManager(model) as hooks:
        cache = hooks.cache(site)
        model(CLEAN)
    for actual in (cache[site], hp.capture(model, CLEAN, site)[site]):
        for row, ids in zip(actual, CLEAN, strict=True):
            expected = reference.read_activations(ids, "pattern", 1)[0].transpose(0, 1)[index]
            assert_close(row[:, : len(ids)] if site.pos is None else row, expected, 1)


def test_knockout_generates_same_tokens_unbatched_and_padded(model, reference):
    def generate_with_knockout(inputs):
        with hp.HookManager(model) as hooks:
            hooks.patch(hp.Site("pattern", key=[-3, -1]), 0)
            generated_output = [
                row[-6:] for row in model.generate(inputs, max_new_tokens=6, min_new_tokens=6)
            ]
            scope = hp.patchscope(model, inputs, source_layer=0, max_new_tokens=6, min_new_tokens=6)
        assert scope.token_ids.values.tolist() == generated_output
        return generated_output

    def compute_expected(ids):
        edit = make_key_edit([len(ids) - 3, len(ids) - 1], torch.zeros_like)
        return generate_greedy(reference, ids, 6, [("pattern", layer, edit) for layer in range(4)])

    batched = generate_with_knockout(CLEAN)
    assert (
        batched
        == [generate_with_knockout([ids])[0] for ids in CLEAN]
        == list(map(compute_expected, CLEAN))
    )
    assert batched != [generate_greedy(reference, ids, 6) for ids in CLEAN]


def test_name_knockout_changes_gpt2_output_batched_and_unbatched(gpt2):
    texts = ["When Mary and John went out, John gave a drink to", "Mary is my name. Call me"]
    with hp.HookManager(gpt2) as hooks:
        hooks.patch(hp.Site("pattern", key="Mary"), 0)
        batched = gpt2.generate(texts, max_new_tokens=5)
        assert batched == [gpt2.generate(text, max_new_tokens=5) for text in texts]
    assert all(
        "Mary" in generated_output for generated_output in gpt2.generate(texts, max_new_tokens=5)
    )
    assert not any("Mary" in generated_output for generated_output in batched)


@pytest.mark.parametrize("rung", RUNGS)
def test_persistent_knockout_of_generated_keys_applies_to_forced_answer(text_model, rung):
    ids, answer = encode_with_bos(text_model, "a b c d"), text_model.tokenizer.encode(" e f g")
    with hp.HookManager(text_model) as hooks:
        hooks.patch(hp.Site("pattern", 1, key=["b", hp.GENERATED]), 0)
        actual = hp.ablation_sweep(
            text_model, "a b c d", hp.logprob(" e f g"), site="head_L0", rung=rung
        )
    reference = Reference(build_tiny_model("gpt2", vocab_size=50257, attn_implementation="eager"))

    def compute_expected(head):
        with reference.hook_site("pattern", 1, make_key_edit([2, 5, 6], torch.zeros_like)):
            cell = [("head", 0, head, range(5))]
            logits = reference.run_patched([*ids, *answer[:-1]], torch.zeros_like, cell)
        return logits[-3:].log_softmax(-1)[range(3), answer].sum()

    assert_close(actual.patched.values.ravel(), list(map(compute_expected, range(4))), SCALE)


def test_cross_attention_keys_index_encoder_tokens():
    sizes = {"vocab_size": 128, "d_model": 32, "encoder_layers": 2, "decoder_layers": 2}
    module = BartForConditionalGeneration(BartConfig(**sizes, attn_implementation="eager")).eval()
    model, site = hp.wrap(module), hp.Site("pattern", 1, stack="cross", key=-1)
    with hp.HookManager(model) as hooks:
        cache = hooks.cache(site)
        model(CLEAN)
    start = {"decoder_input_ids": torch.tensor([[2]]), "output_attentions": True}
    expected = torch.cat([module(ids[None], **start).cross_attentions[1][..., -1] for ids in CLEAN])
    assert_close(hp.capture(model, CLEAN, site)[site], expected, 0.1)
    assert_close(cache[site], expected, 0.1)


def test_invalid_key_arguments_raise(model):
    with pytest.raises(hp.SiteError, match="key= does not apply"):
        hp.Site("head", key=1)
    with pytest.raises(hp.InputError, match="can vary by"):
        hp.ablation_sweep(model, CLEAN, sum_weighted_logits, site="head", by="key")
    with pytest.raises(hp.SiteError, match="no mean at chosen keys"):
        hp.ablation_sweep(
            model, CLEAN[:2], sum_weighted_logits, site="pattern", by="key", fill="mean"
        )
