"""Measures the time that a run has lost in waiting for a core, which its timeout does not count."""

from __future__ import annotations

import os
from collections.abc import Iterable

from . import procfs

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1


def longest_wait_s(timeout_s: float) -> float:
    """Return the most waiting that is not counted. So a run ends by twice its timeout and 30 s."""
    return timeout_s + 30


def cores_wanted(pids: Iterable[int]) -> int:
    """Return how many cores these processes would be using now, if they had the machine."""
    wanted = 0
    for pid in pids:
        for thread in procfs.names_in(f"/proc/{pid}/task"):
            stat = procfs.read(f"/proc/{pid}/task/{thread}/stat")
            if stat.rpartition(b")")[2].startswith(b" R"):
                wanted += 1
                if wanted == _CORES:
                    return wanted
    return wanted


class CoreWaits:
    """Compares, sample by sample, the CPU time that a run wanted with what it got.

    A run is not excused for time in which its own threads kept each other from a core. The
    kernel's figure (schedstat) would excuse that, and would miss processes that have ended.
    """

    def __init__(self, timeout_s: float, now: float, cpu_s: float = 0.0) -> None:
        self.sampled_at = now
        self.cpu_s = cpu_s
        self._longest_s = longest_wait_s(timeout_s)
        self._lost_s = 0.0

    @property
    def waited_s(self) -> float:
        """The time that the run has lost so far, up to the most that is excused."""
        return min(max(self._lost_s, 0.0), self._longest_s)

    def sample(self, now: float, cpu_s: float, wanted: int) -> None:
        """Account for the time since the last sample. `wanted` is from `cores_wanted`.

        A run that is caught asleep gives back the CPU time that it used. That evens out the
        samples that catch it awake, and excuse it for time in which it slept.
        """
        used_s = cpu_s - self.cpu_s
        if wanted:
            self._lost_s += now - self.sampled_at - used_s / wanted
        else:
            self._lost_s -= used_s
        self.sampled_at = now
        self.cpu_s = cpu_s
