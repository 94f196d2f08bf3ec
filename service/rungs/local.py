"""The rungs that are installed, and what their probes and live parents put into the graph."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from importlib.metadata import entry_points
from typing import Any

from ...kg import KnowledgeGraph, Routing
from ...sandboxes.forkable import ForkableSandbox, ParentHandle
from ...sandboxes.protocol import Check, Probe, RungSettings, Sandbox, SetupError
from ...sandboxes.registry import Entry, WarmParentRegistry

log = logging.getLogger(__name__)

_DEEPEST_MODULE = 3


class Rungs:
    """This machine's. `cluster.rungs` has the same methods for many."""

    judges_faults = True  # whether a failure to start a run says something of the whole rung
    on_changed: Callable[[dict[str, Probe]], None]  # for probes that no one has asked for

    def __init__(self, settings: RungSettings, registry: WarmParentRegistry) -> None:
        self.registry = registry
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

    def __getitem__(self, name: str) -> Sandbox:
        return self._sandboxes[name]

    @property
    def names(self) -> list[str]:
        return list(self._sandboxes)

    def capable(self, routing: Routing) -> list[Sandbox]:
        """The route's rungs, in order, each to be used for that request alone."""
        return [self[name] for name, _ in routing.chain]

    def confirm(self, rung: Sandbox, node: str | None) -> None:
        """Raises Unfit if this one of `capable` is not so on that node."""

    def glances(self) -> dict[str, Probe]:
        """Of the rungs whose probes are slow."""
        return {name: seen for name in self.names if (seen := self[name].glance())}

    async def probe(self) -> dict[str, Probe]:
        """All the others."""
        slow = self.glances()
        names = [name for name in (*self._sandboxes, *self._broken) if name not in slow]
        return dict(zip(names, await asyncio.gather(*map(self.probe_one, names)), strict=True))

    async def probe_one(self, name: str) -> Probe:
        """A rung whose probe raises or hangs is unavailable."""
        if name in self._broken:
            return self._broken[name]
        try:
            return await asyncio.wait_for(self[name].probe(), self[name].probe_s)
        except TimeoutError:
            return Probe(False, detail=f"Its probe gave no answer in {self[name].probe_s:g} s.")
        except Exception as cause:
            return Probe(False, detail=f"Its probe failed: {cause!r}.")

    async def start_afresh(self) -> dict[str, Probe]:
        """After the interpreter or its packages have changed."""
        probes = await self.probe()
        for entry in self.parents():
            if entry.build:  # a branch point cannot be made again, so it serves on
                self.registry.retire(entry, "the interpreter or its packages changed")
        return probes

    async def reap(self) -> None:
        self.registry.reap()

    async def tend(self) -> None:
        """Every second."""

    def sweeps(self) -> dict[str, Callable[[], Awaitable[list[str]]]]:
        return {name: sandbox.sweep for name, sandbox in self._sandboxes.items()}

    def checks(self) -> list[Check]:
        return [check for sandbox in self._sandboxes.values() for check in sandbox.checks()]

    def turns(self) -> tuple[int, int] | None:
        """How many runs may be awake, and under way, if that is not this machine's to say."""

    def nodes(self) -> dict[str, dict[str, Any]] | None:
        """The status of each, in a cluster."""

    def may_import(self, module: str, rung: str | None = None) -> bool | None:
        """By a rung's own interpreter, or by any rung's. None if there is only the guests'."""
        sandboxes = self._sandboxes.values() if rung is None else [self[rung]]
        own = [each.own_modules for each in sandboxes if each.own_modules is not None]
        return any(module.partition(".")[0] in modules for modules in own) if own else None

    def parents(self) -> list[Entry[ParentHandle]]:
        return [e for e in self.registry.entries() if isinstance(e.value, ParentHandle)]

    def retire(self, snapshots: Collection[str], reason: str) -> None:
        for entry in self.parents():
            if entry.value.spec.snapshot.id in snapshots:
                self.registry.retire(entry, reason)

    def report_to(self, graph: KnowledgeGraph, on_ended: Callable[[str, str], None]) -> None:
        def added(entry: Entry[Any]) -> None:
            if isinstance(entry.value, ParentHandle):
                hold(entry.value, "")
                announce(graph, entry)

        def removed(entry: Entry[Any], reason: str) -> None:
            if isinstance(entry.value, ParentHandle):
                log.info("%s parent %s ended: %s", entry.kind, entry.key, reason)
                graph.parents.ended(entry.key)
                on_ended(entry.kind, reason)
                hold(entry.value, reason)

        def hold(parent: ParentHandle, ending: str) -> None:
            if parent.spec.snapshot.captured:
                graph.tree.set_held(parent.spec.snapshot.id, not ending, ending)

        self.registry.on_added, self.registry.on_removed = added, removed

    async def close(self) -> None:
        await self.registry.drain()
        await asyncio.gather(*(rung.close() for rung in self._sandboxes.values()))


def derives(rung: Sandbox) -> bool:
    """Whether it makes a parent cheaply from another, so that imports are worth a snapshot."""
    return isinstance(rung, ForkableSandbox) and rung.max_chain > 1


def announce(graph: KnowledgeGraph, entry: Entry[ParentHandle]) -> None:
    """One with a hash seed of its own serves only those who ask for that, so it is left out."""
    parent = entry.value
    if parent.spec.hash_seed is None and entry.ended is None:
        snapshot = parent.spec.snapshot
        loaded = public_modules(parent) if snapshot.is_pure else ()
        held = parent.memory_bytes, parent.template_name, parent.node
        graph.parents.started(entry.key, snapshot.id, entry.kind, loaded, *held)


def public_modules(parent: ParentHandle) -> list[str]:
    """Those that code is likely to name, which keeps a parent to a few hundred triples."""
    return [
        name
        for name in parent.modules
        if "._" not in name and name.count(".") < _DEEPEST_MODULE and name.isascii()
    ]
