"""Patches edges by giving each reader of the residual stream its own input in a forward pass.

An edge input provider computes those inputs; `edge_inputs.py` defines two. Everything else runs
the model's own code.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hookpatch.engine import Pass
from hookpatch.hooks.resolved_sites import ResolvedSite
from hookpatch.hooks.state import patch_attribute
from hookpatch.methods.circuits.layer import Layer
from hookpatch.methods.circuits.readers import Projection
from hookpatch.methods.circuits.stream import ResidualStream
from hookpatch.utils.transfers import DeviceIndex, IndexBuffer


class ReaderInputs(NamedTuple):
    """The reader at `reader_indices[i]` receives `inputs[i]`. All others receive `default`."""

    default: Tensor
    reader_indices: DeviceIndex
    inputs: Tensor


type ReaderInputFunction = Callable[[Tensor], ReaderInputs]
"""Computes the inputs of a group of readers from their `[token, d]` residual stream state."""

type EdgeInputProvider = Callable[[np.ndarray, IndexBuffer], ReaderInputFunction]
"""Builds a `ReaderInputFunction` from readers that share a residual state, and an index buffer."""


def rewire_readers(forward_pass: Pass, stream: ResidualStream, provider: EdgeInputProvider) -> None:
    """Add hooks so that `provider` sets the input of each reader, before the reader's norm."""
    graph = stream.graph

    def add_reader_hook(resolved_site: ResolvedSite, reader: int) -> None:
        input_fn = provider(np.array([reader]), forward_pass.indices)
        forward_pass.add_hook_fn(resolved_site, functools.partial(_replace_reader_input, input_fn))

    for i, layer in enumerate(stream.layers):
        saved_residual: list[Tensor] = []
        forward_pass.callback(saved_residual.clear)
        forward_pass.add_hook_fn(
            layer.resolved_sites["resid_pre"], functools.partial(_save_activation, saved_residual)
        )
        for projection in layer.projections:
            module = projection.call.module
            input_fn = provider(
                graph.get_first_reader_index(i) + projection.readers, forward_pass.indices
            )
            forward = functools.partial(
                _project_per_reader, layer, projection, module.forward, input_fn, saved_residual
            )
            forward_pass.enter_context(patch_attribute(module, "forward", forward))
        add_reader_hook(layer.resolved_sites["mlp_in"], graph.get_first_reader_index(i + 1) - 1)
    add_reader_hook(stream.output, len(graph.readers) - 1)


def _replace_reader_input(input_fn: ReaderInputFunction, activation: Tensor) -> Tensor:
    reader_inputs = input_fn(activation.flatten(0, 1))
    return (
        (reader_inputs.inputs[0] if len(reader_inputs.inputs) else reader_inputs.default)
        .to(activation)
        .reshape(activation.shape)
    )


def _save_activation(saved: list[Tensor], activation: Tensor) -> Tensor:
    saved[:] = [activation]
    return activation


def _project_per_reader(
    layer: Layer, projection: Projection, forward: Callable, input_fn: ReaderInputFunction,
    saved_residual: list[Tensor], x: Tensor,
) -> Tensor:  # fmt: skip
    """Compute `projection`, taking each reader's output columns from that reader's own input."""
    reader_inputs = input_fn(saved_residual[0].flatten(0, 1))
    width = projection.columns.size
    if len(reader_inputs.inputs) < len(projection.readers):
        output = forward(layer.apply_norm(reader_inputs.default[None], x))[0]
    else:
        output = x.new_empty(len(reader_inputs.default), width)
    if len(reader_inputs.inputs):
        with patch_attribute(projection.call.module, "forward", forward):
            weights = projection.get_weights(x)
        biases = projection.split_output(forward(x.new_zeros(1, 1, x.shape[-1]))[0]).detach()
        covers_all_columns = (
            len(reader_inputs.inputs) == len(projection.readers) and projection.is_in_order
        )
        if not covers_all_columns:
            reader_indices = reader_inputs.reader_indices(x.device)
            columns = projection.device_columns(x.device)[reader_indices]
            weights = weights[reader_indices]
            biases = biases[:, reader_indices]
        reader_outputs = torch.bmm(layer.apply_norm(reader_inputs.inputs, x), weights.mT).transpose(
            0, 1
        )
        reader_outputs = (reader_outputs + biases.to(x)).flatten(1)
        output = (
            reader_outputs
            if covers_all_columns
            else output.index_copy(1, columns.flatten(), reader_outputs)
        )
    return output.reshape(*x.shape[:-1], width)
