"""`Grid`, which expands a sweep's `site`, `by`, `layers` and `pos` arguments into cells."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from hookpatch.adapters.modules import list_executed_sites
from hookpatch.engine import Cell, ValueSource
from hookpatch.errors import InputError, SiteError
from hookpatch.experiment.experiment import Experiment
from hookpatch.hooks.edits import Edit, EditValue, Patch
from hookpatch.hooks.paths import parse_site
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.hooks.sites import KEY_KINDS, Position, Site
from hookpatch.hooks.state import pause_garbage_collection
from hookpatch.inputs.columns import (
    PositionColumn,
    build_columns,
    disambiguate_names,
    merge_positions,
)
from hookpatch.inputs.positions import Prompt
from hookpatch.inputs.roles import are_prompts_aligned, build_named_columns, build_role_columns
from hookpatch.methods.sweeps.changing import find_changed_features
from hookpatch.utils.containers import to_builtin
from hookpatch.utils.memory import validate_result_size

type Members = list[tuple[ResolvedSite, Site]]
"""Resolved sites that are patched together, each with the `Site` that selects units and tokens."""
type Sites = Site | str | Sequence[Site | str | Sequence[Site | str]] | None
"""A kind, a `Site`, a glob, or a list of cells, each of which is a site or a tuple of sites."""
type Axis = Literal["layer", "pos", "head", "neuron", "feature", "key", "site"]
type Axes = Axis | Sequence[Axis] | None
type Positions = Position | Mapping[str, Position] | None
"""In a mapping, the keys name the columns, and a list value has one position per example."""
_UNIT_AXES = ("head", "neuron", "feature")
_BYTES_PER_VALUE = 40
_BYTES_PER_CELL = 500


@dataclass(frozen=True, eq=False)
class PatchLocation:
    """A resolved site, positions and keys, shared by cells that differ only in their unit."""

    resolved_site: ResolvedSite
    site: Site
    """The site as the caller specified it, with the sweep's `pos` applied."""
    column: PositionColumn | None
    positions: np.ndarray | None
    key_column: PositionColumn | None
    keys: np.ndarray | None


