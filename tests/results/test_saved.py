"""Files written by earlier releases load with the same values, and can be saved again.

Each format's `printed.json` holds what its results printed in the release that wrote them.
"""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import hookpatch as hp

DIRECTORIES = sorted((Path(__file__).parent / "saved").iterdir())
LABELLED_FILES = [
    path
    for directory in DIRECTORIES
    for path in sorted(directory.glob("*.safetensors"))
    if path.stem not in ("affine", "capture")
]


def read_raw_file(path):
    """Return the header and the tensors of a file, using only safetensors."""
    with safetensors.safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["hookpatch"])
    tensors = safetensors.numpy.load_file(path)
    if "labels" in tensors:
        header |= json.loads(tensors["labels"].tobytes())
    return header, tensors


def get_stored_values(name, labels, tensors):
    if "texts" in labels:
        return np.array(labels["texts"])[tensors[name]]
    return tensors[name] if name in tensors else labels["text"]


def get_loaded_array(result, name):
    """Return the attribute of a loaded result that holds the file's array `name`."""
    match result:
        case hp.LensResult():
            return result._arrays[name]
        case hp.AttentionResult():
            return result.arrays[name]
        case hp.Circuit() if name in ("pattern", "tokens", "ids"):
            return result.attention.arrays[name]
        case hp.Circuit() if name != "direct":
            return getattr(result.scores, name)
        case hp.Subspaces() if name in ("clean", "corrupted", "absent"):
            return getattr(result.whole, name)
        case hp.Subspaces() if name != "directions":
            return getattr(result, name).patched
        case hp.EdgeScores() if name in ("circuit", "clean", "corrupted", "signed"):
            return getattr(result.held_out, name)
        case hp.EdgeScores() | hp.EdgeSet() if name == "chosen":
            return result.edge_mask
    return getattr(result, name)


def extract_numbers(text):
    return re.findall(r"[-+]?\d+\.\d+(?:e[-+]\d+)?", text)


@pytest.mark.parametrize("is_saved_again", [False, True])
@pytest.mark.parametrize("path", LABELLED_FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_saved_labelled_result_loads_with_same_values(path, is_saved_again, tmp_path):
    result = hp.load(path)
    if is_saved_again:
        result.save(tmp_path / "again")
        result = hp.load(tmp_path / "again")
    header, tensors = read_raw_file(path)
    for name, labels in header["arrays"].items():
        array = get_loaded_array(result, name)
        np.testing.assert_array_equal(array, get_stored_values(name, labels, tensors))
        for coordinate, (_, values) in labels["coords"].items():
            assert array[coordinate].values.tolist() == values
    if path.stem != "directions":
        printed = json.loads((path.parent / "printed.json").read_text(encoding="utf-8"))
        assert extract_numbers(str(result)) == extract_numbers(printed[path.stem])


@pytest.mark.parametrize("directory", DIRECTORIES, ids=lambda path: path.name)
def test_saved_capture_loads_with_same_values(directory):
    activations = hp.load(directory / "capture.safetensors")
    header, tensors = read_raw_file(directory / "capture.safetensors")
    np.testing.assert_array_equal(activations.mask, tensors["mask"])
    assert len(activations) == len(header["contents"])
    for key, entry in zip(activations, header["contents"], strict=True):
        layers = np.stack([tensors[name] for _, name in entry["layers"]])
        np.testing.assert_array_equal(activations[key].reshape(layers.shape), layers)


@pytest.mark.parametrize("directory", DIRECTORIES, ids=lambda path: path.name)
def test_saved_affine_mapping_loads_with_same_values(directory):
    mapping = hp.load(directory / "affine.safetensors")
    header, tensors = read_raw_file(directory / "affine.safetensors")
    assert list(mapping.maps) == list(map(tuple, header["pairs"]))
    for (source, target), (weight, bias) in mapping.maps.items():
        np.testing.assert_array_equal(np.vstack([weight, bias]), tensors[f"{source}.{target}"])
