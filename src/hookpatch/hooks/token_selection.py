"""Selects tokens of an activation, and converts between internal and user-facing shapes."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.hooks.sites import KEY_KINDS, Site, is_single_token
from hookpatch.utils.transfers import upload_arrays


@dataclass(frozen=True)
class TokenSelection:
    """An `[a, b]` grid of tokens in an activation, optionally limited to some units or keys."""

    columns: np.ndarray | None = None
    """`[a, b]` indices along the position axis, padded with -1. None selects all tokens."""
    rows: np.ndarray | None = None
    """`[a]` indices along the batch axis. None selects every row in order."""
    units: np.ndarray | None = None
    """`[a or 1, unit]` head, neuron or feature indices along `unit_axis`. None selects all."""
    unit_axis: int = 2
    keys: np.ndarray | None = None
    """`[a, key]` indices along a pattern's last axis, padded with -1. None selects all."""
    hidden_key_value: float = 0
    """The value that is read for a padded or out-of-range key."""

    @classmethod
    def from_site(
        cls,
        site: Site,
        resolved_site: ResolvedSite,
        activation: Tensor,
        columns: np.ndarray | None,
        keys: np.ndarray | None = None,
    ) -> TokenSelection:
        axis = 2 if site.has_heads else -1
        units = (
            None
            if site.units is None
            else resolved_site.resolve_unit_indices(site, activation.shape[axis])
        )
        return cls(
            columns,
            None,
            None if units is None else np.array([units]),
            axis,
            keys,
            site.hidden_key_value,
        )

    def gather_values(self, activation: Tensor) -> Tensor:
        """Return a copy of the selected elements of `activation`, keeping every axis."""
        if self.keys is not None:
            return gather_keys(
                replace(self, keys=None).gather_values(activation), self.keys, self.hidden_key_value
            )
        if self.columns is None:
            return activation.clone() if self.units is None else activation[self._all_tokens_index]
        # Padding repeats a valid position of its row, so a patch function gets only real values.
        columns = np.where(self.columns >= 0, self.columns, self.columns.max(1, keepdims=True))
        grid = np.indices(columns.shape)
        index = self._build_index(activation, grid[0], grid[1], columns)
        return self._restore_unit_axis(self._move_unit_axis(activation)[index])

    def scatter_values(self, activation: Tensor, values: Tensor) -> None:
        """Write `values`, shaped like the result of `gather_values`, into `activation` in place."""
        if self.keys is not None:
            with_all_keys = replace(self, keys=None)
            return with_all_keys.scatter_values(
                activation, scatter_keys(with_all_keys.gather_values(activation), self.keys, values)
            )
        if self.columns is None:
            activation[... if self.units is None else self._all_tokens_index] = values
            return
        grid_rows, grid_columns = np.nonzero(self.columns >= 0)
        values = self._move_unit_axis(values)
        values = (
            values.flatten(0, 1)
            if len(grid_rows) == self.columns.size
            else values[grid_rows, grid_columns]
        )
        self._move_unit_axis(activation)[
            self._build_index(activation, grid_rows, grid_columns, self.columns)
        ] = values

    @property
    def _all_tokens_index(self) -> tuple:
        assert self.units is not None
        return (..., self.units[0]) if self.unit_axis == -1 else np.s_[:, :, self.units[0]]

    def _build_index(
        self,
        activation: Tensor,
        grid_rows: np.ndarray,
        grid_columns: np.ndarray,
        columns: np.ndarray,
    ) -> tuple[Tensor, ...]:
        index = [
            grid_rows if self.rows is None else self.rows[grid_rows],
            columns[grid_rows, grid_columns],
        ]
        if self.units is not None:
            index = [*(axis[..., None] for axis in index), self.units[grid_rows % len(self.units)]]
        return upload_arrays(activation.device, *index)

    def _move_unit_axis(self, tensor: Tensor) -> Tensor:
        return tensor if self.units is None else tensor.movedim(self.unit_axis, 2)

    def _restore_unit_axis(self, values: Tensor) -> Tensor:
        return values if self.units is None else values.movedim(2, self.unit_axis)


def gather_keys(weights: Tensor, keys: np.ndarray, hidden_key_value: float = 0) -> Tensor:
    """Gather the `[a, k]` `keys` from `[a, ..., key]` `weights`. Keys may be out of range."""
    return pad(weights, (0, 1), value=hidden_key_value).gather(-1, _build_key_index(weights, keys))


def scatter_keys(weights: Tensor, keys: np.ndarray, new: Tensor) -> Tensor:
    """Return a copy of `weights` with `new` written at the elements that `gather_keys` reads."""
    return pad(weights, (0, 1)).scatter(-1, _build_key_index(weights, keys), new)[..., :-1]


def _build_key_index(weights: Tensor, keys: np.ndarray) -> Tensor:
    """Return the gather index for `keys`. Invalid keys map to one extra slot after the last key."""
    key_count = weights.shape[-1]
    [index] = upload_arrays(
        weights.device, np.where((keys >= 0) & (keys < key_count), keys, key_count)
    )
    return index[:, None, None].expand(*weights.shape[:-1], -1)


def has_heads_first(site: Site) -> bool:
    """Whether the user-facing shape has a head axis before a position axis, as a pattern does."""
    return (
        site.kind in KEY_KINDS and not isinstance(site.head, int) and not is_single_token(site.pos)
    )


def to_user_shape(values: Tensor, site: Site) -> Tensor:
    """Convert `values` from `[example, pos, ...]` to the user-facing shape of `site`.

    An axis selected by a single index is dropped, and a pattern's head axis precedes its positions.
    """
    if isinstance(site.units, int):
        values = values.squeeze(2 if site.has_heads else -1)
    if is_single_token(site.pos):
        values = values.squeeze(1)
    if is_single_token(site.key):
        values = values.squeeze(-1)
    return values.transpose(1, 2) if has_heads_first(site) else values


def from_user_shape(user_tensor: Tensor, site: Site) -> Tensor:
    """Convert `user_tensor` to `[example, pos, ...]`. This is the inverse of `to_user_shape`."""
    values = user_tensor.transpose(1, 2) if has_heads_first(site) else user_tensor
    if is_single_token(site.key):
        values = values.unsqueeze(-1)
    if is_single_token(site.pos):
        values = values.unsqueeze(1)
    if isinstance(site.units, int):
        values = values.unsqueeze(2 if site.has_heads else -1)
    return values
