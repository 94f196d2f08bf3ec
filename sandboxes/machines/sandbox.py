"""A rung on which every run and every workspace has a virtual machine of its own."""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from ..agent import facilities, trial
from ..agent.resident import AgentResident
from ..agent.sandbox import AGENT
from ..forkable import ForkableSandbox, WarmSpec
from ..guest.system import procfs
from ..guest.system.frames import Message
from ..jail.plan import MAX_DEPTH
from ..protocol import Blueprint, Channel, Job, NoRoom, SandboxFatalError, SandboxResult
from ..registry import Lease
from ..workspaces import Declined, Ended, Resident, WorkspaceSandbox
from .guest import Guest, MachineJail
from .machine import Machine, Template
from .parent import MachineParent

# All that a probe can show here.
ALL_CAPABILITIES = (
    AGENT | facilities.FACILITIES | {"Confined", "Branching", "SeparateKernel", "HardwareIsolation"}
)
EMPTY = Blueprint("probe")
_MACHINE_EXIT_S = 1

T = TypeVar("T")


class MachineSandbox(ForkableSandbox[MachineParent], WorkspaceSandbox):
    """The base of the virtual-machine rungs. A subclass supplies `boot` and `probe`."""

    max_chain = MAX_DEPTH - 1
    memory_setting: str  # what sets a machine's memory, for messages
    # These are set by the probe.
    _fingerprint = ""
    _jail = MachineJail(namespaces=False, landlock=False)
    _memory_mb = 0  # as the machine's kernel counts it
    _can_restore = True
    _empty_template: tuple[WarmSpec, Template] | None = None  # spares a root its boot

    _has_restored = False

    @abstractmethod
    async def boot(self) -> Machine:
        """Boot a machine in which the agent waits, with no jail or parent yet."""

    async def load_template(self, spec: WarmSpec, base: Template | None) -> Template | None:
        """Return the template that any service has stored for `spec`, if there is one."""
        return None

    def warm_spec(self, snapshot: Blueprint, hash_seed: str | None = None) -> WarmSpec:
        """Return what to warm for a snapshot, keyed by the machine's software and its jail."""
        fingerprint = "" if snapshot.captured else f"{self._fingerprint} {self._jail!r}"
        return WarmSpec.of(snapshot, self.name, fingerprint, hash_seed)

    async def warm(self, spec: WarmSpec, base: MachineParent | None = None) -> MachineParent:
        """Make the template for `spec`, or a pool of booted machines if none can be restored."""
        if not self._can_restore:
            guest = await self.boot_and_warm(spec)
            boot, warmed = partial(self.boot_and_warm, spec), guest.parent.warmed
            return MachineParent(
                spec, warmed, None, boot, max(self.settings.vm_ahead, 1), first=guest
            )
        if base and base.template:
            source = base.spec, base.template
        else:
            source = None if spec.snapshot.layer or spec.hash_seed else self._empty_template
        return self._parent_of(
            spec, await self._making_room(partial(self.make_template, spec, source))
        )

    async def run_forked(self, parent: MachineParent, job: Job, channel: Channel) -> SandboxResult:
        """Run a job in a machine of its own, and then stop that machine."""
        guest = await self._making_room(parent.take)
        try:
            async with guest.explaining_faults():
                result = await guest.parent.run(job, channel)
        finally:
            guest.close("its run is over")
            parent.top_up()
        used = result.peak_memory_bytes or 0
        if result.status == "memory" and result.error and used < 0.9 * job.limits.memory_bytes:
            size = f"{self._memory_mb} MiB ({self.memory_setting})"
            result.error["message"] = f"it filled its machine, which has {size}"
        return result

    async def open_workspace(self, job: Job, life_s: float) -> Resident:
        """Open a workspace in a machine of its own, which ends with it."""

        async def open_in(parent: MachineParent) -> Resident:
            guest = await self._making_room(parent.take)
            parent.top_up()
            async with guest.closing_on_failure():
                resident = await guest.parent.open_workspace(job, life_s, self._may_branch)
            resident.machine = guest
            return resident

        return (await self.with_parent(job, open_in))[0]

    async def freeze(self, resident: Resident, point: Blueprint, life_s: float) -> Lease[Any]:
        """Save a workspace's machine as the template of `point`. Raises Declined if that fails."""
        assert isinstance(resident, AgentResident) and isinstance(resident.machine, Guest)
        guest, spec = resident.machine, self.warm_spec(point)
        link, warmed = await resident.freeze()
        try:
            template = await guest.save(spec, warmed)
        except SandboxFatalError as fault:
            await self._resume_unsaved(resident, guest, spec, warmed, life_s)
            raise Declined(f"its machine could not be saved: {fault}", fix="Try again") from None
        finally:
            link.close()
        guest.close("it has been saved")
        parent = self._parent_of(spec, template)
        return self.registry.adopt(self.name, spec.key, parent, life_s)

    async def probe_guest(self, guest: Guest) -> set[str]:
        """Return the capabilities that a child in this machine shows, and close the machine."""
        try:
            async with guest.explaining_faults():
                facts = await guest.tunnel.ask({"op": "facts"})
                escapes = await trial.escapes(guest.parent, attempting=self._jail.confines)
                working = await facilities.shown_by(guest.parent, self._jail.namespaces)
        finally:
            guest.close("the probe is over")
        self._memory_mb = facts["memory_mb"]
        # Under Landlock alone a child is the machine's root, with no capability left.
        shown = set(AGENT | working)
        if self._jail.confines and set(escapes) <= {trial.AS_ROOT}:
            shown.add("Confined")
        if self._may_branch:
            shown.add("Branching")
        if facts["boot_id"] and facts["boot_id"] != procfs.boot_id():
            shown.add("SeparateKernel")
        return shown

    async def make_template(
        self, spec: WarmSpec, source: tuple[WarmSpec, Template] | None
    ) -> Template:
        """Load the template for `spec`, or else derive it from `source` or from a fresh boot."""
        base = source and source[1]
        if found := await self.load_template(spec, base):
            return found
        guest = await (
            self.restore(*source, to_change=True) if source else self.boot_and_warm(spec)
        )
        try:
            async with guest.explaining_faults():
                if source:
                    await guest.derive(self.importable(spec))
                return await guest.save(spec, guest.parent.warmed, base)
        finally:
            guest.close("it has been saved")

    async def boot_and_warm(self, spec: WarmSpec) -> Guest:
        """Boot a machine, and warm a parent for `spec` in it."""
        self.refuse_foreign_packages(spec)
        guest = await self.start_guest(self.boot)
        async with guest.closing_on_failure():
            await guest.launch(self.importable(spec), self._jail)
            await guest.renew_identity()
        return guest

    async def restore(self, spec: WarmSpec, template: Template, to_change: bool = False) -> Guest:
        """Restore a machine from `template`, with an identity of its own and its parent ready."""
        guest = await self.start_guest(partial(template.restore, to_change))
        async with guest.closing_on_failure():
            await guest.renew_identity()
            guest.reconnect_parent(spec, template.warmed)
            if not to_change:
                guest.parent.fork_one_ahead()
        self._has_restored = True
        return guest

    async def start_guest(self, start: Callable[[], Awaitable[Machine]]) -> Guest:
        """Start a machine with `start`, and connect to its agent."""
        guest = Guest(await start(), self.settings, self.registry)
        async with guest.closing_on_failure():
            await guest.connect()
        return guest

    async def _making_room(self, start: Callable[[], Awaitable[T]]) -> T:
        """Call `start`. If the rung is full, close the machines that only wait, and try again."""
        try:
            return await start()
        except NoRoom:
            own = (each.value for each in self.registry.entries() if each.kind == self.name)
            if not sum(parent.drop_waiting("its place was needed") for parent in own):
                raise
        await asyncio.sleep(_MACHINE_EXIT_S)
        return await start()

    @property
    def _may_branch(self) -> bool:
        return self._can_restore and (self._jail.namespaces or not self._jail.landlock)

    def _parent_of(self, spec: WarmSpec, template: Template) -> MachineParent:
        ahead = 0 if spec.snapshot.captured else self.settings.vm_ahead
        make_child = partial(self.restore, spec, template)
        return MachineParent(spec, template.warmed, template, make_child, ahead)

    async def _resume_unsaved(
        self, resident: AgentResident, guest: Guest, spec: WarmSpec, warmed: Message, life_s: float
    ) -> None:
        """Continue a workspace whose machine could not be saved, as a child of its old process."""
        try:
            async with guest.closing_on_failure():
                guest.tunnel.close("the machine could not be saved")
                await guest.connect()
                guest.reconnect_parent(spec, warmed)
                job = Job.for_workspace(spec.snapshot, resident.limits)
                resident.take_over(await guest.parent.open_workspace(job, life_s, may_branch=True))
        except SandboxFatalError as fault:
            reason = f"its machine failed while it was being branched: {fault}"
            resident.on_death(reason)
            raise Ended(reason) from None
