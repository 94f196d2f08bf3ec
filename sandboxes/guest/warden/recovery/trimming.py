"""Cuts back the files of a workspace that has passed their limit."""

from __future__ import annotations

import os
import stat
from contextlib import suppress

from ....jail.cell import Cell
from ....jail.plan import MAX_FILES
from ...system import folders

_ROOM_AFTER_TRIMMING = 0.9


def trim_newest(cell: Cell) -> None:
    """Bring the files within their limits by undoing the latest writes, as a full disk would have.

    This is for a cell in a directory of the host, where a guest can overshoot.
    """
    entries = []
    for path, folder, status in folders.walk(cell.folder):
        if len(path) > folders.MAX_DEPTH:
            folders.remove(path[-1], folder)
        elif len(path) > 1:
            entries.append((status, path))
    sizes = {status.st_ino: status.st_blocks * 512 for status, _ in entries}
    extra_bytes = sum(sizes.values()) - int(cell.plan.disk_bytes * _ROOM_AFTER_TRIMMING)
    if sum(sizes.values()) <= cell.plan.disk_bytes:
        extra_bytes = 0
    extra_count = len(entries) + len(os.listdir(cell.folder)) - MAX_FILES
    for status, path in sorted(entries, key=lambda each: -each[0].st_ctime_ns):
        if extra_bytes <= 0 and extra_count <= 0:
            return
        with suppress(OSError), folders.opened(path[:-1], cell.folder) as folder:
            size = sizes.pop(status.st_ino, 0)
            if stat.S_ISDIR(status.st_mode):
                os.rmdir(path[-1], dir_fd=folder)
            elif extra_count > 0 or size <= extra_bytes:
                os.unlink(path[-1], dir_fd=folder)
            else:
                fd = os.open(path[-1], os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
                os.ftruncate(fd, min(status.st_size, size - extra_bytes))
                os.close(fd)
            extra_bytes -= size
            extra_count -= 1
