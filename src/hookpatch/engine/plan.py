"""`Plan`: the inputs, edits and scorer that a method submits to the engine."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hookpatch.adapters.structure import ModelStructure
from hookpatch.hooks.edits import Edit
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.inputs.examples import Examples
from hookpatch.metrics.scorer import Scorer


class ValueSource(enum.Enum):
    """Placeholders for edit values that the engine computes from another forward pass."""

    SOURCE_BASELINE = "the other run"
    TARGET_BASELINE = "the unpatched run itself, which freezes the site"
    FIRST_PASS = "the cell's first pass"


class Cell(NamedTuple):
    """Edits that are applied together, in order, after any persistent edits."""

    edits: tuple[Edit, ...]
    first_pass_edits: tuple[Edit, ...] | None = None
    """The edits of a preliminary pass that provides the `ValueSource.FIRST_PASS` values. Cells
    that hold the same tuple share that pass."""


@dataclass(frozen=True, eq=False)
class PlanInputs:
    """The clean or the corrupted inputs, with one entry for each sequence."""

    examples: Examples
    """Each prompt, followed by any forced answer."""
    prompt_lengths: np.ndarray
    lengths: np.ndarray
    """Includes the forced answer. On an encoder-decoder, both lengths count decoder tokens."""
    encoder_lengths: np.ndarray
    """Equals `prompt_lengths` unless the model is an encoder-decoder."""
    readout_positions: np.ndarray | None = None
    """`[sequence, k]`: the positions whose logits are read, ascending and padded with -1. A
    classifier's single output counts as position 0. None if no logits are needed."""
    persistent_edits: tuple[Edit, ...] = ()
    """Applied in every pass on these inputs."""
    recorded_sites: tuple[ResolvedSite, ...] = ()
    """Stored from the baseline pass, in addition to the sites that the cells need."""


@dataclass(frozen=True, eq=False)
class Plan:
    """The cells to run on the `target` inputs, with values that may come from `source`."""

    structure: ModelStructure
    target: PlanInputs
    """The inputs that are patched."""
    scorer: Scorer | None = None
    cells: Sequence[Cell] = ()
    source: PlanInputs | None = None
    is_source_clean: bool = False
    alignments: dict[int, np.ndarray] = field(default_factory=dict)
    """For each sequence whose two prompts differ in length, the source position of each target
    token."""
    selected_sequences: Sequence[int] | None = None
    """The indices of the sequences to run, or None for all."""

    def __len__(self) -> int:
        return len(self.target.examples)

    @property
    def sequences(self) -> Sequence[int]:
        return range(len(self)) if self.selected_sequences is None else self.selected_sequences

    @property
    def all_inputs(self) -> list[PlanInputs]:
        return [inputs for inputs in (self.target, self.source) if inputs]

    @property
    def clean_inputs(self) -> PlanInputs:
        return self.all_inputs[self.is_source_clean]

    @property
    def needs_unedited_pass(self) -> bool:
        """Whether the scorer needs an extra pass on the clean inputs without persistent edits."""
        return bool(
            self.scorer and self.scorer.uses_unedited and self.clean_inputs.persistent_edits
        )

    def remove_edits(self) -> Plan:
        """Return a plan of only the clean inputs, without persistent edits or cells."""
        return Plan(
            self.structure,
            replace(self.clean_inputs, persistent_edits=(), recorded_sites=()),
            self.scorer,
        )

    @property
    def scored_inputs(self) -> list[PlanInputs]:
        return [inputs for inputs in self.all_inputs if inputs.readout_positions is not None]

    @cached_property
    def resolved_sites(self) -> list[ResolvedSite]:
        """The target's sites that a cell edits or that are recorded, in execution order."""
        resolved_sites = dict.fromkeys([*self._edited_sites, *self.target.recorded_sites])
        return sorted(resolved_sites, key=lambda resolved_site: resolved_site.trace_order)

    @cached_property
    def source_resolved_sites(self) -> list[ResolvedSite]:
        copied_sites = (
            resolved_site for resolved_site, is_copied in self._edited_sites.items() if is_copied
        )
        return list(
            dict.fromkeys([*copied_sites, *(self.source.recorded_sites if self.source else ())])
        )

    @cached_property
    def _edited_sites(self) -> dict[ResolvedSite, bool]:
        """Maps each site that a cell edits to whether any edit there copies from the source."""
        edit_lists = {id(edits): edits for cell in self.cells for edits in cell if edits}
        # Deduplicate by identity first: hashing a resolved site is too slow for 500,000 cells.
        edits = {
            (id(edit.resolved_site), edit.value is ValueSource.SOURCE_BASELINE): edit.resolved_site
            for cell_edits in edit_lists.values()
            for edit in cell_edits
        }
        copied_sites = {
            resolved_site for (_, is_copied), resolved_site in edits.items() if is_copied
        }
        return {resolved_site: resolved_site in copied_sites for resolved_site in edits.values()}

    def derive_recording_plan(self) -> Plan:
        """Return a plan that computes no logits and stops after the sites that the cells need."""
        source = (
            replace(self.source, readout_positions=None)
            if self.source and self.source_resolved_sites
            else None
        )
        return replace(
            self,
            target=replace(self.target, readout_positions=None),
            source=source,
            scorer=None,
            is_source_clean=self.is_source_clean and source is not None,
        )

    @property
    def persistent_resolved_sites(self) -> list[ResolvedSite]:
        return [
            edit.resolved_site for inputs in self.all_inputs for edit in inputs.persistent_edits
        ]


class Microbatch:
    """Sequences that run together, longest first. Only the packed executor accepts mixed shapes."""

    def __init__(self, plan: Plan, sequences: Sequence[int] | np.ndarray) -> None:
        self.plan = plan
        self.structure = plan.structure
        self.sequences = np.asarray(sequences)
        self.row_by_sequence = np.empty(len(plan), dtype=int)
        """Maps the plan's index of each of these sequences to its row in this microbatch."""
        self.row_by_sequence[self.sequences] = np.arange(len(sequences))

    def __len__(self) -> int:
        return len(self.sequences)

    def get_examples(self, inputs: PlanInputs) -> Examples:
        return inputs.examples.select_examples(self.sequences)

    def get_readout_positions(self, inputs: PlanInputs) -> np.ndarray:
        assert inputs.readout_positions is not None
        readout_positions = inputs.readout_positions[self.sequences]
        return readout_positions[:, : (readout_positions >= 0).sum(1).max()]

    def get_edit_positions(self, inputs: PlanInputs, edit: Edit) -> np.ndarray:
        """Return `[sequence, k]`: the positions that `edit` writes, padded with -1."""
        if edit.positions is not None:
            return edit.positions[self.sequences]
        resolved_site = edit.resolved_site
        if not resolved_site.has_positions:
            ends = np.ones(len(self), dtype=int)
        elif resolved_site.in_decoder != self.structure.wrapper.is_encoder_decoder:
            # The forced answer is not an input of the encoder.
            ends = inputs.encoder_lengths[self.sequences]
        else:
            ends = (inputs.lengths if edit.includes_answer else inputs.prompt_lengths)[
                self.sequences
            ]
        all_positions = np.arange(ends.max())
        return np.where(all_positions < ends[:, None], all_positions, -1)
