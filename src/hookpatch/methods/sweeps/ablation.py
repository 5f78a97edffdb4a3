"""Ablation sweeps, which replace activations with zeros, means, resampled or given values."""

import bisect
import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

import numpy as np

from hookpatch.engine import (
    ExecutorName,
    Options,
    compute_digest,
)
from hookpatch.errors import InputError, SiteError, validate_choice, validate_minimum
from hookpatch.experiment.edit_builder import EditBuilder
from hookpatch.experiment.experiment import Experiment
from hookpatch.experiment.preparing import prepare_experiment
from hookpatch.hooks.edits import EditValue, Patch, validate_patch
from hookpatch.hooks.sites import LayerSelection, Stack
from hookpatch.hooks.undo_log import restore_state_on_error
from hookpatch.inputs.columns import build_columns
from hookpatch.inputs.encoder import Inputs
from hookpatch.inputs.examples import Examples, ExampleTensors, group_indices
from hookpatch.inputs.pairing import align_pairs
from hookpatch.inputs.pairs import Pairs
from hookpatch.methods.sweeps.grid import Axes, Grid, PatchLocation, Positions, Sites
from hookpatch.methods.sweeps.labelling import build_sweep_result
from hookpatch.methods.sweeps.means import (
    MeanRequest,
    compute_means,
    encode_reference,
    get_all_positions,
)
from hookpatch.metrics.builtin import MetricLike
from hookpatch.model import ModelLike
from hookpatch.results.sweep import SweepResult
from hookpatch.utils.files import PathLike


@restore_state_on_error
def ablation_sweep(
    model: ModelLike,
    inputs: Inputs,
    metric: MetricLike = None,
    *,
    fill: Literal["zero", "mean", "resample"] | Patch = "zero",
    reference: Inputs | None = None,
    seed: int = 0,
    site: Sites = None,
    by: Axes = None,
    layers: LayerSelection = None,
    pos: Positions = None,
    stack: Stack | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
    rung: ExecutorName | None = None,
    checkpoint: PathLike | None = None,
    distributed: bool = False,
) -> SweepResult:
    """Ablate one cell at a time, and score the model with each ablation.

    Args:
        fill: The value that is written at the prompt's tokens: "zero"; "mean", the mean over
            `reference` at the ablated positions; or "resample", the activation of one other
            example. It can also be a tensor, a number or a function, as in `HookManager.patch`. A
            tensor covers the sweep's whole site, and a function receives one cell's activation.
        reference: The inputs from which means or samples are taken. By default `inputs`.
        seed: The seed for resampling. Each sample is drawn from the reference examples that have
            the input's length, if there are any.
        model, metric, site, by, layers, pos, stack: As in `patch_sweep`.
        batch_size, progress, rung, checkpoint, distributed: As in `patch_sweep`.

    Returns:
        A `SweepResult`. There is only one baseline run, so it has `.effect` but no `.recovery`.

    Example:
        >>> texts = ["The cat sat on the mat.", "Rain fell all through the night."]
        >>> mlps = hp.ablation_sweep("gpt2", texts, hp.loss(), site="mlp_out", by="layer")
        >>> mlps.top(1)["name"].item()
        'mlp_L0'
    """
    fill_name = _get_fill_name(fill)
    validate_minimum("seed", seed, 0, maximum=None)
    if fill_name not in ("mean", "resample") and reference is not None:
        raise InputError(
            f"reference= has no use with a {fill_name} fill; choose 'mean' or 'resample'."
        )
    options = Options(batch_size, progress, rung, checkpoint, distributed)
    experiment = prepare_experiment(model, inputs, metric, options)
    reference_set = experiment.edit_builder.clean
    if reference is not None:
        reference_set = encode_reference(experiment.model, reference)
    elif fill_name in ("mean", "resample") and len(reference_set) == 1:
        raise InputError(
            f"A {fill_name} fill needs two examples or more, or other inputs as reference=."
        )
    if fill_name == "resample":
        experiment = _attach_donors(
            experiment,
            reference_set,
            _sample_donors(experiment.edit_builder.clean, reference_set, seed),
        )
    reference_positions = None
    if fill_name == "mean" and reference is not None and pos is None:
        reference_positions = _get_reference_positions(reference, experiment)
        experiment = experiment if reference_positions else replace(experiment, named_positions={})
    grid = Grid(experiment, site, by, layers, pos, stack)
    if fill_name == "resample":
        cells = grid.build_cells()
    elif fill_name == "mean":
        cells = grid.build_cells(
            _compute_mean_values(
                grid, EditBuilder(experiment.model, reference_set), reference_positions
            ).__getitem__
        )
    else:
        cells = grid.build_cells(
            functools.partial(grid.build_value, 0 if isinstance(fill, str) else fill)
        )
    return build_sweep_result(
        grid, experiment.run_cells(cells), f"{fill_name} ablation"
    ).emit_warnings()


def _get_fill_name(fill: str | Patch) -> str:
    if isinstance(fill, str):
        validate_choice("fill", fill, ("zero", "mean", "resample"))
        return fill
    validate_patch(fill)
    return "function" if callable(fill) else "value"


def _get_reference_positions(reference: Inputs, experiment: Experiment) -> dict | None:
    """Return the positions in `reference` of the experiment's names, or None if it lacks any."""
    reference_positions = reference.positions if isinstance(reference, Pairs) else {}
    names = experiment.named_positions
    return (
        {name: reference_positions[name] for name in names}
        if names.keys() <= reference_positions.keys()
        else None
    )


