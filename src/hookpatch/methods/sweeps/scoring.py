"""`score`, which evaluates a metric without patching any cell."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np
import torch
import xarray as xr

from hookpatch.engine import (
    Executor,
    ExecutorName,
    Options,
    ProgressCallback,
    Task,
    TaskOutput,
    run_task,
)
from hookpatch.errors import InputError, warn
from hookpatch.experiment.experiment import Experiment
from hookpatch.experiment.preparing import prepare_experiment
from hookpatch.hooks.undo_log import restore_state_on_error
from hookpatch.inputs.encoder import Inputs
from hookpatch.metrics.builtin import Metric, MetricLike
from hookpatch.model import ModelLike
from hookpatch.utils.files import PathLike
from hookpatch.utils.provenance import get_provenance


@restore_state_on_error
def score(
    model: ModelLike,
    inputs: Inputs,
    metric: MetricLike = None,
    *,
    per_token: bool = False,
    batch_size: int | None = None,
    progress: bool | None = None,
    rung: ExecutorName | None = None,
    checkpoint: PathLike | None = None,
    distributed: bool = False,
) -> xr.DataArray:
    """Evaluate a metric on the model, including the edits of any open `HookManager`.

    Args:
        per_token: Whether to return one value per token instead of one per example.
        batch_size, progress, rung, checkpoint, distributed: As in `patch_sweep`.

    Returns:
        A `DataArray` by example. With `per_token`, it is by (example, pos), with NaN at positions
        that are not scored. A loss or a probability is stored at the predicted token's position.

    Example:
        >>> texts = ["The cat sat on the mat.", "Mat the on sat cat the."]
        >>> hp.score("gpt2", texts, hp.loss()).values.round(1).tolist()
        [4.3, 8.5]
    """
    options = Options(batch_size, progress, rung, checkpoint, distributed)
    if isinstance(metric, Metric) and metric.compares_tokens and metric.reference is None:
        # The divergence from the clean run, which is this run, would always be 0.
        metric = replace(metric, reference="unedited")
    experiment = prepare_experiment(model, inputs, metric, options)
    plan = experiment.build_plan()
    metric_name = experiment.scorer.name
    assert plan.target.readout_positions is not None
    readout_count = plan.target.readout_positions.shape[1] if per_token else 0
    if per_token and (
        len(plan) > len(experiment.examples) or not plan.structure.has_per_token_logits
    ):
        raise InputError("per_token needs logits for each token, and one long answer at most.")

    def get_token_scores(
        executor: Executor, items: Sequence[int], advance: ProgressCallback
    ) -> TaskOutput:
        values = executor.readouts[plan.target].token_scores
        return TaskOutput(
            by_sequence={
                "found": torch.nn.functional.pad(values, (0, readout_count - values.shape[1]))
            }
        )

    task_result = run_task(plan, options, Task("scoring", get_token_scores, settings=per_token))
    totals = experiment.scorer.reduce_runs(task_result.target)
    for warning in experiment.get_warnings(task_result):
        warn(warning)
    if non_finite_count := int((~np.isfinite(totals)).sum()):
        warn(f"The metric is NaN or infinite in {non_finite_count} example(s).")
    if per_token:
        values = _scatter_by_position(experiment, plan.target.readout_positions, task_result.found)
    else:
        values = xr.DataArray(totals, {"example": experiment.examples})
    return values.rename(metric_name).assign_attrs(asdict(get_provenance()))


def _scatter_by_position(
    experiment: Experiment, readout_positions: np.ndarray, values: np.ndarray
) -> xr.DataArray:
    """Scatter `values` to the predicted token's position, or else to the readout position."""
    edit_builder = experiment.edit_builder
    scorer = experiment.scorer
    shift = int(experiment.metric.predicts_input or bool(scorer.runs))
    example_index, readout_index = np.nonzero(readout_positions >= 0)
    table = np.full(
        (
            len(readout_positions),
            max(edit_builder.lengths.max(), readout_positions.max() + 1 + shift),
        ),
        np.nan,
    )
    table[example_index, readout_positions[example_index, readout_index] + shift] = (
        scorer.output_transform(values[example_index, readout_index])
    )
    return xr.DataArray(table, {"example": experiment.examples, "pos": range(table.shape[1])})
