"""`Edit` specifies a site and the value to write there.

An edit's value is called with the current activation at selected tokens, and returns the new one.
`FunctionValue` calls a user's function, `TableLookup` reads from a table, and `AdditiveValue` adds
entries of a table. `KeyRestrictedValue` restricts any of them to selected attention keys, and
`EncodedLookup` encodes a table in a basis.
"""

import functools
import math
import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from hookpatch.errors import InputError
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.hooks.row_mixing import validate_row_independence
from hookpatch.hooks.sites import Site
from hookpatch.hooks.token_selection import (
    TokenSelection,
    from_user_shape,
    gather_keys,
    scatter_keys,
    to_user_shape,
)
from hookpatch.utils.transfers import IndexBuffer

type Patch = Tensor | np.ndarray | float | Callable[[Tensor], Tensor]
"""A user-supplied patch value: a tensor, a number, or a function of the activation."""


class TokenIndices(NamedTuple):
    """The tokens for which an `EditValue` is evaluated, as arrays with one entry for each token."""

    row: np.ndarray
    """The batch row of each token. The tokens of one sequence are contiguous and share a row."""
    sequence: np.ndarray
    pos: np.ndarray
    units: np.ndarray | None = None
    """`[token, unit]`: the indices of the heads or neurons to write, or None for all."""


class EditValue(Protocol):
    def __call__(self, old: Tensor, tokens: TokenIndices) -> Tensor:
        """Return new values that broadcast to `old`, whose shape is `[token, 1, ...]`."""


class Edit(NamedTuple):
    resolved_site: ResolvedSite
    value: Any
    """An `EditValue`, or one of the engine's `ValueSource` members."""
    units: tuple[int, ...] | None = None
    """The indices of the heads or neurons to write, or None for all."""
    positions: np.ndarray | None = None
    """`[sequence, k]` token positions, padded with -1. None means the whole prompt."""
    includes_answer: bool = False
    """Whether `positions=None` also includes the tokens of a teacher-forced answer."""
    keys: np.ndarray | None = None
    """`[sequence, k]` attention key positions, padded with -1. None means all keys."""

    @property
    def key_restricted_value(self) -> EditValue:
        """`value`, restricted to `keys` if they are given."""
        return self.value if self.keys is None else KeyRestrictedValue(self.value, self.keys)

    def select_cheapest_site(self) -> Edit:
        """Return this edit moved to the `key_bias` site, if it only masks keys in all heads."""
        is_candidate = (
            self.resolved_site.key_bias
            and self.units is None
            and isinstance(self.value, TableLookup)
        )
        if is_candidate and is_mask_value(self.value.table):
            return self._replace(resolved_site=self.resolved_site.key_bias or self.resolved_site)
        return self


def is_mask_value(patch: Patch) -> bool:
    """Whether `patch` is a single element equal to -inf."""
    if isinstance(patch, Tensor | np.ndarray):
        return math.prod(patch.shape) == 1 and patch.item() == -math.inf
    return patch == -math.inf


@dataclass
class PersistentEdit:
    """A patch of an open `HookManager`, which every analysis of `model` also applies."""

    model: nn.Module
    site: Site
    patch: Patch
    fired: bool = False


PERSISTENT_EDITS: dict[object, PersistentEdit] = {}
"""The active persistent edits, in registration order."""


def apply_writes(
    activation: Tensor, writes: Iterable[tuple[TokenSelection, Callable[[Tensor], Tensor]]]
) -> Tensor:
    """Return a copy of `activation` with each `(selection, function)` of `writes` applied."""
    activation = activation.clone()
    for selection, function in writes:
        old = selection.gather_values(activation)
        selection.scatter_values(activation, broadcast_patch(function(old).to(old), old))
    return activation


def broadcast_patch(new: Tensor, old: Tensor, site: Site | None = None) -> Tensor:
    try:
        return new.expand_as(old)
    except RuntimeError:
        actual_shape, expected_shape = (
            tuple(tensor.shape[0 if site else 2 :]) for tensor in (new, old)
        )
        raise InputError(
            f"A patch of shape {actual_shape} does not fit {site or 'each token of its site'}, "
            f"which has shape {expected_shape}. In generation, pos=slice(None) patches the prompt "
            "alone."
        ) from None


