"""What a run has used, and whether that is over a limit that the kernel is not enforcing."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from mmap import PAGESIZE
from typing import TYPE_CHECKING

from ...jail.cell import Cell
from ..system import procfs
from .disk_use import DiskUse
from .memory_use import MemoryUse
from .priority import RUN_OOM_SCORE, CpuShare, set_oom_score

if TYPE_CHECKING:
    from ..system.messages.orders import JobLimits

_HOST_KILLS_EVERY_S = 1.0
_IDLE_FOLLOW_EVERY_S = 1.0
# An interpreter that is still running this long after a kill for memory was not its victim.
_DYING_S = 1.0


class Meter:
    """Measures a cell's CPU time, its files, and the memory of its guest alone."""

    _limits: JobLimits  # from `start` on

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        # In a workspace: kills another process for the limit named, and says whether it has.
        self.kill_offender: Callable[[str], bool] | None = None
        self._disk = None if cell.plan.namespaces else DiskUse(cell)  # a tmpfs limits itself
        self._has_started = False
        self._cpu_base = 0.0
        self._peak = self._old_high_water = 0
        self._cpu_s = self._last_cpu_s = 0.0
        self._checked_cpu_s = -1.0
        self._own_cpu_s: dict[int, float] = {}
        self._orphans_cpu_s = 0.0
        self._given_bytes = 0  # in files that the warden wrote, which are not the guest's memory
        self._host_kills: deque[int] = deque(maxlen=2)
        self._host_kills_due = 0.0
        self._mapped, self._resident, self._anonymous = procfs.mapped_and_resident_bytes(cell.guest)

    def start(self, limits: JobLimits) -> None:
        """Begin to measure a job against these limits."""
        if self._has_started:  # a workspace's next call, against which no earlier peak counts
            self._peak = 0
            (self._old_high_water,) = procfs.sizes(self._cell.guest, "status", b"VmHWM")
        self._has_started = True
        self._limits = limits
        self._cpu_base = self._total_cpu_s()

    def limit_memory(self, memory_bytes: int) -> None:
        """Change the limit on memory between a workspace's calls, unless it holds more already."""
        if memory_bytes != self._limits["memory_bytes"] and self.held_bytes() < memory_bytes:
            self.start({**self._limits, "memory_bytes": memory_bytes})

    def add_orphan(self, cpu_s: float) -> None:
        """Count the CPU time of processes that the warden has collected."""
        self._orphans_cpu_s += cpu_s

    def add_given_file(self, size: int) -> None:
        """Note a file that the warden has written, which does not count as the guest's memory."""
        self._given_bytes += size + -size % PAGESIZE

    def has_disk_room(self, new_bytes: int) -> bool:
        """Return whether the files are within their limit, now that the warden has added these."""
        return not self._disk or self._disk.has_room(new_bytes)

    def would_fit(self, size: int, count: int) -> bool:
        """Return whether the files would be within their limits with this many more."""
        return not self._disk or self._disk.would_fit(size, count)

    def cpu_s(self) -> float:
        """Return the CPU time used since `start`."""
        self._last_cpu_s = self._total_cpu_s()
        return self._last_cpu_s - self._cpu_base

    def breach_if_busy(self) -> str | None:
        """Return the limit that the cell is over now, if any.

        It looks at little if `cpu_s` has just shown that nothing ran, and so nothing grew.
        """
        if not self._cell.cgroup and time.monotonic() >= self._host_kills_due:
            self._host_kills_due = time.monotonic() + _HOST_KILLS_EVERY_S
            self._host_kills.append(procfs.host_oom_kills())
        is_busy = self._checked_cpu_s != self._last_cpu_s or self._cell.has_forked()
        self._checked_cpu_s = self._last_cpu_s
        if is_busy and (limit := self.breach()):
            return limit
        if not is_busy:
            self._note_idle()
        if not self._disk:
            return None
        known_bytes = self._disk.used_bytes
        if self._disk.is_over_limit(is_busy):
            return "disk"
        # A walk can find files after the guest has gone quiet, and they may count as its memory.
        return self.breach() if self._disk.used_bytes > known_bytes else None

    def breach(self) -> str | None:
        """Return the ending that the cell's memory or processes call for now, if any."""
        return self.memory_ending()

    def memory_ending(self) -> str | None:
        """Return "memory" if the job has passed its limit, even between two samples."""
        high_water, files = self._high_water()
        most = max(self._peak, high_water - files - self._anonymous)
        return "memory" if most > self._limits["memory_bytes"] else None

    def host_has_just_killed(self) -> bool:
        """Return whether the kernel has killed some process for memory in the last second or two.

        With no cgroup, that is the only sign of why a guest has died of SIGKILL.
        """
        return bool(self._host_kills) and procfs.host_oom_kills() > self._host_kills[0]

    def held_bytes(self) -> int:
        """Return the memory that a workspace holds beyond its parent, with its files in memory."""
        resident = sum(procfs.sizes(self._cell.guest, "status", b"RssAnon"))
        return max(resident - self._anonymous, 0) + self._cell.scratch_bytes()

    def peak_bytes(self) -> int | None:
        """Return the most memory that the job has used, or None on a host with no /proc."""
        if not self._resident:
            return None
        return max(self._peak, self._high_water()[0] - self._resident)

    def close(self) -> None:
        """Close the descriptors that it holds of the guest's memory."""

    def _note_idle(self) -> None:
        """Note that nothing has run in the cell since the last check."""

    def _total_cpu_s(self) -> float:
        """Return the CPU time of all the cell's processes, past and present."""
        total = self._guest_cpu_s()
        if self._cell.has_forked():
            stats = self._member_stats()
            reaped = sum(each.reaped_cpu_s for each in stats.values()) + self._orphans_cpu_s
            others = {pid: s.own_cpu_s for pid, s in stats.items() if pid != self._cell.guest}
            # Children that nobody waits for are added to no one, so keep what was last seen.
            self._own_cpu_s |= others
            total += max(reaped + sum(others.values()), sum(self._own_cpu_s.values()))
        self._cpu_s = max(self._cpu_s, total)
        return self._cpu_s

    def _member_stats(self) -> dict[int, procfs.Stat]:
        return {pid: procfs.Stat(pid) for pid in self._cell.members()}

    def _high_water(self) -> tuple[int, int]:
        """Return the child's largest resident size in this job, and its file pages now."""
        most, now, files = procfs.sizes(self._cell.guest, "status", b"VmHWM", b"VmRSS", b"RssFile")
        return most if most > self._old_high_water else now, files

    def _guest_cpu_s(self) -> float:
        try:
            return time.clock_gettime((~self._cell.guest << 3) | 2)  # that process's CPU clock
        except OSError:
            return 0.0


