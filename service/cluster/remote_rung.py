"""One rung on many nodes, for one request: place.rq says which may serve, and load decides."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, TypeVar

from ...kg import KnowledgeGraph, Routing
from ...sandboxes.forkable import ForkableSandbox, ParentHandle, WarmSpec, hash_seed_of
from ...sandboxes.protocol import (
    Blueprint,
    Channel,
    Job,
    JobRefused,
    NoRoom,
    NoSpace,
    NotStarted,
    Probe,
    Sandbox,
    SandboxResult,
    Unfit,
)
from ...sandboxes.registry import Lease
from ...sandboxes.workspaces import Resident, WorkspaceSandbox
from . import transfers, wire
from .mirror import Mirror, RemoteParent
from .node import Node
from .resident import RemoteResident

T = TypeVar("T")

_LOOK_AGAIN_S = 0.01


@dataclass
class Ground:
    """What every request's placement shares."""

    graph: KnowledgeGraph
    nodes: Mapping[str, Node]
    mirror: Mirror
    release: tuple[int, ...]  # of the Python for which the front installs packages
    spreading: set[tuple[str, str, str]] = field(default_factory=set)
    failed_to_spread: set[tuple[str, str, str]] = field(default_factory=set)


class Spread(Sandbox, WorkspaceSandbox):
    """With no `routing` it can only warm the operator's own snapshots, and does on every node."""

    forks = False

    def __init__(self, name: str, ground: Ground, routing: Routing | None) -> None:
        vars(self)["name"] = name
        self._ground, self._routing = ground, routing
        # For a long build. Otherwise the next rung is tried.
        self._may_wait = routing is None or routing.chain[-1][0] == name
        self._failed: dict[str, Exception] = {}

    async def probe(self) -> Probe:
        raise NotImplementedError("each node probes its own")

    async def execute(self, job: Job, channel: Channel) -> SandboxResult:
        sent, waited_s = wire.pack_job(job, transfers.as_sent(job.snapshot)), 0.0
        seed = hash_seed_of(job)

        async def on(node: Node, key: str | None) -> SandboxResult:
            nonlocal waited_s
            # Apart from the run, which can then still move if the node is lost meanwhile.
            lease = key and not seed and self._ground.mirror.lend(self.name, key)
            if self.forks and not lease:
                began = perf_counter()
                node.running += 1  # or every run that is waiting would choose it too
                try:
                    lease = await self._warm_on(node, job.snapshot, seed)
                finally:
                    node.running -= 1
                waited_s += (perf_counter() - began) * lease.waited
            with lease or nullcontext():
                return await node.run(channel, "execute", self.name, sent)

        result = await self._somewhere(job.snapshot, on, channel)
        result.warm_ms += waited_s * 1000
        return result

    async def open_workspace(self, job: Job, life_s: float) -> Resident:
        sent = wire.pack_job(job, transfers.as_sent(job.snapshot))

        async def on(node: Node, _: str | None) -> Resident:
            async def open_there() -> Resident:
                return RemoteResident(node, *await node.ask("open", self.name, sent, life_s))

            opening = node.in_background(open_there())
            try:
                return await asyncio.shield(opening)
            except asyncio.CancelledError:
                opening.add_done_callback(_close_unwanted)
                raise

        return await self._somewhere(job.snapshot, on)

    async def freeze(self, resident: Resident, point: Blueprint, life_s: float) -> Lease[Any]:
        assert isinstance(resident, RemoteResident)
        resident.is_freezing = True
        try:
            facts = await resident.ask("freeze", self.name, transfers.as_sent(point), life_s)
        except Exception:
            resident.is_freezing = False
            if resident.ended:
                resident.on_death(resident.ended)
            raise
        return self._ground.mirror.lend_or_add(resident.host, facts)

    def capable_nodes(self, snapshot: str = "") -> dict[str, str | None]:
        """place.rq: each node's name, with the key of its parent of the snapshot if it has one."""
        assert self._routing, "a caller's code goes nowhere without a route"
        return self._ground.graph.routes.place(self._routing, self.name, snapshot)

    async def _somewhere(
        self,
        snapshot: Blueprint,
        attempt: Callable[[Node, str | None], Awaitable[T]],
        run: Channel | None = None,
    ) -> T:
        """A node that fails before anything has run is left out, and the next is tried."""
        while True:
            node, key = self._choose(snapshot)
            if run and node.is_full:
                run.sleeping(True)  # so that its turn goes to one that another node can take
                no_use = self._with_room()  # since all that could take it are full
                while self._with_room() <= no_use and not node.lost:
                    await asyncio.sleep(_LOOK_AGAIN_S)
                run.sleeping(False)
                continue
            try:
                return await attempt(node, key)
            except NotStarted as fault:
                self._failed[node.name] = fault

    def _with_room(self) -> set[str]:
        return {name for name, node in self._ground.nodes.items() if not node.is_full}

    def _choose(self, snapshot: Blueprint) -> tuple[Node, str | None]:
        nodes, keys = self._ground.nodes, self.capable_nodes(snapshot.id)
        if snapshot.captured:  # a branch point cannot be made again, so it is there or nowhere
            holders = (e.value for e in self._ground.mirror.entries())
            homes = {p.node: p.spec.key for p in holders if _is_of(p, snapshot)}
            keys = {name: key for name, key in homes.items() if name in keys}
        able = [nodes[name] for name in keys if name not in self._failed]
        if snapshot.layer:
            able = [node for node in able if node.facts.release == self._ground.release]
        if not able:
            raise self._nowhere(snapshot)
        best = min(able, key=lambda node: (node.is_full, not keys[node.name], node.load))
        if keys[best.name] and best.load >= 1:
            self._rebuild_elsewhere(
                snapshot, [node for node in able if not keys[node.name]], best.load
            )
        return best, keys[best.name]

    def _rebuild_elsewhere(self, snapshot: Blueprint, cold: list[Node], load: float) -> None:
        """It is hot: every core that has it is busy. So it is rebuilt on a node with less to do."""
        ground = self._ground
        known = ground.spreading | ground.failed_to_spread
        cold = [node for node in cold if (node.name, self.name, snapshot.id) not in known]
        if not (node := min(cold, key=lambda each: each.load, default=None)) or node.load >= load:
            return
        ground.spreading.add(which := (node.name, self.name, snapshot.id))

        async def rebuild() -> None:
            try:
                with (lease := await self._warm_on(node, snapshot, None)):
                    if ground.graph.snapshot(snapshot.id).state != "ready":
                        ground.mirror.retire(lease.entry, "its snapshot was revoked")
            except Exception:
                ground.failed_to_spread.add(which)
            finally:
                ground.spreading.discard(which)

        node.in_background(rebuild())

    async def _warm_on(
        self, node: Node, snapshot: Blueprint, hash_seed: str | None
    ) -> Lease[RemoteParent]:
        seed = None if snapshot.captured else hash_seed
        sent = transfers.as_sent(snapshot)
        facts, waited = await node.ask("prepare", self.name, sent, seed, self._may_wait)
        lease = self._ground.mirror.lend_or_add(node, facts)
        lease.waited = waited
        return lease

    def _nowhere(self, snapshot: Blueprint) -> Exception:
        if self._failed:
            message = "; ".join(f"{name}: {why}" for name, why in self._failed.items())
            first, *others = self._failed.values()
            if any(type(other) is not type(first) for other in others):
                return NotStarted(message)
            if isinstance(first, NoRoom):
                return NoRoom(message, first.fix)
            return NoSpace(message) if isinstance(first, NoSpace) else NotStarted(message)
        if snapshot.captured:
            detail = f"No node that may serve this request has branch point {snapshot.id}."
            return JobRefused("snapshot_gone", detail, "Branch a workspace again.")
        if not self._ground.nodes:
            return NotStarted("the cluster has no node")
        lack = ", and the Python that its packages are for" * bool(snapshot.layer)
        return Unfit(f"no one node has all that it requires of {self.name}{lack}")


