"""The service's end of a workspace's sessions: a socket for each command and file operation."""

from __future__ import annotations

import asyncio
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

from ..guest.system.frames import GUEST_LIMIT, encode
from ..guest.system.messages.sessions import FromSession, SessionKind, ToSession
from ..workspaces import Session, SessionLost
from . import validation
from .link import Link

# Its process waits for `more`, so only one that has been taken over sends this much unasked.
_MOST_UNREAD_BYTES = 4 * GUEST_LIMIT


class AgentSession(Session):
    """One session's socket. Nothing that comes on it is trusted."""

    def __init__(self, connection: socket.socket, owner: SessionOpener) -> None:
        self._owner = owner
        self._link = Link(connection, self, GUEST_LIMIT)
        self._unread: deque[tuple[FromSession, bytes]] = deque()
        self._unread_bytes = 0
        self._has_news = asyncio.Event()
        self._lost: str | None = None

    def send(self, message: ToSession, blob: bytes = b"") -> None:
        self._link.send(encode(message, blob))

    async def receive(self) -> tuple[FromSession, bytes]:
        while not self._unread:
            if self._lost:
                raise SessionLost(self._lost)
            self._has_news.clear()
            await self._has_news.wait()
        message, blob = self._unread.popleft()
        self._unread_bytes -= _approximate_bytes(message, blob)
        return message, blob

    def close(self, reason: str = "it was closed") -> None:
        self._lost = self._lost or reason
        self._link.close()
        self._has_news.set()
        self._owner.open_sessions.discard(self)

    def on_frame(self, link: Link, message: Any, blob: bytes) -> None:
        """Check a frame, and keep it for `receive`."""
        if not validation.is_valid(message, FromSession):
            return self.close(f"the sandbox sent a malformed {message['op']!r:.40} frame")
        self._unread_bytes += _approximate_bytes(message, blob)
        if self._unread_bytes > _MOST_UNREAD_BYTES:
            return self.close("the sandbox sent more data than was asked for")
        if message.get("file_bytes") is not None:
            self._owner.on_file_bytes(message["file_bytes"])
        self._unread.append((message, blob))
        self._has_news.set()

    def on_close(self, link: Link, reason: str) -> None:
        """Note that the session's process has gone."""
        self.close("its process ended")


class SessionOpener:
    """Opens one workspace's sessions, by a socket of its own to the warden."""

    def __init__(self, on_file_bytes: Callable[[int], None], on_pip: Callable[[], None]) -> None:
        self.report_to(on_file_bytes, on_pip)
        self.open_sessions: set[AgentSession] = set()
        self._link: Link | None = None

    def report_to(self, on_file_bytes: Callable[[int], None], on_pip: Callable[[], None]) -> None:
        """Set what is called with the files' new size, and when a pip has left a request."""
        self.on_file_bytes = on_file_bytes
        self._on_pip = on_pip

    def connect(self) -> int:
        """Make that socket, and return the descriptor that the warden is to be passed."""
        near, far = socket.socketpair()
        self._link = Link(near, self)
        return far.detach()

    def open(self, kind: SessionKind, memory_bytes: int | None) -> AgentSession:
        """Return a new session at once. If it cannot be started, its first frame says why."""
        assert self._link
        near, far = socket.socketpair()
        order = encode({"op": "session", "kind": kind, "memory_bytes": memory_bytes})
        self._link.send(order, [far.detach()])
        self.open_sessions.add(session := AgentSession(near, self))
        return session

    def close(self, reason: str) -> None:
        """End every session, and open no more."""
        if self._link:
            self._link.close()
        for session in list(self.open_sessions):
            session.close(reason)

    def on_frame(self, link: Link, message: Any, blob: bytes) -> None:
        """Hear that a pip has left a request, which is all that a warden says here."""
        self._on_pip()

    def on_close(self, link: Link, reason: str) -> None:
        """Do nothing. The workspace's own link tells why its warden has gone."""


def _approximate_bytes(message: Any, blob: bytes) -> int:
    """Return roughly the memory that a frame takes."""
    return len(blob) + len(repr(message))
