"""Causal tracing, compared with the raw-hook reference."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
import transformers

import hookpatch as hp

from references.hooks import Reference
from support.zoo import build_randomized_model

FACTS = (
    ["The Eiffel Tower is in the city of", "Big Ben is in"],
    ["Eiffel Tower", "Big Ben"],
    [" Paris", " London"],
)


@pytest.mark.filterwarnings("ignore:The model does not predict")
@pytest.mark.parametrize(
    ("site", "window", "layers"),
    [("resid_post", 1, [2]), ("mlp_out", 3, [1, 2, 3]), ("attn_out", 2, [1, 2])],
)
def test_causal_trace_matches_reference(text_model, site, window, layers):
    result = hp.causal_trace(
        text_model,
        *(column[0] for column in FACTS),
        site=site,
        window=window,
        noise=0.3,
        samples=3,
        seed=4,
    )
    reference, ids = (
        Reference(text_model.module),
        [50256, *text_model.tokenizer.encode(FACTS[0][0])],
    )
    states, probs = {layer: reference.read_activations(ids, site, layer) for layer in layers}, []
    for draw in 0.3 * torch.randn(3, 4, 64, generator=torch.Generator().manual_seed(4)):
        with ExitStack() as stack:
            stack.enter_context(
                reference.hook_site(
                    "embed", None, lambda x, d=draw: x.index_add(0, torch.arange(2, 6), d)
                )
            )
            noised = reference.compute_logits(ids)
            for layer in layers:
                stack.enter_context(
                    reference.hook_site(
                        site, layer, reference.make_patch_fn(list(states[layer]), None, [5])
                    )
                )
            probs.append(
                [
                    float(logits[-1].softmax(-1)[6342])
                    for logits in (noised, reference.compute_logits(ids))
                ]
            )
    np.testing.assert_allclose(
        [result.corrupted[0], result.patched[0, 2, 5]], np.mean(probs, 0), rtol=1e-4
    )
    assert result.rung == "tokens"


def test_multiple_facts_are_grouped_by_token_role_and_mispredictions_flagged(text_model, tmp_path):
    with pytest.warns(hp.HookpatchWarning, match=r"does not predict.*\[0, 1\]"):
        all_facts = hp.causal_trace(text_model, *FACTS, samples=2)
    with pytest.warns(hp.HookpatchWarning):
        first_fact = hp.causal_trace(
            text_model, *(column[0] for column in FACTS), samples=2
        ).patched[0]
    groups = [[2], [3, 4], [5], [6], [7, 8, 9], [10]]
    np.testing.assert_allclose(
        all_facts.patched[0].T, [first_fact[:, tokens].mean("pos") for tokens in groups], rtol=1e-4
    )
    assert (
        all_facts.correct == [False, False]
        and all_facts.patched[1].sel(pos="middle subject tokens").isnull().all()
    )
    all_facts.plot().savefig(tmp_path / "plot.png")


def test_encoder_decoder_trace_restores_encoder_states():
    sizes = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2}
    config = transformers.T5Config(**sizes, num_heads=4, decoder_start_token_id=0)
    module = build_randomized_model(lambda: transformers.T5ForConditionalGeneration(config))
    inputs = {"input_ids": torch.tensor([[5, 6, 7, 1]]), "decoder_input_ids": torch.tensor([[0]])}
    probs = Reference(module, module.encoder.block).compute_logits(inputs)[-1].softmax(-1)
    result = hp.causal_trace(module, [[5, 6, 7, 1]], 1, int(probs.argmax()), site="resid_pre")
    assert result.stack == "encoder"
    np.testing.assert_allclose([result.clean[0], result.patched[0, 0, 1]], probs.max(), rtol=1e-4)