class ForkingSpread(Spread, ForkableSandbox[ParentHandle]):
    forks = True

    def __init__(self, name: str, ground: Ground, routing: Routing | None, max_chain: int) -> None:
        super().__init__(name, ground, routing)
        self.max_chain = max_chain

    def warm_spec(self, snapshot: Blueprint, hash_seed: str | None = None) -> WarmSpec:
        """Its true key is a node's to give."""
        return WarmSpec("", snapshot, hash_seed)

    async def borrow(self, spec: WarmSpec, hold_s: float = 0) -> Lease[Any]:
        async def on(node: Node, _: str | None) -> Lease[RemoteParent]:
            return await self._warm_on(node, spec.snapshot, spec.hash_seed)

        return await self._somewhere(spec.snapshot, on)

    async def prepare(self, job: Job) -> bool:
        if self._routing:
            return await super().prepare(job)
        had = len(self._ground.mirror.entries())

        async def on(node: Node) -> None:
            with await self._warm_on(node, job.snapshot, None):
                pass

        states = ((node, node.rungs.get(self.name)) for node in self._ground.nodes.values())
        await asyncio.gather(*(on(node) for node, has in states if has and has.probe.available))
        return len(self._ground.mirror.entries()) != had

    async def sample(self, snapshot: Blueprint) -> ParentHandle:
        async def on(node: Node, _: str | None) -> ParentHandle:
            return RemoteParent(
                node, await node.ask("sample", self.name, transfers.as_sent(snapshot))
            )

        return await self._somewhere(snapshot.parent or snapshot, on)

    async def warm(self, spec: WarmSpec, base: ParentHandle | None = None) -> ParentHandle:
        raise NotImplementedError("each node warms its own")

    async def run_forked(self, parent: ParentHandle, job: Job, channel: Channel) -> SandboxResult:
        raise NotImplementedError("each node forks its own")


def _is_of(parent: Any, snapshot: Blueprint) -> bool:
    return isinstance(parent, RemoteParent) and parent.spec.snapshot.id == snapshot.id


def _close_unwanted(opening: asyncio.Task[Resident]) -> None:
    if not opening.cancelled() and not opening.exception():
        opening.result().close("its caller hung up")