def validate_patch(patch: object) -> None:
    if not isinstance(patch, Tensor | np.ndarray | numbers.Real) and not callable(patch):
        raise InputError(f"A patch is a tensor, a number or a function, not {patch!r}.")


@dataclass(frozen=True, eq=False)
class FunctionValue:
    """A user's function of the activation. It receives the user-facing shape of `site`."""

    function: Callable[[Tensor], Any]
    site: Site
    resolved_site: ResolvedSite | None = None
    """Set if the function receives the module's native layout instead of `[example, pos, ...]`."""
    has_other_examples: bool = False
    """Whether the dataset has several examples. If so, the function must not mix batch rows."""

    def apply_to_example(self, old: Tensor) -> Tensor:
        if self.has_other_examples:
            description = f"The function at {self.site!r}"
            validate_row_independence(self.function, self.apply_to_batch, old, description)
        return self.apply_to_batch(old)

    def apply_to_batch(self, old: Tensor) -> Tensor:
        """Apply the function to `old`, whose shape is `[example, pos, ...]`."""
        user_tensor = to_user_shape(
            self.resolved_site.to_model_layout(old) if self.resolved_site else old, self.site
        )
        new = self.function(user_tensor)
        if not isinstance(new, Tensor | numbers.Real):
            raise InputError(
                f"The function at {self.site!r} returned {new!r}, not the new activation."
            )
        new = torch.as_tensor(new, dtype=user_tensor.dtype, device=user_tensor.device)
        new = from_user_shape(broadcast_patch(new, user_tensor, self.site), self.site)
        return self.resolved_site.read_activation(new, len(old)) if self.resolved_site else new

    def __call__(self, old: Tensor, tokens: TokenIndices) -> Tensor:
        """Call the function on one example at a time, because batch composition is arbitrary."""
        lengths = np.diff(np.flatnonzero(np.diff(tokens.row, prepend=-1, append=-1)))
        examples = old.transpose(0, 1).split(lengths.tolist(), dim=1)
        new = [self.apply_to_example(example.clone()) for example in examples]
        return torch.cat(new, dim=1).transpose(0, 1)


type BoundValue = Callable[[Tensor], Tensor]
"""An `EditValue` bound to fixed tokens. It maps their old values to new values."""


class _IndexedValue:
    """An `EditValue` that indexes a table, and can register its indices before a forward pass."""

    def bind_tokens(self, tokens: TokenIndices, indices: IndexBuffer) -> BoundValue:
        raise NotImplementedError

    def __call__(self, old: Tensor, tokens: TokenIndices) -> Tensor:
        return self.bind_tokens(tokens, IndexBuffer())(old)


def bind_value(value: EditValue, tokens: TokenIndices, indices: IndexBuffer) -> BoundValue:
    if isinstance(value, _IndexedValue):
        return value.bind_tokens(tokens, indices)
    return functools.partial(value, tokens=tokens)


@dataclass(frozen=True, eq=False)
class TableLookup(_IndexedValue):
    """Reads values from a `[row, slot, ...]` table. An axis of length 1 is broadcast."""

    table: Tensor
    rows: np.ndarray | None = None
    """The table row of each sequence. None means that the row is the sequence index."""
    slots: np.ndarray | None = None
    """`[sequence, pos]`: the table slot of each token. None means that the slot is its position."""
    has_key_axis: bool = False
    """Whether the last axis indexes attention keys, whose count varies between forward passes."""

    def get_index(self, tokens: TokenIndices) -> list[np.ndarray]:
        """Return the index arrays that select the values of `tokens` from the table."""
        table = self.table
        sequence = tokens.sequence
        pos = tokens.pos
        index = [0 * sequence, 0 * sequence]
        if len(table) > 1:
            index[0] = sequence if self.rows is None else self.rows[sequence]
        if table.shape[1] > 1:
            index[1] = pos if self.slots is None else self.slots[sequence, pos]
        if tokens.units is not None and table.shape[2] > 1:
            index = [index[0][:, None], index[1][:, None], tokens.units]
        return index

    def bind_tokens(self, tokens: TokenIndices, indices: IndexBuffer) -> BoundValue:
        index = indices.add_arrays(*self.get_index(tokens))

        def read_table(old: Tensor) -> Tensor:
            values = self.table[index(self.table.device)][:, None]
            if self.has_key_axis and values.shape[-1] > 1:
                return nn.functional.pad(values, (0, old.shape[-1] - values.shape[-1]))
            return values

        return read_table


