"""The contents of figures, and their plotting options."""

import re
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure

import hookpatch as hp
from hookpatch.visualization.plots.heatmap import Heatmap

from support.results import CLEAN, CORRUPTED, METRIC, RESULT_BUILDERS, get_result

WITHOUT_ONE_PANEL = ("top examples", "edge scores", "smallest", "subspaces")
PLOTTED = [name for name in RESULT_BUILDERS if name not in WITHOUT_ONE_PANEL]


def get_label_texts(texts):
    return [text.get_text() for text in texts]


@pytest.mark.parametrize("name", PLOTTED)
def test_plot_accepts_axes_title_and_vmax(text_model, name):
    figure = Figure()
    left, right = figure.subplots(1, 2)
    head = ["attn_L1_H1"] * (name == "attention")
    assert get_result(text_model, name).plot(*head, ax=right, vmax=0.25, title="$mine") is figure
    assert right.get_title() == "$mine" and right.has_data() and not left.has_data()
    ends = [image.norm.vmax for image in right.images] or [right.get_xlim()[1], right.get_ylim()[1]]
    assert 0.25 in ends or "weight 0.2" in get_label_texts(right.get_legend().texts)


def test_pdf_has_no_type_3_fonts(text_model, tmp_path):
    get_result(text_model, "heads").plot().savefig(tmp_path / "heads.pdf")
    kinds = set(re.findall(rb"/Subtype /(Type\d)", (tmp_path / "heads.pdf").read_bytes()))
    assert kinds == {b"Type0"}


@pytest.mark.parametrize(
    ("largest", "limit"),
    [([50, 3, 2, 2], 3), ([-50, 40, 2], 2), ([5, 4, 3, 3], 5), ([5e6], 5e6), ([np.inf, 2], 2)],
)
def test_outliers_do_not_set_color_scale(largest, limit):
    values = np.ones((12, 12))
    values.flat[: len(largest)] = largest
    assert Heatmap(values, [], [], "", "", "").get_colour_limit() == limit


def test_cell_above_color_limit_is_annotated_with_value(text_model):
    heads = get_result(text_model, "heads")
    patched = heads.corrupted + 0 * heads.patched + 1
    patched[:, 2, 1] += 49
    outlier_result = hp.SweepResult(heads.about, patched, heads.clean, heads.corrupted)
    [text] = outlier_result.plot("effect", vmax=2).axes[0].texts
    assert (text.get_text(), text.get_position()) == ("50", (1, 2))


def test_long_shared_prefix_collapses_to_one_column(text_model):
    sweep = hp.patch_sweep(text_model, CLEAN, CORRUPTED, METRIC)
    shared = sweep.patched.sizes["pos"] - 2
    columns = get_label_texts(sweep.plot().axes[0].get_xticklabels())
    assert columns == [f"({shared} tokens)", f" Mary* {shared}", f" went {shared + 1}"]
    bars = hp.patch_sweep(
        text_model, CLEAN, CORRUPTED, METRIC, site="resid_pre_L1", by="pos"
    ).plot()
    assert get_label_texts(bars.axes[0].get_yticklabels()) == columns
    assert "resid_pre in layer 1" in bars.get_suptitle()


def test_causal_trace_plot_marks_noised_tokens(text_model, tmp_path):
    get_result(text_model, "trace").save(tmp_path / "trace")
    columns = get_label_texts(hp.load(tmp_path / "trace").plot().axes[0].get_xticklabels())
    assert [text.split()[0] for text in columns if text.endswith("(noised)")] == ["Mary"]


def test_faithfulness_curve_axis_starts_at_zero(text_model):
    assert get_result(text_model, "curve").plot().axes[0].get_xlim() == (0, 300)


def test_circuit_plot_shows_strongest_edges_and_weight_legend(text_model):
    circuit = get_result(text_model, "circuit")
    figure, count = circuit.plot(), len(circuit.edges)
    assert len(figure.axes[0].patches) == 30 and f"30 of {count} edges" in figure.get_suptitle()
    assert len(circuit.plot(edges=None).axes[0].patches) == count
    assert (
        sum(
            text.startswith("weight") for text in get_label_texts(figure.axes[0].get_legend().texts)
        )
        == 3
    )


def test_patchscope_plot_shows_full_continuations(text_model):
    scope = hp.patchscope(text_model, "a b", "x", source_layer=[0, 1], max_new_tokens=3)
    assert get_label_texts(scope.plot().axes[0].texts) == scope.text.values[0].tolist()


def test_role_is_unclear_when_interval_contains_zero(text_model):
    circuit = get_result(text_model, "circuit")
    scores = circuit.scores
    effects = np.zeros(scores.patched.shape)
    effects[:, :3] = [[1, -1, 9], [2, -2, -8], [1, -1, 7], [2, -2, -9]]
    patched = scores.patched.copy(data=scores.corrupted.values[:, None] + effects)
    modified_scores = hp.SweepResult(scores.about, patched, scores.clean, scores.corrupted)
    circuit, names = replace(circuit, scores=modified_scores), patched["site"].values[:4]
    assert circuit.roles[names].tolist() == ["helps", "works against", "unclear", "none"]
    assert [circuit.graph.nodes[name]["negative"] for name in names[:3]] == [False, True, False]


@pytest.mark.parametrize("options", [{"vmax": 0}, {"vmax": "1"}, {"ax": Figure()}])
def test_invalid_plot_options_raise(text_model, options):
    with pytest.raises(hp.InputError, match=next(iter(options))):
        get_result(text_model, "heads").plot(**options)


def test_title_is_not_parsed_as_mathtext(text_model):
    figure = get_result(text_model, "heads").plot(title="cost in $_$")
    figure.canvas.draw()
    assert figure.get_suptitle() == "cost in $_$"


def test_neuron_by_position_plot_shows_strongest_rows(text_model):
    sweep = hp.attribution_sweep(
        text_model, "a b", "a c", site="neuron", by=("layer", "neuron", "pos")
    )
    labels = [label.get_text() for label in sweep.plot().axes[0].get_yticklabels()]
    assert len(labels) == 30 and labels[0] == sweep.top(1)["name"].item().partition("@")[0]
