"""Activation patching."""

from hookpatch.engine import (
    ExecutorName,
    Options,
)
from hookpatch.experiment.preparing import prepare_paired_experiment
from hookpatch.hooks.sites import LayerSelection, Stack
from hookpatch.hooks.undo_log import restore_state_on_error
from hookpatch.inputs.encoder import Inputs
from hookpatch.inputs.pairing import Align, PatchDirection
from hookpatch.methods.sweeps.grid import Axes, Grid, Positions, Sites
from hookpatch.methods.sweeps.labelling import build_sweep_result
from hookpatch.metrics.builtin import MetricLike
from hookpatch.model import ModelLike
from hookpatch.results.sweep import SweepResult
from hookpatch.utils.files import PathLike


@restore_state_on_error
def patch_sweep(
    model: ModelLike,
    clean: Inputs,
    corrupted: Inputs | None = None,
    metric: MetricLike = None,
    *,
    site: Sites = None,
    by: Axes = None,
    layers: LayerSelection = None,
    pos: Positions = None,
    stack: Stack | None = None,
    direction: PatchDirection = "denoise",
    align: Align = None,
    batch_size: int | None = None,
    progress: bool | None = None,
    rung: ExecutorName | None = None,
    checkpoint: PathLike | None = None,
    distributed: bool = False,
) -> SweepResult:
    """Patch activations from one run into the other, one cell at a time, and score each exactly.

    Args:
        model: A model name, a directory, an `nn.Module`, or the result of `wrap`.
        clean, corrupted: Paired inputs: text, chats, tensors or the model's keyword arguments. A
            `Pairs` object provides both.
        metric: A metric such as `logit_diff(...)`, or a function `(logits, example) -> [rows]`. By
            default the logit of the clean run's top token, minus the mean logit.
        site: A kind, a `Site`, a glob of module paths, or a list of cells. A cell is one site, or
            a tuple of sites that are patched together. By default `resid_pre` for a transformer,
            and the input and every submodule for any other model.
        by: The axes to sweep over: "layer", "pos", "head", "neuron", "feature" (for a basis) and
            "key" (for an attention pattern). Any other axis is patched in full. The default is
            layer by head for a site with heads, layer by feature for a site with a basis, and
            otherwise layer by position. Paths and lists have the axis "site" instead of "layer".
            The axis "feature" omits features whose latents no patch would change.
        layers: Limits the sweep to these layers.
        pos: Limits the sweep to these positions. In a mapping, the keys name the columns, and a
            list value has one position per example. By default the columns are the named positions
            of `Pairs`; else token indices, if the examples are aligned; else token roles.
            `slice(None)` selects token indices.
        stack: "encoder", "decoder" or "cross", for an encoder-decoder model.
        direction: "denoise" writes clean activations into the corrupted run; "noise" the reverse.
        align: "ends" aligns prompts of different lengths.
        batch_size: The maximum number of rows per forward pass. By default it fits free memory.
        progress: Whether to show a progress bar. By default one appears after two seconds.
        rung: The fastest executor that may be used; "plain" disables all optimizations.
        checkpoint: A directory in which to save progress. Repeating the call resumes from it.
        distributed: Whether to shard the examples across the ranks of `torchrun`.

    Returns:
        A `SweepResult` with the axes `example` and those of `by`.

    Example:
        >>> model, pairs = hp.wrap("gpt2"), hp.read_pairs()[:4]
        >>> heads = hp.patch_sweep(model, pairs, site="head", layers=[9, 10])
        >>> heads.top(2)["name"].tolist()
        ['attn_L10_H7', 'attn_L9_H9']
    """
    options = Options(batch_size, progress, rung, checkpoint, distributed)
    experiment = prepare_paired_experiment(
        model, clean, corrupted, metric, direction, align, options
    )
    grid = Grid(experiment, site, by, layers, pos, stack)
    return build_sweep_result(
        grid, experiment.run_cells(grid.build_cells()), direction
    ).emit_warnings()
