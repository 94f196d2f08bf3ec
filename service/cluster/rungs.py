"""The rungs of all nodes, which the rest of the service sees as one set."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from ...kg import KnowledgeGraph, NodeInfo, Routing
from ...sandboxes.egress.access import Gatekeeper
from ...sandboxes.host.interpreter import inspect
from ...sandboxes.protocol import Check, Probe, Unfit
from ...sandboxes.registry import WarmParentRegistry
from ..rungs.parents import LiveParents
from ..rungs.protocol import Installed, Rung, Rungs, Turns
from ..settings import Settings
from . import members
from .node import Node
from .remote_parents import RemoteParents
from .remote_rung import ClusterState, RemoteRung
from .wire import RungState

log = logging.getLogger(__name__)

_TRY_AGAIN_S = 30
_START_S = 120
_STOP_S = 20
# A node has no use for these, and some are secrets.
_FRONT_ONLY_SETTINGS = {
    "token",
    "llm_api_key",
    "llm_url",
    "helpers",
    "audit_log",
    "ontology",
    "ray",
}


class _FailedStart(NamedTuple):
    node: str
    why: str
    retry_at: float


class ClusterRungs(Rungs):
    """Follows Ray's nodes, and offers each rung that any of them has."""

    counts_failures = False

    def __init__(self, settings: Settings, scratch: Path, graph: KnowledgeGraph) -> None:
        self.registry = WarmParentRegistry(0, 0)  # until nodes join: it has the room of them all
        self.parents = LiveParents(self.registry)
        self.listeners = []
        self._remote = RemoteParents(self.registry)
        self._settings, self._scratch = settings, scratch
        self._nodes: dict[str, Node] = {}  # those that have started, by name
        self._known: dict[str, Node] = {}  # those that are starting too, by Ray's id
        self._failures: dict[str, _FailedStart] = {}
        self._joining: set[asyncio.Task[None]] = set()
        release = tuple(inspect(settings.python).release)
        self._cluster = ClusterState(graph, self._nodes, self._remote, release)
        self._gatekeeper: Gatekeeper | None = None
        self._is_closing = False

    @classmethod
    async def open(cls, settings: Settings, scratch: Path, graph: KnowledgeGraph) -> "ClusterRungs":
        """Join the Ray cluster. Raises SetupError."""
        await asyncio.to_thread(members.connect, settings.ray or "")
        return cls(settings, scratch, graph)

    def __getitem__(self, name: str) -> Rung:
        return self._across_nodes(name, None)

    @property
    def names(self) -> list[str]:
        return list({name: None for node in self._nodes.values() for name in node.rungs})

    def capable(self, routing: Routing) -> list[Rung]:
        return [self._across_nodes(name, routing) for name, _ in routing.chain]

    def check_node(self, routing: Routing, rung: str, node: str | None) -> None:
        if node in self._nodes and node not in self._cluster.graph.routes.place(routing, rung, ""):
            raise Unfit(f"its node {node} lacks what it requires")

    def use_gatekeeper(self, gatekeeper: Gatekeeper) -> list[Callable[[], None]]:
        self._gatekeeper = gatekeeper
        return [self._judge_again]

    def _judge_again(self) -> None:
        for node in self._nodes.values():
            node.tell("judge_again")

    def glances(self) -> dict[str, Probe]:
        """Return the most that a probe could show, of each rung that is up on no node yet."""
        found = {}
        for name in self.names:
            of_nodes = (each.possible_capabilities for each in self._states(name))
            possible = [each for each in of_nodes if each is not None]
            if possible and not self._union(name).available:
                found[name] = Probe(True, frozenset().union(*possible), "on the nodes that have it")
        return found

    async def probe(self) -> dict[str, Probe]:
        """Return each rung's probe over all nodes, after waiting for the first nodes to start."""
        await self._follow_nodes()
        if self._joining and not self._nodes:
            await asyncio.wait(self._joining)
        return self._unions()

    async def probe_one(self, name: str) -> Probe:
        asked = (node.ask("probe", name) for node in self._nodes.values())
        await asyncio.gather(*asked, return_exceptions=True)
        return self._union(name)

    async def start_afresh(self) -> dict[str, Probe]:
        """Return the probes as they are, since each node follows its own interpreter."""
        return self._unions()

    def may_import(self, module: str, rung: str | None = None) -> bool | None:
        states = (each for name in ([rung] if rung else self.names) for each in self._states(name))
        own = [each.own_modules for each in states if each.own_modules is not None]
        return any(module.partition(".")[0] in modules for modules in own) if own else None

    def own_distributions(self, rung: str, node: str | None) -> Installed | None:
        host = self._nodes.get(node or "")
        states = [host.rungs[rung]] if host and rung in host.rungs else self._states(rung)
        if states and states[0].own_distributions is not None:
            return Installed("image", states[0].own_distributions)
        return Installed("interpreter", host.facts.distributions) if host else None

    def sweeps(self) -> dict[str, Callable[[], Awaitable[list[str]]]]:
        return {name: partial(node.ask, "sweep") for name, node in self._nodes.items()}

    def turns(self) -> Turns:
        """Return the sum over the nodes. With none, a request still needs a turn to be told so."""
        facts = [node.facts for node in self._nodes.values()]
        most_busy = sum(each.most_busy for each in facts)
        most_running = sum(each.most_running for each in facts)
        return Turns(max(most_busy, 1), max(most_running, 1))

    def nodes(self) -> dict[str, dict[str, Any]] | None:
        return {
            name: {
                "id": node.id,
                "cpus": node.facts.cpus,
                "fingerprint": node.facts.fingerprint,
                "rungs": node.available_rungs(),
                "running": node.running,
                "workspaces": len(node.residents),
                "parents": len(own := self._remote.on(node)),
                "memory_bytes": sum(entry.value.memory_bytes for entry in own),
            }
            for name, node in self._nodes.items()
        }

    def checks(self) -> list[Check]:
        """Return a line for each node, and those of the nodes' own lines that are not ok."""
        found = [Check("nodes", "ok", f"{len(self._nodes)} nodes are serving.")]
        if not self._nodes:
            fix = "Run `ray start` on one, with the label of --ray-label if that is given."
            found = [Check("nodes", "fail", "No node is serving.", fix)]
        for name, why, _ in self._failures.values():
            fix = "Install this release of warmgraph there, with the same --python and --mount."
            found.append(Check(f"node_{name}", "warn", f"It could not start: {why}", fix))
        ours = inspect(self._settings.python).likeness()
        for name, node in self._nodes.items():
            up = ", ".join(node.available_rungs())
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

    def chores(self) -> list[Callable[[], Awaitable[None]]]:
        return [self.parents.reap, self._follow_nodes]

    async def _follow_nodes(self) -> None:
        """Start an actor on each node that Ray lists, and drop those that it no longer does."""
        key, _, value = (self._settings.ray_label or "").partition("=")
        alive = await asyncio.to_thread(members.alive)
        chosen = {m.id: m for m in alive if not key or m.labels.get(key) == value}
        for id in self._known.keys() - chosen.keys():
            self._known[id].lose("Ray no longer lists it")
        self._failures = {id: each for id, each in self._failures.items() if id in chosen}
        for id in chosen.keys() - self._known.keys():
            is_due = id not in self._failures or self._failures[id].retry_at <= monotonic()
            if is_due and not self._is_closing:
                node = Node(
                    chosen[id].name, id, members.RayActor(id), self._scratch, self._handle_event
                )
                self._known[id] = node
                self._joining.add(task := asyncio.create_task(self._start_node(node)))
                task.add_done_callback(self._joining.discard)
        for node in self._nodes.values():
            self._remote.tell_what_to_keep(node)

    async def close(self) -> None:
        self._is_closing = True
        for task in self._joining:
            task.cancel()
        stopping = [node.ask("stop") for node in self._known.values()]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*stopping, return_exceptions=True), _STOP_S)
        for node in list(self._known.values()):
            node.lose("the service stopped")
        await self.registry.drain()
        await asyncio.to_thread(members.disconnect)

    async def _start_node(self, node: Node) -> None:
        """Start a node's actor, and add the node or note why it failed."""
        try:
            given = self._settings.model_dump(exclude=_FRONT_ONLY_SETTINGS, exclude_unset=True)
            await asyncio.wait_for(node.start(given), _START_S)
        except Exception as cause:  # of any kind, if it has another release
            why = str(cause) or f"it gave no answer in {_START_S} s"
            if node.id not in self._failures:
                log.error("node %s could not start: %s", node.name, why)
            self._failures[node.id] = _FailedStart(node.name, why, monotonic() + _TRY_AGAIN_S)
            return node.lose(why)
        if not node.lost:
            log.info("node %s has joined, with %d cores", node.name, node.facts.cpus)
            self._failures.pop(node.id, None)
            self._nodes[node.name] = node
            self._publish()

    def _handle_event(self, node: Node, kind: str, *facts: Any) -> None:
        """Take in an event of a node's parents or rungs, or its loss."""
        if kind == "lost":
            del self._known[node.id]
        if self._nodes.get(node.name) is not node:
            return
        match kind, facts:
            case "added", [parent]:
                self._remote.remove(node, "it was replaced before the maximum age", parent.key)
                self._remote.add(node, parent)
            case "removed", [key, reason]:
                self._remote.remove(node, reason, key)
            case "judge", [question, *arguments] if self._gatekeeper:
                node.answer_with(question, self._gatekeeper.judge(*arguments))
            case "note", [question, *arguments] if self._gatekeeper:
                node.answer_with(question, self._gatekeeper.note(*arguments))
            case "changed", _:
                self._publish()
            case "lost", _:
                reason = self._nodes.pop(node.name).lost or ""
                if not self._is_closing:
                    log.error("a node has left: %s", reason)
                self._publish()
                self._remote.remove(node, reason)
                for resident in list(node.residents.values()):
                    resident.handle_event(0, 0, reason)

    def _publish(self) -> None:
        """Tell the registry, the graph and the listeners of a change in the nodes."""
        nodes = list(self._nodes.values())
        self.registry.resize(
            capacity=sum(node.facts.most_parents for node in nodes),
            memory_bytes=sum(node.facts.memory_bytes for node in nodes),
        )
        if not self._is_closing:
            self._cluster.failed_to_spread.clear()
            self._cluster.graph.routes.set_nodes(map(_info, nodes))
            for listener in self.listeners:
                listener(self._unions())

    def _across_nodes(self, name: str, routing: Routing | None) -> RemoteRung:
        max_chain = max((each.max_chain for each in self._states(name)), default=0)
        return RemoteRung(name, self._cluster, routing, max_chain)

    def _states(self, rung: str) -> list[RungState]:
        return [node.rungs[rung] for node in self._nodes.values() if rung in node.rungs]

    def _unions(self) -> dict[str, Probe]:
        named = self._cluster.graph.ontology.rungs
        slow = self.glances()
        return {name: self._union(name) for name in {*self.names, *named} if name not in slow}

    def _union(self, rung: str) -> Probe:
        """Return a probe of all that any node offers of a rung.

        Whether one node offers all that a request needs is for place.rq to say.
        """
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
