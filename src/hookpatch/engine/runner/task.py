"""`Task`: the computation that a method runs on each microbatch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hookpatch.engine.budget import MemoryDemand
from hookpatch.engine.executors.base import Executor

type ProgressCallback = Callable[[float], Any]
"""A callback that receives the fraction of a microbatch's task that was just completed."""


@dataclass
class TaskOutput:
    """The output of some task items on one microbatch."""

    by_item: Tensor | None = None
    """`[sequence, item, ...]`: the values that the verifier compares with plain hooks."""
    by_sequence: dict[Any, Tensor] = field(default_factory=dict)
    """The tensors to keep, each `[sequence, ...]`."""
    totals: dict[str, Tensor] = field(default_factory=dict)
    """Sums over the sequences, for results where one row per sequence needs too much memory."""

    def copy_row(self, row: int) -> Tensor:
        """Return a CPU copy of one sequence's row of `by_item`."""
        if self.by_item is None:
            return torch.empty(0, device="cpu")
        return self.by_item[row].detach().to("cpu", copy=True)


@dataclass(frozen=True)
class Task:
    """A set of independent items, such as cells, circuits or the steps of an integral."""

    label: str
    """The description on the progress bar."""
    run_items: Callable[[Executor, Sequence[int], ProgressCallback], TaskOutput]
    """Runs the items with the given ascending indices on an executor."""
    item_count: int = 0
    settings: Any = None
    """Everything that the result depends on and that is not part of the plan."""
    memory: MemoryDemand = field(default_factory=MemoryDemand)
    is_estimate: bool = False
    """Whether `by_item` holds estimates of effects. Otherwise it holds scores."""
    shares_passes: bool = True
    """Whether several items run in one forward pass, as cells do."""

    @property
    def passes_per_item(self) -> int:
        """The approximate cost of one item, in plain forward passes."""
        return 1 if self.shares_passes else 3

    @property
    def verified_item_count(self) -> int:
        """The number of items to verify. Two of a few cells cover more than three of many."""
        return min(self.item_count, 2 + (self.item_count > 24) if self.shares_passes else 1)
