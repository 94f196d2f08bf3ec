"""The memory that a cell's processes hold, added up from /proc where no cgroup counts it."""

from __future__ import annotations

import os

from ...jail.cell import Cell
from ..system import procfs

# How /proc/PID/maps names shared memory that is in no directory.
_SHARED_NAMES = (b"/dev/zero", b"/memfd:", b"[anon_shmem:")


class MemoryUse:
    """Adds a cell's heaps, memfds, shared mappings and files in memory, without its parent's.

    The pages of a shared mapping outlast the worker that filled them, and no unprivileged process
    can then ask how many there are. So a mapping counts at its full length, but for no more than
    the host's shared memory has grown while it was mapped.
    """

    def __init__(self, cell: Cell, inherited_bytes: int, stdin: int) -> None:
        self._cell = cell
        self._inherited_bytes = inherited_bytes
        self._stdin = stdin
        self._activity: dict[int, tuple[int, ...]] = {}
        self._heap_bytes = 0
        self._resident_shared_bytes = 0
        self._mappings: dict[int, int] = {}  # lengths, by inode
        self._host_shared_bytes = 0
        self._host_growth_bytes = 0

    def follow_host(self) -> None:
        """Add to the growth of the host's shared memory, which others' freeing must not undo."""
        now = procfs.host_shared_bytes()
        growth = self._host_growth_bytes + max(now - self._host_shared_bytes, 0)
        self._host_growth_bytes = min(growth, now) if self._mappings else 0
        self._host_shared_bytes = now

    def total_bytes(self, members: dict[int, procfs.Stat], file_bytes: int) -> int:
        """Return the memory that these processes hold now, given that of their files."""
        activity = {pid: stat.memory_activity for pid, stat in members.items()}
        if activity != self._activity:
            self._activity = activity
            self._measure_processes(list(members))
        self.follow_host()
        memfds = procfs.deleted_files(members, are_memfds=True)
        mapped = sum(length for inode, length in self._mappings.items() if inode not in memfds)
        memfds.pop(os.fstat(self._stdin).st_ino, None)  # the warden's
        shared = sum(memfds.values()) + file_bytes + min(mapped, self._host_growth_bytes)
        return self._heap_bytes + max(shared, self._resident_shared_bytes)

    def _measure_processes(self, pids: list[int]) -> None:
        """Read the heaps and mappings, which takes a walk over every page."""
        private = proportional = largest = resident_shared = 0
        mappings: dict[int, int] = {}
        for pid in pids:
            largest = max(largest, *procfs.sizes(pid, "status", b"RssAnon"))
            dirty, anonymous, shared = procfs.sizes(
                pid, "smaps_rollup", b"Private_Dirty", b"Pss_Anon", b"Pss_Shmem"
            )
            private += max(min(dirty - shared, anonymous), 0)
            proportional += anonymous
            resident_shared += shared
            for inode, length in _shared_mappings(pid):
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


def _shared_mappings(pid: int) -> list[tuple[int, int]]:
    """Return the inode of each nameless shared object that a process maps, and how far it does."""
    maps = procfs.read_all(f"/proc/{pid}/maps")
    if not any(name in maps for name in _SHARED_NAMES):
        return []
    found = []
    for line in maps.splitlines():
        addresses, _, offset, _, inode, *name = line.split(None, 5)
        if name and name[0].startswith(_SHARED_NAMES) and name[0] != b"/dev/zero":
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            found.append((int(inode), int(offset, 16) + end - start))
    return found
