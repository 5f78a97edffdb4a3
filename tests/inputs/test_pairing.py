"""Alignment of prompts of unequal length."""

import pytest

import hookpatch as hp

from references.hooks import Reference
from support import special
from support.cases import assert_close
from support.models import get_shared_model
from support.zoo import build_tiny_model


@pytest.mark.parametrize("rung", ["tokens", "plain"])
@pytest.mark.parametrize("direction", ["denoise", "noise"])
def test_align_ends_matches_prefix_and_suffix_positions(direction, rung):
    model, long, short = get_shared_model("gpt2"), [5, 6, 20, 21, 22, 8, 9], [5, 6, 30, 8, 9]
    result = hp.patch_sweep(
        model, [long], [short], hp.logit(7), align="ends", layers=1, direction=direction, rung=rung
    )
    reference, alignment = Reference(model.module), {0: 0, 1: 1, 4: 2, 5: 3, 6: 4}
    source, target = (long, short) if direction == "denoise" else (short, long)
    [values] = reference.read_activations(source, "resid_pre", 1)
    for pos, aligned_pos in alignment.items():
        read, written = (pos, aligned_pos) if direction == "denoise" else (aligned_pos, pos)
        logits = reference.run_patched(
            target,
            lambda x, read=read: values[read].expand_as(x),
            [("resid_pre", 1, None, [written])],
        )
        assert_close(result.patched.values[0, 0, pos], logits[-1, 7], 1)
    assert (result.effect.sel(pos=[2, 3]) == 0).all()


def test_last_tokens_align_when_one_prompt_is_prefix_of_other():
    result = hp.patch_sweep(
        get_shared_model("gpt2"),
        [[5, 6, 9]],
        [[5, 6, 9, 7, 9]],
        site="resid_post",
        pos=-1,
        align="ends",
    )
    assert float(result.recovery[-1, 0]) == pytest.approx(1, abs=1e-4)


def test_aligned_pairs_with_equal_length_after_answer_are_scored_correctly():
    model = hp.wrap(build_tiny_model("llama"), special.build_word_tokenizer())
    clean, corrupted = [[5, 6, 7], [5, 6, 7, 8]], [[5, 9, 6, 7], [5, 9, 6, 7, 8]]
    metric = hp.logprob([" t11 t12", " t13"])
    result = hp.patch_sweep(
        model, clean, corrupted, metric, site="resid_post", by="layer", align="ends"
    )
    expected = Reference(model.module).compute_logits(clean[1])[-1].log_softmax(-1)[13]
    assert_close(result.patched.values[1, -1], expected, 1)
