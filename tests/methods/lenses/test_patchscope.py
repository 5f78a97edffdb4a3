"""Patchscopes, compared with decoding without a KV cache."""

import numpy as np
import pytest
import torch
import xarray as xr

import hookpatch as hp

from references.hooks import Reference, generate_greedy, hook_output
from support.cases import assert_close, get_unpadded_ids, make_prompt_pairs
from support.models import DECODERS, get_shared_model, snapshot_state
from support.zoo import build_tiny_model


def run_reference_patchscope(
    source,
    source_ids,
    source_layer,
    target,
    target_ids,
    target_layer,
    steps,
    read=(-1,),
    written=(-1,),
    stop=None,
):
    states = source.read_activations(source_ids, "resid_post", source_layer)[0][list(read)]
    target_positions = torch.tensor(written) % len(target_ids)
    return generate_greedy(
        target,
        target_ids,
        steps,
        [("resid_post", target_layer, lambda x: x.index_put((target_positions,), states))],
        stop,
    )


@pytest.mark.parametrize("family", DECODERS)
def test_layer_grid_on_variable_length_prompts_matches_uncached_decoding(family):
    model = get_shared_model(family)
    sources, targets, reference = (
        make_prompt_pairs([6, 3, 8])[0],
        make_prompt_pairs([5, 1, 5], seed=1)[0],
        Reference(model.module),
    )
    stop = run_reference_patchscope(reference, sources[0], 1, reference, targets[0], 0, 3)[-1]
    before = snapshot_state(model.module)
    result = hp.patchscope(
        model,
        sources,
        targets,
        source_layer=[1, 3],
        target_layer=[0, 2, 3],
        max_new_tokens=5,
        eos_token_id=stop,
    )
    assert snapshot_state(model.module) == before
    assert result.text.dims == ("example", "source_layer", "target_layer")
    for i, a, b in np.ndindex(3, 2, 3):
        expected = run_reference_patchscope(
            reference, sources[i], [1, 3][a], reference, targets[i], [0, 2, 3][b], 5, stop=stop
        )
        assert get_unpadded_ids(result.token_ids[i, a, b]) == expected
    assert len({len(get_unpadded_ids(row)) for row in result.token_ids[:, 0, 0]}) > 1


@pytest.mark.parametrize("use_cache", [True, False])
def test_source_positions_apply_jointly_separately_or_per_example(use_cache):
    model, ([source], [target]) = get_shared_model("llama"), make_prompt_pairs([7])
    reference, options = (
        Reference(model.module),
        {"source_layer": 1, "max_new_tokens": 3, "use_cache": use_cache},
    )
    together = hp.patchscope(
        model, [source], [target], source_pos=(2, 5), target_pos=(3, 4), **options
    )
    assert get_unpadded_ids(together.token_ids[0]) == run_reference_patchscope(
        reference, source, 1, reference, target, 1, 3, (2, 5), (3, 4)
    )
    each = hp.patchscope(model, [source, source[:4]], [target], source_pos=None, **options)
    assert each.text.sizes == {"example": 2, "source_pos": 7} and each.text.values[1, 4] == ""
    assert get_unpadded_ids(each.token_ids[1, 2]) == run_reference_patchscope(
        reference, source[:4], 1, reference, target, 1, 3, (2,)
    )
    zipped = hp.patchscope(model, [source, source[:4]], [target], source_pos=[5, 2], **options)
    assert zipped.text.values.tolist() == [each.text.values[0, 5], each.text.values[1, 2]]


def test_each_source_prompt_runs_once():
    model, (sources, targets), lengths = (
        hp.wrap(build_tiny_model("gpt2")),
        make_prompt_pairs([9] * 6),
        [],
    )
    hp.patchscope(model, sources[:1], source_layer=0)
    with hook_output(model.module.transformer.h[0].mlp, lambda x: lengths.append(x.shape[:2]) or x):
        hp.patchscope(
            model, sources[:1], [t[:3] for t in targets], source_layer=range(4), batch_size=4
        )
    assert [shape for shape in lengths if shape[1] == 9] == [(1, 9)]


def test_gpt2_patchscope_decodes_apple_founder(gpt2):
    source, target = "Co-founder of company Apple", "Co-founder of x"
    result = hp.patchscope(
        gpt2, source, target, source_layer=range(12), target_layer=range(12), max_new_tokens=20
    )
    assert result.contains("Steve Jobs").sum() == 72
    reference, ids = (
        Reference(gpt2.module),
        [[50256, *gpt2.tokenizer.encode(text)] for text in (source, target)],
    )
    expected = run_reference_patchscope(reference, ids[0], 3, reference, ids[1], 2, 20)
    assert result.text.values[0, 3, 2] == gpt2.tokenizer.decode(expected)


