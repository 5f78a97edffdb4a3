"""Estimates the effects of cells to first order, as gradient times activation difference."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hookpatch.engine.executors.base import Executor
from hookpatch.engine.executors.requests import Request
from hookpatch.engine.options import Options
from hookpatch.engine.plan import Cell, Plan
from hookpatch.engine.runner.task import ProgressCallback, Task, TaskOutput
from hookpatch.engine.tasks import gradients
from hookpatch.engine.tasks.result import TaskResult, run_task
from hookpatch.errors import InputError, SiteError
from hookpatch.hooks.basis import DecomposedActivation
from hookpatch.hooks.edits import Edit
from hookpatch.hooks.resolved_sites import ResolvedSite, get_base_sites
from hookpatch.hooks.token_selection import gather_keys
from hookpatch.metrics.scorer import upcast_logits
from hookpatch.utils.transfers import upload_arrays


def estimate_effects(
    plan: Plan, options: Options, steps: int = 1, roots: Sequence[ResolvedSite] = ()
) -> TaskResult:
    """Return a result whose output is the first-order effect of each cell, `[sequence, cell]`.

    Gradients are averaged over `steps` points that interpolate between the target and source
    activations at `roots`.
    """
    gradients.validate_differentiable(plan, steps)
    estimate_microbatch = _Estimator(
        plan.cells, plan.resolved_sites, roots or [plan.resolved_sites[0].base_site], steps
    ).estimate_microbatch
    assert plan.source is not None
    plan_inputs = (
        replace(inputs, recorded_sites=tuple(roots)) for inputs in (plan.target, plan.source)
    )
    task = Task(
        "estimating",
        estimate_microbatch,
        steps,
        steps,
        gradients.MEMORY_DEMAND,
        is_estimate=True,
        shares_passes=False,
    )
    return run_task(
        replace(plan, target=next(plan_inputs), source=next(plan_inputs)), options, task
    )


class _TokenValues(NamedTuple):
    """Values at a subset of a microbatch's tokens, with each token's sequence and position."""

    run: np.ndarray
    pos: np.ndarray
    values: Tensor

    def select_tokens(self, mask: np.ndarray) -> _TokenValues:
        return self if mask.all() else _TokenValues._make(field[mask] for field in self)

    def sum_by_sequence(self, sequence_count: int) -> Tensor:
        """Sum the `[token, unit, key or 1]` CPU values into a `[sequence, unit]` tensor."""
        sums = self.values.new_zeros(sequence_count, self.values.shape[1])
        return sums.index_add_(0, torch.from_numpy(self.run), self.values.sum(2))


class _EditGroup(NamedTuple):
    """The edits, from all cells, that differ only in their units."""

    edit: Edit
    all_unit_cells: list[int]
    """The indices of the cells that edit all units."""
    cells: list[int]
    units: list[int]
    """Cell `cells[i]` edits unit `units[i]`."""


class _Estimator:
    def __init__(
        self,
        cells: Sequence[Cell],
        resolved_sites: list[ResolvedSite],
        roots: Sequence[ResolvedSite],
        steps: int,
    ) -> None:
        self.cell_count = len(cells)
        self.resolved_sites = resolved_sites
        self.roots = roots
        self.steps = steps
        self.edit_groups = _group_edits_by_site(cells)

    def estimate_microbatch(
        self, executor: Executor, items: Sequence[int], advance: ProgressCallback
    ) -> TaskOutput:
        self._validate_microbatch(executor)
        effects = torch.zeros(
            len(executor.microbatch), self.cell_count, dtype=torch.float64, device="cpu"
        )
        by_step = []
        for step in items:
            request = gradients.build_interpolated_request(
                executor, self.roots, gradients.get_interpolation_fractions(self.steps)[step]
            )
            token_gradients = self._compute_gradients(executor, request)
            sums = []
            for resolved_site in self.resolved_sites:
                products = self._compute_products(
                    executor, resolved_site, token_gradients[resolved_site.base_site]
                )
                sums.append(products.sum_by_sequence(len(executor.microbatch)))
                for edit_group in self.edit_groups[resolved_site]:
                    _accumulate_effects(
                        effects,
                        edit_group,
                        _sum_edited_products(executor, edit_group.edit, products),
                    )
            by_step.append(torch.cat(sums, 1))
            advance(1 / self.steps)
        return TaskOutput(torch.stack(by_step, 1), {"found": effects.div_(self.steps)})

    def _validate_microbatch(self, executor: Executor) -> None:
        for resolved_site in get_base_sites(self.resolved_sites):
            if not executor.target_activations[resolved_site].is_floating_point():
                raise SiteError(
                    f"{resolved_site.site!r} holds integers, which have no gradient. "
                    "Patch it exactly, or choose another of a module's tensors with output=."
                )
        if (
            self.steps == 1
            or executor.microbatch.sequences[0] in executor.microbatch.plan.alignments
        ):
            return
        if not executor.has_baseline_logits(
            gradients.build_interpolated_request(executor, self.roots, 1.0),
            executor.plan.all_inputs[1],
        ):
            raise InputError(
                "The two inputs differ in a discrete value, such as a mask or position ids, so "
                "they cannot be interpolated. Use steps=1."
            )

    def _compute_gradients(
        self, executor: Executor, request: Request
    ) -> dict[ResolvedSite, _TokenValues]:
        """Return the metric's gradient at each resolved site, without its basis transform."""
        leaves: gradients.Leaves = {}
        with gradients.open_gradient_pass(executor, request) as (forward_pass, backward):
            for resolved_site in get_base_sites(self.resolved_sites):
                forward_pass.add_hook_fn(
                    resolved_site,
                    functools.partial(gradients.add_gradient_leaf, leaves, resolved_site),
                )
            leaf_gradients = backward(leaves)
        token_gradients = {}
        for (resolved_site, zeros), gradient in zip(leaves.items(), leaf_gradients, strict=True):
            if gradient is None:
                gradients.validate_no_effect(executor, resolved_site)
            values = (zeros.detach() if gradient is None else gradient).flatten(0, 1)
            run, pos = (
                index.copy()
                for index in forward_pass.get_flat_token_indices(
                    executor.target_activations[resolved_site].shape[1]
                )
            )
            token_gradients[resolved_site] = _TokenValues(run, pos, values)
        return token_gradients

    def _compute_products(
        self, executor: Executor, resolved_site: ResolvedSite, token_gradients: _TokenValues
    ) -> _TokenValues:
        """Return gradient times activation difference, as `[token, unit, key or 1]`."""
        tables = (
            executor.target_activations[resolved_site.base_site],
            executor.request_builder.get_source_values(resolved_site.base_site),
        )
        index = upload_arrays(tables[0].device, token_gradients.run, token_gradients.pos)
        target, source = (upcast_logits(table[index]) for table in tables)
        if resolved_site.basis_transform:
            differs = (target != source).flatten(1).any(1).cpu().numpy()
            differs[0] = True  # A basis transform may not accept an empty batch.
            token_gradients = token_gradients.select_tokens(differs)
            products = _compute_basis_products(
                resolved_site, target[differs], source[differs], token_gradients.values
            )
        else:
            # Attention scores contain -inf, whose difference would be NaN.
            products = token_gradients.values * (source - target).where(source != target, 0)
        by_key = any(
            edit_group.edit.keys is not None for edit_group in self.edit_groups[resolved_site]
        )
        shape = len(products), resolved_site.unit_count or 1, target.shape[-1] if by_key else 1
        return token_gradients._replace(values=products.reshape(*shape, -1).sum(-1).float().cpu())


