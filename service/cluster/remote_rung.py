"""One rung on many nodes, for one request: place.rq says which may serve, and load decides."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, TypeVar

from ...kg import KnowledgeGraph, Routing
from ...sandboxes.forkable import ParentHandle, hash_seed_of
from ...sandboxes.protocol import (
    Blueprint,
    Channel,
    Job,
    JobRefused,
    NoRoom,
    NoSpace,
    NotStarted,
    SandboxResult,
    Unfit,
)
from ...sandboxes.registry import Lease
from ...sandboxes.workspaces import Resident, WorkspaceSandbox
from ..rungs.parents import LiveParents
from . import transfers, wire
from .node import Node
from .remote_parents import RemoteParent, RemoteParents
from .resident import RemoteResident

T = TypeVar("T")

_LOOK_AGAIN_S = 0.25  # for nodes that have joined or gone


@dataclass
class ClusterState:
    """The graph, nodes and parents that every request's placement shares."""

    graph: KnowledgeGraph
    nodes: Mapping[str, Node]
    parents: RemoteParents
    release: tuple[int, ...]  # of the Python for which the front installs packages
    # The background warm-ups on idler nodes that are under way, and those that have failed. Each
    # is a node's name, a rung's name and a snapshot's id.
    spreading: set[tuple[str, str, str]] = field(default_factory=set)
    failed_to_spread: set[tuple[str, str, str]] = field(default_factory=set)


