"""Finds the files that have changed since the last scan, and writes them as records.

The kernel sets a file's change time, and no guest can set it back. So a scan needs no table of
files, and a new branch needs no first walk.
"""

from __future__ import annotations

import errno
import os
import stat
import time
from binascii import crc32
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ..system import folders
from ..system.frames import encode

Names = tuple[str, ...]

_PIECE = 1 << 18
_CLOCK_STEP_NS = 50_000_000


class LoggedFiles:
    """What the stored log, on top of the cell's first files, is known to hold."""

    def __init__(self, root: int, roots: Sequence[str], originals: int) -> None:
        self.root = root
        self.roots = roots
        self.originals = originals  # the directory that the first files came from, or -1
        self.since_ns = 0  # all that changed before this is in the log
        self.opened_ns = 0
        self.is_empty = True  # nothing has been saved or restored in this cell yet
        self.clock_offset_ns = _clock_offset_ns()
        self.folders: dict[Names, int] = {}  # by which a directory that has moved is noticed
        self.checksums: dict[Names, int] = {}
        self.missed: set[Names] = set()  # files whose directory was away when they were to be read

    def copy(self) -> LoggedFiles:
        """Return a copy, for a scan or a replay that is not to count."""
        other = LoggedFiles(self.root, self.roots, self.originals)
        vars(other).update(vars(self), folders=dict(self.folders), checksums=dict(self.checksums))
        return other

    def take_all_as_saved(self) -> None:
        """Count the files as they are now as held by the log."""
        for name in self.roots:
            with suppress(OSError):
                self.folders[name,] = os.lstat(name, dir_fd=self.root).st_ino
        self.since_ns = self.opened_ns = next_change_time(self.root)


def next_change_time(folder: int) -> int:
    """Return a time that is after every change so far, and not after any change to come."""
    os.utime(folder)
    before = os.fstat(folder).st_ctime_ns
    while True:
        os.utime(folder)
        if (now := os.fstat(folder).st_ctime_ns) != before:
            return now
        time.sleep(0.0005)  # before Linux 6.13, file times move only at each tick


