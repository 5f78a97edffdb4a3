"""Determines the memory limit of this process, and rejects results that are too large for it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from hookpatch.errors import InputError

_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def validate_result_size(byte_count: int, advice: str) -> None:
    """Raise `InputError`, ending in `advice`, if `byte_count` exceeds half of the memory limit."""
    if byte_count > (limit := get_memory_limit()) / 2:
        raise InputError(
            f"The result would take {byte_count / 1e9:,.1f} GB, and this process may use "
            f"{limit / 1e9:.1f} GB of memory. {advice}"
        )


def get_memory_limit() -> int:
    """Return the physical memory in bytes, or the cgroup or `ulimit` limit if that is lower."""
    limits = [psutil.virtual_memory().total, *_get_remaining_address_space()]
    for path in _iter_cgroup_limit_files():
        with suppress(OSError, ValueError):  # The file is missing, or contains "max".
            limits.append(int(path.read_text()))
    return min(limits)


def _get_remaining_address_space() -> Iterator[int]:
    """Yield the bytes left under `ulimit -v` and `ulimit -d`, which count libraries too."""
    if not psutil.LINUX:
        return
    process = psutil.Process()
    usage = process.memory_info()
    for resource, used in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
        soft_limit, _ = process.rlimit(resource)
        if soft_limit != psutil.RLIM_INFINITY:
            yield max(0, soft_limit - used)


def _iter_cgroup_limit_files() -> Iterator[Path]:
    """Yield the candidate memory limit files of this process's cgroups and their ancestors."""
    for line in (
        _CGROUP_MEMBERSHIP_FILE.read_text().splitlines() if _CGROUP_MEMBERSHIP_FILE.exists() else ()
    ):
        _, controllers, name = line.split(":", 2)
        cgroup = Path(name.lstrip("/"))
        for directory in (cgroup, *cgroup.parents):
            if not controllers:  # cgroup v2 has one hierarchy for all controllers.
                yield _CGROUP_ROOT / directory / "memory.max"
            elif "memory" in controllers.split(","):
                yield _CGROUP_ROOT / "memory" / directory / "memory.limit_in_bytes"
