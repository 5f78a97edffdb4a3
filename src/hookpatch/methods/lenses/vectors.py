"""Patchscopes whose sources are vectors, such as steering vectors or the rows of a decoder."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hookpatch.engine import Options
from hookpatch.errors import InputError
from hookpatch.hooks.tensors import convert_to_tensor
from hookpatch.mappings import Affine
from hookpatch.methods.lenses.setup import PatchRow, PatchscopeSetup, decode_examples


def is_vector_source(source: Any) -> bool:
    return isinstance(source, Tensor | np.ndarray) and (
        source.is_floating_point() if isinstance(source, Tensor) else source.dtype.kind == "f"
    )


class VectorSetup(PatchscopeSetup):
    """Writes each vector at every target position. There is no source prediction to compare."""

    def _pair_prompts(self, source: Any, target: Any) -> None:
        self._vectors = torch.atleast_2d(convert_to_tensor(source).detach())
        if target is None:
            raise InputError("Vectors need a target prompt to be written into.")
        self._set_targets(target, len(self._vectors))
        self.is_comparable = False

    def decode_prompts(self) -> dict[str, Any]:
        return {"target": decode_examples(self.target, self.targets)}

    def resolve_layers(self, source_layer: Any, target_layer: Any) -> None:
        """Resolve the layers. `source_layer` names the vectors' layer, which `Affine` needs."""
        if source_layer is not None:
            super().resolve_layers(source_layer, target_layer)
        elif target_layer is None or isinstance(self.f, Affine):
            missing_argument = "source_layer" if isinstance(self.f, Affine) else "target_layer"
            raise InputError(
                f"Specify which layer the vectors belong to, with {missing_argument}=."
            )
        else:
            self.source = self.target
            super().resolve_layers(target_layer, None)
            self.axes = {"target_layer": self.axes["source_layer"]} if self.axes else {}
        shape = tuple(self._vectors.shape)
        width = next(iter(self.read_resolved_sites.values())).width
        if len(shape) != 2 or (shape[1] != width and self.f is None):
            raise InputError(f"Vectors of shape {shape} are neither [{width}] nor [n, {width}].")

    def resolve_positions(self, source_pos: Any, target_pos: Any) -> None:
        if not (isinstance(source_pos, int) and source_pos == -1):
            raise InputError("Vectors have no positions; leave source_pos out.")
        target = self._parse_position(-1 if target_pos is None else target_pos)
        self._target_positions = [
            prompt.resolve_position(target) for prompt in self.target.get_prompts(self.targets)
        ]
        self._source_positions = [[0]] * self.example_count
        self.columns = []

    def _get_example_order(self) -> list[int]:
        return list(range(self.example_count))

    def cache_source_states(self, examples: Sequence[int], options: Options) -> None:
        """Do nothing, because the vectors are already in memory."""

    def get_source_states(self, row: PatchRow, layer: int) -> Tensor:
        vector = self._vectors[row.example % len(self._vectors)]
        wrapper = self.source.wrapper  # Analyses compute in float32 or higher precision.
        dtype = torch.promote_types(wrapper.dtype, torch.float32)
        return vector.to(wrapper.device, dtype).expand(len(row.target_pos), -1)
