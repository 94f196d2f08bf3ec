"""Children forked and jailed ahead of time, so that the fork is off the request path."""

from __future__ import annotations

import asyncio
import errno
import socket
from collections import deque
from collections.abc import Callable
from math import inf

from ..guest.system.frames import Message
from ..protocol import NoSpace, NotStarted
from .link import Link

SPARE = 2
_TRIM_AFTER_S = 5.0
_READY_WITHIN_S = 45  # or within that time of a warden's last word that it is copying files
_LONGEST_COPY_S = 600
_FULL = (errno.ENOSPC, errno.EDQUOT)


def not_started(message: object, number: object) -> NotStarted:
    """Return the exception for a fault before the start, which is NoSpace for a full disk."""
    return NoSpace(str(message)) if number in _FULL else NotStarted(str(message))


class WardenPool:
    """Links to wardens, each of which sends "ready" whenever a new child waits in its cell."""

    def __init__(
        self,
        order: Callable[[socket.socket], None],
        spare: int,
        greeting: bytes = b"",
        setup_s: float = 0,
    ) -> None:
        """Keep `spare` wardens ready. `order` starts one on a socket, and it gets `greeting`.

        `setup_s` is how long a child may spend on its snapshot's setup before it is ready.
        """
        self._ready_within_s = _READY_WITHIN_S + setup_s
        self._greeting = greeting
        self._order = order
        self._spare = spare
        self._filling: set[Link] = set()
        self._ready: deque[Link] = deque()
        self._busy = 0
        self._waiters: deque[asyncio.Future[Link]] = deque()
        self._waiting_since: dict[asyncio.Future[Link], float] = {}
        self._copying_at = -inf  # when a warden last said that it is copying files
        self._expiring: asyncio.TimerHandle | None = None
        self._closed: str | None = None
        self._fewest_ready = 0
        self._trimming: asyncio.TimerHandle | None = None
        self._top_up()

    @classmethod
    def of_one(cls, connection: socket.socket, greeting: bytes = b"") -> WardenPool:
        """Return a pool of the one warden that is already at the other end of `connection`."""

        def no_more(far: socket.socket) -> None:
            far.close()
            raise OSError("the agent ended as it started")

        pool = cls(no_more, spare=0)
        pool._filling.add(link := Link(connection, pool))
        if greeting:
            link.send(greeting)
        return pool

    async def take(self) -> Link:
        """Return a ready warden's link. The caller listens to it at once, and calls `give_back`."""
        while True:
            if self._closed:
                raise NotStarted(f"the parent has ended: {self._closed}")
            if self._ready:
                # The latest, so that once a burst is over one warden learns which pages runs need.
                link = self._ready.pop()
                self._fewest_ready = min(self._fewest_ready, len(self._ready))
                self._busy += 1
                self._top_up()
            else:
                link = await self._wait()
            if not link.closed:
                return link
            self._busy -= 1

    def give_back(self, link: Link | None) -> None:
        """Take back a link, or None if it is gone. The caller must not touch the link afterwards.

        Call it the moment a run ends, since the warden's next "ready" may follow in the same read.
        """
        self._busy -= 1
        if link and self._closed:
            link.close()
        elif link and not link.closed:
            link.listener = self
            self._filling.add(link)
        self._top_up()

    def order_one(self) -> bool:
        """Start one more warden. Returns False, and fails the waiters, if that is not possible."""
        try:
            near, far = socket.socketpair()
            self._order(far)
        except OSError as cause:
            self._fail_waiters(not_started(cause, cause.errno))
            return False
        self._filling.add(link := Link(near, self))
        if self._greeting:
            link.send(self._greeting)
        return True

    def keep_one_briefly(self) -> None:
        """Start a warden unless one is idle. It is closed if nothing takes it in a few seconds."""
        if not (self._closed or self._ready or self._filling) and self.order_one():
            self._top_up()

    def close(self, reason: str) -> None:
        """Close every idle link, and fail the waiters. Runs under way go on."""
        self._closed = reason
        for timer in (self._trimming, self._expiring):
            if timer:
                timer.cancel()
        for link in (*self._filling, *self._ready):
            link.close()
        self._filling.clear()
        self._ready.clear()
        self._fail_waiters(NotStarted(f"the parent has ended: {reason}"))

    def on_frame(self, link: Link, message: Message, blob: bytes) -> None:
        """Hand a "ready" warden to a waiter, or keep it. An unexpected frame is a fault."""
        if message["op"] == "copying":
            self._copying_at = asyncio.get_running_loop().time()
            return None
        if message["op"] in ("asleep", "awake"):  # of a child that is doing its setup
            return None
        if message["op"] != "ready":
            link.close()
            return self._lose(link, not_started(message.get("message"), message.get("errno")))
        self._filling.discard(link)
        while self._waiters:
            if not (waiter := self._waiters.popleft()).done():
                self._busy += 1
                return waiter.set_result(link)
        self._ready.append(link)

    def on_close(self, link: Link, reason: str) -> None:
        """Forget a warden that has ended."""
        self._lose(link, NotStarted(reason))

    async def _wait(self) -> Link:
        """Wait for the next warden to be ready, and return its link."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        self._fewest_ready = 0
        self._top_up()
        self._waiting_since[waiter] = waiter.get_loop().time()
        if not self._expiring:
            self._expiring = waiter.get_loop().call_later(self._ready_within_s, self._expire)
        try:
            return await waiter
        except asyncio.CancelledError:
            if waiter in self._waiters:
                self._waiters.remove(waiter)
            elif not waiter.cancelled() and not waiter.exception():
                waiter.result().close()
                self._busy -= 1
            raise
        finally:
            del self._waiting_since[waiter]

    def _expire(self) -> None:
        """Fail those that have waited too long. One timer serves all, since most wait briefly.

        A child of a parent with many files is slow, so the wait starts afresh as they are copied.
        """
        self._expiring = None
        loop = asyncio.get_running_loop()
        for waiter, since in self._waiting_since.items():
            due = min(max(since, self._copying_at), since + _LONGEST_COPY_S) + self._ready_within_s
            if waiter.done():
                continue
            if due > loop.time():  # and so are those after it
                self._expiring = loop.call_at(due, self._expire)
                return
            self._waiters.remove(waiter)
            waiter.set_exception(NotStarted(f"no child was ready in {self._ready_within_s:g} s"))

    def _lose(self, link: Link, fault: NotStarted) -> None:
        """Forget a warden. Only a `take` replaces it, to spare a parent that cannot fork."""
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
        """Start wardens until there are enough for the waiters and the spares."""
        wanted = len(self._waiters)
        if self._spare:
            wanted += max(1, self._spare - self._busy)
        while not self._closed and len(self._ready) + len(self._filling) < wanted:
            if not self.order_one():
                return
        if not self._trimming and self._surplus() > 0:
            self._fewest_ready = len(self._ready) + len(self._filling)
            self._trimming = asyncio.get_running_loop().call_later(_TRIM_AFTER_S / 2, self._trim)

    def _surplus(self) -> int:
        """Return how many idle wardens there are beyond the spares."""
        return len(self._ready) + len(self._filling) - self._spare

    def _trim(self) -> None:
        """Close the surplus wardens that no request has needed since the last trim."""
        for _ in range(min(self._fewest_ready, len(self._ready), self._surplus())):
            self._ready.popleft().close()
        self._trimming = None
        self._top_up()
