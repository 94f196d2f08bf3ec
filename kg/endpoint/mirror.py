"""The frames that bring the query worker's copy up to date with the graph."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable
from typing import Any

from pyoxigraph import Quad, RdfFormat, serialize

from ..graph import KnowledgeGraph
from ..history import KEPT, Execution
from ..principals import principal_node
from ..snapshots.forest import SNAPSHOT_NS
from ..snapshots.parents import rung_node
from ..store import Journal, dump

# The worker's store keeps its dead quads too. After about this many it gets a new copy.
DEAD_QUADS = 200_000
_QUADS_AN_EXECUTION = 10
_EXECUTIONS_A_FRAME = 500


class Mirror:
    """What one worker has been sent. Large pieces are made off the event loop, or in slices."""

    def __init__(self, graph: KnowledgeGraph) -> None:
        self._graph = graph
        self._journal: Journal | None = None
        self._forest = graph.tree.forest
        self._executions = self._sent = self._dead = 0

    async def catch_up(self) -> AsyncIterator[tuple[dict[str, Any], bytes]]:
        graph, journal = self._graph, self._journal
        # An edit makes a new forest, and can give an IRI to another snapshot than the one that
        # past executions used.
        edited = graph.tree.forest is not self._forest
        if journal is None or journal.broken or edited or self._dead > DEAD_QUADS:
            self.close()
            journal = self._journal = graph.store.follow()
            self._forest = graph.tree.forest
            self._executions = self._sent = self._dead = 0
            yield {"type": "reset"}, b""
            yield {"type": "add"}, await asyncio.to_thread(dump, graph.store.engine)
        for removed, added in journal.drain():
            self._dead += len(removed)
            if removed:
                yield {"type": "remove"}, await _lines(removed, len(removed))
            if added:
                yield {"type": "add"}, await _lines(added, len(added))

        recent = graph.history.since(self._executions)
        self._executions = graph.history.count
        self._sent += len(recent)
        self._dead += _QUADS_AN_EXECUTION * len(recent) if self._sent > KEPT else 0
        for start in range(0, len(recent), _EXECUTIONS_A_FRAME):
            rows = [self._row(item) for item in recent[start : start + _EXECUTIONS_A_FRAME]]
            yield {"type": "executions"}, json.dumps(rows, default=dict).encode()

    def close(self) -> None:
        if self._journal:
            self._journal.abandon()

    def _row(self, execution: Execution) -> tuple[Execution, str | None, str, str]:
        id = execution.snapshot_id
        view = self._graph.tree.views.get(id or "")
        snapshot = view.iri if view else id and SNAPSHOT_NS + id
        rung = rung_node(self._graph.ontology.rungs, execution.rung)
        principal = principal_node(self._graph.ontology.principals, execution.principal)
        return execution, snapshot, rung.value, principal.value


async def _lines(quads: Iterable[Quad], count: int) -> bytes:
    if count > 1000:
        return await asyncio.to_thread(serialize, quads, format=RdfFormat.N_QUADS) or b""
    return serialize(quads, format=RdfFormat.N_QUADS) or b""
