"""The frames that bring the query worker's copy up to date with the graph."""

import asyncio
import json
from collections.abc import AsyncIterator, Collection
from typing import Any

from pyoxigraph import Quad, RdfFormat, serialize

from ..core.history import KEPT, Execution
from ..core.principals import principal_node
from ..core.store import ChangeLog, dump
from ..graph import KnowledgeGraph
from ..snapshots.forest import SNAPSHOT_NS
from ..snapshots.parents import rung_node

# The worker's store keeps its dead quads too. After about this many it gets a new copy.
DEAD_QUADS = 200_000
_QUADS_AN_EXECUTION = 10
_EXECUTIONS_A_FRAME = 500


class WorkerFeed:
    """Tracks what one worker has been sent. Large pieces are made off the loop, or in slices."""

    def __init__(self, graph: KnowledgeGraph) -> None:
        self._graph = graph
        self._change_log: ChangeLog | None = None
        self._edition = graph.tree.edition
        self._executions = self._sent = self._dead = 0

    async def catch_up(self) -> AsyncIterator[tuple[dict[str, Any], bytes]]:
        """Yield the header and body of each frame that the worker needs to be current."""
        graph = self._graph
        change_log = self._change_log
        # An edit can give an IRI to another snapshot than the one that past executions used.
        edited = graph.tree.edition != self._edition
        if change_log is None or change_log.broken or edited or self._dead > DEAD_QUADS:
            self.close()
            change_log = self._change_log = graph.store.follow()
            self._edition = graph.tree.edition
            self._executions = self._sent = self._dead = 0
            yield {"type": "reset"}, b""
            yield {"type": "add"}, await asyncio.to_thread(dump, graph.store.engine)
        for removed, added in change_log.drain():
            self._dead += len(removed)
            if removed:
                yield {"type": "remove"}, await _n_quads(removed)
            if added:
                yield {"type": "add"}, await _n_quads(added)

        recent = graph.history.since(self._executions)
        self._executions = graph.history.count
        self._sent += len(recent)
        self._dead += _QUADS_AN_EXECUTION * len(recent) if self._sent > KEPT else 0
        for start in range(0, len(recent), _EXECUTIONS_A_FRAME):
            rows = [self._row(item) for item in recent[start : start + _EXECUTIONS_A_FRAME]]
            yield {"type": "executions"}, json.dumps(rows, default=dict).encode()

    def close(self) -> None:
        """Stop recording changes for this worker."""
        if self._change_log:
            self._change_log.abandon()

    def _row(self, execution: Execution) -> tuple[Execution, str | None, str, str]:
        """Return an execution with the IRIs of its snapshot, rung and principal."""
        id = execution.snapshot_id
        view = self._graph.tree.views.get(id or "")
        snapshot = view.iri if view else id and SNAPSHOT_NS + id
        rung = rung_node(self._graph.ontology.rungs, execution.rung)
        principal = principal_node(self._graph.ontology.principals, execution.principal)
        return execution, snapshot, rung.value, principal.value


async def _n_quads(quads: Collection[Quad]) -> bytes:
    """Serialise quads, in a thread if there are many."""
    if len(quads) > 1000:
        return await asyncio.to_thread(serialize, quads, format=RdfFormat.N_QUADS) or b""
    return serialize(quads, format=RdfFormat.N_QUADS) or b""
