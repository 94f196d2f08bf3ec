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


class FleetJournal:
    """One service's record, on disk, of the sandboxes that it has to delete."""

    def __init__(self, folder: Path, lock: IO[str]) -> None:
        self._folder, self._lock, self.name = folder, lock, folder.name

    @classmethod
    def begin(cls, place: Path, url: str) -> FleetJournal:
        """Create and lock a new journal in `place`, for the controller at `url`."""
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
    def abandoned(cls, places: Iterable[Path], url: str) -> Iterator[FleetJournal]:
        """Yield this controller's journals whose service has gone, each locked for the caller."""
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
        """Return the ids of the recorded sandboxes."""
        return set(os.listdir(self._folder)) - {_LOCK}

    def owns(self, tag: str) -> bool:
        """Say whether this journal's service made the snapshot `tag`."""
        return tag.startswith(f"{self.name}-")

    def add(self, ids: Iterable[str]) -> None:
        """Record sandboxes durably."""
        for id in ids:
            (self._folder / id).touch()
        sync_directory(self._folder)

    def forget(self, id: str) -> None:
        """Drop the record of a sandbox that has been deleted."""
        (self._folder / id).unlink(missing_ok=True)

    def close(self, all_deleted: bool) -> None:
        """Unlock the journal. Remove it if `all_deleted`, or else leave it for a later sweep."""
        if all_deleted:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._lock.close()
