"""A rung whose parents are the guest agent, on this host's kernel."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

from ..forkable import ForkableSandbox, WarmSpec
from ..jail.plan import MAX_DEPTH
from ..protocol import NATIVE, Blueprint, Channel, Job, SandboxResult
from ..registry import Lease
from ..workspaces import Resident, WorkspaceSandbox
from .parent import AgentParent
from .resident import AgentResident

# What the agent does wherever it runs.
AGENT = NATIVE | {"WarmForkFanoutCapability", "HostCallbacks", "Workspaces"}


class AgentSandbox(ForkableSandbox[AgentParent], WorkspaceSandbox):
    max_chain = MAX_DEPTH
    # Both are set by the probe.
    _fingerprint = ""
    _may_branch = False

    @abstractmethod
    async def warm_root(self, spec: WarmSpec) -> AgentParent:
        """The first parent of a new tree of processes."""

    def warm_spec(self, snapshot: Blueprint, hash_seed: str | None = None) -> WarmSpec:
        fingerprint = "" if snapshot.captured else self._fingerprint
        return WarmSpec.of(snapshot, self.name, fingerprint, hash_seed)

    async def warm(self, spec: WarmSpec, base: AgentParent | None = None) -> AgentParent:
        if base is None:
            return await self.warm_root(spec)
        limits, max_age_s = self.settings.warming, self.registry.max_age_s
        return await AgentParent.warm(spec, base.heirs, base, limits, max_age_s)

    async def run_forked(self, parent: AgentParent, job: Job, channel: Channel) -> SandboxResult:
        return await parent.run(job, channel)

    async def open_workspace(self, job: Job, life_s: float) -> Resident:
        async def lodge(parent: AgentParent) -> Resident:
            resident = await parent.lodge(job, life_s, self._may_branch)
            resident.container_started_at = parent.container_started_at
            return resident

        return (await self.with_parent(job, lodge))[0]

    async def freeze(self, resident: Resident, point: Blueprint, life_s: float) -> Lease[Any]:
        assert isinstance(resident, AgentResident)
        link, warmed = await resident.freeze()
        parent = AgentParent(self.warm_spec(point), link, warmed, spare=0)
        parent.memory_bytes = resident.memory_bytes
        return self.registry.adopt(self.name, parent.spec.key, self.watched(parent), life_s)
