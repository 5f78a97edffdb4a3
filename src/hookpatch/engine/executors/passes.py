"""`Pass`: a forward pass to which writes and reads are attached before it runs."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hookpatch.engine.executors.writes import (
    Locate,
    ResolvedSiteWrite,
    Write,
    apply_writes,
    group_writes_by_site,
    locate_in_dense_batch,
)
from hookpatch.errors import SiteError
from hookpatch.hooks.hook_points import Hooks
from hookpatch.hooks.resolved_sites import ActivationStore, ResolvedSite, get_base_sites
from hookpatch.hooks.state import StopPass
from hookpatch.hooks.tensors import HookFunction
from hookpatch.utils.transfers import DeviceIndices, IndexBuffer


class LogitChunk(NamedTuple):
    """The logits at a subset of a pass's readout positions."""

    row: np.ndarray
    readout_index: np.ndarray
    """Each token's index among the readout positions of its row."""
    values: Tensor


class HookFunctions(Hooks):
    """The writes and reads of one pass, applied in the order in which they are added."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.row_count = rows
        self.last_hook_order = 0
        self.activation_store = ActivationStore()
        self.indices = IndexBuffer()
        self._pending_hooks: dict[object, ResolvedSite] = {}

    def add_writes(
        self,
        write_lists: Iterable[Sequence[Write]],
        locate: Locate = locate_in_dense_batch,
        runs_once: bool = True,
    ) -> None:
        """Attach the writes of each list in `write_lists`.

        If `runs_once` is true, each site must run exactly once. Otherwise the pass may skip or
        repeat a site, and `locate` may depend on the activation.
        """
        for resolved_site, writes in group_writes_by_site(write_lists).items():
            if runs_once:
                self.add_hook_fn(resolved_site, ResolvedSiteWrite(writes, locate, self.indices))
            else:
                self.add_hook_fn(
                    resolved_site,
                    functools.partial(apply_writes, writes=writes, locate=locate),
                    runs_once,
                )

    def add_reads(self, resolved_sites: Sequence[ResolvedSite], then_stop: bool = False) -> None:
        resolved_sites = get_base_sites(resolved_sites)

        def store_activation(resolved_site: ResolvedSite, activation: Tensor) -> Tensor:
            self.activation_store[resolved_site] = activation.clone()
            if then_stop and len(self.activation_store) == len(resolved_sites):
                raise StopPass
            return activation

        for resolved_site in resolved_sites:
            self.add_hook_fn(resolved_site, functools.partial(store_activation, resolved_site))

    def add_hook_fn(
        self, resolved_site: ResolvedSite, hook_fn: HookFunction, runs_once: bool = True
    ) -> None:
        def validate_and_call(activation: Tensor) -> Tensor:
            if runs_once and self._pending_hooks.pop(hook_key, None) is None:
                raise SiteError(
                    f"{resolved_site.site!r} runs more often on these inputs than when traced."
                )
            if resolved_site.tensor_layout != "opaque" and len(activation) != self.row_count:
                raise SiteError(
                    f"The first axis of {resolved_site.site!r} is not the example axis."
                )
            return hook_fn(activation)

        hook_key = object()
        self.last_hook_order = max(self.last_hook_order, resolved_site.trace_order)
        if runs_once:
            self._pending_hooks[hook_key] = resolved_site
        resolved_site.add_hook(self, validate_and_call, self.row_count)

    def validate_hooks_fired(self) -> None:
        for resolved_site in self._pending_hooks.values():
            raise SiteError(
                f"{resolved_site.site!r} did not run on these inputs, so its hook never fired."
            )


class Pass(HookFunctions):
    """A forward pass whose activations are `[a, b, ...]`. The executor defines those two axes."""

    sequences: np.ndarray
    """For each row, the index of its sequence within the microbatch."""

    def __init__(self, rows: int) -> None:
        super().__init__(rows)
        self._gather_indices: dict[int, DeviceIndices] = {}

    def get_token_indices(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the sequence and the position of each `[a, b]` at a site of `length` positions."""
        raise NotImplementedError

    def compute_logits(self) -> Iterator[LogitChunk]:
        """Run the pass and yield the logits in chunks. Those no write affects may be omitted."""
        raise NotImplementedError

    def get_flat_token_indices(self, length: int) -> list[np.ndarray]:
        """Return `get_token_indices` for an activation whose first two axes are flattened."""
        return [index.ravel() for index in np.broadcast_arrays(*self.get_token_indices(length))]

    def gather_to_layout(self, table: Tensor) -> Tensor:
        """Convert `table` from `[sequence, pos, ...]` to the layout of this pass's activations."""
        length = table.shape[1]
        if length not in self._gather_indices:
            self._gather_indices[length] = self.indices.add_arrays(*self.get_token_indices(length))
        return table[self._gather_indices[length](table.device)]
