"""Learned rankings of edges."""

import numpy as np
import pytest
import torch

import hookpatch as hp
from hookpatch.engine.tasks import training
from hookpatch.methods.circuits import learning

from references.edges import EdgeReference
from references.hooks import estimate_derivative
from support.cases import assert_close, make_prompt_pairs, sum_weighted_logits
from support.models import get_shared_model, snapshot_state
from support.zoo import build_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:This ranking was learned from 18 pairs")
SMALL_DATASET, LARGE_DATASET = make_prompt_pairs([6, 5] * 12), make_prompt_pairs([6] * 128)


def learn_edge_scores(model, pairs=SMALL_DATASET, metric=sum_weighted_logits, steps=3, **options):
    return hp.score_edges(model, *pairs, metric, method="learned", steps=steps, **options)


def test_soft_top_k_sums_to_size_and_has_correct_gradient():
    priorities, sizes = torch.randn(50).double() * 3, torch.tensor([[1.0], [7.5], [49.0]]).double()
    assert_close(learning.compute_soft_top_k(priorities, sizes).sum(1), sizes[:, 0], 1e-2)
    weights, direction = torch.randn(3, 50).double(), torch.randn(50).double()

    def compute_weighted_sum(at):
        return (learning.compute_soft_top_k(at, sizes) * weights).sum()

    [gradient] = torch.autograd.grad(compute_weighted_sum(priorities.requires_grad_()), priorities)
    expected = estimate_derivative(
        lambda t: compute_weighted_sum(priorities.detach() + t * direction)
    )
    assert_close(gradient @ direction, expected, 1)


@pytest.mark.parametrize("objective", ["faithful", "metric"])
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "gemma2", "olmo2"])
@pytest.mark.slow
def test_training_gradient_matches_reference(family, objective, monkeypatch):
    """Each edge is ablated by its config fraction, and the loss is differentiated along a line."""
    module, recorded = build_tiny_model(family), {}

    def record_training(plan, options, config):
        recorded.update(plan=plan, options=options, training=config)
        return config.initial_parameter

    monkeypatch.setattr(learning, "train_parameter", record_training)
    clean, corrupted = ([ids[0]] * 24 for ids in make_prompt_pairs([6]))
    scores = learn_edge_scores(module, (clean, corrupted), objective=objective)
    exists, config = torch.from_numpy(scores.circuit_graph.valid_edge_mask), recorded["training"]
    start, direction = torch.rand(exists.shape) * exists, torch.randn(exists.shape) * exists

    def get_fractions_on_line(t, step):
        if t.requires_grad and step == 0:
            t.register_hook(lambda gradient: recorded.update(gradient=gradient / 8))
        return (start + t * direction).expand(8, -1, -1)

    line = training.replace(
        config, initial_parameter=torch.zeros(()), compute_value=get_fractions_on_line, steps=1
    )
    training.train_parameter(recorded["plan"], recorded["options"], line)
    edges, t = EdgeReference(module), torch.zeros((), requires_grad=True)
    whole, outside = edges.run(clean[0])[0][-1], edges.run(corrupted[0])[1]
    table = scores.circuit_graph.build_edge_table(
        exists.numpy(), start=start.numpy(), direction=direction.numpy()
    )
    fractions = {tuple(edge): a + t * b for *edge, a, b in table.itertuples(index=False)}
    logits = edges.run(clean[0], fractions, outside, gradients=True)[0][-1]

    def compute_distances(logits):
        divergence = whole.softmax(0) @ (whole.log_softmax(0) - logits.log_softmax(0))
        return divergence, (sum_weighted_logits(logits) - sum_weighted_logits(whole)) ** 2

    (divergence, change), at_none = (
        compute_distances(logits),
        compute_distances(edges.run(corrupted[0])[0][-1]),
    )
    unfaithfulness = divergence + float(f"{at_none[0] / at_none[1]:.2g}") * change
    [expected] = torch.autograd.grad(
        unfaithfulness if objective == "faithful" else -sum_weighted_logits(logits), t
    )
    assert float(recorded["gradient"]) == pytest.approx(float(expected), rel=2e-3)


