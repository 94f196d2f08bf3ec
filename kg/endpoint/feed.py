"""The frames that bring a worker's copy up to date with the graph."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterator
from typing import Any

from pyoxigraph import Quad, RdfFormat, serialize

from ..core.store import ChangeLog, dump
from ..graph import KnowledgeGraph

# The worker's store keeps its dead quads too. After about this many it gets a new copy.
DEAD_QUADS = 200_000

Frame = tuple[dict[str, Any], bytes]


class WorkerFeed:
    """Tracks what one worker has been sent. Large pieces are made off the loop."""

    def __init__(self, graph: KnowledgeGraph) -> None:
        self._graph = graph
        self._change_log: ChangeLog | None = None
        self._edition = graph.tree.edition
        self._dead = 0
        self._transient: set[str] = set()

    async def catch_up(self) -> AsyncIterator[Frame]:
        """Yield each frame that the worker needs to have what the planner's store has."""
        graph = self._graph
        change_log = self._change_log
        # A worker gives an ontology's blank nodes new names, so it cannot be told to remove them.
        edited = graph.tree.edition != self._edition
        if change_log is None or change_log.broken or edited or self._dead > DEAD_QUADS:
            self.close()
            change_log = self._change_log = graph.store.follow()
            self._edition = graph.tree.edition
            self._dead = 0
            self._transient = set()
            yield {"type": "reset"}, await asyncio.to_thread(dump, graph.store.engine)
        for removed, added in change_log.drain():
            self._dead += len(removed)
            if removed:
                yield {"type": "remove"}, await _n_quads(removed)
            if added:
                yield {"type": "add"}, await _n_quads(added)

    def replace_transient(self, lines: set[str]) -> Iterator[Frame]:
        """Yield the frames that put these lines of N-Quads in place of those given last."""
        removed = self._transient - lines
        added = lines - self._transient
        self._transient = lines
        self._dead += len(removed)
        if removed:
            yield {"type": "remove"}, "".join(removed).encode()
        if added:
            yield {"type": "add"}, "".join(added).encode()

    def close(self) -> None:
        """Stop recording changes for this worker."""
        if self._change_log:
            self._change_log.abandon()


async def _n_quads(quads: Collection[Quad]) -> bytes:
    """Serialise quads, in a thread if there are many."""
    if len(quads) > 1000:
        return await asyncio.to_thread(serialize, quads, format=RdfFormat.N_QUADS) or b""
    return serialize(quads, format=RdfFormat.N_QUADS) or b""