class Scan:
    """One pass over a cell's files. `records` yields often, so that its caller can do other work.

    A write through a memory mapping may move no time at all. So files that have been opened are
    also compared by checksum, up to `compared_bytes` of them.
    """

    def __init__(self, known: LoggedFiles, is_whole: bool, compared_bytes: float) -> None:
        self._known = known
        has_clock_gone_back = _clock_offset_ns() < known.clock_offset_ns - _CLOCK_STEP_NS
        self._is_whole = is_whole or has_clock_gone_back
        self._compared_bytes = compared_bytes
        self._folders: dict[Names, int] = {}
        self._checksums: dict[Names, int] = {}
        self._changed: list[Names] = []
        self._links: dict[int, dict[Names, bool]] = {}  # by inode: whether each name has changed
        self._first_names: dict[int, Names] = {}
        self.total_bytes = 0  # of all the files, changed or not
        self.too_deep: Names = ()  # a directory that was left out for its depth

    def records(self) -> Iterator[bytes]:
        """Yield the log of changes, with many empty pieces. All that frees space comes first."""
        known = self._known
        offset_ns = _clock_offset_ns()
        began_ns = next_change_time(known.root)
        for name in known.roots:
            try:
                status = os.lstat(name, dir_fd=known.root)
            except FileNotFoundError:
                status = None
            if status and stat.S_ISDIR(status.st_mode):
                yield from self._visit((name,), known.root, status, self._is_whole)
            else:
                yield _record("folder", (name,), names=[], mode=0o755, time_ns=began_ns)
        for names in self._links.values():  # which are written together, so that they stay one file
            unchanged = [path for path, has_changed in names.items() if not has_changed]
            if len(unchanged) == len(names):
                continue
            for path in unchanged:
                self._changed.append(path)
                yield _record("empty", path)
        missed = set(self._changed)
        for path in self._changed:
            with _unless_gone(), _opened(path[:-1], known.root) as folder:
                yield from self._entry(path, folder)
                if os.fstat(folder).st_ino == self._folders.get(path[:-1]):
                    missed.discard(path)
            yield b""
        known.since_ns, known.clock_offset_ns = began_ns, offset_ns
        known.is_empty = False
        known.folders, known.checksums, known.missed = self._folders, self._checksums, missed

    def _visit(
        self, path: Names, parent: int, status: os.stat_result, is_new: bool
    ) -> Iterator[bytes]:
        """List a directory, and note what has changed in it. All has, if it `is_new`."""
        since_ns = self._known.since_ns
        has_changed = status.st_ctime_ns >= since_ns
        is_new |= has_changed and self._known.folders.get(path) != status.st_ino
        with _opened(path[-1:], parent) as folder:
            names = os.listdir(folder)
            self._folders[path] = status.st_ino
            if is_new or has_changed:
                yield _record("folder", path, names=names, **_stamp(status))
            for name in names:
                with _unless_gone():
                    found = os.lstat(name, dir_fd=folder)
                    if not stat.S_ISDIR(found.st_mode):
                        yield from self._note((*path, name), folder, found, is_new)
                    elif found.st_dev != status.st_dev:
                        continue
                    elif len(path) > folders.MAX_DEPTH:
                        self.too_deep = (*path, name)
                    else:
                        yield from self._visit((*path, name), folder, found, is_new)

    def _note(
        self, path: Names, folder: int, status: os.stat_result, is_new: bool
    ) -> Iterator[bytes]:
        """Add an entry that is no directory to those that will be written, if it has changed."""
        known = self._known
        self.total_bytes += status.st_blocks * 512
        has_changed = status.st_ctime_ns >= known.since_ns
        if is_new and not has_changed:
            has_changed = not (yield from self._is_original(path, folder, status))
        has_changed |= self._is_whole or path in known.missed
        if not has_changed and stat.S_ISREG(status.st_mode):
            if path in known.checksums:
                self._checksums[path] = known.checksums[path]
            if status.st_atime_ns >= known.opened_ns and status.st_size <= self._compared_bytes:
                self._compared_bytes -= max(status.st_size, 4096)
                has_changed = yield from self._differs(path, folder)
        if status.st_nlink > 1:
            self._links.setdefault(status.st_ino, {})[path] = has_changed
        if has_changed:
            self._changed.append(path)
        yield _record("empty", path) if has_changed else b""

    def _is_original(
        self, path: Names, folder: int, status: os.stat_result
    ) -> Generator[bytes, None, bool]:
        """Return whether an old file is one of the first files, still at its first path.

        A cell's first scan cannot tell a directory that has gained a file from one that has moved.
        """
        if self._is_whole or not self._known.is_empty or not stat.S_ISREG(status.st_mode):
            return False
        try:
            with _opened(path[:-1], self._known.originals) as above:
                original = os.lstat(path[-1], dir_fd=above)
        except OSError:
            return False
        is_alike = _stamp(original) == _stamp(status) and original.st_size == status.st_size
        return is_alike and not (yield from self._differs(path, folder))

    def _differs(self, path: Names, folder: int) -> Generator[bytes, None, bool]:
        """Return whether a file's content is not what the log holds."""
        if path not in self._checksums:
            try:
                with _opened(path[:-1], self._known.originals) as original:
                    self._checksums[path] = yield from _checksum(path[-1], original)
            except OSError:
                return True
        return self._checksums[path] != (yield from _checksum(path[-1], folder))

    def _entry(self, path: Names, folder: int) -> Iterator[bytes]:
        """Yield the records of one entry that is no directory. Sockets are left out."""
        name = path[-1]
        status = os.lstat(name, dir_fd=folder)
        if stat.S_ISLNK(status.st_mode):
            yield _record("symlink", path, target=os.readlink(name, dir_fd=folder))
        elif stat.S_ISFIFO(status.st_mode):
            yield _record("fifo", path, **_stamp(status))
        elif status.st_nlink > 1 and (first := self._first_names.get(status.st_ino)):
            self._checksums[path] = self._checksums[first]
            yield _record("link", path, target=first)
        elif stat.S_ISREG(status.st_mode):
            with _reading(name, folder) as fd:
                status = os.fstat(fd)
                yield _record("file", path)
                checksum = 0
                for offset, data in _pieces(fd, status.st_size):
                    checksum = crc32(data, checksum)
                    yield encode({"op": "data", "offset": offset}, data)  # pyright: ignore[reportArgumentType]
            self._checksums[path] = checksum
            if status.st_nlink > 1:
                self._first_names[status.st_ino] = path
            yield _record("close", path, size=status.st_size, checksum=checksum, **_stamp(status))


