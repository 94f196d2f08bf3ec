"""A user's SPARQL, answered by a worker process so that no query can harm the service."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..core.errors import QueryError, UnknownName
from ..core.library import NamedQuery, library, named_query
from ..core.model import ID_PATTERN
from ..core.principals import ADMIN, Principal
from ..core.terms import encodable
from ..core.workers import LENGTHS, frame_head, worker_command, worker_environment
from ..graph import KnowledgeGraph
from .feed import WorkerFeed

MAX_QUERY_CHARACTERS = 1 << 20
# The deadline starts when the worker forks. It may first have a large graph to load.
_LOADING_SECONDS = 120
_SLICE = 1 << 18

Reply = tuple[dict[str, Any], bytes]


class _WorkerConnection:
    """One worker process, and the queries that wait for it."""

    def __init__(self, process: asyncio.subprocess.Process, graph: KnowledgeGraph) -> None:
        assert process.stdin and process.stdout
        self.process = process
        self.feed = WorkerFeed(graph)
        self.waiting: dict[int, asyncio.Future[Reply | None]] = {}
        self._stdin = process.stdin
        self.reading = asyncio.create_task(self._read(process.stdout))

    async def send(self, header: dict[str, Any], body: bytes = b"") -> None:
        """Write one frame to the worker, in slices. Raise BrokenPipeError if it has ended."""
        if self.reading.done() or self._stdin.is_closing():
            raise BrokenPipeError
        self._stdin.write(frame_head(header, len(body)))
        for start in range(0, len(body), _SLICE):
            self._stdin.write(body[start : start + _SLICE])
            await self._stdin.drain()
            await asyncio.sleep(0)  # drain() does not yield while the pipe has room.

    async def close(self) -> None:
        """Kill the worker and its children, and wait for it."""
        self._kill()
        await self.reading

    def _kill(self) -> None:
        # The group has the worker's children in it too. Its number is free once it has ended.
        if not self.reading.done():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)

    async def _read(self, stdout: asyncio.StreamReader) -> None:
        """Give each reply to the query that waits for it, until the worker ends."""
        try:
            with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    lengths = LENGTHS.unpack(await stdout.readexactly(LENGTHS.size))
                    header = json.loads(await stdout.readexactly(lengths[0]))
                    body = await stdout.readexactly(lengths[1])
                    waiter = self.waiting.pop(header["id"], None)
                    if waiter and not waiter.done():
                        waiter.set_result((header, body))
        finally:
            self._kill()
            self._stdin.close()
            self.feed.close()
            await self.process.wait()
            for waiter in self.waiting.values():
                if not waiter.done():
                    waiter.set_result(None)


class QueryService:
    """Answers users' queries, each of which sees every change made before it.

    Its worker starts at the first query.
    """

    def __init__(
        self,
        graph: KnowledgeGraph,
        deadline_s: float = 10.0,
        memory_bytes: int = 512 << 20,
        max_result_bytes: int = 32 << 20,
        concurrency: int = 4,
    ) -> None:
        self._graph = graph
        self._limits = {"seconds": deadline_s, "memory_bytes": memory_bytes}
        self._timeout_s = deadline_s + _LOADING_SECONDS
        self._max_result_bytes = max_result_bytes
        self._slots = asyncio.Semaphore(concurrency)
        self._sending = asyncio.Lock()
        self._ids = itertools.count()
        self._connection: _WorkerConnection | None = None
        self._tasks: set[asyncio.Task[Reply | None]] = set()
        self._closed = False

    def library(self) -> list[NamedQuery]:
        """Return the named queries."""
        return list(library().values())

    async def named(
        self,
        name: str,
        values: Mapping[str, str],
        accept: str | None = None,
        asker: Principal = ADMIN,
    ) -> tuple[str, bytes]:
        """Run a file of `queries/`. Raises UnknownName for a query, snapshot or policy."""
        query = named_query(name)
        query.check(values)
        bound = dict(values)
        policies = self._graph.ontology.policies
        for variable in query.variables:
            value = values.get(variable.name, "")
            may_be_gone = variable.kind == "snapshotEver" and ID_PATTERN.fullmatch(value)
            if variable.kind.startswith("snapshot") and not may_be_gone:
                # A query sees the whole graph. Only the names are the asker's own.
                seeing_all = replace(asker, may=ADMIN.may)
                bound[variable.name] = self._graph.snapshot(value, seeing_all).id
            elif variable.kind == "policy" and value not in policies:
                raise UnknownName("policy", value, policies)
        return await self.query(query.bind(bound), accept)

    async def query(
        self,
        text: str,
        accept: str | None = None,
        default_graphs: Sequence[str] = (),
        named_graphs: Sequence[str] = (),
    ) -> tuple[str, bytes]:
        """Run SPARQL. Return the answer's media type and body, or raise QueryError."""
        if len(text) > MAX_QUERY_CHARACTERS:
            detail = f"The query is longer than {MAX_QUERY_CHARACTERS:,} characters."
            raise QueryError("query_too_large", detail, "Split it up.")
        query = {
            "text": encodable(text),
            "accept": accept,
            "default_graphs": list(default_graphs),
            "named_graphs": list(named_graphs),
            "max_bytes": self._max_result_bytes,
        }
        await self._slots.acquire()
        # In a task of its own, so that a caller who gives up cannot leave half a frame behind.
        abandoned = asyncio.get_running_loop().create_future()
        task = asyncio.create_task(self._ask(query, abandoned))
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        try:
            reply = await asyncio.shield(task)
        finally:
            abandoned.set_result(None)
        if reply is None:
            raise QueryError("query_worker_lost", "The query worker stopped.", "Try it again.")
        header, body = reply
        if "error" in header:
            raise QueryError(*header["error"])
        return header["media_type"], body

    async def close(self) -> None:
        """Stop the worker, and wait for the queries under way to end."""
        self._closed = True
        if self._connection:
            await self._connection.close()
        await asyncio.gather(*self._tasks)

    def _finished(self, task: asyncio.Task[Reply | None]) -> None:
        """Free the slot of a query that has ended."""
        self._tasks.discard(task)
        self._slots.release()

    async def _ask(self, query: dict[str, Any], abandoned: asyncio.Future[None]) -> Reply | None:
        """Send a query and return the reply, or None if the worker was lost."""
        id = next(self._ids)
        connection = None
        answer: asyncio.Future[Reply | None] = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(self._timeout_s):
                async with self._sending:
                    connection = await self._connect()
                    connection.waiting[id] = answer
                    async for header, body in connection.feed.catch_up():
                        await connection.send(header, body)
                    await connection.send(
                        {"type": "query", "id": id, "query": query} | self._limits
                    )
                await asyncio.wait([answer, abandoned], return_when=asyncio.FIRST_COMPLETED)
                if not answer.done():
                    async with self._sending:
                        await connection.send({"type": "cancel", "id": id})
                return await answer
        except OSError:  # A timeout is one too. The next query starts a new worker.
            if connection:
                await connection.close()
            return None

    async def _connect(self) -> _WorkerConnection:
        """Return the connection to the worker, starting one if none is alive."""
        if not self._closed and (not self._connection or self._connection.reading.done()):
            process = await asyncio.create_subprocess_exec(
                *worker_command("query_worker"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=worker_environment(),
                start_new_session=True,
            )
            self._connection = _WorkerConnection(process, self._graph)
        if self._closed or not self._connection:
            if self._connection:
                await self._connection.close()
            raise BrokenPipeError
        return self._connection
