"""A blueprint names files and a layer on the front's disk. A node takes its own copy of each."""

import asyncio
import os
import tarfile
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import IO
from weakref import WeakKeyDictionary

from ...sandboxes.protocol import MIB, Blueprint
from . import wire

_CHUNK = 4 * MIB
_MOST_BLUEPRINTS = 4096
_ITEM = "item"
_sent: WeakKeyDictionary[Blueprint, bytes] = WeakKeyDictionary()


def as_sent(snapshot: Blueprint) -> bytes:
    if snapshot not in _sent:
        _sent[snapshot] = wire.dumps(snapshot)
    return _sent[snapshot]


class Loader:
    """The front's side, for one node."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._parcels: dict[str, IO[bytes]] = {}

    async def chunk(self, path: str, offset: int) -> bytes:
        """Of an archive of the path. Empty at its end."""
        if not offset:
            self._parcels[path] = await asyncio.to_thread(self._pack, path)
        if not (data := os.pread(self._parcels[path].fileno(), _CHUNK, offset)):
            self._parcels.pop(path).close()
        return data

    def _pack(self, path: str) -> IO[bytes]:
        parcel = tempfile.TemporaryFile(dir=self._scratch)  # noqa: SIM115
        with tarfile.open(fileobj=parcel, mode="w") as archive:
            archive.add(path, _ITEM)
        parcel.flush()
        return parcel


class Hold:
    """A node's side. Files and layers are named by their content, so a copy is never stale."""

    def __init__(self, folder: Path, chunk: Callable[[str, int], Awaitable[bytes]]) -> None:
        folder.mkdir()
        self._folder, self._chunk = folder, chunk
        self._blueprints: dict[bytes, Blueprint] = {}
        self._originals: WeakKeyDictionary[Blueprint, Blueprint] = WeakKeyDictionary()
        self._fetching: dict[str, asyncio.Task[None]] = {}

    async def blueprint(self, sent: bytes) -> Blueprint:
        if not (found := self._blueprints.get(sent)):
            found = await self._with_own_paths(wire.loads(sent))
            if len(self._blueprints) >= _MOST_BLUEPRINTS:
                self._blueprints.clear()
            self._blueprints[sent] = found
        return found

    def as_sent(self, snapshot: Blueprint) -> bytes:
        return as_sent(self._originals.get(snapshot, snapshot))

    async def copy_of(self, path: str) -> str:
        own = self._folder / os.path.basename(path)
        if not own.exists():
            if path not in self._fetching:
                task = self._fetching[path] = asyncio.create_task(self._fetch(path, own))
                task.add_done_callback(lambda _: self._fetching.pop(path))
            await asyncio.shield(self._fetching[path])
        return str(own)

    async def _with_own_paths(self, step: Blueprint) -> Blueprint:
        own = replace(
            step,
            parent=step.parent and await self._with_own_paths(step.parent),
            files=tuple([(name, await self.copy_of(path)) for name, path in step.files]),
            layer=step.layer and await self.copy_of(step.layer),
        )
        self._originals[own] = step
        return own

    async def _fetch(self, path: str, own: Path) -> None:
        with tempfile.TemporaryFile(dir=self._folder) as parcel:
            while data := await self._chunk(path, parcel.tell()):
                parcel.write(data)
            parcel.seek(0)
            await asyncio.to_thread(self._unpack, parcel, own)

    def _unpack(self, parcel: IO[bytes], own: Path) -> None:
        with tempfile.TemporaryDirectory(dir=self._folder) as draft:
            with tarfile.open(fileobj=parcel) as archive:
                # It is the front's own, and its files have to be this user's.
                archive.extraction_filter = _as_ours
                archive.extractall(draft)
            Path(draft, _ITEM).rename(own)


def _as_ours(member: tarfile.TarInfo, _: str) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = os.geteuid(), os.getegid(), "", ""
    return member
