"""`Model.check`: validate a model's sites and logit lens, and find its fastest executor."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hookpatch.adapters.ends import get_lens_unsupported_reason
from hookpatch.adapters.modules import list_executed_sites, resolve_path_site
from hookpatch.adapters.site_validation import generate_noise_like
from hookpatch.adapters.structure import ModelStructure
from hookpatch.engine import Cell, Options, Plan, PlanInputs, score_cells
from hookpatch.errors import SiteError
from hookpatch.hooks.edits import Edit, TokenIndices
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.hooks.sites import HEAD_KINDS, KINDS, STACKS, Site
from hookpatch.hooks.state import preserve_rng_state
from hookpatch.inputs.batches import split_batch
from hookpatch.inputs.examples import Examples
from hookpatch.metrics.scorer import LogitReadout, Scorer
from hookpatch.utils.text import EXECUTOR_DESCRIPTIONS


@dataclass(frozen=True)
class CheckReport:
    """The result of validating a model. Sites are keyed as `kind` or `stack.kind`."""

    model: str
    sites: dict[str, list[int]]
    """For each validated site kind, the layers in which it exists."""
    refused: dict[str, str]
    """For each unsupported site kind, and for "lens" if it is unsupported, the reason."""
    rung: str

    def __str__(self) -> str:
        width = max(map(len, [*self.sites, *self.refused]))
        return "\n".join(
            [
                self.model,
                *(
                    f"  {kind:{width}}  ok{_format_layers(layers)}"
                    for kind, layers in self.sites.items()
                ),
                *(f"  {kind:{width}}  refused: {reason}" for kind, reason in self.refused.items()),
                f"A large sweep runs {EXECUTOR_DESCRIPTIONS[self.rung]} (rung={self.rung!r}).",
                "Any module can be patched by path.",
            ]
        )

    __repr__ = __str__


def _format_layers(layers: list[int]) -> str:
    if len(layers) > 1 and layers == list(range(layers[0], layers[-1] + 1)):
        return f", layers {layers[0]} to {layers[-1]}"
    return f", layers {', '.join(map(str, layers))}" if layers else ""


def check_model(structure: ModelStructure, examples: Examples | None) -> CheckReport:
    """Validate every site kind and the logit lens, then find the fastest usable executor."""
    stacks = STACKS if structure.wrapper.is_encoder_decoder else (None,)
    candidate_sites = [
        Site(kind, stack=stack)
        for stack in stacks
        for kind in (("attn_out", *HEAD_KINDS) if stack == "cross" else KINDS)
    ]
    blocks = structure.get_blocks(structure.main_stack) if structure.is_transformer else []
    if not any(block.mixer_branches for block in blocks):  # Only hybrid models have that kind.
        candidate_sites = [site for site in candidate_sites if site.kind != "mixer_out"]
    structure.validate_site_kinds(candidate_sites)
    sites = {}
    refused = {}
    resolved_sites = []
    for site in candidate_sites:
        name = f"{site.stack}.{site.kind}".removeprefix("None.")
        try:
            matches = structure.resolve_site(site)
        except SiteError as error:
            refused[name] = error.reason
        else:
            sites[name] = [
                resolved_site.site.layer
                for resolved_site in matches
                if resolved_site.site.layer is not None
            ]
            resolved_sites += matches if site.kind in ("resid_pre", "head") else []
    if reason := get_lens_unsupported_reason(structure):
        refused["lens"] = reason
    else:
        sites["lens"] = []
    return CheckReport(
        structure.wrapper.name,
        sites,
        refused,
        _find_fastest_executor(structure, examples, resolved_sites),
    )


def _find_fastest_executor(
    structure: ModelStructure, examples: Examples | None, resolved_sites: list[ResolvedSite]
) -> str:
    """Return the executor that runs a test sweep of up to three cells on the longest example.

    If `examples` is None, the input on which the model was traced is used.
    """
    examples = examples or split_batch(structure.example, structure.wrapper)
    longest_index = int(np.argmax([examples.get_token_count(i) or 0 for i in range(len(examples))]))
    if not resolved_sites:
        path_sites = (
            resolved_site
            for site in list_executed_sites(structure)
            for resolved_site in resolve_path_site(structure, site)
        )
        resolved_sites = [
            resolved_site for resolved_site in path_sites if resolved_site.tensor_layout != "opaque"
        ]
    example = examples.select_examples([longest_index])
    in_decoder = structure.wrapper.is_encoder_decoder
    lengths, encoder_lengths = (
        np.array([example.get_token_count(0, decoder) or structure.get_sequence_length() or 1])
        for decoder in (in_decoder, False)
    )
    sampled_sites = dict.fromkeys(
        resolved_sites[i * (len(resolved_sites) - 1) // 2] for i in range(3) if resolved_sites
    )
    cells = [Cell((Edit(resolved_site, _perturb_activation),)) for resolved_site in sampled_sites]
    plan_inputs = PlanInputs(
        example,
        lengths,
        lengths,
        encoder_lengths,
        (lengths[:, None] - 1) * structure.has_per_token_logits,
    )
    plan = Plan(structure, plan_inputs, Scorer("any", _compute_weighted_logit_sum), cells)
    with preserve_rng_state(structure.wrapper.device):
        return score_cells(plan, Options(progress=False, rung="tokens")).rung


def _perturb_activation(activation: Tensor, tokens: TokenIndices) -> Tensor:
    return activation.flip(-1) + 1 if activation.is_floating_point() else activation


def _compute_weighted_logit_sum(reading: LogitReadout) -> Tensor:
    logits = reading.logits.flatten(1)
    return logits @ generate_noise_like(torch.ones_like(logits[0]))
