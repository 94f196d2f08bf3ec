"""The sizes of other processes' memfds, even of those that they have mapped and then closed."""

from __future__ import annotations

import os
from collections.abc import Container, Iterable
from contextlib import suppress

from . import procfs

_MOST_HELD = 256  # well within the usual limit of 1,024 descriptors


class Memfds:
    """Follows the memfds that some processes have been seen to hold open.

    A mapping keeps all of a memfd in memory, however little of it is mapped, and only a descriptor
    can say how much that is. So this keeps one, which keeps the memory too until it is released.
    """

    def __init__(self, ignored: int) -> None:
        self._ignored = ignored  # the descriptor of a memfd whose size is taken as 0
        self._open: dict[int, int] = {}  # sizes at the last look, by inode
        self._held: dict[int, int] = {}  # our own descriptors, by inode

    def look(self, pids: Iterable[int]) -> bool:
        """Find the memfds that are open. Returns whether one was closed since the last look."""
        ignored_inode = os.fstat(self._ignored).st_ino
        before, self._open = self._open, {ignored_inode: 0}
        for path, status in procfs.deleted_files(pids, are_memfds=True):
            if status.st_ino != ignored_inode:
                self._open[status.st_ino] = status.st_blocks * 512
                self._hold(path, status)
        return bool(before.keys() - self._open.keys())

    def sizes(self) -> dict[int, int]:
        """Return by inode the bytes in each memfd that is open, or has yet to be released."""
        closed = self._held.keys() - self._open.keys()
        return self._open | {inode: os.fstat(self._held[inode]).st_blocks * 512 for inode in closed}

    def release_unless(self, mapped_inodes: Container[int]) -> None:
        """Release the memfds that are neither open nor mapped."""
        for inode in self._held.keys() - self._open.keys():
            if inode not in mapped_inodes:
                os.close(self._held.pop(inode))

    def close(self) -> None:
        """Release them all."""
        while self._held:
            os.close(self._held.popitem()[1])

    def _hold(self, path: str, status: os.stat_result) -> None:
        if status.st_ino in self._held or len(self._held) >= _MOST_HELD:
            return
        with suppress(OSError):
            fd = os.open(path, os.O_PATH)  # which cannot block, whatever the path has become
            if os.path.samestat(os.fstat(fd), status):
                self._held[status.st_ino] = fd
            else:
                os.close(fd)
