"""`Activations`, the result of `capture`, and its in-memory and safetensors storage."""

import functools
import json
import math
import mmap
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hookpatch.engine import ResultShard
from hookpatch.errors import SiteError
from hookpatch.hooks.basis import SavedBasis
from hookpatch.hooks.sites import Site, deserialize_site, to_saved_site
from hookpatch.interactive.cache import CacheKey, SiteMapping
from hookpatch.methods.capture import sparse
from hookpatch.utils import files
from hookpatch.utils.memory import validate_result_size
from hookpatch.utils.provenance import HasProvenance, use_provenance

_SAFETENSORS_TYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.uint8: "U8", torch.bool: "BOOL"},
}
_RESERVED_BYTES_PER_ENTRY = (
    60  # Reserved for the digits of a header entry's length and two data offsets.
)
_COPY_ON_WRITE: dict[str, Any] = {"access": mmap.ACCESS_COPY}
if sys.platform == "linux":  # Python names MAP_NORESERVE only from 3.13 on.
    _COPY_ON_WRITE = {"flags": mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)}


class Activations(SiteMapping, HasProvenance):
    """A mapping from sites to tensors. Shorter examples are right-padded with zeros.

    A kind without a layer is stacked by layer, and `activations[kind, layer]` selects one layer.

    Example:
        >>> found = hp.capture("gpt2", ["Hello there", "Hi"], "resid_post")
        >>> found.mask.tolist()
        [[True, True, True], [True, True, False]]
        >>> found.mean("resid_post").shape
        torch.Size([12, 768])
    """

    def __init__(self, tensors: dict[str, Any], contents: list[dict[str, Any]]) -> None:
        SiteMapping.__init__(self)
        HasProvenance.__init__(self)
        self._tensors = tensors
        self._contents = contents
        for entry in contents:
            site = entry["site"]
            layers = {
                layer: functools.partial(self._get_tensor, name) for layer, name in entry["layers"]
            }
            self._add_entry(entry["key"] or site, site, layers)

    def _find_entry(self, key: Any) -> tuple[Site, dict[int | None, Callable[..., Tensor]]]:
        is_from_file = any(isinstance(entry["site"].basis, SavedBasis) for entry in self._contents)
        return super()._find_entry(
            to_saved_site(key) if is_from_file and isinstance(key, Site) else key
        )

    def _get_tensor(self, name: str, call: None = None) -> Tensor:
        is_sparse = sparse.is_sparse(self._tensors, name)
        return sparse.unpack_sparse(self._tensors, name) if is_sparse else self._tensors[name]

    def __getitem__(self, key: Any) -> Tensor:
        values = super().__getitem__(key)
        if values.is_sparse:
            size = values.numel() * values.element_size()
            validate_result_size(
                size, "Take .sparse(site), or capture fewer features or positions."
            )
        return values.to_dense()

    def sparse(self, site: CacheKey) -> Tensor:
        """Return the values at `site` as a sparse tensor, which is how SAE latents are stored."""
        return super().__getitem__(site).to_sparse().coalesce()

    @property
    def mask(self) -> Tensor:
        """An `[example, pos]` mask that is False at padding and masked positions."""
        return self._tensors["mask"]

    def _get_mask(self, site: Site) -> Tensor | None:
        if (counts := self._tensors.get(self._get_header_entry(site)["counts"])) is None:
            return None
        if site.pos is None and torch.equal(counts, self.mask.sum(1)):
            return self.mask  # This mask may be False in the middle of a sequence.
        return torch.arange(int(counts.max()), device="cpu") < counts[:, None]

    def _has_tokens(self, site: Site) -> bool:
        return self._get_header_entry(site).get("tokens", True)

    def _get_header_entry(self, site: Site) -> dict[str, Any]:
        candidate_sites = site, replace(site, layer=None)
        return next(entry for entry in self._contents if entry["site"] in candidate_sites)

    @classmethod
    def load(cls, path: files.PathLike) -> Activations:
        """Open a saved capture. Its tensors are read from disk as they are used."""
        with files.wrap_read_errors(path):
            header = files.read_metadata(path, "capture")
            contents = [
                saved_entry | {"site": deserialize_site(saved_entry["site"])}
                for saved_entry in header["contents"]
            ]
            with use_provenance(files.get_saved_provenance(header)):
                activations = cls(mmap_safetensors(path), contents)
            tensor_names = (name for entry in contents for _, name in entry["layers"])
            for name in ("mask", *tensor_names):
                activations._get_tensor(name)
        return activations


