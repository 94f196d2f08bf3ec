"""Drives the agent in a running machine: starting its jail, warming a parent, and saving it."""

from __future__ import annotations

import asyncio
import os
import tarfile
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace

from ..agent import environment
from ..agent.link import Link
from ..agent.parent import AgentParent
from ..agent.warden_pool import WardenPool
from ..forkable import WarmSpec
from ..guest.system.frames import CHUNK, Message
from ..guest.system.messages.vm import ToVm
from ..protocol import NotStarted, RungSettings, SandboxFatalError, Unavailable
from ..registry import MAX_AGE_S, WarmParentRegistry
from .machine import Machine, Template
from .tunnel import Tunnel

# A template outlasts the service that made it, so it is the machine that expires, not its parent.
_PARENT_MAX_AGE_S = 2 * MAX_AGE_S


@dataclass(frozen=True)
class MachineJail:
    """The mechanisms that confine a child inside its machine."""

    namespaces: bool
    landlock: bool  # if the machine's kernel has it
    readable: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)

    @property
    def confines(self) -> bool:
        """Whether there is a jail at all."""
        return self.namespaces or self.landlock

    def __str__(self) -> str:
        parts = ["namespaces"] if self.namespaces else []
        if self.landlock:
            parts.append("Landlock")
        return ", ".join([*parts, "seccomp"]) if parts else "no jail"


class Guest:
    """A running machine, with the tunnel to it and the warm parent in it.

    It enters itself in the registry, which closes it at the age cap whatever runs in it.
    """

    tunnel: Tunnel
    parent: AgentParent

    def __init__(
        self, machine: Machine, settings: RungSettings, registry: WarmParentRegistry
    ) -> None:
        self.machine = machine
        self._settings, self._registry = settings, registry
        self.memory_bytes = machine.memory_bytes
        self._is_closed = False
        life_s = registry.max_age_s - self.age_s
        self._entry = registry.adopt("machine", os.urandom(8).hex(), self, life_s).entry
        machine.failed.add_done_callback(lambda _: self.close(str(machine.failure)))

    @property
    def age_s(self) -> float:
        """Seconds since the machine started."""
        return time.monotonic() - self.machine.started_at

    @property
    def is_alive(self) -> bool:
        """Whether the machine is still running and connected."""
        return not (self._is_closed or self.machine.failure or self.tunnel.ended)

    @asynccontextmanager
    async def closing_on_failure(self) -> AsyncIterator[None]:
        """Close the machine if the block raises, and explain the fault."""
        try:
            async with self.explaining_faults():
                yield
        except BaseException:
            self.close("it could not be prepared")
            raise

    @asynccontextmanager
    async def explaining_faults(self) -> AsyncIterator[None]:
        """Give a fault in the block the machine's own reason: a link knows only that it closed."""
        try:
            yield
        except SandboxFatalError as fault:
            if isinstance(fault, Unavailable):
                raise
            if hasattr(self, "tunnel") and self.tunnel.ended:
                await self.machine.await_failure()
            if isinstance(self.machine.failure, Unavailable) and isinstance(fault, NotStarted):
                raise self.machine.failure from None
            fault.args = (str(self.machine.failure or fault),)
            raise

    async def connect(self) -> None:
        """Open the tunnel to the machine's agent."""
        self.tunnel = Tunnel(await self.machine.connect())
        if self._is_closed:
            self.tunnel.close("the machine has ended")

    async def renew_identity(self) -> None:
        """Give the machine its own name, fresh randomness and the right time.

        This comes before any child is forked in it, since that is when a child takes its
        randomness.
        """
        if self.machine.needs_identity:
            id = os.urandom(16).hex()
            order: ToVm = {
                "op": "reidentify",
                "id": id,
                "hostname": f"vm-{id[:12]}",
                "time": time.time(),
            }
            await self.tunnel.ask(order, os.urandom(64))

    def reconnect_parent(self, spec: WarmSpec, warmed: Message) -> None:
        """Connect to the warm parent in a machine that was restored, or has been at rest."""
        no_listener = WardenPool(lambda _: None, spare=0)  # until the parent takes the link
        spawner = Link(self.tunnel.open(0)[1], no_listener)
        self.parent = AgentParent(
            spec, spawner, warmed, spare=0, container_started_at=self.machine.started_at
        )

    async def launch(self, spec: WarmSpec, jail: MachineJail) -> None:
        """Start the jail and warm the first parent, in a machine that has just booted."""
        snapshot = spec.snapshot
        if snapshot.layer:
            snapshot = replace(snapshot, layer=await self.ship(snapshot.layer))
        number, connection = self.tunnel.open()
        first = WardenPool.of_one(connection)
        order: ToVm = {
            "op": "launch",
            "line": number,
            "namespaces": jail.namespaces,
            "landlock": jail.landlock,
            "readable": [*jail.readable, *filter(None, [snapshot.layer])],
            "env": environment.for_agent(jail.env, spec.hash_seed),
            "disk_bytes": self._settings.disk_bytes,
        }
        await self.tunnel.ask(order, within_s=self._settings.warming.timeout_s)
        inside, limits = replace(spec, snapshot=snapshot), self._settings.warming
        self.parent = await AgentParent.first(
            inside,
            first,
            limits,
            _PARENT_MAX_AGE_S,
            spare=0,
            container_started_at=self.machine.started_at,
        )

    async def derive(self, spec: WarmSpec) -> None:
        """Replace the machine's parent with one for `spec`, forked from it and warmed further."""
        base, limits = self.parent, self._settings.warming
        self.parent = await AgentParent.warm(
            spec, base.unsealed_pool, base, limits, _PARENT_MAX_AGE_S, spare=0
        )

    async def save(self, spec: WarmSpec, warmed: Message, base: Template | None = None) -> Template:
        """Put the agent at rest, and save the machine as a template."""
        await self.tunnel.ask({"op": "rest"})
        self.tunnel.close("the machine is being saved")
        return await self.machine.save(spec, warmed, base)

    async def ship(self, directory: str) -> str:
        """Copy a folder of packages into the machine's memory, once, and return its path there."""
        if directory not in self.tunnel.folders:
            with tempfile.TemporaryFile(dir=self._settings.scratch) as tar_file:
                with tarfile.open(fileobj=tar_file, mode="w") as archive:
                    await asyncio.to_thread(archive.add, directory, ".")
                tar_file.seek(0)
                while part := tar_file.read(CHUNK):
                    await self.tunnel.ask({"op": "archive_part"}, part)
            answer = await self.tunnel.ask(
                {"op": "unpack"}, within_s=self._settings.warming.timeout_s
            )
            if not isinstance(answer.get("path"), str):
                raise NotStarted("the machine did not take the packages")
            self.tunnel.folders[directory] = answer["path"]
        return self.tunnel.folders[directory]

    def close(self, reason: str) -> None:
        """Stop the machine, and take it out of the registry."""
        if not self._is_closed:
            self._is_closed = True
            self.machine.failure = self.machine.failure or reason
            if hasattr(self, "tunnel"):
                self.tunnel.close(reason)
            self.machine.stop()
            self._registry.discard(self._entry, reason)
