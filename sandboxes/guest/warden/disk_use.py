"""The size of a cell's files where they lie in a directory of the host, which has no limit."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from time import monotonic

from ...jail import kernel
from ...jail.cell import Cell
from ...jail.plan import MAX_FILES
from ..system import folders, procfs

_WALK_EVERY_S = 0.05
_SLICE_S = 0.005
# The pause after a walk, as a multiple of its cost. So walking takes 2% of a core at any size.
_PAUSE_FACTOR = 50
_TMPFS_MAGIC = 0x01021994


class DiskUse:
    """Walks a cell's files, in slices so that the other limits are checked meanwhile.

    Between walks it follows the whole file system's use, which costs one call. A walk comes early
    if that has grown enough for the cell to be over its limit.
    """

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self.used_bytes = 0  # at the last whole walk
        self._count = 0
        self._is_too_deep = False
        self._walk: Iterator[None] | None = None
        self._walk_cost_s = 0.0
        self._due = 0.0
        self._may_have_changed = False
        self._file_system: tuple[int, int] | None = None  # its free bytes and inodes
        self._added_bytes = self._added_count = 0  # the most since the last walk began

    def is_in_memory(self) -> bool:
        """Return whether the files are on a tmpfs."""
        return _is_tmpfs(self._cell.plan.directory)

    def is_over_limit(self, was_busy: bool) -> bool:
        """Go on measuring, and return whether the files are too large, too many or too deep."""
        self._may_have_changed |= was_busy
        is_new_walk = self._walk is None
        if self._walk is None:
            if not self._may_have_changed or (monotonic() < self._due and not self._may_be_over()):
                return False
            self._walk = self._measuring()
        began = monotonic()
        for _ in self._walk:
            if monotonic() - began > _SLICE_S:
                self._walk_cost_s += monotonic() - began
                return False
        self._walk = None
        self._schedule_next_walk(self._walk_cost_s + monotonic() - began)
        if self._was_over() and not is_new_walk:  # a long walk can count a file and its successor
            self.measure()
        return self._was_over()

    def has_room(self, new_bytes: int) -> bool:
        """Return whether the files are within the limit, now that the warden has added these."""
        self._added_bytes += new_bytes
        if self._walk or self._file_system is None or self._may_be_over():
            self.measure()
        return self.used_bytes <= self._cell.plan.disk_bytes

    def would_fit(self, size: int, count: int) -> bool:
        """Return whether the files would be within the limits with this many more, of this size."""

        def fits(added_bytes: int, added_count: int) -> bool:
            is_small = self.used_bytes + added_bytes + size <= self._cell.plan.disk_bytes
            return is_small and self._count + added_count + count <= MAX_FILES

        is_known = self._file_system and not self._walk and not self._may_be_over()
        if not (is_known and fits(self._added_bytes, self._added_count)):
            self.measure()
            if not fits(0, 0):
                return False
        self._added_bytes += size
        return True

    def measure(self) -> int:
        """Walk all the files at once, and return their size."""
        self._walk = None
        began = monotonic()
        for _ in self._measuring():
            pass
        self._schedule_next_walk(monotonic() - began)
        return self.used_bytes

    def _measuring(self) -> Iterator[None]:
        """Walk the files, yielding after each, and then record their size and number."""
        self._may_have_changed = False
        self._file_system = self._free_space()
        self._added_bytes = self._added_count = 0
        deleted = procfs.deleted_files(self._cell.members(), are_memfds=False)
        sizes = {status.st_ino: status.st_blocks * 512 for _, status in deleted}
        count = 0
        is_too_deep = False
        for parts, _, status in folders.walk(self._cell.folder):
            sizes[status.st_ino] = status.st_blocks * 512
            count += 1
            is_too_deep = len(parts) > folders.MAX_DEPTH
            if is_too_deep or count > MAX_FILES:
                break
            yield
        self.used_bytes = sum(sizes.values())
        self._count = count
        self._is_too_deep = is_too_deep

    def _schedule_next_walk(self, cost_s: float) -> None:
        self._walk_cost_s = 0.0
        self._due = monotonic() + max(_WALK_EVERY_S, cost_s * _PAUSE_FACTOR)

    def _was_over(self) -> bool:
        is_too_large = self.used_bytes > self._cell.plan.disk_bytes
        return is_too_large or self._count > MAX_FILES or self._is_too_deep

    def _may_be_over(self) -> bool:
        """Return whether the cell is over a limit if all the file system's growth is its own."""
        free_bytes, free_inodes = now = self._free_space()
        bytes_before, inodes_before = self._file_system or now
        self._file_system = now
        self._added_bytes += max(bytes_before - free_bytes, 0)
        self._added_count += max(inodes_before - free_inodes, 0)
        is_too_large = self.used_bytes + self._added_bytes > self._cell.plan.disk_bytes
        return is_too_large or self._count + self._added_count > MAX_FILES

    def _free_space(self) -> tuple[int, int]:
        space = os.fstatvfs(self._cell.folder)
        return space.f_bfree * space.f_frsize, space.f_ffree


@cache
def _is_tmpfs(directory: str) -> bool:
    description = ctypes.create_string_buffer(256)  # a struct statfs, which begins with the type
    with suppress(OSError):
        kernel.call("statfs", os.fsencode(directory), description)
    return struct.unpack_from("l", description)[0] == _TMPFS_MAGIC
