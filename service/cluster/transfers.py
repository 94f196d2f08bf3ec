"""Copies snapshots' files and layers from the front's disk to a node, when it first needs them."""

import asyncio
import os
import tarfile
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import IO
from weakref import WeakKeyDictionary

from cachetools import LRUCache

from ...sandboxes.egress.proxy import Network, Proxy
from ...sandboxes.protocol import MIB, Blueprint
from . import wire

_CHUNK = 4 * MIB
_MOST_BLUEPRINTS = 4096
_ITEM = "item"
_sent: WeakKeyDictionary[Blueprint, bytes] = WeakKeyDictionary()


def as_sent(snapshot: Blueprint) -> bytes:
    """Return a blueprint pickled, which is done once for each."""
    if snapshot not in _sent:
        _sent[snapshot] = wire.dumps(snapshot)
    return _sent[snapshot]


class FileSender:
    """The front's side of the transfers to one node."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._archives: dict[str, IO[bytes]] = {}

    async def chunk(self, path: str, offset: int) -> bytes:
        """Return a chunk of a tar archive of the path. It is empty at the end."""
        if not offset:
            self._archives[path] = await asyncio.to_thread(self._pack, path)
        if not (data := os.pread(self._archives[path].fileno(), _CHUNK, offset)):
            self._archives.pop(path).close()
        return data

    def _pack(self, path: str) -> IO[bytes]:
        packed = tempfile.TemporaryFile(dir=self._scratch)  # noqa: SIM115
        with tarfile.open(fileobj=packed, mode="w") as archive:
            archive.add(path, _ITEM)
        packed.flush()
        return packed


class NodeFiles:
    """A node's copies. Files and layers are named by their content, so none is ever stale."""

    def __init__(
        self, folder: Path, chunk: Callable[[str, int], Awaitable[bytes]], proxy: Proxy
    ) -> None:
        folder.mkdir()
        self._proxy = proxy
        self._folder, self._chunk = folder, chunk
        self._blueprints: LRUCache[bytes, Blueprint] = LRUCache(_MOST_BLUEPRINTS)
        self._originals: WeakKeyDictionary[Blueprint, Blueprint] = WeakKeyDictionary()
        self._fetching: dict[str, asyncio.Task[None]] = {}

    async def blueprint(self, sent: bytes) -> Blueprint:
        """Return a blueprint from the front, with its paths changed to local copies."""
        if not (found := self._blueprints.get(sent)):
            found = await self._with_own_paths(wire.loads(sent))
            self._blueprints[sent] = found
        return found

    def as_sent(self, snapshot: Blueprint) -> bytes:
        """Return a local blueprint as the front sent it."""
        return as_sent(self._originals.get(snapshot, snapshot))

    async def copy_of(self, path: str) -> str:
        """Return the local copy of a path on the front, fetching it if need be."""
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
            network=step.network and Network(step.network.access, self._proxy),
        )
        self._originals[own] = step
        return own

    async def _fetch(self, path: str, own: Path) -> None:
        with tempfile.TemporaryFile(dir=self._folder) as packed:
            while data := await self._chunk(path, packed.tell()):
                packed.write(data)
            packed.seek(0)
            await asyncio.to_thread(self._unpack, packed, own)

    def _unpack(self, packed: IO[bytes], own: Path) -> None:
        with tempfile.TemporaryDirectory(dir=self._folder) as draft:
            with tarfile.open(fileobj=packed) as archive:
                # It is the front's own, and its files have to be this user's.
                archive.extraction_filter = _as_ours
                archive.extractall(draft)
            Path(draft, _ITEM).rename(own)


def _as_ours(member: tarfile.TarInfo, _: str) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = os.geteuid(), os.getegid(), "", ""
    return member
