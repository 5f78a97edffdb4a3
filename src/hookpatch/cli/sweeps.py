"""The command `hookpatch sweep`."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import hookpatch as hp
from hookpatch.cli.options import (
    DataOptions,
    JobOptions,
    ModelOptions,
    make_option,
    parse_int_list,
    with_option_groups,
)
from hookpatch.errors import InputError


@with_option_groups
def sweep(
    model: ModelOptions,
    data: DataOptions,
    job: JobOptions,
    site: Annotated[
        str, make_option("site", "A kind of site, or a glob of module paths.")
    ] = "head",
    by: Annotated[str | None, make_option("by", "The axes that vary, such as layer,pos.")] = None,
    layers: Annotated[str | None, make_option("layers", "Such as 0,3,8-11. [default: all]")] = None,
    stack: Annotated[
        Literal["encoder", "decoder", "cross"] | None,
        make_option("stack", "Of an encoder-decoder."),
    ] = None,
    direction: Annotated[
        Literal["denoise", "noise"],
        make_option("direction", "Clean into corrupted, or the reverse."),
    ] = "denoise",
    fill: Annotated[
        Literal["zero", "mean", "resample"] | None,
        make_option("fill", "Ablate the clean prompts with this. [default: patch; on texts, zero]"),
    ] = None,
    column: Annotated[
        str | None, make_option("column", "The dataset's column of texts or chats, to ablate.")
    ] = None,
    top_k: Annotated[int, make_option("top_k", "How many cells to print.", min=1)] = 10,
) -> None:
    """Patch or ablate one site at a time; print the top cells; write the heatmap and the result."""
    grid: dict[str, Any] = {
        "site": site,
        "layers": parse_int_list("--layers", layers),
        "stack": stack,
    }
    grid["by"] = by and [axis.strip() for axis in by.split(",")]
    run_sweep = _build_sweep_fn(data, column, fill, direction)
    with job.manage_checkpoint("sweep", model, data, grid, direction, fill, column) as options:
        result = run_sweep(model.load_model(), **grid, **options)
        job.write_result("sweep", result, result.plot(), result.text(top_k))


def _build_sweep_fn(
    data: DataOptions, column: str | None, fill: Any, direction: Any
) -> Callable[..., hp.SweepResult]:
    """Read the dataset, and return a function that sweeps it, given the model and the options."""
    is_text_dataset = column is not None or data.is_text_dataset()
    if (fill or is_text_dataset) and (direction != "denoise" or data.align):
        raise InputError("An ablation has one run, so --direction and --align do not apply.")
    if is_text_dataset:
        texts = data.read_texts(column)
        metric = hp.loss() if data.metric == "loss" else hp.kl_divergence()
        return partial(hp.ablation_sweep, inputs=texts, metric=metric, fill=fill or "zero")
    pairs = data.read_pairs()
    metric = data.build_metric(pairs)
    align = data.align
    if fill:
        return partial(hp.ablation_sweep, inputs=pairs, metric=metric, fill=fill)
    return partial(hp.patch_sweep, clean=pairs, metric=metric, direction=direction, align=align)
