"""What one service has made on a controller, which itself keeps no owner and no time limit.

A journal is a folder, named for its service. It has a `lock`, which that service holds and which
names the controller, and an empty file for each sandbox. The service's tags begin with its name.
All of this blocks.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from ..host.syncing import sync_directory

_LOCK = "lock"
PREFIX = "wg-"


class Journal:
    def __init__(self, folder: Path, lock: IO[str]) -> None:
        self._folder, self._lock, self.name = folder, lock, folder.name

    @classmethod
    def begin(cls, place: Path, url: str) -> Journal:
        place.mkdir(0o700, parents=True, exist_ok=True)
        # Locked before it has its name, so that no sweep can find it unowned.
        draft = Path(tempfile.mkdtemp(prefix=".", dir=place))
        lock = (draft / _LOCK).open("w")
        fcntl.flock(lock, fcntl.LOCK_EX)
        lock.write(url)
        lock.flush()
        os.fsync(lock.fileno())
        journal = cls(draft.rename(place / f"{PREFIX}{os.urandom(5).hex()}"), lock)
        for folder in (journal._folder, place):
            sync_directory(folder)
        return journal

    @classmethod
    def abandoned(cls, places: Iterable[Path], url: str) -> Iterator[Journal]:
        """Those of this controller whose service has gone. Each is now the caller's."""
        for folder in (each for place in places for each in place.glob(f"{PREFIX}*")):
            with suppress(OSError):
                lock = (folder / _LOCK).open()
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    is_ours = lock.read() == url
                except OSError:
                    is_ours = False
                if is_ours:
                    yield cls(folder, lock)
                else:
                    lock.close()

    def ids(self) -> set[str]:
        return set(os.listdir(self._folder)) - {_LOCK}

    def owns(self, tag: str) -> bool:
        return tag.startswith(f"{self.name}-")

    def add(self, ids: Iterable[str]) -> None:
        for id in ids:
            (self._folder / id).touch()
        sync_directory(self._folder)

    def forget(self, id: str) -> None:
        (self._folder / id).unlink(missing_ok=True)

    def close(self, is_settled: bool) -> None:
        """One that is not settled is left for a later sweep."""
        if is_settled:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._lock.close()
