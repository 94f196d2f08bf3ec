"""Keeps the position in each file that is open for writing.

An open file cannot be saved, but a snapshot's setup or an own module's import opens it again. It
would then be written from where that code left off, over what later calls had written.
"""

from __future__ import annotations

import fcntl
import gc
import io
import os
import stat
from contextlib import suppress
from typing import Any

_BINARY = (io.BufferedWriter, io.BufferedRandom)
_BUFFERED = frozenset({io.TextIOWrapper, *_BINARY})

# For each path, the positions of its descriptors in their order. None is for one that has none.
Positions = dict[str, list[int | None]]


class OpenFiles:
    """The regular files that are open for writing now. Pipes and sockets could block a flush.

    `frozen_files` are the snapshot's file objects, which the collector does not list.
    """

    def __init__(self, work: str, frozen_files: list[Any]) -> None:
        self._paths = _writable_paths(os.path.dirname(work))
        self._objects: list[tuple[int, Any]] = []
        if self._paths:
            buffered = [each for each in gc.get_objects() + frozen_files if type(each) in _BUFFERED]
            # Text comes last, so that it stands for the descriptor in place of its own buffer.
            for each in sorted(buffered, key=lambda each: type(each) is io.TextIOWrapper):
                if (fd := _descriptor_of(each)) in self._paths:
                    self._objects.append((fd, each))

    def flush(self) -> None:
        """Write out what the file objects have buffered."""
        for _, file in self._objects:
            with suppress(OSError, ValueError):
                file.flush()

    def positions(self) -> Positions:
        """Return the positions. Call it before `flush`, which hides that a file has read ahead."""
        return {path: [*map(_tell, files)] for path, files in self._positioned().items()}

    def restore(self, saved: Positions) -> None:
        """Move each file to its saved position."""
        for path, files in self._positioned().items():
            for file, position in zip(files, saved.get(path, ()), strict=False):
                if position is not None:
                    with suppress(OSError, ValueError, OverflowError):
                        file.seek(position)

    def _positioned(self) -> dict[str, list[Any]]:
        """Return a file object for each descriptor that does not append, by its path.

        One that native code reads from is left out, since that code may remember its position.
        """
        objects = dict(self._objects)
        found: dict[str, list[Any]] = {}
        for fd, path in sorted(self._paths.items()):
            with suppress(OSError):  # a thread has closed it
                flags = fcntl.fcntl(fd, fcntl.F_GETFL)
                if not flags & os.O_APPEND and (fd in objects or not flags & os.O_RDWR):
                    file = objects.get(fd) or io.FileIO(fd, "w", closefd=False)
                    found.setdefault(path, []).append(file)
        return found


def _writable_paths(cell: str) -> dict[int, str]:
    """Return the path of each named regular file that is open for writing, by its descriptor.

    A path inside the cell is relative to it, since the cell may be elsewhere after a pause.
    """
    paths = {}
    for fd in map(int, os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else ()):
        with suppress(OSError):  # the one that listed the directory is closed by now
            is_writable = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            status = os.fstat(fd)
            if is_writable and stat.S_ISREG(status.st_mode) and status.st_nlink:
                paths[fd] = os.readlink(f"/proc/self/fd/{fd}").removeprefix(f"{cell}/")
    return paths


def _descriptor_of(file: Any) -> int:
    """Return the descriptor of a file object, or -1 if it is closed or not what `open` makes."""
    with suppress(ValueError):
        binary: Any = file.buffer if type(file) is io.TextIOWrapper else file
        if type(binary) in _BINARY and type(binary.raw) is io.FileIO:
            return binary.raw.fileno()
    return -1


def _tell(file: Any) -> int | None:
    """Return a file's position, or None for a text file in the middle of a `for` loop."""
    with suppress(OSError, ValueError):
        return file.tell()
    return None
