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
_LOOKS = 5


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


def descendants_with(mark: int, guest: int, adopters: list[int]) -> list[int]:
    """Return what `pids_with` does, at a cost that does not grow with the host's processes.

    `adopters` are the guest's ancestors that could be left its orphans, the launcher last.
    """
    roots = [guest, *adopters]
    for _ in range(_LOOKS):
        lists = [procfs.listed_children(pid) for pid in roots]
        if not lists[-1]:  # the launcher has been killed, or this kernel has no such lists
            break
        found = {guest} if read(guest) == mark else set()
        unvisited = [pid for children in lists for pid in children]
        while unvisited:
            if (pid := unvisited.pop()) not in found and read(pid) == mark:
                found.add(pid)
                unvisited += procfs.listed_children(pid)
        # If the lists are as they were, none skipped a process, and no orphan moved unseen.
        if lists == [procfs.listed_children(pid) for pid in roots]:
            return list(found)
    return pids_with(mark)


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
