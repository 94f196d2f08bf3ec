"""The proxy's thread, and the handles by which the rungs connect a cell to it."""

from __future__ import annotations

import asyncio
import socket
import threading
from collections.abc import Coroutine
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import uvloop

from ..guest.system import proxy_variables
from ..guest.system.frames import encode
from ..guest.system.sockets import PACKETS
from .access import Access, Gatekeeper, Grant, NetworkEvent
from .cell_port import CellPort
from .dialling import Dialler
from .origins import Origin

T = TypeVar("T")


class Proxy:
    """Serves every cell on this machine. Its thread starts when the first one needs it."""

    def __init__(self, gatekeeper: Gatekeeper, dialler: Dialler | None = None) -> None:
        self._gatekeeper = _ThreadSafeGatekeeper(gatekeeper)
        self._given_dialler = dialler
        self._edits = 0
        self._thread: threading.Thread | None = None
        self._stopping = asyncio.Event()

    @cached_property
    def dialler(self) -> Dialler:
        """What connects to destinations, by the service's proxy and CA variables."""
        return self._given_dialler or Dialler()

    def judge_again(self) -> None:
        """Have each open connection judged again before it carries another byte."""
        self._edits += 1

    def open(self, access: Access) -> OpenPort:
        """Begin to serve a cell."""
        port = CellPort(access, self._gatekeeper, self.dialler, lambda: self._edits)
        return OpenPort(port, self._loop)

    async def close(self) -> None:
        """End every connection, and the thread."""
        if self._thread:
            self._loop.call_soon_threadsafe(self._stopping.set)
            await asyncio.to_thread(self._thread.join)
            self.dialler.close()

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        loop = uvloop.new_event_loop()

        def run() -> None:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(self._stopping.wait())

        self._thread = threading.Thread(target=run, name="warmgraph-proxy", daemon=True)
        self._thread.start()
        return loop


class OpenPort:
    """The rung's handle on a cell's port. `wardens_end` is a socket to pass to the warden."""

    def __init__(self, port: CellPort, loop: asyncio.AbstractEventLoop) -> None:
        self._port = port
        self._loop = loop
        near, far = socket.socketpair(type=PACKETS)  # by which a machine's tunnel knows it
        self.wardens_end = far.detach()
        self._serving = asyncio.run_coroutine_threadsafe(port.serve(near), loop)

    def renew(self, access: Access) -> None:
        """Begin a workspace's next call: its limits start afresh, and its tunnels are judged."""
        self._loop.call_soon_threadsafe(self._port.renew, access)

    def close(self) -> None:
        """Close the listener, and every connection that came from it."""
        self._serving.cancel()


@dataclass(frozen=True)
class Network:
    """A job's or a warm-up's network access. A node uses its own proxy, not the front's."""

    access: Access
    proxy: Proxy | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Network, (self.access,)

    def variables(self) -> dict[str, str]:
        """Return the environment variables that lead the guest's programs to the proxy."""
        assert self.proxy
        has_certificates = bool(self.proxy.dialler.certificates)
        return proxy_variables.for_guest(self.access.destinations, has_certificates)

    def frame(self, is_order: bool) -> bytes:
        """Return the frame that has a warden open the port. `wardens_end` goes with it."""
        assert self.proxy
        certificates = self.proxy.dialler.certificates
        if is_order:
            return encode({"op": "open_port"}, certificates)
        return encode({"op": "port"}, certificates)

    def open(self) -> OpenPort:
        """Begin to serve a cell."""
        assert self.proxy
        return self.proxy.open(self.access)


class _ThreadSafeGatekeeper:
    """A gatekeeper that the proxy's thread can call. The work is done on the service's loop."""

    def __init__(self, gatekeeper: Gatekeeper) -> None:
        self._gatekeeper = gatekeeper
        self._loop = asyncio.get_running_loop()

    async def judge(self, access: Access, target: Origin | str) -> Grant:
        return await self._result_of(self._gatekeeper.judge(access, target))

    async def note(self, access: Access, event: NetworkEvent) -> None:
        await self._result_of(self._gatekeeper.note(access, event))

    def _result_of(self, work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))
