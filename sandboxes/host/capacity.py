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
    limits = [psutil.virtual_memory().total]
    for group in _groups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # absent, or "max"
                limits.append(int((group / name).read_text()))
    return min(limits)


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