@pytest.mark.slow
def test_each_objective_outperforms_eap_ig_on_held_out_pairs():
    model, held_out_pairs = get_shared_model("llama"), make_prompt_pairs([6] * 64, seed=1)
    metric, kl = hp.logit_diff(5, 6), hp.kl_divergence()
    rankings = (
        hp.score_edges(model, *LARGE_DATASET, kl, method="eap-ig"),
        learn_edge_scores(model, LARGE_DATASET, kl, 60),
    )
    first, learned = (
        hp.faithfulness(model, *held_out_pairs, kl, ranking, [8, 16, 32]) for ranking in rankings
    )
    assert learned.circuit.mean() < first.circuit.mean()
    eager = learn_edge_scores(model, LARGE_DATASET, metric, 60, objective="metric")
    rankings = hp.score_edges(model, *LARGE_DATASET, metric, method="eap-ig"), eager
    first, learned = (
        hp.faithfulness(model, *held_out_pairs, metric, ranking, [32, 64], rank="signed")
        for ranking in rankings
    )
    assert learned.circuit.mean() > first.circuit.mean() and "overshoot" in str(eager)


def test_held_out_curve_uses_pairs_excluded_from_training(tmp_path):
    model = get_shared_model("llama")
    before, scores = snapshot_state(model.module), learn_edge_scores(model)
    held_out_indices = scores.held_out.clean["example"].values
    all_pairs_result = hp.faithfulness(model, *SMALL_DATASET, sum_weighted_logits, scores)
    assert_close(
        scores.held_out.circuit.values, all_pairs_result.circuit[held_out_indices].values, 10
    )
    changed = [
        [ids.flip(0) if i in held_out_indices else ids for i, ids in enumerate(side)]
        for side in SMALL_DATASET
    ]
    np.testing.assert_array_equal(learn_edge_scores(model, changed).values, scores.values)
    assert len(held_out_indices) == 6 and snapshot_state(model.module) == before
    assert not np.array_equal(
        learn_edge_scores(model, seed=1).values, scores.values, equal_nan=True
    )
    scores.save(tmp_path / "scores")
    assert str(hp.load(tmp_path / "scores")) == str(scores)
    page = scores.select(5)._repr_html_()
    assert "rank score" in page and "are negative" not in page


def test_edge_learning_resumes_from_checkpoint(tmp_path, monkeypatch):
    model, step, done = get_shared_model("gpt2"), training._Trainer.run_step, []

    def step_or_stop(learner, *arguments):
        done.append(learner.completed_steps)
        if len(done) == 19:
            raise KeyboardInterrupt
        step(learner, *arguments)

    expected = learn_edge_scores(model, steps=20)
    monkeypatch.setattr(training._Trainer, "run_step", step_or_stop)
    with pytest.raises(KeyboardInterrupt):
        learn_edge_scores(model, steps=20, checkpoint=tmp_path)
    np.testing.assert_array_equal(
        learn_edge_scores(model, steps=20, checkpoint=tmp_path).values, expected.values
    )
    assert done[19:] == [18, 19]


@pytest.mark.parametrize("objective", ["faithful", "metric"])
@pytest.mark.parametrize("metric", [hp.logprob(" Eiffel Tower"), hp.loss()])
@pytest.mark.slow
def test_multi_token_metrics_learn_same_edges_on_every_executor(text_model, metric, objective):
    fast, plain = (
        learn_edge_scores(text_model, metric=metric, objective=objective, **options)
        .select(20)
        .edge_mask
        for options in ({"rung": "tokens"}, {"rung": "plain", "batch_size": 3})
    )
    np.testing.assert_array_equal(fast, plain)


def test_few_pairs_warn_and_invalid_arguments_raise():
    model = get_shared_model("gpt2")
    with pytest.raises(
        hp.InputError, match="Of 8 pairs, 6 are left to learn from, which is too few"
    ):
        learn_edge_scores(model, make_prompt_pairs([6] * 8))
    with pytest.warns(hp.HookpatchWarning, match="may suit just those"):
        scores = learn_edge_scores(model, steps=1)
    assert "may suit just those" in scores.notes[0]
    legend = {text.get_text() for text in scores.select(9).plot().axes[0].get_legend().texts}
    assert "ranked high" in legend and "negative edge" not in legend
    with pytest.raises(hp.InputError, match="takes each edge whole"):
        learn_edge_scores(model, pos=-1)
    with pytest.raises(hp.InputError, match="objective= is for method='learned'"):
        hp.score_edges(model, *SMALL_DATASET, sum_weighted_logits, method="eap", objective="metric")
