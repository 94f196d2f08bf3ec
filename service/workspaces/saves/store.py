"""Saves on disk: a JSON record for each workspace and branch point, and the blobs that it names.

A blob never changes, and its bytes come from a guest, so they are only counted and checksummed.
Several records may name one. It is deleted once no `Blob` object is left for it, and a record on
disk keeps those that it names.
"""

import asyncio
import json
import logging
import os
import weakref
import zlib
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ....sandboxes.host.syncing import sync_directory
from ...state import State, change_files

log = logging.getLogger(__name__)

RECORDS, BLOBS = "workspaces", "saves"
_CHUNK = 1 << 20
_RECORD_BYTES = 32 << 10  # what each record counts for, so that empty workspaces are bounded too


class DamagedSave(Exception):
    """A blob is missing, or is not what was written."""


@dataclass(frozen=True, eq=False)
class Blob:
    """One file of saved bytes."""

    name: str
    size: int
    checksum: int


class SaveStore:
    """Reads and writes records and blobs, and counts the bytes that each owner has."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.used_bytes: Counter[str] = Counter()
        self.damaged: set[str] = set()  # the ids of records that could not be read
        self._blobs = weakref.WeakValueDictionary[str, Blob]()
        self._on_disk: dict[str, tuple[str, tuple[Blob, ...]]] = {}  # each record's owner and blobs
        self._released: deque[tuple[str, str, int]] = deque()

    def load(self, read: Callable[[dict[str, Any]], tuple[str, Iterable[Blob]]]) -> None:
        """Give each record to `read`, which returns its owner and blobs. Delete unnamed blobs."""
        if self._state.is_read_only:  # the workspaces are those of the service that owns it
            return
        for path in self._state.listing(RECORDS):
            try:
                owner, blobs = read(json.loads(path.read_bytes()))
                self._hold(path.stem, owner, blobs)
            except (OSError, ValueError, LookupError, TypeError, AttributeError) as cause:
                self.damaged.add(path.stem)
                log.error("%s is damaged, and is left out: %r", path, cause)
        self._count_released()  # the loop below decides whether those are deleted
        for path in self._state.listing(BLOBS):
            if path.name not in self._blobs and not self.damaged:  # which may yet be repaired
                path.unlink()

    def blob(self, owner: str, name: str, size: int, checksum: int) -> Blob:
        """Return the one object for a blob that is on disk."""
        if (found := self._blobs.get(name)) is None:
            if not name.isalnum():
                raise ValueError(f"{name!r} is not a blob's name")
            found = self._blobs[name] = Blob(name, int(size), int(checksum))
            self.used_bytes[owner] += found.size
            weakref.finalize(found, self._released.append, (owner, name, found.size))
        return found

    def new_blob(self, owner: str) -> "BlobWriter":
        """Return a writer, to be used in a `with` block."""
        return BlobWriter(self, owner)

    def path_of(self, name: str) -> Path:
        """Return the path of a blob."""
        return self._state.place_for(f"{BLOBS}/{name}")

    async def read(self, blobs: Iterable[Blob]) -> AsyncIterator[bytes]:
        """Yield the bytes of blobs. Raises DamagedSave, before any of a damaged one is given."""
        for blob in blobs:
            if blob.size <= _CHUNK:
                yield self._checked_start(blob)
                continue
            await asyncio.to_thread(self._checked_start, blob)
            with self.path_of(blob.name).open("rb") as file:
                while data := await asyncio.to_thread(file.read, _CHUNK):
                    yield data

    async def write_record(
        self, id: str, owner: str, record: dict[str, Any], blobs: Iterable[Blob]
    ) -> None:
        """Store a record durably, or raise OSError. Only one write of an id may be under way."""
        blobs = tuple(blobs)
        # Until it is known which record is on disk, the blobs of both are kept.
        self._hold(id, owner, (*blobs, *self._on_disk.get(id, ("", ()))[1]))
        path = self._state.place_for(f"{RECORDS}/{id}.json")
        await asyncio.to_thread(change_files, {path: json.dumps(record).encode()})
        if id in self._on_disk:
            self._hold(id, owner, blobs)
        else:  # it was deleted meanwhile
            path.unlink(missing_ok=True)

    def delete_record(self, id: str) -> None:
        """Delete a record, if there is one."""
        if held := self._on_disk.pop(id, None):
            self.used_bytes[held[0]] -= _RECORD_BYTES
            self._state.commit_or_defer({f"{RECORDS}/{id}.json": None})

    async def delete_released(self) -> None:
        """Delete the blobs that nothing names any more."""
        if names := self._count_released():
            await asyncio.to_thread(self._unlink, names)

    def _count_released(self) -> list[str]:
        """Take the released blobs off their owners' totals, and return their names."""
        names = []
        while self._released:
            owner, name, size = self._released.popleft()
            self.used_bytes[owner] -= size
            names.append(name)
        return names

    def _unlink(self, names: list[str]) -> None:
        for name in names:
            with suppress(OSError):  # the next start deletes it
                self.path_of(name).unlink()

    def _hold(self, id: str, owner: str, blobs: Iterable[Blob]) -> None:
        if id not in self._on_disk:
            self.used_bytes[owner] += _RECORD_BYTES
        self._on_disk[id] = owner, tuple(dict.fromkeys(blobs))

    def _checked_start(self, blob: Blob) -> bytes:
        """Check a whole blob against its size and checksum, and return its first chunk."""
        path = self.path_of(blob.name)
        try:
            with path.open("rb") as file:
                first = file.read(_CHUNK)
                checksum = zlib.crc32(first)
                while data := file.read(_CHUNK):
                    checksum = zlib.crc32(data, checksum)
                if (file.tell(), checksum) == (blob.size, blob.checksum):
                    return first
        except FileNotFoundError:
            raise DamagedSave(f"{BLOBS}/{blob.name} is missing from the state directory") from None
        raise DamagedSave(f"{BLOBS}/{blob.name} in the state directory is not what was written")


class BlobWriter:
    """Writes one blob. Leaving its `with` block before `finish` deletes what has been written."""

    def __init__(self, store: SaveStore, owner: str) -> None:
        self._store, self._owner = store, owner
        self._name = os.urandom(16).hex()
        self._unwritten = bytearray()
        self._is_finished = self._has_file = False
        self._checksum = self.size = 0

    def __enter__(self) -> "BlobWriter":
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_file and not self._is_finished:
            with suppress(OSError):
                self._store.path_of(self._name).unlink()

    async def write(self, data: bytes) -> None:
        """Add bytes to the blob. Raises OSError."""
        self._unwritten += data
        self.size += len(data)
        if len(self._unwritten) >= _CHUNK:
            await asyncio.to_thread(self._flush, is_last=False)

    async def finish(self) -> Blob:
        """Make the blob durable, and return it. Raises OSError."""
        await asyncio.to_thread(self._flush, is_last=True)
        self._is_finished = True
        return self._store.blob(self._owner, self._name, self.size, self._checksum)

    def _flush(self, is_last: bool) -> None:
        data, self._unwritten = self._unwritten, bytearray()
        self._checksum = zlib.crc32(data, self._checksum)
        self._has_file = True
        path = self._store.path_of(self._name)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as file:
            file.write(data)
            file.flush()
            if is_last:
                os.fsync(file.fileno())
                sync_directory(path.parent)
