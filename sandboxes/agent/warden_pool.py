"""Children forked and jailed ahead of time, so that the fork is off the request path."""

from __future__ import annotations

import asyncio
import errno
import socket
from collections import deque
from collections.abc import Callable

from ..guest.system.frames import Message
from ..protocol import NoSpace, NotStarted
from .link import Link

SPARE = 2
_TRIM_AFTER_S = 5.0
_PATIENCE_S = 45
_FULL = (errno.ENOSPC, errno.EDQUOT)


def not_started(fault: Message) -> NotStarted:
    return (NoSpace if fault.get("errno") in _FULL else NotStarted)(str(fault.get("message")))


class WardenPool:
    """Each link is to a warden, which says "ready" whenever a new child is waiting in its cell."""

    def __init__(
        self, order: Callable[[socket.socket], None], spare: int, greeting: bytes = b""
    ) -> None:
        """`order` hands a socket to a new warden, whose first frame from us is `greeting`."""
        self._greeting = greeting
        self._order = order
        self._spare = spare
        self._filling: set[Link] = set()
        self._ready: deque[Link] = deque()
        self._busy = 0
        self._waiters: deque[asyncio.Future[Link]] = deque()
        self._closed: str | None = None
        self._fewest_ready = 0
        self._trimming: asyncio.TimerHandle | None = None
        self._top_up()

    @classmethod
    def of_one(cls, connection: socket.socket, greeting: bytes = b"") -> WardenPool:
        """For a warden that is already at the other end of `connection`."""

        def no_more(far: socket.socket) -> None:
            far.close()
            raise OSError("the agent ended as it started")

        cells = cls(no_more, spare=0)
        cells._filling.add(link := Link(connection, cells))
        if greeting:
            link.send(greeting)
        return cells

    async def take(self) -> Link:
        """The caller becomes the link's listener at once, and later calls `give_back`."""
        while True:
            if self._closed:
                raise NotStarted(f"the parent has ended: {self._closed}")
            if self._ready:
                link = self._ready.popleft()
                self._fewest_ready = min(self._fewest_ready, len(self._ready))
                self._busy += 1
                self._top_up()
            else:
                link = await self._wait()
            if not link.closed:
                return link
            self._busy -= 1

    def give_back(self, link: Link | None) -> None:
        """The moment a run ends, since the warden's next "ready" may follow in the same read."""
        self._busy -= 1
        if link and self._closed:
            link.close()
        elif link and not link.closed:
            link.listener = self
            self._filling.add(link)
        self._top_up()

    def order_one(self) -> bool:
        try:
            near, far = socket.socketpair()
            self._order(far)
        except OSError as cause:
            self._fail_waiters(not_started({"message": cause, "errno": cause.errno}))
            return False
        self._filling.add(link := Link(near, self))
        if self._greeting:
            link.send(self._greeting)
        return True

    def close(self, reason: str) -> None:
        self._closed = reason
        if self._trimming:
            self._trimming.cancel()
        for link in (*self._filling, *self._ready):
            link.close()
        self._filling.clear()
        self._ready.clear()
        self._fail_waiters(NotStarted(f"the parent has ended: {reason}"))

    def on_frame(self, link: Link, message: Message, blob: bytes) -> None:
        if message["op"] != "ready":
            link.close()
            return self._lose(link, not_started(message))
        self._filling.discard(link)
        while self._waiters:
            if not (waiter := self._waiters.popleft()).done():
                self._busy += 1
                return waiter.set_result(link)
        self._ready.append(link)

    def on_close(self, link: Link, reason: str) -> None:
        self._lose(link, NotStarted(reason))

    async def _wait(self) -> Link:
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        self._fewest_ready = 0
        self._top_up()
        try:
            async with asyncio.timeout(_PATIENCE_S):
                return await waiter
        except (asyncio.CancelledError, TimeoutError) as cause:
            if waiter in self._waiters:
                self._waiters.remove(waiter)
            elif not waiter.cancelled() and not waiter.exception():
                waiter.result().close()
                self._busy -= 1
            if isinstance(cause, TimeoutError):
                raise NotStarted(f"no child was ready in {_PATIENCE_S} s") from None
            raise

    def _lose(self, link: Link, fault: NotStarted) -> None:
        """Not replaced until the next `take`, so that a parent that cannot fork is left alone."""
        self._filling.discard(link)
        if link in self._ready:
            self._ready.remove(link)
        if len(self._waiters) > len(self._filling):
            self._fail_waiters(fault)

    def _fail_waiters(self, fault: NotStarted) -> None:
        while self._waiters:
            if not (waiter := self._waiters.popleft()).done():
                waiter.set_exception(fault)

    def _top_up(self) -> None:
        wanted = len(self._waiters) + (self._spare and max(1, self._spare - self._busy))
        while not self._closed and len(self._ready) + len(self._filling) < wanted:
            if not self.order_one():
                return
        if not self._trimming and self._surplus() > 0:
            self._fewest_ready = len(self._ready) + len(self._filling)
            self._trimming = asyncio.get_running_loop().call_later(_TRIM_AFTER_S / 2, self._trim)

    def _surplus(self) -> int:
        return len(self._ready) + len(self._filling) - self._spare

    def _trim(self) -> None:
        """Close those that no request has needed since the last look."""
        for _ in range(min(self._fewest_ready, len(self._ready), self._surplus())):
            self._ready.pop().close()
        self._trimming = None
        self._top_up()
