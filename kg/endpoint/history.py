"""The history as a query gets it: from the index's checkpoint, or from the end of the journal."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

from pyoxigraph import NamedNode

from ..core.principals import principal_node
from ..core.terms import literal, minted, term
from ..core.workers import worker_command
from ..graph import KnowledgeGraph
from ..history import statements
from ..history.journal import Journal, Segment
from ..history.records import Gap, OpenWorkspace
from ..snapshots.forest import SNAPSHOT_NS
from ..snapshots.parents import rung_node
from .worker import Worker, WorkerConnection

log = logging.getLogger(__name__)

# Up to this size, a query reads the journal itself sooner than it could be given a checkpoint.
SHORT_JOURNAL_BYTES = 64 << 10
# How much of the journal's end a query reads when the index cannot be had.
RECENT_BYTES = 3 << 20
# The indexer is woken for this much of the journal, since a bulk load costs less for each run.
_BATCH_BYTES = 512 << 10
_INDEXER_SECONDS = 120
_RETRY_S = 5
_RETRY_UNASKED_S = 300


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A copy of the index for one query, or else the reason that there is none."""

    path: str | None = None
    failure: str = ""


class HistorySource:
    """Keeps the index current and within its limits, and readies the history for each query."""

    def __init__(
        self,
        graph: KnowledgeGraph,
        journal: Journal,
        workspaces: Callable[[], Iterable[OpenWorkspace]],
    ) -> None:
        self._graph = graph
        self._journal = journal
        self._workspaces = workspaces
        folders = filter(None, [journal.directory, journal.inherited])
        self._indexer = Worker(worker_command("history", *map(str, folders)), graph)
        self._indexed_bytes = 0
        # The oldest segment when the index was last current. An embedded service indexes on demand.
        self._oldest = journal.segments[:1] if journal.inherited else None
        self._failure = ""
        self._failed_at = -inf
        self._declared: tuple[int, dict[str, str]] = (0, {})

    async def maintain(self) -> None:
        """Delete what has expired, and have the indexer catch up if that is due."""
        journal = self._journal
        journal.expire(time.time())
        is_behind = journal.written_bytes - self._indexed_bytes >= _BATCH_BYTES
        is_due = is_behind or journal.segments[:1] != self._oldest
        has_index = journal.size > SHORT_JOURNAL_BYTES or (journal.directory / "index").exists()
        if not (is_due and has_index) or time.monotonic() - self._failed_at < _RETRY_UNASKED_S:
            return
        self._indexed_bytes = journal.written_bytes
        oldest = journal.segments[:1]
        while reply := await self._ask_indexer("advance"):
            if reply["is_done"]:
                self._oldest = oldest
                journal.expire(time.time(), reply["bytes"])
                return
        self._oldest = None

    async def checkpoint(self, viewer: str | None) -> Checkpoint:
        """Return a checkpoint with every run so far, if the history is long enough to need one."""
        self._journal.flush()
        if self._journal.size <= SHORT_JOURNAL_BYTES:
            return Checkpoint()
        if self._journal.unwritten:
            return Checkpoint(failure=self._journal.failure)
        if time.monotonic() - self._failed_at > _RETRY_S and (
            reply := await self._ask_indexer("checkpoint", viewer)
        ):
            self.note_damage(reply.get("damaged", ()))
            return Checkpoint(reply.get("checkpoint"), reply.get("unreadable", ""))
        return Checkpoint(failure=self._failure)

    async def send_recent(
        self, connection: WorkerConnection, failure: str
    ) -> tuple[dict[str, Any], bytes, list[Gap]]:
        """Bring the query worker up to date, for a query that has no checkpoint.

        Return what it should read of the journal, the lines not yet there, and the gaps in that.
        """
        await connection.catch_up()
        workspaces = self._flush()
        segments = list(self._journal.segments)
        gaps = self._journal.gaps()
        unread = None
        while len(segments) > 1 and sum(each.size for each in segments) > RECENT_BYTES:
            unread = segments.pop(0)
        if unread:
            gaps.append(Gap(0, unread.written_at, f"they cannot be read just now: {failure}"))
        if self._journal.unwritten:
            reason = f"they are only in memory: {self._journal.failure}"
            gaps.append(Gap(self._journal.written_at, time.time(), reason))
        extract = self._extract(segments)
        unwritten = bytes(self._journal.unwritten)
        await connection.replace_transient(self._transient_statements(workspaces, gaps))
        return extract, unwritten, gaps

    async def send_present(self, connection: WorkerConnection) -> None:
        """Bring the query worker up to date, for a query that does not read the history."""
        await connection.catch_up()
        await connection.replace_transient(self._workspace_statements(self._workspaces()))

    def note_damage(self, names: Iterable[str]) -> None:
        """Record a gap for each of these segments, which have lines that cannot be read."""
        for name in names:
            for segment in self._journal.segments:
                if segment.path.stem == name:
                    reason = f"{segment.path.name} is damaged"
                    self._journal.add_gap(segment.begun_at, segment.written_at, reason)

    async def close(self) -> None:
        """Stop the indexer. What it had not saved, it will read again."""
        await self._indexer.close()

    async def _ask_indexer(self, kind: str, viewer: str | None = None) -> dict[str, Any] | None:
        """Return the indexer's reply, or None if it failed."""
        reply = None
        try:
            async with asyncio.timeout(_INDEXER_SECONDS):
                async with self._indexer.turn() as connection:
                    if kind == "checkpoint":
                        await connection.catch_up()
                    workspaces = self._flush()
                    extract = self._extract(self._journal.segments)
                    # One that has ended, but whose end the disk refused, was not interrupted.
                    if self._journal.unwritten:
                        raise OSError(self._journal.failure)
                    if kind == "checkpoint":
                        lines = self._transient_statements(workspaces, self._journal.gaps())
                        await connection.replace_transient(lines)
                    request = {"type": kind, "journal": extract, "viewer": viewer}
                    _, coming = await connection.request(request)
                reply = await coming
            failure = reply[0].get("failure") if reply else "the indexer stopped"
        except OSError as cause:  # A timeout is one too.
            failure = str(cause) or "the indexer did not answer"
        if reply and not failure:
            self._failure = ""
            self._failed_at = -inf
            return reply[0]
        if failure != self._failure:
            log.error("the history's index cannot be used: %s", failure)
        self._failure = failure or ""
        self._failed_at = time.monotonic()
        await self._indexer.kill()
        return None

    def _flush(self) -> list[OpenWorkspace]:
        """Write all runs so far, and the parts that are in use. Return the open workspaces."""
        workspaces = list(self._workspaces())
        parts = [part for each in self._journal.under_way.values() for part in each.parts]
        self._journal.flush([*parts, *(each.environment for each in workspaces)])
        return workspaces

    def _extract(self, segments: Sequence[Segment]) -> dict[str, Any]:
        """Return what a reader needs in order to read these segments."""
        return {
            "extents": [(str(each.path), each.size) for each in segments],
            "running": list(self._journal.under_way),
            "declared": self._declared_iris(),
        }

    def _declared_iris(self) -> dict[str, str]:
        """Return the IRI of each snapshot that has one from the ontology, by id."""
        tree = self._graph.tree
        if self._declared[0] != tree.edition:
            iris = {id: view.iri for id, view in tree.views.items() if view.iri != SNAPSHOT_NS + id}
            self._declared = tree.edition, iris
        return self._declared[1]

    def _transient_statements(
        self, workspaces: Iterable[OpenWorkspace], gaps: Sequence[Gap]
    ) -> list[str]:
        """Return the N-Quads for what changes too often for the planner's store to hold."""
        lines = statements.coverage_statements(self._journal.complete_since(gaps), gaps)
        for execution in self._journal.under_way.values():
            lines += statements.cohort_statements(execution, ":runtime")
            lines += statements.execution_statements(execution, self._declared_iris(), ":runtime")
        return lines + self._workspace_statements(workspaces)

    def _workspace_statements(self, workspaces: Iterable[OpenWorkspace]) -> list[str]:
        ontology = self._graph.ontology
        lines = []
        for each in workspaces:
            snapshot: NamedNode = statements.snapshot_node(each.snapshot_id, self._declared_iris())
            facts = [
                ("rdf:type", term(":Workspace")),
                (":id", literal(each.id)),
                (":owner", principal_node(ontology.owners, each.owner)),
                (":forkedFrom", snapshot),
                (":usedId", literal(each.snapshot_id)),
                (":onRung", rung_node(ontology.rungs, each.rung)),
                (":environment", statements.part_node(each.environment)),
                (":state", literal(each.state)),
                (":memoryBytes", literal(each.memory_bytes)),
            ]
            lines += statements.statements(minted("workspace", each.id), facts, ":runtime")
        return lines
