"""Atomic file writes, and the file format of hookpatch's results.

A result is a safetensors file whose metadata key "hookpatch" holds JSON: `format_version`, `kind`,
`version` and, if a model was run, `provenance`. Each labelled array is stored as a tensor. The
labels are stored as JSON in the byte tensor "labels", because a header is limited to 100 MB. A
string array is stored as indices into a list of unique strings in that JSON. Format version 1
stored the labels in the header, with string arrays in full.
"""

import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
lazy import pandas as pd
lazy import xarray as xr

from hookpatch import __version__
from hookpatch.errors import HookpatchError, InputError
from hookpatch.utils.provenance import Provenance, use_provenance

FORMAT_VERSION = 2
_LABELS_KEY = "labels"
PathLike = str | os.PathLike


@contextmanager
def write_file_atomically(*paths: PathLike) -> Iterator[list[Path]]:
    """Yield temporary paths to write, and rename them to `paths` once all are fully written."""
    output_paths = [Path(path) for path in paths]
    temporary_paths = [
        p.with_name(f".{p.stem}.{secrets.token_hex(4)}{p.suffix}") for p in output_paths
    ]
    try:
        for output_path in output_paths:
            output_path.parent.mkdir(parents=True, exist_ok=True)
            if output_path.is_dir():
                raise InputError(
                    f"{output_path} is a directory, so a file cannot be written there."
                )
        yield temporary_paths
        for temporary_path in temporary_paths:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        for temporary_path, output_path in zip(temporary_paths, output_paths, strict=True):
            temporary_path.replace(output_path)
    except OSError as error:
        raise InputError(
            f"{output_paths[0]} could not be written: {error.strerror or error}."
        ) from error
    finally:
        for temporary_path in filter(os.path.exists, temporary_paths):
            temporary_path.unlink()


def build_metadata(
    kind: str, info: Mapping[str, Any], provenance: Provenance | None = None
) -> dict[str, str]:
    """Return the safetensors metadata for a result of the given `kind`."""
    header = {"format_version": FORMAT_VERSION, "kind": kind, "version": __version__, **info}
    if provenance:
        header["provenance"] = asdict(provenance)
    return {"hookpatch": json.dumps(header, allow_nan=False)}


@contextmanager
def wrap_read_errors(path: PathLike) -> Iterator[None]:
    """Convert errors in loading `path` to an `InputError` for a missing or corrupt file."""
    try:
        yield
    except HookpatchError:
        raise
    except FileNotFoundError:
        raise InputError(f"There is no file {path}.") from None
    except Exception as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is not a complete hookpatch result ({cause}).") from error


def read_metadata(path: PathLike, kind: str | None = None) -> dict[str, Any]:
    with wrap_read_errors(path):
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})["hookpatch"])
        if header["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} is from hookpatch {header['version']}; upgrade to open it.")
        if kind not in (None, str(header["kind"])):
            raise InputError(f"{path} holds a saved {header['kind']}, not a saved {kind}.")
    return header


def get_saved_provenance(header: Mapping[str, Any]) -> Provenance:
    """Return the provenance in a file's header. Files without one were computed in float32."""
    return Provenance(**header.get("provenance", {}))


def write_files(data_by_path: Mapping[Path, bytes]) -> None:
    """Write several files. If any cannot be written, all are left unchanged."""
    with write_file_atomically(*data_by_path) as temporary_paths:
        for temporary_path, data in zip(temporary_paths, data_by_path.values(), strict=True):
            temporary_path.write_bytes(data)


def get_arrays(result: object) -> dict[str, xr.DataArray]:
    """Return the labelled arrays among the attributes of `result`."""
    return {name: value for name, value in vars(result).items() if isinstance(value, xr.DataArray)}


def save_arrays(
    path: PathLike,
    kind: str,
    arrays: Mapping[str, xr.DataArray | None],
    info: Mapping[str, Any],
    provenance: Provenance | None = None,
) -> None:
    write_files({Path(path): serialize_arrays(kind, arrays, info, provenance)})


def serialize_arrays(
    kind: str,
    arrays: Mapping[str, xr.DataArray | None],
    info: Mapping[str, Any],
    provenance: Provenance | None = None,
) -> bytes:
    """Serialize numeric or string `arrays`, and JSON-serializable `info`, to safetensors bytes."""
    tensors = {}
    labels = {}
    for name, array in arrays.items():
        if array is None:
            continue
        coords = {key: (c.dims, c.values.tolist()) for key, c in array.coords.items()}
        labels[name] = {"dims": array.dims, "coords": coords}
        tensors[name] = np.array(array.values, order="C")
        if array.dtype.kind in "OU":
            indices, texts = pd.factorize(array.values.ravel())
            tensors[name] = indices.astype(np.int32).reshape(array.shape)
            labels[name]["texts"] = texts.tolist()
    text = json.dumps({"arrays": labels, "info": info}, allow_nan=False)
    tensors[_LABELS_KEY] = np.frombuffer(text.encode(), np.uint8)
    return safetensors.numpy.save(tensors, build_metadata(kind, {}, provenance))


@contextmanager
def load_arrays(path: PathLike, kind: str) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield the `(arrays, info)` saved by `save_arrays`. Errors in the block mean a corrupt file.

    A result that is constructed in the block gets the file's provenance.
    """
    with wrap_read_errors(path):
        header = read_metadata(path, kind)
        tensors = safetensors.numpy.load_file(path)
        body = (
            header if header["format_version"] == 1 else json.loads(tensors[_LABELS_KEY].tobytes())
        )
        arrays = {}
        for name, labels in body["arrays"].items():
            coords = {key: tuple(coordinate) for key, coordinate in labels["coords"].items()}
            arrays[name] = xr.DataArray(
                _decode_values(name, labels, tensors), coords, labels["dims"]
            )
        with use_provenance(get_saved_provenance(header)):
            yield arrays, body["info"]


def _decode_values(name: str, labels: dict[str, Any], tensors: dict[str, np.ndarray]) -> np.ndarray:
    if "texts" in labels:
        return np.array(labels["texts"], dtype=object)[tensors[name]]
    return tensors[name] if labels.get("text") is None else np.array(labels["text"], dtype=object)
