"""All the processes that came from one command, as its supervisor sees them."""

from __future__ import annotations

import os
import resource
import sys
import time
from contextlib import suppress
from signal import SIGCHLD, SIGKILL, SIGTERM

from ...jail import kernel
from ..system import procfs
from ..system.core_waits import cores_wanted

_RSS_UNIT = 1024 if sys.platform == "linux" else 1
_KILL_WITHIN_S = 5
_REAPED_AT_ONCE = 256


class ProcessTree:
    """This process's descendants. It adopts their orphans, so that none can leave the tree."""

    def __init__(self, proc: int) -> None:
        self.root = 0  # the command's own process
        self.exit_code: int | None = None  # of that process
        self.reaped_cpu_s = 0.0
        self._largest = 0  # the highest ru_maxrss of those that have been reaped
        self._proc = proc
        with suppress(kernel.NoJail):
            kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)

    def reap(self) -> bool:
        """Collect processes that have ended, the command's own first. Returns whether any is left.

        It stops after a few, or a tree that keeps forking and exiting could hold it for ever.
        """
        try:
            if self.exit_code is None:
                self._reap_one(self.root)
            for _ in range(_REAPED_AT_ONCE):
                if not self._reap_one(-1):
                    break
            else:
                os.kill(os.getpid(), SIGCHLD)  # to be woken for the rest
        except ChildProcessError:
            return False
        return True

    def peak_bytes(self) -> int | None:
        """Return the largest process's peak, or None if its start as our copy hides that."""
        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return self._largest * _RSS_UNIT if self._largest > own + own // 4 else None

    def sample(self) -> tuple[float, int]:
        """Return the tree's CPU time so far, and how many cores it wants now.

        Under Landlock alone it cannot read /proc, and sees no process that is running.
        """
        pids = procfs.descendants_of(os.getpid())
        running_cpu_s = sum(each.own_cpu_s + each.reaped_cpu_s for each in map(procfs.Stat, pids))
        return self.reaped_cpu_s + running_cpu_s, cores_wanted(pids)

    def kill(self) -> None:
        """Kill every process, a generation at a time, and wait until all have gone."""
        deadline = time.monotonic() + _KILL_WITHIN_S
        while self.reap() and time.monotonic() < deadline:
            if self.exit_code is None:
                with suppress(OSError):
                    os.kill(self.root, SIGKILL)
            else:
                # Only a group's signal reaches a process as it forks. SIGKILL would take us too.
                with suppress(OSError):
                    os.kill(0, SIGTERM)
            for pid in self._children():
                with suppress(OSError):
                    if (group := os.getpgid(pid)) != os.getpgrp():
                        os.killpg(group, SIGKILL)
                with suppress(OSError):
                    os.kill(pid, SIGKILL)
            time.sleep(0.001)

    def _reap_one(self, wanted: int) -> bool:
        """Collect that child, or any for -1. Returns False if it has not ended."""
        pid, status, usage = os.wait4(wanted, os.WNOHANG)
        if pid:
            self.reaped_cpu_s += usage.ru_utime + usage.ru_stime
            self._largest = max(self._largest, usage.ru_maxrss)
            if pid == self.root and self.exit_code is None:
                self.exit_code = os.waitstatus_to_exitcode(status)
        return bool(pid)

    def _children(self) -> list[int]:
        """Return the ids of this process's children, without reading any file of /proc."""
        if self._proc < 0:
            return []
        pids = [int(name) for name in os.listdir(self._proc) if name.isdigit()]
        return [pid for pid in pids if _is_child(pid)]


def _is_child(pid: int) -> bool:
    try:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
