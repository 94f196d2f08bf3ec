"""A forkd sandbox as a machine. The stream to its porter is carried by calls to `eval`."""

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
from .controller import PATIENCE_S, Refused
from .fleet import Fleet

# Each evaluation gets new globals, so what has to last is kept among the modules.
_MAILBOX = "__import__('sys').modules['_warmgraph_mailbox']"
_BOOTSTRAP = """
import base64, sys, zlib
assert sys.version_info >= (3, 10), "its Python is older than 3.10"
script = zlib.decompress(base64.b64decode(packed))
names = {}
exec(script, names)
sys.modules["_warmgraph_mailbox"] = names["start"](script, "vm_eval", -1)
"""
_POLL_S = 10  # well within the 30 s after which the controller gives up on an evaluation
_PINGS = (0.02, 0.05, 0.1, 0.3, 1.0, 2.0)


@cache
def _bootstrap() -> str:
    packed = b64encode(zlib.compress(bundle.script())).decode()
    return f"exec({_BOOTSTRAP!r}, {{'packed': {packed!r}}})"


class ForkdMachine(Machine):
    def __init__(self, fleet: Fleet, id: str, has_agent: bool, max_age_s: float) -> None:
        super().__init__()
        self._fleet, self._id, self._has_agent, self._max_age_s = fleet, id, has_agent, max_age_s
        self._carrying: list[asyncio.Task[None]] = []

    async def connect(self) -> socket.socket:
        await self._await_agent()
        if not self._has_agent:
            await self._fleet.controller.evaluate(self._id, _bootstrap())
            self._has_agent = True
        await self._call(f"open({self._max_age_s!r})")
        near, far = socket.socketpair()
        far.setblocking(False)
        self._carrying = [
            self._fleet.in_background(way(far.dup())) for way in (self._put, self._get)
        ]
        far.close()
        return near

    async def save(self, spec: WarmSpec, warmed: Message, base: Template | None) -> Template:
        await asyncio.wait(self._carrying)
        await self._call("close()")
        return ForkdTemplate(
            self._fleet, await self._fleet.branch(self._id), warmed, self._max_age_s
        )

    def stop(self) -> None:
        for task in self._carrying:
            task.cancel()
        self._fleet.discard("sandboxes", self._id)

    async def _await_agent(self) -> None:
        """A spawn is answered as soon as the machine runs, which may be before its agent does."""
        for pause_s in (*_PINGS, None):
            try:
                return await self._fleet.controller.ask("POST", f"/v1/sandboxes/{self._id}/ping")
            except Refused as refusal:
                if refusal.status != 500 or pause_s is None:
                    raise
                await asyncio.sleep(pause_s)

    async def _call(self, call: str, waits_s: float = 0) -> object:
        return await self._fleet.controller.evaluate(
            self._id, f"{_MAILBOX}.{call}", PATIENCE_S + waits_s
        )

    async def _put(self, connection: socket.socket) -> None:
        """Never tried twice: a call that failed may have arrived."""
        loop = asyncio.get_running_loop()
        with connection, suppress(OSError):
            try:
                while data := await loop.sock_recv(connection, CHUNK):
                    await self._call(f"put('{b64encode(data).decode()}')")
            except NotStarted as fault:
                self.fail(fault)

    async def _get(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        with connection, suppress(OSError):
            try:
                while isinstance(text := await self._call(f"get({_POLL_S})", _POLL_S), str):
                    await self._hand_over(loop.sock_sendall(connection, b64decode(text)))
            except (NotStarted, ValueError) as fault:
                self.fail(fault)

    async def _hand_over(self, sending: Coroutine[Any, Any, None]) -> None:
        """The machine ends itself if it hears nothing, however slow the reader is."""
        task = asyncio.ensure_future(sending)
        try:
            while not (await asyncio.wait([task], timeout=_POLL_S))[0]:
                await self._call("put('')")
            task.result()
        finally:
            task.cancel()


class ForkdTemplate(Template):
    def __init__(self, fleet: Fleet, tag: str, warmed: Message, max_age_s: float) -> None:
        super().__init__(tag, warmed)
        self._fleet, self._max_age_s = fleet, max_age_s

    async def restore(self, to_change: bool = False) -> Machine:
        return ForkdMachine(self._fleet, await self._fleet.spawn(self.name), True, self._max_age_s)

    def release(self) -> None:
        self._fleet.discard("snapshots", self.name)
