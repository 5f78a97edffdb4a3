"""Generation, with and without edits."""

import pytest
import torch
import transformers

import hookpatch as hp

from references.hooks import Reference, generate_greedy, hook_output
from support.cases import add_steering_vector, assert_close, make_prompt_pairs
from support.models import DECODERS, get_shared_model, load_pretrained
from support.special import build_longrope_phi3, build_sentencepiece_tokenizer, build_word_tokenizer
from support.zoo import build_tiny_model


def make_steering_edit(rows):
    def steer_rows(x):
        x = x.clone()
        x[rows] = add_steering_vector(x[rows])
        return x

    return steer_rows


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("kind", ["resid_post", "head", "k", "v"])
@pytest.mark.parametrize("pos", [None, -1, 0, hp.GENERATED])
def test_generation_with_edits_matches_uncached_decoding(kind, pos, use_cache):
    module, (ragged, _) = (
        build_tiny_model("mistral", attn_implementation="eager", eos_token_id=None),
        make_prompt_pairs([7, 1, 4]),
    )
    model, site = hp.wrap(module), hp.Site(kind, 1, pos=pos)
    with hp.HookManager(model) as hooks:
        hooks.patch(site, add_steering_vector)
        cache = hooks.cache(hp.Site(kind, 2), generated := hp.Site(kind, 2, pos=hp.GENERATED))
        generated_ids = model.generate(ragged, max_new_tokens=6, use_cache=use_cache)
    reference = Reference(module)
    for i, ids in enumerate(ragged):
        rows = {None: slice(None), -1: len(ids) - 1, 0: 0, hp.GENERATED: slice(len(ids), None)}[pos]
        assert generated_ids[i] == generate_greedy(
            reference, ids, 6, [(kind, 1, make_steering_edit(rows))]
        )
        with reference.hook_site(kind, 1, make_steering_edit(rows)):
            [expected] = reference.read_activations([*ids, *generated_ids[i][:-1]], kind, 2)
        assert_close(cache[hp.Site(kind, 2)][i, 7 - len(ids) :], expected, 1)
        assert_close(cache[generated][i], expected[len(ids) :], 1)


@pytest.mark.parametrize("family", DECODERS)
def test_hooks_track_positions_in_unwrapped_generate(family):
    module, ([ids], _) = get_shared_model(family).module, make_prompt_pairs([5])
    with hp.HookManager(module) as hooks:
        hooks.patch(hp.Site("resid_post", 1, pos=[2, hp.GENERATED]), add_steering_vector)
        generated_ids = module.generate(
            ids[None], max_new_tokens=4, do_sample=False, eos_token_id=None
        )[0, 5:]
    edits = [
        ("resid_post", 1, make_steering_edit(2)),
        ("resid_post", 1, make_steering_edit(slice(5, None))),
    ]
    assert generated_ids.tolist() == generate_greedy(Reference(module), ids, 4, edits)


@pytest.mark.parametrize("family", ["gpt2", "bart"])  # The second ignores position ids.
def test_batched_generation_matches_unbatched(family):
    model, (ragged, _) = get_shared_model(family), make_prompt_pairs([7, 2, 7])
    options = {"max_new_tokens": 5, "eos_token_id": None, "forced_eos_token_id": None}
    assert model.generate(ragged, **options) == [
        generate_greedy(Reference(model.module), ids, 5) for ids in ragged
    ]


def test_chat_generation_applies_edit_at_text_span():
    model, chat = (
        load_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"),
        [{"role": "user", "content": "Name a colour."}],
    )
    ids = model.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    with hp.HookManager(model) as hooks:
        hooks.patch(hp.Site("resid_post", 2, pos="colour"), 0)
        text = model.generate(chat, max_new_tokens=4)
    token_index = torch.tensor(ids.index(*model.tokenizer.encode(" colour")))
    expected = generate_greedy(
        Reference(model.module),
        ids,
        4,
        [("resid_post", 2, lambda x: x.index_fill(0, token_index, 0))],
    )
    assert text == model.tokenizer.decode(expected) != model.generate(chat, max_new_tokens=4)


def test_greedy_decoding_ignores_saved_penalty_beams_and_suppression():
    module, ([ids], _) = build_tiny_model("llama", eos_token_id=None), make_prompt_pairs([5])
    expected = generate_greedy(Reference(module), ids, 8)
    module.generation_config.update(
        repetition_penalty=1.5, num_beams=3, suppress_tokens=expected[:1]
    )
    assert hp.wrap(module).generate([ids], max_new_tokens=8) == [expected]


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True, "top_k": 1}])
def test_per_example_patch_applies_to_all_beams_and_samples(options):
    model, rows = get_shared_model("llama"), [[5, 6, 7], [8, 9, 10]]
    values = 5 * torch.randn(2, 64, generator=torch.Generator().manual_seed(0))

    def generate_with_patch(prompts, positions, value):
        with hp.HookManager(model) as hooks:
            hooks.patch(hp.Site("resid_post", 1, pos=hp.PerExample(positions)), value)
            return model.generate(prompts, max_new_tokens=3, num_return_sequences=2, **options)

    unbatched = [generate_with_patch([rows[i]], [pos], values[i]) for i, pos in enumerate([0, 2])]
    assert generate_with_patch(rows, [0, 2], values) == [*unbatched[0], *unbatched[1]]


