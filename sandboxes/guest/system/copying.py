"""Copies a guest's files. Either side may be changing, so no name is followed through a link."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable
from contextlib import ExitStack, suppress

from . import folders

_REPORT_EVERY = 1000


class _Copier:
    """One copy of a tree, which remembers each file's first name so as to keep hard links."""

    def __init__(self, target: int, on_progress: Callable[[], object] | None) -> None:
        self._top = target
        self._on_progress = on_progress
        self._count = 0
        self._first_names: dict[int, tuple[str, ...]] = {}

    def copy(self, source: int, target: int, above: tuple[str, ...] = ()) -> None:
        """Copy the entries of `source`, whose path in the tree is `above`, except for mounts."""
        device = os.fstat(source).st_dev
        for name in os.listdir(source):
            status = os.stat(name, dir_fd=source, follow_symlinks=False)
            self._count += 1
            if self._on_progress and self._count % _REPORT_EVERY == 0:
                self._on_progress()
            # What is there already is the place of something that the operator mounts.
            with suppress(FileExistsError):
                if status.st_dev == device or not stat.S_ISDIR(status.st_mode):
                    self._copy_one((*above, name), status, source, target)

    def _copy_one(
        self, parts: tuple[str, ...], status: os.stat_result, source: int, target: int
    ) -> None:
        """Copy the entry that `parts` ends with, from one open directory to another."""
        name, mode = parts[-1], status.st_mode
        with ExitStack() as stack:
            if stat.S_ISLNK(mode):
                return os.symlink(os.readlink(name, dir_fd=source), name, dir_fd=target)
            if stat.S_ISFIFO(mode):
                return os.mkfifo(name, stat.S_IMODE(mode), dir_fd=target)
            if stat.S_ISDIR(mode) and len(parts) <= folders.MAX_DEPTH:
                stack.callback(os.close, old := folders.enter(name, source))
                stack.callback(os.close, new := folders.make(name, target))
                self.copy(old, new, parts)
            elif not stat.S_ISREG(mode):
                return None
            elif first := self._first_names.get(status.st_ino):
                folder = stack.enter_context(folders.opened(first[:-1], self._top))
                return os.link(
                    first[-1], name, src_dir_fd=folder, dst_dir_fd=target, follow_symlinks=False
                )
            else:
                new = os.open(name, folders.NEW_FILE, 0o600, dir_fd=target)
                stack.callback(os.close, new)
                stack.callback(os.close, old := folders.open_regular(name, source))
                _copy_data(old, new, status.st_size)
                if status.st_nlink > 1:
                    self._first_names[status.st_ino] = parts
            os.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))
            os.fchmod(new, mode & 0o777)


def copy(source: int, target: int, on_progress: Callable[[], object] | None = None) -> None:
    """Copy all but sockets between two open directories, with modes, times and hard links.

    `on_progress` is called after every thousand entries.
    """
    _Copier(target, on_progress).copy(source, target)


def _copy_data(source: int, target: int, size: int) -> None:
    """Copy a file's content, leaving holes as holes."""
    offset = 0
    while offset < size:
        try:
            offset = os.lseek(source, offset, os.SEEK_DATA)
        except OSError:  # only a hole is left
            break
        data = os.pread(source, 1 << 20, offset)
        if not data:
            break
        offset += os.pwrite(target, data, offset)
    os.ftruncate(target, size)
