"""The rungs that are installed on this machine."""

import asyncio
from collections.abc import Awaitable, Callable
from importlib.metadata import entry_points

from ...kg import Routing
from ...sandboxes.protocol import Check, Probe, RungSettings, Sandbox, SetupError
from ...sandboxes.registry import WarmParentRegistry
from .parents import LiveParents
from .protocol import Installed, Rung, Rungs, Turns


class LocalRungs(Rungs):
    """One `Sandbox` for each entry point in the group `warmgraph.rungs`, sharing a registry."""

    counts_failures = True

    def __init__(self, settings: RungSettings, registry: WarmParentRegistry, turns: Turns) -> None:
        self.registry = registry
        self.parents = LiveParents(registry)
        self.listeners = []
        self._turns = turns
        self._sandboxes: dict[str, Sandbox] = {}
        self._broken: dict[str, Probe] = {}
        for point in entry_points(group="warmgraph.rungs"):
            try:
                self._sandboxes[point.name] = point.load()(settings, registry)
            except SetupError:
                raise
            except Exception as cause:
                fix = f"Repair or remove the package that provides {point.value}."
                self._broken[point.name] = Probe(False, detail=repr(cause), fix=fix)

    @property
    def names(self) -> list[str]:
        return list(self._sandboxes)

    def __getitem__(self, name: str) -> Sandbox:
        return self._sandboxes[name]

    def capable(self, routing: Routing) -> list[Rung]:
        return [self[name] for name, _ in routing.chain]

    def glances(self) -> dict[str, Probe]:
        return {name: seen for name in self.names if (seen := self[name].glance())}

    async def probe(self) -> dict[str, Probe]:
        slow = self.glances()
        names = [name for name in (*self._sandboxes, *self._broken) if name not in slow]
        return dict(zip(names, await asyncio.gather(*map(self.probe_one, names)), strict=True))

    async def probe_one(self, name: str) -> Probe:
        if name in self._broken:
            return self._broken[name]
        try:
            return await asyncio.wait_for(self[name].probe(), self[name].probe_s)
        except TimeoutError:
            return Probe(False, detail=f"Its probe gave no answer in {self[name].probe_s:g} s.")
        except Exception as cause:
            return Probe(False, detail=f"Its probe failed: {cause!r}.")

    async def start_afresh(self) -> dict[str, Probe]:
        probes = await self.probe()
        # A branch point cannot be made again, so it serves on.
        reason = "the interpreter or its packages changed"
        self.parents.retire_where(lambda parent: not parent.snapshot.captured, reason)
        return probes

    def may_import(self, module: str, rung: str | None = None) -> bool | None:
        sandboxes = self._sandboxes.values() if rung is None else [self[rung]]
        own = [each.own_modules for each in sandboxes if each.own_modules is not None]
        return any(module.partition(".")[0] in modules for modules in own) if own else None

    def own_distributions(self, rung: str, node: str | None) -> Installed | None:
        pins = self[rung].own_distributions
        return None if pins is None else Installed("image", pins)

    def turns(self) -> Turns:
        return self._turns

    def chores(self) -> list[Callable[[], Awaitable[None]]]:
        return [self.parents.reap]

    def sweeps(self) -> dict[str, Callable[[], Awaitable[list[str]]]]:
        return {name: sandbox.sweep for name, sandbox in self._sandboxes.items()}

    def checks(self) -> list[Check]:
        return [check for sandbox in self._sandboxes.values() for check in sandbox.checks()]

    def check_node(self, routing: Routing, rung: str, node: str | None) -> None:
        """Pass, since the route itself has checked the only machine."""

    def nodes(self) -> None:
        return None

    async def close(self) -> None:
        await self.registry.drain()
        await asyncio.gather(*(rung.close() for rung in self._sandboxes.values()))