class WatchdogMeter(Meter):
    """Measures all of a cell by sampling /proc. A run can overshoot a limit between two samples."""

    def __init__(self, cell: Cell, stdin: int) -> None:
        super().__init__(cell)
        self._memory = MemoryUse(cell, self._mapped, self._resident, self._anonymous, stdin)
        self._idle_follow_due = 0.0
        self._cpu_share = CpuShare(cell.guest)
        self._sampled_bytes = 0
        self._given_bytes = self._file_bytes(afresh=True)  # the snapshot's

    def start(self, limits: JobLimits) -> None:
        if not self._has_started:
            self._memory.start()
        super().start(limits)

    def breach(self) -> str | None:
        members = self._member_stats()
        if sum(each.threads for each in members.values()) > self._limits["processes"]:
            return None if self.kill_offender and self.kill_offender("processes") else "processes"
        self._cpu_share.enforce(members)
        held = self._sample(members, afresh=False)
        if held > self._limits["memory_bytes"]:  # perhaps by files that have since been removed
            held = self._sample(members, afresh=True)
        is_over = held > self._limits["memory_bytes"]
        if (
            is_over
            and self.kill_offender
            and not self.memory_ending()
            and self.kill_offender("memory")
        ):
            return None
        self._peak = max(self._peak, held)
        return "memory" if self._peak > self._limits["memory_bytes"] else None

    def held_bytes(self) -> int:
        """Return what a workspace holds, with its other processes if it has started any."""
        if not self._cell.has_forked():
            return super().held_bytes()
        return max(self._sampled_bytes, super().held_bytes())

    def close(self) -> None:
        self._memory.close()

    def _high_water(self) -> tuple[int, int]:
        """Return what any meter does, without the pages that the watchdog itself has added."""
        most, files = super()._high_water()
        return most - self._memory.estimator.most_added_bytes, files

    def _note_idle(self) -> None:
        """Follow the host, so that its growth during a sleep is not counted on waking."""
        if self._memory.has_mappings() or time.monotonic() >= self._idle_follow_due:
            self._idle_follow_due = time.monotonic() + _IDLE_FOLLOW_EVERY_S
            self._memory.follow_host(self._member_stats())

    def _sample(self, members: dict[int, procfs.Stat], afresh: bool) -> int:
        """Return the memory that the guest has taken, in processes and in files."""
        file_bytes = self._file_bytes(afresh)
        if afresh or not self._disk:
            self._given_bytes = min(self._given_bytes, file_bytes)
        own_file_bytes = max(file_bytes - self._given_bytes, 0)
        limit = self._limits["memory_bytes"]
        self._sampled_bytes = self._memory.total_bytes(members, own_file_bytes, limit)
        return self._sampled_bytes

    def _file_bytes(self, afresh: bool) -> int:
        """Return the size of the cell's files if they are in memory, and otherwise 0."""
        if self._disk and self._disk.is_in_memory():
            return self._disk.measure() if afresh else self._disk.used_bytes
        return self._cell.scratch_bytes()


