"""Statistics derived from a `SweepResult`, and how it is displayed and saved."""

import json

import numpy as np
import pytest
import torch
import xarray as xr
from safetensors.numpy import save_file

import hookpatch as hp

from support.cases import make_prompt_pairs, sum_weighted_logits
from support.models import get_shared_model


@pytest.fixture(scope="module")
def heads():
    return hp.patch_sweep(
        get_shared_model("gpt2"),
        *make_prompt_pairs([8, 9, 8, 7, 9, 8]),
        sum_weighted_logits,
        site="head",
    )


@pytest.mark.parametrize(
    ("arguments", "sizes"),
    [
        ({}, {"layer": 4, "pos": 5}),
        ({"site": "k"}, {"layer": 4, "head": 2}),
        ({"site": "embed", "pos": slice(None)}, {"pos": 13}),
        (
            {"site": "head", "by": ("head", "layer"), "layers": slice(2, None)},
            {"head": 4, "layer": 2},
        ),
        ({"site": "head", "by": "head"}, {"head": 4}),
        ({"site": "head", "by": ()}, {}),
        (
            {"site": hp.Site("head", 2, head=[0, 3]), "pos": {"a": 5}},
            {"layer": 1, "head": 2, "pos": 1},
        ),
        ({"site": "neuron", "by": ("layer", "neuron"), "layers": [-1]}, {"layer": 1, "neuron": 96}),
        ({"site": "model.layers.*.mlp"}, {"site": 4}),
        ({"site": "model.layers.*", "by": "pos", "pos": slice(-3, None)}, {"site": 4, "pos": 3}),
        ({"site": ["embed", ("mlp_out", hp.Site("head", 1))]}, {"site": 2}),
        ({"site": "lm_head", "by": "pos", "pos": slice(None)}, {"site": 1, "pos": 13}),
    ],
)
def test_sweep_result_has_expected_axes_and_prints_plots_and_round_trips(
    arguments, sizes, tmp_path
):
    result = hp.patch_sweep(
        get_shared_model("llama"), *make_prompt_pairs(), sum_weighted_logits, **arguments
    )
    assert list(result.recovery.sizes.items()) == list(sizes.items())
    assert result.patched.dims == result.effect.dims == ("example", *sizes)
    assert result.top(1)["name"][0] in str(result)
    assert result.interval().shape == (2, *sizes.values())
    result.plot().savefig(tmp_path / "plot.png")
    result.save(tmp_path / "result.safetensors")
    loaded = hp.load(tmp_path / "result.safetensors")
    xr.testing.assert_identical(loaded.effect, result.effect)
    assert loaded.about == result.about and str(loaded) == str(result)


@pytest.mark.parametrize("direction", ["denoise", "noise"])
def test_recovery_excludes_examples_missing_the_cell(direction):
    result = hp.patch_sweep(
        get_shared_model("gpt2"),
        *make_prompt_pairs([9, 9, 6]),
        sum_weighted_logits,
        pos=slice(None),
        direction=direction,
    )
    target, source = (result.corrupted.values, result.clean.values)[
        :: 1 if direction == "denoise" else -1
    ]
    for pos, n in ((5, 3), (8, 2)):
        effects = result.patched.values[:n, 1, pos] - target[:n]
        assert result.recovery.values[1, pos] == pytest.approx(
            effects.mean() / (source - target)[:n].mean()
        )
    assert np.isnan(result.effect.values[2, :, 6:]).all()


def test_top_ranks_by_mean_absolute_effect_and_keeps_sign(heads):
    effects, top = heads.effect.values, heads.top(16)
    layer, head = np.unravel_index(abs(effects).mean(0).argmax(), (4, 4))
    assert top["name"][0] == f"attn_L{layer}_H{head}"
    assert top["abs_effect"].is_monotonic_decreasing
    np.testing.assert_allclose(top["effect"], effects.mean(0)[top["layer"], top["head"]])


def test_interval_is_seeded_bootstrap(heads):
    many = hp.patch_sweep(
        get_shared_model("gpt2"),
        *make_prompt_pairs([8] * 200),
        sum_weighted_logits,
        site="head",
        layers=0,
    )
    effects = many.effect.values[:, 0, 0]
    mean, error = effects.mean(), effects.std() / len(effects) ** 0.5
    expected = [mean - 1.96 * error, mean + 1.96 * error]
    np.testing.assert_allclose(many.interval(of="effect")[:, 0, 0], expected, atol=0.2 * error)
    xr.testing.assert_identical(heads.interval(), heads.interval())
    assert not heads.interval().equals(heads.interval(seed=1))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_non_finite_values_are_reported_and_not_ranked(heads, bad, tmp_path):
    poisoned_value = heads.patched.values[0, 1, 2]

    def inject_non_finite(logits, example):
        return sum_weighted_logits(logits).where(
            (sum_weighted_logits(logits) - poisoned_value).abs() > 1e-5, bad
        )

    with pytest.warns(hp.HookpatchWarning, match="NaN or infinite in 1 cell"):
        result = hp.patch_sweep(
            get_shared_model("gpt2"),
            *make_prompt_pairs([8, 9, 8, 7, 9, 8]),
            inject_non_finite,
            site="head",
        )
    assert len(result.top(16)) == 15 and "attn_L1_H2" not in result.top(16)["name"].tolist()
    assert np.isnan(result.recovery[1, 2])
    result.save(tmp_path / "r")
    assert "NaN or infinite" in str(hp.load(tmp_path / "r"))


def test_heatmap_is_centered_and_escapes_token_labels(text_model, tmp_path):
    result = hp.patch_sweep(text_model, "$$ <b>\n😀 a $\\", "$$ <b>\n😀 b $\\")
    figure = result.plot()
    figure.savefig(tmp_path / "plot.png")
    [image], labels = figure.axes[0].images, figure.axes[0].get_xticklabels()
    assert image.norm.vmin == -image.norm.vmax != 0
    assert {"$$ 1", "\\n 5"} <= {label.get_text() for label in labels}
    assert not any(label.get_parse_math() for label in labels)
    marked = hp.patch_sweep(text_model, "<b> a", "<b> b", pos={"<i>": -1})
    assert "<i>" not in marked._repr_html_() and "&lt;i&gt;" in marked._repr_html_()


def test_failed_save_preserves_existing_file(heads, tmp_path, monkeypatch):
    path = tmp_path / "result.safetensors"
    path.write_bytes(b"old")

    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(hp.InputError, match="No space left"):
        heads.save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_load_rejects_files_that_are_not_valid_results(heads, tmp_path):
    heads.save(tmp_path / "cut")
    (tmp_path / "cut").write_bytes((tmp_path / "cut").read_bytes()[:-9])
    torch.save({"a": 1}, tmp_path / "pickle")
    header = json.dumps({"format_version": 99, "version": "9.0", "kind": "sweep"})
    save_file({"a": np.zeros(1)}, tmp_path / "future", {"hookpatch": header})
    messages = {
        "cut": "not a complete",
        "pickle": "not a complete",
        "future": "upgrade",
        "gone": "no file",
    }
    for name, message in messages.items():
        with pytest.raises(hp.InputError, match=message):
            hp.load(tmp_path / name)
