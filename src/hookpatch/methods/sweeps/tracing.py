"""Causal tracing (Meng et al. 2022), which finds the hidden states that restore a noised fact."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import nn

from hookpatch.adapters.arithmetic import analysis_mode
from hookpatch.adapters.wrapper import ModelWrapper
from hookpatch.engine import (
    ExecutorName,
    Options,
)
from hookpatch.errors import InputError, SiteError, validate_minimum
from hookpatch.experiment.edit_builder import EditBuilder, build_value_index_table
from hookpatch.experiment.preparing import prepare_experiment
from hookpatch.hooks.edits import AdditiveValue, Edit, TableLookup
from hookpatch.hooks.hook_points import ModuleOutput
from hookpatch.hooks.sites import Position, Site, Stack, normalize_position
from hookpatch.hooks.undo_log import restore_state_on_error
from hookpatch.inputs.answers import Answers, broadcast_answers
from hookpatch.inputs.encoder import Inputs, normalize_inputs
from hookpatch.inputs.examples import Examples
from hookpatch.inputs.pairing import PairAlignment
from hookpatch.inputs.positions import pad_indices
from hookpatch.methods.sweeps.grid import Grid
from hookpatch.methods.sweeps.labelling import build_sweep_result
from hookpatch.metrics.builtin import prob
from hookpatch.model import Model, ModelLike, wrap
from hookpatch.results.sweep import SweepResult
from hookpatch.utils.containers import to_builtin
from hookpatch.utils.files import PathLike

TOKEN_GROUPS = (
    *("first subject token", "middle subject tokens", "last subject token"),
    *("first subsequent token", "further tokens", "last token"),
)


@restore_state_on_error
def causal_trace(
    model: ModelLike,
    prompts: Inputs,
    subjects: Position | list[Position],
    answers: Answers,
    *,
    site: str = "resid_post",
    stack: Stack | None = None,
    noise: float | None = None,
    samples: int = 10,
    window: int = 1,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool | None = None,
    rung: ExecutorName | None = None,
    checkpoint: PathLike | None = None,
    distributed: bool = False,
) -> SweepResult:
    """Add noise to each subject's embeddings, restore one state at a time, and score the answer.

    Args:
        subjects: The subject's text, or any other position. A list has one subject per prompt.
        answers: The expected continuation of each prompt. Its probability is the metric.
        site: "resid_post", or "mlp_out" or "attn_out" with a wider `window`.
        stack: The stack to restore in an encoder-decoder model. By default "encoder".
        noise: The standard deviation of the noise. By default 3 times that of the token embeddings.
        samples: The number of noise samples to average over. Every cell uses the same samples.
        window: The number of layers, centred on each layer, that are restored together.
        seed: The seed for the noise.
        batch_size, progress, rung, checkpoint, distributed: As in `patch_sweep`.

    Returns:
        A `SweepResult` by (example, layer, pos). For several facts, `pos` is the six groups of
        tokens of Meng et al. (2022). `.correct` flags the facts that the model gets wrong.

    Example:
        >>> trace = hp.causal_trace("gpt2", "Steve Jobs was the founder of", "Steve Jobs", " Apple")
        >>> trace.patched.shape, trace.correct
        ((1, 12, 7), [True])
    """
    validate_minimum("seed", seed, 0, maximum=None)
    validate_minimum("samples", samples, 1, maximum=10_000)
    validate_minimum("window", window, 1, maximum=None)
    if noise is not None and not 0 < noise < np.inf:
        raise InputError(f"noise={noise!r} must be a positive number.")
    model = wrap(model)
    prompts = normalize_inputs(prompts)
    if not isinstance(prompts, list) or any(isinstance(prompt, Mapping) for prompt in prompts):
        prompts = model.encoder.encode(prompts, "prompt")
    answers = [set(example_answers) for example_answers in broadcast_answers(answers, len(prompts))]
    spans = _find_subject_positions(model, prompts, subjects)
    options = Options(batch_size, progress, rung, checkpoint, distributed)
    experiment = prepare_experiment(model, prompts, prob(answers), options).repeat_sequences(
        samples
    )
    experiment = experiment.replace_corrupted(experiment.edit_builder.clean, PairAlignment())
    clean, corrupted = experiment.plan_inputs
    noise_edits = (
        _build_noise_edit(experiment.edit_builder, spans, noise, samples, seed),
        *corrupted.persistent_edits,
    )
    experiment = replace(
        experiment,
        plan_inputs=(clean, replace(corrupted, persistent_edits=noise_edits)),
        direction="denoise",
    )
    stack = stack or experiment.edit_builder.structure.main_stack
    resolved_sites = experiment.edit_builder.resolve_site(Site(site, stack=stack))
    layers = [resolved_site.site.layer or 0 for resolved_site in resolved_sites]
    windows = [
        tuple(Site(site, n, stack=stack) for n in layers if 0 <= n - layer + window // 2 < window)
        for layer in layers
    ]
    grid = Grid(experiment, windows, by="pos", pos=slice(None))
    window_result = build_sweep_result(
        grid, experiment.run_cells(grid.build_cells()), "causal trace, denoise"
    )
    result = _relabel_by_layer(window_result, layers, Site(site, stack=stack))
    # The decoder's prompt contains no subject, so its tokens cannot be grouped.
    is_by_token = len(prompts) == 1 or resolved_sites[0].in_decoder
    noised_labels: Sequence = (
        () if resolved_sites[0].in_decoder else spans[0] if is_by_token else TOKEN_GROUPS[:3]
    )
    result.about = replace(result.about, noised=list(noised_labels))
    return (result if is_by_token else _average_token_groups(result, spans)).emit_warnings()


def _find_subject_positions(
    model: Model, prompts: list[Any] | Examples, subjects: Any
) -> list[list[int]]:
    subjects = to_builtin(subjects)
    subjects = subjects if isinstance(subjects, list) else [subjects] * len(prompts)
    if len(subjects) != len(prompts):
        raise InputError(f"There are {len(subjects)} subjects for {len(prompts)} prompt(s).")
    encoded = model.get_prompts(model.encoder.encode(prompts, "prompt"))
    spans = [
        sorted(encoded_prompt.resolve_position(normalize_position(subject)))
        for encoded_prompt, subject in zip(encoded, subjects, strict=True)
    ]
    placeholders = set(model.wrapper.placeholder_token_ids.values())
    for prompt, span in zip(encoded, spans, strict=True):
        if prompt.ids is None or placeholders & {prompt.ids[i] for i in span}:
            raise InputError(
                f"The subject of example {prompt.index} is not text, so it has no embedding to "
                "noise. Add noise to the input yourself, and give both versions to patch_sweep."
            )
    return spans


def _build_noise_edit(
    edit_builder: EditBuilder,
    spans: list[list[int]],
    noise_std: float | None,
    sample_count: int,
    seed: int,
) -> Edit:
    """Return the edit that adds noise at each subject. Each fact's generator is seeded afresh."""
    wrapper = edit_builder.structure.wrapper
    [resolved_site] = edit_builder.resolve_site(
        Site("embed", stack=edit_builder.structure.main_stack)
    )
    if wrapper.embedding is None or resolved_site.point != ModuleOutput(wrapper.embedding):
        raise SiteError(
            "Causal tracing needs the model's first nn.Embedding to be its token embedding."
        )
    noise_std = (
        3 * _estimate_embedding_std(wrapper.embedding, wrapper) if noise_std is None else noise_std
    )
    positions = edit_builder.align_positions(pad_indices(spans))
    table = torch.zeros(
        len(spans), sample_count, positions.shape[1], resolved_site.width, device="cpu"
    )
    for fact_index, span in enumerate(spans):
        generator = torch.Generator().manual_seed(seed)
        table[fact_index, :, : len(span)] = torch.randn(
            sample_count, len(span), resolved_site.width, generator=generator, device="cpu"
        )
    rows = edit_builder.example_indices * sample_count + np.arange(len(positions)) % sample_count
    slots = build_value_index_table(positions, np.arange(positions.shape[1]))
    return Edit(
        resolved_site,
        AdditiveValue(TableLookup(noise_std * table.flatten(0, 1), rows, slots)),
        None,
        positions,
    )


