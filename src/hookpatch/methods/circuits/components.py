"""`find_circuit` finds the heads and MLPs that cause a behaviour, links them and validates them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from hookpatch.engine import (
    Cell,
    ExecutorName,
    Options,
    ValueSource,
)
from hookpatch.errors import InputError, SiteError, validate_minimum, warn
from hookpatch.experiment.edit_builder import EditBuilder
from hookpatch.experiment.experiment import Experiment
from hookpatch.experiment.preparing import prepare_paired_experiment
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.hooks.sites import Site
from hookpatch.hooks.undo_log import restore_state_on_error
from hookpatch.inputs.encoder import Inputs
from hookpatch.inputs.pairing import Align
from hookpatch.methods.circuits.nodes import build_complement_ablation, get_corrupted_values
from hookpatch.methods.lenses.attention import read_attention
from hookpatch.methods.sweeps.direct import compute_direct_effects
from hookpatch.methods.sweeps.grid import Grid
from hookpatch.methods.sweeps.labelling import build_sweep_result
from hookpatch.methods.sweeps.means import MeanRequest, compute_means, get_all_positions
from hookpatch.methods.sweeps.paths import LOGITS, PathCellBuilder
from hookpatch.metrics.builtin import MetricLike
from hookpatch.model import ModelLike
from hookpatch.results.attention import AttentionResult, select_page_examples
from hookpatch.results.circuit import EDGE_COLUMNS, Circuit
from hookpatch.results.recovery import compute_recovery
from hookpatch.utils.files import PathLike

_VALIDATION_SIZES = (1, 3, 5, 10, 15)


@restore_state_on_error
def find_circuit(
    model: ModelLike,
    clean: Inputs,
    corrupted: Inputs | None = None,
    metric: MetricLike = None,
    *,
    top_k: int = 20,
    edge_threshold: float = 0.05,
    random_sets: int = 3,
    seed: int = 0,
    align: Align = None,
    batch_size: int | None = None,
    progress: bool | None = None,
    rung: ExecutorName | None = None,
    checkpoint: PathLike | None = None,
    distributed: bool = False,
) -> Circuit:
    """Score every head and MLP exactly, then connect and validate the strongest.

    In a hybrid model, each layer's other token mixer is a component too, named like `mixer_L0`.

    Args:
        top_k: The number of components to keep, ranked by mean absolute effect.
        edge_threshold: The minimum mean absolute direct effect of an edge, in the metric's units.
        random_sets: The number of random control sets for each test, sampled with `seed`.
        align, batch_size, progress, rung, checkpoint, distributed: As in `patch_sweep`.

    Returns:
        A `Circuit`.

    Example:
        >>> model, pairs = hp.wrap("gpt2"), hp.read_pairs()[:4]
        >>> hp.find_circuit(model, pairs, top_k=3, random_sets=1).nodes
        ['mlp_L0', 'attn_L10_H7', 'attn_L5_H5']
    """
    validate_minimum("seed", seed, 0, maximum=None)
    validate_minimum("top_k", top_k, 1, maximum=None)
    validate_minimum("random_sets", random_sets, 1, maximum=1000)
    if not 0 <= edge_threshold < np.inf:
        raise InputError(f"edge_threshold={edge_threshold!r} must be a number, 0 or more.")
    options = Options(batch_size, progress, rung, checkpoint, distributed)
    experiment = prepare_paired_experiment(
        model, clean, corrupted, metric, "denoise", align, options
    )
    components = _list_components(experiment)
    grid = Grid(experiment, list(components.values()))
    scores = build_sweep_result(grid, experiment.run_cells(grid.build_cells()), "denoise")
    top_names = scores.top(top_k)["name"].tolist()
    if not top_names:
        raise InputError(" ".join(scores.notes))
    edges = _compute_edge_effects(
        experiment, [site for name, site in components.items() if name in top_names]
    )
    is_finite = np.isfinite(edges["weight"])
    edges = edges[is_finite & (edges["weight"] >= edge_threshold) & (edges["weight"] > 0)]
    validation = _run_validation_tests(experiment, components, top_names, random_sets, seed)
    config = {"top_k": int(top_k), "edge_threshold": float(edge_threshold)}
    config |= {"random_sets": int(random_sets), "seed": int(seed)}
    config["undefined_edges"] = int((~is_finite).sum())
    diagnostics = (
        _compute_direct_effects(experiment, components),
        _read_attention_patterns(experiment, components),
    )
    circuit = Circuit(scores, edges.reset_index(drop=True), validation, config, {}, *diagnostics)
    for note in scores.notes:
        warn(note)
    return circuit


def _list_components(experiment: Experiment) -> dict[str, Site]:
    """Return every head, token mixer and MLP by name, in execution order."""
    edit_builder = experiment.edit_builder
    kinds = [Site(kind) for kind in edit_builder.structure.component_kinds]
    edit_builder.structure.validate_site_kinds(kinds)
    resolved_sites = sorted(
        (resolved_site for kind in kinds for resolved_site in edit_builder.resolve_site(kind)),
        key=lambda p: p.trace_order,
    )
    sites = [
        Site(resolved_site.site.kind, resolved_site.site.layer, head=head)
        for resolved_site in resolved_sites
        for head in (range(resolved_site.unit_count) if resolved_site.unit_count else [None])
    ]
    return {site.name: site for site in sites}


def _compute_direct_effects(
    experiment: Experiment, components: dict[str, Site]
) -> xr.DataArray | None:
    """Return each component's direct effect, or None if the metric or model does not support it."""
    with suppress(InputError, SiteError):
        return compute_direct_effects(
            experiment.drop_corrupted_inputs(), list(components.values()), None, None
        ).effect
    return None