def test_precision_and_surprisal_use_source_prediction():
    model, ([source], [target]) = get_shared_model("gpt2"), make_prompt_pairs([7])
    result = hp.patchscope(model, [source], [target], source_layer=range(4), source_pos=4)
    logprobs = Reference(model.module).compute_logits(source)[4].log_softmax(-1)
    first = result.token_ids.values[0, :, 0]
    assert_close(result.surprisal.values[0], -logprobs[first], 1)
    assert result.precision_at_1.values[0].tolist() == (first == int(logprobs.argmax())).tolist()
    assert result.precision_at_1[0, 3] == 1


def test_sampling_is_seeded_and_preserves_global_rng_state():
    model, (sources, _), state = (
        get_shared_model("gpt2"),
        make_prompt_pairs(),
        torch.get_rng_state(),
    )
    runs = [
        hp.patchscope(
            model, sources, source_layer=1, max_new_tokens=6, do_sample=True, seed=seed
        ).text
        for seed in (1, 1, 2)
    ]
    assert runs[0].equals(runs[1]) and not runs[0].equals(runs[2])
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source_layer": 4}, "layers from 0 to 3"),
        ({"source_pos": (1, 2), "target_pos": (1, 2, 3)}, "2 source position"),
        ({"target": ["a", "b", "c"]}, "2 sources and 3"),
        ({"f": lambda h: h[:, :5]}, "f turned"),
        ({"f": lambda h: h / 0}, "NaN"),
        ({"max_new_tokens": 200}, "context of 128"),
        ({"num_beams": 2}, "leave num_beams out"),
    ],
)
def test_invalid_patchscope_arguments_raise(text_model, arguments, message):
    with pytest.raises(hp.InputError, match=message):
        hp.patchscope(text_model, ["a b c", "d e f"], **{"source_layer": 1} | arguments)


def test_patchscope_and_lens_results_render_and_round_trip(text_model, tmp_path):
    prompt = "$$ <b>\n😀 $\\"
    scope = hp.patchscope(
        text_model, prompt, "x", source_layer=[0, 1], source_pos=None, max_new_tokens=2
    )
    for result, name in ((scope, "text"), (hp.logit_lens(text_model, prompt), "top_token")):
        result.plot().savefig(tmp_path / "plot.png")
        result.save(tmp_path / "result")
        xr.testing.assert_equal(getattr(hp.load(tmp_path / "result"), name), getattr(result, name))
        assert "&lt;" in result._repr_html_() and "\\n" in str(result)
    assert scope.plot(contains="e").axes[0].images[0].get_array().shape == scope.text.shape[1:]


def test_explicit_target_equal_to_source_matches_default_target(text_model):
    prompt, options = "The tower is in", {"source_layer": 1, "source_pos": 2, "max_new_tokens": 3}
    expected = hp.patchscope(text_model, prompt, **options).token_ids
    assert hp.patchscope(text_model, [prompt], [prompt], **options).token_ids.equals(expected)


@pytest.mark.expects_fallback
def test_faulty_kv_cache_falls_back_to_uncached_decoding():
    module, (sources, targets) = build_tiny_model("llama"), make_prompt_pairs([6])
    reference = Reference(build_tiny_model("llama"))
    module.model.norm.register_forward_pre_hook(lambda _, x: -x[0] if x[0].shape[1] == 1 else None)
    options = {"source_layer": 1, "target_layer": 2, "max_new_tokens": 5, "eos_token_id": None}
    result = hp.patchscope(module, sources, targets, **options)
    expected = run_reference_patchscope(reference, sources[0], 1, reference, targets[0], 2, 5)
    assert result.token_ids.values.ravel().tolist() == expected


def test_vector_sources_match_reference():
    model, target = get_shared_model("llama"), [5, 6, 7, 8]
    vectors = 3 * torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    options = {"target_pos": [1, 3], "max_new_tokens": 4, "min_new_tokens": 4}
    scope = hp.patchscope(model, vectors, target, target_layer=[0, 2], **options)

    def generate_expected_ids(vector, layer):
        edit = Reference.make_patch_fn(lambda x: vector.expand_as(x), None, [1, 3])
        return generate_greedy(Reference(model.module), target, 4, [("resid_post", layer, edit)])

    assert scope.text.dims == ("example", "target_layer") and scope.surprisal.isnull().all()
    assert scope.token_ids.values.tolist() == [
        [generate_expected_ids(v, n) for n in (0, 2)] for v in vectors
    ]
    unbatched = hp.patchscope(model, vectors[1].double().numpy(), target, target_layer=2, **options)
    assert unbatched.token_ids.values.tolist() == [generate_expected_ids(vectors[1], 2)]


@pytest.mark.parametrize(
    ("width", "arguments", "message"),
    [
        (64, {"target_layer": 1}, "need a target prompt"),
        (64, {"target": [5]}, "target_layer="),
        (63, {"target": [5], "target_layer": 1}, r"neither \[64\]"),
        (64, {"target": [5], "target_layer": 1, "source_pos": 0}, "no positions"),
    ],
)
def test_invalid_vector_sources_raise(width, arguments, message):
    with pytest.raises(hp.InputError, match=message):
        hp.patchscope(get_shared_model("llama"), torch.ones(width), **arguments)
