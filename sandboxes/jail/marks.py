"""Tells a cell's processes from all others, where there is no PID namespace to do it.

Each carries its cell's mark as the soft value of a resource limit that the kernel has long ignored.
It is inherited through fork and exec, the filter refuses to change it, and anyone of the same user
can read it. While a cell is open, a link named for its mark points to its directory.
"""

from __future__ import annotations

import os
import resource
from contextlib import suppress
from signal import SIGKILL

from ..guest.system import procfs

RLIMIT = 10  # RLIMIT_LOCKS
SUPPORTED = hasattr(resource, "prlimit")


def new() -> int:
    """Return a random mark."""
    return (1 << 60) | int.from_bytes(os.urandom(7), "big")


def put(pid: int, mark: int) -> None:
    """Give a process a mark, which its descendants inherit."""
    resource.prlimit(pid, RLIMIT, (mark, resource.RLIM_INFINITY))


def read(pid: int) -> int:
    """Return a process's mark, or 0 if it cannot be read."""
    try:
        return resource.prlimit(pid, RLIMIT)[0]
    except OSError:
        return 0


def pids_with(mark: int) -> list[int]:
    """Return the ids of the processes that carry `mark`, zombies included."""
    return [pid for pid in procfs.pids() if read(pid) == mark]


def link_path(tree_directory: str, mark: int) -> str:
    """Return the path of the link from a mark to its cell's directory."""
    return f"{tree_directory}/marks/{mark}"


def kill_with_group(pid: int) -> None:
    """Kill a process and its group, which also reaches a child that is just being forked."""
    with suppress(OSError):
        group = os.getpgid(pid)
        if group != os.getpgrp():
            os.killpg(group, SIGKILL)
    with suppress(OSError):
        os.kill(pid, SIGKILL)
