"""The locks that a process holds on its files, which a child takes on its own copies."""

from __future__ import annotations

import fcntl
from typing import NamedTuple

from ..system import procfs


class FileLock(NamedTuple):
    """A lock of `flock` on a whole file, or one of `lockf` on a range of it."""

    fd: int
    is_flock: bool
    mode: int
    start: int
    length: int  # 0 reaches to the end

    def take(self) -> None:
        """Take this lock on the file that the descriptor has now."""
        if self.is_flock:
            fcntl.flock(self.fd, self.mode | fcntl.LOCK_NB)
        else:
            fcntl.lockf(self.fd, self.mode | fcntl.LOCK_NB, self.length, self.start)


def held_on(fd: int) -> list[FileLock]:
    """Return the locks that were taken through a descriptor."""
    locks = []
    for line in procfs.read_all(f"/proc/self/fdinfo/{fd}").splitlines():
        match line.decode().split():
            case ["lock:", _, "POSIX" | "FLOCK" as kind, _, access, _, _, start, last]:
                mode = fcntl.LOCK_EX if access == "WRITE" else fcntl.LOCK_SH
                length = 0 if last == "EOF" else int(last) - int(start) + 1
                locks.append(FileLock(fd, kind == "FLOCK", mode, int(start), length))
    return locks
