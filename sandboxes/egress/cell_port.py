"""The proxy's port in one cell. Who is calling follows from the listener, not from the request."""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import Callable

from .access import Access, Gatekeeper, Grant, NetworkEvent, NetworkLimits, ProxyRefusal
from .connection import GuestConnection
from .dialling import Dialler
from .origins import Origin
from .streams import Streams

log = logging.getLogger(__name__)

# So that a cell whose names are slow to resolve leaves the resolver's threads to others.
_DIALS_AT_ONCE = 8
_PAUSE_S = 0.05


class CellPort:
    """Accepts a cell's connections and holds them to its limits. It runs on the proxy's loop."""

    def __init__(
        self, access: Access, gatekeeper: Gatekeeper, dialler: Dialler, edits: Callable[[], int]
    ) -> None:
        self.dialler = dialler
        self.dialling = asyncio.Semaphore(_DIALS_AT_ONCE)
        self._access = access
        self._gatekeeper = gatekeeper
        self._edits = edits
        self._renewals = self._requests = self._bytes = 0
        self._carried: set[asyncio.Task[None]] = set()
        self._turned_away: set[asyncio.Task[None]] = set()

    @property
    def limits(self) -> NetworkLimits:
        """The cell's limits."""
        return self._access.limits

    @property
    def edition(self) -> object:
        """A value that changes with each edit of the ontology, and each call of a workspace."""
        return self._edits(), self._renewals

    def renew(self, access: Access) -> None:
        """Count requests and bytes afresh, for a workspace's next call."""
        self._access = access
        self._renewals += 1
        self._requests = self._bytes = 0

    async def judge(self, target: Origin | str) -> Grant:
        """Return the gatekeeper's grant for this cell, or raise its refusal."""
        return await self._gatekeeper.judge(self._access, target)

    async def note(self, event: NetworkEvent) -> None:
        """Put an event on this cell's record."""
        await self._gatekeeper.note(self._access, event)

    def check_limits(self, new_bytes: int = 0) -> None:
        """Count bytes, and raise ProxyRefusal if the cell has used up its bytes."""
        self._bytes += new_bytes
        if self._bytes > self.limits.bytes:
            raise _over(f"carry {self.limits.bytes} bytes", "BYTES")

    async def serve(self, line: socket.socket) -> None:
        """Serve the sockets that come on `line`, until cancelled.

        A warden passes its listener. A machine cannot, so its connections come one by one.
        """
        try:
            with line:
                while passed := await _receive_socket(line):
                    if passed.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                        await self._accept_from(passed)
                    else:
                        await self._admit(passed)
        finally:
            tasks = self._carried | self._turned_away
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _accept_from(self, listener: socket.socket) -> None:
        with listener:
            while True:
                await _readable(listener)
                try:
                    connection, _ = listener.accept()
                except OSError:  # it has been reset, or the service is out of descriptors
                    await asyncio.sleep(_PAUSE_S)
                else:
                    await self._admit(connection)

    async def _admit(self, connection: socket.socket) -> None:
        """Serve a connection, or refuse it. After a refusal, wait before accepting the next."""
        limits = self.limits
        self._requests += 1
        refusal = None
        if self._requests > limits.requests:
            refusal = _over(f"make {limits.requests} requests", "REQUESTS")
        elif len(self._carried) >= limits.connections:
            refusal = _over(f"have {limits.connections} connections at once", "CONNECTIONS")
        tasks = self._turned_away if refusal else self._carried
        if len(tasks) >= limits.connections:
            connection.close()
        else:
            task = asyncio.create_task(self._serve_one(connection, refusal))
            tasks.add(task)
            task.add_done_callback(tasks.discard)
        await asyncio.sleep(_PAUSE_S if refusal else 0)

    async def _serve_one(self, connection: socket.socket, refusal: ProxyRefusal | None) -> None:
        try:
            await GuestConnection(await Streams.open(connection), self, refusal).serve()
        except OSError:  # the guest has gone
            connection.close()
        except Exception:
            log.exception("the proxy failed on a connection")


def _over(allowance: str, setting: str) -> ProxyRefusal:
    return ProxyRefusal(429, f"A run may {allowance} (WARMGRAPH_MAX_NETWORK_{setting}).")


async def _readable(source: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    is_readable = asyncio.Event()
    source.setblocking(False)
    loop.add_reader(source.fileno(), is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(source.fileno())


async def _receive_socket(line: socket.socket) -> socket.socket | None:
    """Return the next socket that is passed on a line, or None at its end."""
    while True:
        await _readable(line)
        data, fds, _, _ = socket.recv_fds(line, 1, 1, socket.MSG_CMSG_CLOEXEC)
        if fds or not data:
            return socket.socket(fileno=fds[0]) if fds else None