def _compute_basis_products(
    resolved_site: ResolvedSite, target: Tensor, source: Tensor, gradient: Tensor
) -> Tensor:
    """Return gradient times difference for each latent, or for the reconstruction error."""
    basis_transform = resolved_site.basis_transform
    assert basis_transform is not None
    if resolved_site.basis_component == "codes":
        source_latents = basis_transform.compute_component(source, "codes")
        latents, latent_gradients = basis_transform.compute_latent_gradients(
            basis_transform.get_vectors(target), basis_transform.get_vectors(gradient)
        )
        return latent_gradients * (source_latents - latents)
    encoded = DecomposedActivation(basis_transform, target)
    encoded.components |= {
        part: basis_transform.compute_component(source, part) for part in ("error", "context")
    }
    return gradient * (encoded.get_activation() - target)


def _group_edits_by_site(cells: Sequence[Cell]) -> dict[ResolvedSite, list[_EditGroup]]:
    edit_groups: dict[tuple, _EditGroup] = {}
    for i, cell in enumerate(cells):
        for edit in cell.edits:
            key = id(edit.resolved_site), id(edit.positions), id(edit.keys)
            edit_group = edit_groups.get(key) or edit_groups.setdefault(
                key, _EditGroup(edit, [], [], [])
            )
            if edit.units is None:
                edit_group.all_unit_cells.append(i)
            else:
                edit_group.cells.extend([i] * len(edit.units))
                edit_group.units.extend(edit.units)
    by_resolved_site = defaultdict(list)
    for edit_group in edit_groups.values():
        by_resolved_site[edit_group.edit.resolved_site].append(edit_group)
    return by_resolved_site


def _sum_edited_products(executor: Executor, edit: Edit, products: _TokenValues) -> Tensor:
    """Return the `[sequence, unit]` sums of `products` over the positions and keys of `edit`."""
    positions = executor.microbatch.get_edit_positions(executor.plan.target, edit)
    products = products.select_tokens((positions[products.run] == products.pos[:, None]).any(1))
    if edit.keys is not None:
        keys = edit.keys[executor.microbatch.sequences[products.run]]
        products = products._replace(values=gather_keys(products.values[:, None], keys)[:, 0])
    return products.sum_by_sequence(len(executor.microbatch))


def _accumulate_effects(effects: Tensor, edit_group: _EditGroup, by_unit: Tensor) -> None:
    """Add each cell's units of `by_unit` in `edit_group` to the `[sequence, cell]` `effects`."""
    all_unit_cells, cells, units = (
        torch.from_numpy(np.array(indices, dtype=int)) for indices in edit_group[1:]
    )
    totals = by_unit.sum(1, keepdim=True, dtype=effects.dtype)
    effects.index_add_(1, all_unit_cells, totals.expand(-1, len(all_unit_cells)))
    effects.index_add_(1, cells, by_unit[:, units].to(effects))
