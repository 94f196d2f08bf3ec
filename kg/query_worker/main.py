"""The process that holds a copy of the graph, and forks a child for each query.

It never reads a query itself, so a crash, a deadline or a memory limit costs only that child, and
the copy stays warm. It has one thread, which makes the fork safe. It ends when its stdin closes.
A child adds a short history to its copy, and for a long one opens the indexer's checkpoint instead.
"""

import os
import selectors
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NoReturn

from pyoxigraph import RdfFormat, Store, parse

from ..core.errors import QueryError
from ..core.privacy import hide_private
from ..core.workers import (
    forbid_new_descriptors,
    forbid_sockets,
    frame_head,
    limit_self,
    read_frame,
)
from ..history.reader import Progress, Reader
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
        self._children: dict[int, _QueryProcess] = {}
        self._selector = selectors.DefaultSelector()

    def serve(self) -> None:
        """Handle frames and children's output until stdin closes."""
        self._selector.register(0, selectors.EVENT_READ)
        try:
            while True:
                for key, _ in self._selector.select():
                    if key.fd == 0:
                        self._handle(*read_frame())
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
                self._store.load(body, RdfFormat.N_QUADS)
            case "add":
                self._store.load(body, RdfFormat.N_QUADS)
            case "remove":
                for quad in parse(body, RdfFormat.N_QUADS):
                    self._store.remove(quad)
            case "query":
                self._fork(header, body)
            case "cancel":
                for child in self._children.values():
                    if child.request["id"] == header["id"]:
                        os.kill(child.pid, signal.SIGKILL)

    def _fork(self, request: Header, unwritten: bytes) -> None:
        """Start a child that answers a query."""
        reader, writer = os.pipe()
        pid = os.fork()
        if pid == 0:
            self._answer(request, unwritten, writer)
        os.close(writer)
        self._children[reader] = _QueryProcess(pid, request)
        self._selector.register(reader, selectors.EVENT_READ)

    def _answer(self, request: Header, unwritten: bytes, writer: int) -> NoReturn:
        """In the child: run the query under its limits, write the reply frame and exit."""
        status = 1
        try:
            for descriptor in (0, 1, *self._children):
                os.close(descriptor)
            os.nice(10)  # Executes come first.
            store, damaged = self._prepare(request, unwritten)
            try:
                media_type, body, warnings = evaluate(store, **request["query"])
                reply: Header = {"media_type": media_type, "warnings": warnings, "damaged": damaged}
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

    def _prepare(self, request: Header, unwritten: bytes) -> tuple[Store, list[str]]:
        """In the child: set its limits. Return the store to ask, and the damaged segments met."""
        if checkpoint := request.get("checkpoint"):
            store = Store.read_only(checkpoint)  # first, since its threads reserve much memory
            limit_self(request["seconds"], request["memory_bytes"])
            forbid_sockets()
            return store, []
        limit_self(request["seconds"], request["memory_bytes"])
        hide_private(self._store, request["viewer"])
        reader = Reader(Progress())
        if journal := request.get("journal"):
            reader.load_all(self._store, unwritten, **journal)
        forbid_new_descriptors()
        return self._store, reader.progress.damaged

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
    if code == -signal.SIGKILL:  # by the host, since no limit of a query's sends that
        return "query_worker_lost", "The query's process was killed.", "Try it again."
    return "query_failed", f"The query's process ended with status {code}.", "Try it again."


def _do_lazy_imports() -> None:
    """Do the imports that Python 3.15 puts off, since a query's process can open no file."""
    for name in sorted(getattr(sys, "lazy_modules", ())):
        with suppress(ImportError):  # some are names in a module
            import_module(name)


if __name__ == "__main__":
    _do_lazy_imports()
    QueryWorker().serve()
    os._exit(0)  # Freeing a large store takes longer than the system does to reclaim it.
