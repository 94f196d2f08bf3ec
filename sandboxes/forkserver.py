"""The `forkserver` rung: `os.fork` of a preloaded interpreter, into the jail."""

from __future__ import annotations

from .agent import facilities
from .agent.parent import AgentParent
from .agent.sandbox import AGENT, AgentSandbox
from .forkable import WarmSpec
from .processes.agents import HostAgents, HostJail
from .processes.probing import jail_checks, strongest_jail
from .protocol import Check, Probe, RungSettings, SandboxFatalError
from .registry import WarmParentRegistry

_NO_JAIL_FIX = (
    'Run on Linux 5.13 or later with Landlock or user namespaces allowed. Policy "light" needs '
    "no jail, with the wasm or monty extra installed. For code that you trust, start the service "
    'with --allow-unconfined and ask for policy "trusted".'
)


class ForkserverSandbox(AgentSandbox):
    """Keeps its parents as processes on this host, in the strongest jail that works."""

    name = "forkserver"

    def __init__(self, settings: RungSettings, registry: WarmParentRegistry) -> None:
        super().__init__(settings, registry)
        self._agents = HostAgents(settings)
        self._jail: HostJail | None = None
        self._failures: dict[str, str] = {}

    async def probe(self) -> Probe:
        """Find the strongest jail that works here, and return what that allows."""
        try:
            jail, working, failures = await strongest_jail(self._agents, self.settings, self._jail)
        except SandboxFatalError as fault:
            return Probe(False, detail=str(fault), fix="Check --python and TMPDIR.")
        self._jail, self._may_branch = jail, jail.lets_workspaces_branch
        self._failures |= failures
        self._fingerprint = (
            f"{self._agents.interpreter.fingerprint()} {jail} {self.settings.mounts}"
        )
        shown = AGENT | working | ({"Branching"} if self._may_branch else set())
        if jail.namespaces or jail.landlock:
            fix = "" if working == facilities.FACILITIES else facilities.FIX
            return Probe(True, shown | {"Confined"}, str(jail), fix)
        why = "; ".join(f"{name}: {reason}" for name, reason in failures.items())
        return Probe(True, shown, f"no jail ({why})", _NO_JAIL_FIX)

    def checks(self) -> list[Check]:
        return jail_checks(self._jail, self._failures, self.settings) if self._jail else []

    async def warm_root(self, spec: WarmSpec) -> AgentParent:
        if self._jail is None:
            raise SandboxFatalError("the forkserver rung has not been probed")
        first = self._agents.start(self._jail, also=spec.snapshot.layer, hash_seed=spec.hash_seed)
        return await AgentParent.first(spec, first, self.settings.warming, self.registry.max_age_s)

    async def sweep(self) -> list[str]:
        return await self._agents.sweep()

    async def close(self) -> None:
        await self._agents.close()