def _estimate_embedding_std(embedding: nn.Module, wrapper: ModelWrapper) -> float:
    """Estimate the standard deviation of the token embeddings from up to 4,096 of them."""
    ids = (
        torch.linspace(0, getattr(embedding, "num_embeddings", 1) - 1, 4096, device="cpu")
        .long()
        .unique()
    )
    with analysis_mode(wrapper):
        return float(embedding.forward(ids[None].to(wrapper.device)).float().std())


def _relabel_by_layer(result: SweepResult, layers: list[int], site: Site) -> SweepResult:
    """Return `result` with each window labelled by its centre layer."""
    patched, absent = (
        values.rename(site="layer").assign_coords(layer=layers)
        for values in (result.patched, result.absent)
    )
    about = replace(result.about, is_trace=True, kind=site.kind, stack=site.stack)
    return SweepResult(about, patched, result.clean, result.corrupted, absent)


def _average_token_groups(result: SweepResult, spans: list[list[int]]) -> SweepResult:
    """Average each fact's scores within each of `TOKEN_GROUPS`. Empty groups are marked absent."""
    patched = np.full((*result.patched.shape[:2], len(TOKEN_GROUPS)), np.nan)
    absent = np.ones(patched.shape, dtype=bool)
    for fact_index, span in enumerate(spans):
        token_count = int((~result.absent[fact_index, 0]).sum())
        subsequent_positions = list(range(span[-1] + 1, token_count))
        groups = (
            span[:1],
            span[1:-1],
            span[-1:],
            subsequent_positions[:1],
            subsequent_positions[1:-1],
            [token_count - 1],
        )
        for group_index, tokens in enumerate(groups):
            if tokens:
                patched[fact_index, :, group_index] = result.patched.values[fact_index][
                    :, tokens
                ].mean(1)
                absent[fact_index, :, group_index] = False
    coords = {axis: result.patched[axis].values for axis in ("example", "layer")} | {
        "pos": list(TOKEN_GROUPS)
    }
    arrays = (
        xr.DataArray(patched, coords),
        result.clean,
        result.corrupted,
        xr.DataArray(absent, coords),
    )
    return SweepResult(result.about, *arrays)
