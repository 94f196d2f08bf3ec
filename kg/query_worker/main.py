"""The process that holds a copy of the graph, and forks a child for each query.

It never reads a query itself, so a crash, a deadline or a memory limit costs only that child, and
the copy stays warm. It has one thread, which makes the fork safe. It ends when its stdin closes.
"""

import json
import os
import selectors
import signal
import sys
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NoReturn

from pyoxigraph import Quad, RdfFormat, Store, parse

from ..core.errors import QueryError
from ..core.history import KEPT, Execution, execution_quads
from ..core.principals import ADMIN, stand_in_quads
from ..core.terms import HISTORY, minted
from ..core.workers import LENGTHS, forbid_new_descriptors, frame_head, limit_self
from .evaluation import evaluate

Header = dict[str, Any]


@dataclass
class _QueryProcess:
    """A forked child that answers one query, and what it has written so far."""

    pid: int
    request: Header
    output: bytearray = field(default_factory=bytearray)


class QueryWorker:
    """Applies the service's frames to a copy of the graph, and relays its children's answers."""

    def __init__(self) -> None:
        self._store = Store()
        self._executions: deque[list[Quad]] = deque()
        self._children: dict[int, _QueryProcess] = {}
        self._selector = selectors.DefaultSelector()

    def serve(self) -> None:
        """Handle frames and children's output until stdin closes."""
        self._selector.register(0, selectors.EVENT_READ)
        try:
            while True:
                for key, _ in self._selector.select():
                    if key.fd == 0:
                        header_length, body_length = LENGTHS.unpack(_read(LENGTHS.size))
                        self._handle(json.loads(_read(header_length)), _read(body_length))
                    else:
                        self._collect(key.fd)
        except (EOFError, BrokenPipeError):
            for child in self._children.values():
                os.kill(child.pid, signal.SIGKILL)
                os.waitpid(child.pid, 0)

    def _handle(self, header: Header, body: bytes) -> None:
        """Act on one frame from the service."""
        match header["type"]:
            case "reset":
                self._store = Store()
                self._executions.clear()
            case "add":
                self._store.load(body, RdfFormat.N_QUADS)
            case "remove":
                for quad in parse(body, RdfFormat.N_QUADS):
                    self._store.remove(quad)
            case "executions":
                self._record(json.loads(body))
            case "query":
                self._fork(header)
            case "cancel":
                for child in self._children.values():
                    if child.request["id"] == header["id"]:
                        os.kill(child.pid, signal.SIGKILL)

    def _record(self, rows: list[list[Any]]) -> None:
        """Add executions to the copy, and drop the oldest ones."""
        while len(self._executions) + len(rows) > KEPT:
            for quad in self._executions.popleft():
                self._store.remove(quad)
        for fields, snapshot, rung, principal in rows:
            execution = Execution(*fields)
            self._executions.append(list(execution_quads(execution, snapshot, rung, principal)))
            self._store.extend(self._executions[-1])
            name = execution.principal
            if name != ADMIN.name and principal == minted("principal", name).value:
                self._store.extend(stand_in_quads(name, HISTORY))  # it has since been removed

    def _fork(self, request: Header) -> None:
        """Start a child that answers a query."""
        reader, writer = os.pipe()
        pid = os.fork()
        if pid == 0:
            self._answer(request, writer)
        os.close(writer)
        self._children[reader] = _QueryProcess(pid, request)
        self._selector.register(reader, selectors.EVENT_READ)

    def _answer(self, request: Header, writer: int) -> NoReturn:
        """In the child: run the query under its limits, write the reply frame and exit."""
        status = 1
        try:
            for descriptor in (0, 1, *self._children):
                os.close(descriptor)
            os.nice(10)  # Executes come first.
            limit_self(request["seconds"], request["memory_bytes"])
            forbid_new_descriptors()
            try:
                media_type, body = evaluate(self._store, **request["query"])
                reply: Header = {"media_type": media_type}
            except QueryError as error:
                reply, body = {"error": [error.code, error.detail, error.fix]}, b""
            except MemoryError:
                os.abort()  # As the engine does.
            with open(writer, "wb") as pipe:
                pipe.write(frame_head(reply | {"id": request["id"]}, len(body)))
                pipe.write(body)
            status = 0
        finally:
            os._exit(status)

    def _collect(self, reader: int) -> None:
        """Read a child's output. At its end, pass on its reply or the reason that it died."""
        child = self._children[reader]
        if chunk := os.read(reader, 1 << 20):
            child.output += chunk
            return
        self._selector.unregister(reader)
        os.close(reader)
        del self._children[reader]
        code = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])
        if code != 0:
            reply = {"id": child.request["id"], "error": _exit_error(code, child.request)}
            child.output = bytearray(frame_head(reply))
        sys.stdout.buffer.write(child.output)
        sys.stdout.buffer.flush()


def _exit_error(code: int, request: Header) -> tuple[str, str, str]:
    """Return the code, cause and fix for a query whose process ended with this status."""
    narrow = "Narrow it: patterns that share no variable multiply their rows."
    if code == -signal.SIGALRM:
        return "query_timeout", f"The query took more than {request['seconds']:g} s.", narrow
    if code == -signal.SIGABRT:
        detail = f"The query needed more than {request['memory_bytes'] >> 20} MiB of memory."
        return "query_memory", detail, narrow
    if code in (-signal.SIGSEGV, -signal.SIGBUS):
        detail = "The query is too long or too deeply nested for the engine."
        return "query_too_complex", detail, "Use fewer brackets, terms and UNIONs."
    return "query_failed", f"The query's process ended with status {code}.", "Try it again."


def _read(length: int) -> bytes:
    """Read exactly `length` bytes of stdin, unbuffered so that the selector sees every frame."""
    chunks: list[bytes] = []
    while length:
        chunks.append(os.read(0, min(length, 1 << 20)))
        if not chunks[-1]:
            raise EOFError
        length -= len(chunks[-1])
    return b"".join(chunks)


if __name__ == "__main__":
    QueryWorker().serve()
    os._exit(0)  # Freeing a large store takes longer than the system does to reclaim it.
