"""Telling a cell's processes from all others, where there is no PID namespace to do it.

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
    return (1 << 60) | int.from_bytes(os.urandom(7), "big")


def put(pid: int, mark: int) -> None:
    resource.prlimit(pid, RLIMIT, (mark, resource.RLIM_INFINITY))


def read(pid: int) -> int:
    try:
        return resource.prlimit(pid, RLIMIT)[0]
    except OSError:
        return 0


def carriers(mark: int) -> list[int]:
    """Zombies included."""
    return [pid for pid in procfs.pids() if read(pid) == mark]


def link_path(tree_directory: str, mark: int) -> str:
    return f"{tree_directory}/marks/{mark}"


def kill_with_group(pid: int) -> None:
    """A signal to a group also reaches a child that is being forked at that moment."""
    with suppress(OSError):
        group = os.getpgid(pid)
        if group != os.getpgrp():
            os.killpg(group, SIGKILL)
    with suppress(OSError):
        os.kill(pid, SIGKILL)