class Grid:
    """The cells of a sweep, with shape `[row, unit, pos, key]`.

    A row is a layer or a site. A unit is a head, a neuron or a feature.
    """

    def __init__(
        self,
        experiment: Experiment,
        site: Any = None,
        by: str | Sequence[str] | None = None,
        layers: Any = None,
        pos: Any = None,
        stack: str | None = None,
        repeats: int = 1,
    ) -> None:
        self.experiment = experiment
        self.edit_builder = experiment.edit_builder
        self._stack = stack
        site = self._get_default_site() if site is None else to_builtin(site)
        single_site = None if isinstance(site, list | tuple) else self._parse_site(site)
        self.kind, self.stack = (
            (single_site.kind, single_site.stack) if single_site else (None, None)
        )
        self.by = self._parse_axes(by, single_site or site, named=hasattr(pos, "keys"))
        self.unit_axis = next((axis for axis in self.by if axis in _UNIT_AXES), None)
        self._features: dict[ResolvedSite, np.ndarray] = {}
        if layers is not None and self.kind in (None, "embed"):
            raise InputError("layers= limits a kind of site; in a list or glob, name them there.")
        if layers is not None and single_site and single_site.layer is not None:
            raise InputError(f"{single_site!r} has its own layer; leave layers= out.")
        self.rows = (
            self._build_layer_rows(single_site, layers)
            if single_site and self.kind
            else self._build_site_rows(site)
        )
        self.members = [member for row in self.rows.values() for member in row]
        if pos is not None and (
            site_with_pos := next((s for _, s in self.members if s.pos is not None), None)
        ):
            raise InputError(f"{site_with_pos!r} has its own pos; leave pos= out.")
        self.units = self._list_units()
        self.pos = single_site.pos if pos is None and single_site else pos
        self.columns = self._build_columns(single_site) if "pos" in self.by else []
        self.key_columns = (
            self._build_key_columns(single_site) if single_site and "key" in self.by else []
        )
        if self.unit_axis != "feature":  # Features are checked after unchanged ones are dropped.
            self._validate_size(repeats)

    def _validate_size(self, repeats: int = 1) -> None:
        cell_count = repeats * math.prod(self.shape)
        byte_count = cell_count * (
            len(self.experiment.examples) * _BYTES_PER_VALUE + _BYTES_PER_CELL
        )
        validate_result_size(
            byte_count, "Limit it with layers= or pos=, drop an axis of by=, or use fewer examples."
        )

    def drop_unchanged_features(self, edits: Sequence[Edit]) -> None:
        """Keep only the features that `edits` change, at sites that do not specify features."""
        sites_with_all_features = {
            resolved_site
            for resolved_site, site in self.members
            if resolved_site.basis_transform and site.feature is None
        }
        if edits := [edit for edit in edits if edit.resolved_site in sites_with_all_features]:
            self._features = find_changed_features(self.experiment, edits)
            self.units = self._list_units()
        if not self.units:
            raise InputError("No feature's activation would change, so there is nothing to sweep.")
        self._validate_size()

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.rows), len(self.units), len(self.columns) or 1, len(self.key_columns) or 1

    def _get_default_site(self) -> Any:
        structure = self.edit_builder.structure
        if structure.is_transformer or self._stack:
            return Site("resid_pre", stack=self._stack or structure.main_stack)
        return [Site(path="", input=True), *list_executed_sites(structure)]

    def _parse_site(self, site: Site | str) -> Site:
        site = parse_site(site, self.edit_builder.structure.modules)
        return replace(site, stack=self._stack) if site.kind and not site.stack else site

    def _parse_axes(
        self, by: str | Sequence[str] | None, site: Any, named: bool
    ) -> tuple[str, ...]:
        if by is None:
            return self._get_default_axes(site, named)
        by = (by,) if isinstance(by, str) else tuple(by)
        allowed = ["site", *_UNIT_AXES, "pos"]
        if self.kind:
            has_units = site.has_heads or site.basis is not None or self.kind == "neuron"
            allowed = [] if self.kind == "embed" else ["layer"]
            allowed += [site.unit_name, "pos"] if has_units else ["pos"]
            allowed += ["key"] if self.kind in KEY_KINDS else []
        if not set(by) <= set(allowed) or len(set(by)) < len(by) or len({*by} & {*_UNIT_AXES}) > 1:
            raise InputError(f"by={by!r}: this site can vary by {', '.join(allowed)}, each once.")
        return by if self.kind or "site" in by else ("site", *by)

    def _get_default_axes(self, site: Any, named: bool) -> tuple[str, ...]:
        rows = ["site"] if not self.kind else [] if self.kind == "embed" else ["layer"]
        named_columns = ["pos"] if named else []
        if all(map(_has_many_features, site if isinstance(site, list) else [site])):
            is_one_layer = self.kind and site.layer is not None
            return *([] if is_one_layer else rows), "feature", *named_columns
        if not self.kind:
            return *rows, *named_columns
        return (*rows, "head", *named_columns) if site.has_heads else (*rows, "pos")

    def _build_layer_rows(self, site: Site, layers: Any) -> dict[Any, Members]:
        resolved_sites = self.edit_builder.resolve_site_in_layers(site, layers)
        if "layer" in self.by:
            return {
                resolved_site.site.layer: [(resolved_site, site)]
                for resolved_site in resolved_sites
            }
        return {None: [(resolved_site, site) for resolved_site in resolved_sites]}

    def _build_site_rows(self, site_spec: Any) -> dict[Any, Members]:
        rows: dict[Any, Members] = {}
        if not isinstance(site_spec, list | tuple):
            parsed_site = self._parse_site(site_spec)
            # A module that returns several tensors has one resolved site for each.
            for resolved_site in self.edit_builder.resolve_site(site_spec):
                member_site = replace(resolved_site.site, feature=parsed_site.feature)
                rows.setdefault(member_site.name, []).append((resolved_site, member_site))
            return rows
        cells = [
            [
                self._parse_site(member)
                for member in (cell if isinstance(cell, list | tuple) else [cell])
            ]
            for cell in (site_spec if isinstance(site_spec, list) else [site_spec])
        ]
        names = (" + ".join(site.name for site in sites) or "nothing" for sites in cells)
        for name, sites in zip(disambiguate_names(names), cells, strict=True):
            rows[name] = [
                (resolved_site, site)
                for site in sites
                for resolved_site in self.edit_builder.resolve_site(site)
            ]
        if not any(rows.values()):
            raise InputError("The list of cells names no site.")
        return rows

    def _list_units(self) -> Sequence[int | None]:
        if self.unit_axis is None:
            return [None]
        for resolved_site, site in self.members:
            if resolved_site.unit_count is None or site.unit_name != self.unit_axis:
                raise SiteError(f"{resolved_site.site!r} has no axis of {self.unit_axis}s.")
        return sorted(set().union(*(self._get_member_units(*member) for member in self.members)))

    def _get_member_units(self, resolved_site: ResolvedSite, site: Site) -> Sequence[int]:
        if resolved_site in self._features and site.feature is None:
            return self._features[resolved_site].tolist()
        return resolved_site.resolve_unit_indices(site) or range(resolved_site.unit_count or 1)

    def get_units_by_resolved_site(
        self, members: Members | None = None
    ) -> dict[ResolvedSite, list[int]]:
        """Return the sorted unit indices of each resolved site in `members` (default: all).

        A resolved site without a unit axis is treated as having one unit.
        """
        units_by_site: dict[ResolvedSite, set[int]] = defaultdict(set)
        for resolved_site, site in self.members if members is None else members:
            units_by_site[resolved_site].update(self._get_member_units(resolved_site, site))
        return {resolved_site: sorted(units) for resolved_site, units in units_by_site.items()}

    def _build_columns(self, single_site: Site | None) -> list[PositionColumn]:
        if len({resolved_site.in_decoder for resolved_site, _ in self.members}) > 1:
            raise InputError("One axis of positions cannot serve both the encoder and the decoder.")
        for resolved_site, site in self.members:
            self.edit_builder.get_prompts_at(resolved_site)
            if site.pos is not None and not single_site:
                raise InputError(f"{site!r} has its own pos, so it cannot vary by position too.")
        return self.column_factory(self.edit_builder.get_prompts_at(self.members[0][0]))

    def _build_key_columns(self, site: Site) -> list[PositionColumn]:
        resolved_site = self.members[0][0].key_site
        return self._select_column_factory(site.key, resolved_site)(
            self.edit_builder.get_prompts_at(resolved_site)
        )

    @functools.cached_property
    def column_factory(self) -> Callable[[list[Prompt]], list[PositionColumn]]:
        """A function that builds the position columns for any list of prompts."""
        return self._select_column_factory(self.pos, self.members[0][0])

    def _select_column_factory(
        self, pos: Any, resolved_site: ResolvedSite
    ) -> Callable[[list[Prompt]], list[PositionColumn]]:
        """Return a function that builds position columns from prompts.

        Columns come from the first that applies of: `pos`, the dataset's named positions, token
        indices (if the prompts are aligned), and token roles. Named positions and changed spans
        are those of the experiment's examples, so they are not valid for other prompts.
        """
        experiment = self.experiment
        if pos is not None:
            return functools.partial(build_columns, pos)
        changes = [] if resolved_site.in_decoder else experiment.find_changed_positions()
        if experiment.named_positions and not resolved_site.in_decoder:
            return functools.partial(
                build_named_columns, experiment.named_positions, changes=changes
            )
        if are_prompts_aligned(self.edit_builder.get_prompts_at(resolved_site), changes):
            return functools.partial(build_columns, None)
        return functools.partial(build_role_columns, changes=changes)

    @functools.cached_property
    def locations(self) -> list[list[list[PatchLocation]]]:
        """The patch locations, indexed by row, flattened (pos, key) column, and member."""
        edit_builder = self.edit_builder
        first_site = self.members[0][0]
        sweep_pos = merge_positions(self.pos)
        column_positions: list = [
            (column, edit_builder.align_positions(column.positions, first_site.in_decoder))
            for column in self.columns
        ]
        column_keys: list = [
            (column, edit_builder.align_positions(column.positions, first_site.key_site.in_decoder))
            for column in self.key_columns
        ]

        def build_member_locations(resolved_site: ResolvedSite, site: Site) -> list[PatchLocation]:
            site = (
                site if site.pos is not None or sweep_pos is None else replace(site, pos=sweep_pos)
            )
            position_entries: list = column_positions or [
                (None, edit_builder.resolve_positions(resolved_site, site.pos))
            ]
            keys: list = column_keys or [(None, edit_builder.resolve_keys(resolved_site, site.key))]
            return [
                PatchLocation(resolved_site, site, *position_entry, *key)
                for position_entry in position_entries
                for key in keys
            ]

        by_member = (
            [build_member_locations(*member) for member in row] for row in self.rows.values()
        )
        column_count = math.prod(self.shape[2:])
        return [
            [[locations[k] for locations in row] for k in range(column_count)] for row in by_member
        ]

    def build_value(self, patch: Patch, location: PatchLocation) -> EditValue:
        """Convert the user's `patch` to the edit value at `location`.

        A function receives the activation of one cell. A tensor covers the whole site, and has one
        position for each token of the columns.
        """
        site = location.site
        positions = None
        if callable(patch):
            # Only the index type matters: an integer drops its axis from the function's input.
            index_overrides: dict[str, Any] = {self.unit_axis: 0} if self.unit_axis else {}
            for axis, column in (("pos", location.column), ("key", location.key_column)):
                index_overrides |= {axis: 0 if column.is_single else slice(None)} if column else {}
            site = replace(site, **index_overrides)
        elif location.key_column and np.ndim(patch):
            raise InputError("A sweep by key takes a number or a function as its fill.")
        elif location.column and self.pos is not None and np.ndim(patch) > 1:
            masked_positions = [
                c.positions if c is location.column else np.full_like(c.positions, -1)
                for c in self.columns
            ]
            positions = self.edit_builder.align_positions(
                np.hstack(masked_positions), location.resolved_site.in_decoder
            )
        return self.edit_builder.build_value(patch, site, location.resolved_site, positions)

    def build_cells(
        self,
        get_value: Callable[[PatchLocation], Any] = lambda location: ValueSource.SOURCE_BASELINE,
        in_answer: bool = False,
    ) -> list[Cell]:
        """Return the cells, ordered by row, unit, position and key.

        If `in_answer` is true, a cell without explicit positions also writes at the tokens of a
        teacher-forced answer.
        """
        if self.unit_axis == "feature":
            locations = [
                location for row in self.locations for members in row for location in members
            ]
            edits = [
                Edit(s.resolved_site, get_value(s), None, s.positions, in_answer) for s in locations
            ]
            self.drop_unchanged_features(edits)
        with pause_garbage_collection():
            return [
                cell
                for row in self.locations
                for cell in self._build_row_cells(row, get_value, in_answer)
            ]

    def _build_row_cells(
        self, row: list[list[PatchLocation]], get_value: Callable, in_answer: bool
    ) -> list[Cell]:
        by_column = [
            [self._build_unit_edits(s, get_value(s), in_answer) for s in locations]
            for locations in row
        ]
        return [
            Cell(tuple([edits[unit] for edits in members if unit in edits]))
            for unit, members in itertools.product(self.units, by_column)
        ]

    def _build_unit_edits(
        self, location: PatchLocation, value: Any, in_answer: bool
    ) -> dict[int | None, Edit]:
        """Return the edit at `location` for each grid unit that its resolved site has."""
        resolved_site = location.resolved_site
        edit_arguments = (location.positions, in_answer, location.keys)
        if self.unit_axis is None:
            return {
                None: Edit(
                    resolved_site,
                    value,
                    resolved_site.resolve_unit_indices(location.site),
                    *edit_arguments,
                ).select_cheapest_site()
            }
        return {
            unit: Edit(resolved_site, value, (unit,), *edit_arguments)
            for unit in self._get_member_units(resolved_site, location.site)
        }

    def sum_terms_by_cell(self, by_resolved_site: Mapping[ResolvedSite, np.ndarray]) -> np.ndarray:
        """Sum each resolved site's `[example, unit]` terms into `[example, cell]` values.

        The unit axis of the terms follows `get_units_by_resolved_site`.
        """
        values = np.zeros((len(self.experiment.examples), *self.shape[:2]))
        all_units = self.get_units_by_resolved_site()
        for row, members in zip(values.swapaxes(0, 1), self.rows.values(), strict=True):
            for resolved_site, units in self.get_units_by_resolved_site(members).items():
                terms = by_resolved_site[resolved_site][
                    :, np.searchsorted(all_units[resolved_site], units)
                ]
                if self.unit_axis is None:
                    row[:, 0] += terms.sum(1)
                else:
                    row[:, np.searchsorted(np.array(self.units), units)] += terms
        return values.reshape(len(values), -1)


def _has_many_features(site: Any) -> bool:
    has_basis = isinstance(site, Site) and site.basis is not None
    return has_basis and not isinstance(site.feature, int | str)
