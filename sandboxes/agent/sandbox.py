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

# The capabilities of every rung that runs the guest agent.
AGENT = NATIVE | {"WarmForkFanoutCapability", "HostCallbacks", "Workspaces"}


class AgentSandbox(ForkableSandbox[AgentParent], WorkspaceSandbox):
    """A rung that forks agent parents. A subclass says how a tree of them is started."""

    max_chain = MAX_DEPTH
    # Both are set by the probe.
    _fingerprint = ""
    _may_branch = False

    @abstractmethod
    async def warm_root(self, spec: WarmSpec) -> AgentParent:
        """Start a new tree of processes, and return its first parent."""

    def warm_spec(self, snapshot: Blueprint, hash_seed: str | None = None) -> WarmSpec:
        """Return what identifies this snapshot's parent on this rung."""
        fingerprint = "" if snapshot.captured else self._fingerprint
        return WarmSpec.of(snapshot, self.name, fingerprint, hash_seed)

    async def warm(self, spec: WarmSpec, base: AgentParent | None = None) -> AgentParent:
        """Warm a parent in a child of `base`, or in a new tree if there is none."""
        if base is None:
            return await self.warm_root(spec)
        limits = self.settings.warming
        return await AgentParent.warm(
            spec, base.unsealed_pool, base, limits, self.registry.max_age_s
        )

    async def run_forked(self, parent: AgentParent, job: Job, channel: Channel) -> SandboxResult:
        """Run a job in a fresh child of the parent."""
        return await parent.run(job, channel)

    async def open_workspace(self, job: Job, life_s: float) -> Resident:
        """Open a workspace in a child of the job's parent."""

        async def open_on(parent: AgentParent) -> Resident:
            resident = await parent.open_workspace(job, life_s, self._may_branch)
            if self._may_branch:  # any other workspace takes a child that waits for a run
                parent.expect_another_workspace()
            return resident

        return (await self.with_parent(job, open_on))[0]

    async def freeze(self, resident: Resident, point: Blueprint, life_s: float) -> Lease[Any]:
        """Turn a workspace into the parent of `point`, and register it."""
        assert isinstance(resident, AgentResident)
        link, warmed = await resident.freeze()
        parent = AgentParent(
            self.warm_spec(point),
            link,
            warmed,
            spare=0,
            container_started_at=resident.container_started_at,
        )
        parent.memory_bytes = resident.memory_bytes
        parent.unsealed_pool.order_one()  # its cell is built while the service saves the point
        return self.registry.adopt(self.name, parent.spec.key, self.watched(parent), life_s)
