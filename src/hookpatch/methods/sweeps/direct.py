"""Direct logit attribution: the direct contribution of each head, MLP or neuron to the logits."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hookpatch.adapters.derived import get_effective_weight
from hookpatch.adapters.ends import get_lens_unsupported_reason, unembed_states
from hookpatch.adapters.linear_ending import compute_readout_direction
from hookpatch.adapters.site_kinds import SiteResolver
from hookpatch.adapters.structure import ModelStructure
from hookpatch.adapters.tolerance import is_within_tolerance
from hookpatch.engine import Executor, Options, ProgressCallback, Task, TaskOutput, run_task
from hookpatch.errors import InputError, SiteError
from hookpatch.experiment.experiment import Experiment
from hookpatch.experiment.preparing import prepare_experiment
from hookpatch.hooks.edits import Edit
from hookpatch.hooks.paths import parse_site
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.hooks.sites import BRANCH_KINDS, STREAM_KINDS, LayerSelection, Site
from hookpatch.hooks.undo_log import restore_state_on_error
from hookpatch.inputs.encoder import Inputs
from hookpatch.methods.sweeps.changing import ZERO
from hookpatch.methods.sweeps.grid import Axes, Grid, Sites
from hookpatch.methods.sweeps.labelling import build_sweep_result
from hookpatch.metrics.builtin import MetricLike
from hookpatch.model import ModelLike
from hookpatch.results.sweep import SweepResult

_BRANCH_KIND_BY_COMPONENT = {"head": "attn_out", "neuron": "mlp_out"}
_WRITER_KINDS = (*_BRANCH_KIND_BY_COMPONENT, *BRANCH_KINDS)
_DEFAULT_AXES: dict[str, Axes] = {
    "neuron": ("layer", "neuron"),
    **dict.fromkeys(BRANCH_KINDS, "layer"),
}
_MAX_LINEARITY_ERROR = 1e-4
type ActivationReader = Callable[[ResolvedSite], Tensor]


@restore_state_on_error
def logit_attribution(
    model: ModelLike,
    inputs: Inputs,
    metric: MetricLike = None,
    *,
    site: Sites = None,
    by: Axes = None,
    layers: LayerSelection = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> SweepResult:
    """Decompose a logit, or a logit difference, into the direct contribution of each writer.

    Each writer's output goes through the final norm, with its scale frozen, and the unembedding.
    Indirect effects through later layers are not counted. This takes one forward pass.

    Args:
        metric: `logit` or `logit_diff`, with one answer for each example.
        site: "head", "attn_out", "mixer_out", "mlp_out" or "neuron", a `Site` of one of these
            kinds, or a list of cells. By default every head, token mixer and MLP. A residual stream
            site with a basis is also accepted, and has one term for each active feature.
        by, layers, batch_size, progress: As in `patch_sweep`, but there is no position axis.

    Returns:
        A `SweepResult`. For each example, the `.effect` values and `.rest` sum to `.clean`. `.rest`
        covers embeddings, biases and the writers that were not selected. A cell that is contained
        in another, as a head is in its `attn_out`, is counted once. If the model softcaps its
        logits, all three attributes refer to the logits before the softcap.

    Example:
        >>> prompt = "When John and Mary went to the shops, John gave the bag to"
        >>> direct = hp.logit_attribution("gpt2", prompt, hp.logit_diff(" Mary", " John"))
        >>> direct.top(3)["name"].tolist()
        ['attn_L9_H9', 'attn_L9_H6', 'attn_L10_H7']
    """
    experiment = prepare_experiment(model, inputs, metric, Options(batch_size, progress))
    return compute_direct_effects(experiment, site, by, layers).emit_warnings()


def compute_direct_effects(
    experiment: Experiment, site: Sites, by: Axes, layers: LayerSelection
) -> SweepResult:
    """Implement `logit_attribution` for an `experiment` that has only clean inputs."""
    if not experiment.scorer.is_linear:
        raise InputError(
            f"{experiment.scorer.name} is not linear in the logits, so it cannot be decomposed "
            "into additive terms. Use hp.logit or hp.logit_diff, with one answer for each example "
            "and not a set."
        )
    if reason := get_lens_unsupported_reason(experiment.edit_builder.structure):
        raise _build_unsupported_error(experiment.edit_builder.structure, reason)
    grid = _build_grid(experiment, site, by, layers)
    return _build_result(grid, _LogitDecomposer(experiment, grid.get_units_by_resolved_site()))


def _build_unsupported_error(structure: ModelStructure, reason: object) -> SiteError:
    return SiteError(f"Logit attribution is refused on this {structure.display_name}: {reason}.")


def _build_grid(experiment: Experiment, site: Sites, by: Axes, layers: LayerSelection) -> Grid:
    if site is None:
        site = _list_components(experiment, layers)
        layers = None
    elif isinstance(site, Site | str):
        site = parse_site(site, experiment.edit_builder.structure.modules)
        if by is None and site.basis is None:
            by = _DEFAULT_AXES.get(str(site.kind))
        elif by is None and isinstance(site.feature, int | str):
            by = "layer"
    grid = Grid(experiment, site, by, layers)
    for _, member_site in grid.members:
        kinds = _WRITER_KINDS if member_site.basis is None else (*_WRITER_KINDS, *STREAM_KINDS)
        if member_site.kind not in kinds or member_site.pos is not None or "pos" in grid.by:
            raise InputError(
                f"Direct effects are those of {', '.join(_WRITER_KINDS)}, at the token that the "
                f"metric reads. So neither {member_site!r} nor an axis of positions has any."
            )
    for name, members in grid.rows.items():
        if _has_overlap([resolved_site for resolved_site, _ in members]):
            cell_description = "A cell of several layers" if name is None else f"The cell {name}"
            raise InputError(
                f"{cell_description} holds a branch or a stream, and a part of it, which would "
                "count twice."
            )
    readout_positions = experiment.plan_inputs[0].readout_positions
    grid.drop_unchanged_features(
        [
            Edit(resolved_site, ZERO, None, readout_positions)
            for resolved_site in grid.get_units_by_resolved_site()
        ]
    )
    return grid


def _is_container_of(outer: ResolvedSite, inner: ResolvedSite) -> bool:
    """Whether `inner` is a component, or another representation, of the activation at `outer`."""
    if (outer.base_site, outer.basis_transform) == (inner.base_site, inner.basis_transform):
        return False
    if outer.site.kind in STREAM_KINDS:  # The residual stream includes all earlier writes.
        return inner.trace_order <= outer.trace_order
    kinds = inner.site.kind, _BRANCH_KIND_BY_COMPONENT.get(str(inner.site.kind))
    return outer.site.layer == inner.site.layer and outer.site.kind in kinds


def _has_overlap(resolved_sites: list[ResolvedSite]) -> bool:
    return any(
        _is_container_of(*pair) for pair in itertools.permutations(dict.fromkeys(resolved_sites), 2)
    )


def _find_outermost(grid: Grid) -> list[ResolvedSite] | None:
    """Return the resolved sites that no other contains, or None if some partially overlap."""
    features_by_site: dict[ResolvedSite, set] = defaultdict(set)
    for resolved_site, site in grid.members:
        features_by_site[resolved_site].add(site.feature)

    def is_covered_by_outer(outer: ResolvedSite, inner: ResolvedSite) -> bool:
        is_same_span = (outer.basis_transform, features_by_site[outer]) == (
            inner.basis_transform,
            features_by_site[inner],
        )
        if outer.basis_transform is None:
            return _is_container_of(outer, inner) and outer.site.kind in BRANCH_KINDS
        return _is_container_of(outer, inner) and is_same_span and inner.site.kind in STREAM_KINDS

    outermost: list[ResolvedSite] = []
    for resolved_site in sorted(
        features_by_site,
        key=lambda resolved_site: (
            -resolved_site.trace_order,
            resolved_site.basis_transform is not None,
        ),
    ):
        if not any(is_covered_by_outer(outer, resolved_site) for outer in outermost):
            outermost.append(resolved_site)
    return None if _has_overlap(outermost) else outermost


def _list_components(experiment: Experiment, layers: LayerSelection) -> list[Site]:
    """Return every component of `layers`. In a hybrid model, a layer may lack any of the kinds."""
    edit_builder = experiment.edit_builder
    selected_layers = {
        resolved_site.site.layer
        for resolved_site in edit_builder.resolve_site_in_layers(Site("resid_pre"), layers)
    }
    resolved_sites = [
        resolved_site
        for kind in edit_builder.structure.component_kinds
        for resolved_site in edit_builder.resolve_site(Site(kind))
    ]
    return [
        replace(resolved_site.site, head=head)
        for resolved_site in sorted(
            resolved_sites, key=lambda resolved_site: resolved_site.site.layer or 0
        )
        for head in (range(resolved_site.unit_count) if resolved_site.unit_count else [None])
        if resolved_site.site.layer in selected_layers
    ]


class _LogitDecomposer:
    """Computes the direct-effect terms of resolved sites from the baseline pass."""

    def __init__(self, experiment: Experiment, units: dict[ResolvedSite, list[int]]) -> None:
        self.structure: ModelStructure = experiment.edit_builder.structure
        kinds = [
            _BRANCH_KIND_BY_COMPONENT.get(kind, kind) for kind in self.structure.component_kinds
        ]
        self.structure.validate_site_kinds(
            [Site(kind) for kind in ("resid_pre", "resid_post", *kinds)]
        )
        [self.first_residual_site], [self.final_residual_site] = map(
            self.structure.resolve_site, (Site("resid_pre", 0), Site("resid_post", -1))
        )
        self.branches = [
            resolved_site
            for kind in kinds
            for resolved_site in self.structure.resolve_site(Site(kind))
        ]
        outputs = zip(
            self.structure.get_blocks(),
            self.structure.resolve_site(Site("resid_post")),
            strict=True,
        )
        self.scaled_outputs = [
            resolved_site for block, resolved_site in outputs if not block.is_purely_additive
        ]
        """The outputs of blocks that rescale the residual stream, as in Gemma 4."""
        self.units = units
        self._edited_sites = {
            edit.resolved_site.base_site for edit in experiment.plan_inputs[0].persistent_edits
        }

    @property
    def recorded_sites(self) -> tuple[ResolvedSite, ...]:
        resolved_sites = [
            self.first_residual_site,
            *self.branches,
            *self.scaled_outputs,
            self.final_residual_site,
            *self.units,
        ]
        return tuple(dict.fromkeys(resolved_sites))

    def run_microbatch(
        self, executor: Executor, items: Sequence[int], advance: ProgressCallback
    ) -> TaskOutput:
        """Compute `[run, k]` values: the score, a pre-softcap flag, then each site's terms."""
        try:
            return TaskOutput(by_sequence={"found": self._decompose_score(executor)})
        except SiteError as reason:
            raise _build_unsupported_error(self.structure, reason) from None

    def _decompose_score(self, executor: Executor) -> Tensor:
        target_inputs = executor.plan.target
        rows = np.arange(len(executor.microbatch))
        readout_positions = executor.microbatch.get_readout_positions(target_inputs)[:, 0]
        read_activation = functools.cache(
            lambda resolved_site: executor.target_activations[resolved_site][
                rows, readout_positions
            ]
        )
        final_residual = read_activation(self.final_residual_site)
        tolerance = self.structure.tolerance
        total, scales = self._reconstruct_final_residual(read_activation, final_residual)
        if not is_within_tolerance(total, final_residual, tolerance):
            raise SiteError(
                "its stream is not the plain sum of its input and its branches. A post-norm or an "
                "edit of the stream does that"
            )
        if not is_within_tolerance(
            unembed_states(self.structure, final_residual),
            executor.readouts[target_inputs].first_logits,
            tolerance,
        ):
            raise SiteError("an edit after its last block changes the logits")
        score_fn = functools.partial(executor.score_tokens, target_inputs, rows, 0 * rows)
        logit_directions, scores, is_before_softcap = compute_readout_direction(
            self.structure, final_residual, score_fn
        )
        columns = [scores[:, None], torch.full_like(scores[:, None], is_before_softcap)]
        for resolved_site, units in self.units.items():
            later_scales = (
                scale
                for output, scale in scales.items()
                if output.trace_order > resolved_site.trace_order
            )
            columns.append(
                self._compute_terms(
                    resolved_site, read_activation, math.prod(later_scales, start=logit_directions)
                )[:, units]
            )
        return torch.cat([column.to(scores) for column in columns], 1)

    def _reconstruct_final_residual(
        self, read_activation: ActivationReader, template: Tensor
    ) -> tuple[Tensor, dict[ResolvedSite, Tensor]]:
        """Return the final residual as a sum of writers, and each block's `[run, 1]` scale."""
        total = read_activation(self.first_residual_site).to(template)
        scales = {}
        for resolved_site in sorted(
            [*self.branches, *self.scaled_outputs],
            key=lambda resolved_site: resolved_site.trace_order,
        ):
            value = read_activation(resolved_site).to(template)
            if resolved_site in self.scaled_outputs:
                scales[resolved_site] = ((value * total).sum(-1) / total.square().sum(-1))[:, None]
                total = total * scales[resolved_site]
            else:
                total = total + value
        return total, scales

    def _compute_terms(
        self,
        resolved_site: ResolvedSite,
        read_activation: ActivationReader,
        logit_directions: Tensor,
    ) -> Tensor:
        """Return each unit's contribution to the score, with shape `[run, unit]`."""
        values = read_activation(resolved_site.base_site)
        weights = (
            self._compute_logit_coefficients(
                resolved_site.base_site, read_activation, logit_directions
            )
            .to(values)
            .reshape(values.shape)
        )
        if resolved_site.basis_transform:
            values, weights = _transform_to_basis(resolved_site, values, weights)
        return (values * weights).reshape(len(values), resolved_site.unit_count or 1, -1).sum(-1)

    def _compute_logit_coefficients(
        self,
        resolved_site: ResolvedSite,
        read_activation: ActivationReader,
        logit_directions: Tensor,
    ) -> Tensor:
        """Return the weight of each element of the activation at `resolved_site` in the score."""
        if resolved_site.site.kind not in _BRANCH_KIND_BY_COMPONENT:
            return logit_directions
        [branch_site] = self.structure.resolve_site(
            Site(_BRANCH_KIND_BY_COMPONENT[str(resolved_site.site.kind)], resolved_site.site.layer)
        )
        projection, is_rescaled = SiteResolver(
            self.structure.get_blocks()[resolved_site.block or 0], resolved_site.site
        ).get_writer_projection()
        inputs = read_activation(resolved_site).flatten(1)
        projected = projection.forward(inputs[None])[0]
        branch_output = read_activation(branch_site)
        if is_rescaled and branch_site not in self._edited_sites:
            # Freeze the branch's scale at its value in this run, as for the final norm.
            logit_directions = (
                logit_directions.to(branch_output)
                * branch_output
                / projected.where(projected != 0, 1)
            )
        elif not is_within_tolerance(projected, branch_output, self.structure.tolerance):
            raise SiteError(
                f"what {resolved_site.site.name} adds to the stream is modified before the addition"
            )
        return logit_directions.to(inputs) @ get_effective_weight(projection, inputs).T


