"""Asks a warden for its log of changed files, and gives one back to it."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import AsyncIterable
from typing import Any

from ...guest.system.frames import encode
from ...guest.system.messages.file_log import LogPartFrame, ReplayKind, ScanKind, ToFileLog
from ...workspaces import Declined, Ended, Sink
from .. import validation
from ..link import Link

_ANSWER_S = 60
_LONGEST_TEXT = 300


class FileLogClient:
    """Asks a warden for its log of changed files, also while a call is running."""

    def __init__(self) -> None:
        self._link: Link | None = None
        self._answer: asyncio.Future[tuple[LogPartFrame, bytes]] | None = None
        self._ended: str | None = None

    def connect(self) -> int:
        """Make the socket, and return the descriptor that the warden is to be passed."""
        near, far = socket.socketpair()
        self._link = Link(near, self)
        return far.detach()

    async def save(self, kind: ScanKind, sink: Sink) -> tuple[int, str | None]:
        """Do as `Resident.save_files`."""
        request: ToFileLog = {"op": "scan", "kind": kind}
        while True:
            answer, data = await self._ask(request)
            if data:
                await sink(data)
            if answer["total_bytes"] is not None:
                too_deep = answer["too_deep"]
                return answer["total_bytes"], too_deep and too_deep[:_LONGEST_TEXT]
            request = {"op": "more"}

    async def restore(self, kind: ReplayKind, chunks: AsyncIterable[bytes]) -> None:
        """Have the warden apply a log."""
        async for data in chunks:
            await self._ask({"op": kind}, data)
        await self._ask({"op": kind})

    def close(self, reason: str) -> None:
        """Close the socket, and fail any request that is waiting."""
        self._ended = self._ended or reason
        if self._link:
            self._link.close()
        if self._answer and not self._answer.done():
            self._answer.cancel()

    def on_frame(self, link: Link, message: Any, blob: bytes) -> None:
        """Take the answer to the request that is waiting."""
        if self._answer and not self._answer.done() and validation.is_valid(message, LogPartFrame):
            self._answer.set_result((message, blob))
        else:
            self.close("the sandbox sent an unexpected frame")

    def on_close(self, link: Link, reason: str) -> None:
        """Note that the warden has gone."""
        self.close(reason)

    async def _ask(self, request: ToFileLog, blob: bytes = b"") -> tuple[LogPartFrame, bytes]:
        """Send a request, once the last has been answered, even if its caller gave up."""
        await self._wait_for_answer()
        self._answer = asyncio.get_running_loop().create_future()
        assert self._link
        self._link.send(encode(request, blob))
        await self._wait_for_answer()
        answer, data = self._answer.result()
        if answer["failure"] is not None:
            raise Declined(answer["failure"][:_LONGEST_TEXT])
        return answer, data

    async def _wait_for_answer(self) -> None:
        if self._answer and not self._answer.done():
            await asyncio.wait([self._answer], timeout=_ANSWER_S)
            if not self._answer.done():
                self.close("the sandbox stopped answering")
        if self._ended:
            raise Ended(self._ended)
