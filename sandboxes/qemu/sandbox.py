"""The QEMU rung, and its probe, which builds a guest, restores it and tries its jail."""

from __future__ import annotations

import asyncio
import hashlib
import logging
import subprocess
import tempfile
from pathlib import Path
from time import monotonic

from ..forkable import WarmSpec
from ..host.interpreter import Interpreter, inspect
from ..machines.guest import MachineJail
from ..machines.machine import Machine, Template
from ..machines.sandbox import ALL_CAPABILITIES, EMPTY, MachineSandbox
from ..protocol import (
    Blueprint,
    Check,
    NoSpace,
    Probe,
    RungSettings,
    SandboxFatalError,
    Unavailable,
    WarmFailed,
)
from ..registry import WarmParentRegistry
from . import initramfs, root, tools
from .machine import Hypervisor
from .process import Hardware
from .store import TemplateStore

log = logging.getLogger(__name__)

_FOR_KVM = "For HardwareIsolation, set WARMGRAPH_KVM=1 on a host that has /dev/kvm."
_UPGRADE = f"It needs QEMU 7.2 or later, and a kernel with virtio and squashfs. {tools.INSTALL}"


class QemuSandbox(MachineSandbox):
    """Runs each job in a QEMU machine that is restored from a template."""

    name = "qemu"
    probe_s = 900
    probe_builds = True
    memory_setting = "WARMGRAPH_QEMU_MEMORY_MB"

    def __init__(self, settings: RungSettings, registry: WarmParentRegistry) -> None:
        super().__init__(settings, registry)
        self._store = TemplateStore((settings.cache or settings.scratch) / "qemu", settings.scratch)
        self._host: Hypervisor | None = None
        self._running: set[asyncio.Future[None]] = set()
        self._why_no_restore = ""
        self._stage: str | None = None  # of the probe's long work
        self._probe_began = 0.0

    def glance(self) -> Probe:
        """Check that QEMU, a kernel and the build tools are installed, without running them."""
        try:
            tools.find(self.settings)
        except Unavailable as unavailable:
            return unavailable.as_probe()
        if self.settings.kvm:
            return Probe(True, ALL_CAPABILITIES, "QEMU on KVM")
        return Probe(
            True, ALL_CAPABILITIES - {"HardwareIsolation"}, "running without KVM", _FOR_KVM
        )

    async def probe(self) -> Probe:
        """Build what a guest needs, and report what a child in one shows."""
        if not (glance := self.glance()).available:
            return glance
        self._probe_began = monotonic()
        try:
            await self.equip(tools.find(self.settings), inspect(self.settings.python))
            if self._can_restore and not self._empty_template:
                self._begin_stage("step 2 of 2, booting a guest or loading a saved one")
            shown = await self._probe_a_guest()
        except Unavailable as unavailable:
            return unavailable.as_probe()
        except (SandboxFatalError, WarmFailed, OSError, subprocess.SubprocessError) as fault:
            return Probe(False, detail=str(fault), fix=_UPGRADE)
        finally:
            self._stage = None
        # QEMU is given one accelerator, and does not start without it.
        if self.settings.kvm and "SeparateKernel" in shown:
            shown.add("HardwareIsolation")
        return Probe(True, frozenset(shown), glance.detail, glance.fix)

    def build_status(self, snapshot: Blueprint) -> str | None:
        """Describe what a probe is building, or return None if it is building nothing."""
        if self._stage is None:
            return None
        elapsed_s = monotonic() - self._probe_began
        return f"the QEMU guest is being built ({self._stage}; {elapsed_s:.0f} s)"

    def checks(self) -> list[Check]:
        """Tell `doctor` whether guests are restored, or have to be booted in full."""
        if self._why_no_restore:
            detail = f"Guests are booted in full, and kept in a pool, since {self._why_no_restore}."
            return [Check("qemu_restore", "warn", detail, _UPGRADE)]
        if self._empty_template:
            return [Check("qemu_restore", "ok", "Children share a template's RAM.")]
        return []

    async def boot(self) -> Machine:
        """Boot a machine, with its RAM in a file if it is going to be saved."""
        assert self._host
        return self._host.boot(to_save=self._can_restore)

    async def load_template(self, spec: WarmSpec, base: Template | None) -> Template | None:
        """Return the template for `spec` from the store on disk, if it is there."""
        assert self._host
        return await self._host.load(spec, base)

    async def sweep(self) -> list[str]:
        """Remove and name unused templates.

        Machines are processes, which the host's sweep finds.
        """
        return await asyncio.to_thread(self._store.sweep)

    async def close(self) -> None:
        """Release the empty template, and wait for every QEMU to exit."""
        self._release_empty_template()
        if self._running:
            await asyncio.wait(self._running, timeout=10)

    async def equip(self, found: tools.Tools, interpreter: Interpreter) -> None:
        """Find or build the root and the initramfs, and fingerprint all that a template needs."""
        settings, mounts = self.settings, self.settings.mounts
        key = await asyncio.to_thread(root.key, interpreter, mounts)

        async def build_root(to: Path) -> None:
            self._begin_stage("step 1 of 2, copying the interpreter and its packages")
            await root.build(found, interpreter, mounts, to)

        image, edition = await self._store.root(key, build_root)
        env = interpreter.env if settings.kvm else interpreter.emulated_env
        archive = await asyncio.to_thread(initramfs.build, found, interpreter.executable, env)
        size = f"{settings.qemu_cpus} cpus {settings.qemu_memory_mb} MiB kvm={settings.kvm}"
        software = await asyncio.to_thread(_software_digest, found, archive, settings.kvm)
        fingerprint = f"{edition} {software} {size} no network {settings.disk_bytes}"
        if fingerprint == self._fingerprint:
            return image.close()
        file = tempfile.TemporaryFile(dir=settings.scratch)  # noqa: SIM115
        file.write(archive)
        file.flush()
        self._release_empty_template()
        hardware = Hardware(
            found, image, file, settings.kvm, settings.qemu_cpus, settings.qemu_memory_mb
        )
        max_age_s = self.registry.max_age_s
        self._host = Hypervisor(hardware, self._store, settings.scratch, max_age_s, self._running)
        self._fingerprint = fingerprint
        self._jail = MachineJail(True, landlock=True, readable=(*map(str, mounts),), env=env)

    async def _probe_a_guest(self) -> set[str]:
        """Return what a restored guest shows, or a booted one if restoring has never worked."""
        spec = self.warm_spec(EMPTY)
        reason = self._why_no_restore
        if self._can_restore:
            for _ in range(2):  # a passing fault must not leave the slower way for good
                try:
                    if not self._empty_template:
                        self._empty_template = spec, await self.make_template(spec, None)
                    return await self.probe_guest(await self.restore(*self._empty_template))
                except SandboxFatalError as fault:
                    if self._has_restored or isinstance(fault, NoSpace):
                        raise
                    self._release_empty_template()
                    reason = str(fault)
        self._can_restore = False
        try:
            shown = await self.probe_guest(await self.boot_and_warm(spec))
        except BaseException:
            self._can_restore = not self._why_no_restore  # unless a booted guest has ever worked
            raise
        if not self._why_no_restore:
            log.warning("qemu: guests are booted in full, since %s", reason)
        self._why_no_restore = reason
        return shown

    def _begin_stage(self, stage: str) -> None:
        self._stage = stage
        log.info("building the QEMU guest: %s", stage)

    def _release_empty_template(self) -> None:
        if self._empty_template:
            self._empty_template[1].release()
            self._empty_template = None


def _software_digest(found: tools.Tools, archive: bytes, kvm: bool) -> str:
    """Return a hash of QEMU's version, the initramfs, the kernel and, on KVM, the processor."""
    version = subprocess.run([found.qemu, "--version"], capture_output=True, check=True, timeout=30)
    digest = hashlib.sha256(version.stdout + archive + found.kernel.read_bytes())
    if kvm:  # the guest then has the host's processor, with all its features
        with open("/proc/cpuinfo", "rb") as file:
            digest.update(next(line for line in file if line.startswith(b"flags")))
    return digest.hexdigest()