def _transform_to_basis(
    resolved_site: ResolvedSite, values: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the latents (or the reconstruction error) of `values`, and their score weights."""
    basis_transform = resolved_site.basis_transform
    assert basis_transform is not None
    x = basis_transform.get_vectors(values)
    weights = basis_transform.get_vectors(weights)
    if resolved_site.basis_component == "error":
        return basis_transform.compute_component(values, "error"), weights
    latents, latent_weights = basis_transform.compute_latent_gradients(x, weights)
    decoded_terms, constant_terms = (
        basis_transform.decode_with_context(x, decoder_input) * weights
        for decoder_input in (latents, 0 * latents)
    )
    linearity_error = (decoded_terms - constant_terms).sum(1) - (latents * latent_weights).sum(1)
    if (
        linearity_error.abs()
        > _MAX_LINEARITY_ERROR * (decoded_terms.abs() + constant_terms.abs()).sum(1)
    ).any():
        raise SiteError(
            f"the basis of {resolved_site.site!r} does not decode to a sum of its features"
        )
    return latents, latent_weights


def _build_result(grid: Grid, decomposer: _LogitDecomposer) -> SweepResult:
    experiment = grid.experiment
    experiment = replace(
        experiment,
        plan_inputs=(replace(experiment.plan_inputs[0], recorded_sites=decomposer.recorded_sites),),
    )
    scores = experiment.collect_scores(
        run_task(
            experiment.build_plan(),
            experiment.options,
            Task("attributing", decomposer.run_microbatch),
        )
    )
    clean, is_before_softcap, terms = np.split(scores.patched, [1, 2], axis=1)
    end_offsets = np.cumsum(list(map(len, decomposer.units.values())))
    by_resolved_site = dict(
        zip(decomposer.units, np.split(terms, end_offsets[:-1], axis=1), strict=True)
    )
    scores = replace(
        scores, patched=clean + grid.sum_terms_by_cell(by_resolved_site), clean=clean[:, 0]
    )
    method = "direct effects before the softcap" if is_before_softcap.any() else "direct effects"
    result = build_sweep_result(grid, scores, method)
    outermost = _find_outermost(grid)
    result.about = replace(result.about, is_direct=True, has_partial_overlap=outermost is None)
    if outermost is not None:
        explained = sum(by_resolved_site[resolved_site].sum(1) for resolved_site in outermost)
        result.stored_rest = result.clean - explained
    return result
