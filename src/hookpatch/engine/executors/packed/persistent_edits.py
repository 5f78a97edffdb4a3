"""Persistent edits on a packed sequence, which holds only the later tokens of each row.

A table of values can be written token by token. A function may depend on its whole row, so the row
is reassembled from the baseline pass. If the function then changes a token that is not recomputed,
the packed executor raises `UnsupportedError`.
"""

import functools
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from hookpatch.adapters.tolerance import is_within_tolerance
from hookpatch.engine.errors import UnsupportedError
from hookpatch.engine.executors.packed.metadata import locate_in_packed_sequence
from hookpatch.engine.executors.passes import HookFunctions
from hookpatch.engine.executors.writes import Write, apply_writes, group_writes_by_site
from hookpatch.hooks.edits import TokenIndices, get_table_lookup
from hookpatch.hooks.resolved_sites import ResolvedSite

_TOKENS_PER_CHUNK = 2048


class PersistentEdits:
    """Applies persistent edits in a baseline pass and in the patched passes that resume from it."""

    def __init__(self) -> None:
        self._slot_values: dict[ResolvedSite, tuple[Tensor, Tensor]] = {}
        """For each site with a function edit, every KV slot's value before and after the edits."""

    def attach_writes(
        self,
        hook_fns: HookFunctions,
        write_lists: Iterable[Sequence[Write]],
        token_indices: np.ndarray,
        kv_slots: np.ndarray,
    ) -> None:
        """Attach the writes to `hook_fns`.

        `token_indices` and `kv_slots` are the arrays of the pass's `SequenceMetadata`, indexed by
        the rows of the writes.
        """
        for resolved_site, writes in group_writes_by_site(write_lists).items():
            if all(get_table_lookup(write.value) for write in writes):
                hook_fn = functools.partial(
                    apply_writes,
                    writes=writes,
                    locate=functools.partial(locate_in_packed_sequence, token_indices),
                )
            else:
                hook_fn = functools.partial(
                    self._apply_to_full_rows, resolved_site, writes, token_indices, kv_slots
                )
            hook_fns.add_hook_fn(resolved_site, hook_fn, runs_once=False)

    def _apply_to_full_rows(
        self,
        resolved_site: ResolvedSite,
        writes: list[Write],
        token_indices: np.ndarray,
        kv_slots: np.ndarray,
        activation: Tensor,
    ) -> Tensor:
        before, after = self._slot_values.get(resolved_site, (activation[0, :0], activation[0, :0]))
        old = torch.cat([before, activation[0]])
        new = torch.cat([after, activation[0]])
        active_rows = _find_active_rows(writes, token_indices, activation.shape[1])
        rows_per_chunk = max(1, _TOKENS_PER_CHUNK // kv_slots.shape[1])
        for rows in (
            active_rows[start : start + rows_per_chunk]
            for start in range(0, len(active_rows), rows_per_chunk)
        ):
            edited_rows = apply_writes(
                old[kv_slots[rows]], writes, functools.partial(_locate_in_rows, rows)
            )
            is_new = token_indices[rows] >= 0
            is_reused = (token_indices[rows] < 0) & (kv_slots[rows] >= 0)
            new[kv_slots[rows][is_new]] = edited_rows[np.nonzero(is_new)]
            actual = edited_rows[np.nonzero(is_reused)]
            expected = new[kv_slots[rows][is_reused]]
            if not (
                torch.equal(actual, expected)
                or is_within_tolerance(actual, expected, activation.dtype)
            ):
                raise UnsupportedError(
                    f"The function at {resolved_site.site!r} changes earlier tokens."
                )
        if resolved_site not in self._slot_values:
            self._slot_values[resolved_site] = old, new.clone()
        return new[None, len(before) :]


def _find_active_rows(
    writes: list[Write], token_indices: np.ndarray, token_count: int
) -> np.ndarray:
    """Return the rows with an edited token among the first `token_count` packed tokens."""
    locations = (
        (write.tokens.row, token_indices[write.tokens.row, write.tokens.pos]) for write in writes
    )
    return np.unique(
        np.concatenate([row[(index >= 0) & (index < token_count)] for row, index in locations])
    )


def _locate_in_rows(
    rows: np.ndarray, tokens: TokenIndices, activation: Tensor
) -> tuple[np.ndarray, np.ndarray]:
    """The `Locate` function for an activation that holds the complete `rows`."""
    return np.searchsorted(rows, tokens.row), np.where(np.isin(tokens.row, rows), tokens.pos, -1)
