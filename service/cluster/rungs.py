"""The rungs of all nodes, as the one ladder that the rest of the service knows."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from ...kg import KnowledgeGraph, NodeInfo, Routing
from ...sandboxes.host.interpreter import inspect
from ...sandboxes.protocol import Check, Probe, Sandbox, Unfit
from ..rungs.local import Rungs
from ..settings import Settings
from . import members
from .mirror import Mirror
from .node import Node
from .remote_rung import ForkingSpread, Ground, Spread
from .wire import RungState

log = logging.getLogger(__name__)

_TRY_AGAIN_S, _START_S, _STOP_S = 30, 120, 20
# A node has no use for these, and some are secrets.
_FRONTS_OWN = {"token", "llm_api_key", "llm_url", "helpers", "audit_log", "ontology", "ray"}


class _Failure(NamedTuple):
    node: str
    why: str
    retry_at: float


class ClusterRungs(Rungs):
    judges_faults = False

    def __init__(self, settings: Settings, scratch: Path) -> None:
        self.registry = self._mirror = Mirror()
        self._sandboxes, self._broken = {}, {}  # the front runs no code itself
        self._settings, self._scratch = settings, scratch
        self._nodes: dict[str, Node] = {}  # those that have started, by name
        self._enrolled: dict[str, Node] = {}  # those that are starting too, by Ray's id
        self._failures: dict[str, _Failure] = {}
        self._joining: set[asyncio.Task[None]] = set()
        self._ground: Ground | None = None
        self._is_closing = False

    @classmethod
    async def open(cls, settings: Settings, scratch: Path) -> "ClusterRungs":
        await asyncio.to_thread(members.connect, settings.ray or "")
        return cls(settings, scratch)

    def __getitem__(self, name: str) -> Sandbox:
        return self._across_nodes(name, None)

    @property
    def names(self) -> list[str]:
        return list({name: None for node in self._nodes.values() for name in node.rungs})

    def capable(self, routing: Routing) -> list[Sandbox]:
        return [self._across_nodes(name, routing) for name, _ in routing.chain]

    def confirm(self, rung: Sandbox, node: str | None) -> None:
        assert isinstance(rung, Spread)
        if node in self._nodes and node not in rung.capable_nodes():
            raise Unfit(f"its node {node} lacks what it requires")

    def glances(self) -> dict[str, Probe]:
        """Of the rungs that are up nowhere, and that some node has yet to probe."""
        return {
            name: Probe(True, frozenset().union(*hopes), "on the nodes that have it")
            for name in self.names
            if not self._union(name).available
            if (hopes := [each.hope for each in self._states(name) if each.hope is not None])
        }

    async def probe(self) -> dict[str, Probe]:
        """The first time, it waits for the nodes that are there to start."""
        await self.tend()
        if self._joining and not self._nodes:
            await asyncio.wait(self._joining)
        return self._unions()

    async def probe_one(self, name: str) -> Probe:
        asked = (node.ask("probe", name) for node in self._nodes.values())
        await asyncio.gather(*asked, return_exceptions=True)
        return self._union(name)

    async def start_afresh(self) -> dict[str, Probe]:
        """The front's interpreter runs nothing. Each node follows its own."""
        return self._unions()

    def may_import(self, module: str, rung: str | None = None) -> bool | None:
        states = (each for name in ([rung] if rung else self.names) for each in self._states(name))
        own = [each.own_modules for each in states if each.own_modules is not None]
        return any(module.partition(".")[0] in modules for modules in own) if own else None

    def sweeps(self) -> dict[str, Callable[[], Awaitable[list[str]]]]:
        return {name: partial(node.ask, "sweep") for name, node in self._nodes.items()}

    def turns(self) -> tuple[int, int] | None:
        facts = [node.facts for node in self._nodes.values()]
        return sum(each.most_awake for each in facts), sum(each.most_running for each in facts)

    def nodes(self) -> dict[str, dict[str, Any]] | None:
        return {
            name: {
                "id": node.id,
                "cpus": node.facts.cpus,
                "fingerprint": node.facts.fingerprint,
                "rungs": [rung for rung, state in node.rungs.items() if state.probe.available],
                "running": node.running,
                "workspaces": len(node.residents),
                "parents": len(own := self._mirror.on(node)),
                "memory_bytes": sum(entry.value.memory_bytes for entry in own),
            }
            for name, node in self._nodes.items()
        }

    def checks(self) -> list[Check]:
        """A node's own are given only where they find something amiss."""
        found = [Check("nodes", "ok", f"{len(self._nodes)} nodes are serving.")]
        if not self._nodes:
            fix = "Run `ray start` on one, with the label of --ray-label if that is given."
            found = [Check("nodes", "fail", "No node is serving.", fix)]
        for name, why, _ in self._failures.values():
            fix = "Install this release of warmgraph there, with the same --python and --mount."
            found.append(Check(f"node_{name}", "warn", f"It could not start: {why}", fix))
        ours = inspect(self._settings.python).likeness()
        for name, node in self._nodes.items():
            up = ", ".join(rung for rung, state in node.rungs.items() if state.probe.available)
            if node.facts.fingerprint == ours:
                found.append(Check(f"node_{name}", "ok", f"It has {up or 'no rung'}."))
            else:
                detail = "Its Python or its packages are not the front's, so answers may differ."
                found.append(Check(f"node_{name}", "warn", detail, "Install the same on each."))
            found += [
                Check(f"node_{name}_{check.name}", check.status, check.detail, check.fix)
                for state in node.rungs.values()
                for check in state.checks
                if check.status != "ok"
            ]
        return found

    def report_to(self, graph: KnowledgeGraph, on_ended: Callable[[str, str], None]) -> None:
        release = tuple(inspect(self._settings.python).release)
        self._ground = Ground(graph, self._nodes, self._mirror, release)
        super().report_to(graph, on_ended)
        self._publish()

    async def tend(self) -> None:
        """Follows Ray's list of nodes."""
        key, _, value = (self._settings.ray_label or "").partition("=")
        alive = await asyncio.to_thread(members.alive)
        chosen = {m.id: m for m in alive if not key or m.labels.get(key) == value}
        for id in self._enrolled.keys() - chosen.keys():
            self._enrolled[id].lose("Ray no longer lists it")
        self._failures = {id: each for id, each in self._failures.items() if id in chosen}
        for id in chosen.keys() - self._enrolled.keys():
            if not self._is_closing and not (
                id in self._failures and self._failures[id].retry_at > monotonic()
            ):
                node = Node(chosen[id].name, id, members.RayActor(id), self._scratch)
                self._enrolled[id], node.on_news = node, self._hear
                self._joining.add(task := asyncio.create_task(self._enrol(node)))
                task.add_done_callback(self._joining.discard)
        for node in self._nodes.values():
            self._mirror.tell_what_to_keep(node)

    async def close(self) -> None:
        self._is_closing = True
        for task in self._joining:
            task.cancel()
        stopping = [node.ask("stop") for node in self._enrolled.values()]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*stopping, return_exceptions=True), _STOP_S)
        for node in list(self._enrolled.values()):
            node.lose("the service stopped")
        await self._mirror.drain()
        await asyncio.to_thread(members.disconnect)

    async def _enrol(self, node: Node) -> None:
        try:
            given = self._settings.model_dump(exclude=_FRONTS_OWN, exclude_unset=True)
            await asyncio.wait_for(node.start(given), _START_S)
        except Exception as cause:  # of any kind, if it has another release
            why = str(cause) or f"it gave no answer in {_START_S} s"
            if node.id not in self._failures:
                log.error("node %s could not start: %s", node.name, why)
            self._failures[node.id] = _Failure(node.name, why, monotonic() + _TRY_AGAIN_S)
            return node.lose(why)
        if not node.lost:
            log.info("node %s has joined, with %d cores", node.name, node.facts.cpus)
            self._failures.pop(node.id, None)
            self._nodes[node.name] = node
            self._publish()

    def _hear(self, node: Node, kind: str, *facts: Any) -> None:
        if kind == "lost":
            del self._enrolled[node.id]
        if self._nodes.get(node.name) is not node:
            return
        match kind, facts:
            case "added", [parent]:
                self._mirror.remove(node, "it was replaced before the maximum age", parent.key)
                self._mirror.add(node, parent)
            case "removed", [key, reason]:
                self._mirror.remove(node, reason, key)
            case "changed", _:
                self._publish()
            case "lost", _:
                reason = self._nodes.pop(node.name).lost or ""
                if not self._is_closing:
                    log.error("a node has left: %s", reason)
                self._publish()
                self._mirror.remove(node, reason)
                for resident in list(node.residents.values()):
                    resident.hear(0, 0, reason)

    def _publish(self) -> None:
        nodes = list(self._nodes.values())
        self._mirror.capacity = sum(node.facts.most_parents for node in nodes)
        self._mirror.memory_bytes = sum(node.facts.memory_bytes for node in nodes)
        if self._ground and not self._is_closing:
            self._ground.failed_to_spread.clear()
            self._ground.graph.routes.set_nodes(map(_info, nodes))
            self.on_changed(self._unions())

    def _across_nodes(self, name: str, routing: Routing | None) -> Spread:
        assert self._ground
        if max_chain := max((each.max_chain for each in self._states(name)), default=0):
            return ForkingSpread(name, self._ground, routing, max_chain)
        return Spread(name, self._ground, routing)

    def _states(self, rung: str) -> list[RungState]:
        return [node.rungs[rung] for node in self._nodes.values() if rung in node.rungs]

    def _unions(self) -> dict[str, Probe]:
        named = self._ground.graph.ontology.rungs if self._ground else ()
        slow = self.glances()
        return {name: self._union(name) for name in {*self.names, *named} if name not in slow}

    def _union(self, rung: str) -> Probe:
        """What some node offers. Whether one node offers all of it is for place.rq to say."""
        probes = [each.probe for each in self._states(rung)]
        if not (up := [probe for probe in probes if probe.available]):
            fix = "Run `warmgraph doctor`, which says what each node lacks."
            return probes[0] if probes else Probe(False, detail="No node has it.", fix=fix)
        best = max(up, key=lambda probe: len(probe.shown))
        shown = frozenset().union(*(probe.shown for probe in up))
        detail = f"{best.detail.rstrip('.')}; on {len(up)} of {len(self._nodes)} nodes"
        return Probe(True, shown, detail, best.fix, best.modules)


def _info(node: Node) -> NodeInfo:
    shown = {name: each.probe.shown for name, each in node.rungs.items() if each.probe.available}
    return NodeInfo(node.name, node.facts.fingerprint, node.facts.cpus, shown)
