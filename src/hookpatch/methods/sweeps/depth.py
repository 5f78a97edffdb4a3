"""`layer_trace`, which patches each whole layer of a classifier, from its input to its output."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hookpatch.adapters.modules import list_executed_sites
from hookpatch.engine import (
    ExecutorName,
    Options,
)
from hookpatch.errors import InputError
from hookpatch.experiment.experiment import Experiment
from hookpatch.experiment.preparing import prepare_paired_experiment
from hookpatch.hooks.sites import Site
from hookpatch.hooks.undo_log import restore_state_on_error
from hookpatch.inputs.answers import Answers
from hookpatch.inputs.encoder import Inputs
from hookpatch.inputs.pairs import Pairs
from hookpatch.methods.sweeps.grid import Grid
from hookpatch.methods.sweeps.labelling import build_sweep_result, label_cell_values
from hookpatch.metrics.builtin import logit
from hookpatch.metrics.scorer import LogitReadout, Scorer
from hookpatch.model import ModelLike
from hookpatch.results.depth import LayerTrace
from hookpatch.utils.containers import to_builtin
from hookpatch.utils.files import PathLike


@restore_state_on_error
def layer_trace(
    model: ModelLike,
    clean: Inputs,
    corrupted: Inputs | None = None,
    target: Answers | None = None,
    *,
    site: str | list[Site | str] | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
    rung: ExecutorName | None = None,
    checkpoint: PathLike | None = None,
    distributed: bool = False,
) -> LayerTrace:
    """Report how much of a class's raw logit each layer restores to the corrupted run.

    Args:
        target: The class to score. By default the answers of `Pairs`, or else the prediction of
            each clean run.
        site: The layers, as a glob or a list. By default a transformer's blocks, or else every
            submodule in execution order.
        batch_size, progress, rung, checkpoint, distributed: As in `patch_sweep`.

    Returns:
        A `LayerTrace`.

    Example:
        >>> net, (x, _) = hp.toy.train(), hp.toy.xor_task(256, seed=1)
        >>> hp.layer_trace(net, x, hp.toy.corrupt(x)).verdict
        'early'
    """
    target = clean.answers if target is None and isinstance(clean, Pairs) else target
    metric = None if target is None else logit(target)
    options = Options(batch_size, progress, rung, checkpoint, distributed)
    experiment = prepare_paired_experiment(
        model, clean, corrupted, metric, "denoise", None, options
    )
    if any(len(ids) > 1 for ids in experiment.scorer.answer_ids or []):
        raise InputError("layer_trace takes one target for each example, not a set.")
    experiment = replace(experiment, scorer=_build_class_scorer(experiment.scorer))
    grid = Grid(
        experiment,
        [
            Site(path="", input=True),
            *_list_layer_sites(experiment, to_builtin(site)),
            Site(path=""),
        ],
    )
    scores = experiment.run_cells(grid.build_cells())
    assert scores.corrupted is not None
    score_arrays = scores.patched, scores.clean, scores.corrupted
    patched, clean_logit, corrupted_logit = (values[..., 0] for values in score_arrays)
    logit_scores = replace(scores, patched=patched, clean=clean_logit, corrupted=corrupted_logit)
    argmax = label_cell_values(grid, scores.patched[..., 1].astype(int))
    corrupted_argmax, targets = scores.corrupted[:, 1:].astype(int).T
    return LayerTrace(
        build_sweep_result(grid, logit_scores, "denoise").emit_warnings(),
        argmax,
        targets,
        corrupted_argmax,
    )


def _list_layer_sites(experiment: Experiment, site: str | list[Any] | None) -> list[Any]:
    structure = experiment.edit_builder.structure
    if site is None and structure.is_transformer:
        return [Site(path=block.call.path) for block in structure.get_blocks(structure.main_stack)]
    if site is None and not list_executed_sites(structure):
        raise InputError("This module has no submodules to trace.")
    if site is None or isinstance(site, list):
        return site or list_executed_sites(structure)
    return list(
        dict.fromkeys(
            resolved_site.site for resolved_site in experiment.edit_builder.resolve_site(site)
        )
    )


def _build_class_scorer(scorer: Scorer) -> Scorer:
    """Return a scorer whose output is `[row, 3]`: the target's logit, the argmax and the target."""
    target_ids = (
        torch.tensor([min(ids) for ids in scorer.answer_ids], device="cpu")
        if scorer.answer_ids
        else None
    )

    def score_classes(reading: LogitReadout) -> Tensor:
        logits = reading.logits
        target = (
            reading.clean.argmax(-1) if target_ids is None else reading.select_run_rows(target_ids)
        )
        return torch.stack(
            [logits.gather(-1, target[:, None])[:, 0], logits.argmax(-1), target], -1
        )

    return replace(scorer, name="logit", score=score_classes, vocab_indices=None, uses_clean=True)