def _read_attention_patterns(
    experiment: Experiment, components: dict[str, Site]
) -> AttentionResult | None:
    """Return the attention patterns for the HTML page, or None if they are unavailable."""
    edit_builder = EditBuilder(experiment.model, experiment.edit_builder.clean)
    head_count = sum(site.kind == "head" for site in components.values())
    with suppress(InputError, SiteError):
        examples = select_page_examples(edit_builder.lengths, head_count)
        if count := sum(index == example for index, example in enumerate(examples)):
            return read_attention(
                edit_builder, None, experiment.options.derive_preliminary_options(), count
            )
    return None


def _compute_edge_effects(experiment: Experiment, nodes: Sequence[Site]) -> pd.DataFrame:
    """Return the direct effect of each node on each later one, and on the logits."""
    paths = PathCellBuilder(experiment, mlps="freeze")
    cells = []
    endpoints = []
    receiver_edits = paths.build_receiver_edits(list(nodes))
    for i, sender in enumerate(nodes):
        first_pass_edits = paths.build_first_pass_edits(
            experiment.edit_builder.build_edits(sender, ValueSource.SOURCE_BASELINE), receiver_edits
        )
        for receiver in nodes[i + 1 :]:
            if (receiver.kind, receiver.layer) != (sender.kind, sender.layer):
                cells.append(Cell(paths.build_receiver_edits(receiver), first_pass_edits))
                endpoints.append((sender.name, receiver.name))
        cells.append(
            Cell(
                paths.build_first_pass_edits(
                    experiment.edit_builder.build_edits(sender, ValueSource.SOURCE_BASELINE), ()
                )
            )
        )
        endpoints.append((sender.name, LOGITS))
    scores = experiment.run_cells(cells)
    effects = scores.patched - scores.corrupted[:, None]  # type: ignore[index]
    rows = zip(*zip(*endpoints, strict=True), abs(effects).mean(0), effects.mean(0), strict=True)
    return pd.DataFrame(rows, columns=EDGE_COLUMNS).sort_values(
        "weight", ascending=False, kind="stable"
    )


