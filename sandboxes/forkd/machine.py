"""A forkd sandbox as a machine. The stream to the agent in it is carried by calls to `eval`."""

from __future__ import annotations

import asyncio
import socket
import zlib
from base64 import b64decode, b64encode
from collections.abc import Coroutine
from contextlib import suppress
from functools import cache
from typing import Any

from ..agent import bundle
from ..forkable import WarmSpec
from ..guest.system.frames import CHUNK, Message
from ..machines.machine import Machine, Template
from ..protocol import NotStarted
from .controller import TIMEOUT_S, ControllerError
from .fleet import Fleet

# Each evaluation gets new globals, so what has to last is kept among the modules.
_TRANSPORT = "__import__('sys').modules['_warmgraph_transport']"
_BOOTSTRAP = """
import base64, sys, zlib
assert sys.version_info >= (3, 10), "its Python is older than 3.10"
script = zlib.decompress(base64.b64decode(packed))
names = {}
exec(script, names)
sys.modules["_warmgraph_transport"] = names["start"](script, "vm_eval", -1)
"""
_POLL_S = 10  # well within the 30 s after which the controller gives up on an evaluation
_PING_PAUSES_S = (0.02, 0.05, 0.1, 0.3, 1.0, 2.0)


@cache
def _bootstrap() -> str:
    """Return the expression that installs our agent in a forkd guest."""
    packed = b64encode(zlib.compress(bundle.script())).decode()
    return f"exec({_BOOTSTRAP!r}, {{'packed': {packed!r}}})"


class ForkdMachine(Machine):
    """A sandbox on the controller. It has our agent already if it came from one of our tags."""

    def __init__(self, fleet: Fleet, id: str, has_agent: bool) -> None:
        super().__init__()
        self._fleet = fleet
        self._id = id
        self._has_agent = has_agent
        self._pumps: list[asyncio.Task[None]] = []

    async def connect(self) -> socket.socket:
        """Install the agent if need be, and return a socket that `eval` calls relay to it."""
        await self._await_ping()
        if not self._has_agent:
            await self._fleet.controller.evaluate(self._id, _bootstrap())
            self._has_agent = True
        await self._call(f"open({self._fleet.max_age_s!r})")
        near, far = socket.socketpair()
        far.setblocking(False)
        self._pumps = [
            self._fleet.in_background(pump(far.dup()))
            for pump in (self._pump_to_machine, self._pump_from_machine)
        ]
        far.close()
        return near

    async def save(self, spec: WarmSpec, warmed: Message, base: Template | None) -> Template:
        """Close the stream, and have the controller branch the sandbox into a snapshot."""
        await asyncio.wait(self._pumps)
        await self._call("close()")
        return ForkdTemplate(self._fleet, await self._fleet.branch(self._id), warmed)

    def stop(self) -> None:
        """Stop relaying, and delete the sandbox in the background."""
        for task in self._pumps:
            task.cancel()
        self._fleet.discard("sandboxes", self._id)

    async def _await_ping(self) -> None:
        """Wait for forkd's own agent: a spawn is answered as soon as the machine runs."""
        for pause_s in (*_PING_PAUSES_S, None):
            try:
                return await self._fleet.controller.ask("POST", f"/v1/sandboxes/{self._id}/ping")
            except ControllerError as refusal:
                if refusal.status != 500 or pause_s is None:
                    raise
                await asyncio.sleep(pause_s)

    async def _call(self, call: str, waits_s: float = 0) -> object:
        """Call a method of the transport in the guest, which may block for `waits_s`."""
        return await self._fleet.controller.evaluate(
            self._id, f"{_TRANSPORT}.{call}", TIMEOUT_S + waits_s
        )

    async def _pump_to_machine(self, connection: socket.socket) -> None:
        """Relay `connection` to the guest.

        No call is repeated: one that failed may have arrived.
        """
        loop = asyncio.get_running_loop()
        with connection, suppress(OSError):
            try:
                while data := await loop.sock_recv(connection, CHUNK):
                    await self._call(f"put('{b64encode(data).decode()}')")
            except NotStarted as fault:
                self.fail(fault)

    async def _pump_from_machine(self, connection: socket.socket) -> None:
        """Poll the guest, and relay what it sends to `connection`."""
        loop = asyncio.get_running_loop()
        with connection, suppress(OSError):
            try:
                while isinstance(text := await self._call(f"get({_POLL_S})", _POLL_S), str):
                    await self._keeping_alive(loop.sock_sendall(connection, b64decode(text)))
            except (NotStarted, ValueError) as fault:
                self.fail(fault)

    async def _keeping_alive(self, sending: Coroutine[Any, Any, None]) -> None:
        """Await `sending`, and ping the machine meanwhile: it ends itself if it hears nothing."""
        task = asyncio.ensure_future(sending)
        try:
            while not (await asyncio.wait([task], timeout=_POLL_S))[0]:
                await self._call("put('')")
            task.result()
        finally:
            task.cancel()


class ForkdTemplate(Template):
    """A snapshot on the controller, named by its tag."""

    def __init__(self, fleet: Fleet, tag: str, warmed: Message) -> None:
        super().__init__(tag, warmed)
        self._fleet = fleet

    async def restore(self, to_change: bool = False) -> Machine:
        """Spawn a sandbox from the snapshot."""
        return ForkdMachine(self._fleet, await self._fleet.spawn(self.name), has_agent=True)

    def release(self) -> None:
        """Delete the snapshot in the background."""
        self._fleet.discard("snapshots", self.name)
