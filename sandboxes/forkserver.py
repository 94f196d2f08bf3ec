"""The `forkserver` rung: `os.fork` of a preloaded interpreter, into the jail."""

from __future__ import annotations

from typing import Any

from .agent.parent import AgentParent
from .agent.resident import AgentResident
from .forkable import ForkableSandbox, WarmSpec
from .host.probing import strongest_jail
from .host.trees import Jail, Trees
from .jail.plan import MAX_BRANCH_DEPTH, MAX_DEPTH
from .protocol import (
    NATIVE,
    Blueprint,
    Channel,
    Job,
    Probe,
    RungSettings,
    SandboxFatalError,
    SandboxResult,
)
from .registry import Lease, WarmParentRegistry
from .workspaces import Declined, Resident, WorkspaceSandbox

_ALWAYS = NATIVE | {"WarmForkFanoutCapability", "HostCallbacks", "Workspaces"}
_NO_JAIL_FIX = (
    'Run on Linux 5.13 or later with Landlock or user namespaces allowed. Policy "light" needs '
    "no jail, with the wasm or monty extra installed. For code that you trust, start the service "
    'with --allow-unconfined and ask for policy "trusted".'
)


class ForkserverSandbox(ForkableSandbox[AgentParent], WorkspaceSandbox):
    name = "forkserver"
    max_chain = MAX_DEPTH

    def __init__(self, settings: RungSettings, registry: WarmParentRegistry) -> None:
        super().__init__(settings, registry)
        self._trees = Trees(settings)
        self._jail: Jail | None = None
        self._fingerprint = ""

    async def probe(self) -> Probe:
        try:
            jail, failures = await strongest_jail(self._trees, self.settings, self._jail)
        except SandboxFatalError as fault:
            return Probe(False, detail=str(fault), fix="Check --python and TMPDIR.")
        self._jail = jail
        self._fingerprint = f"{self._trees.interpreter.fingerprint()} {jail} {self.settings.mounts}"
        shown = _ALWAYS | ({"Branching"} if jail.lets_workspaces_branch else set())
        if jail.namespaces or jail.landlock:
            return Probe(True, shown | {"Confined"}, str(jail))
        return Probe(True, shown, f"no jail ({'; '.join(failures)})", _NO_JAIL_FIX)

    def warm_spec(self, snapshot: Blueprint, hash_seed: str | None = None) -> WarmSpec:
        fingerprint = "" if snapshot.captured else self._fingerprint
        return WarmSpec.of(snapshot, self.name, fingerprint, hash_seed)

    async def warm(self, spec: WarmSpec, base: AgentParent | None = None) -> AgentParent:
        if self._jail is None:
            raise SandboxFatalError("the forkserver rung has not been probed")
        limits, max_age_s = self.settings.warming, self.registry.max_age_s
        if base:
            return await AgentParent.warm(spec, base.heirs, base, limits, max_age_s)
        first = self._trees.start(self._jail, also=spec.snapshot.layer, hash_seed=spec.hash_seed)
        try:
            return await AgentParent.warm(spec, first, None, limits, max_age_s)
        finally:
            first.close("the warm-up is over")

    async def run_forked(self, parent: AgentParent, job: Job, channel: Channel) -> SandboxResult:
        return await parent.run(job, channel)

    async def open_workspace(self, job: Job, life_s: float) -> Resident:
        resident, _ = await self.with_parent(job, lambda p: p.lodge(job, life_s, self._may_branch))
        return resident

    async def freeze(self, resident: Resident, point: Blueprint, life_s: float) -> Lease[Any]:
        assert isinstance(resident, AgentResident)
        if resident.depth >= MAX_BRANCH_DEPTH:
            raise Declined(
                f"it lies {resident.depth} snapshots and branch points deep, and the limit is "
                f"{MAX_BRANCH_DEPTH}, since namespaces nest only 32 deep. Branch an earlier point"
            )
        link, warmed = await resident.freeze()
        parent = AgentParent(self.warm_spec(point), link, warmed, spare=0)
        parent.memory_bytes = resident.memory_bytes
        return self.registry.adopt(self.name, parent.spec.key, self.watched(parent), life_s)

    @property
    def _may_branch(self) -> bool:
        return self._jail is not None and self._jail.lets_workspaces_branch

    async def close(self) -> None:
        await self._trees.close()
