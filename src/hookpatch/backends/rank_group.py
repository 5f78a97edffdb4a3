"""The ranks that hold the shards of one model, and the collective operations among them.

These ranks run every forward pass together, so they must have the same data and follow the same
control flow.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
lazy from torch.distributed.tensor import DTensor, Shard

from hookpatch.hooks.undo_log import cache_per_call
from hookpatch.utils import compat


@dataclass(frozen=True)
class RankGroup:
    mesh: Any

    @property
    def is_first_rank(self) -> bool:
        return not any(self.mesh.get_coordinate())

    def gather_integers(self, value: int) -> list[int]:
        """Return each rank's `value`, in the order of the mesh."""
        with compat.disable_torch_functions():
            local = torch.tensor([value], device=self.mesh.device_type)
            sharded = DTensor.from_local(local, self.mesh, [Shard(0)] * self.mesh.ndim)
            return sharded.full_tensor().tolist()

    def is_same_on_all_ranks(self, value: int) -> bool:
        return len(set(self.gather_integers(value))) == 1

    def is_true_on_any_rank(self, value: bool) -> bool:
        return any(self.gather_integers(int(value)))

    def broadcast_tensor(self, tensor: Tensor) -> Tensor:
        """Return the first rank's `tensor` on every rank. Shapes and dtypes must match."""
        with compat.disable_torch_functions():
            buffer = tensor.detach().to(self.mesh.device_type, copy=True).contiguous()
            for group in self.mesh.get_all_groups():
                dist.broadcast(buffer, group=group, group_src=0)
            return buffer.to(tensor.device)

    def broadcast_bytes(self, data: bytes) -> bytes:
        """Return the first rank's `data` on every rank."""
        if not (size := self.gather_integers(len(data))[0]):
            return b""
        buffer = torch.frombuffer(
            bytearray(data if self.is_first_rank else size), dtype=torch.uint8
        )
        return self.broadcast_tensor(buffer).numpy().tobytes()


@cache_per_call
def find_rank_group(root: nn.Module) -> RankGroup | None:
    """Return the rank group of `root`, or None if it is not sharded."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    shards: list[Any] = [p for p in root.parameters() if compat.is_dtensor(p)]
    meshes = [shard.device_mesh for shard in shards]
    return RankGroup(max(meshes, key=lambda mesh: mesh.size())) if meshes else None
