"""Data parallelism: the `torch.distributed` process group, reductions and consistency checks."""

import atexit
import datetime
import functools
import os
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from hookpatch.engine.options import Options
from hookpatch.engine.plan import Plan
from hookpatch.engine.runner import fingerprint
from hookpatch.errors import InputError

# Ranks synchronize only at the end, which one rank may reach hours before another.
_TIMEOUT = datetime.timedelta(days=2)


def join_process_group() -> tuple[int, int]:
    """Return this process's rank and the world size, initializing the process group if needed."""
    if not dist.is_initialized():
        if "RANK" not in os.environ:
            raise InputError("distributed=True needs a process group: start this with torchrun.")
        dist.init_process_group("gloo", timeout=_TIMEOUT)
        atexit.register(_destroy_process_group)
    return dist.get_rank(), dist.get_world_size()


def _destroy_process_group() -> None:
    """Destroy the process group. If its threads outlive Python, they may abort the process."""
    _get_cpu_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def sum_over_ranks(array: np.ndarray) -> np.ndarray:
    """Return the sum of an array over all ranks."""
    tensor = torch.from_numpy(array).clone()
    dist.all_reduce(tensor, group=_get_cpu_group(dist.group.WORLD))
    return tensor.numpy()


@functools.lru_cache(maxsize=1)
def _get_cpu_group(world: object) -> Any:
    """Return a gloo group of all ranks. The user's group may support only GPUs, or time out."""
    return dist.new_group(backend="gloo", timeout=_TIMEOUT)


def gather_integers(value: int) -> list[int]:
    """Return the `value` of each rank."""
    values = np.zeros(dist.get_world_size(), dtype=np.int64)
    values[dist.get_rank()] = value
    return sum_over_ranks(values).tolist()


def validate_same_digest(digest: str) -> None:
    """Raise `InputError` unless every rank has the same `digest` of its task."""
    if len(set(gather_integers(fingerprint.convert_to_integer(digest)))) > 1:
        raise InputError(
            "The ranks were given different models, examples or settings. Give each the whole "
            "dataset; hookpatch divides it."
        )


def validate_same_plan(plan: Plan, options: Options, settings: Any = None) -> None:
    """Raise `InputError` if `plan` differs between a sharded model's ranks, whose results mix."""
    if rank_group := plan.structure.wrapper.rank_group:
        schedule = options.batch_size, options.rung, options.checkpoint is None
        digest = fingerprint.compute_digest(fingerprint.describe_plan(plan), schedule, settings)
        if not rank_group.is_same_on_all_ranks(fingerprint.convert_to_integer(digest)):
            raise InputError(
                "The ranks of this sharded model were given different examples or settings. "
                "They compute each pass together, so give every rank the same arguments. A "
                "function counts as different if it refers to the rank or to its device's name."
            )
