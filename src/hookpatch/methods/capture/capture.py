"""`capture`, which collects activations over a dataset in memory or streams them to disk."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookpatch.engine import Executor, Options, PlanInputs, ResultShard, record_activations
from hookpatch.errors import InputError, SiteError
from hookpatch.experiment.edit_builder import EditBuilder
from hookpatch.hooks.paths import is_glob, parse_site
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.hooks.sites import Site, is_single_token, serialize_site
from hookpatch.hooks.token_selection import TokenSelection, to_user_shape
from hookpatch.hooks.undo_log import restore_state_on_error
from hookpatch.inputs.encoder import Inputs
from hookpatch.inputs.examples import Examples
from hookpatch.inputs.positions import Prompt, pad_indices
from hookpatch.methods.capture import sparse
from hookpatch.methods.capture.activations import (
    Activations,
    collect_in_memory,
    mmap_safetensors,
    write_safetensors,
)
from hookpatch.model import Model, ModelLike, wrap
from hookpatch.utils import files
from hookpatch.utils.containers import to_list
from hookpatch.utils.provenance import get_provenance


@dataclass
class _CaptureSpec:
    name: str
    site: Site
    resolved_site: ResolvedSite
    columns: np.ndarray | None
    """The `[example, k]` positions, padded with -1, or None if the site has no position axis."""
    keys: np.ndarray | None

    @property
    def is_sparse(self) -> bool:
        """Whether this captures all latents of a basis that is wider than the activation."""
        is_wide = self.resolved_site.width > self.resolved_site.base_site.width
        return (
            self.resolved_site.basis_component == "codes" and self.site.feature is None and is_wide
        )


@restore_state_on_error
def capture(
    model: ModelLike,
    inputs: Inputs,
    sites: Site | str | Sequence[Site | str],
    *,
    batch_size: int | None = None,
    save_to: files.PathLike | None = None,
    progress: bool | None = None,
    checkpoint: files.PathLike | None = None,
) -> Activations:
    """Collect activations over a dataset, stopping each forward pass after the last site.

    Args:
        sites: A kind, a `Site`, a module path or a glob, or a list of them.
        save_to: A safetensors file to stream the activations to, so they need not fit in memory.
        batch_size, progress, checkpoint: As in `patch_sweep`.

    Returns:
        `Activations`, on the CPU. For a wide basis, only the nonzero latents are stored.

    Example:
        >>> found = hp.capture("gpt2", ["Hello there", "Hi"], "mlp_out")
        >>> found["mlp_out"].shape
        torch.Size([12, 2, 3, 768])
    """
    model = wrap(model)
    options = Options(batch_size, progress, checkpoint=checkpoint)
    examples = model.encoder.encode(inputs)
    keys = to_list(sites)
    if not keys:
        raise InputError("There are no sites to capture.")
    edit_builder = EditBuilder(model, examples)
    specs, contents, index_tensors = _plan_capture(edit_builder, keys)
    plan = edit_builder.build_recording_plan([spec.resolved_site for spec in specs])

    sparse_collector = sparse.SparseCollector(
        [spec.name for spec in specs if spec.is_sparse], len(examples)
    )

    def select_activations(executor: Executor) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for spec in specs:
            values = _select_and_pad(
                spec,
                executor.target_activations[spec.resolved_site],
                executor.microbatch.sequences,
                plan.target,
            )
            tensors |= (
                sparse.pack_sparse(spec.name, values) if spec.is_sparse else {spec.name: values}
            )
        return tensors

    def write_to_file(shards: Iterator[ResultShard]) -> None:
        metadata = files.build_metadata(
            "capture", {"contents": _serialize_contents(contents)}, get_provenance()
        )
        with (
            files.write_file_atomically(save_to or "") as [temporary_path],
            temporary_path.open("wb") as file,
        ):
            dense = sparse_collector.extract_from_shards(shards)
            write_safetensors(
                file,
                dense,
                len(examples),
                lambda: index_tensors | sparse_collector.concatenate_tensors(),
                metadata,
            )

    def build_activations(shards: Iterator[ResultShard]) -> Activations:
        dense = collect_in_memory(sparse_collector.extract_from_shards(shards), len(examples))
        return Activations(dense | index_tensors | sparse_collector.concatenate_tensors(), contents)

    settings = [(spec.name, spec.site) for spec in specs]
    if save_to is None:
        return record_activations(plan, options, build_activations, select_activations, settings)
    record_activations(plan, options, write_to_file, select_activations, settings)
    return Activations(mmap_safetensors(save_to), contents)


def _serialize_contents(contents: list[dict[str, Any]]) -> list[dict[str, Any]]:
    saved = {entry["site"]: serialize_site(entry["site"]) for entry in contents}
    if len(set(map(repr, saved.values()))) < len(saved):
        raise SiteError("A file cannot tell two of these bases apart. Save them one at a time.")
    return [entry | {"site": saved[entry["site"]]} for entry in contents]


def _plan_capture(
    edit_builder: EditBuilder, keys: list[Site | str]
) -> tuple[list[_CaptureSpec], list[dict[str, Any]], dict[str, Tensor]]:
    """Return the capture specs, the table of contents, and the mask and count tensors."""
    specs = {}
    contents: list[dict[str, Any]] = []
    index_tensors = {
        "mask": torch.from_numpy(_get_unmasked_positions(edit_builder.get_prompts()) >= 0)
    }
    for key, site, resolved_sites in _iter_entries(edit_builder.model, edit_builder.clean, keys):
        if site.pos is not None and not resolved_sites[0].has_positions:
            raise SiteError(f"{site!r} has no axis of positions.")
        prompts = edit_builder.get_prompts(resolved_sites[0].in_decoder)
        positions = (
            _get_unmasked_positions(prompts)
            if site.pos is None
            else pad_indices([prompt.resolve_position(site.pos) for prompt in prompts])
        )
        counts = (positions >= 0).sum(1)
        if has_position_axis := resolved_sites[0].has_positions and not is_single_token(site.pos):
            index_tensors[f"{len(contents)}: counts"] = torch.from_numpy(counts)
        columns = positions if resolved_sites[0].has_positions else None
        names = [f"{len(contents)}: {resolved_site.site.name}" for resolved_site in resolved_sites]
        for name, resolved_site in zip(names, resolved_sites, strict=True):
            resolved_site.resolve_unit_indices(site)
            specs[name] = _CaptureSpec(
                name,
                site,
                resolved_site,
                columns,
                edit_builder.resolve_keys(resolved_site, site.key),
            )
        layers = [
            (resolved_site.site.layer, name)
            for resolved_site, name in zip(resolved_sites, names, strict=True)
        ]
        counts_name = f"{len(contents)}: counts" if has_position_axis else None
        contents.append(
            {
                "key": key,
                "site": site,
                "layers": layers,
                "counts": counts_name,
                "tokens": prompts[0].ids is not None,
            }
        )
    return list(specs.values()), contents, index_tensors


def _get_unmasked_positions(prompts: list[Prompt]) -> np.ndarray:
    """Return the `[example, pos]` position indices, with -1 at masked and padding positions."""
    table = pad_indices([range(prompt.length) for prompt in prompts])
    for row, prompt in zip(table, prompts, strict=True):
        row[~np.isin(row, prompt.resolve_position(slice(None)))] = -1
    return table


def _iter_entries(
    model: Model, examples: Examples, keys: list[Site | str]
) -> Iterator[tuple[str | None, Site, list[ResolvedSite]]]:
    """Yield `(lookup string or None, site, resolved sites)` for each entry that `keys` select."""
    structure = model.get_structure(examples)
    for key in keys:
        site = parse_site(key, structure.modules)
        resolved_sites = model.resolve_sites(site, structure)
        string_key = key if isinstance(key, str) else None
        if site.kind or (len(resolved_sites) == 1 and not is_glob(site)):
            yield string_key, site, resolved_sites
            continue
        for resolved_site in resolved_sites:  # The matches of a glob, or the calls of one module.
            matched_site = replace(resolved_site.site, feature=site.feature)
            yield (
                matched_site.path if string_key and matched_site.call is None else None,
                matched_site,
                [resolved_site],
            )


def _select_and_pad(
    spec: _CaptureSpec, activation: Tensor, rows: np.ndarray, plan_inputs: PlanInputs
) -> Tensor:
    """Select `spec` from the `activation` of `rows`, zero-padded to the longest example."""
    columns = None if spec.columns is None else spec.columns[rows]
    keys = None if spec.keys is None else spec.keys[rows]
    selected = (
        TokenSelection.from_site(spec.site, spec.resolved_site, activation, columns, keys)
        .gather_values(activation)
        .cpu()
    )
    if columns is None:
        return to_user_shape(selected, spec.site)[:, 0]
    if spec.resolved_site.has_key_axis and keys is None:
        lengths = (
            plan_inputs.lengths if spec.site.stack == "decoder" else plan_inputs.encoder_lengths
        )
        padding = 0, lengths.max() - selected.shape[-1]
        selected = torch.nn.functional.pad(selected, padding, value=spec.site.hidden_key_value)
    selected[torch.from_numpy(columns < 0)] = 0
    return to_user_shape(selected, spec.site)
