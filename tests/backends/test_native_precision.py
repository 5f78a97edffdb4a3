"""`precision="native"`: analyses that use a 16-bit model's arithmetic without upcasting."""

import numpy as np
import pytest
import torch

import hookpatch as hp
from hookpatch.adapters import loading

from support.cases import make_prompt_pairs, sum_weighted_logits
from support.methods import ANALYSES, METHODS, TEXTS
from support.models import snapshot_state
from support.zoo import build_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:The model's own rounding")
TASK = *make_prompt_pairs([9, 9]), hp.logit_diff(5, 6)


def wrap_native():
    return hp.wrap(build_tiny_model("llama").bfloat16(), precision="native")


@pytest.mark.slow
@pytest.mark.parametrize("name", ANALYSES)
def test_every_analysis_is_close_to_float32(name):
    """Rounding changes some results discontinuously, such as which features are active."""
    model = wrap_native()
    state_before = snapshot_state(model.module)
    actual = np.asarray(METHODS[name](model), float)
    expected = np.asarray(
        METHODS[name](hp.wrap(build_tiny_model("llama").bfloat16().float())), float
    )
    assert snapshot_state(model.module) == state_before and actual.shape == expected.shape
    assert np.nanmedian(abs(actual - expected)) <= 0.03 * np.nanmax(abs(expected))


def test_native_capture_is_bitwise_equal_to_model_output():
    model, ids = wrap_native(), torch.tensor(TEXTS)
    expected = model.module(ids, output_hidden_states=True).hidden_states[2]
    actual = hp.capture(model, ids[:1], site := hp.Site("resid_post", 1))[site]
    assert torch.equal(actual, model.module(ids[:1], output_hidden_states=True).hidden_states[2])
    assert actual.dtype == expected.dtype == torch.bfloat16


def test_noise_floor_matches_scale_of_actual_errors():
    model = wrap_native()
    with pytest.warns(hp.HookpatchWarning, match="noise floor"):
        result = hp.patch_sweep(
            model, *make_prompt_pairs([9] * 8), sum_weighted_logits, site="head"
        )
    exact = hp.patch_sweep(
        model.module, *make_prompt_pairs([9] * 8), sum_weighted_logits, site="head"
    )
    cell_errors = abs(result.effect - exact.effect).mean("example")
    assert cell_errors.median() < result.noise_floor < 5 * cell_errors.max()
    assert (exact.noise_floor, exact.precision) == (0, "float32")
    assert "precision='native'" in str(result) and "precision=&#39;native" in result._repr_html_()


CALLS = {
    "sweep": lambda model: hp.patch_sweep(model, *TASK, site="mlp_out", by="layer"),
    "edges": lambda model: hp.score_edges(model, *TASK, method="eap"),
    "edge set": lambda model: hp.score_edges(model, *TASK, method="eap").select(3),
    "faithfulness": lambda model: hp.faithfulness(model, *TASK, []),
    "subspaces": lambda model: hp.learn_subspace(model, *TASK, layers=1, pos=-1, steps=1),
    "lens": lambda model: hp.logit_lens(model, TASK[0]),
    "scope": lambda model: hp.patchscope(model, TASK[0], source_layer=1),
    "attention": lambda model: hp.attention(model, TASK[0]),
    "top examples": lambda model: hp.top_examples(model, TEXTS, k=2),
}


@pytest.mark.parametrize("name", CALLS)
def test_result_and_saved_file_record_precision(name, tmp_path):
    result = CALLS[name](wrap_native())
    result.save(tmp_path / "result")
    assert result.precision == hp.load(tmp_path / "result").precision == "native"
    assert result.fallbacks == [] and str(result).count("precision='native'") == 1


def test_capture_and_score_record_precision(tmp_path):
    model = wrap_native()
    hp.capture(model, TASK[0], "mlp_out", save_to=tmp_path / "capture")
    assert hp.load(tmp_path / "capture").precision == "native"
    assert hp.score(model, TASK[0], hp.loss()).precision == "native"
    assert hp.score(hp.wrap(model, precision="float32"), TASK[0], hp.loss()).precision == "float32"


def test_checkpoint_is_not_resumed_across_precisions(tmp_path):
    model = wrap_native()
    hp.patch_sweep(model, *TASK, site="head", checkpoint=tmp_path)
    resumed = hp.patch_sweep(model.module, *TASK, site="head", checkpoint=tmp_path)
    assert resumed.patched.equals(hp.patch_sweep(model.module, *TASK, site="head").patched)


def test_unknown_precision_is_rejected():
    with pytest.raises(hp.InputError, match="precision='bfloat16' is not one of"):
        hp.wrap(build_tiny_model("llama"), precision="bfloat16")


@pytest.mark.parametrize(
    ("options", "expected_dtype"),
    [
        ({}, torch.float32),
        ({"device_map": "cpu"}, torch.float32),
        ({"device_map": "auto"}, torch.bfloat16),
        ({"device_map": "auto", "dtype": torch.float16}, torch.float16),
    ],
)
def test_loaded_model_keeps_saved_dtype_on_accelerator(
    options, expected_dtype, monkeypatch, tmp_path
):
    build_tiny_model("llama").bfloat16().save_pretrained(tmp_path)
    monkeypatch.setattr(loading, "_has_accelerator", lambda: True)
    assert hp.wrap(tmp_path, **options).module.dtype == expected_dtype
