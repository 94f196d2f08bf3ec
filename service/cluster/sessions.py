"""Commands and file operations in a workspace whose process is on a node."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

from ...sandboxes.guest.system.messages.sessions import FromSession, SessionKind, ToSession
from ...sandboxes.workspaces import Resident, Session, SessionLost
from .node import Node, NodeLost


class RemoteSession(Session):
    """The front's end of a session. It sends one batch at a time, so frames keep their order."""

    def __init__(self, host: Node, number: int) -> None:
        self._host, self._number = host, number
        self._unsent: list[tuple[ToSession, bytes]] = []
        self._sending: asyncio.Task[None] | None = None
        self._receiving: asyncio.Task[Any] | None = None
        self._closed: str | None = None

    def send(self, message: ToSession, blob: bytes = b"") -> None:
        self._unsent.append((message, blob))
        if not self._sending or self._sending.done():
            self._sending = self._host.in_background(self._send_all())

    async def receive(self) -> tuple[FromSession, bytes]:
        # It has a task of its own, or a caller who gives up would lose the frame on its way.
        self._receiving = self._receiving or self._host.in_background(self._ask("receive"))
        try:
            frame = await asyncio.shield(self._receiving)
        except (NodeLost, SessionLost) as loss:
            raise SessionLost(self._closed or str(loss)) from None
        self._receiving = None
        return frame

    def close(self, reason: str = "it was closed") -> None:
        if not self._closed:
            self._closed = reason
            self._host.tell("session", self._number, "close")

    async def _send_all(self) -> None:
        while self._unsent:
            frames, self._unsent = self._unsent, []
            await self._ask("send", frames)

    def _ask(self, action: str, *arguments: Any) -> Any:
        return self._host.ask("session", self._number, action, *arguments)


class NodeSessions:
    """The sessions that the front has open on this node, by number."""

    def __init__(self) -> None:
        self._open: dict[int, tuple[Session, Callable[[], None]]] = {}
        self._numbers = itertools.count()

    async def open(
        self,
        resident: Resident,
        report: Callable[[], None],
        kind: SessionKind,
        memory_bytes: int | None,
    ) -> int:
        """Open a session, and return its number. `report` tells the front the workspace's size."""
        session = await resident.connect(kind, memory_bytes)
        self._open[number := next(self._numbers)] = session, report
        return number

    async def act(self, _: object, number: int, action: str, *arguments: Any) -> Any:
        """Send on a session, receive from it or close it."""
        if number not in self._open:
            raise SessionLost("it was closed")
        session, report = self._open[number]
        if action == "send":
            for frame in arguments[0]:
                session.send(*frame)
        elif action == "receive":
            message, blob = await session.receive()
            if "file_bytes" in message:
                report()
            return message, blob
        else:
            del self._open[number]
            session.close()
        return None
