"""Path patching (Wang et al. 2022), which measures a sender's effect through chosen receivers."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from hookpatch.engine import (
    Cell,
    ExecutorName,
    Options,
    ValueSource,
)
from hookpatch.errors import InputError, SiteError, validate_choice
from hookpatch.experiment.experiment import Experiment
from hookpatch.experiment.preparing import prepare_paired_experiment
from hookpatch.hooks.edits import Edit, FunctionValue
from hookpatch.hooks.paths import parse_site
from hookpatch.hooks.sites import KEY_KINDS, STREAM_KINDS, LayerSelection, Site
from hookpatch.hooks.undo_log import restore_state_on_error
from hookpatch.inputs.encoder import Inputs
from hookpatch.inputs.pairing import Align, PatchDirection
from hookpatch.methods.sweeps.grid import Axes, Grid, Positions, Sites
from hookpatch.methods.sweeps.labelling import build_sweep_result
from hookpatch.metrics.builtin import MetricLike
from hookpatch.model import ModelLike
from hookpatch.results.sweep import SweepResult
from hookpatch.utils.containers import to_list
from hookpatch.utils.files import PathLike

LOGITS = "logits"
# At any other kind of site, freezing would overwrite a sender's patch or block a receiver's input.
_SENDER_AND_RECEIVER_KINDS = (
    *STREAM_KINDS,
    "embed",
    "head",
    "mlp_in",
    "neuron",
    "mlp_out",
    "mixer_out",
)
_SENDER_KINDS = *_SENDER_AND_RECEIVER_KINDS, "head_out", "attn_out"
_RECEIVER_KINDS = *_SENDER_AND_RECEIVER_KINDS, "q", "k", "v", *KEY_KINDS


@restore_state_on_error
def path_sweep(
    model: ModelLike,
    clean: Inputs,
    corrupted: Inputs | None = None,
    metric: MetricLike = None,
    *,
    receivers: Site | str | Sequence[Site | str],
    mlps: Literal["recompute", "freeze"] = "recompute",
    site: Sites = "head",
    by: Axes = None,
    layers: LayerSelection = None,
    pos: Positions = None,
    direction: PatchDirection = "denoise",
    align: Align = None,
    batch_size: int | None = None,
    progress: bool | None = None,
    rung: ExecutorName | None = None,
    checkpoint: PathLike | None = None,
    distributed: bool = False,
) -> SweepResult:
    """Measure each sender's effect through the chosen receivers only (Wang et al. 2022).

    1. Patch the sender, with other heads and token mixers frozen, and record the receivers.
    2. Patch the recorded activations into the receivers, in a run where nothing is frozen.

    The other arguments are as in `patch_sweep`, and select the senders: by default every head
    before the receivers. Senders and receivers must be kinds of site, not module paths.

    Args:
        receivers: "logits", or sites such as `[Site("v", 8, head=6)]`, each with an optional `pos`.
        mlps: "recompute" lets the effect pass through MLPs; "freeze" keeps only the direct path.

    Returns:
        A `SweepResult` by sender.

    Example:
        >>> model, pairs = hp.wrap("gpt2"), hp.read_pairs()[:4]
        >>> hp.path_sweep(model, pairs, receivers="logits", direction="noise").top(1)["name"].item()
        'attn_L9_H9'
    """
    options = Options(batch_size, progress, rung, checkpoint, distributed)
    experiment = prepare_paired_experiment(
        model, clean, corrupted, metric, direction, align, options
    )
    cell_builder = PathCellBuilder(experiment, mlps)
    receiver_edits = cell_builder.build_receiver_edits(receivers)
    grid = Grid(experiment, site, by, layers, pos)
    last_receiver_order = max(
        (edit.resolved_site.trace_order for edit in receiver_edits), default=np.inf
    )
    earlier_layers = [
        resolved_site.site.layer
        for resolved_site, _ in grid.members
        if resolved_site.trace_order < last_receiver_order
    ]
    if not earlier_layers:
        raise InputError(f"No {grid.kind or 'sender'} comes before these receivers.")
    if layers is None and "layer" in grid.by and len(earlier_layers) < len(grid.members):
        grid = Grid(experiment, site, by, earlier_layers, pos)
    cells = [
        cell_builder.build_cell(
            cell_builder.build_first_pass_edits(cell.edits, receiver_edits), receiver_edits
        )
        for cell in grid.build_cells()
    ]
    return build_sweep_result(
        grid, experiment.run_cells(cells), f"paths to {_format_receivers(receivers)}, {direction}"
    ).emit_warnings()


def _format_receivers(receivers: Any) -> str:
    names = [str(getattr(receiver, "name", receiver)) for receiver in to_list(receivers)]
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")


class PathCellBuilder:
    """Builds path patching cells. Receivers are tuples of edits; an empty one means the logits."""

    def __init__(self, experiment: Experiment, mlps: Literal["recompute", "freeze"]) -> None:
        validate_choice("mlps", mlps, ("recompute", "freeze"))
        self.edit_builder = experiment.edit_builder
        self._target_inputs = experiment.build_plan().target
        # Freezing defines the paths of a patch, so it also applies at teacher-forced answer tokens.
        self._frozen_heads = self._freeze_kind("head")
        self._frozen_mixers = self._freeze_kind("mixer_out")
        self._frozen_mlps = self._freeze_kind("mlp_out") if mlps == "freeze" else ()

    def _freeze_kind(self, kind: str) -> tuple[Edit, ...]:
        if kind not in self.edit_builder.structure.component_kinds:
            return ()
        return self.edit_builder.build_edits(
            Site(kind), ValueSource.TARGET_BASELINE, in_answer=True
        )

    def build_receiver_edits(self, receivers: Any) -> tuple[Edit, ...]:
        receiver_list = to_list(receivers)
        if receiver_list == [LOGITS]:
            return ()
        if not receiver_list or LOGITS in receiver_list:
            raise InputError("receivers is either 'logits' or a list of sites.")
        sites = [
            parse_site(receiver, self.edit_builder.structure.modules) for receiver in receiver_list
        ]
        _validate_kinds(sites, _RECEIVER_KINDS, "receiver")
        edits_by_site = (
            self.edit_builder.build_edits(site, ValueSource.FIRST_PASS, in_answer=True)
            for site in sites
        )
        return tuple(itertools.chain(*edits_by_site))

    def build_first_pass_edits(
        self, sender_edits: tuple[Edit, ...], receiver_edits: tuple[Edit, ...]
    ) -> tuple[Edit, ...]:
        """Return the edits of the first pass: the freezing edits, followed by the sender's."""
        _validate_kinds([edit.resolved_site.site for edit in sender_edits], _SENDER_KINDS, "sender")
        mlp_sender_layers = {
            sender_edit.resolved_site.site.layer
            for sender_edit in sender_edits
            if sender_edit.resolved_site.site.kind in ("neuron", "mlp_in")
        }
        frozen_mlps = [
            edit
            for edit in self._frozen_mlps
            if edit.resolved_site.site.layer not in mlp_sender_layers
        ]
        relevant_positions = self._get_relevant_positions(receiver_edits)
        return (
            *self._frozen_heads,
            *self._frozen_mixers,
            *frozen_mlps,
            *(_restrict_positions(edit, relevant_positions) for edit in sender_edits),
        )

    def build_cell(
        self, first_pass_edits: tuple[Edit, ...], receiver_edits: tuple[Edit, ...]
    ) -> Cell:
        return Cell(receiver_edits, first_pass_edits) if receiver_edits else Cell(first_pass_edits)

    def _get_relevant_positions(self, receiver_edits: tuple[Edit, ...]) -> np.ndarray | None:
        """Return the `[run, k]` positions at which a sender can affect the receivers or the metric.

        With all heads frozen, a change stays at its position. The result is None if that is not
        guaranteed, or if every position is read.
        """
        blocks = self.edit_builder.structure.get_blocks()
        readout_positions = self._target_inputs.readout_positions
        may_mix_positions = any(
            isinstance(edit.value, FunctionValue) for edit in self._target_inputs.persistent_edits
        )
        if (
            len(self._frozen_heads) < len(blocks)
            or may_mix_positions
            or any(block.has_convolution for block in blocks)
        ):
            return None
        if not receiver_edits:
            has_answer = (self._target_inputs.lengths > self._target_inputs.prompt_lengths).any()
            return (
                readout_positions
                if self.edit_builder.structure.has_per_token_logits and not has_answer
                else None
            )
        receivers_mix_positions = any(
            edit.resolved_site.site.kind in ("head", *KEY_KINDS) for edit in receiver_edits
        )
        if receivers_mix_positions or any(edit.positions is None for edit in receiver_edits):
            return None
        return np.concatenate([edit.positions for edit in receiver_edits], axis=1)


def _validate_kinds(sites: list[Site], kinds: tuple[str, ...], role: str) -> None:
    for site in sites:
        if site.kind not in kinds:
            raise SiteError(
                f"{site!r} cannot be a {role}; the kinds that can are {', '.join(kinds)}."
            )


def _restrict_positions(edit: Edit, relevant_positions: np.ndarray | None) -> Edit:
    if relevant_positions is None:
        return edit
    if edit.positions is None:
        return edit._replace(positions=relevant_positions)
    is_relevant = (edit.positions[:, :, None] == relevant_positions[:, None]).any(-1)
    return edit._replace(positions=np.where(is_relevant, edit.positions, -1))
