"""Sets how soon the kernel kills a guest for memory, and the guest's share of CPU."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from functools import cache
from time import monotonic

from ...jail import kernel
from ..system import procfs

# Values of oom_score_adj. Each point weighs as much as a thousandth of the host's memory.
RUN_OOM_SCORE = 1000

_ABOVE_SERVICE = 100
_SHARE_EVERY_S = 0.05
_FREE_THREADS = 2
_WEIGHT_PER_NICE = 1.25
_NICEST = 19


@cache
def open_host_proc() -> int:
    """Return a descriptor of the host's /proc. Call it before a cell's read-only one hides that."""
    return os.open("/proc", os.O_RDONLY)


def workspace_oom_score() -> int:
    """Return the score halfway between a run's and this process's, which is the service's."""
    return (RUN_OOM_SCORE + int(procfs.read("/proc/self/oom_score_adj") or 0)) // 2


def set_oom_score(pid: int, score: int) -> None:
    """Set a process's oom_score_adj, which its later children inherit."""
    with suppress(OSError):  # it has ended, or this is not Linux
        _write_setting(pid, "oom_score_adj", score)


def oom_score_beside_commands() -> int:
    """Return the score of a workspace that runs commands, which must be killed before it.

    The kernel goes by resident size too, and an interpreter's includes the pages of its parent.
    """
    return int(procfs.read("/proc/self/oom_score_adj") or 0) + _ABOVE_SERVICE


def kill_first(pidfd: int) -> None:
    """Give a process a run's score, which its later children inherit."""
    with suppress(OSError):
        _write_by_pidfd(pidfd, "oom_score_adj", RUN_OOM_SCORE)


class CpuShare:
    """Holds a cell to about two threads' share of a contended CPU, where no cgroup does.

    It raises the nice value of the threads that run. That cannot be undone without privilege, so
    the guest's own thread is spared: a workspace's later calls run on it.
    """

    def __init__(self, guest: int) -> None:
        self._guest = guest
        self._due = 0.0
        self._nice_of_session: dict[int, int] = {}

    def enforce(self, members: dict[int, procfs.Stat]) -> None:
        """Make the running threads nice enough that together they weigh as much as one."""
        if sum(each.threads for each in members.values()) <= _FREE_THREADS:
            return
        if monotonic() < self._due:
            return
        self._due = monotonic() + _SHARE_EVERY_S
        threads = {tid: procfs.Stat(pid, tid) for pid in members for tid in procfs.threads_of(pid)}
        running = {tid: stat for tid, stat in threads.items() if stat.runnable}
        if len(running) <= _FREE_THREADS:
            return
        nice = min(math.ceil(math.log(len(running), _WEIGHT_PER_NICE)), _NICEST)
        running.pop(self._guest, None)
        own_session = procfs.Stat(self._guest).session
        for tid, stat in running.items():
            with suppress(OSError):
                if stat.nice < nice:
                    os.setpriority(os.PRIO_PROCESS, tid, nice)
                # With autogroups each session has a share of its own, whatever its threads' nice.
                is_nice_enough = self._nice_of_session.get(stat.session, 0) >= nice
                if stat.session != own_session and not is_nice_enough:
                    _write_setting(tid, "autogroup", nice)  # the kernel allows ten a second
                    self._nice_of_session[stat.session] = nice


def _write_setting(pid: int, name: str, value: int) -> None:
    """Write to a file of a process in the host's /proc, which knows it by another id."""
    pidfd = kernel.pidfd_open(pid)
    try:
        _write_by_pidfd(pidfd, name, value)
    finally:
        os.close(pidfd)


def _write_by_pidfd(pidfd: int, name: str, value: int) -> None:
    def on_host(path: str, flags: int) -> int:
        return os.open(path, flags, dir_fd=open_host_proc())

    with open(f"self/fdinfo/{pidfd}", "rb", 0, opener=on_host) as info:
        host_pid = int(info.read().partition(b"\nPid:")[2].split()[0])
    with open(f"{host_pid}/{name}", "r+b", 0, opener=on_host) as setting:
        setting.write(b"%d" % value)
