"""Brings the service into line after a change of rungs, interpreter or ontology."""

import asyncio
from dataclasses import dataclass

from ...kg import Changes, KnowledgeGraph
from ...sandboxes.protocol import Probe
from ..access.in_flight import InFlightRequests
from ..access.permissions import allows
from ..access.tokens import Tokens
from ..execution.queue import Queue
from ..network.gate import NetworkGate
from ..rungs.health import Health
from ..rungs.interpreter import GuestPython
from ..rungs.protocol import Rungs
from ..snapshots.manager import Snapshots
from .maintenance import KeepWarm


@dataclass
class Reconciler:
    """Tells each part of the service of the changes that concern it, in order."""

    graph: KnowledgeGraph
    rungs: Rungs
    health: Health
    python: GuestPython
    snapshots: Snapshots
    keep_warm: KeepWarm
    queue: Queue
    tokens: Tokens
    in_flight: InFlightRequests
    gate: NetworkGate
    probes_all: bool  # whether slow rungs are probed before any request needs them

    def after_probes(self, probes: dict[str, Probe]) -> None:
        """Take in the probes of a start, a changed interpreter or a changed cluster."""
        self.health.update(probes)
        self.queue.resize(*self.rungs.turns())
        self.snapshots.review()
        self.keep_warm.review()

    def after_edit(self, changes: Changes) -> None:
        """End what an edit of the ontology has taken away, and start what it has added."""
        known = self.graph.principals
        self.tokens.follow(self.graph.ontology)
        self.gate.after_edit()
        self.in_flight.cancel(
            lambda who, needs: who.name not in known or not allows(known[who.name], needs)
        )
        self.queue.advance()
        self.rungs.parents.retire(changes.removed_ids, "its snapshot was changed or dropped")
        self.snapshots.review()
        self.keep_warm.review()
        self.probe_slow_rungs()

    def after_bans(self) -> None:
        """End the parents and workspaces that a change of the advisories has banned."""
        self.snapshots.review()
        self.keep_warm.review()

    async def follow_interpreter(self) -> None:
        """Probe and warm afresh if the guests' interpreter or its packages have changed."""
        if await self.python.has_changed():
            probes = await self.rungs.start_afresh()
            self.graph.unpreloadable.clear()
            self.after_probes(probes)

    def probe_slow_rungs(self) -> list[asyncio.Task[None]]:
        """Start, and return, the first probes of slow rungs that outrank a confined one that is up.

        A request would not ask for these, since it does so only if no other rung can serve it.
        """
        rungs = [rung for rung in self.graph.routes.rungs() if rung.enabled]
        confined = [index for index, rung in enumerate(rungs) if "Confined" in rung.capabilities]
        if self.probes_all:
            for rung in rungs:
                self.health.first_probe(rung.name)
        ahead = rungs[: max(confined, default=0)]
        return [task for rung in ahead if (task := self.health.first_probe(rung.name))]
