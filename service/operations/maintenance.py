"""The periodic tasks that run between requests. One that fails does not stop the others."""

import asyncio
import ctypes
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from time import monotonic

from ...kg import KnowledgeGraph
from ..execution.warming import Warmer
from ..rungs.protocol import Rungs
from ..snapshots.manager import Snapshots

log = logging.getLogger(__name__)

Chore = Callable[[], Awaitable[object]]

_RETRY_S = 60


@asynccontextmanager
async def repeating(chores: Mapping[Chore, float]) -> AsyncIterator[None]:
    """Repeat each chore in a task of its own, with its pause in seconds, until the block ends."""
    tasks = [asyncio.create_task(_repeat(chore, every_s)) for chore, every_s in chores.items()]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _repeat(chore: Chore, every_s: float) -> None:
    while True:
        try:
            await chore()
        except Exception:
            log.exception("a chore failed: %s", chore.__qualname__)
        await asyncio.sleep(every_s)


async def give_back_memory() -> None:
    """Return freed heap to the system. glibc would keep what a burst of large replies used."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        await asyncio.to_thread(trim, 0)


class KeepWarm:
    """Keeps a parent alive for each snapshot that the ontology marks :keepWarm."""

    def __init__(
        self, graph: KnowledgeGraph, rungs: Rungs, snapshots: Snapshots, warmer: Warmer
    ) -> None:
        self._graph = graph
        self._rungs = rungs
        self._snapshots = snapshots
        self._warmer = warmer
        self._due: dict[str, float] = {}

    def review(self) -> None:
        """Read again which snapshots are marked, after the ontology or the rungs have changed."""
        self._due = {each.id: 0 for each in self._graph.snapshots() if each.keep_warm}
        self._rungs.parents.keep_warm_only(())

    async def top_up(self) -> None:
        """Warm each marked snapshot that has no parent. A failure is tried again in a minute."""
        kept = {parent.snapshot.id for parent in self._rungs.parents if parent.is_kept_warm}
        for id, due in list(self._due.items()):
            if id not in kept and due <= monotonic() and self._snapshots.is_usable(id):
                try:
                    await self._warmer.keep_warm(self._graph.snapshot(id))
                except Exception as cause:
                    self._due[id] = monotonic() + _RETRY_S
                    found = self._snapshots.find(id)
                    log.error("%s cannot be kept warm: %s", (found and found.name) or id, cause)
