"""`Write`: an edit resolved to specific rows and positions of one pass."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from hookpatch.engine.plan import Microbatch, PlanInputs
from hookpatch.hooks.basis import BasisTransform, DecomposedActivation
from hookpatch.hooks.edits import (
    Edit,
    EditValue,
    TableLookup,
    TokenIndices,
    bind_value,
    broadcast_patch,
)
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.utils.transfers import IndexBuffer

type Locate = Callable[[TokenIndices, Tensor], tuple[np.ndarray, np.ndarray]]
"""Returns each token's row and column in an activation. The column of an absent token is -1."""


class Write(NamedTuple):
    resolved_site: ResolvedSite
    value: EditValue
    tokens: TokenIndices

    def remap_rows(self, rows: np.ndarray) -> Write:
        """Return a copy of this write in which row `i` is renumbered to `rows[i]`."""
        return self._replace(tokens=self.tokens._replace(row=rows[self.tokens.row]))


def select_tokens(
    positions: np.ndarray, sequences: np.ndarray, units: np.ndarray | None
) -> TokenIndices:
    """Return the tokens at `positions`, `[row, k]`. `units` is `[row or 1, unit]`."""
    row, column = np.nonzero(positions >= 0)
    token_units = None if units is None else units[row % len(units)]
    return TokenIndices(row, sequences[row], positions[row, column], token_units)


def get_unit_indices(edit: Edit) -> np.ndarray | None:
    return None if edit.units is None else np.array([edit.units])


def get_persistent_writes(
    microbatch: Microbatch, inputs: PlanInputs, rows: np.ndarray
) -> list[Write]:
    """Return the persistent edits of `inputs` as writes, for a pass of `rows` of `microbatch`."""
    sequences = microbatch.sequences[rows]
    return [
        Write(
            edit.resolved_site,
            edit.key_restricted_value,
            select_tokens(positions[rows], sequences, get_unit_indices(edit)),
        )
        for edit in inputs.persistent_edits
        for positions in [microbatch.get_edit_positions(inputs, edit)]
    ]


def group_writes_by_site(write_lists: Iterable[Sequence[Write]]) -> dict[ResolvedSite, list[Write]]:
    """Group writes by site, merging lists on disjoint rows so that a value is evaluated rarely."""
    merged = defaultdict(list)
    basis_indices: dict[BasisTransform | None, int] = {}
    for writes in write_lists:
        for sort_key, write in _assign_sort_keys(writes, basis_indices):
            units = write.tokens.units
            width = None if units is None else units.shape[1]
            merged[sort_key, write.resolved_site, id(write.value), width].append(write)
    writes_by_site = defaultdict(list)
    for key in sorted(merged, key=lambda key: key[0]):
        matching_writes = merged[key]
        arrays = zip(*(write.tokens for write in matching_writes), strict=True)
        tokens = TokenIndices._make(
            None if field_arrays[0] is None else np.concatenate(field_arrays)
            for field_arrays in arrays
        )
        writes_by_site[key[1].base_site].append(matching_writes[0]._replace(tokens=tokens))
    return writes_by_site


def _assign_sort_keys(
    writes: Sequence[Write], basis_indices: dict
) -> Iterator[tuple[tuple, Write]]:
    """Yield each write with a sort key that preserves order and keeps a basis's writes adjacent."""
    last_keys: dict[ResolvedSite, tuple[int, int, int]] = {}
    for write in writes:
        basis_index = basis_indices.setdefault(
            write.resolved_site.basis_transform, len(basis_indices)
        )
        segment, previous_basis, write_index = last_keys.get(
            write.resolved_site.base_site, (0, basis_index, 0)
        )
        last_keys[write.resolved_site.base_site] = sort_key = (
            segment + (basis_index != previous_basis),
            basis_index,
            write_index + 1,
        )
        yield sort_key, write


