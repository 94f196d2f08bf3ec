"""Work on directories that a guest controls: by descriptor, never through a link, at any depth."""

from __future__ import annotations

import errno
import itertools
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
MAX_DEPTH = 200

Found = tuple[tuple[str, ...], int, os.stat_result]


class PathInTheWay(OSError):
    """A file cannot be made at the path in `filename`, because of what is there or above it."""

    ERRNOS = (errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.EPERM)


def enter(name: str, parent: int, needs: int = 0o500) -> int:
    """Open a directory, even if its guest has taken the owner's permissions away."""
    mode = os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode
    if stat.S_ISDIR(mode) and mode & needs != needs:
        with suppress(NotImplementedError, ValueError):  # it has just become a link
            os.chmod(name, mode | needs, dir_fd=parent, follow_symlinks=False)
    return os.open(name, DIRECTORY, dir_fd=parent)


def make(name: str, parent: int) -> int:
    """Open a directory, making it first if it is missing."""
    try:
        return enter(name, parent)
    except FileNotFoundError:
        with suppress(FileExistsError):
            os.mkdir(name, dir_fd=parent)
        return enter(name, parent)


@contextmanager
def opened(names: Sequence[str], root: int, create: bool = False) -> Iterator[int]:
    """Open the directory at a path under `root` for a block. `create` makes missing ones."""
    folder = os.dup(root)
    try:
        for name in names:
            outer = folder
            folder = make(name, outer) if create else enter(name, outer)
            os.close(outer)
        yield folder
    finally:
        os.close(folder)


def open_regular(name: str, parent: int) -> int:
    """Open a regular file for reading. It does not block if the file has just become a FIFO."""
    fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError(errno.EINVAL, "not a regular file")
    return fd


def create(parts: Sequence[str], root: int, mode: int = 0o666) -> int:
    """Open a new, empty file for writing, in place of any old one. Makes the directories above."""
    with opened(parts[:-1], root, create=True) as folder:
        try:
            return os.open(parts[-1], NEW_FILE, mode, dir_fd=folder)
        except FileExistsError:
            os.unlink(parts[-1], dir_fd=folder)
            return os.open(parts[-1], NEW_FILE, mode, dir_fd=folder)


def fill(fd: int, data: bytes) -> None:
    """Write `data` at the start of a file. Making a file object would take longer than that."""
    view = memoryview(data)
    offset = 0
    while offset < len(data):
        offset += os.pwrite(fd, view[offset:], offset)


def walk(folder: int, above: tuple[str, ...] = ()) -> Iterator[Found]:
    """Yield each entry's path, the open directory that holds it, and its status. Skips mounts."""
    device = os.fstat(folder).st_dev
    for name in sorted(os.listdir(folder)):
        try:
            status = os.stat(name, dir_fd=folder, follow_symlinks=False)
            is_folder = stat.S_ISDIR(status.st_mode)
            if is_folder and status.st_dev != device:
                continue
            yield (*above, name), folder, status
            if not is_folder or len(above) >= MAX_DEPTH:
                continue
            inner = enter(name, folder)
        except OSError:  # changed under us
            continue
        try:
            yield from walk(inner, (*above, name))
        finally:
            was_opened_up = status.st_mode & 0o500 != 0o500
            if was_opened_up and os.fstat(inner).st_mode == status.st_mode | 0o500:
                os.fchmod(inner, stat.S_IMODE(status.st_mode))  # as it was before `enter`
            os.close(inner)


def remove(name: str, parent: int) -> None:
    """Remove a file or a tree. Directories are moved up and emptied, so depth costs nothing."""
    try:
        top = enter(name, parent, 0o700)
    except FileNotFoundError:
        return
    except OSError:
        os.unlink(name, dir_fd=parent)
        return
    try:
        prefix = os.urandom(4).hex()
        spare_names = (f"{prefix}{count}" for count in itertools.count())
        while names := os.listdir(top):
            for entry in names:
                with suppress(FileNotFoundError):
                    _flatten(entry, top, spare_names)
    finally:
        os.close(top)
    os.rmdir(name, dir_fd=parent)


def _flatten(name: str, top: int, spare_names: Iterator[str]) -> None:
    """Remove one entry of `top`. The directories in it move up into `top`, under spare names."""
    if not stat.S_ISDIR(os.stat(name, dir_fd=top, follow_symlinks=False).st_mode):
        return os.unlink(name, dir_fd=top)
    folder = enter(name, top, 0o700)
    try:
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                os.close(enter(entry.name, folder, 0o700))  # moving it rewrites its `..`
                os.rename(entry.name, next(spare_names), src_dir_fd=folder, dst_dir_fd=top)
            else:
                os.unlink(entry.name, dir_fd=folder)
    finally:
        os.close(folder)
    os.rmdir(name, dir_fd=top)


def remove_path(path: str) -> None:
    """Remove the file or tree at a path."""
    parent = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        remove(os.path.basename(path), parent)
    finally:
        os.close(parent)
