"""Applies a log of changes to a cell's files. No name in it is followed through a link."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress

from ..system import folders
from ..system.frames import Decoder, Message
from .changes import LoggedFiles, Names

_LARGEST_RECORD = 512 << 20  # a directory's names


class Replay:
    """Takes a log in pieces of any size. Raises OSError or ValueError for one that is not valid."""

    def __init__(self, known: LoggedFiles) -> None:
        self._known = known
        self._decoder = Decoder(_LARGEST_RECORD)
        self._file = -1
        self._is_skipping = False  # the last record that had a path, and so any data after it
        self._stamps: dict[Names, tuple[int, int]] = {}  # of directories, which are set last

    def feed(self, data: bytes) -> None:
        """Apply the records that this piece completes."""
        self._decoder.feed(data)
        while frame := self._decoder.pop():
            record, blob = frame
            if record["op"] == "data":
                if not self._is_skipping:
                    self._write(blob, record["offset"])
                continue
            path = _checked(record["path"])
            if record["op"] != "close":
                self._is_skipping = not self._is_wanted(path, record)
            if self._is_skipping:
                continue
            if record["op"] == "close":
                self._close_file(path, record)
            else:
                with folders.opened(path[:-1], self._known.root, create=True) as folder:
                    self._apply(path, record, folder)

    def finish(self) -> None:
        """Give the directories their modes and times, and count all the files as saved."""
        if self._decoder.has_unread():
            raise ValueError("it ends in the middle of a record")
        for path in sorted(self._stamps, key=len, reverse=True):
            # A later record may have removed it.
            with suppress(OSError), folders.opened(path, self._known.root) as folder:
                _set_stamp(folder, *self._stamps[path])
        self._known.take_all_as_saved()
        self._known.is_empty = False

    def _is_wanted(self, path: Names, record: Message) -> bool:
        """Return whether to apply a record. It may be of a private path that this cell lacks."""
        return path[0] in self._known.roots

    def _may_remove(self, path: Names) -> bool:
        """Return whether to remove an entry that its directory's record does not name."""
        return True

    def _write(self, data: bytes, offset: int) -> None:
        if os.pwrite(self._file, data, offset) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _apply(self, path: Names, record: Message, folder: int) -> None:
        """Apply one record to the entry that `path` ends with, in the open directory above it."""
        name, op = path[-1], record["op"]
        _make_writable(folder)
        if op == "folder":
            self._make_folder(path, record, folder)
        elif op == "empty":
            _empty(name, folder)
        elif op == "file":
            if self._file >= 0:  # one that vanished while it was being read
                os.close(self._file)
            _empty(name, folder)
            self._file = os.open(
                name, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder
            )
        else:
            folders.remove(name, folder)
            self._make_special(name, record, folder)

    def _make_folder(self, path: Names, record: Message, parent: int) -> None:
        name = path[-1]
        with suppress(FileNotFoundError):
            if not stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
                os.unlink(name, dir_fd=parent)
        with folders.opened([name], parent, create=True) as folder:
            _make_writable(folder)
            for stale in set(os.listdir(folder)).difference(record["names"]):
                try:
                    if self._may_remove((*path, stale)):
                        folders.remove(stale, folder)
                except OSError as cause:
                    if cause.errno != errno.EBUSY:  # the place of one of the operator's mounts
                        raise
            self._known.folders[path] = os.fstat(folder).st_ino
        self._stamps[path] = record["mode"], record["time_ns"]

    def _make_special(self, name: str, record: Message, folder: int) -> None:
        if record["op"] == "symlink":
            os.symlink(record["target"], name, dir_fd=folder)
        elif record["op"] == "fifo":
            os.mkfifo(name, record["mode"] & 0o777, dir_fd=folder)
        else:
            *above, first = _checked(record["target"])
            with folders.opened(above, self._known.root) as source:
                os.link(first, name, src_dir_fd=source, dst_dir_fd=folder, follow_symlinks=False)

    def _close_file(self, path: Names, record: Message) -> None:
        fd, self._file = self._file, -1
        os.ftruncate(fd, record["size"])
        _set_stamp(fd, record["mode"], record["time_ns"])
        os.close(fd)
        self._known.checksums[path] = record["checksum"]


def _checked(names: list[str]) -> Names:
    """Return a record's path, or raise ValueError if it could lead out of the cell."""
    if not names or any(name in ("", ".", "..") or "/" in name for name in names):
        raise ValueError("it has a path that leaves the workspace")
    return tuple(names)


def _empty(name: str, folder: int) -> None:
    """Remove an entry, but only truncate a plain file, which setup code may hold open."""
    with suppress(FileNotFoundError):
        status = os.lstat(name, dir_fd=folder)
        if stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and status.st_mode & 0o200:
            flags = os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK
            os.close(os.open(name, flags, dir_fd=folder))
        else:
            folders.remove(name, folder)


def _make_writable(folder: int) -> None:
    """Let the owner change a directory that came read-only with the snapshot."""
    if (mode := os.fstat(folder).st_mode) & 0o700 != 0o700:
        os.fchmod(folder, stat.S_IMODE(mode) | 0o700)


def _set_stamp(fd: int, mode: int, time_ns: int) -> None:
    # An old access time makes the kernel note the next one, which `Scan` relies on.
    os.utime(fd, ns=(time_ns, time_ns))
    os.fchmod(fd, mode & 0o1777)
