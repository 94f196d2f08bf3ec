"""Running and saved machines. RAM lives in a file, and only the devices' state is ever streamed."""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from ..forkable import WarmSpec
from ..guest.system.frames import Message
from ..machines.machine import Machine, Template
from ..protocol import MIB, NoSpace, NotStarted
from . import ram
from .process import Hardware, QemuProcess
from .store import SavedMachine, TemplateStore


@dataclass
class Hypervisor:
    """Boots machines and loads templates, all on the same virtual hardware."""

    hardware: Hardware
    store: TemplateStore
    scratch: Path
    max_age_s: float
    running: set[asyncio.Future[None]] = field(default_factory=set)

    def boot(self, to_save: bool) -> QemuMachine:
        """Boot a machine. One that is `to_save` keeps its RAM in a file."""
        return QemuMachine(self, self.new_ram() if to_save else None, shares=True, boots=True)

    def new_ram(self) -> IO[bytes]:
        """Return an empty file of the size of a machine's RAM."""
        with _needing_space():
            return ram.new(self.scratch, self.hardware.memory_mb * MIB)

    async def load(self, spec: WarmSpec, base: Template | None) -> Template | None:
        """Return the stored template for `spec`, derived from `base`, if there is one."""
        if not spec.snapshot.is_pure:
            return None
        with _needing_space(), _held_open(base) as below:
            size = self.hardware.memory_mb * MIB
            saved = await asyncio.to_thread(self.store.load, spec.key, below, size)
        return saved and QemuTemplate(self, saved)


class QemuMachine(Machine):
    """A machine that is one QEMU process."""

    needs_identity = True

    def __init__(self, host: Hypervisor, file: IO[bytes] | None, shares: bool, boots: bool) -> None:
        """Start QEMU on a RAM file. If it `shares` the file, it writes to it and owns it."""
        super().__init__()
        self.memory_bytes = (256 if shares else 64) * MIB
        self._host = host
        self._ram = file if shares else None
        self._process = QemuProcess(host.hardware, file, shares, boots, host.max_age_s, self.fail)
        self.monitor = self._process.monitor
        host.running.add(self._process.ended)
        self._process.ended.add_done_callback(host.running.discard)

    async def connect(self) -> socket.socket:
        """Let the machine run, and return its serial port."""
        await self.monitor.ask("cont")
        return self._process.port.dup()

    async def save(self, spec: WarmSpec, warmed: Message, base: Template | None) -> Template:
        """Stop the machine and make a template of it, which is stored if it holds no secrets."""
        await self.monitor.ask("stop")
        if self._ram is None:
            return await self._save_by_dump(spec, warmed)
        near, far = socket.socketpair()
        with near:
            await self.monitor.begin_migration("migrate", far, skip_ram=True)
            state = await _read_all(near)
        await self.monitor.finish_migration()
        file, self._ram = self._ram, None
        self.stop()
        await asyncio.shield(self._process.ended)  # so that nothing writes to the file any more
        saved = SavedMachine(file, state, warmed, spec.key)
        template = QemuTemplate(self._host, saved)
        # Setup code, files and a workspace may hold secrets, so those are never stored.
        # Nor are those for one hash seed, of which a caller can ask for any number.
        if spec.snapshot.is_pure and spec.hash_seed is None:
            with _held_open(base) as below:
                await asyncio.to_thread(self._host.store.keep, saved, below)
        return template

    async def load(self, state: bytes) -> None:
        """Send the devices' saved state to a machine that is waiting for it."""
        near, far = socket.socketpair()
        with near:
            await self.monitor.begin_migration("migrate-incoming", far, skip_ram=True)
            near.setblocking(False)
            with suppress(OSError):  # the monitor will say why
                await asyncio.get_running_loop().sock_sendall(near, state)
            await self.monitor.finish_migration()

    async def await_failure(self) -> None:
        """Wait up to a second for QEMU to exit and say why."""
        await asyncio.wait([self._process.ended], timeout=1)

    def stop(self) -> None:
        """Kill QEMU, and close the RAM file if this machine owns it."""
        self._process.kill()
        if self._ram:
            self._ram.close()

    async def _save_by_dump(self, spec: WarmSpec, warmed: Message) -> Template:
        """Save a machine whose pages are in no file, by migrating it to a twin that has one."""
        twin = QemuMachine(self._host, self._host.new_ram(), shares=True, boots=False)
        near, far = socket.socketpair()
        try:
            with near:
                await twin.monitor.begin_migration("migrate-incoming", far, skip_ram=False)
                await self.monitor.begin_migration("migrate", near, skip_ram=False)
            for each in (self, twin):
                await each.monitor.finish_migration()
            return await twin.save(spec, warmed, None)
        finally:
            twin.stop()


class QemuTemplate(Template):
    """A saved machine: its RAM in a file, and its devices' state in memory."""

    def __init__(self, host: Hypervisor, saved: SavedMachine) -> None:
        super().__init__(saved.key, saved.warmed)
        self._host, self.saved = host, saved
        self.memory_bytes = ram.held_bytes(saved.ram)

    async def restore(self, to_change: bool = False) -> Machine:
        """Start a QEMU that maps the RAM privately, or with `to_change`, has a copy of it."""
        with _needing_space(), _held_open(self) as saved:
            assert saved
            file = saved.ram
            if to_change:  # only RAM that is shared with its file can be left out of a saving
                file = await asyncio.to_thread(ram.copy, file, self._host.scratch)
            machine = QemuMachine(self._host, file, shares=to_change, boots=False)
        try:
            await machine.load(self.saved.state)
        except BaseException as failure:
            if isinstance(failure, NotStarted):
                await machine.await_failure()
                failure.args = (f"a template could not be restored: {machine.failure or failure}",)
            machine.stop()
            raise
        return machine

    def release(self) -> None:
        """Close the RAM file. Running machines keep their mappings."""
        self.saved.ram.close()


@contextmanager
def _held_open(template: Template | None) -> Iterator[SavedMachine | None]:
    """Yield a template's data with a descriptor of our own, since it may be released meanwhile."""
    if not isinstance(template, QemuTemplate):
        yield None
    elif template.saved.ram.closed:
        raise NotStarted("its template has been released")
    else:
        with open(os.dup(template.saved.ram.fileno()), "rb", buffering=0) as file:
            yield replace(template.saved, ram=file)


@contextmanager
def _needing_space() -> Iterator[None]:
    """Turn an OSError in the block into NoSpace."""
    try:
        yield
    except OSError as cause:
        raise NoSpace(f"a machine's RAM could not be put in a file: {cause}") from None


async def _read_all(connection: socket.socket) -> bytes:
    connection.setblocking(False)
    parts = []
    while part := await asyncio.get_running_loop().sock_recv(connection, MIB):
        parts.append(part)
    return b"".join(parts)
