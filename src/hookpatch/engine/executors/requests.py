"""Converts cells to requests, by finding what each cell actually changes in a microbatch.

Writing the value that is already there changes nothing. A row with only such edits is never run,
which makes its effect exactly 0 in any precision. Any other row equals the baseline up to its first
change, so an executor may skip that part. A function, or a table that requires gradients, always
counts as a change: it may have a gradient even where it is the identity.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hookpatch.engine.executors.writes import Write, apply_writes, get_unit_indices, select_tokens
from hookpatch.engine.plan import Microbatch, ValueSource
from hookpatch.errors import SiteError
from hookpatch.hooks.edits import (
    Edit,
    EditValue,
    EncodedLookup,
    KeyRestrictedValue,
    TableLookup,
    get_table_lookup,
)
from hookpatch.hooks.resolved_sites import ActivationStore, ResolvedSite

NO_CHANGE = np.iinfo(np.int32).max
"""The start position of a row in which nothing changes."""


@dataclass
class Request:
    """Rows to run. Each row is one sequence of the microbatch with the edits of one cell."""

    cells: np.ndarray
    sequences: np.ndarray
    """For each row, the index of its sequence within the microbatch."""
    starts: np.ndarray
    """The first position that changes in each row."""
    writes: list[Write]

    @cached_property
    def first_site(self) -> ResolvedSite:
        """The earliest site that is written."""
        return min(
            (write.resolved_site for write in self.writes),
            key=lambda resolved_site: resolved_site.trace_order,
        )


class _ResolvedEdit(NamedTuple):
    """What an edit writes in a microbatch, for all units of its site."""

    value: EditValue
    positions: np.ndarray
    """`[sequence, k]`: the positions that are written, padded with -1."""
    starts: np.ndarray
    """`[unit, sequence]`: the first position at which the value differs from the baseline."""
    is_change: np.ndarray
    """`[sequence, k, unit]`: whether the value differs from the baseline."""


class RequestBuilder:
    """Builds the requests of one microbatch, comparing edits with the target's activations."""

    def __init__(
        self,
        microbatch: Microbatch,
        target_activations: ActivationStore,
        source_activations: ActivationStore,
    ) -> None:
        self.microbatch = microbatch
        self.target_activations = target_activations
        self.source_activations = source_activations
        self._tables: dict[tuple[ResolvedSite, ValueSource], tuple[TableLookup, np.ndarray]] = {}
        self._resolved_edits: dict[tuple, tuple[Edit, _ResolvedEdit]] = {}
        self._context_sites: dict[ResolvedSite, ResolvedSite] = {}

    def build_request(self, cell: int, edits: Sequence[Edit]) -> Request | None:
        """Return a request for the rows that a cell's `edits` change, or None if there are none."""
        edits = [entry for edit in edits for entry in self._add_context_edit(edit)]
        resolved = [self._resolve_edit(edit) for edit in edits]
        starts = np.full(len(self.microbatch), NO_CHANGE)
        earliest_order = NO_CHANGE
        for edit, entry in zip(edits, resolved, strict=True):
            first_positions = (
                entry.starts if edit.units is None else entry.starts[list(edit.units)]
            ).min(0)
            if first_positions.min() < NO_CHANGE:
                starts = np.minimum(starts, first_positions)
                earliest_order = min(earliest_order, edit.resolved_site.trace_order)
        sequences = np.flatnonzero(starts < NO_CHANGE)
        writes = [
            self._build_write(edit, entry, sequences, get_unit_indices(edit))
            for edit, entry in zip(edits, resolved, strict=True)
            if edit.resolved_site.trace_order >= earliest_order
        ]
        return (
            Request(np.full(len(sequences), cell), sequences, starts[sequences], writes)
            if len(sequences)
            else None
        )

    def build_unit_request(
        self, cells: np.ndarray, edit: Edit, units: np.ndarray
    ) -> Request | None:
        """Like `build_request`, for `cells` that each apply `edit` to their entry of `units`."""
        resolved = self._resolve_edit(edit)
        starts = resolved.starts[units]
        cell, sequences = np.nonzero(starts < NO_CHANGE)
        positions = resolved.positions[sequences]
        if edit.resolved_site.basis_transform:
            # Write only where the feature changes: it is sparse, and written tokens are encoded.
            positions = np.where(resolved.is_change[sequences, :, units[cell]], positions, -1)
        tokens = select_tokens(positions, self.microbatch.sequences[sequences], units[cell, None])
        write = Write(edit.resolved_site, resolved.value, tokens)
        return (
            Request(cells[cell], sequences, starts[cell, sequences], [write])
            if len(sequences)
            else None
        )

    def find_changed_units(self, edit: Edit) -> np.ndarray:
        """Return `[unit, sequence]`: whether `edit` would change each unit of its site."""
        return self._resolve_edit(edit).starts < NO_CHANGE

    def _add_context_edit(self, edit: Edit) -> Iterator[Edit]:
        """Yield `edit` and, if it copies a reconstruction error, an edit of each token's scale."""
        yield edit
        if edit.resolved_site.basis_component == "error" and isinstance(edit.value, ValueSource):
            context = self._context_sites.setdefault(
                edit.resolved_site, replace(edit.resolved_site, basis_component="context")
            )
            yield edit._replace(resolved_site=context)

    def _build_write(
        self, edit: Edit, resolved: _ResolvedEdit, sequences: np.ndarray, units: np.ndarray | None
    ) -> Write:
        tokens = select_tokens(
            resolved.positions[sequences], self.microbatch.sequences[sequences], units
        )
        return Write(edit.resolved_site, resolved.value, tokens)

    def set_first_pass_values(self, activation_store: Mapping[ResolvedSite, Tensor]) -> None:
        """Store a first pass's activations, outside any basis, for the requests built next."""
        self._tables = {
            (resolved_site, source): table
            for (resolved_site, source), table in self._tables.items()
            if source is not ValueSource.FIRST_PASS
            or resolved_site.base_site not in activation_store
        }
        for resolved_site, table in activation_store.items():
            self._tables[resolved_site, ValueSource.FIRST_PASS] = self._compare_with_target(
                resolved_site, table
            )
        self._resolved_edits = {
            k: v for k, v in self._resolved_edits.items() if k[1] is not ValueSource.FIRST_PASS
        }

    def get_source_values(self, resolved_site: ResolvedSite) -> Tensor:
        """Return source activations aligned to the target. Unaligned tokens keep the target's."""
        return self._get_table(resolved_site, ValueSource.SOURCE_BASELINE)[0].table

    def _resolve_edit(self, edit: Edit) -> _ResolvedEdit:
        key = (
            id(edit.resolved_site),
            edit.value,
            id(edit.positions),
            edit.includes_answer,
            id(edit.keys),
        )
        if key not in self._resolved_edits:
            resolved_site = edit.resolved_site
            positions = self.microbatch.get_edit_positions(self.microbatch.plan.target, edit)
            value = edit.key_restricted_value
            change_mask = np.ones((1, 1, resolved_site.unit_count or 1), dtype=bool)
            lookup = get_table_lookup(value)
            if isinstance(edit.value, ValueSource) or (lookup and not lookup.table.requires_grad):
                value, positions, change_mask = self._resolve_constant_edit(edit, positions)
            is_change = change_mask & (positions >= 0)[..., None]
            starts = np.where(is_change, positions[..., None].astype(np.int32), NO_CHANGE).min(1).T
            # The cache holds `edit` so that the ids in `key` are not reused for other objects.
            self._resolved_edits[key] = edit, _ResolvedEdit(value, positions, starts, is_change)
        return self._resolved_edits[key][1]

    def _resolve_constant_edit(
        self, edit: Edit, positions: np.ndarray
    ) -> tuple[EditValue, np.ndarray, np.ndarray]:
        """Return a constant edit's value, its positions and a `[sequence, k, unit]` change mask."""
        resolved_site = edit.resolved_site
        rows = np.arange(len(self.microbatch))[:, None]
        if not isinstance(edit.value, ValueSource):
            # Only the edit's positions are compared, laid out as `[sequence, k]`.
            tokens = select_tokens(positions, self.microbatch.sequences, None)
            old = self._get_target_values(resolved_site, positions)
            row, column = np.nonzero(positions >= 0)
            value = edit.key_restricted_value
            new = apply_writes(
                old, [Write(resolved_site.base_site, value, tokens)], lambda *_: (row, column)
            )
            return value, positions, _compute_change_mask(resolved_site, new, old)
        table, change_mask = self._get_table(resolved_site, edit.value)
        value = EncodedLookup(table, resolved_site) if resolved_site.basis_transform else table
        if edit.keys is not None:
            value = KeyRestrictedValue(table, edit.keys, has_all_keys=True)
        if (
            edit.value is ValueSource.SOURCE_BASELINE
            and (alignment := self._get_alignment(resolved_site)) is not None
        ):
            positions = np.where(alignment[rows, positions] < 0, -1, positions)
        return value, positions, change_mask[rows, positions]

    def _get_target_values(self, resolved_site: ResolvedSite, positions: np.ndarray) -> Tensor:
        values = self.target_activations[resolved_site.base_site][
            np.arange(len(positions))[:, None], positions
        ]
        return ActivationStore({resolved_site.base_site: values})[resolved_site]

    def _get_table(
        self, resolved_site: ResolvedSite, source: ValueSource
    ) -> tuple[TableLookup, np.ndarray]:
        """Return the unencoded values of `source`, and a `[sequence, pos, unit]` change mask."""
        if (resolved_site, source) in self._tables:
            return self._tables[resolved_site, source]
        if resolved_site.basis_transform:
            lookup, change_mask = self._get_table(resolved_site.base_site, source)
            entry = (
                lookup,
                self._compare_latents(resolved_site, lookup.table, np.any(change_mask, axis=2)),
            )
        else:
            table = (
                self._align_source_values(resolved_site)
                if source is ValueSource.SOURCE_BASELINE
                else self.target_activations[resolved_site]
            )
            entry = self._compare_with_target(resolved_site, table)
        return self._tables.setdefault((resolved_site, source), entry)

    def _compare_latents(
        self, resolved_site: ResolvedSite, table: Tensor, token_mask: np.ndarray
    ) -> np.ndarray:
        """Compare latents, only at the tokens where `token_mask`, `[sequence, pos]`, is true."""
        change_mask = np.zeros((*token_mask.shape, resolved_site.unit_count or 1), bool)
        token_indices = np.nonzero(token_mask)
        if token_mask.any():
            new, old = (
                ActivationStore({resolved_site.base_site: values[token_indices][None]})
                for values in (table, self.target_activations[resolved_site.base_site])
            )
            change_mask[token_indices] = _compute_change_mask(
                resolved_site, new[resolved_site], old[resolved_site]
            )[0]
        return change_mask

    def _compare_with_target(
        self, resolved_site: ResolvedSite, table: Tensor
    ) -> tuple[TableLookup, np.ndarray]:
        target_values = self.target_activations[resolved_site]
        if table.shape != target_values.shape:
            raise SiteError(
                f"{resolved_site.site!r} has shape {tuple(target_values.shape[1:])} in the "
                f"patched run, and what would be written there has {tuple(table.shape[1:])}."
            )
        return TableLookup(table, self.microbatch.row_by_sequence), _compute_change_mask(
            resolved_site, table, target_values
        )

    def _align_source_values(self, resolved_site: ResolvedSite) -> Tensor:
        table = self.source_activations[resolved_site]
        alignment = self._get_alignment(resolved_site)
        if alignment is None:
            return table
        if resolved_site.has_key_axis:
            raise SiteError(
                f"{resolved_site.site!r} cannot be patched between prompts of unequal length."
            )
        table = table[np.arange(len(table))[:, None], alignment]
        unaligned = np.nonzero(alignment < 0)
        table[unaligned] = self.target_activations[resolved_site][unaligned]
        return table

    def _get_alignment(self, resolved_site: ResolvedSite) -> np.ndarray | None:
        """Return `[sequence, pos]` source positions (-1 if none), or None for equal lengths."""
        plan = self.microbatch.plan
        sequences = self.microbatch.sequences
        if (
            sequences[0] not in plan.alignments
            or resolved_site.in_decoder
            or not resolved_site.has_positions
        ):
            return None
        alignment = np.stack([plan.alignments[sequence] for sequence in sequences])
        length = self.source_activations[resolved_site].shape[1]
        answer_length = self.target_activations[resolved_site].shape[1] - alignment.shape[1]
        return np.hstack(
            [alignment, np.tile(np.arange(length - answer_length, length), (len(sequences), 1))]
        )


def _compute_change_mask(resolved_site: ResolvedSite, new: Tensor, old: Tensor) -> np.ndarray:
    """Return `[a, b, unit]`: whether `new` differs from `old`."""
    shape = *old.shape[:2], resolved_site.unit_count or 1
    if new is old:
        return np.zeros(shape, dtype=bool)
    # A module's output may widen with the prompt, so that its units differ from the traced ones.
    units = (
        shape[2]
        if resolved_site.has_key_axis or old.shape[2:].numel() == resolved_site.width
        else 1
    )
    by_unit = torch.ne(new, old).reshape(*shape[:2], units, -1).any(-1)
    return np.broadcast_to(by_unit.cpu().numpy(), shape)


def concatenate_sequences(requests: Sequence[Request]) -> np.ndarray:
    return np.concatenate([request.sequences for request in requests])


def collect_writes(requests: Sequence[Request]) -> list[list[Write]]:
    """Return the writes of each request, with rows numbered consecutively across `requests`."""
    ends = np.cumsum([len(request.sequences) for request in requests])
    return [
        [write.remap_rows(np.arange(end - len(request.sequences), end)) for write in request.writes]
        for request, end in zip(requests, ends, strict=True)
    ]
