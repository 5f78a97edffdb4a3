"""Excessive arguments and corrupted files fail fast, and the memory limit respects cgroups."""

import json
import math
import sys

import pytest
import torch

import hookpatch as hp
from hookpatch.utils import memory

from support.cases import make_prompt_pairs
from support.models import get_shared_model

PAIRS = make_prompt_pairs([4, 4])
EXCESSIVE_CALLS = {
    "layers": lambda m: hp.patch_sweep(m, *PAIRS, layers=range(10**9)),
    "pos": lambda m: hp.patch_sweep(m, *PAIRS, pos=range(10**9)),
    "samples": lambda m: hp.patch_sweep(m, *PAIRS).interval(samples=10**7),
    "max_new_tokens": lambda m: hp.patchscope(m, PAIRS[0], source_layer=0, max_new_tokens=10**7),
    "steps": lambda m: hp.attribution_sweep(m, *PAIRS, steps=10**9),
    "random_sets": lambda m: hp.find_circuit(m, *PAIRS, random_sets=10**9),
}


@pytest.mark.parametrize("name", EXCESSIVE_CALLS)
def test_excessive_arguments_are_rejected(name):
    with pytest.raises(hp.InputError, match=f"{name}.* limit"):
        EXCESSIVE_CALLS[name](get_shared_model("bloom"))


@pytest.mark.parametrize("word", [b"coords", b"patched", b"kind", b"shape", b"metric"])
def test_corrupted_file_is_rejected(word, tmp_path):
    hp.patch_sweep(get_shared_model("gpt2"), *PAIRS).save(path := tmp_path / "sweep")
    path.write_bytes(path.read_bytes().replace(word, word[::-1], 1))
    with pytest.raises(hp.InputError, match="not a complete hookpatch result"):
        hp.load(path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_capture_larger_than_memory_loads(tmp_path):
    """The file has a real capture's header with more rows, and a sparse region as its data."""
    site, path = hp.Site("resid_post", 0), tmp_path / "capture"
    hp.capture(get_shared_model("gpt2"), PAIRS[0], site, save_to=path)
    data = path.read_bytes()
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    rows, end = 2 * memory.get_memory_limit() // (4 * 64 * 4), 0
    for entry in (entry for entry in header.values() if "shape" in entry):
        size = math.prod(entry["shape"][1:]) * {"F32": 4, "I64": 8, "BOOL": 1}[entry["dtype"]]
        entry["shape"][0], entry["data_offsets"] = rows, [end, end := end + rows * size]
    text = json.dumps(header).encode().ljust(4096)
    with (tmp_path / "large").open("wb") as file:
        file.truncate(file.write(len(text).to_bytes(8, "little") + text) + end)
    assert torch.equal(hp.load(tmp_path / "large")[site][rows - 1], torch.zeros(4, 64))


@pytest.mark.parametrize(
    ("membership", "limit"),
    [
        ("0::/jobs/7", "jobs/memory.max"),
        ("4:memory:/jobs/7", "memory/jobs/7/memory.limit_in_bytes"),
    ],
)
def test_memory_limit_respects_cgroup_limit(membership, limit, tmp_path, monkeypatch):
    (tmp_path / limit).parent.mkdir(parents=True)
    (tmp_path / limit).write_text("123456\n")
    (tmp_path / "membership").write_text(membership)
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    assert memory.get_memory_limit() == 123456