def _run_validation_tests(
    experiment: Experiment,
    components: dict[str, Site],
    top_names: list[str],
    random_sets: int,
    seed: int,
) -> pd.DataFrame:
    """Test the top k components and random sets of k: in isolation, restored, and ablated."""
    sizes = sorted({k for k in (*_VALIDATION_SIZES, len(top_names)) if k <= len(top_names)})
    rng = np.random.default_rng(seed)
    orders: list[Any] = [
        top_names,
        *(rng.permutation(list(components)) for _ in range(random_sets)),
    ]
    component_sets = [[components[name] for name in order[:k]] for k in sizes for order in orders]

    def build_cells(get_value: Callable[[ResolvedSite], Any]) -> list[Cell]:
        edits = (
            [edit for site in sites for edit in edit_builder.build_edits(site, None)]
            for sites in component_sets
        )
        return [
            Cell(tuple(edit._replace(value=get_value(edit.resolved_site)) for edit in set_edits))
            for set_edits in edits
        ]

    edit_builder = experiment.edit_builder
    restored = experiment.run_cells(build_cells(lambda resolved_site: ValueSource.SOURCE_BASELINE))
    baselines = restored.clean, restored.corrupted
    effects = restored.patched.T - baselines[1]
    gaps = baselines[0] - baselines[1]
    values = {
        "faithfulness": _compute_isolated_recovery(
            replace(experiment, direction="noise"), components, component_sets
        ),
        "recovery": compute_recovery(effects.mean(1), gaps.mean(), *baselines),
        "mean_recovery": compute_recovery(effects, gaps, *baselines).mean(1),
    }
    experiment = replace(experiment, direction="noise")
    fills = _build_ablation_functions(
        experiment,
        [
            resolved_site
            for sites in component_sets
            for s in sites
            for resolved_site in edit_builder.resolve_site(s)
        ],
    )
    ablated = experiment.run_cells([cell for fill in fills.values() for cell in build_cells(fill)])
    by_fill = dict(zip(fills, ablated.patched.mean(0).reshape(len(fills), -1), strict=True))
    for fill in ("zero", "mean", "corrupted"):
        values[f"{fill}_ablated"] = by_fill.get(fill, np.full(len(component_sets), np.nan))
    columns: dict[str, np.ndarray] = {}
    for name, by_set in values.items():
        table = by_set.reshape(len(sizes), -1)
        columns |= {name: table[:, 0], f"random_{name}": table[:, 1:].mean(1)}
    return pd.DataFrame(columns, pd.Index(sizes, name="k"))


def _compute_isolated_recovery(
    experiment: Experiment, components: dict[str, Site], component_sets: list
) -> np.ndarray:
    """Return the recovery of each component set when all other heads and MLPs are ablated."""
    edit_builder = experiment.edit_builder
    resolved_sites = list(
        dict.fromkeys(
            resolved_site
            for site in components.values()
            for resolved_site in edit_builder.resolve_site(site)
        )
    )
    sets_and_empty: list = [*component_sets, []]
    scores = experiment.run_cells(
        [
            build_complement_ablation(
                edit_builder, kept_sites, resolved_sites, get_corrupted_values
            )
            for kept_sites in sets_and_empty
        ]
    )
    set_scores = scores.patched.T[:-1]
    empty_scores = scores.patched.T[-1]
    return compute_recovery(
        (set_scores - empty_scores).mean(1),
        (scores.clean - empty_scores).mean(),
        scores.clean,
        empty_scores,
    )


def _build_ablation_functions(
    experiment: Experiment, resolved_sites: list[ResolvedSite]
) -> dict[str, Callable[[ResolvedSite], Any]]:
    """Return, for each ablation type, a function from a resolved site to its replacement value."""
    edit_builder = experiment.edit_builder
    zeros = {
        resolved_site: edit_builder.build_value(0, resolved_site.site, resolved_site)
        for resolved_site in resolved_sites
    }
    fills: dict[str, Callable] = {
        "zero": zeros.__getitem__,
        "corrupted": lambda resolved_site: ValueSource.SOURCE_BASELINE,
    }
    if len(experiment.examples) > 1:  # Mean ablation over a single example has no effect.
        reference = EditBuilder(edit_builder.model, edit_builder.clean)
        resolved_sites = list(dict.fromkeys(resolved_sites))
        requests = [
            MeanRequest(p, get_all_positions(reference, p), get_all_positions(edit_builder, p))
            for p in resolved_sites
        ]
        by_resolved_site = dict(
            zip(resolved_sites, compute_means(reference, requests, experiment.options), strict=True)
        )
        fills["mean"] = by_resolved_site.__getitem__
    return fills
