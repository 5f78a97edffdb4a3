"""Distributed alignment search with `hp.learn_subspace`."""

import numpy as np
import pytest
import torch

import hookpatch as hp
from hookpatch.engine.tasks import training

from references.hooks import Reference
from support.cases import SCALE, assert_close, make_prompt_pairs, sum_weighted_logits
from support.models import get_shared_model, snapshot_state

CLEAN, CORRUPTED = make_prompt_pairs([8, 7, 8, 8] * 3)


def run_subspace_learning(model, **options):
    options = {"layers": [0, 2], "pos": [-2, -1], "steps": 8, "pairs_per_step": 3} | options
    return hp.learn_subspace(model, CLEAN, CORRUPTED, sum_weighted_logits, **options)


def compute_projector(directions):
    return directions.values.swapaxes(-1, -2) @ directions.values


@pytest.mark.parametrize(
    ("family", "site"),
    [("gpt2", "resid_post"), ("llama", "mlp_out"), ("gpt_neox", "head"), ("bloom", "resid_pre")],
)
def test_jointly_trained_cells_match_individual_cells_and_reference(family, site):
    model = get_shared_model(family)
    before, result = snapshot_state(model.module), run_subspace_learning(model, site=site, rank=2)
    single_cell = run_subspace_learning(
        model, site=site, rank=2, layers=2, pos=-1, rung="plain", batch_size=2
    )
    assert_close(
        compute_projector(result.directions[1, 1]),
        compute_projector(single_cell.directions[0, 0]),
        1,
    )
    reference, example = Reference(model.module), int(result.whole.clean["example"][0])
    source, rows = (
        reference.read_activations(CLEAN[example], site, 2)[0],
        result.basis(2, -1).matrix,
    )

    def swap_subspace(x):
        return x + ((source - x).flatten(1) @ rows.T @ rows).reshape(x.shape)

    logits = reference.run_patched(CORRUPTED[example], swap_subspace, [(site, 2, None, [-1])])
    assert_close(result.learned.patched.values[0, 1, 1], sum_weighted_logits(logits[-1]), SCALE)
    assert snapshot_state(model.module) == before


def test_first_training_step_matches_reference_gradient():
    """Adam's first step moves each element by the learning rate, opposite its gradient's sign."""
    model, options = get_shared_model("llama"), {"layers": 1, "pos": -1, "pairs_per_step": 12}
    result, reference = run_subspace_learning(model, steps=1, **options), Reference(model.module)
    initial = torch.randn(64, generator=torch.Generator().manual_seed(0))
    start, loss = (initial / initial.norm()).requires_grad_(), 0
    for i in set(range(12)) - set(result.whole.clean["example"].values):
        source, unit = (
            reference.read_activations(CLEAN[i], "resid_post", 1)[0][-1],
            start / start.norm(),
        )

        def swap_subspace(x, source=source, unit=unit):
            return torch.cat([x[:-1], x[-1:] + (source - x[-1]) @ unit * unit])

        with reference.hook_site("resid_post", 1, swap_subspace):
            patched = sum_weighted_logits(
                reference.compute_logits(CORRUPTED[i], gradients=True)[-1]
            )
        loss += (patched - sum_weighted_logits(reference.compute_logits(CLEAN[i])[-1])) ** 2
    expected = start.detach() - 0.5 / 8 * torch.autograd.grad(loss, start)[0].sign()
    assert_close(result.basis().matrix[0], expected / expected.norm(), 1)


def test_baselines_match_patch_sweep_and_result_round_trips(tmp_path):
    model = get_shared_model("gpt2")
    result = run_subspace_learning(model, layers=[0, 3], site=hp.Site("head", head=1), steps=2)
    held_out_indices, reference = result.whole.clean["example"].values, Reference(model.module)
    changes = [
        reference.read_activations(CLEAN[i], "head", 3)[0][-1, 1]
        - reference.read_activations(CORRUPTED[i], "head", 3)[0][-1, 1]
        for i in np.setdiff1d(range(12), held_out_indices)
    ]
    head = hp.Site("head", 3, head=1, pos=-1)
    cells = [head, head.where(basis=hp.Directions(sum(changes)))]
    expected = hp.patch_sweep(model, CLEAN, CORRUPTED, sum_weighted_logits, site=cells).patched[
        held_out_indices
    ]
    actual = [sweep.patched[:, 1, 1] for sweep in (result.whole, result.mean_difference)]
    assert len(held_out_indices) == 3
    assert_close(np.stack(actual, 1), expected.values, SCALE)
    result.save(tmp_path / "found")
    loaded = hp.load(tmp_path / "found")
    assert str(loaded) == str(result) and loaded.directions.equals(result.directions)
    loaded.basis(3, -1).save(tmp_path / "basis")
    assert torch.equal(hp.load(tmp_path / "basis").matrix, result.basis(3, -1).matrix)
    with pytest.raises(hp.InputError, match=r"layer=None is not one of this result's: \[0, 3\]"):
        result.basis()


@pytest.mark.slow
def test_learned_direction_matches_metric_readout_direction():
    """Random pairs differ isotropically, so training takes more steps than on a real task."""
    model, (clean, corrupted) = get_shared_model("llama"), make_prompt_pairs([6] * 200)
    options = {"layers": 3, "pos": -1, "steps": 300, "pairs_per_step": 50}
    result = hp.learn_subspace(model, clean, corrupted, hp.logit_diff(5, 6), **options)
    rows = model.module.lm_head.weight.detach() * model.module.model.norm.weight.detach()
    assert abs(torch.cosine_similarity(result.basis().matrix, rows[5] - rows[6])) > 0.95
    errors = [
        abs(sweep.patched[:, 0, 0] - sweep.clean).mean()
        for sweep in (result.learned, result.random)
    ]
    assert errors[0] < 0.3 * errors[1]


def test_subspace_learning_resumes_from_checkpoint(tmp_path, monkeypatch):
    model, step, done = get_shared_model("gpt2"), training._Trainer.run_step, []

    def step_or_stop(learner, *arguments):
        done.append(learner.completed_steps)
        if len(done) == 20:
            raise KeyboardInterrupt
        step(learner, *arguments)

    expected = run_subspace_learning(model, steps=25)
    monkeypatch.setattr(training._Trainer, "run_step", step_or_stop)
    with pytest.raises(KeyboardInterrupt):
        run_subspace_learning(model, steps=25, checkpoint=tmp_path)
    resumed = run_subspace_learning(model, steps=25, checkpoint=tmp_path)
    assert done[20:] == list(range(18, 25)) and resumed.directions.equals(expected.directions)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 65}, "more than the 64 dimensions"),
        ({"held_out": 1.0}, "must be a fraction"),
        ({"site": "pattern"}, "a kind of site with vectors"),
        ({"steps": 0}, "1 or more"),
    ],
)
def test_invalid_subspace_arguments_raise(options, message):
    with pytest.raises(hp.HookpatchError, match=message):
        run_subspace_learning(get_shared_model("gpt2"), **options)