def _record(op: str, path: Names, **fields: object) -> bytes:
    record: Any = {"op": op, "path": path, **fields}
    return encode(record)


def _stamp(status: os.stat_result) -> dict[str, int]:
    return {"mode": stat.S_IMODE(status.st_mode), "time_ns": status.st_mtime_ns}


def _clock_offset_ns() -> int:
    return time.time_ns() - time.monotonic_ns()


@contextmanager
def _unless_gone() -> Iterator[None]:
    """Pass over an entry that is removed or replaced as it is read. The next scan will see that."""
    try:
        yield
    except OSError as cause:
        if cause.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EINVAL, errno.ENXIO):
            raise


@contextmanager
def _opened(names: Names, root: int) -> Iterator[int]:
    """Open a directory as `folders.opened` does, and put back the modes that that has to change."""
    with ExitStack() as stack:
        folder = root
        for name in names:
            mode = os.lstat(name, dir_fd=folder).st_mode
            folder = folders.enter(name, folder)
            stack.callback(os.close, folder)
            if mode & 0o500 != 0o500:
                stack.callback(_put_mode_back, folder, mode)
        yield folder


def _put_mode_back(folder: int, mode: int) -> None:
    if os.fstat(folder).st_mode == mode | 0o500:  # or the guest has changed it meanwhile
        os.fchmod(folder, stat.S_IMODE(mode))


@contextmanager
def _reading(name: str, folder: int) -> Iterator[int]:
    """Open a regular file for a block, even if its guest has taken the permission away."""
    try:
        fd = folders.open_regular(name, folder)
    except PermissionError:
        mode = stat.S_IMODE(os.lstat(name, dir_fd=folder).st_mode)
        try:
            os.chmod(name, mode | 0o400, dir_fd=folder, follow_symlinks=False)
        except (NotImplementedError, ValueError):
            raise OSError(errno.ELOOP, "it has just become a link") from None
        fd = folders.open_regular(name, folder)
        os.fchmod(fd, mode)
    try:
        yield fd
    finally:
        os.close(fd)


def _checksum(name: str, folder: int) -> Generator[bytes, None, int]:
    """Return the checksum of a file's content, yielding after each piece."""
    checksum = 0
    with _reading(name, folder) as fd:
        for _, data in _pieces(fd, os.fstat(fd).st_size):
            checksum = crc32(data, checksum)
            yield b""
    return checksum


def _pieces(fd: int, size: int) -> Iterator[tuple[int, bytes]]:
    """Yield a file's content in pieces with their offsets, leaving out its holes."""
    offset = 0
    while offset < size:
        try:
            offset = os.lseek(fd, offset, os.SEEK_DATA)
            end = min(os.lseek(fd, offset, os.SEEK_HOLE), size)
        except OSError:  # only a hole is left
            return
        while offset < end:
            if not (data := os.pread(fd, min(_PIECE, end - offset), offset)):
                return
            yield offset, data
            offset += len(data)
