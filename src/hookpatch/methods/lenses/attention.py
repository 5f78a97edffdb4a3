"""`attention`, which records the attention patterns of a model."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from hookpatch.engine import Options, ResultShard, record_activations
from hookpatch.errors import InputError, SiteError
from hookpatch.experiment.edit_builder import EditBuilder
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.hooks.sites import LayerSelection, Site
from hookpatch.hooks.undo_log import restore_state_on_error
from hookpatch.inputs.encoder import Inputs
from hookpatch.model import ModelLike, wrap
from hookpatch.results.attention import AttentionResult
from hookpatch.utils.memory import validate_result_size


@restore_state_on_error
def attention(
    model: ModelLike,
    inputs: Inputs,
    *,
    layers: LayerSelection = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> AttentionResult:
    """Record the attention patterns of a model with one stack of blocks, on token inputs.

    Args:
        layers, batch_size, progress: As in `patch_sweep`.

    Returns:
        An `AttentionResult`.

    Example:
        >>> found = hp.attention("gpt2", "Ten red owls sang. Ten red owls sang.", layers=5)
        >>> bool(found.score("induction").sel(layer=5, head=5) > 0.3)
        True
    """
    model = wrap(model)
    edit_builder = EditBuilder(model, model.encoder.encode(inputs))
    return read_attention(
        edit_builder, layers, Options(batch_size, progress), len(edit_builder.clean)
    )


def read_attention(
    edit_builder: EditBuilder, layers: LayerSelection, options: Options, example_count: int
) -> AttentionResult:
    """Return the attention patterns of the first `example_count` examples."""
    model = edit_builder.model
    resolved_sites = edit_builder.resolve_site_in_layers(Site("pattern"), layers)
    ids = _get_padded_ids(edit_builder, example_count)
    if len({resolved_site.unit_count for resolved_site in resolved_sites}) > 1:
        raise SiteError("These layers differ in their number of heads. Choose some with layers=.")
    shape = (
        len(ids),
        len(resolved_sites),
        resolved_sites[0].unit_count or 0,
        ids.shape[1],
        ids.shape[1],
    )
    validate_result_size(4 * int(np.prod(shape)), "Limit it with layers=, or use fewer prompts.")

    def merge_shards(shards: Iterator[ResultShard]) -> np.ndarray:
        pattern = np.empty(shape, np.float32)
        for shard in shards:
            _copy_shard_patterns(pattern, shard, resolved_sites)
        is_valid = (ids >= 0)[:, None, None]
        np.copyto(pattern, np.nan, where=~(is_valid[..., None] & is_valid[..., None, :]))
        return pattern

    pattern = record_activations(
        edit_builder.build_recording_plan(resolved_sites, range(example_count)),
        options,
        merge_shards,
    )
    token_coords = {"example": range(len(ids)), "pos": range(ids.shape[1])}
    head_coords = {
        "layer": [resolved_site.site.layer for resolved_site in resolved_sites],
        "head": range(shape[2]),
    }
    axes = ("example", "layer", "head", "pos", "key")
    return AttentionResult(
        model.name,
        xr.DataArray(pattern, token_coords | head_coords | {"key": token_coords["pos"]}, axes),
        xr.DataArray(model.encoder.get_label_array(ids), token_coords),
        xr.DataArray(ids, token_coords),
    )


def _get_padded_ids(edit_builder: EditBuilder, example_count: int) -> np.ndarray:
    """Return the `[example, pos]` token ids, with -1 at masked and padding positions."""
    ids = np.full((example_count, edit_builder.lengths[:example_count].max()), -1)
    for row, prompt in zip(ids, edit_builder.get_prompts()[:example_count], strict=True):
        if prompt.ids is None:
            raise InputError(
                "attention takes tokens. For other inputs, capture the site 'pattern'."
            )
        row[: prompt.length] = prompt.get_masked_ids()
    return ids


def _copy_shard_patterns(
    pattern: np.ndarray, shard: ResultShard, resolved_sites: list[ResolvedSite]
) -> None:
    for i, resolved_site in enumerate(resolved_sites):
        values = shard.by_sequence[resolved_site].transpose(1, 2).float().cpu().numpy()
        pattern[shard.sequences, i, :, : values.shape[2], : values.shape[3]] = values
