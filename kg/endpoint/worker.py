"""The service's end of a worker process: starting it, sending it frames, and awaiting replies."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import subprocess
from collections.abc import AsyncIterator, Iterable
from typing import Any

from ..core.workers import LENGTHS, frame_head, worker_environment
from ..graph import KnowledgeGraph
from .feed import Frame, WorkerFeed

_SLICE = 1 << 18


class WorkerConnection:
    """One worker process, and the requests that wait for it."""

    def __init__(self, process: asyncio.subprocess.Process, graph: KnowledgeGraph) -> None:
        assert process.stdin and process.stdout
        self._process = process
        self._feed = WorkerFeed(graph)
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[Frame | None]] = {}
        self._stdin = process.stdin
        self.reading = asyncio.create_task(self._read(process.stdout))

    async def catch_up(self) -> None:
        """Bring the worker's copy of the graph up to date."""
        async for header, body in self._feed.catch_up():
            await self.send(header, body)

    async def replace_transient(self, lines: Iterable[str]) -> None:
        """Give the worker these lines of N-Quads, in place of those that it was given last."""
        for header, body in self._feed.replace_transient(set(lines)):
            await self.send(header, body)

    async def request(
        self, header: dict[str, Any], body: bytes = b""
    ) -> tuple[int, asyncio.Future[Frame | None]]:
        """Send a request. Return its id, and its reply to come: None if the worker ends first."""
        id = next(self._ids)
        reply = self._waiting[id] = asyncio.get_running_loop().create_future()
        await self.send(header | {"id": id}, body)
        return id, reply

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
        await asyncio.shield(self.reading)

    def _kill(self) -> None:
        # The group has the worker's children in it too. Its number is free once it has ended.
        if not self.reading.done():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def _read(self, stdout: asyncio.StreamReader) -> None:
        """Give each reply to the request that waits for it, until the worker ends."""
        try:
            with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    lengths = LENGTHS.unpack(await stdout.readexactly(LENGTHS.size))
                    header = json.loads(await stdout.readexactly(lengths[0]))
                    body = await stdout.readexactly(lengths[1])
                    waiter = self._waiting.pop(header["id"], None)
                    if waiter and not waiter.done():
                        waiter.set_result((header, body))
        finally:
            self._kill()
            self._stdin.close()
            self._feed.close()
            await self._process.wait()
            for waiter in self._waiting.values():
                if not waiter.done():
                    waiter.set_result(None)


class Worker:
    """A process that is started at first need, and again after it has ended."""

    def __init__(self, command: list[str], graph: KnowledgeGraph) -> None:
        self._command = command
        self._graph = graph
        self._sending = asyncio.Lock()
        self._connection: WorkerConnection | None = None
        self._is_closed = False

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[WorkerConnection]:
        """Yield the connection to one sender at a time. Raise BrokenPipeError once closed."""
        async with self._sending:
            if not self._is_closed and (not self._connection or self._connection.reading.done()):
                process = await asyncio.create_subprocess_exec(
                    *self._command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=worker_environment(),
                    start_new_session=True,
                )
                self._connection = WorkerConnection(process, self._graph)
            if self._is_closed or not self._connection:
                await self.kill()
                raise BrokenPipeError
            yield self._connection

    async def kill(self) -> None:
        """End the process, if there is one."""
        if self._connection:
            await self._connection.close()

    async def close(self) -> None:
        """End the process, and start no other."""
        self._is_closed = True
        await self.kill()
