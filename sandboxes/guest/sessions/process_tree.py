"""All the processes that came from one command, as its supervisor sees them."""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress
from signal import SIGKILL

from ...jail import kernel
from ..system import procfs
from ..system.core_waits import cores_wanted

_RSS_UNIT = 1024 if sys.platform == "linux" else 1
_KILL_WITHIN_S = 5


class ProcessTree:
    """This process's descendants. It adopts their orphans, so that none can leave the tree."""

    def __init__(self, proc: int) -> None:
        self.root = 0  # the command's own process
        self.exit_code: int | None = None  # of that process
        self.reaped_cpu_s = 0.0
        self.peak_bytes = 0  # of the largest process that has been reaped
        self._proc = proc
        with suppress(kernel.NoJail):
            kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)

    def reap(self) -> bool:
        """Collect the processes that have ended. Returns whether any is left."""
        try:
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = ended
                self.reaped_cpu_s += usage.ru_utime + usage.ru_stime
                self.peak_bytes = max(self.peak_bytes, usage.ru_maxrss * _RSS_UNIT)
                if pid == self.root:
                    self.exit_code = os.waitstatus_to_exitcode(status)
        except ChildProcessError:
            return False
        return True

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
            for pid in self._children():
                with suppress(OSError):
                    if (group := os.getpgid(pid)) != os.getpgrp():
                        os.killpg(group, SIGKILL)
                with suppress(OSError):
                    os.kill(pid, SIGKILL)
            time.sleep(0.001)

    def _children(self) -> list[int]:
        """Return the ids of this process's children, without reading any file of /proc."""
        if self._proc < 0:
            return [self.root] if self.exit_code is None else []
        pids = [int(name) for name in os.listdir(self._proc) if name.isdigit()]
        return [pid for pid in pids if _is_child(pid)]


def _is_child(pid: int) -> bool:
    try:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
