"""Saves completed result shards to disk, so that an interrupted task can resume."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from hookpatch.backends.rank_group import RankGroup
from hookpatch.errors import InputError
from hookpatch.utils import files

_STATE_FILENAME = "state.safetensors"
_OUTPUT_SAMPLE_KEY = "output sample"


@dataclass
class ResultShard:
    """The results for some sequences: tensors with one row per sequence, and sums over them."""

    sequences: np.ndarray
    by_sequence: dict[Any, Tensor]
    """Only entries with string keys can be saved."""
    totals: dict[str, Tensor]
    executor_index: int
    """The index in `EXECUTOR_NAMES` of the executor that computed this shard."""
    output_sample: Tensor
    """The output sample of the first sequence, used to detect that the model has changed."""
    by_item: Tensor
    """Each task item's output for the first sequence, used for the same purpose."""


class Checkpoint:
    """The result shards of one task, in a subdirectory named after the task's digest.

    With a sharded model, only the first rank accesses the disk, and it broadcasts what it reads.
    All ranks therefore resume from the same shards, with or without a shared file system.
    """

    def __init__(
        self, directory: files.PathLike, digest: str, rank_group: RankGroup | None
    ) -> None:
        self.directory = Path(directory) / digest
        self._rank_group = rank_group
        self._owns_files = rank_group is None or rank_group.is_first_rank

    def load_valid_shards(
        self, pending: set[int], is_valid: Callable[[ResultShard], bool]
    ) -> Iterator[ResultShard]:
        """Yield saved shards whose sequences are all in `pending`, and remove those from the set.

        A digest cannot cover everything, so `is_valid` must check each shard against the model.
        """
        for _, shard in self._read_shards():
            if pending.issuperset(shard.sequences.tolist()) and is_valid(shard):
                pending.difference_update(shard.sequences.tolist())
                yield shard

    def discard_shards(self, sequences: set[int], is_invalid: Callable[[ResultShard], Any]) -> None:
        """Delete the shards that contain any of `sequences` and for which `is_invalid` is true."""
        for path, shard in self._read_shards():
            if (
                sequences.intersection(shard.sequences.tolist())
                and is_invalid(shard)
                and self._owns_files
            ):
                path.unlink(missing_ok=True)

    def _read_shards(self) -> Iterator[tuple[Path, ResultShard]]:
        names = "/".join(sorted(path.name for path in self.directory.glob("part-*.safetensors")))
        for name in filter(None, self._broadcast_bytes(names.encode()).decode().split("/")):
            # Another rank may have deleted the file since it was listed.
            if (data := self._read_file(path := self.directory / name)) is not None:
                yield path, _parse_shard(path, data)

    def _read_file(self, path: Path) -> bytes | None:
        """Return the first rank's content of `path`, or None if there is no such file."""
        try:
            prefixed_data = b"+" + path.read_bytes() if self._owns_files else b""
        except FileNotFoundError:
            prefixed_data = b""
        except OSError as error:
            raise InputError(f"{path} could not be read: {error.strerror}.") from error
        prefixed_data = self._broadcast_bytes(prefixed_data)
        return prefixed_data[1:] if prefixed_data else None

    def _broadcast_bytes(self, data: bytes) -> bytes:
        return self._rank_group.broadcast_bytes(data) if self._rank_group else data

    def read_state(self) -> tuple[dict[str, Tensor], Tensor] | None:
        """Return the tensors and output sample last passed to `save_state`, or None."""
        if (data := self._read_file(self.directory / _STATE_FILENAME)) is None:
            return None
        with _parse_tensors(self.directory / _STATE_FILENAME, data) as tensors:
            return tensors, tensors.pop(_OUTPUT_SAMPLE_KEY)

    def save_state(self, tensors: dict[str, Tensor], output_sample: Tensor) -> None:
        self._write_tensors(
            self.directory / _STATE_FILENAME, tensors | {_OUTPUT_SAMPLE_KEY: output_sample}
        )

    def save_shard(self, shard: ResultShard) -> None:
        tensors = {f"={name}": values for name, values in shard.by_sequence.items()}
        tensors |= {f"+{name}": values for name, values in shard.totals.items()}
        path = self.directory / f"part-{secrets.token_hex(8)}.safetensors"
        tensors |= {
            "runs": torch.tensor(shard.sequences, device="cpu"),
            "rung": torch.tensor(shard.executor_index, device="cpu"),
        }
        self._write_tensors(
            path, tensors | {_OUTPUT_SAMPLE_KEY: shard.output_sample, "by_item": shard.by_item}
        )

    def _write_tensors(self, path: Path, tensors: dict[str, Tensor]) -> None:
        if self._owns_files:
            cpu_tensors = {
                name: values.cpu().contiguous().clone() for name, values in tensors.items()
            }
            files.write_files({path: safetensors.torch.save(cpu_tensors)})


@contextmanager
def _parse_tensors(path: Path, data: bytes) -> Iterator[dict[str, Tensor]]:
    try:
        yield safetensors.torch.load(data)
    except (KeyError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path} is damaged ({error}). Delete it to recompute that result shard."
        ) from error


def _parse_shard(path: Path, data: bytes) -> ResultShard:
    with _parse_tensors(path, data) as tensors:
        names = "runs", "rung", _OUTPUT_SAMPLE_KEY, "by_item"
        sequences, executor_index, *first_sequence_outputs = (tensors[name] for name in names)
    by_sequence, totals = (
        {name[1:]: values for name, values in tensors.items() if name[0] == prefix}
        for prefix in "=+"
    )
    return ResultShard(
        sequences.numpy(), by_sequence, totals, int(executor_index), *first_sequence_outputs
    )
