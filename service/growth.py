"""The tree grows by itself: imports earn a snapshot when the time saved outweighs its memory."""

import asyncio
import logging
from collections import OrderedDict
from dataclasses import dataclass

from ..kg import GraphError, KnowledgeGraph, Match, Recipe, Snapshot
from ..sandboxes.forkable import ForkableSandbox, ParentHandle
from ..sandboxes.protocol import SandboxFatalError, WarmFailed
from ..sandboxes.registry import Draining
from .planner import Choice, Planner
from .problems import Refusal
from .rungs import Rungs, public_modules
from .snapshots import Snapshots

log = logging.getLogger(__name__)

# How much import time a mebibyte of a parent has to save.
_PRICE_MS = 5.0
# No parent holds less, with its keeper and its waiting children.
_SMALLEST_MIB = 8
_MOST_TRACKED = 2000


@dataclass
class _Demand:
    calls: int = 0
    run_ms: float = 0  # until a trial has timed the imports, all that they can have cost
    calls_needed: float = 2
    memory_bytes: int = 0


class Growth:
    """The imports are timed by making the snapshot, in the background and one at a time."""

    def __init__(
        self, graph: KnowledgeGraph, rungs: Rungs, snapshots: Snapshots, planner: Planner
    ) -> None:
        self._graph, self._rungs, self._snapshots, self._planner = graph, rungs, snapshots, planner
        self._demand: OrderedDict[tuple[str, str, tuple[str, ...]], _Demand] = OrderedDict()
        self._trial: asyncio.Task[None] | None = None

    def note(self, rung: str, choice: Choice, run_ms: float) -> None:
        """A run has had to import `choice.missing` for itself."""
        key = (rung, choice.snapshot.id, tuple(sorted(choice.missing)))
        demand = self._demand[key] = self._demand.pop(key, None) or _Demand()
        if len(self._demand) > _MOST_TRACKED:
            self._demand.popitem(last=False)
        demand.calls += 1
        demand.run_ms += run_ms
        if (
            demand.calls >= demand.calls_needed
            and demand.run_ms >= _PRICE_MS * _SMALLEST_MIB
            and (self._trial is None or self._trial.done())
            and isinstance(sandbox := self._rungs[rung], ForkableSandbox)
            and self._rungs.registry.has_room_for(demand.memory_bytes)
        ):
            self._trial = asyncio.create_task(self._consider(sandbox, choice, demand))

    async def close(self) -> None:
        if self._trial:
            self._trial.cancel()
            await asyncio.gather(self._trial, return_exceptions=True)

    async def _consider(
        self, sandbox: ForkableSandbox[ParentHandle], choice: Choice, demand: _Demand
    ) -> None:
        demand.calls_needed = 2 * demand.calls  # unless the trial gives a better figure
        try:
            await self._try(sandbox, choice, demand)
        except WarmFailed as failure:
            if failure.module:
                self._graph.mark_unpreloadable(failure.module, str(failure), choice.snapshot.layer)
        except (SandboxFatalError, Refusal, GraphError, Draining, OSError) as cause:
            log.info("no snapshot was grown for %s: %s", ", ".join(choice.missing), cause)

    async def _try(
        self, sandbox: ForkableSandbox[ParentHandle], choice: Choice, demand: _Demand
    ) -> None:
        rung, near = sandbox.name, choice.snapshot
        base = self._planner.base_for(choice.needs, rung, near)
        if not (draft := self._draft(base, choice.needs)):
            return
        parent = await self._warm(sandbox, draft)
        saved_ms = sum(parent.import_ms.get(module, 0) for module in choice.missing)
        try:
            # Now that its dependencies are known, there may be a parent that has them already.
            better = self._planner.base_for([*choice.needs, *public_modules(parent)], rung, near)
            if better.snapshot_id != base.snapshot_id and (
                other := self._draft(better, choice.needs)
            ):
                self._drop(draft)
                draft, parent = other, await self._warm(sandbox, other)
            demand.memory_bytes = parent.memory_bytes
            demand.calls_needed = _PRICE_MS * parent.memory_bytes / 2**20 / max(saved_ms, 0.001)
            if demand.calls >= demand.calls_needed and draft.parent:
                self._snapshots.adopt(draft.parent, draft.recipe)
                # It has to be earned again if it is ever evicted.
                demand.calls, demand.run_ms = 0, 0
                demand.calls_needed = max(demand.calls_needed, 2)
        finally:
            self._drop(draft)

    def _draft(self, base: Match, needs: list[str]) -> Snapshot | None:
        recipe = Recipe(tuple(module for module in base.missing if module in needs))
        draft = self._graph.draft_snapshot(base.snapshot_id, recipe)
        return draft if recipe.imports and draft.state == "ready" else None

    async def _warm(self, sandbox: ForkableSandbox[ParentHandle], draft: Snapshot) -> ParentHandle:
        spec = sandbox.warm_spec(await self._snapshots.blueprint(draft))
        with await sandbox.borrow(spec) as parent:
            return parent

    def _drop(self, draft: Snapshot) -> None:
        if not self._snapshots.is_usable(draft.id):
            self._rungs.retire([draft.id], "it would not have paid for its memory")
