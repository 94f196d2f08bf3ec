"""A user's SPARQL, answered by a worker process so that no query can harm the service."""

import asyncio
import json
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..core.errors import QueryError, UnknownName
from ..core.library import NamedQuery, library, named_query
from ..core.model import ID_PATTERN, Snapshot
from ..core.principals import ADMIN, Principal, principal_node
from ..core.terms import encodable
from ..core.times import parse_time, timestamp
from ..core.workers import worker_command
from ..graph import KnowledgeGraph
from ..history.journal import Journal
from ..history.records import Gap, OpenWorkspace
from .feed import Frame
from .history import Checkpoint, HistorySource
from .worker import Worker

MAX_QUERY_CHARACTERS = 1 << 20
# The deadline starts when the worker forks. It may first have a large graph to load.
_LOADING_SECONDS = 120
_JSON_TABLE = "application/sparql-results+json"


class Answer(NamedTuple):
    """A query's answer, and the reasons not to take it for the whole truth."""

    media_type: str
    body: bytes
    warnings: list[str]


class QueryService:
    """Answers users' queries, each of which sees every change and run that came before it.

    Its worker starts at the first query.
    """

    def __init__(
        self,
        graph: KnowledgeGraph,
        journal: Journal,
        workspaces: Callable[[], Iterable[OpenWorkspace]] = tuple,
        deadline_s: float = 10.0,
        memory_bytes: int = 512 << 20,
        max_result_bytes: int = 32 << 20,
        concurrency: int = 4,
    ) -> None:
        self._graph = graph
        self._journal = journal
        self.history = HistorySource(graph, journal, workspaces)
        self._worker = Worker(worker_command("query_worker"), graph)
        self._limits = {"seconds": deadline_s, "memory_bytes": memory_bytes}
        self._timeout_s = deadline_s + _LOADING_SECONDS
        self._max_result_bytes = max_result_bytes
        self._slots = asyncio.Semaphore(concurrency)
        self._tasks: set[asyncio.Task[Any]] = set()

    def library(self) -> list[NamedQuery]:
        """Return the named queries."""
        return list(library().values())

    async def named(
        self,
        name: str,
        values: Mapping[str, str],
        accept: str | None = None,
        asker: Principal = ADMIN,
    ) -> Answer:
        """Run a file of `queries/`. Raises UnknownName for a query, snapshot or policy."""
        query = named_query(name)
        values = query.checked(values)
        policies = self._graph.ontology.policies
        for variable in query.variables:
            value = values.get(variable.name, "")
            if variable.kind == "snapshot":
                values[variable.name] = self._snapshot(value, asker).id
            elif variable.kind == "snapshotEver" and not ID_PATTERN.fullmatch(value):
                snapshot = self._snapshot(value, asker)
                owner = snapshot.recipe.owner
                values[variable.name] = f"{snapshot.id} || {owner}/{value}"
            elif variable.kind == "policy" and value not in policies:
                raise UnknownName("policy", value, policies)
        request = self._request(query.text, values, accept)
        answer, gaps = await self._answer(request, asker, query.reads_history)
        kinds = {variable.kind: values.get(variable.name, "") for variable in query.variables}
        if "since" in kinds:
            answer.warnings[:0] = self._gap_warnings(gaps, kinds["since"], kinds.get("until", ""))
        return _with_warnings(answer)

    async def query(
        self,
        text: str,
        accept: str | None = None,
        default_graphs: Sequence[str] = (),
        named_graphs: Sequence[str] = (),
        values: Mapping[str, str] = {},
        asker: Principal = ADMIN,
    ) -> Answer:
        """Run SPARQL, with `values` for its `$` variables, or raise QueryError."""
        if len(text) > MAX_QUERY_CHARACTERS:
            detail = f"The query is longer than {MAX_QUERY_CHARACTERS:,} characters."
            raise QueryError("query_too_large", detail, "Split it up.")
        request = self._request(text, values or None, accept, default_graphs, named_graphs)
        answer, gaps = await self._answer(request, asker, reads_history=True)
        answer.warnings.extend(
            _gap_sentence(gap) for gap in gaps if gap not in self._journal.gaps()
        )
        return _with_warnings(answer)

    async def close(self) -> None:
        """Stop the workers, and wait for the queries under way to end."""
        await self._worker.close()
        await self.history.close()
        await asyncio.gather(*self._tasks)

    def _snapshot(self, ref: str, asker: Principal) -> Snapshot:
        """Return the snapshot that the asker knows by this name, or else the one that has it."""
        try:  # A query sees the whole graph. Only the names are the asker's own.
            return self._graph.snapshot(ref, replace(asker, may=ADMIN.may))
        except UnknownName:
            found = [each for each in self._graph.tree.views.values() if ref in each.names]
            if not found:
                raise
        if len(found) > 1:
            choices = ", ".join(f"{each.id} ({each.owner})" for each in found[:20])
            detail = f'Several principals have a snapshot named "{ref}".'
            raise QueryError("invalid_variable", detail, f"Give one of their ids: {choices}.")
        return found[0]

    def _gap_warnings(self, gaps: Sequence[Gap], since: str, until: str) -> list[str]:
        """Return the warnings for a query about this span, in which runs may be missing."""
        start = parse_time(since) if since else 0
        end = parse_time(until) if until else float("inf")
        met = [gap for gap in gaps if gap.end > start and gap.start <= end]
        complete_since = self._journal.complete_since(gaps)
        if not met and not (since and start < self._journal.complete_since(())):
            return []
        summary = f"The history is complete only since {timestamp(complete_since)}."
        return [" ".join([summary, *map(_gap_sentence, met[-3:])])]

    def _request(
        self,
        text: str,
        values: Mapping[str, str] | None,
        accept: str | None,
        default_graphs: Sequence[str] = (),
        named_graphs: Sequence[str] = (),
    ) -> dict[str, Any]:
        query = {
            "text": encodable(text),
            "values": values,
            "accept": accept,
            "default_graphs": list(default_graphs),
            "named_graphs": list(named_graphs),
            "max_bytes": self._max_result_bytes,
        }
        return {"type": "query", "query": query} | self._limits

    async def _answer(
        self, request: dict[str, Any], asker: Principal, reads_history: bool
    ) -> tuple[Answer, list[Gap]]:
        """Return the answer to a request, and the gaps in the history that it was given."""
        viewer = principal_node(self._graph.ontology.owners, asker.key).value
        request["viewer"] = None if "Administer" in asker.may else viewer
        await self._slots.acquire()
        # In a task of its own, so that a caller who gives up cannot leave half a frame behind.
        abandoned = asyncio.get_running_loop().create_future()
        task = asyncio.create_task(self._ask(request, reads_history, abandoned))
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        try:
            reply, gaps = await asyncio.shield(task)
        finally:
            abandoned.set_result(None)
        if reply is None:
            raise QueryError("query_worker_lost", "The query worker stopped.", "Try it again.")
        header, body = reply
        if "error" in header:
            raise QueryError(*header["error"])
        self.history.note_damage(header["damaged"])
        gaps = sorted({*gaps, *self._journal.gaps()}, key=lambda gap: gap.end)
        return Answer(header["media_type"], body, header["warnings"]), gaps

    def _finished(self, task: asyncio.Task[Any]) -> None:
        """Free the slot of a query that has ended."""
        self._tasks.discard(task)
        self._slots.release()

    async def _ask(
        self, request: dict[str, Any], reads_history: bool, abandoned: asyncio.Future[None]
    ) -> tuple[Frame | None, list[Gap]]:
        """Send a query. Return the reply, or None if the worker was lost, and temporary gaps."""
        checkpoint = Checkpoint()
        if reads_history:
            checkpoint = await self.history.checkpoint(request["viewer"])
        connection = None
        unwritten = b""
        gaps: list[Gap] = []
        try:
            async with asyncio.timeout(self._timeout_s):
                async with self._worker.turn() as connection:
                    if checkpoint.path:
                        request["checkpoint"] = checkpoint.path
                    elif reads_history:
                        sent = await self.history.send_recent(connection, checkpoint.failure)
                        request["journal"], unwritten, gaps = sent
                    else:
                        await self.history.send_present(connection)
                    id, reply = await connection.request(request, unwritten)
                await asyncio.wait([reply, abandoned], return_when=asyncio.FIRST_COMPLETED)
                if not reply.done():
                    async with self._worker.turn():
                        await connection.send({"type": "cancel", "id": id})
                return await reply, gaps
        except OSError:  # A timeout is one too. The next query starts a new worker.
            if connection:
                await connection.close()
            return None, gaps
        finally:
            if checkpoint.path:
                await asyncio.to_thread(shutil.rmtree, checkpoint.path, ignore_errors=True)


def _gap_sentence(gap: Gap) -> str:
    span = f"from {timestamp(gap.start)} to" if gap.start else "before"
    return f"Runs {span} {timestamp(gap.end)} may be missing: {gap.reason}."


def _with_warnings(answer: Answer) -> Answer:
    """Return the answer with its warnings in the body too, if that is a table in JSON."""
    if not answer.warnings or answer.media_type != _JSON_TABLE:
        return answer
    member = f',"warnings":{json.dumps(answer.warnings)}}}'.encode()
    return answer._replace(body=answer.body.rstrip().removesuffix(b"}") + member)
