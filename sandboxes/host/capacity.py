"""How much memory and CPU this process may use, its control groups' limits included."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_ROOT = Path("/sys/fs/cgroup")


def memory_bytes() -> int:
    """Return the machine's memory, or the lowest control-group limit if that is less."""
    return min([psutil.virtual_memory().total, *_memory_limits().values()])


def available_bytes() -> int:
    """Return how much more memory could be used now, on the machine and in our control groups."""
    machine = psutil.virtual_memory()
    available = [machine.available]
    for group, limit in _memory_limits().items():
        if limit < machine.total:
            with suppress(OSError):
                available.append(limit - _used_bytes(group))
    return max(min(available), 0)


def _memory_limits() -> dict[Path, int]:
    """Return the limit of each control group that we are in and that has one."""
    limits = {}
    for group in _groups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # absent, or "max"
                limits[group] = int((group / name).read_text())
    return limits


def _used_bytes(group: Path) -> int:
    """Return a control group's memory, less the cached files that the kernel would drop."""
    stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    if "total_cache" in stat:  # version 1
        usage, cached = "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    else:
        usage, cached = "memory.current", ("active_file", "inactive_file")
    return int((group / usage).read_text()) - sum(int(stat[kind]) for kind in cached)


def cpus() -> int:
    """Return how many cores this process may use, with a CPU quota rounded up."""
    own = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [own or 1]
    for group in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return min(limits)


def _groups(controller: str) -> Iterator[Path]:
    """Yield the directory of our control group and of each above it, in version 1 or 2."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, names, path = line.split(":", 2)
            if not names or controller in names.split(","):
                own = Path(path.lstrip("/"))
                for group in (own, *own.parents):
                    yield _ROOT / (controller if names else "") / group