def _compute_mean_values(
    grid: Grid, reference: EditBuilder, named_positions: dict | None
) -> dict[PatchLocation, EditValue]:
    locations = [location for row in grid.locations for members in row for location in members]
    lengths = {*reference.prompt_lengths.tolist(), *grid.edit_builder.prompt_lengths.tolist()}

    @functools.cache
    def get_positions_by_label() -> dict[int | str, np.ndarray]:
        prompts = reference.get_prompts_at(locations[0].resolved_site)
        is_named = (
            named_positions and grid.pos is None and not locations[0].resolved_site.in_decoder
        )
        reference_columns = (
            build_columns(named_positions, prompts) if is_named else grid.column_factory(prompts)
        )
        return {column.label: column.positions for column in reference_columns}

    def build_request(location: PatchLocation) -> MeanRequest:
        resolved_site = location.resolved_site
        fill_positions = location.positions
        if location.keys is not None:
            raise SiteError(
                f"{location.site!r} has no mean at chosen keys; fill 'zero' or 'resample'."
            )
        if resolved_site.has_key_axis and len(lengths) > 1:
            raise SiteError(
                f"{resolved_site.site!r} has no mean over prompts of different lengths."
            )
        if fill_positions is None:
            return MeanRequest(
                resolved_site,
                get_all_positions(reference, resolved_site),
                get_all_positions(grid.edit_builder, resolved_site),
            )
        try:
            reference_positions = (
                get_positions_by_label()[location.column.label]
                if location.column
                else reference.resolve_positions(resolved_site, location.site.pos)
            )
        except (InputError, KeyError) as reason:
            if len(lengths) > 1:
                raise InputError(f"The reference lacks a position of the sweep: {reason}") from None
            # All prompts have the same length, so use the reference's mean at the same index.
            reference_positions = get_all_positions(reference, resolved_site)
            return MeanRequest(
                resolved_site,
                reference_positions,
                get_all_positions(grid.edit_builder, resolved_site),
            )
        assert reference_positions is not None
        return MeanRequest(resolved_site, reference_positions, fill_positions)

    values = compute_means(reference, list(map(build_request, locations)), grid.experiment.options)
    return dict(zip(locations, values, strict=True))


def _attach_donors(
    experiment: Experiment, reference: Examples, donor_indices: list[int]
) -> Experiment:
    """Return `experiment` with `reference[donor_indices[i]]` as the source for example `i`.

    Persistent edits are resolved separately for the donors.
    """
    edit_builder = experiment.edit_builder
    runs = [
        (donor_indices[i], tail)
        for i, tail in zip(edit_builder.example_indices, edit_builder.forced_tokens, strict=True)
    ]
    donors = EditBuilder(experiment.model, reference, runs=runs)
    pairing = align_pairs(
        experiment.model.encoder,
        edit_builder.clean,
        reference.select_examples(donor_indices),
        "ends",
    )
    for i, alignment in pairing.clean_to_corrupted.items():
        unaligned = np.flatnonzero(alignment < 0)  # Unaligned tokens must be ablated too.
        alignment[unaligned] = np.minimum(
            unaligned, (reference.get_token_count(donor_indices[i]) or 0) - 1
        )
    return replace(
        experiment,
        plan_inputs=(*experiment.plan_inputs, donors.build_plan_inputs()),
        pairing=pairing,
    )


def _sample_donors(inputs: Examples, reference: Examples, seed: int) -> list[int]:
    """Sample a different `reference` example for each input, preferring one of the same shape."""
    rng = np.random.default_rng(seed)
    content_keys = [_get_content_key(item) for item in reference.items]
    full_pool = _DonorPool(range(len(reference)), content_keys)
    by_shape = group_indices(map(reference.get_shapes, range(len(reference))))
    pools = {
        reference.get_shapes(indices[0]): _DonorPool(indices, content_keys) for indices in by_shape
    }
    donor_indices = []
    for i, item in enumerate(inputs.items):
        content_key = _get_content_key(item)
        donor = pools.get(inputs.get_shapes(i), full_pool).sample_different_example(
            content_key, rng
        )
        if (
            donor is None
            and (donor := full_pool.sample_different_example(content_key, rng)) is None
        ):
            raise InputError(f"No reference example differs from example {i}; give reference=.")
        donor_indices.append(donor)
    return donor_indices


def _get_content_key(item: ExampleTensors) -> str:
    return compute_digest(sorted(item.items()))


class _DonorPool:
    """Reference example indices sorted by content key, so that duplicates are contiguous."""

    def __init__(self, indices: Iterable[int], contents: list[str]) -> None:
        self._indices = sorted(indices, key=contents.__getitem__)
        self._content_keys = [contents[i] for i in self._indices]

    def sample_different_example(self, content: str, rng: np.random.Generator) -> int | None:
        """Return a uniformly sampled index whose content key is not `content`, or else None."""
        start = bisect.bisect_left(self._content_keys, content)
        equal_count = bisect.bisect_right(self._content_keys, content) - start
        if equal_count == len(self._indices):
            return None
        offset = int(rng.integers(len(self._indices) - equal_count))
        return self._indices[offset if offset < start else offset + equal_count]
