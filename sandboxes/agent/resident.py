"""A workspace that runs the guest agent."""

from __future__ import annotations

import asyncio
import json
import os
from collections.abc import AsyncIterable, Callable, Sequence
from dataclasses import replace
from typing import Protocol

from ..guest.system.frames import CHUNK, Message, encode
from ..jail.plan import MAX_BRANCH_DEPTH
from ..protocol import MIB, Channel, Job, Limits, SandboxFatalError, SandboxResult
from ..tasks import unattended
from ..workspaces import Declined, Ended, Resident, Stamp
from . import environment
from .exchange import Exchange, file_frames, order_for
from .link import Link

# A warden, and a child that has done nothing yet.
_SMALLEST_BYTES = 4 * MIB
# A frozen workspace is charged for its children's page tables.
_ROOM_TO_FORK = 256 * MIB


class Housing(Protocol):
    """A machine that is one workspace's alone."""

    async def ship(self, directory: str) -> str: ...

    def close(self, reason: str) -> None: ...


class AgentResident(Resident):
    def __init__(self, link: Link, limits: Limits, depth: int) -> None:
        super().__init__()
        self.depth = depth
        self.housing: Housing | None = None
        self.memory_bytes = _SMALLEST_BYTES
        self._link, self.limits = link, limits
        self._previous: asyncio.Task[Exchange] | None = None
        link.listener = self

    async def open(self, job: Job, life_s: float) -> None:
        order = {"op": "open", "env": job.env, "limits": vars(job.limits), "max_age_s": life_s}
        self.file_bytes = (await self._ask(encode(order))).last["file_bytes"]
        self.memory_bytes += self.file_bytes

    async def execute(self, job: Job, channel: Channel) -> SandboxResult:
        environment.refuse_if_too_late(job, seed_is_set=False)
        order = order_for(job, "call") | {"code_bytes": len(job.code), "may_show": True}
        frames = file_frames(job) + encode(order, job.code + job.stdin)
        exchange = await self._ask(frames, job=job, channel=channel)
        if (held := exchange.last["held_bytes"]) is not None:
            self.memory_bytes = _SMALLEST_BYTES + held
            self.file_bytes = exchange.last["file_bytes"]
        return exchange.result

    async def read(self, path: str, offset: int) -> tuple[bytes, Stamp]:
        exchange = await self._ask(encode({"op": "read", "path": path, "offset": offset}))
        return exchange.blob, Stamp(exchange.last["size"], exchange.last["changed_ns"])

    async def write(self, path: str, chunks: AsyncIterable[bytes]) -> None:
        offset, place = 0, None
        try:
            await self._ask(encode({"op": "append", "offset": 0}))
            async for data in chunks:
                for start in range(0, len(data), CHUNK):
                    chunk = data[start : start + CHUNK]
                    await self._ask(encode({"op": "append", "offset": offset}, chunk))
                    offset += len(chunk)
            place = path
        finally:
            if not self.ended:
                placed = await self._ask(encode({"op": "place", "path": place}))
                self.memory_bytes += placed.last["file_bytes"] - self.file_bytes
                self.file_bytes = placed.last["file_bytes"]
            elif place:
                raise Ended(self.ended)

    async def imported(self, modules: list[str]) -> list[str]:
        try:
            await self._use_layer(None, modules)
        except Declined as refusal:
            return str(refusal).split(", ")
        return []

    async def add_layer(self, directory: str) -> None:
        if self.housing:
            await self.housing.ship(directory)
        name = f".packages-{os.path.basename(directory)}"
        order = encode({"op": "layer", "name": name})
        await self._ask(order, lambda: [os.open(directory, os.O_RDONLY)])
        await self._use_layer(name, [])

    async def freeze(self) -> tuple[Link, Message]:
        """The link to its warden, which is now a keeper, and what a new parent says."""
        if self.depth >= MAX_BRANCH_DEPTH:
            raise Declined(
                f"it lies {self.depth} snapshots and branch points deep, and the limit is "
                f"{MAX_BRANCH_DEPTH}, since namespaces nest only 32 deep. Branch an earlier point"
            )
        limits = replace(self.limits, memory_bytes=self.limits.memory_bytes + _ROOM_TO_FORK)
        self._link.expects_fds = True
        exchange = await self._ask(
            encode({"op": "freeze", "has_files": True, "limits": vars(limits)})
        )
        if self.ended or exchange.last["op"] != "warmed":
            self._die("it failed while it was being branched")
            raise Ended(self.ended)
        self.ended = "it has become a branch point"
        return self._link, exchange.last

    def go_on_as(self, child: AgentResident) -> None:
        """After `freeze`, if nothing more came of that: a child of its process takes its place."""
        self._link, self.depth, self.ended = child._link, child.depth, None
        self._link.listener = self

    def close(self, reason: str) -> None:
        if not self.ended:
            self.ended = reason
            listener = self._link.listener
            self._link.close()
            listener.on_close(self._link, reason)  # which may be a call under way
            if self.housing:
                self.housing.close(reason)

    def on_frame(self, link: Link, message: Message, blob: bytes) -> None:
        self._die(str(message.get("message")))

    def on_close(self, link: Link, reason: str) -> None:
        self._die(reason)

    def _die(self, reason: str) -> None:
        if not self.ended:
            self.close(reason)
            self.on_death(reason)

    async def _use_layer(self, name: str | None, modules: list[str]) -> None:
        order = {"op": "use_layer", "name": name, "modules": json.dumps(modules)}
        exchange = await self._ask(encode(order | {"limits": vars(self.limits)}))
        if exchange.last["held_bytes"] is None:
            raise Ended(self.ended)

    async def _ask(
        self,
        frames: bytes,
        fds: Callable[[], Sequence[int]] = tuple,
        job: Job | None = None,
        channel: Channel | None = None,
    ) -> Exchange:
        """In a task of its own, which outlives a caller who gives up."""
        while self._previous and not self._previous.done():
            await asyncio.wait([self._previous])
        if self.ended:
            raise Ended(self.ended)
        limits = job.limits if job else self.limits

        def take_back(_: Link | None) -> None:
            """At once, since the end of the link may follow in the same read, with less to say."""
            self._link.listener = self
            if exchange.last.get("held_bytes", 0) is None:
                self._die(f"a call ended its process: {_cause_of_death(exchange.result)}")

        exchange = Exchange(self._link, limits, channel or Channel(), take_back)

        async def run() -> Exchange:
            try:
                await exchange.run(frames, job, fds())
            except SandboxFatalError as fault:
                self._die(str(fault))
                if fault.partial and job:
                    raise
                raise Ended(self.ended) from None
            return exchange

        task = self._previous = asyncio.create_task(run())
        unattended(task)
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            exchange.cancel()
            raise
        if exchange.last["op"] == "refused":
            raise Declined(exchange.last["message"], exchange.last.get("errno"))
        return exchange


def _cause_of_death(result: SandboxResult) -> str:
    if result.error:
        return result.error["message"][:1000]
    code = result.exit_code or 0
    return f"it was killed by signal {-code}" if code < 0 else f"it exited with code {code}"
