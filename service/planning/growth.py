"""Adds a snapshot for common imports, when the time that it saves is worth its memory."""

import asyncio
import logging
from dataclasses import dataclass

from cachetools import LRUCache

from ...kg import GraphError, KnowledgeGraph, Recipe, Snapshot
from ...sandboxes.forkable import ParentHandle
from ...sandboxes.protocol import MIB, SandboxFatalError, Unfit, WarmFailed
from ...sandboxes.registry import Draining
from ..rungs.parents import public_modules
from ..rungs.protocol import ForkingRung, Rung, Rungs, keeps_parents
from ..schema.refusals import Refusal
from ..snapshots.manager import Snapshots
from .matching import base_for
from .planner import Choice

log = logging.getLogger(__name__)

# How much import time a mebibyte of a parent has to save.
_PRICE_MS = 5.0
# The least memory that a parent holds, counting its wardens and waiting children.
_SMALLEST_MIB = 8
_MOST_TRACKED = 2000


@dataclass
class _Demand:
    """How often one set of imports was left to children, and what a snapshot of it would cost."""

    calls: int = 0
    run_ms: float = 0  # until a trial has timed the imports, all that they can have cost
    calls_needed: float = 2
    memory_bytes: int = 0

    def is_paid_for(self, parent: ParentHandle, missing: tuple[str, ...]) -> bool:
        """Note a parent's size and savings, and return whether the calls so far pay for it."""
        saved_ms = sum(parent.import_ms.get(module, 0) for module in missing)
        self.memory_bytes = parent.memory_bytes
        self.calls_needed = max(2, _PRICE_MS * parent.memory_bytes / MIB / max(saved_ms, 0.001))
        return self.calls >= self.calls_needed


class Growth:
    """Adds snapshots for common imports, which it times in the background, one trial at a time."""

    def __init__(self, graph: KnowledgeGraph, rungs: Rungs, snapshots: Snapshots) -> None:
        self._graph, self._rungs, self._snapshots = graph, rungs, snapshots
        self._demand: LRUCache[tuple[object, ...], _Demand] = LRUCache(_MOST_TRACKED)
        self._trial: asyncio.Task[None] | None = None

    def note(self, rung: Rung, choice: Choice, run_ms: float) -> None:
        """Count a run that imported `choice.missing` itself, and start a trial if one is due."""
        key = (rung.name, choice.snapshot.layer, tuple(sorted(choice.missing)))
        demand = self._demand.setdefault(key, _Demand())
        demand.calls += 1
        demand.run_ms += run_ms
        if (
            demand.calls >= demand.calls_needed
            and demand.run_ms >= _PRICE_MS * _SMALLEST_MIB
            and (self._trial is None or self._trial.done())
            and keeps_parents(rung)
            and self._rungs.registry.has_room_for(demand.memory_bytes)
        ):
            self._trial = asyncio.create_task(self._run_trial(rung, choice, demand))

    async def close(self) -> None:
        """Cancel the trial under way."""
        if self._trial:
            self._trial.cancel()
            await asyncio.gather(self._trial, return_exceptions=True)

    async def _run_trial(self, rung: ForkingRung, choice: Choice, demand: _Demand) -> None:
        demand.calls_needed = 2 * demand.calls  # unless the trial gives a better figure
        try:
            await self._grow_if_it_pays(rung, choice, demand)
        except WarmFailed as failure:
            if failure.module:
                layer = choice.snapshot.layer
                self._graph.unpreloadable.mark(failure.module, str(failure), rung.name, layer)
        except (SandboxFatalError, Refusal, Unfit, GraphError, Draining, OSError) as cause:
            log.info("no snapshot was grown for %s: %s", ", ".join(choice.missing), cause)

    async def _grow_if_it_pays(self, rung: ForkingRung, choice: Choice, demand: _Demand) -> None:
        if not (first := self._draft(rung, choice, choice.needs)):
            return
        sample = await rung.sample(await self._snapshots.blueprint(first))
        # Now that its dependencies are known, there may be a parent that has them already.
        draft = self._draft(rung, choice, [*choice.needs, *public_modules(sample)]) or first
        pays = demand.is_paid_for(sample, choice.missing) or draft.id != first.id
        if not pays or not self._rungs.registry.has_room_for(sample.memory_bytes):
            return
        try:
            with await rung.borrow_parent(await self._snapshots.blueprint(draft)) as parent:
                if demand.is_paid_for(parent, choice.missing) and draft.parent:
                    self._snapshots.adopt(draft.parent, draft.recipe)
                    demand.calls, demand.run_ms = 0, 0  # to be earned again if it is ever evicted
        finally:
            self._snapshots.retire_unless_usable(draft.id, "it would not have paid for its memory")

    def _draft(self, rung: ForkingRung, choice: Choice, wanted: list[str]) -> Snapshot | None:
        """Return a draft that adds the needed imports to the best base, or None if none fits."""
        root = self._graph.snapshot(choice.snapshot.layer or "base")
        base = base_for(self._graph, wanted, rung.name, root)
        recipe = Recipe(tuple(module for module in base.missing if module in choice.needs))
        draft = self._graph.draft_snapshot(base.snapshot_id, recipe)
        fits = draft.depth - root.depth < rung.max_chain
        return draft if recipe.imports and draft.state == "ready" and fits else None
