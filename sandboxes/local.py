"""The `local` rung: a new interpreter for each job, with the limits but no jail."""

from __future__ import annotations

from dataclasses import replace
from time import perf_counter

from .agent.parent import AgentParent
from .forkable import WarmSpec, hash_seed_of
from .guest.system.core_waits import longest_wait_s
from .processes.agents import HostAgents, HostJail
from .protocol import (
    NATIVE,
    Blueprint,
    Channel,
    Job,
    Probe,
    RungSettings,
    Sandbox,
    SandboxFatalError,
    SandboxResult,
    WarmFailed,
)
from .registry import WarmParentRegistry


class LocalSandbox(Sandbox):
    """Starts an interpreter for each job, and keeps no parents."""

    name = "local"

    def __init__(self, settings: RungSettings, registry: WarmParentRegistry) -> None:
        super().__init__(settings, registry)
        self._agents = HostAgents(settings)

    async def probe(self) -> Probe:
        """Run one snippet, to show that the interpreter works."""
        try:
            result = await self.execute(Job(b"print(6 * 7)", Blueprint("probe")), Channel())
        except (SandboxFatalError, WarmFailed) as fault:
            return Probe(False, detail=str(fault), fix="Check --python and TMPDIR.")
        shown = NATIVE | {"HostCallbacks"}
        return Probe(result.stdout == b"42\n", shown, "a plain interpreter, with no jail")

    async def execute(self, job: Job, channel: Channel) -> SandboxResult:
        """Run a job in a new interpreter.

        Setup code runs again, and imports are left to the job.
        """
        snapshot = job.snapshot
        if snapshot.is_pure:
            snapshot = replace(snapshot, parent=None, imports=())
        began = perf_counter()
        first = self._agents.start(HostJail(), hash_seed=hash_seed_of(job), has_workspaces=False)
        spec = WarmSpec("", snapshot)
        life_s = job.limits.timeout_s + longest_wait_s(job.limits.timeout_s) + 60
        parent = await AgentParent.first(spec, first, self.settings.warming, life_s, spare=0)
        warm_ms = (perf_counter() - began) * 1000
        try:
            result = await parent.run(job, channel)
        finally:
            parent.close("its one job is done")
        result.warm_ms = warm_ms
        return result

    async def close(self) -> None:
        await self._agents.close()
