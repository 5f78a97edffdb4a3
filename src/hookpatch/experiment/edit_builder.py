"""`EditBuilder` converts user-facing sites and patches to edits of one set of input sequences."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookpatch.adapters.modules import validate_first_output_used
from hookpatch.engine import Plan, PlanInputs
from hookpatch.errors import InputError, SiteError, validate_count
from hookpatch.hooks.edits import (
    PERSISTENT_EDITS,
    Edit,
    EditValue,
    FunctionValue,
    Patch,
    PersistentEdit,
    TableLookup,
    select_layer_value,
)
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.hooks.sites import GENERATED, Position, Site, is_single_token
from hookpatch.hooks.tensors import convert_to_tensor
from hookpatch.hooks.token_selection import from_user_shape
from hookpatch.inputs.examples import Examples
from hookpatch.inputs.pairing import get_aligned_range, is_contiguous_slice
from hookpatch.inputs.positions import Prompt, pad_indices
from hookpatch.model import Model

type SequenceSpecs = Sequence[tuple[int, tuple[int, ...]]]
"""For each sequence, its example index and the token ids that are forced after the prompt."""


class EditBuilder:
    """Builds the edits of the clean or the corrupted inputs.

    Positions are resolved against the `clean` prompts, and then mapped to the `target` prompts.

    Args:
        target: The prompts to edit. Defaults to `clean`.
        alignment: For each example whose two prompts differ in length, the index in the target
            prompt of each clean token, or -1 if the token is unaligned.
        runs: The sequences to run. Defaults to one for each example.
        generated: The number of tokens that each sequence generates after its prompt.
    """

    def __init__(
        self,
        model: Model,
        clean: Examples,
        target: Examples | None = None,
        alignment: Mapping[int, np.ndarray] | None = None,
        runs: SequenceSpecs = (),
        generated: int = 0,
    ) -> None:
        self.model = model
        self.structure = model.get_structure(clean)
        self.alignment = alignment or {}
        self.clean = clean
        self.target = target or clean
        example_indices, self.forced_tokens = zip(
            *(runs or [(i, ()) for i in range(len(clean))]), strict=True
        )
        self.example_indices = np.array(example_indices)
        """The example index of each sequence."""
        self.answers_in_decoder = self.structure.wrapper.is_encoder_decoder
        self.prompt_lengths = model.get_sequence_lengths(self.target, self.answers_in_decoder)[
            self.example_indices
        ]
        self.lengths = self.prompt_lengths + [len(tail) + generated for tail in self.forced_tokens]
        self._prompts: dict[bool, list[Prompt]] = {}
        self._positions: dict[tuple[str, bool], np.ndarray] = {}

    def build_plan_inputs(
        self, reads: np.ndarray | None = None, recorded: Sequence[ResolvedSite] = ()
    ) -> PlanInputs:
        """Return the sequences as `PlanInputs`, with the edits of any open `HookManager`."""
        examples = self.target.select_examples(self.example_indices).append_tokens(
            self.forced_tokens
        )
        if any(self.forced_tokens):
            self.model.encoder.validate_examples(examples, "prompt and answer of")
        lengths = (
            self.prompt_lengths,
            self.lengths,
            self.model.get_sequence_lengths(self.target)[self.example_indices],
        )
        return PlanInputs(examples, *lengths, reads, self._persistent_edits, tuple(recorded))

    def build_recording_plan(
        self, resolved_sites: Sequence[ResolvedSite], only: Sequence[int] | None = None
    ) -> Plan:
        """Return a plan that records `resolved_sites` and stops after the last of them."""
        return Plan(
            self.structure, self.build_plan_inputs(recorded=resolved_sites), selected_sequences=only
        )

    def resolve_site(self, site: Site | str) -> list[ResolvedSite]:
        return self.model.resolve_sites(site, self.structure, whole=True)

    def resolve_site_in_layers(self, site: Site, layers: Any) -> list[ResolvedSite]:
        """Return the resolved sites of `site` in `layers`, or in all layers if that is None."""
        resolved_sites = (
            self.resolve_site(site) if layers is None or isinstance(layers, slice) else []
        )
        validate_count("layers", layers)
        if isinstance(layers, slice):
            selected_layers = range((resolved_sites[-1].site.layer or 0) + 1)[layers]
            resolved_sites = [
                resolved_site
                for resolved_site in resolved_sites
                if resolved_site.site.layer in selected_layers
            ]
        elif layers is not None:
            layer_sites = (replace(site, layer=layer) for layer in np.atleast_1d(layers).tolist())
            resolved_sites = list(
                dict.fromkeys(
                    resolved_site
                    for layer_site in layer_sites
                    for resolved_site in self.resolve_site(layer_site)
                )
            )
        if not resolved_sites:
            raise InputError(f"layers={layers!r} names no layer.")
        return resolved_sites

    def get_prompts(self, decoder: bool = False) -> list[Prompt]:
        """Return the clean prompts."""
        if decoder not in self._prompts:
            self._prompts[decoder] = self.model.get_prompts(self.clean, decoder)
        return self._prompts[decoder]

    def get_prompts_at(self, resolved_site: ResolvedSite) -> list[Prompt]:
        if not resolved_site.has_positions:
            raise SiteError(f"{resolved_site.site!r} has no axis of positions.")
        return self.get_prompts(resolved_site.in_decoder)

    def build_edits(self, site: Site, value: Any, in_answer: bool = False) -> tuple[Edit, ...]:
        """Return one edit per resolved site. `value` is an `EditValue` or a `ValueSource`."""

        def build_edit(resolved_site: ResolvedSite) -> Edit:
            positions = self.resolve_positions(resolved_site, site.pos)
            keys = self.resolve_keys(resolved_site, site.key)
            return Edit(
                resolved_site,
                value,
                resolved_site.resolve_unit_indices(site),
                positions,
                in_answer,
                keys,
            )

        return tuple(map(build_edit, self.resolve_site(site)))

    def resolve_keys(self, resolved_site: ResolvedSite, key: Position | None) -> np.ndarray | None:
        """Like `resolve_positions`, for the key axis of an attention pattern."""
        return self.resolve_positions(resolved_site.key_site, key)

    def resolve_positions(
        self, resolved_site: ResolvedSite, pos: Position | None
    ) -> np.ndarray | None:
        """Resolve `pos` against the clean prompts, and return `[sequence, k]` target indices."""
        if pos is None:
            return None
        prompts = self.get_prompts_at(resolved_site)
        key = (repr(pos), resolved_site.in_decoder)
        if key not in self._positions:
            clean_indices = pad_indices([prompt.resolve_position(pos) for prompt in prompts])
            self._positions[key] = self.align_positions(clean_indices, resolved_site.in_decoder)
        return self._positions[key]

    def align_positions(self, clean_indices: np.ndarray, in_decoder: bool = False) -> np.ndarray:
        """Map `[example, k]` indices of the clean prompts to `[sequence, k]` target indices."""
        indices = clean_indices.copy()
        for i, alignment in () if in_decoder else self.alignment.items():
            indices[i] = np.where(clean_indices[i] < 0, -1, alignment[clean_indices[i]])
        return indices[self.example_indices]

    def build_value(
        self,
        patch: Patch,
        site: Site,
        resolved_site: ResolvedSite,
        positions: np.ndarray | None = None,
    ) -> EditValue:
        """Convert the user's `patch` of `site` to the edit value at `resolved_site`."""
        if callable(patch):
            has_other_examples = len(self.clean) > 1 and resolved_site.tensor_layout != "opaque"
            return FunctionValue(
                patch, site, resolved_site if _has_native_layout(site) else None, has_other_examples
            )
        return self.build_lookup(patch, site, resolved_site, positions)

    def build_lookup(
        self,
        patch: Patch,
        site: Site,
        resolved_site: ResolvedSite,
        positions: np.ndarray | None = None,
    ) -> TableLookup:
        """Convert a tensor `patch` to a `TableLookup` at `resolved_site`.

        `positions` holds the token indices along the tensor's position axis. It defaults to
        those of `site.pos`.
        """
        tensor = convert_to_tensor(patch)
        axis_count = _count_visible_axes(site, resolved_site)
        if site.kind not in (None, "embed") and site.layer is None:
            layer_sites = self.structure.resolve_site(site)
            tensor = select_layer_value(
                tensor, axis_count, site, layer_sites.index(resolved_site), len(layer_sites)
            )
        if tensor.ndim > axis_count:
            raise _make_shape_error(tensor, site, f"which has only {axis_count} axes")
        table = from_user_shape(
            tensor.reshape(*[1] * (axis_count - tensor.ndim), *tensor.shape), site
        )
        table = resolved_site.read_activation(table, 1) if _has_native_layout(site) else table
        if len(table) not in (1, len(self.clean)):
            raise _make_shape_error(tensor, site, f"as there are {len(self.clean)} examples")
        table = _expand_to_all_units(table, resolved_site, site)
        by_key = resolved_site.has_key_axis and site.key is None
        if table.shape[1] == 1:
            return TableLookup(table, self.example_indices, has_key_axis=by_key)
        if positions is None:
            positions = self.resolve_positions(
                resolved_site, slice(None) if site.pos is None else site.pos
            )
        assert positions is not None
        if positions.shape[1] != table.shape[1]:
            raise _make_shape_error(tensor, site, f"which has {positions.shape[1]} positions")
        return TableLookup(
            table,
            self.example_indices,
            build_value_index_table(positions, np.arange(table.shape[1])),
            by_key,
        )

    @cached_property
    def _persistent_edits(self) -> tuple[Edit, ...]:
        edits: list[Edit] = []
        for persistent in list(PERSISTENT_EDITS.values()):
            # To keep the edits in order, none may use the key bias after an edit of the scores.
            uses_scores = any(edit.resolved_site.key_bias for edit in edits)
            converted_edits = self._convert_persistent_edit(persistent)
            edits += (
                converted_edits if uses_scores else map(Edit.select_cheapest_site, converted_edits)
            )
        return tuple(edits)

    def _convert_persistent_edit(self, persistent: PersistentEdit) -> Iterator[Edit]:
        site = _rebase_site(persistent, self.structure.modules)
        if site is None:
            return
        if site.path is not None and not site.input and site.output is None:
            validate_first_output_used(self.structure, site)
        for resolved_site in self.model.resolve_sites(site, self.structure):
            if resolved_site.point == self.structure.final_softmax:
                raise SiteError(f"A patch of {site!r} comes after the logits, which are scored.")
            value = self.build_value(persistent.patch, site, resolved_site)
            positions = self._resolve_persistent_positions(resolved_site, site, value)
            keys = (
                None
                if site.key is None
                else self._resolve_with_continuation(resolved_site.key_site, site.key)
            )
            persistent.fired |= all(
                indices is None or bool((indices >= 0).any()) for indices in (positions, keys)
            )
            yield Edit(
                resolved_site,
                value,
                resolved_site.resolve_unit_indices(site),
                positions,
                True,
                keys,
            )

    def _resolve_persistent_positions(
        self, resolved_site: ResolvedSite, site: Site, value: EditValue
    ) -> np.ndarray | None:
        """Return the token indices that a persistent edit writes, or None for all tokens.

        As in generation, tokens after the prompt are edited only if `site.pos` is None or includes
        `GENERATED`.
        """
        by_position = isinstance(value, TableLookup) and value.slots is not None
        if site.pos is None and not by_position:
            return None
        if site.pos is None and self._get_continuation_lengths(resolved_site).any():
            raise InputError(
                f"The patch of {site!r} has a value for each position of the prompt, and none "
                "for the tokens after it. pos=slice(None) patches the prompt alone."
            )
        pos = slice(None) if site.pos is None else site.pos
        written_indices = self._resolve_in_prompt(resolved_site, pos)
        aligned_indices = self._resolve_aligned_positions(resolved_site, pos)
        if by_position and (written_indices >= 0).sum() > (aligned_indices >= 0).sum():
            raise InputError(
                f"The patch of {site!r} has no value for a token with no aligned token in the "
                "other prompt."
            )
        return self._resolve_with_continuation(resolved_site, pos)

    def _get_continuation_lengths(self, resolved_site: ResolvedSite) -> np.ndarray:
        """Return the number of tokens after each sequence's prompt at `resolved_site`."""
        return (self.lengths - self.prompt_lengths) * (
            resolved_site.in_decoder == self.answers_in_decoder
        )

    def _resolve_with_continuation(self, resolved_site: ResolvedSite, pos: Position) -> np.ndarray:
        """Like `resolve_positions`, but `GENERATED` selects the tokens after the prompt."""
        continuation_lengths = self._get_continuation_lengths(resolved_site)
        offsets = np.arange(continuation_lengths.max() * (GENERATED in _split_position(pos)))
        continuation_indices = np.where(
            offsets < continuation_lengths[:, None], self.prompt_lengths[:, None] + offsets, -1
        )
        return np.hstack([self._resolve_in_prompt(resolved_site, pos), continuation_indices])

    def _resolve_in_prompt(self, resolved_site: ResolvedSite, pos: Position) -> np.ndarray:
        """Return the prompt indices of `pos`. A contiguous range includes its unaligned tokens."""
        indices = self._resolve_aligned_positions(resolved_site, pos)
        if self.alignment and is_contiguous_slice(pos) and not resolved_site.in_decoder:
            return pad_indices([get_aligned_range(row[row >= 0], pos) for row in indices])
        return indices

    def _resolve_aligned_positions(self, resolved_site: ResolvedSite, pos: Position) -> np.ndarray:
        indices = self.resolve_positions(
            resolved_site, tuple(part for part in _split_position(pos) if part is not GENERATED)
        )
        assert indices is not None
        return indices


