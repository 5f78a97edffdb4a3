"""Invariants of activation patching, and the arguments of `patch_sweep`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hookpatch as hp

from references.hooks import Reference
from support.cases import (
    CLEAN,
    CORRUPTED,
    RUNGS,
    SCALE,
    assert_close,
    datasets,
    families,
    make_prompt_pairs,
    sum_weighted_logits,
)
from support.models import get_shared_model
from support.zoo import build_tiny_model


@pytest.mark.parametrize("rung", RUNGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_self_patching_has_exactly_zero_effect(rung, dtype):
    clean, _ = make_prompt_pairs()
    with pytest.warns(hp.HookpatchWarning, match="no gap"):
        result = hp.patch_sweep(
            build_tiny_model("llama").to(dtype), clean, clean, site="head", rung=rung
        )
    assert (result.effect == 0).all()
    assert result.recovery.isnull().all()


def test_bfloat16_sweep_has_zero_effect_in_shared_prefix_and_float32_logits():
    dtypes = set()

    def record_dtype(logits, example):
        dtypes.add(logits.dtype)
        return sum_weighted_logits(logits)

    module, (clean, corrupted) = build_tiny_model("llama"), make_prompt_pairs([9, 9])
    exact = hp.patch_sweep(module, clean, corrupted, sum_weighted_logits, pos=slice(None))
    result = hp.patch_sweep(
        module.to(torch.bfloat16), clean, corrupted, record_dtype, pos=slice(None)
    )
    assert dtypes == {torch.float32}
    assert result.rung == "tokens"
    assert (result.effect[:, :, :3] == 0).all()
    np.testing.assert_allclose(result.effect, exact.effect, atol=0.05 * SCALE)


@given(families, datasets, st.sampled_from(["resid_pre", "resid_post"]))
def test_patching_whole_residual_stream_reproduces_source_run(family, dataset, kind):
    result = hp.patch_sweep(
        get_shared_model(family), *dataset, sum_weighted_logits, site=kind, by="layer"
    )
    assert_close((result.patched - result.clean).values, np.zeros(result.patched.shape), SCALE)


@given(families, datasets, st.sampled_from(["head", "head_out"]))
def test_patching_all_heads_equals_patching_attn_out(family, dataset, kind):
    heads = [tuple(hp.Site(kind, layer, head=head) for head in range(4)) for layer in range(4)]
    together = hp.patch_sweep(get_shared_model(family), *dataset, sum_weighted_logits, site=heads)
    whole = hp.patch_sweep(
        get_shared_model(family), *dataset, sum_weighted_logits, site="attn_out", by="layer"
    )
    assert_close(together.patched.values, whole.patched.values, SCALE)


@given(families, datasets, st.integers(1, 9), st.randoms(use_true_random=False))
def test_results_are_independent_of_batch_composition_order_and_size(
    family, dataset, batch_size, random
):
    model, (clean, corrupted) = get_shared_model(family), dataset
    order = random.sample(range(len(clean)), len(clean))
    shuffled = ([side[i] for i in order] for side in dataset)
    together = hp.patch_sweep(
        model, *shuffled, sum_weighted_logits, site="head", batch_size=batch_size
    )
    for row, i in enumerate(order):
        unbatched = hp.patch_sweep(
            model, [clean[i]], [corrupted[i]], sum_weighted_logits, site="head"
        )
        assert_close(together.patched.values[row], unbatched.patched.values[0], SCALE)


@pytest.mark.parametrize("side", ["left", "right"])
def test_prepadded_inputs_match_unpadded_inputs(side):
    model, dataset = get_shared_model("gpt2"), make_prompt_pairs([9, 5])

    def pad_batch(rows):
        pad = torch.nn.utils.rnn.pad_sequence
        masks = [torch.ones_like(row) for row in rows]
        return {"input_ids": pad(rows, True, 0, side), "attention_mask": pad(masks, True, 0, side)}

    result, expected = (
        hp.patch_sweep(model, *d, sum_weighted_logits) for d in (map(pad_batch, dataset), dataset)
    )
    np.testing.assert_array_equal(result.patched, expected.patched)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": "head"}, "can vary by layer, pos"),
        ({"layers": [7]}, "no layer 7"),
        ({"layers": []}, "names no layer"),
        ({"direction": "both"}, "'denoise', 'noise'"),
        ({"batch_size": 0}, "1 or more"),
        ({"site": []}, "names no site"),
        ({"site": hp.Site("head", 2), "layers": [0]}, "has its own layer"),
        ({"site": hp.Site("head", pos=2), "pos": -1}, "has its own pos"),
        ({"site": "transformer.h.*", "layers": [1]}, "limits a kind"),
    ],
)
def test_invalid_sweep_arguments_raise(arguments, message):
    with pytest.raises(hp.HookpatchError, match=message):
        hp.patch_sweep(get_shared_model("gpt2"), *make_prompt_pairs(), **arguments)


def test_result_exceeding_memory_limit_is_rejected_before_running(monkeypatch):
    ids = torch.randint(4, 128, (2_000, 100))
    monkeypatch.setattr("hookpatch.utils.memory.get_memory_limit", lambda: 10**9)
    with pytest.raises(hp.InputError, match=r"would take [\d,.]+ GB.*layers="):
        hp.patch_sweep(
            get_shared_model("gpt2"), ids, ids, site="neuron", by=("layer", "pos", "neuron")
        )


def test_named_positions_become_columns(text_model):
    clean, corrupted = (
        ["The Eiffel Tower is in", "Big Ben is in"],
        ["The Colosseum here is in", "Big Sur is in"],
    )
    corrupted[0] = "The big old red barn is in"
    pos = {"subject": ["Eiffel Tower", "Big Ben"], "last": -1}
    result = hp.patch_sweep(text_model, clean, corrupted, hp.logit(" Paris"), pos=pos)
    assert result.patched["pos"].values.tolist() == ["subject", "last"]
    for i, subject in enumerate([[2, 3, 4, 5], [1, 2]]):
        source, target = (
            [50256, *text_model.tokenizer.encode(side[i])] for side in (clean, corrupted)
        )
        logits = Reference(text_model.module).run_patched(
            target, source, [("resid_pre", 2, None, subject)]
        )
        assert_close(result.patched.values[i, 2, 0], logits[-1, 6342], 1)


def test_progress_bar_is_hidden_for_short_tasks_unless_requested(text_model, capsys):
    hp.patch_sweep(text_model, CLEAN, CORRUPTED, site="head")
    assert not capsys.readouterr().err
    hp.patch_sweep(text_model, CLEAN, CORRUPTED, site="head", progress=True)
    assert "16/16" in capsys.readouterr().err


def test_two_per_example_positions_give_two_columns():
    pos = [hp.PerExample([3, 4]), hp.PerExample([5, 6])]
    actual, whole = (
        hp.patch_sweep(get_shared_model("gpt2"), *make_prompt_pairs([8, 8]), pos=p)
        for p in (pos, slice(None))
    )
    expected = [whole.patched.values[0][:, [3, 5]], whole.patched.values[1][:, [4, 6]]]
    assert_close(actual.patched.values, np.array(expected), SCALE)


@pytest.mark.filterwarnings("error:The model ranks")
def test_answer_ids_from_another_tokenizer_warn(gpt2):
    task, site = (gpt2, CLEAN, CORRUPTED), [hp.Site("mlp_out", 11)]
    assert not hp.patch_sweep(*task, hp.logit_diff(" Mary", " John"), site=site).notes
    with pytest.warns(hp.HookpatchWarning, match="ranks the answers far down"):
        hp.patch_sweep(*task, hp.logit_diff(47764, 26757), site=site)


def test_sweep_supports_module_whose_width_depends_on_prompt_length():
    class Scores(torch.nn.Module):
        def forward(self, x):
            return x @ x[:, ::3].mT

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.scores = torch.nn.Embedding(128, 8), Scores()

        def forward(self, ids):
            return self.embed(ids) * self.scores(self.embed.weight[ids]).sum(-1, keepdim=True)

    net, ([clean], [corrupted]) = Net(), make_prompt_pairs([10])
    result = hp.patch_sweep(net, [clean], [corrupted], hp.logit(3), site=hp.Site(path="scores"))
    scores = net.scores(net.embed(clean[None]))[0, -1].sum()
    assert_close(result.patched.values.ravel(), [(net.embed(corrupted)[-1, 3] * scores).item()], 10)
