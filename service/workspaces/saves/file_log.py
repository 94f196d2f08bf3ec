"""A workspace's saved files: a log of changes to those of its snapshot, in blobs."""

import asyncio
from collections.abc import Awaitable

from ....sandboxes.guest.system.folders import MAX_DEPTH
from ....sandboxes.guest.system.messages.file_log import ScanKind
from ....sandboxes.protocol import MIB
from ....sandboxes.workspaces import Declined, Resident
from .store import Blob, SaveStore

Parts = tuple[Blob, ...]

_SMALL_BYTES = MIB // 4  # a last part of this size is joined to the next, so that parts stay few
_SLACK_BYTES = 16 * MIB


class FileLog:
    """The parts of a log, in order. Branches share those from before their branch point.

    While the point is still being saved, `parts` is the last save from before it. `start` then
    gives the point's own, or None if they could not be saved.
    """

    def __init__(
        self, parts: Parts = (), start: asyncio.Future[Parts | None] | None = None
    ) -> None:
        self.parts = parts
        self.file_bytes = 0  # the size of the files themselves, at the last update
        self.left_out: str | None = None  # what the last update could not save, in words
        self._start = start
        self._needs_whole = False
        self._whole_bytes = 0  # the log's size when it was last written afresh
        self._lock = asyncio.Lock()

    async def settled(self) -> Parts:
        """Return the parts, once the branch point's are known."""
        if self._start:
            await asyncio.shield(self._start)
        return self.latest()

    def latest(self) -> Parts:
        """Return the newest parts that are on disk, without waiting for the branch point's."""
        if self._start and self._start.done():
            parts, self._start = self._start.result(), None
            if parts is None:
                self._needs_whole = True
            else:
                self.parts = parts
        return self.parts

    async def update(
        self, store: SaveStore, owner: str, resident: Resident, kind: ScanKind, most_bytes: int
    ) -> Parts:
        """Add what has changed since the last update. Raises OSError, Declined or Ended."""
        async with self._lock:
            parts = await self.settled()
            size = sum(part.size for part in parts)
            is_wasteful = size > 2 * max(self.file_bytes, self._whole_bytes) + _SLACK_BYTES
            if is_whole := self._needs_whole or (is_wasteful and self.file_bytes > 0):
                kind, parts = "whole", ()
            self._needs_whole = True  # if this fails, the warden may count it as saved
            joined = parts[-1:] if parts and parts[-1].size <= _SMALL_BYTES else ()
            with store.new_blob(owner) as blob:

                async def add(data: bytes) -> None:
                    if not blob.size:
                        async for earlier in store.read(joined):
                            await blob.write(earlier)
                    if blob.size > most_bytes:
                        raise Declined("they are larger than a workspace's disk")
                    await blob.write(data)

                self.file_bytes, too_deep = await resident.save_files(kind, add)
                self.left_out = too_deep and f"directories over {MAX_DEPTH} deep, in {too_deep}"
                if blob.size:
                    self.parts = (*parts[: len(parts) - len(joined)], await blob.finish())
            if is_whole:
                self._whole_bytes = blob.size
            self._needs_whole = False
            return self.parts

    async def restore(self, store: SaveStore, resident: Resident) -> None:
        """Give a new process the saved files. Raises DamagedSave, Declined or Ended."""
        async with self._lock:
            await resident.restore_files("replay", store.read(await self.settled()))
            self._needs_whole, self.left_out = False, None

    async def undo_changes(self, store: SaveStore, resident: Resident) -> None:
        """Put back any file that has changed since `restore`. Raises as that does."""
        has_changed = False

        async def note_change(_: bytes) -> None:
            nonlocal has_changed
            has_changed = True

        async with self._lock:
            await resident.save_files("trial", note_change)
            if has_changed:
                await resident.restore_files("undo", store.read(self.parts))


async def parts_or_none(updating: Awaitable[Parts]) -> Parts | None:
    """Return the outcome of an update as the `start` of other logs."""
    try:
        return await updating
    except Exception:
        return None