def _split_position(pos: Position) -> tuple:
    return pos if isinstance(pos, tuple) else (pos,)


def build_value_index_table(positions: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """Return a `[sequence, pos]` table that holds `slots` at the `[sequence, k]` `positions`."""
    # The extra last column absorbs the padding index -1.
    table = np.zeros((len(positions), positions.max() + 2), dtype=int)
    np.put_along_axis(table, positions, slots, axis=1)
    return table


def _rebase_site(persistent: PersistentEdit, modules: Mapping[str, torch.nn.Module]) -> Site | None:
    """Return the edit's site relative to the analysed model, or None if it is outside that model.

    The edit's `HookManager` may be attached to a submodule of the model, or to a wrapper of it.
    """
    site = persistent.site
    paths = {module: path for path, module in [*modules.items()][::-1]}
    if persistent.model is modules[""]:
        return site
    if site.path is None:
        return site if any(module in paths for module in persistent.model.modules()) else None
    path = paths.get(persistent.model.get_submodule(site.path))
    return None if path is None else replace(site, path=path)


def _has_native_layout(site: Site) -> bool:
    """Whether users see the tensor in the model's native layout, not as `[example, pos, ...]`."""
    return site.path is not None and site.pos is None


def _count_visible_axes(site: Site, resolved_site: ResolvedSite) -> int:
    """Return the number of tensor axes that users see at `site`."""
    axis_count = 2 + (2 if site.has_heads else resolved_site.feature_axes)
    if _has_native_layout(site):
        axis_count -= {"tokens": 0, "time_first": 0, "opaque": 2}.get(
            resolved_site.tensor_layout, 1
        )
    return (
        axis_count
        - is_single_token(site.pos)
        - is_single_token(site.key)
        - isinstance(site.units, int)
    )


def _expand_to_all_units(table: Tensor, resolved_site: ResolvedSite, site: Site) -> Tensor:
    """Expand `table` from the selected heads or neurons to all units, filling with zeros."""
    units = resolved_site.resolve_unit_indices(site)
    if table.ndim == 2 or table.shape[2] == 1:
        return table
    if table.shape[2] != (len(units) if units else resolved_site.unit_count or table.shape[2]):
        raise _make_shape_error(
            table, site, f"which has {len(units or ()) or resolved_site.unit_count} units"
        )
    if units is None:
        return table
    expanded = table.new_zeros(*table.shape[:2], resolved_site.unit_count or 0, *table.shape[3:])
    return expanded.index_copy(2, torch.tensor(units, device=table.device), table)


def _make_shape_error(tensor: Tensor, site: Site, reason: str) -> InputError:
    return InputError(f"A patch of shape {tuple(tensor.shape)} does not fit {site!r}, {reason}.")
