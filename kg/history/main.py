"""The indexer: the one process that writes the index. It ends when its stdin closes.

It never reads a query. For each, it makes a checkpoint: a copy of the store, of hard links, that
the query's own process opens. A store cannot be read beside its writer, nor safely forked.
"""

import errno
import fcntl
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from pyoxigraph import RdfFormat, parse

from ..core.privacy import hide_private
from ..core.workers import frame_head, read_frame
from .index import Index, read_checked_state, write_state

# The index leaves the last of a disk to the journal and to snapshots.
_SPARE_BYTES = 32 << 20
# A query waits while this much of the journal is read, and otherwise gets the recent runs.
_MOST_AWAITED_BYTES = 32 << 20


class Indexer:
    """Keeps an index current, and builds its successor when runs have expired.

    Deleting quads would not free the disk, since the store keeps every string that it has seen.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        shutil.rmtree(directory / "checkpoints", ignore_errors=True)
        (directory / "checkpoints").mkdir()
        self._check_room()
        self._index = Index(directory / "index")
        self._successor: Index | None = None

    def handle(self, header: dict[str, Any], body: bytes) -> dict[str, Any] | None:
        """Act on one frame from the service, and return the reply if it takes one."""
        self._check_room()
        match header["type"]:
            case "reset":
                self._index.set_live_quads(set(parse(body, RdfFormat.N_QUADS)))
            case "add":
                self._index.store.extend(parse(body, RdfFormat.N_QUADS))
            case "remove":
                for quad in parse(body, RdfFormat.N_QUADS):
                    self._index.store.remove(quad)
            case "advance":
                is_done = self._advance(header["journal"])
                return {"is_done": is_done, "bytes": self._index.size()}
            case "checkpoint":
                return self._checkpoint(header["journal"], header["viewer"], header["id"])

    def _advance(self, journal: dict[str, Any]) -> bool:
        """Do about a second of indexing, and return whether none is left."""
        if not self._index.advance(**journal):
            return False
        if not self._index.has_expired_runs(journal["extents"]):
            return True
        folder = self._directory / "next-index"
        self._successor = self._successor or Index(folder)
        if self._successor.advance(**journal):
            self._successor.set_live_quads(set(self._index.live_quads()))
            self._successor.save()
            self._successor = None  # dropping the last reference closes a store
            del self._index
            _delete(self._directory / "index")
            self._index = Index(folder.rename(self._directory / "index"))
        return False

    def _checkpoint(
        self, journal: dict[str, Any], viewer: str | None, number: int
    ) -> dict[str, Any]:
        """Read the rest of the journal, and make a checkpoint. The service deletes it."""
        if self._index.unread_bytes(journal["extents"]) > _MOST_AWAITED_BYTES:
            return {"unreadable": "they are still being indexed"}
        while not self._index.advance(**journal):
            pass
        store = self._index.store
        self._index.reader.name_past_principals(store)
        path = self._directory / "checkpoints" / f"{os.getpid()}-{number}"
        hidden = hide_private(store, viewer)
        store.backup(path)
        store.extend(hidden)
        return {"checkpoint": str(path), "damaged": self._index.reader.progress.damaged}

    def _check_room(self) -> None:
        if shutil.disk_usage(self._directory).free < _SPARE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _delete(index: Path) -> None:
    """Delete an index, starting with the file without which the rest is not trusted."""
    (index / "state.json").unlink(missing_ok=True)
    shutil.rmtree(index, ignore_errors=True)


def _borrow_index(inherited: Path, directory: Path) -> None:
    """Start from another service's index, unless that is in use. Its large files are linked to."""

    def copy(source: str, target: str) -> object:
        return (os.symlink if source.endswith(".sst") else shutil.copyfile)(source, target)

    with suppress(OSError), open(inherited / "lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if state := read_checked_state(inherited / "index"):
            source, target = inherited / "index/store", directory / "index/store"
            shutil.copytree(source, target, copy_function=copy)
            write_state(directory / "index", state)


def _recover(directory: Path, failure: Exception) -> str:
    """Delete what keeps the next indexer from working, and return the failure's cause."""
    is_full = os.strerror(errno.ENOSPC) in str(failure)
    if not is_full or (directory / "next-index").exists():  # it is damaged, or two do not fit
        _delete(directory / "index")
        _delete(directory / "next-index")
    return os.strerror(errno.ENOSPC) if is_full else str(failure)[:200]


def main(directory: Path, inherited: Path | None = None) -> None:
    """Serve the service's frames. After a failure, answer each request with its cause."""
    os.nice(10)  # Runs come first.
    indexer = None
    cause = ""
    with suppress(EOFError, BrokenPipeError):
        while True:
            header, body = read_frame()
            reply = None
            try:
                if not (indexer or cause):
                    directory.mkdir(0o700, parents=True, exist_ok=True)
                    # Held until exit. A killed service's indexer may have it a moment more.
                    lock = os.open(directory / "lock", os.O_RDWR | os.O_CREAT, 0o600)
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    if inherited:
                        _borrow_index(inherited, directory)
                    indexer = Indexer(directory)
                if indexer:
                    reply = indexer.handle(header, body)
            except (OSError, RuntimeError, SyntaxError) as failure:
                indexer = None
                cause = _recover(directory, failure)
            if "id" in header:
                sys.stdout.buffer.write(
                    frame_head((reply or {"failure": cause}) | {"id": header["id"]})
                )
                sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
    os._exit(0)
