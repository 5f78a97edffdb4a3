"""The executors that a plan may use, in order from the fastest to plain hooks."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np

from hookpatch.adapters.kernels import estimate_kernel_savings, use_fast_kernels
from hookpatch.adapters.wrapper import INPUT_IDS
from hookpatch.engine.budget import PASS_OVERHEAD_TOKENS, Budget
from hookpatch.engine.errors import UnsupportedError, describe_failure
from hookpatch.engine.executors.base import Executor
from hookpatch.engine.executors.dense import (
    BatchedExecutor,
    LayerSkippingExecutor,
    ReferenceExecutor,
)
from hookpatch.engine.executors.packed.eligibility import can_mix_lengths, can_pack, can_trim
from hookpatch.engine.executors.packed.executor import PackedExecutor
from hookpatch.engine.options import EXECUTOR_NAMES
from hookpatch.engine.plan import Cell, Microbatch, Plan, ValueSource
from hookpatch.engine.runner.microbatches import group_compatible_sequences
from hookpatch.engine.runner.task import Task
from hookpatch.hooks.edits import Edit, FunctionValue

_logger = logging.getLogger("hookpatch")
_CELL_SAMPLE_COUNT = 32


@dataclass(frozen=True)
class ExecutorConfig:
    """An executor's name, factory and settings."""

    name: str
    create_executor: Callable[[Microbatch, Budget], Executor]
    mixes_lengths: bool = False

    @property
    def is_reference(self) -> bool:
        return self.name == "plain"

    def enable_kernels(self, plan: Plan) -> AbstractContextManager:
        return nullcontext() if self.is_reference else use_fast_kernels(plan.structure.wrapper)


class FallbackChain:
    """Tracks the `current` executor, which starts as the fastest applicable and only falls back."""

    def __init__(self, plan: Plan, fastest_name: str) -> None:
        self._remaining_configs = iter(
            [
                *_get_optimized_configs(plan, fastest_name),
                ExecutorConfig("plain", ReferenceExecutor),
            ]
        )
        self.current = next(self._remaining_configs)
        self.failures: dict[str, str] = {}
        """Maps an executor's name to the message of its first unexpected failure."""

    def fall_back(self, reason: Exception) -> None:
        name = self.current.name
        _logger.debug("Falling back from the executor %r.", name, exc_info=reason)
        if not isinstance(reason, UnsupportedError):
            self.failures.setdefault(name, describe_failure(f"The executor {name!r}", reason))
        self.current = next(self._remaining_configs)


def _get_optimized_configs(plan: Plan, fastest_name: str) -> Iterator[ExecutorConfig]:
    if any(
        resolved_site.tensor_layout == "opaque"
        for resolved_site in (*plan.resolved_sites, *plan.persistent_resolved_sites)
    ):
        return
    allowed_names = EXECUTOR_NAMES[EXECUTOR_NAMES.index(fastest_name) :]
    if "tokens" in allowed_names and can_pack(plan.structure) and _has_only_block_sites(plan):
        is_text = all(inputs.examples.has_only_token_ids for inputs in plan.all_inputs)
        mixes_lengths = (
            is_text
            and not _has_pattern_function(plan)
            and can_mix_lengths(plan.structure, plan.target.examples)
        )
        if can_trim(plan.structure):
            yield ExecutorConfig("tokens", PackedExecutor, mixes_lengths)
        yield ExecutorConfig("tokens", functools.partial(PackedExecutor, trim=False), mixes_lengths)
    yield from (
        ExecutorConfig(executor_class.name, executor_class)
        for executor_class in (LayerSkippingExecutor, BatchedExecutor)
        if executor_class.name in allowed_names
    )


def _has_pattern_function(plan: Plan) -> bool:
    """Whether a function edits an attention pattern, which mixed lengths would give extra keys."""
    cells = (
        plan.cells
        if any(resolved_site.has_key_axis for resolved_site in plan.resolved_sites)
        else ()
    )
    edits = itertools.chain(plan.target.persistent_edits, *(cell.edits for cell in cells))
    return any(
        edit.resolved_site.has_key_axis and isinstance(edit.value, FunctionValue) for edit in edits
    )


def _has_only_block_sites(plan: Plan) -> bool:
    """Whether all sites are inside blocks. A persistent edit may also precede the first block."""
    start = plan.structure.get_blocks()[0].call.start
    later_sites = [
        resolved_site
        for resolved_site in plan.persistent_resolved_sites
        if resolved_site.trace_order >= start
    ]
    return all(
        resolved_site.block is not None for resolved_site in (*plan.resolved_sites, *later_sites)
    )


def should_optimize(plan: Plan, sequences: Sequence[int], budget: Budget, task: Task) -> bool:
    """Whether an optimized executor would save more tokens than verifying it costs."""
    lengths = [budget.count_positions(plan.target.examples, sequence) for sequence in sequences]
    shape_count = len(group_compatible_sequences(plan, sequences, budget, mix_lengths=False))
    pass_count = len(plan.all_inputs) + task.item_count * task.passes_per_item
    saved_tokens = (
        pass_count * sum(lengths) * _estimate_skipped_fraction(plan, sequences[0], lengths[0])
    )
    saved_tokens += PASS_OVERHEAD_TOKENS * (
        pass_count * shape_count - (2 if task.shares_passes else pass_count)
    )
    verification_tokens = (
        len(plan.all_inputs) + task.verified_item_count * task.passes_per_item
    ) * sum(lengths[:2])
    return saved_tokens > verification_tokens + PASS_OVERHEAD_TOKENS * (2 + task.passes_per_item)


def _estimate_skipped_fraction(plan: Plan, sequence: int, length: int) -> float:
    """Estimate the fraction of a pass that precedes a cell's first change, by depth or position."""
    cells = plan.cells[:: 1 + len(plan.cells) // _CELL_SAMPLE_COUNT]
    cells = cells or [
        Cell(
            tuple(
                Edit(resolved_site, ValueSource.SOURCE_BASELINE)
                for resolved_site in plan.source_resolved_sites
            )
        )
    ]
    computed_fractions = [
        _estimate_computed_fraction(plan, cell, sequence, length) for cell in cells if cell.edits
    ]
    # A rough estimate suffices: for a large task, the cost of verification is negligible.
    return max(
        estimate_kernel_savings(plan.structure.wrapper),
        1 - float(np.mean(computed_fractions or [1])),
    )


def _estimate_computed_fraction(plan: Plan, cell: Cell, sequence: int, length: int) -> float:
    edits = [
        candidate
        for candidate in cell.first_pass_edits or cell.edits
        if candidate.value is not ValueSource.TARGET_BASELINE
    ] or cell.edits
    depth = min(edit.resolved_site.trace_order for edit in edits) / plan.structure.trace.root.end
    start = min(
        0 if candidate.positions is None else max(0, candidate.positions[sequence, 0])
        for candidate in edits
    )
    if all(edit.value is ValueSource.SOURCE_BASELINE for edit in edits):
        start = max(start, _get_common_prefix_length(plan, sequence))
    return (1 - depth) * (1 - start / length)


def _get_common_prefix_length(plan: Plan, sequence: int) -> int:
    """Return the common prefix length of a sequence's two prompts, or 0 for non-text inputs."""
    items = [inputs.examples.items[sequence] for inputs in plan.all_inputs]
    if len(items) < 2 or any(item.keys() != {INPUT_IDS} for item in items):
        return 0
    min_length = min(len(item[INPUT_IDS]) for item in items)
    return int(
        (items[0][INPUT_IDS][:min_length] == items[1][INPUT_IDS][:min_length]).cumprod(0).sum()
    )