def locate_in_dense_batch(
    tokens: TokenIndices, activation: Tensor | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The `Locate` function for an activation that is `[row, pos, ...]`."""
    return tokens.row, tokens.pos


def apply_writes(activation: Tensor, writes: Sequence[Write], locate: Locate) -> Tensor:
    """Return `activation` with `writes` applied, for a `locate` that depends on the activation."""

    def locate_in_activation(tokens: TokenIndices) -> tuple[np.ndarray, np.ndarray]:
        rows, columns = locate(tokens, activation)
        return rows, np.where(columns < activation.shape[1], columns, -1)

    return ResolvedSiteWrite(writes, locate_in_activation, IndexBuffer())(activation)


class ResolvedSiteWrite:
    """Applies the writes of one site. Their indices are added to a buffer before the pass runs."""

    def __init__(self, writes: Sequence[Write], locate: Callable, indices: IndexBuffer) -> None:
        """`locate` is a `Locate` function that does not need the activation."""
        self.writes = writes
        self.locate = locate
        self._max_column = -1
        self._steps: list[Callable[[Tensor], Tensor]] = []
        for basis_transform, same_basis in itertools.groupby(
            writes, key=lambda write: write.resolved_site.basis_transform
        ):
            located = [_locate_write(write, locate) for write in same_basis]
            located = [located_write for located_write in located if len(located_write.rows)]
            if not located:
                continue
            self._max_column = max(
                self._max_column, *(located_write.columns.max() for located_write in located)
            )
            if basis_transform:
                self._steps.append(_BasisWrite(basis_transform, located, indices))
            else:
                token_writes = [_TokenWrite(located_write, indices) for located_write in located]
                self._steps.append(functools.partial(_apply_token_writes, token_writes))

    def __call__(self, activation: Tensor) -> Tensor:
        if self._max_column >= activation.shape[1]:
            return apply_writes(activation, self.writes, lambda tokens, _: self.locate(tokens))
        for step in self._steps:
            activation = step(activation)
        return activation


class _LocatedWrite(NamedTuple):
    """A write limited to the tokens in an activation, with their indices in its first two axes."""

    write: Write
    rows: np.ndarray
    columns: np.ndarray


def _locate_write(write: Write, locate: Callable) -> _LocatedWrite:
    rows, columns = locate(write.tokens)
    is_present = columns >= 0
    tokens = TokenIndices._make(
        None if array is None else array[is_present] for array in write.tokens
    )
    return _LocatedWrite(write._replace(tokens=tokens), rows[is_present], columns[is_present])


class _TokenWrite:
    """Applies one write to an activation, in place."""

    def __init__(self, located: _LocatedWrite, indices: IndexBuffer) -> None:
        (_, value, tokens), rows, columns = located
        target = [rows, columns]
        if tokens.units is not None:
            target = [rows[:, None], columns[:, None], tokens.units]
        self._target = indices.add_arrays(*target)
        self._value = bind_value(value, tokens, indices)
        self._table_shape = None
        if isinstance(value, TableLookup) and not value.has_key_axis:
            self._table_shape = value.table.shape[2:]

    def __call__(self, activation: Tensor) -> None:
        target = self._target(activation.device)
        if self._table_shape == activation.shape[2:]:
            # A copy needs no old values and no broadcast.
            activation[target] = self._value(activation).to(activation)[:, 0]
        else:
            old = activation[target][:, None]
            activation[target] = broadcast_patch(self._value(old).to(old), old)[:, 0]


def _apply_token_writes(writes: list[_TokenWrite], activation: Tensor) -> Tensor:
    activation = activation.clone()
    for write in writes:
        write(activation)
    return activation


class _BasisWrite:
    """Encodes only the tokens that are written, makes all the writes, and decodes once."""

    def __init__(
        self, basis_transform: BasisTransform, located: list[_LocatedWrite], indices: IndexBuffer
    ) -> None:
        width = 1 + max(located_write.columns.max() for located_write in located)
        flat_indices = [
            located_write.rows * width + located_write.columns for located_write in located
        ]
        unique_indices = np.unique(np.concatenate(flat_indices))
        self._basis_transform = basis_transform
        self._tokens = indices.add_arrays(*np.divmod(unique_indices, width))
        self._writes: dict[Any, list[_TokenWrite]] = defaultdict(list)
        for located_write, flat_index in zip(located, flat_indices, strict=True):
            columns = np.searchsorted(unique_indices, flat_index)
            flattened_write = located_write._replace(rows=np.zeros_like(columns), columns=columns)
            self._writes[located_write.write.resolved_site.basis_component].append(
                _TokenWrite(flattened_write, indices)
            )

    def __call__(self, activation: Tensor) -> Tensor:
        tokens = self._tokens(activation.device)
        coded = DecomposedActivation(self._basis_transform, activation[tokens][None])
        for part, writes in self._writes.items():
            coded.components[part] = _apply_token_writes(writes, coded.components[part])
        return activation.index_put(tokens, coded.get_activation()[0])
