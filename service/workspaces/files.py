"""A workspace's files, by any path that its guest could use. No call has to end first."""

import asyncio
import errno
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import aclosing, closing, suppress
from datetime import UTC, datetime
from time import time

from ...sandboxes.guest.system.frames import CHUNK
from ...sandboxes.guest.system.messages.sessions import EntryFields, FileOrder, FromSession
from ...sandboxes.workspaces import Session, SessionLost
from ..schema.paths import EntryReply, checked_path, guest_path
from ..schema.refusals import Refusal
from .file_refusals import file_refusal
from .workspace import Workspace

MOST_ENTRIES = 100_000

_MOST_PATH_BYTES = 32 << 20  # in one listing
_ANSWER_S = 180  # longer than a file worker's limit on CPU time
_SMALLEST_PIECE = 1 << 18
_LAST_MOMENT = 253402300799  # of the year 9999


class WorkspaceFiles:
    """The operations on one workspace's files. Each raises a Refusal if it changes nothing."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    async def read(self, path: str) -> tuple[int, AsyncGenerator[bytes]]:
        """Return a file's size and its pieces, which end in a Refusal if it changes meanwhile."""
        frames = self._ask({"op": "read_file", "path": _checked(path)})
        first, _ = await anext(frames)
        return first.get("size", 0), _pieces(b"", frames)

    async def write(self, path: str, chunks: AsyncIterable[bytes]) -> None:
        """Write a file whole or not at all, and make the directories above it."""
        await self._change({"op": "write_file", "path": _checked(path)}, chunks)

    async def pack(self, path: str) -> AsyncGenerator[bytes]:
        """Return the pieces of a tar archive of what is in a directory."""
        frames = self._ask({"op": "pack", "path": _checked(path)})
        _, first = await anext(frames)
        return _pieces(first, frames)

    async def unpack(self, path: str, chunks: AsyncIterable[bytes]) -> None:
        """Add the members of a tar archive to a directory, whole or not at all."""
        await self._change({"op": "unpack", "path": _checked(path)}, chunks)

    async def entries(self, path: str, depth: int = 1) -> list[EntryReply]:
        """List a directory to this depth. Each entry's path begins with `path`."""
        return await self._describe({"op": "list", "path": _checked(path), "depth": depth})

    async def stat(self, path: str, follow_links: bool = True) -> EntryReply:
        """Describe what is at a path."""
        order: FileOrder = {"op": "stat", "path": _checked(path), "follow_links": follow_links}
        return (await self._describe(order))[0]

    async def make_directory(self, path: str) -> bool:
        """Make a directory and those above it. Returns False if it was there already."""
        return await self._change({"op": "make_directory", "path": _checked(path)})

    async def rename(self, path: str, to: str) -> None:
        """Move a file or a directory, in place of any file at `to`."""
        await self._change({"op": "rename", "path": _checked(path), "to": _checked(to)})

    async def remove(self, path: str, recursive: bool = False) -> None:
        """Remove a file, a link or an empty directory; with `recursive`, any directory."""
        await self._change({"op": "remove", "path": _checked(path), "recursive": recursive})

    async def _describe(self, order: FileOrder) -> list[EntryReply]:
        found: list[EntryReply] = []
        size = 0
        async with aclosing(self._ask(order)) as frames:
            async for message, _ in frames:
                entries = message["entries"] if message["op"] == "entries" else []
                found += map(_entry_reply, entries)
                size += sum(len(each["path"]) + len(each["target"] or "") for each in entries)
                if len(found) > MOST_ENTRIES or size > _MOST_PATH_BYTES:
                    detail = f"The listing is over {MOST_ENTRIES} entries, or 32 MiB of paths."
                    raise Refusal("result_too_large", detail, "Give a smaller `depth`.")
        return found

    async def _ask(self, order: FileOrder) -> AsyncGenerator[tuple[FromSession, bytes]]:
        """Yield the answers to an order that only reads. A slow reader holds up nothing else."""
        async with self._workspace.access(only_reads=True) as resident:
            session = await resident.connect("files")
            session.send(order)
            try:
                frame = await self._receive(session, order)
            except BaseException:
                session.close()
                raise
        with closing(session):
            while frame[0]["op"] != "complete":
                if frame[0]["op"] != "size":
                    session.send({"op": "more"})
                yield frame
                self._workspace.used_at = time()
                frame = await self._receive(session, order)

    async def _change(self, order: FileOrder, chunks: AsyncIterable[bytes] | None = None) -> bool:
        """Carry out an order that writes, and return whether it changed anything."""
        workspace = self._workspace
        if order["op"] != "remove":
            workspace.require_room()
        async with workspace.write_access() as resident:
            pieces = _regrouped(chunks) if chunks else None
            with closing(await resident.connect("files")) as session:
                session.send(order)
                try:
                    while (message := (await self._receive(session, order))[0])["op"] == "more":
                        piece = await _next_piece(pieces, session)
                        session.send({"op": "piece" if piece else "end_of_data"}, piece)
                finally:
                    workspace.note_change()
        return message.get("has_changed", True)

    async def _receive(self, session: Session, order: FileOrder) -> tuple[FromSession, bytes]:
        """Return a file worker's next frame, or raise the refusal for its failure."""
        try:
            async with asyncio.timeout(_ANSWER_S):
                message, blob = await session.receive()
        except (SessionLost, TimeoutError) as loss:
            if self._workspace.ending:
                raise self._workspace.gone() from None
            raise file_refusal(order["path"], None, str(loss) or "it stopped answering") from None
        if message["op"] == "failure":
            path = order["path"]
            if order["op"] == "rename" and message["errno"] != errno.ENOENT:
                path += f" -> {order['to']}"
            raise file_refusal(path, message["errno"], message["message"])
        return message, blob


async def in_one_piece(data: bytes) -> AsyncIterator[bytes]:
    """Yield data that is at hand, for `write`."""
    yield data


def _checked(path: str) -> str:
    return checked_path(path, guest_path, "Give an absolute path, or one from the work directory.")


async def _pieces(
    first: bytes, frames: AsyncGenerator[tuple[FromSession, bytes]]
) -> AsyncGenerator[bytes]:
    async with aclosing(frames):
        yield first
        async for _, piece in frames:
            yield piece


async def _regrouped(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Yield the same data in pieces that are each worth a round trip, and fit in a frame."""
    held = bytearray()
    async for chunk in chunks:
        for start in range(0, len(chunk), CHUNK):
            held += chunk[start : start + CHUNK]
            if len(held) >= _SMALLEST_PIECE:
                yield bytes(held)
                held.clear()
    if held:
        yield bytes(held)


async def _next_piece(pieces: AsyncIterator[bytes] | None, session: Session) -> bytes:
    """Return an upload's next piece, or none at its end. If it is cut short, undo it first."""
    try:
        return await anext(pieces, b"") if pieces else b""
    except Exception:
        session.send({"op": "stop"})
        with suppress(SessionLost, TimeoutError):
            await asyncio.wait_for(session.receive(), _ANSWER_S)
        raise


def _entry_reply(entry: EntryFields) -> EntryReply:
    modified = datetime.fromtimestamp(min(max(entry["modified"], 0), _LAST_MOMENT), UTC)
    reply: EntryReply = {
        "path": entry["path"] or ".",
        "type": entry["type"],
        "size": entry["size"],
        "mode": entry["mode"],
        "modified": modified.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
    }
    if entry["target"] is not None:
        reply["target"] = entry["target"]
    return reply
