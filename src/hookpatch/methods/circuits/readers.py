"""Finds the output columns of the linear layers through which each head reads the residual."""

import functools
import itertools
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from hookpatch.adapters.blocks import Block, is_norm, is_projection
from hookpatch.adapters.derived import get_effective_weight
from hookpatch.adapters.probe import repeat_example, use_probe_mode
from hookpatch.adapters.site_validation import generate_noise_like
from hookpatch.adapters.structure import ModelStructure
from hookpatch.adapters.trace import ALIAS_FUNCTIONS, Call
from hookpatch.engine import gradients
from hookpatch.errors import SiteError
from hookpatch.hooks.hook_points import Hooks, ModuleOutput
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.hooks.state import StopPass, disable_inference_mode, set_grad_mode
from hookpatch.utils.transfers import DeviceIndex, IndexBuffer


@dataclass(frozen=True, eq=False)
class Projection:
    """A linear layer through which attention reads the residual stream."""

    call: Call
    readers: np.ndarray
    """The indices of its readers, in the layer's concatenated list of q, k and v readers."""
    columns: np.ndarray
    """The output columns of each reader, `[reader, k]`."""

    @functools.cached_property
    def is_in_order(self) -> bool:
        """Whether each reader's outputs directly follow those of the reader before it."""
        return bool((np.diff(self.columns.ravel()) == 1).all())

    @functools.cached_property
    def device_columns(self) -> DeviceIndex:
        return IndexBuffer().add_array(self.columns)

    @functools.cached_property
    def device_readers(self) -> DeviceIndex:
        return IndexBuffer().add_array(self.readers)

    def split_output(self, output: Tensor) -> Tensor:
        """Split a `[..., out]` tensor into `[..., reader, k]`."""
        if self.is_in_order:
            return output.unflatten(-1, self.columns.shape)
        return output[..., self.device_columns(output.device)]

    def get_weights(self, like: Tensor) -> Tensor:
        """Return the readers' `[reader, k, d]` weights. `like` is a sample input of the module."""
        matrix = get_effective_weight(self.call.module, like).detach().to(like.device)
        return self.split_output(matrix).permute(1, 2, 0)

    def add_to_readers(self, by_reader: Tensor, values: Tensor) -> None:
        """Add `values`, one row for each of `readers`, to those rows of the layer's `by_reader`."""
        first, last = self.readers[[0, -1]]
        if last - first + 1 == len(self.readers):
            by_reader[first : last + 1].add_(values)
        else:
            by_reader.index_add_(0, self.device_readers(values.device), values)


def find_input_projections(block: Block) -> tuple[nn.Module | None, list[Call]]:
    """Return the pre-attention norm, if any, and the linear layers that read its output.

    Raises `SiteError` if attention reads the residual stream in any other way.
    """
    branch = block.find_attention_branch(block.attention_nodes[0])
    source = block.stream[0]
    assert branch is not None
    reader = block.find_reader(source, branch.nodes)
    norm = reader if reader and is_norm(reader) and reader.output else None
    source = (norm.output if norm and norm.output else source).origin
    projections = [
        call
        for call in block.call.find_outermost_calls(is_projection)
        if call.input and call.input.origin is source and call.output in branch.nodes
    ]
    for node in branch.nodes:
        reads_source = node.function not in ALIAS_FUNCTIONS and any(
            i.origin is source for i in node.inputs
        )
        if reads_source and not any(call.is_active_at(node.timestamp) for call in projections):
            raise SiteError("its attention reads the stream other than through linear layers")
    if not projections or any(len(call.output_shape or ()) != 3 for call in projections):
        raise SiteError("its attention does not read the stream through linear layers")
    return norm.module if norm else None, projections


def assign_columns_to_readers(
    structure: ModelStructure, projections: list[Call], resolved_sites: dict[str, ResolvedSite]
) -> list[np.ndarray]:
    """For each projection, return the reader that each output column affects most strongly."""
    has_qkv = "q" in resolved_sites
    probed_sites = [
        resolved_sites[kind]
        for kind in (("q", "k", "v", "head") if has_qkv else ("pattern", "head"))
    ]
    column_readers = []
    for squares in _compute_squared_gradients(structure, projections, probed_sites):
        direct, through_heads = np.split(squares, [-(resolved_sites["head"].unit_count or 0)])
        sensitivities = (_compute_qkv_sensitivities if has_qkv else _compute_pattern_sensitivities)(
            direct, through_heads.sum(1)
        )
        if not (sensitivities.max(0) > 0.5 * sensitivities.sum(0)).all():
            raise SiteError("its heads do not each have their own part of a projection")
        column_readers.append(sensitivities.argmax(0))
    return column_readers


def _compute_qkv_sensitivities(inputs: np.ndarray, heads: np.ndarray) -> np.ndarray:
    """Return `[reader, column]` sensitivities, measured at q, k and v.

    A column that affects a head's output but not q, k or v is a gate, and is assigned to the query.
    """
    direct = inputs.sum(1)
    return np.where(direct.any(0), direct, np.pad(heads, ((0, len(direct) - len(heads)), (0, 0))))


def _compute_pattern_sensitivities(pattern: np.ndarray, heads: np.ndarray) -> np.ndarray:
    """Return `[reader, column]` sensitivities, measured at the attention pattern's last row.

    That row depends on keys at every position, on queries at the last position, and on no values.
    """
    keys = pattern[:, :-1].sum(1)
    return np.concatenate([pattern[:, -1] * ~keys.any(0), keys, heads * ~pattern.any((0, 1))])


@disable_inference_mode()
def _compute_squared_gradients(
    structure: ModelStructure, projections: list[Call], resolved_sites: list[ResolvedSite]
) -> list[np.ndarray]:
    """Return the squared gradients at each projection's output, `[head, pos, column]`.

    The first axis concatenates the heads of all `resolved_sites`. Each head uses one batch row.
    """
    starts = [
        0,
        *itertools.accumulate(resolved_site.unit_count or 0 for resolved_site in resolved_sites),
    ]
    row_count = starts[-1]
    terms = []
    leaves: gradients.Leaves = {}

    def add_random_term(start: int, last_only: bool, activation: Tensor) -> Tensor:
        heads = torch.arange(activation.shape[2], device="cpu")
        head_activations = activation[start + heads, -1 if last_only else slice(None), heads]
        terms.append(
            (head_activations * generate_noise_like(torch.ones_like(head_activations))).sum()
        )
        if len(terms) == len(resolved_sites):
            raise StopPass
        return activation

    with use_probe_mode(structure.wrapper), set_grad_mode(True), Hooks() as hooks:
        for call in projections:
            hooks.add_hook(
                ModuleOutput(call.module),
                functools.partial(gradients.add_gradient_leaf, leaves, call),
            )
        for resolved_site, start in zip(resolved_sites, starts, strict=False):
            resolved_site.add_hook(
                hooks,
                functools.partial(add_random_term, start, resolved_site.has_key_axis),
                row_count,
            )
        with suppress(StopPass):
            structure.wrapper(repeat_example(structure.example, row_count))
        output_gradients = torch.autograd.grad(
            terms, [leaves[c] for c in projections], materialize_grads=True
        )
    return [gradient.float().square().cpu().numpy() for gradient in output_gradients]


def build_projection(call: Call, column_readers: np.ndarray) -> Projection:
    readers, counts = np.unique(column_readers, return_counts=True)
    if len(set(counts)) > 1:
        raise SiteError("one projection gives its heads parts of different widths")
    return Projection(
        call, readers, np.argsort(column_readers, kind="stable").reshape(len(readers), -1)
    )
