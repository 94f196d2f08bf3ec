"""The operator's three actions: status, reap and warm. None runs a caller's code."""

import asyncio
from collections import Counter
from dataclasses import asdict
from time import perf_counter
from typing import Any

from ...kg import KnowledgeGraph, Principal, RungInfo, UnknownName
from ...sandboxes.protocol import Blueprint
from .. import audit
from ..access.permissions import require
from ..execution.queue import Queue
from ..planning.requirements import installed_rung_classes
from ..rungs.health import Health
from ..rungs.protocol import Rungs
from ..schema.refusals import Refusal
from ..schema.requests import OperationRequest
from ..snapshots.manager import Snapshots, require_usable
from ..state import State
from ..workspaces.manager import Workspaces
from ..workspaces.pausing import Pausing
from .sweep import Sweep

# Enough for a container to be probed. A slower probe goes on, and is reported as under way.
_PROBE_WAIT_S = 8
_REAPED = "an operator reaped it"


class Operations:
    """Performs the actions of `POST /graph/sandbox` and of the MCP tool `graph_sandbox`."""

    def __init__(
        self,
        graph: KnowledgeGraph,
        rungs: Rungs,
        health: Health,
        snapshots: Snapshots,
        workspaces: Workspaces,
        pausing: Pausing,
        queue: Queue,
        sweep: Sweep,
        state: State,
    ) -> None:
        self._graph = graph
        self._rungs = rungs
        self._health = health
        self._snapshots = snapshots
        self._workspaces = workspaces
        self._pausing = pausing
        self._queue = queue
        self._sweep = sweep
        classes = installed_rung_classes()
        self._built_by_probe = {name for name, rung in classes.items() if rung.probe_builds}
        self._state = state

    async def perform(self, request: OperationRequest, principal: Principal) -> dict[str, Any]:
        """Perform one action, and return its outcome with the status as it is afterwards."""
        if request.action == "status":
            require(principal, "Query", "Administer", to="read the status")
        else:
            require(principal, "Administer", to=request.action)
            audit.record(request.action, rung=request.rung)
        if request.action == "warm":
            done = await self._warm(request.rung or "")
        elif request.action == "reap":
            done = await self._reap(request.idle_s)
        else:
            done = {}
            await self.await_probes()
        return {"action": request.action, **done, **self.status()}

    async def await_probes(self) -> None:
        """Probe the enabled rungs that have never been probed, and wait a few seconds for them.

        A rung whose probe builds something is left until it is needed or warmed.
        """
        enabled = {rung.name for rung in self._graph.routes.rungs() if rung.enabled}
        names = enabled - self._built_by_probe
        if probes := [task for name in names if (task := self._health.first_probe(name))]:
            await asyncio.wait(probes, timeout=_PROBE_WAIT_S)

    def status(self) -> dict[str, Any]:
        """Return the state of each rung, and counts of parents, workspaces, runs and memory."""
        registry = self._rungs.registry
        nodes = self._rungs.nodes()
        return {
            **({} if nodes is None else {"nodes": nodes}),
            "rungs": {
                rung.name: {
                    "available": rung.available and rung.enabled,
                    "enabled": rung.enabled,
                    "rank": rung.rank,
                    "reward": rung.reward,
                    "capabilities": list(rung.capabilities),
                    "detail": rung.detail,
                    "fix": rung.fix if rung.enabled else _how_to_enable(rung.name),
                    "build": self._build_status(rung),
                }
                for rung in self._graph.routes.rungs()
            },
            "pooled_parents": dict(Counter(parent.rung for parent in self._rungs.parents)),
            "workspaces": len(self._workspaces.running()),
            "paused_workspaces": sum(each.is_paused for each in self._workspaces.all()),
            "running": self._queue.running,
            "waiting": self._queue.waiting,
            "unsaved": self._state.unsaved(),
            "memory": {"held_bytes": registry.held_bytes(), "budget_bytes": registry.memory_bytes},
        }

    def _build_status(self, rung: RungInfo) -> str | None:
        """Describe the long build that a rung still needs, or has under way."""
        may_build = rung.available or rung.name in self._built_by_probe
        if may_build and rung.name in self._rungs.names:
            return self._rungs[rung.name].build_status(Blueprint("base"))
        return None

    async def _reap(self, idle_s: float) -> dict[str, Any]:
        """Pause the workspaces and close the parents that have been idle for `idle_s`."""
        workspaces = await self._pausing.pause_idle(idle_s, _REAPED)
        # A branch point serves the workspaces that are left, though none is using it just now.
        needed = self._pausing.points_to_keep_alive()
        parents = self._rungs.parents.discard_idle(idle_s, needed, _REAPED)
        await self._pausing.keep_branch_points()
        swept = await self._sweep.everything()
        return {"reaped": {"parents": parents, "workspaces": workspaces, **asdict(swept)}}

    async def _warm(self, name: str) -> dict[str, Any]:
        """Probe a rung and prepare the root snapshot on it, or raise a Refusal."""
        began = perf_counter()
        if name not in self._graph.ontology.rungs:
            raise UnknownName("rung", name, self._graph.ontology.rungs)
        if not self.status()["rungs"][name]["enabled"]:
            detail = f"The rung {name} is disabled in the ontology."
            raise Refusal("rung_unavailable", detail, _how_to_enable(name))
        await self._health.probe_unless_up(name)
        if not (state := self.status()["rungs"][name])["available"]:
            detail = f"The rung {name} is unavailable: {state['detail'].rstrip('.')}."
            raise Refusal("rung_unavailable", detail, state["fix"] or "See the log.")
        root = require_usable(self._graph.snapshot("base"))
        waited = await self._rungs[name].warm_up(await self._snapshots.blueprint(root))
        warm_ms = round((perf_counter() - began) * 1000, 3)
        return {"warmed": {"rung": name, "was_warm": not waited, "warm_ms": warm_ms}}


def _how_to_enable(rung: str) -> str:
    return f"Give {rung} `:enabled true`, and run `warmgraph ontology apply FILE`."
