"""What a run has used, and whether that is over a limit that the kernel is not enforcing."""

from __future__ import annotations

import os
import stat
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from ...jail.cell import Cell
from ...jail.plan import MAX_FILES
from ..system import folders, procfs

if TYPE_CHECKING:
    from ..system.messages import JobLimits

_DISK_EVERY_S = 0.05


class Meter:
    """Measures a cell by sampling /proc. A run can overshoot a limit between two samples."""

    _limits: JobLimits  # from `start` on

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._has_started = False
        self._cpu_base = 0.0
        self._disk_due = 0.0
        self._peak = self._old_high_water = 0
        self._cpu_s = self._last_cpu_s = 0.0
        self._checked_cpu_s = -1.0
        self._own_cpu_s: dict[int, float] = {}
        self._orphans_cpu_s = 0.0
        self._resident, self._anonymous = procfs.sizes(cell.guest, "status", b"VmRSS", b"RssAnon")

    def start(self, limits: JobLimits) -> None:
        """Begin to measure a job against these limits."""
        if self._has_started:  # a workspace's next call, against which no earlier peak counts
            self._peak = 0
            (self._old_high_water,) = procfs.sizes(self._cell.guest, "status", b"VmHWM")
        self._has_started = True
        self._limits = limits
        self._cpu_base = self._total_cpu_s()

    def add_orphan(self, cpu_s: float) -> None:
        """Count the CPU time of processes that the warden has collected."""
        self._orphans_cpu_s += cpu_s

    def cpu_s(self) -> float:
        """Return the CPU time used since `start`."""
        self._last_cpu_s = self._total_cpu_s()
        return self._last_cpu_s - self._cpu_base

    def breach_if_busy(self) -> str | None:
        """Return `breach`, unless `cpu_s` has just shown that nothing ran, and so nothing grew."""
        is_idle = self._checked_cpu_s == self._last_cpu_s
        self._checked_cpu_s = self._last_cpu_s
        return None if is_idle and not self._cell.has_forked() else self.breach()

    def held_bytes(self) -> int:
        """Return the memory that a workspace holds beyond its parent, with its files in memory."""
        resident = sum(procfs.sizes(self._cell.guest, "status", b"RssAnon"))
        return max(resident - self._anonymous, 0) + self._cell.scratch_bytes()

    def _total_cpu_s(self) -> float:
        """Return the CPU time of all the cell's processes, past and present."""
        total = self._guest_cpu_s()
        if self._cell.has_forked():
            stats = {pid: procfs.Stat(pid) for pid in self._cell.members()}
            reaped = sum(each.reaped_cpu_s for each in stats.values()) + self._orphans_cpu_s
            others = {pid: s.own_cpu_s for pid, s in stats.items() if pid != self._cell.guest}
            # Children that nobody waits for are added to no one, so keep what was last seen.
            self._own_cpu_s |= others
            total += max(reaped + sum(others.values()), sum(self._own_cpu_s.values()))
        self._cpu_s = max(self._cpu_s, total)
        return self._cpu_s

    def peak_bytes(self) -> int | None:
        """Return the most memory that the job has used, or None on a host with no /proc."""
        if not self._resident:
            return None
        return max(self._peak, self._high_water()[0] - self._resident)

    def out_of_memory(self) -> bool:
        """Return whether the job has passed its memory limit, even between two samples."""
        high_water, files = self._high_water()
        return max(self._peak, high_water - files - self._anonymous) > self._limits["memory_bytes"]

    def breach(self) -> str | None:
        """Return the limit that the cell is over now: processes, memory or disk."""
        members = self._cell.members()
        if sum(procfs.Stat(pid).threads for pid in members) > self._limits["processes"]:
            return "processes"
        self._peak = max(self._peak, self._memory(members))
        return "memory" if self._peak > self._limits["memory_bytes"] else self._disk_breach()

    def _high_water(self) -> tuple[int, int]:
        """Return the child's largest resident size in this job, and its file pages now."""
        most, now, files = procfs.sizes(self._cell.guest, "status", b"VmHWM", b"VmRSS", b"RssFile")
        return most if most > self._old_high_water else now, files

    def _guest_cpu_s(self) -> float:
        try:
            return time.clock_gettime((~self._cell.guest << 3) | 2)  # that process's CPU clock
        except OSError:
            return 0.0

    def _memory(self, members: list[int]) -> int:
        """Return the largest of three measures of memory, none of which counts the parent's."""
        private = shares = largest = 0
        for pid in members:
            largest = max(largest, sum(procfs.sizes(pid, "status", b"RssAnon", b"RssShmem")))
            dirty, *parts = procfs.sizes(
                pid, "smaps_rollup", b"Private_Dirty", b"Pss_Anon", b"Pss_Shmem"
            )
            private += dirty - self._cell.touched_bytes if pid == self._cell.guest else dirty
            shares += sum(parts)
        unmapped = self._nameless_bytes(members, in_memory=True)
        return max(private, max(shares, largest) - self._anonymous, unmapped)

    def _nameless_bytes(self, members: list[int], in_memory: bool) -> int:
        """Return the size of open files that no directory lists: memfds, or deleted files."""
        found: dict[tuple[int, int], int] = {}
        for pid in members:
            for fd in procfs.names_in(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    name = os.readlink(f"/proc/{pid}/fd/{fd}")
                    if name.endswith("(deleted)") and name.startswith("/memfd:") == in_memory:
                        status = os.stat(f"/proc/{pid}/fd/{fd}")
                        found[status.st_dev, status.st_ino] = status.st_blocks * 512
        return sum(found.values())

    def _disk_breach(self) -> str | None:
        """Return "disk" if the cell's files are over their limits. A sized tmpfs needs no check."""
        started = time.monotonic()
        if self._cell.plan.namespaces:
            return None
        if started < self._disk_due:
            self._checked_cpu_s = -1.0  # so as to look again, even if the guest sleeps meanwhile
            return None
        used = self._nameless_bytes(self._cell.members(), in_memory=False)
        for count, (parts, _, status) in enumerate(folders.walk(self._cell.folder)):
            links = 1 if stat.S_ISDIR(status.st_mode) else max(status.st_nlink, 1)
            used += status.st_blocks * 512 // links
            if count > MAX_FILES or len(parts) > folders.MAX_DEPTH:
                return "disk"
        self._disk_due = time.monotonic() + max(_DISK_EVERY_S, time.monotonic() - started)
        return "disk" if used > self._cell.plan.disk_bytes else None


class CgroupMeter(Meter):
    """Measures a cell by its cgroup, where the kernel limits memory and processes exactly."""

    def __init__(self, cell: Cell) -> None:
        super().__init__(cell)
        assert cell.cgroup
        self._group = cell.cgroup
        self._group.reset_peak()
        self._memory_base = self._group.peak_bytes()
        self._oom_kills = self._group.oom_kills()

    def start(self, limits: JobLimits) -> None:
        self._group.limit(limits["memory_bytes"] + self._cell.touched_bytes, limits["processes"])
        if self._has_started:
            self._group.reset_peak()
        self._has_started = True
        self._limits = limits
        self._cpu_base = self._total_cpu_s()

    def held_bytes(self) -> int:
        return max(self._group.usage_bytes() - self._memory_base, super().held_bytes())

    def _total_cpu_s(self) -> float:
        return self._group.cpu_s()

    def peak_bytes(self) -> int:
        return self._group.peak_bytes() - self._memory_base

    def out_of_memory(self) -> bool:
        return self._group.oom_kills() > self._oom_kills

    def breach(self) -> str | None:
        return "memory" if self.out_of_memory() else self._disk_breach()
