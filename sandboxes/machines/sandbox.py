"""A rung on which every run and every workspace has a virtual machine of its own."""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from ..agent import trial
from ..agent.resident import AgentResident
from ..agent.sandbox import AGENT
from ..forkable import ForkableSandbox, WarmSpec
from ..guest.system import procfs
from ..guest.system.frames import Message
from ..jail.plan import MAX_DEPTH
from ..protocol import Blueprint, Channel, Job, NoRoom, SandboxFatalError, SandboxResult
from ..registry import Lease
from ..workspaces import Declined, Ended, Resident, WorkspaceSandbox
from .guest import Guest, Jail
from .machine import Machine, Template
from .parent import MachineParent

# All that a probe can show here.
MOST = AGENT | {"Confined", "Branching", "SeparateKernel", "HardwareIsolation"}
EMPTY = Blueprint("probe")
_TO_END_S = 1

T = TypeVar("T")


class MachineSandbox(ForkableSandbox[MachineParent], WorkspaceSandbox):
    max_chain = MAX_DEPTH - 1
    # These are set by the probe.
    _fingerprint = ""
    _jail = Jail(namespaces=False, landlock=False)
    _restores = True
    _origin: tuple[WarmSpec, Template] | None = None  # an empty one, which saves a root its boot

    _has_restored = False

    @abstractmethod
    async def boot(self) -> Machine:
        """One with the porter waiting, and nothing else of ours."""

    async def stored(self, spec: WarmSpec, base: Template | None) -> Template | None:
        """One that was saved earlier, by any service."""
        return None

    def warm_spec(self, snapshot: Blueprint, hash_seed: str | None = None) -> WarmSpec:
        fingerprint = "" if snapshot.captured else f"{self._fingerprint} {self._jail!r}"
        return WarmSpec.of(snapshot, self.name, fingerprint, hash_seed)

    async def warm(self, spec: WarmSpec, base: MachineParent | None = None) -> MachineParent:
        if not self._restores:
            guest = await self.booted(spec)
            boot, warmed = partial(self.booted, spec), guest.parent.warmed
            return MachineParent(spec, warmed, None, boot, max(self._ahead, 1), first=guest)
        if base and base.template:
            source = base.spec, base.template
        else:
            source = None if spec.snapshot.layer or spec.hash_seed else self._origin
        return self._parent_of(spec, await self._making_room(partial(self.template, spec, source)))

    async def run_forked(self, parent: MachineParent, job: Job, channel: Channel) -> SandboxResult:
        guest = await self._making_room(parent.take)
        try:
            async with guest.explaining():
                return await guest.parent.run(job, channel)
        finally:
            guest.close("its run is over")
            parent.top_up()

    async def open_workspace(self, job: Job, life_s: float) -> Resident:
        async def lodge(parent: MachineParent) -> Resident:
            guest = await self._making_room(parent.take)
            parent.top_up()
            async with guest.closing_on_failure():
                resident = await guest.parent.lodge(job, life_s, self._may_branch)
            resident.housing, resident.container_started_at = guest, guest.machine.born
            return resident

        return (await self.with_parent(job, lodge))[0]

    async def freeze(self, resident: Resident, point: Blueprint, life_s: float) -> Lease[Any]:
        assert isinstance(resident, AgentResident) and isinstance(resident.housing, Guest)
        guest, spec = resident.housing, self.warm_spec(point)
        link, warmed = await resident.freeze()
        try:
            template = await guest.save(spec, warmed)
        except SandboxFatalError as fault:
            await self._thaw(resident, guest, spec, warmed, life_s)
            raise Declined(f"its machine could not be saved: {fault}. Try again") from None
        finally:
            link.close()
        guest.close("it has been saved")
        parent = self._parent_of(spec, template)
        return self.registry.adopt(self.name, spec.key, parent, life_s)

    async def examine(self, guest: Guest) -> set[str]:
        """What a child of this machine shows. It is used up."""
        try:
            async with guest.explaining():
                boot_id = (await guest.tunnel.ask({"op": "facts"})).get("boot_id")
                managed = await trial.escapes(guest.parent, attempting=self._jail.confines)
        finally:
            guest.close("the probe is over")
        # Under Landlock alone a child is the machine's root, with no capability left.
        is_confined = self._jail.confines and not set(managed) - {trial.AS_ROOT}
        shown = {*AGENT, *["Confined"] * is_confined, *["Branching"] * self._may_branch}
        return shown | ({"SeparateKernel"} if boot_id and boot_id != procfs.boot_id() else set())

    async def template(self, spec: WarmSpec, source: tuple[WarmSpec, Template] | None) -> Template:
        base = source and source[1]
        if found := await self.stored(spec, base):
            return found
        guest = await (self.child_of(*source, to_change=True) if source else self.booted(spec))
        try:
            async with guest.explaining():
                if source:
                    await guest.derive(self.importable(spec))
                return await guest.save(spec, guest.parent.warmed, base)
        finally:
            guest.close("it has been saved")

    async def booted(self, spec: WarmSpec) -> Guest:
        self.refuse_foreign_packages(spec)
        guest = await self.connected(self.boot)
        async with guest.closing_on_failure():
            await guest.launch(self.importable(spec), self._jail)
            await guest.take_identity()
        return guest

    async def child_of(self, spec: WarmSpec, template: Template, to_change: bool = False) -> Guest:
        guest = await self.connected(partial(template.restore, to_change))
        async with guest.closing_on_failure():
            await guest.take_identity()
            guest.find_parent(spec, template.warmed, spare=0)
            if not to_change:
                guest.parent.fork_one_ahead()
        self._has_restored = True
        return guest

    async def connected(self, start: Callable[[], Awaitable[Machine]]) -> Guest:
        guest = Guest(await start(), self.settings, self.registry)
        async with guest.closing_on_failure():
            await guest.connect()
        return guest

    async def _making_room(self, start: Callable[[], Awaitable[T]]) -> T:
        """Children that only wait give way to one that is needed now."""
        try:
            return await start()
        except NoRoom:
            own = (each.value for each in self.registry.entries() if each.kind == self.name)
            if not sum(parent.drop_waiting("its place was needed") for parent in own):
                raise
        await asyncio.sleep(_TO_END_S)
        return await start()

    @property
    def _may_branch(self) -> bool:
        return self._restores and (self._jail.namespaces or not self._jail.landlock)

    @property
    def _ahead(self) -> int:
        return self.settings.vm_ahead

    def _parent_of(self, spec: WarmSpec, template: Template) -> MachineParent:
        ahead = 0 if spec.snapshot.captured else self._ahead
        make_child = partial(self.child_of, spec, template)
        return MachineParent(spec, template.warmed, template, make_child, ahead)

    async def _thaw(
        self, resident: AgentResident, guest: Guest, spec: WarmSpec, warmed: Message, life_s: float
    ) -> None:
        """The workspace goes on in the same machine, as a child of the process that it was."""
        try:
            async with guest.closing_on_failure():
                guest.tunnel.close("the machine could not be saved")
                await guest.connect()
                guest.find_parent(spec, warmed, spare=0)
                job = Job(b"", spec.snapshot, limits=resident.limits)
                resident.go_on_as(await guest.parent.lodge(job, life_s, may_branch=True))
        except SandboxFatalError as fault:
            resident.on_death(reason := f"its machine failed while it was being branched: {fault}")
            raise Ended(reason) from None
