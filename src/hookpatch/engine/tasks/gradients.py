"""Computes the metric's gradients at the target activations, or interpolated towards the source."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookpatch.engine.budget import MemoryDemand
from hookpatch.engine.executors.base import Executor
from hookpatch.engine.executors.passes import Pass
from hookpatch.engine.executors.requests import NO_CHANGE, Request
from hookpatch.engine.executors.writes import Write, select_tokens
from hookpatch.engine.plan import Plan, ValueSource
from hookpatch.engine.tasks.gradient_paths import GradientTracker
from hookpatch.errors import InputError
from hookpatch.hooks.edits import Edit, TableLookup
from hookpatch.hooks.resolved_sites import ResolvedSite, get_base_sites
from hookpatch.hooks.state import set_grad_mode

type Leaves = dict[Any, Tensor]
MEMORY_DEMAND = MemoryDemand(keeps_graph=True)


def get_interpolation_fractions(steps: int, within: float = 0.5) -> list[float]:
    """Return the interpolation fraction of each step, from the target (0) to the source (1).

    `within` is the relative offset of each point inside its interval. A single step uses 0.
    """
    return [0.0] if steps == 1 else [(k + within) / steps for k in range(steps)]


def validate_differentiable(plan: Plan, steps: int) -> None:
    scorer = plan.scorer
    assert scorer is not None
    is_at_reference = not (plan.is_source_clean or plan.needs_unedited_pass)
    if scorer.has_zero_gradient_at_clean and steps == 1 and is_at_reference:
        raise InputError(
            f"The gradient of {scorer.name} at the clean run is zero by construction. Use more "
            "steps (method='eap-ig' for edges), direction='denoise', or another metric."
        )
    if scorer.summand_fn is None:
        raise InputError(f"{scorer.name} of a set of long answers has no estimate; use hp.prob.")


def build_interpolated_request(
    executor: Executor, roots: Sequence[ResolvedSite], fraction: float
) -> Request:
    """Return a request for all sequences, with `roots` moved by `fraction` towards the source.

    Each row starts at the first token where the target and the source differ at any recorded site,
    or at `NO_CHANGE` if they do not differ.
    """
    microbatch = executor.microbatch
    writes = []
    starts = np.full(len(executor.microbatch), NO_CHANGE)
    for root in roots:
        table = executor.target_activations[root].lerp(
            executor.request_builder.get_source_values(root), fraction
        )
        positions = microbatch.get_edit_positions(
            executor.plan.target, Edit(root, ValueSource.SOURCE_BASELINE)
        )
        tokens = select_tokens(positions, microbatch.sequences, None)
        writes.append(Write(root, TableLookup(table, microbatch.row_by_sequence), tokens))
    source_edits = [
        Edit(resolved_site, ValueSource.SOURCE_BASELINE)
        for resolved_site in get_base_sites(executor.plan.source_resolved_sites)
    ]
    if request := executor.request_builder.build_request(0, source_edits):
        starts[request.sequences] = request.starts
    return Request(0 * starts, np.arange(len(microbatch)), starts, writes)


@contextmanager
def open_gradient_pass(
    executor: Executor, request: Request
) -> Iterator[tuple[Pass, Callable[[Leaves], Sequence]]]:
    """Yield a pass, and a function that runs it and returns the metric's gradient at each leaf.

    The gradient is None for a leaf that is not connected to the metric in the autograd graph.
    """
    scorer = executor.scorer

    def compute_leaf_gradients(leaves: Leaves) -> Sequence:
        # Tracking is slower than launching the kernels, and all steps use the same graph.
        tracker = None if executor.has_verified_gradients else GradientTracker(executor.structure)
        with tracker or nullcontext():
            logit_chunks = list(forward_pass.compute_logits())
        if tracker:
            tracker.validate_gradient_paths(logit_chunks)
        executor.has_verified_gradients = True
        if not logit_chunks[0].values.requires_grad:
            return [None] * len(leaves)
        scores = executor.score_rows(forward_pass.sequences, logit_chunks)
        if not scores.requires_grad or scorer.summand_fn is None:
            raise InputError(f"The metric {scorer.name} has no gradient. Patch exactly instead.")
        total = scorer.summand_fn(scores).sum()
        return compute_gradients(executor, total, list(leaves.values()))

    with set_grad_mode(True), executor.open_pass([request]) as forward_pass:
        yield forward_pass, compute_leaf_gradients


def compute_gradients(executor: Executor, output: Tensor, leaves: list[Tensor]) -> Sequence[Any]:
    """Return the gradient of `output` at each of `leaves`, or None for a disconnected leaf.

    Backward kernels use atomics, so the ranks of a sharded model would diverge in the last bits,
    and then order edges differently. All ranks therefore use the first rank's gradients.
    """
    gradients = torch.autograd.grad(output, leaves, allow_unused=True)
    if not (rank_group := executor.structure.wrapper.rank_group):
        return gradients
    return [
        None if gradient is None else rank_group.broadcast_tensor(gradient)
        for gradient in gradients
    ]


def add_gradient_leaf(leaves: Leaves, key: Any, activation: Tensor) -> Tensor:
    """Return `activation` plus a new zero leaf, `leaves[key]`, which receives its gradient."""
    leaves[key] = torch.zeros_like(activation, requires_grad=True)
    return activation + leaves[key]


def validate_no_effect(executor: Executor, resolved_site: ResolvedSite) -> None:
    """Raise `InputError` if patching a site that received no gradient changes the logits."""
    request = executor.request_builder.build_request(
        0, [Edit(resolved_site, ValueSource.SOURCE_BASELINE)]
    )
    if request and not executor.has_baseline_logits(request, executor.plan.target):
        raise InputError(
            f"No gradient reaches {resolved_site.site!r}, though a patch there changes the "
            "output. The path leaves torch, or passes a discrete choice. Patch exactly instead."
        )