def test_whisper_language_detection_is_not_counted_as_decode_step():
    module = load_pretrained("openai/whisper-tiny").module
    path, passes = "model.decoder.layers.1", []
    sound = 0.1 * torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0))
    last, generated_site = (hp.Site(path=path, pos=pos) for pos in (-1, hp.GENERATED))
    with hp.HookManager(module) as hooks:
        cache = hooks.cache(last, generated_site)
        with hook_output(module.get_submodule(path), lambda x: passes.append(x) or x):
            module.generate(sound, max_new_tokens=3, min_new_tokens=3)
    _, prompt, *steps = passes
    assert torch.equal(cache[last], prompt[:, -1]) and torch.equal(
        cache[generated_site], torch.cat(steps, 1)
    )


def test_untrackable_forward_passes_are_rejected():
    model = get_shared_model("llama")
    with pytest.raises(hp.InputError, match="guidance_scale"), hp.HookManager(model) as hooks:
        hooks.cache("resid_post")
        model.generate([5, 6, 7], guidance_scale=1.5)


def test_positions_resolve_with_prefilled_kv_cache():
    model, ids = (
        hp.wrap(build_tiny_model("llama"), build_word_tokenizer()),
        torch.tensor([[5, 6, 7, 8, 9]]),
    )
    name = "cache" if "cache" in model.wrapper.forward_parameters else "past_key_values"

    def generate_first_token(pos):
        cache = {name: transformers.DynamicCache(config=model.module.config)}
        model.module(ids[:, :3], **cache)
        with hp.HookManager(model) as hooks:
            hooks.patch(hp.Site("resid_post", 0, pos=pos), add_steering_vector)
            return model.module.generate(ids, max_new_tokens=1, **cache)[0, -1]

    edits = [("resid_post", 0, make_steering_edit([3]))]
    assert [generate_first_token("t8")] == generate_greedy(
        Reference(model.module), ids[0], 1, edits
    )
    with pytest.raises(hp.InputError, match="came in a cache"):
        generate_first_token([1, -1])


@pytest.mark.parametrize("length", [3, 6])
def test_cached_patterns_keep_key_indices_under_sliding_window(length):
    model = hp.wrap(build_tiny_model("mistral", attn_implementation="eager", eos_token_id=None))
    with hp.HookManager(model) as hooks:
        cache = hooks.cache(hp.Site("pattern", 0))
        ids = model.generate(make_prompt_pairs([length])[0][0][None], max_new_tokens=5)
    expected = model.module(ids[:, :-1], output_attentions=True).attentions[0].detach()
    assert_close(cache[hp.Site("pattern", 0)], expected, 1)


@pytest.mark.parametrize(
    "settings",
    [
        {"sequence_bias": [[[7], 50.0]]},
        {"exponential_decay_length_penalty": (0, 9.0)},
        {"encoder_repetition_penalty": 9.0},
        {"do_sample": True, "num_return_sequences": 2},
        {"guidance_scale": 3.0},
        {"prompt_lookup_num_tokens": 2},
    ],
    ids=str,
)
def test_greedy_decoding_ignores_generation_config(settings):
    module, ids = build_tiny_model("llama"), [5, 6, 7]
    module.generation_config.update(**settings)
    expected = generate_greedy(Reference(module), ids, 4)
    assert hp.wrap(module).generate(ids, max_new_tokens=4) == expected
    scope = hp.patchscope(module, [ids], source_layer=1, max_new_tokens=4)
    assert scope.token_ids.values[0].tolist() == expected


def test_stop_strings_apply_per_sequence():
    tokenizer = build_sentencepiece_tokenizer()
    module = build_tiny_model(
        "llama", vocab_size=len(tokenizer), pad_token_id=None, eos_token_id=[2, 1]
    )
    model, texts = hp.wrap(module, tokenizer), ["b", "a b c d"]
    letters = {"suppress_tokens": list(range(260)), "max_new_tokens": 8}
    full_texts = model.generate(texts, **letters)
    stop = full_texts[0][1]
    expected = ["".join(text.partition(stop)[:2]) for text in full_texts]
    assert model.generate(texts, stop_strings=[stop], **letters) == expected


def test_max_length_excludes_padding():
    model, rows = get_shared_model("llama"), [[5], [5, 6, 7, 8, 9, 10]]
    expected = [generate_greedy(Reference(model.module), ids, 8 - len(ids)) for ids in rows]
    assert model.generate(rows, max_length=8) == expected


def test_long_prompt_rope_scale_does_not_affect_short_prompt():
    model, rows = hp.wrap(build_longrope_phi3()), [[5], [5, 6, 7, 8, 9, 10]]
    expected = generate_greedy(Reference(model.module), rows[0], 7)
    assert model.generate(rows, max_new_tokens=7)[0] == expected