class CgroupMeter(Meter):
    """Measures a cell by its cgroup, where the kernel limits memory and processes exactly."""

    def __init__(self, cell: Cell) -> None:
        super().__init__(cell)
        assert cell.cgroup
        self._group = cell.cgroup
        self._memory_base = self._group.reset_peak()
        self._oom_kills = self._group.oom_kills()
        # The count of kills that a workspace's interpreter has been seen to outlive, and when.
        self._outlived = (self._oom_kills, 0.0)
        self._ranked: set[int] = set()  # a workspace's members that have their score
        self._cpu_share = CpuShare(cell.guest)

    def start(self, limits: JobLimits) -> None:
        self._group.limit(limits["memory_bytes"] + self._cell.touched_bytes, limits["processes"])
        if self._has_started:
            self._oom_kills = self._group.oom_kills()
            self._group.reset_peak()
            if not self._group.has_exact_peak:
                (self._old_high_water,) = procfs.sizes(self._cell.guest, "status", b"VmHWM")
        self._has_started = True
        self._limits = limits
        self._cpu_base = self._total_cpu_s()

    def breach(self) -> str | None:
        if not self._group.has_exact_peak:
            self._group.peak_bytes()  # which takes a sample
        if not self._group.shares_cpu:
            self._cpu_share.enforce(self._member_stats())
        if self.kill_offender and self._cell.has_forked():
            self._rank_subprocesses()
        return self.memory_ending()

    def _rank_subprocesses(self) -> None:
        """Have the kernel kill an interpreter's subprocesses before it, as it does commands."""
        others = set(self._cell.members()) - {self._cell.guest}
        for pid in others - self._ranked:
            set_oom_score(pid, RUN_OOM_SCORE)
        self._ranked = others

    def memory_ending(self) -> str | None:
        """Return "memory" or "host_memory" if the kernel has killed a member for one of those.

        A workspace goes on unless that was its interpreter.
        """
        if (kills := self._group.oom_kills()) == self._oom_kills:
            return None
        if self.kill_offender and procfs.is_running(self._cell.guest):
            if kills != self._outlived[0]:
                self._outlived = (kills, time.monotonic())
            elif time.monotonic() - self._outlived[1] > _DYING_S:
                self._oom_kills = kills
            return None
        return "memory" if self._group.reached_memory_limit() else "host_memory"

    def held_bytes(self) -> int:
        return max(self._group.usage_bytes() - self._memory_base, super().held_bytes())

    def peak_bytes(self) -> int:
        peak = self._group.peak_bytes() - self._memory_base
        if self._group.has_exact_peak:
            return peak
        high_water, files = self._high_water()
        return max(peak, high_water - files - self._anonymous)

    def _total_cpu_s(self) -> float:
        return self._group.cpu_s()
