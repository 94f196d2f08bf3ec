"""The memory that a cell's processes hold, added up from /proc where no cgroup counts it."""

from __future__ import annotations

import os

from ...jail.cell import Cell
from ..system import procfs

# How /proc/PID/maps names shared memory that is in no directory.
_SHARED_NAMES = (b"/dev/zero", b"/memfd:", b"[anon_shmem:")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# Measuring a process that holds pandas takes a millisecond, so small changes are left to add up.
_MOST_UNMEASURED_BYTES = 16 << 20


class MappingBounds:
    """Upper bounds on how much of a cell's shared mappings has been filled.

    The pages of a shared mapping outlast the worker that filled them, and no unprivileged process
    can then ask how many there are. But each one adds to the host's shared memory, and each one of
    an anonymous mapping takes a page fault in the cell.
    """

    def __init__(self, guest: int) -> None:
        self.host_growth_bytes = 0
        self.faulted_bytes = 0
        # The figures of the last sample.
        self._host_bytes, self._host_huge_bytes = procfs.host_shared_bytes()
        self._last_growth = 0
        self._pids = {guest}
        self._newest_pid = guest
        self._faults = 0

    def follow(self, members: dict[int, procfs.Stat], has_mappings: bool) -> None:
        """Add what may have been filled since the last sample. With no mappings, start afresh."""
        host, huge = procfs.host_shared_bytes()
        newest_pid = procfs.newest_pid()
        faults = sum(each.faults for each in members.values())
        growth = max(host - self._host_bytes, 0)  # which others' freeing must not undo
        self.host_growth_bytes = min(self.host_growth_bytes + growth, host)
        self.faulted_bytes += max(faults - self._faults, 0) * _PAGE_BYTES
        self.faulted_bytes += max(huge - self._host_huge_bytes, 0)  # one fault fills a huge page
        # A process that nobody waits for takes its count of faults with it. A fork takes faults
        # too, which tells it from another program's where the PID namespace is the host's.
        may_have_forked = newest_pid != self._newest_pid and faults != self._faults
        if may_have_forked or members.keys() != self._pids:
            self.faulted_bytes += growth + self._last_growth  # the members were read earlier
        if not has_mappings:
            self.host_growth_bytes = self.faulted_bytes = growth = 0
        self._host_bytes, self._host_huge_bytes, self._last_growth = host, huge, growth
        self._pids, self._newest_pid, self._faults = set(members), newest_pid, faults


class MemoryUse:
    """Adds a cell's heaps, memfds, shared mappings and files in memory, without its parent's.

    A shared mapping counts at its full length, or at its `MappingBounds` if those are less.
    """

    _bounds: MappingBounds  # from `start` on

    def __init__(self, cell: Cell, inherited_bytes: int, stdin: int) -> None:
        self._cell = cell
        self._inherited_bytes = inherited_bytes
        self._stdin = stdin
        self._activity = {cell.guest: procfs.Stat(cell.guest).memory_activity}  # when last measured
        self._heap_bytes = 0
        self._resident_shared_bytes = 0
        self._mappings: dict[int, int] = {}  # lengths, by inode
        self._mapped_memfds: set[int] = set()  # the inodes among those that are memfds

    def start(self) -> None:
        """Begin to follow the host. What it did while the guest waited is not the guest's."""
        self._bounds = MappingBounds(self._cell.guest)

    def has_mappings(self) -> bool:
        """Return whether the last measurement found a shared mapping."""
        return bool(self._mappings)

    def follow_host(self, members: dict[int, procfs.Stat]) -> None:
        """Bring the bounds on the shared mappings up to date."""
        self._bounds.follow(members, self.has_mappings())

    def total_bytes(self, members: dict[int, procfs.Stat], file_bytes: int, limit: int) -> int:
        """Return the memory that these processes hold now, given that of their files.

        Far from the limit, the figure may lack a lone guest's last few MiB.
        """
        activity = {pid: stat.memory_activity for pid, stat in members.items()}
        memfds = procfs.deleted_files(members, are_memfds=True)
        room_bytes = limit - file_bytes - sum(memfds.values())
        if activity != self._activity and not self._can_wait(activity, room_bytes):
            self._activity = activity
            self._measure_processes(list(members))
        self.follow_host(members)
        # A memfd can be filled with no page fault, and then mapped and closed.
        closed = sum(self._mappings[inode] for inode in self._mapped_memfds - memfds.keys())
        anonymous = sum(
            length for inode, length in self._mappings.items() if inode not in self._mapped_memfds
        )
        mapped = closed + min(anonymous, self._bounds.faulted_bytes)
        memfds.pop(os.fstat(self._stdin).st_ino, None)  # the warden's
        shared = sum(memfds.values()) + file_bytes + min(mapped, self._bounds.host_growth_bytes)
        return self._heap_bytes + max(shared, self._resident_shared_bytes)

    def _can_wait(self, activity: dict[int, tuple[int, ...]], room_bytes: int) -> bool:
        """Return whether the guest is alone, has changed little, and cannot be over its limit.

        All its resident pages must fit in `room_bytes`, even those of its parent. It can replace
        those with huge pages of its own, with few faults and no change in its size.
        """
        guest = self._cell.guest
        if self._mappings or not activity.keys() == self._activity.keys() == {guest}:
            return False
        faults, mapped_bytes, pages = activity[guest]
        old_faults, old_mapped_bytes, old_pages = self._activity[guest]
        changed_bytes = max(faults - old_faults, abs(pages - old_pages)) * _PAGE_BYTES
        changed_bytes += abs(mapped_bytes - old_mapped_bytes)
        largest_bytes = max(pages, old_pages) * _PAGE_BYTES + changed_bytes
        return changed_bytes < _MOST_UNMEASURED_BYTES and largest_bytes < room_bytes

    def _measure_processes(self, pids: list[int]) -> None:
        """Read the heaps and mappings, which takes a walk over every page."""
        private = proportional = largest = resident_shared = 0
        mappings: dict[int, int] = {}
        self._mapped_memfds = set()
        for pid in pids:
            largest = max(largest, *procfs.sizes(pid, "status", b"RssAnon"))
            dirty, anonymous, shared = procfs.sizes(
                pid, "smaps_rollup", b"Private_Dirty", b"Pss_Anon", b"Pss_Shmem"
            )
            private += max(min(dirty - shared, anonymous), 0)
            proportional += anonymous
            resident_shared += shared
            for inode, length, is_memfd in _shared_mappings(pid):
                if is_memfd:
                    self._mapped_memfds.add(inode)
                # Unmapping a part frees none of it.
                mappings[inode] = max(length, mappings.get(inode, 0), self._mappings.get(inode, 0))
        # Each is a lower bound: pages that only one process has, or all pages but the parent's.
        self._heap_bytes = max(
            private - self._cell.touched_bytes,
            max(proportional, largest) - self._inherited_bytes,
            0,
        )
        self._resident_shared_bytes = resident_shared
        self._mappings = mappings


def _shared_mappings(pid: int) -> list[tuple[int, int, bool]]:
    """Return each nameless shared object that a process maps: inode, extent, and if a memfd."""
    maps = procfs.read_all(f"/proc/{pid}/maps")
    if not any(name in maps for name in _SHARED_NAMES):
        return []
    found = []
    for line in maps.splitlines():
        addresses, _, offset, _, inode, *name = line.split(None, 5)
        if name and name[0].startswith(_SHARED_NAMES) and name[0] != b"/dev/zero":
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            extent = int(offset, 16) + end - start
            found.append((int(inode), extent, name[0].startswith(b"/memfd:")))
    return found
