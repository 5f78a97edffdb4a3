"""Evaluates node circuits: some heads and MLPs are kept at their positions, and others ablated."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr

from hookpatch.engine import Cell, ValueSource
from hookpatch.errors import InputError, SiteError
from hookpatch.experiment.edit_builder import EditBuilder
from hookpatch.experiment.experiment import Experiment
from hookpatch.hooks.edits import Edit, TableLookup
from hookpatch.hooks.paths import parse_site
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.hooks.sites import Site
from hookpatch.inputs.encoder import Inputs
from hookpatch.inputs.examples import group_indices
from hookpatch.inputs.positions import positions_to_mask
from hookpatch.methods.sweeps.means import (
    MeanRequest,
    compute_means,
    encode_reference,
    get_all_positions,
)
from hookpatch.results.faithfulness import Faithfulness
from hookpatch.utils.text import format_count

type AblationFunction = Callable[[ResolvedSite], Sequence[tuple[Any, np.ndarray]]]
"""Returns a site's ablation values, each with a `[sequence, 1]` mask of where it applies."""


def evaluate_nodes(
    experiment: Experiment, nodes: list[Site | str], fill: str, reference: Inputs | None
) -> Faithfulness:
    edit_builder = experiment.edit_builder
    sites = [_parse_node(node, edit_builder) for node in nodes]
    mixing_kinds = [kind for kind in edit_builder.structure.component_kinds if kind != "mlp_out"]
    kinds = dict.fromkeys([*mixing_kinds, *(site.kind for site in sites)])
    resolved_sites = [
        resolved_site for kind in kinds for resolved_site in edit_builder.resolve_site(Site(kind))
    ]
    ablation_fn = (
        get_corrupted_values
        if fill == "corrupted"
        else _build_mean_ablation(experiment, resolved_sites, reference)
    )
    scores = experiment.run_cells(
        [
            build_complement_ablation(edit_builder, kept_sites, resolved_sites, ablation_fn)
            for kept_sites in (sites, [])
        ]
    )
    size = sum(
        int(mask.any((1, 2)).sum())
        for mask in _build_keep_masks(edit_builder, sites, resolved_sites).values()
    )
    circuit, clean, empty_scores = (
        xr.DataArray(column, {"example": experiment.examples})
        for column in (scores.patched[:, 0], scores.clean, scores.patched[:, 1])
    )
    circuit = circuit.assign_coords(size=size)
    warnings = [*scores.warnings]
    if fill == "mean" and reference is None:
        warnings += _get_singleton_mean_warnings(
            experiment.model.get_sequence_lengths(edit_builder.target)
        )
    return Faithfulness(
        experiment.scorer.name, circuit, clean, empty_scores, None, warnings, "node"
    )


def _get_singleton_mean_warnings(lengths: np.ndarray) -> list[str]:
    _, counts = np.unique(lengths, return_counts=True)
    if not (singleton_count := int((counts == 1).sum())):
        return []
    return [
        f"For {format_count(singleton_count, 'example')}, no other prompt has the same length, so "
        "the mean is just the corrupted run. Use more pairs of each template, or give reference=."
    ]


def get_corrupted_values(resolved_site: ResolvedSite) -> list[tuple[Any, np.ndarray]]:
    return [(ValueSource.SOURCE_BASELINE, np.ones((1, 1), dtype=bool))]


def build_complement_ablation(
    edit_builder: EditBuilder,
    sites: Sequence[Site],
    resolved_sites: list[ResolvedSite],
    fill: AblationFunction,
) -> Cell:
    """Return a cell that ablates `resolved_sites` at every token, except where `sites` select."""
    positions = np.arange(edit_builder.lengths.max())
    edits = []
    for resolved_site, keep_mask in _build_keep_masks(edit_builder, sites, resolved_sites).items():
        for units in group_indices(mask.tobytes() for mask in keep_mask):
            is_ablated = ~keep_mask[units[0]] & (positions < edit_builder.lengths[:, None])
            edited_units = None if len(units) == len(keep_mask) else tuple(units)
            edits += [
                Edit(
                    resolved_site,
                    value,
                    edited_units,
                    np.where(is_ablated & sequence_mask, positions, -1),
                )
                for value, sequence_mask in fill(resolved_site)
                if (is_ablated & sequence_mask).any()
            ]
    return Cell(tuple(edits))


