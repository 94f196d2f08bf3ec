"""The rung, and its probe: make or find what a guest needs, restore one, and try its jail."""

from __future__ import annotations

import asyncio
import hashlib
import logging
import subprocess
import tempfile
from functools import partial

from ..forkable import WarmSpec
from ..host.interpreter import Interpreter, inspect
from ..machines.guest import Jail
from ..machines.machine import Machine, Template
from ..machines.parent import MachineParent
from ..machines.sandbox import EMPTY, MOST, MachineSandbox
from ..protocol import (
    Channel,
    Check,
    Job,
    NoSpace,
    Probe,
    RungSettings,
    SandboxFatalError,
    SandboxResult,
    Unavailable,
    WarmFailed,
)
from ..registry import WarmParentRegistry
from . import initramfs, root, tools
from .machine import Hypervisor
from .process import Hardware
from .store import Store

log = logging.getLogger(__name__)

_FOR_KVM = "For HardwareIsolation, set WARMGRAPH_KVM=1 on a host that has /dev/kvm."
_UPGRADE = f"It needs QEMU 7.2 or later, and a kernel with virtio and squashfs. {tools.INSTALL}"


class QemuSandbox(MachineSandbox):
    name = "qemu"
    probe_s = 900

    def __init__(self, settings: RungSettings, registry: WarmParentRegistry) -> None:
        super().__init__(settings, registry)
        self._store = Store((settings.cache or settings.scratch) / "qemu", settings.scratch)
        self._host: Hypervisor | None = None
        self._running: set[asyncio.Future[str]] = set()
        self._no_restore = ""

    def glance(self) -> Probe:
        try:
            tools.find(self.settings)
        except Unavailable as hindrance:
            return hindrance.as_probe()
        if self.settings.kvm:
            return Probe(True, MOST, "QEMU on KVM")
        return Probe(True, MOST - {"HardwareIsolation"}, "running without KVM", _FOR_KVM)

    async def probe(self) -> Probe:
        if not (glance := self.glance()).available:
            return glance
        try:
            await self.equip(tools.find(self.settings), inspect(self.settings.python))
            shown = await self._show()
        except Unavailable as hindrance:
            return hindrance.as_probe()
        except (SandboxFatalError, WarmFailed, OSError, subprocess.SubprocessError) as fault:
            return Probe(False, detail=str(fault), fix=_UPGRADE)
        # QEMU is given one accelerator, and does not start without it.
        if self.settings.kvm and "SeparateKernel" in shown:
            shown.add("HardwareIsolation")
        return Probe(True, frozenset(shown), glance.detail, glance.fix)

    def checks(self) -> list[Check]:
        if self._no_restore:
            detail = f"Guests are booted in full, and kept in a pool, since {self._no_restore}."
            return [Check("qemu_restore", "warn", detail, _UPGRADE)]
        return [Check("qemu_restore", "ok", "Children share a template's RAM.")] * bool(
            self._origin
        )

    async def run_forked(self, parent: MachineParent, job: Job, channel: Channel) -> SandboxResult:
        result, own_mb = (
            await super().run_forked(parent, job, channel),
            self.settings.qemu_memory_mb,
        )
        used = result.peak_memory_bytes or 0
        if result.status == "memory" and result.error and used < 0.9 * job.limits.memory_bytes:
            said = f"it filled its machine, which has {own_mb} MiB (WARMGRAPH_QEMU_MEMORY_MB)"
            result.error["message"] = said
        return result

    async def boot(self) -> Machine:
        assert self._host
        return self._host.boot(to_save=self._restores)

    async def stored(self, spec: WarmSpec, base: Template | None) -> Template | None:
        assert self._host
        return await self._host.load(spec, base)

    async def sweep(self) -> list[str]:
        """The machines themselves are processes, which the host's sweep finds."""
        return await asyncio.to_thread(self._store.sweep)

    async def close(self) -> None:
        self._forget_origin()
        if self._running:
            await asyncio.wait(self._running, timeout=10)

    async def equip(self, found: tools.Tools, interpreter: Interpreter) -> None:
        """Whatever a template depends on goes into the fingerprint, and so into its key."""
        settings, mounts = self.settings, self.settings.mounts
        key = await asyncio.to_thread(root.key, interpreter, mounts)
        image, edition = await self._store.root(
            key, partial(root.build, found, interpreter, mounts)
        )
        start = await asyncio.to_thread(initramfs.build, found, interpreter)
        machine = settings.kvm, settings.qemu_cpus, settings.qemu_memory_mb
        software = await asyncio.to_thread(_digest, found, start, settings.kvm)
        fingerprint = f"{edition} {software} {machine} no network {settings.disk_bytes}"
        if fingerprint == self._fingerprint:
            return image.close()
        file = tempfile.TemporaryFile(dir=settings.scratch)  # noqa: SIM115
        file.write(start)
        file.flush()
        self._forget_origin()
        hardware, max_age_s = Hardware(found, image, file, *machine), self.registry.max_age_s
        self._host = Hypervisor(hardware, self._store, settings.scratch, max_age_s, self._running)
        self._fingerprint = fingerprint
        self._jail = Jail(True, landlock=True, readable=(*map(str, mounts),), env=interpreter.env)

    async def _show(self) -> set[str]:
        spec = self.warm_spec(EMPTY)
        # Twice, since a passing fault must not leave the slower way for good.
        for is_last in (False, True) if self._restores else ():
            try:
                self._origin = self._origin or (spec, await self.template(spec, None))
                return await self.examine(await self.child_of(*self._origin))
            except SandboxFatalError as fault:
                if self._has_restored or isinstance(fault, NoSpace):
                    raise
                self._forget_origin()
                if not is_last:
                    continue
                self._restores, reason = False, str(fault)
            try:
                shown = await self.examine(await self.booted(spec))
            except BaseException:
                self._restores = True
                raise
            log.warning("qemu: guests are booted in full, since %s", reason)
            self._no_restore = reason
            return shown
        return await self.examine(await self.booted(spec))

    def _forget_origin(self) -> None:
        if self._origin:
            self._origin[1].release()
            self._origin = None


def _digest(found: tools.Tools, start: bytes, kvm: bool) -> str:
    version = subprocess.run([found.qemu, "--version"], capture_output=True, check=True, timeout=30)
    digest = hashlib.sha256(version.stdout + start + found.kernel.read_bytes())
    if kvm:  # the guest then has the host's processor, with all its features
        with open("/proc/cpuinfo", "rb") as file:
            digest.update(next(line for line in file if line.startswith(b"flags")))
    return digest.hexdigest()