def mmap_safetensors(path: files.PathLike) -> dict[str, Tensor]:
    """Memory-map a safetensors file of any size, and return its tensors as views.

    The safetensors loader makes the operating system reserve memory for a copy of the whole file.
    """
    with Path(path).open("rb") as file:
        data_start = 8 + int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(data_start - 8))
        data = torch.frombuffer(mmap.mmap(file.fileno(), 0, **_COPY_ON_WRITE), dtype=torch.uint8)
    dtypes = {name: dtype for dtype, name in _SAFETENSORS_TYPES.items()}

    def view_tensor(entry: dict[str, Any]) -> Tensor:
        raw_bytes = data[data_start:][slice(*entry["data_offsets"])]
        dtype = dtypes[entry["dtype"]]
        is_aligned = raw_bytes.storage_offset() % dtype.itemsize == 0
        return (raw_bytes if is_aligned else raw_bytes.clone()).view(dtype).view(entry["shape"])

    return {name: view_tensor(entry) for name, entry in header.items() if name != "__metadata__"}


def _validate_row_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    if tensor.shape[1:] != tuple(shape[1:]):
        raise SiteError(f"{name} differs in shape between examples, other than in length.")
    return tensor


def collect_in_memory(shards: Iterator[ResultShard], example_count: int) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for rows, values in ((chunk.sequences, chunk.by_sequence) for chunk in shards):
        if not tensors:
            byte_count = example_count * sum(chunk[0].nbytes for chunk in values.values())
            validate_result_size(
                byte_count, "Stream it to disk with save_to=, or capture fewer sites or positions."
            )
            tensors = {
                name: chunk.new_empty(example_count, *chunk.shape[1:])
                for name, chunk in values.items()
            }
        for name, chunk in values.items():
            tensors[name][rows] = _validate_row_shape(name, chunk, tensors[name].shape)
    return tensors


def write_safetensors(
    file: Any,
    shards: Iterator[ResultShard],
    example_count: int,
    get_trailing_tensors: Callable[[], dict[str, Tensor]],
    metadata: dict[str, str],
) -> None:
    """Write a safetensors file row by row. The safetensors library can only write it all at once.

    `get_trailing_tensors` returns the tensors that are complete only after the last shard. They are
    written at the end of the file.
    """
    header: dict[str, Any] = {}
    data_start = 0

    def write_row(name: str, row: int, values: Tensor) -> None:
        data = values.contiguous().flatten().view(torch.uint8).numpy()
        file.seek(data_start + header[name]["data_offsets"][0] + row * len(data))
        file.write(data)

    def encode_header(entries: dict[str, Any]) -> bytes:
        return json.dumps({"__metadata__": metadata} | entries).encode()

    for rows, values in ((chunk.sequences, chunk.by_sequence) for chunk in shards):
        if not data_start:
            header = _extend_header({}, values, example_count)
            entries = _extend_header(header, get_trailing_tensors())
            data_start = 8 * (
                2 + (len(encode_header(entries)) + _RESERVED_BYTES_PER_ENTRY * len(entries)) // 8
            )
        for name, chunk in values.items():
            for row, row_values in zip(
                rows, _validate_row_shape(name, chunk, header[name]["shape"]), strict=True
            ):
                write_row(name, row, row_values)
    header = _extend_header(header, trailing_tensors := get_trailing_tensors())
    for name, tensor in trailing_tensors.items():
        write_row(name, 0, tensor)
    file.seek(0)
    file.write((data_start - 8).to_bytes(8, "little") + encode_header(header).ljust(data_start - 8))


def _extend_header(
    header: dict[str, Any], tensors: dict[str, Tensor], row_count: int | None = None
) -> dict[str, Any]:
    """Return `header` with entries for `tensors`. `row_count` overrides their first dimension."""
    header, offset = (
        dict(header),
        max((entry["data_offsets"][1] for entry in header.values()), default=0),
    )
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        shape = [row_count or len(tensor), *tensor.shape[1:]]
        data_offsets = [offset, offset := offset + math.prod(shape) * tensor.itemsize]
        header[name] = {
            "dtype": _SAFETENSORS_TYPES[tensor.dtype],
            "shape": shape,
            "data_offsets": data_offsets,
        }
    return header