class RemoteRung(WorkspaceSandbox):
    """A `ForkingRung` whose work is done on nodes.

    With no `routing`, only `warm_up` may be called. With a `max_chain` of 0 it keeps no parents.
    """

    def __init__(
        self, name: str, cluster: ClusterState, routing: Routing | None, max_chain: int
    ) -> None:
        self.name, self.max_chain = name, max_chain
        self._cluster, self._routing = cluster, routing
        # For a long build. Otherwise the next rung is tried.
        self._may_wait = routing is None or routing.chain[-1][0] == name
        self._failed: dict[str, Exception] = {}

    def build_status(self, snapshot: Blueprint) -> None:
        """Return None: only a node knows of its builds, and it raises Unfit in `prepare`."""

    def start_build(self, snapshot: Blueprint) -> None:
        """Do nothing: a node starts a build when it is first asked for that snapshot."""

    async def prepare(self, job: Job) -> bool:
        """Warm the job's parent on the best node, and return whether it was cold."""
        if not self.max_chain:
            return False
        lease = await self.borrow_parent(job.snapshot, hash_seed_of(job))
        with lease:
            return lease.waited

    async def warm_up(self, snapshot: Blueprint) -> bool:
        """Warm a snapshot, and return whether it was cold.

        For a routed request that is done on the best node, and otherwise on every node.
        """
        if not self.max_chain:
            return False

        async def on(node: Node, _: str | None = None) -> bool:
            lease = await self._warm_on(node, snapshot, None)
            with lease:
                return lease.waited

        if self._routing:
            return await self._on_best_node(snapshot, on)
        nodes = [
            node for node in self._cluster.nodes.values() if self.name in node.available_rungs()
        ]
        return any(await asyncio.gather(*map(on, nodes)))

    async def borrow_parent(self, snapshot: Blueprint, hash_seed: str | None = None) -> Lease[Any]:
        """Lend a snapshot's parent on the best node, warming it if need be."""
        return await self._on_best_node(
            snapshot, lambda node, _: self._warm_on(node, snapshot, hash_seed)
        )

    async def sample(self, snapshot: Blueprint) -> ParentHandle:
        """Have a node warm, measure and close a parent, and return the measurements."""

        async def on(node: Node, _: str | None) -> ParentHandle:
            facts = await node.ask("sample", self.name, transfers.as_sent(snapshot))
            return RemoteParent(node, facts)

        return await self._on_best_node(snapshot.parent or snapshot, on)

    async def execute(self, job: Job, channel: Channel) -> SandboxResult:
        """Run a job on the best node, after warming its parent there if need be."""
        sent = wire.pack_job(job, transfers.as_sent(job.snapshot))
        waited_s = 0.0
        seed = hash_seed_of(job)

        async def on(node: Node, key: str | None) -> SandboxResult:
            nonlocal waited_s
            # Warming is a call of its own, so that the run can still move if the node is lost.
            lease = key and not seed and self._cluster.parents.registry.lend(self.name, key)
            if self.max_chain and not lease:
                began = perf_counter()
                with node.reserving():  # or every run that is waiting would choose it too
                    lease = await self._warm_on(node, job.snapshot, seed)
                if lease.waited:
                    waited_s += perf_counter() - began
            with lease or nullcontext():
                return await node.run(channel, "execute", self.name, sent)

        result = await self._on_best_node(job.snapshot, on, channel)
        result.warm_ms += waited_s * 1000
        return result

    async def open_workspace(self, job: Job, life_s: float) -> Resident:
        """Open a workspace on the best node, and close it again if the caller hangs up."""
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

        return await self._on_best_node(job.snapshot, on)

    async def freeze(self, resident: Resident, point: Blueprint, life_s: float) -> Lease[Any]:
        """Have the workspace's node turn it into a branch point, and lend that parent."""
        assert isinstance(resident, RemoteResident)
        facts = await resident.freeze(self.name, transfers.as_sent(point), life_s)
        return self._cluster.parents.lend_or_add(resident.host, facts)

    async def _on_best_node(
        self,
        snapshot: Blueprint,
        attempt: Callable[[Node, str | None], Awaitable[T]],
        run: Channel | None = None,
    ) -> T:
        """Call `attempt` with the best node and the key of its parent, if it has one.

        A node that fails before anything has run is left out, and the next is tried. With `run`,
        this waits while every capable node is full.
        """
        while True:
            able = self._able_nodes(snapshot)
            node = self._choose(snapshot, able)
            if run and node.is_full:
                run.sleeping(True)  # so that its turn goes to one that another node can take
                await _wait_for_room(able)
                run.sleeping(False)
                continue
            try:
                return await attempt(node, able[node])
            except NotStarted as fault:
                self._failed[node.name] = fault

    def _able_nodes(self, snapshot: Blueprint) -> dict[Node, str | None]:
        """Return the nodes that may still be tried, each with the key of its parent, if any."""
        assert self._routing, "a caller's code goes nowhere without a route"
        nodes = self._cluster.nodes
        keys = self._cluster.graph.routes.place(self._routing, self.name, snapshot.id)
        if snapshot.captured:  # a branch point cannot be made again, so it is there or nowhere
            keys = {
                node: parent.key
                for parent in LiveParents(self._cluster.parents.registry)
                if parent.snapshot.id == snapshot.id and (node := parent.handle.node or "") in keys
            }
        able = {nodes[name]: key for name, key in keys.items() if name not in self._failed}
        if snapshot.layer:
            release = self._cluster.release
            able = {node: key for node, key in able.items() if node.facts.release == release}
        if not able:
            raise self._no_node_error(snapshot)
        return able

    def _choose(self, snapshot: Blueprint, able: Mapping[Node, str | None]) -> Node:
        """Return the node with room, a parent and the least load."""
        best = min(able, key=lambda node: (node.is_full, not able[node], node.load))
        if able[best] and best.load >= 1 and (cold := [node for node in able if not able[node]]):
            self._rebuild_elsewhere(snapshot, cold, best.load)
        return best

    def _rebuild_elsewhere(self, snapshot: Blueprint, cold: list[Node], load: float) -> None:
        """Warm a snapshot whose nodes are all busy on an idler node, in the background."""
        cluster = self._cluster
        known = cluster.spreading | cluster.failed_to_spread
        cold = [node for node in cold if (node.name, self.name, snapshot.id) not in known]
        if not (node := min(cold, key=lambda each: each.load, default=None)) or node.load >= load:
            return
        cluster.spreading.add(which := (node.name, self.name, snapshot.id))

        async def rebuild() -> None:
            try:
                with (lease := await self._warm_on(node, snapshot, None)):
                    if cluster.graph.snapshot(snapshot.id).state != "ready":
                        cluster.parents.registry.retire(lease.entry, "its snapshot was revoked")
            except Exception:
                cluster.failed_to_spread.add(which)
            finally:
                cluster.spreading.discard(which)

        node.in_background(rebuild())

    async def _warm_on(
        self, node: Node, snapshot: Blueprint, hash_seed: str | None
    ) -> Lease[RemoteParent]:
        """Have one node warm a snapshot, and lend its parent."""
        seed = None if snapshot.captured else hash_seed
        sent = transfers.as_sent(snapshot)
        facts, waited = await node.ask("prepare", self.name, sent, seed, self._may_wait)
        lease = self._cluster.parents.lend_or_add(node, facts)
        lease.waited = waited
        return lease

    def _no_node_error(self, snapshot: Blueprint) -> Exception:
        """Return the error that says why no node is left for a snapshot."""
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
        if not self._cluster.nodes:
            return NotStarted("the cluster has no node")
        lack = ", and the Python that its packages are for" if snapshot.layer else ""
        return Unfit(f"no one node has all that it requires of {self.name}{lack}")


async def _wait_for_room(nodes: Iterable[Node]) -> None:
    """Wait until one of these nodes has room for a run, or it is time to look again."""
    woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    for node in nodes:
        node.want_room(woken)
    with suppress(TimeoutError):
        async with asyncio.timeout(_LOOK_AGAIN_S):
            await woken


def _close_unwanted(opening: asyncio.Task[Resident]) -> None:
    """Close a workspace that was opened for a caller who has since hung up."""
    if not opening.cancelled() and not opening.exception():
        opening.result().close("its caller hung up")
