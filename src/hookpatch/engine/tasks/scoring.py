"""Scores the cells of a plan by exact patching."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from hookpatch.engine.budget import get_chunk_size
from hookpatch.engine.executors.base import Executor
from hookpatch.engine.executors.requests import Request, concatenate_sequences
from hookpatch.engine.options import EXECUTOR_NAMES, Options
from hookpatch.engine.plan import Cell, Plan, ValueSource
from hookpatch.engine.runner.task import ProgressCallback, Task, TaskOutput
from hookpatch.engine.tasks.result import TaskResult, run_task
from hookpatch.hooks.edits import Edit
from hookpatch.hooks.resolved_sites import ActivationStore, ResolvedSite, get_base_sites
from hookpatch.inputs.examples import group_indices

# A checkpoint is written after each microbatch, so a long list of cells is run in slices.
_CELLS_PER_CHECKPOINT = 512


def score_cells(plan: Plan, options: Options) -> TaskResult:
    """Return a result whose output is each sequence's score under each cell, `[sequence, cell]`."""
    slice_size = _CELLS_PER_CHECKPOINT if options.checkpoint else len(plan.cells)
    if len(plan.cells) <= slice_size:
        return run_task(plan, options, Task("patching", _score_microbatch, len(plan.cells)))
    slice_size = get_chunk_size(len(plan.cells), slice_size)
    starts = range(0, len(plan.cells), slice_size)
    quiet_options = replace(options, progress=False)
    results = []
    with options.create_progress_bar("patching", len(starts), "slice") as bar:
        for start in starts:
            results.append(
                score_cells(
                    replace(plan, cells=plan.cells[start : start + slice_size]), quiet_options
                )
            )
            bar.update()
    effects = np.concatenate([result.found - result.target[:, None] for result in results], 1)
    slowest = max((result.rung for result in results), key=EXECUTOR_NAMES.index)
    return replace(results[0], found=effects + results[0].target[:, None], rung=slowest)


def _score_microbatch(
    executor: Executor, items: Sequence[int], advance: ProgressCallback
) -> TaskOutput:
    cells = [executor.plan.cells[i] for i in items]
    scores = score_requests(executor, _build_requests(executor, cells), len(cells), advance)
    return TaskOutput(scores, {"found": scores})


def score_requests(
    executor: Executor,
    requests: Iterable[Request | None],
    cell_count: int,
    advance: ProgressCallback,
) -> Tensor:
    """Return `[sequence, cell]` scores. Entries that no request covers keep the baseline score."""
    scores = executor.get_baseline_scores()[:, None].repeat_interleave(cell_count, 1)
    for batch in batch_requests(executor, requests):
        columns = np.concatenate([request.cells for request in batch])
        scores[concatenate_sequences(batch), columns] = executor.run_requests(batch)
        advance(len(np.unique(columns)) / cell_count)
    return scores


def batch_requests(
    executor: Executor, requests: Iterable[Request | None]
) -> Iterator[list[Request]]:
    """Group `requests` into batches, each as large as `executor` accepts for one forward pass."""
    batch: list[Request] = []
    total_cost = 0.0
    for request in filter(None, requests):
        if batch and not executor.should_add_request(batch, total_cost, request):
            yield batch
            batch = []
            total_cost = 0.0
        batch.append(request)
        total_cost += executor.get_memory_fraction(request.sequences, request.starts)
    if batch:
        yield batch


def _get_earliest_order(edits: Sequence[Edit] | None) -> int:
    return min(
        (
            edit.resolved_site.trace_order
            for edit in edits or ()
            if edit.value is not ValueSource.TARGET_BASELINE
        ),
        default=0,
    )


def _get_grouping_key(cell: Cell) -> Hashable:
    """Return a key that is equal for cells that share a first pass or differ only in one unit."""
    if cell.first_pass_edits is not None:
        return id(cell.first_pass_edits)
    if len(cell.edits) == 1 and len((edit := cell.edits[0]).units or ()) == 1:
        return (
            id(edit.resolved_site),
            id(edit.value),
            id(edit.positions),
            edit.includes_answer,
            id(edit.keys),
        )
    return object()


def _build_requests(executor: Executor, cells: Sequence[Cell]) -> Iterator[Request | None]:
    """Yield the requests of all `cells`, roughly in the order of their earliest edits."""
    cell_groups = list(group_indices(map(_get_grouping_key, cells)))
    relay_groups = []
    for cell_indices in sorted(
        cell_groups,
        key=lambda indices: _get_earliest_order(
            cells[indices[0]].first_pass_edits or cells[indices[0]].edits
        ),
    ):
        cell = cells[cell_indices[0]]
        if cell.first_pass_edits is not None:
            relay_groups.append(cell_indices)
        elif len(cell_indices) == 1:
            yield executor.request_builder.build_request(cell_indices[0], cell.edits)
        else:
            index_array = np.array(cell_indices)
            units = np.array([cells[i].edits[0].units for i in cell_indices])[:, 0]
            for start in range(0, len(cell_indices), executor.cells_per_request):
                chunk = np.s_[start : start + executor.cells_per_request]
                yield executor.request_builder.build_unit_request(
                    index_array[chunk], cell.edits[0], units[chunk]
                )
    first_requests = (
        executor.request_builder.build_request(
            group_index, cells[cell_indices[0]].first_pass_edits or ()
        )
        for group_index, cell_indices in enumerate(relay_groups)
    )
    for requests in batch_requests(executor, first_requests):
        yield from _build_relayed_requests(
            executor, cells, requests, [relay_groups[request.cells[0]] for request in requests]
        )


def _build_relayed_requests(
    executor: Executor,
    cells: Sequence[Cell],
    first_requests: list[Request],
    relay_groups: list[list[int]],
) -> Iterator[Request | None]:
    """Run `first_requests` in one pass, and yield the requests of the cells that depend on each."""
    sites_by_group = [
        get_base_sites(edit.resolved_site for i in cell_indices for edit in cells[i].edits)
        for cell_indices in relay_groups
    ]
    earliest = min(request.first_site.trace_order for request in first_requests)
    resolved_sites = [
        resolved_site
        for resolved_site in dict.fromkeys(itertools.chain(*sites_by_group))
        if resolved_site.trace_order >= earliest
    ]
    activation_store = (
        executor.read_activations(first_requests, resolved_sites)
        if resolved_sites
        else ActivationStore()
    )
    ends = itertools.accumulate(len(request.sequences) for request in first_requests)
    for request, end, cell_indices, group_sites in zip(
        first_requests, ends, relay_groups, sites_by_group, strict=True
    ):
        executor.request_builder.set_first_pass_values(
            {
                resolved_site: _get_relayed_activation(
                    executor, activation_store, resolved_site, request, end
                )
                for resolved_site in group_sites
            }
        )
        yield from (executor.request_builder.build_request(i, cells[i].edits) for i in cell_indices)


def _get_relayed_activation(
    executor: Executor,
    activation_store: ActivationStore,
    resolved_site: ResolvedSite,
    request: Request,
    end: int,
) -> Tensor:
    """Return the activations at `resolved_site` in the first pass of `request`.

    The rows of `request` in `activation_store` end at index `end`.
    """
    if resolved_site.trace_order <= request.first_site.trace_order:
        return executor.target_activations[resolved_site]
    values = executor.target_activations[resolved_site].clone()
    values[request.sequences] = activation_store[resolved_site][end - len(request.sequences) : end]
    return values