def _parse_node(node: Any, edit_builder: EditBuilder) -> Site:
    if not isinstance(node, Site | str):
        raise InputError(f"A circuit is either edges or sites, and {node!r} is in a list of sites.")
    site = parse_site(node, edit_builder.structure.modules)
    if site.kind not in ("head", "mixer_out", "mlp_out") or site.basis is not None:
        raise SiteError(
            "A node is a head, a token mixer or an MLP, such as 'attn_L9_H9' or 'mlp_L0', and not "
            f"{site!r}. For one edge, give a list with one tuple."
        )
    return site


def _build_keep_masks(
    edit_builder: EditBuilder, sites: Sequence[Site], resolved_sites: list[ResolvedSite]
) -> dict[ResolvedSite, np.ndarray]:
    """Return a `[unit, sequence, pos]` mask of the kept activations at each resolved site.

    A site without `pos` is also kept at the tokens of a multi-token answer.
    """
    shape = len(edit_builder.example_indices), edit_builder.lengths.max()
    keep_masks = {
        resolved_site: np.zeros((resolved_site.unit_count or 1, *shape), dtype=bool)
        for resolved_site in resolved_sites
    }
    for edit in itertools.chain(*(edit_builder.build_edits(site, None) for site in sites)):
        mask = True if edit.positions is None else positions_to_mask(edit.positions, shape[1])
        keep_masks[edit.resolved_site][slice(None) if edit.units is None else list(edit.units)] |= (
            mask
        )
    return keep_masks


def _build_mean_ablation(
    experiment: Experiment, resolved_sites: list[ResolvedSite], reference_inputs: Inputs | None
) -> AblationFunction:
    """Compute per-position means over prompts of equal length, which approximate a template."""
    edit_builder = experiment.edit_builder
    model = experiment.model
    if (
        reference_inputs is None
        and (edit_builder.prompt_lengths != experiment.edit_builders[1].prompt_lengths).any()
    ):
        raise InputError(
            "Some pairs differ in length, so their corrupted prompts have no mean that fits the "
            "clean ones token by token. Give reference=, with prompts of the clean ones' lengths."
        )
    examples = (
        experiment.edit_builders[1].target
        if reference_inputs is None
        else encode_reference(model, reference_inputs)
    )
    reference = EditBuilder(model, examples)
    source_positions, target_positions = (
        get_all_positions(builder, resolved_sites[0]) for builder in (reference, edit_builder)
    )
    groups = list(_group_by_length(reference.prompt_lengths, edit_builder.prompt_lengths))
    requests = [
        MeanRequest(
            resolved_site,
            np.where(reference_mask, source_positions, -1),
            np.where(sequence_mask, target_positions, -1),
        )
        for resolved_site in resolved_sites
        for reference_mask, sequence_mask in groups
    ]
    # The tokens of a multi-token answer use the mean at the prompt's last position.
    slots = np.minimum(
        np.arange(edit_builder.lengths.max()), edit_builder.prompt_lengths[:, None] - 1
    )
    mean_lookups = iter(compute_means(reference, requests, experiment.options))
    by_resolved_site = {
        resolved_site: [
            (_replace_slots(next(mean_lookups), slots), sequence_mask)
            for _, sequence_mask in groups
        ]
        for resolved_site in resolved_sites
    }
    return by_resolved_site.__getitem__


def _group_by_length(
    reference_lengths: np.ndarray, target_lengths: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each target length, yield masks of the reference prompts and target sequences of it."""
    for length in np.unique(target_lengths):
        if length not in reference_lengths:
            raise InputError(
                f"The mean for a prompt of {length} tokens is over those of that length, and the "
                "reference has none. Make it from the same templates."
            )
        yield (reference_lengths == length)[:, None], (target_lengths == length)[:, None]


def _replace_slots(mean: TableLookup, slots: np.ndarray) -> TableLookup:
    return TableLookup(mean.table, slots=slots)
