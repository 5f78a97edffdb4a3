"""Finds the top-activating tokens of each neuron or feature in one streaming pass."""

import math
from collections.abc import Iterator

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from hookpatch.engine import Options, ResultShard, record_activations
from hookpatch.errors import InputError, SiteError, validate_minimum
from hookpatch.experiment.edit_builder import EditBuilder
from hookpatch.hooks.paths import parse_site
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.hooks.sites import LayerSelection, Site
from hookpatch.hooks.undo_log import restore_state_on_error
from hookpatch.inputs.corpus import Corpus
from hookpatch.inputs.encoder import Inputs
from hookpatch.model import ModelLike, wrap
from hookpatch.results.top_examples import TopExamples
from hookpatch.utils.memory import validate_result_size

_CONTEXT_OFFSETS = np.arange(-12, 4)
_BYTES_PER_TOKEN = 20 + 24 * len(_CONTEXT_OFFSETS)


@restore_state_on_error
def top_examples(
    model: ModelLike,
    texts: Inputs,
    site: Site | str = "neuron",
    *,
    k: int = 10,
    layers: LayerSelection = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> TopExamples:
    """Find the `k` top-activating tokens of each neuron or feature of a site, in one pass.

    Args:
        site: "neuron", a `Site` with a basis, or any other site with one vector per token. Without
            a `pos`, a leading BOS token is excluded, because it is the same in every text.
        layers, batch_size, progress: As in `patch_sweep`.

    Returns:
        `TopExamples`.

    Example:
        >>> texts = ["It rained in Paris.", "I have 12 cats.", "She flew to Rome."]
        >>> top = hp.top_examples("gpt2", texts, "neuron_L3_N7", k=2)
        >>> top.to_frame().columns.tolist()
        ['layer', 'neuron', 'rank', 'value', 'example', 'pos', 'token', 'context']
    """
    validate_minimum("k", k, 1, maximum=10_000)
    model = wrap(model)
    edit_builder = EditBuilder(model, model.encoder.encode(texts, "text"))
    site = parse_site(site, edit_builder.structure.modules)
    resolved_sites = _resolve_and_validate_sites(edit_builder, site, layers)
    corpus = Corpus(edit_builder.get_prompts_at(resolved_sites[0]), site.pos)
    units = resolved_sites[0].resolve_unit_indices(site)
    units = units and tuple(dict.fromkeys(units))
    k = min(k, int(corpus.selected_counts.sum()))
    byte_count = (
        len(resolved_sites) * len(units or range(resolved_sites[0].width)) * k * _BYTES_PER_TOKEN
    )
    validate_result_size(byte_count, "Limit it with layers= or a smaller k.")

    def accumulate_top_k(shards: Iterator[ResultShard]) -> list[RunningTopK]:
        accumulators = [RunningTopK(k) for _ in resolved_sites]
        for shard in shards:
            rows, positions, token_indices = corpus.get_selected_tokens(shard.sequences)
            for resolved_site, accumulator in zip(resolved_sites, accumulators, strict=True):
                values = shard.by_sequence[resolved_site]
                accumulator.add_batch(
                    (values if units is None else values[..., units])[rows, positions],
                    token_indices,
                )
        return accumulators

    accumulators = record_activations(
        edit_builder.build_recording_plan(resolved_sites),
        Options(batch_size, progress),
        accumulate_top_k,
    )
    return _build_result(edit_builder, resolved_sites, units, corpus, accumulators)


def _resolve_and_validate_sites(
    edit_builder: EditBuilder, site: Site, layers: LayerSelection
) -> list[ResolvedSite]:
    if layers is not None and (site.kind in (None, "embed") or site.layer is not None):
        raise InputError(f"layers= limits a kind of site that has no layer, and not {site!r}.")
    resolved_sites = edit_builder.resolve_site_in_layers(site, layers)
    if site.has_heads or any(resolved_site.feature_axes != 1 for resolved_site in resolved_sites):
        raise SiteError(f"{site!r} has no single axis of neurons.")
    if (
        len({(resolved_site.width, resolved_site.in_decoder) for resolved_site in resolved_sites})
        > 1
    ):
        raise SiteError(f"The parts of {site!r} differ in their width. Take them one at a time.")
    return resolved_sites


class RunningTopK:
    """The running top `k` values of each unit and their corpus token indices, as `[rank, unit]`."""

    def __init__(self, k: int) -> None:
        self.k = k
        self.values = torch.empty(0)
        self.token_indices = torch.empty(0)

    def add_batch(self, values: Tensor, token_indices: np.ndarray) -> None:
        """Merge in the `[token, unit]` `values`, whose corpus indices are `token_indices`."""
        rows = _find_candidate_rows(values, self.k)
        values = values.gather(0, rows)
        candidate_indices = torch.from_numpy(token_indices).to(rows.device)[rows]
        if len(self.values):
            values = torch.cat([self.values, values])
            candidate_indices = torch.cat([self.token_indices, candidate_indices])
        self.values, order = values.topk(min(self.k, len(values)), dim=0)
        self.token_indices = candidate_indices.gather(0, order)


def _find_candidate_rows(values: Tensor, k: int) -> Tensor:
    """Return `[candidate, unit]` row indices that include the `k` largest `values` of each unit.

    A top-k over all rows costs as much as the forward pass, whereas block maxima are cheap. The `k`
    largest values are in the `k` row blocks with the largest maxima, or in the remainder rows.
    """
    row_count, unit_count = values.shape
    block_size = max(1, math.isqrt(row_count // k))
    block_count = row_count // block_size
    maxima = values[: block_count * block_size].unflatten(0, (block_count, block_size)).amax(1)
    top_blocks = maxima.topk(min(k, block_count), dim=0, sorted=False).indices
    block_offsets = torch.arange(block_size, device=values.device)[:, None]
    remainder_rows = torch.arange(block_count * block_size, row_count, device=values.device)[
        :, None
    ].expand(-1, unit_count)
    return torch.cat(
        [(top_blocks[:, None] * block_size + block_offsets).flatten(0, 1), remainder_rows]
    )


def _build_result(
    edit_builder: EditBuilder,
    resolved_sites: list[ResolvedSite],
    units: tuple[int, ...] | None,
    corpus: Corpus,
    accumulators: list[RunningTopK],
) -> TopExamples:
    values = np.stack([item.values.T.float().cpu().numpy() for item in accumulators])
    if np.isnan(values).any():  # `topk` ranks NaN first, so any NaN appears in `values`.
        raise InputError("The model gave NaN on these texts, so their tokens cannot be ranked.")
    token_indices = np.stack([item.token_indices.T.cpu().numpy() for item in accumulators])
    example, pos = corpus.locate_tokens(token_indices)
    layers = [resolved_site.site.layer for resolved_site in resolved_sites]
    row_coords: dict = (
        {"site": [p.site.name for p in resolved_sites]} if None in layers else {"layer": layers}
    )
    coords = row_coords | {
        resolved_sites[0].site.unit_name: list(units or range(values.shape[1])),
        "rank": range(values.shape[2]),
    }
    context = xr.DataArray(
        corpus.get_context_texts(token_indices, _CONTEXT_OFFSETS),
        coords | {"offset": _CONTEXT_OFFSETS},
    )
    arrays = [*(xr.DataArray(item, coords) for item in (values, example, pos)), context]
    return TopExamples(edit_builder.model.name, *arrays)