@dataclass(frozen=True, eq=False)
class AdditiveValue(_IndexedValue):
    """Adds the values of the table `term` to the activation."""

    term: TableLookup

    def bind_tokens(self, tokens: TokenIndices, indices: IndexBuffer) -> BoundValue:
        read_term = self.term.bind_tokens(tokens, indices)
        return lambda old: old + broadcast_patch(read_term(old).to(old), old)


@dataclass(frozen=True, eq=False)
class KeyRestrictedValue:
    """Writes `value` only at the `[sequence, k]` attention `keys`. Other keys are unchanged."""

    value: EditValue
    keys: np.ndarray
    has_all_keys: bool = False
    """Whether `value` covers all keys of the pattern, instead of only those in `keys`."""

    def __call__(self, old: Tensor, tokens: TokenIndices) -> Tensor:
        keys = self.keys[tokens.sequence]
        if self.has_all_keys:
            return scatter_keys(old, keys, gather_keys(self.value(old, tokens).to(old), keys))
        if isinstance(self.value, FunctionValue):
            return self._apply_per_example(self.value, old, tokens)
        selected = gather_keys(old, keys)
        return scatter_keys(
            old, keys, broadcast_patch(self.value(selected, tokens).to(old), selected)
        )

    def _apply_per_example(
        self, function: FunctionValue, old: Tensor, tokens: TokenIndices
    ) -> Tensor:
        """Call `function` on each example's keys, without the padding that other examples need."""
        new = old.clone()
        for token_indices in np.split(np.arange(len(old)), np.flatnonzero(np.diff(tokens.row)) + 1):
            padded_keys = self.keys[int(tokens.sequence[token_indices[0]])]
            is_valid_key = (padded_keys >= 0) & (padded_keys < old.shape[-1])
            keys = padded_keys[is_valid_key].reshape(1, -1)
            if keys.size:
                selected = function.apply_to_example(
                    gather_keys(old[token_indices], keys).transpose(0, 1)
                )
                new[token_indices] = scatter_keys(
                    old[token_indices], keys, selected.transpose(0, 1)
                )
        return new


@dataclass(frozen=True, eq=False)
class EncodedLookup(_IndexedValue):
    """Encodes a table of activations in the basis of `resolved_site`, only at requested tokens."""

    activations: TableLookup
    resolved_site: ResolvedSite

    def bind_tokens(self, tokens: TokenIndices, indices: IndexBuffer) -> BoundValue:
        unique_tokens, inverse_indices = np.unique(
            np.c_[tokens.sequence, tokens.pos], axis=0, return_inverse=True
        )
        sequences, positions = unique_tokens.T
        read_activations = self.activations.bind_tokens(
            TokenIndices(sequences, sequences, positions), indices
        )
        arrays = (
            [inverse_indices.ravel()]
            if tokens.units is None
            else [inverse_indices.reshape(-1, 1), tokens.units]
        )
        index = indices.add_arrays(*arrays)

        def encode_table(old: Tensor) -> Tensor:
            assert self.resolved_site.basis_transform and self.resolved_site.basis_component
            table = self.resolved_site.basis_transform.compute_component(
                read_activations(old), self.resolved_site.basis_component
            )[:, 0]
            return table[index(table.device)][:, None]

        return encode_table


def get_table_lookup(value: object) -> TableLookup | None:
    """Return the table that `value` writes or adds, or None if its effect may be arbitrary."""
    value = value.value if isinstance(value, KeyRestrictedValue) else value
    return (
        value.term
        if isinstance(value, AdditiveValue)
        else value
        if isinstance(value, TableLookup)
        else None
    )


def select_layer_value(
    tensor: Tensor, site_ndim: int, site: Site, index: int, layer_count: int
) -> Tensor:
    """Return layer `index` of `tensor` if it has a layer axis before the `site_ndim` site axes."""
    if tensor.ndim == site_ndim + 1 and len(tensor) in (1, layer_count):
        return tensor[index % len(tensor)]
    if tensor.ndim > 1 and len(tensor) == layer_count > 1:
        raise InputError(
            f"The first axis of a patch of shape {tuple(tensor.shape)} may or may not be the layer "
            f"axis of {site!r}. Give it {site_ndim + 1} axes: layer, example and those of the "
            "site, each of which may have length 1."
        )
    return tensor
