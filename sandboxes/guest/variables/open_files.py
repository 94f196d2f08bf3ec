"""Keeps the place in each file that is open for writing.

An open file cannot be saved, but a snapshot's setup or an own module's import opens it again. It
would then be written from where that code left off, over what later calls had written.
"""

from __future__ import annotations

import fcntl
import gc
import io
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_BUFFERED = frozenset({io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom})


def flush_all(frozen_files: list[Any]) -> None:
    """Flush every buffered file object, except those of pipes and sockets, which could block.

    `frozen_files` are the snapshot's, which the collector does not list.
    """
    for each in gc.get_objects() + frozen_files:
        if type(each) in _BUFFERED:
            with suppress(OSError, ValueError):  # such as that it is closed
                if each.writable() and stat.S_ISREG(os.fstat(each.fileno()).st_mode):
                    each.flush()


def offsets(work: str) -> dict[str, int]:
    """Return the offset of each file that is open for writing: the furthest, if it has several."""
    found: dict[str, int] = {}
    for fd, path in _open_for_writing(work):
        found[path] = max(found.get(path, 0), os.lseek(fd, 0, os.SEEK_CUR))
    return found


def restore_offsets(saved: dict[str, int], work: str) -> None:
    """Move each file that is open for writing to its saved offset."""
    for fd, path in _open_for_writing(work):
        if path in saved:
            os.lseek(fd, saved[path], os.SEEK_SET)


def _open_for_writing(work: str) -> Iterator[tuple[int, str]]:
    """Yield each such descriptor with its path. That is relative in the cell, which may move."""
    cell = f"{os.path.dirname(work)}/"
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # the one that listed the directory is closed by now
            is_writable = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            if is_writable and stat.S_ISREG(os.fstat(fd).st_mode):
                yield fd, os.readlink(f"/proc/self/fd/{fd}").removeprefix(cell)
