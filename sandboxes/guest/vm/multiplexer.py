"""Many Unix sockets over one stream of bytes, which is all that leads into a virtual machine.

Each socket is a numbered *line*. When the service passes a socket over a line, that opens another,
so the agent works inside a machine just as it does on the host. Both ends use this class.
"""

from __future__ import annotations

import selectors
import socket
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from os import close
from selectors import EVENT_READ, EVENT_WRITE

from ..system.frames import CHUNK, Decoder, Message, encode
from ..system.sockets import rights

_READ_SIZE = 1 << 16
# With this much waiting to go either way, no more is taken in for that way.
_BACKLOG = CHUNK


class _Line:
    def __init__(self, number: int, connection: socket.socket) -> None:
        self.number, self.socket = number, connection
        self.unsent: deque[tuple[memoryview, Sequence[int]]] = deque()
        self.is_ending = False


class Multiplexer:
    """Call `pump` whenever the selector has something. It raises if the carrier fails."""

    def __init__(self, carrier: socket.socket | Port, selector: selectors.BaseSelector) -> None:
        self.carrier, self.selector = carrier, selector
        self.lines: dict[int, _Line] = {}
        self._decoder = Decoder(2 * CHUNK)
        self._outbox = bytearray()
        self._undelivered = 0
        self._watched: dict[int, int] = {}

    def on_order(self, message: Message, blob: bytes) -> None:
        """A frame from the other end that is for no line."""
        raise NotImplementedError

    def describe(self, line: int, fds: list[int]) -> list[int | str]:
        """Take descriptors that came on a line, and say what the other end should pass instead."""
        raise NotImplementedError

    def recreate(self, passed: list[int | str]) -> list[int]:
        raise NotImplementedError

    def attach(self, number: int, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.lines[number] = _Line(number, connection)

    def detach(self, number: int) -> socket.socket:
        line = self.lines.pop(number)
        self._watch(line.socket.fileno(), 0, None)
        self._drop_unsent(line)
        return line.socket

    def say(self, message: Message, blob: bytes = b"") -> None:
        self._outbox += encode(message, blob)

    def pump(self, wait_s: float | None) -> None:
        self.flush()
        for key, events in self.selector.select(wait_s):
            if key.data is None:
                if events & EVENT_READ:
                    self._receive()
            elif self.lines.get(key.data.number) is key.data and events & EVENT_READ:
                self._read(key.data)
        self.flush()

    def flush(self) -> None:
        """Write all that will go without waiting, and watch for room for the rest."""
        for line in list(self.lines.values()):
            self._write(line)
        with suppress(BlockingIOError):
            while self._outbox:
                del self._outbox[: self.carrier.send(self._outbox[:CHUNK])]
        reads = EVENT_READ * (len(self._outbox) < _BACKLOG)
        for line in self.lines.values():
            events = reads * (not line.is_ending) | EVENT_WRITE * bool(line.unsent)
            self._watch(line.socket.fileno(), events, line)
        events = EVENT_READ * (self._undelivered < _BACKLOG) | EVENT_WRITE * bool(self._outbox)
        self._watch(self.carrier.fileno(), events, None)

    def _watch(self, fd: int, events: int, line: _Line | None) -> None:
        if events != self._watched.get(fd, 0):
            if self._watched.pop(fd, 0):
                self.selector.unregister(fd)
            if events:
                self._watched[fd] = self.selector.register(fd, events, line).events

    def _receive(self) -> None:
        try:
            data = self.carrier.recv(CHUNK)
        except BlockingIOError:
            return
        if not data:
            raise EOFError("the machine has ended")
        self._decoder.feed(data)
        while frame := self._decoder.pop():
            message, blob = frame
            if message["op"] not in ("data", "end"):
                self.on_order(message, blob)
                continue
            line, fds = self.lines.get(message["line"]), self.recreate(message.get("passed", []))
            if line and blob:
                line.unsent.append((memoryview(blob), fds))
                self._undelivered += len(blob)
                continue
            for fd in fds:
                close(fd)
            if line:
                line.is_ending = True

    def _read(self, line: _Line) -> None:
        try:
            data, fds, _, _ = socket.recv_fds(line.socket, _READ_SIZE, 4)
        except BlockingIOError:
            return
        except OSError:
            data, fds = b"", []
        if data:
            passed = {"passed": self.describe(line.number, fds)} if fds else {}
            self.say({"op": "data", "line": line.number, **passed}, data)
        else:
            self.say({"op": "end", "line": line.number})
            self.detach(line.number).close()

    def _write(self, line: _Line) -> None:
        while line.unsent:
            data, fds = line.unsent[0]
            try:
                sent = line.socket.sendmsg([data], rights(fds))
            except BlockingIOError:
                return
            except OSError:  # reading will find that it has closed
                self._drop_unsent(line)
                break
            self._undelivered -= sent
            for fd in fds:
                close(fd)
            line.unsent[0] = (data[sent:], ())
            if sent == len(data):
                line.unsent.popleft()
        if line.is_ending:
            self.detach(line.number).close()

    def _drop_unsent(self, line: _Line) -> None:
        while line.unsent:
            data, fds = line.unsent.pop()
            self._undelivered -= len(data)
            for fd in fds:
                close(fd)


class Port:
    """A serial port, with as much of a socket's interface as a carrier needs."""

    def __init__(self, fd: int) -> None:
        self._file = open(fd, "r+b", buffering=0)  # noqa: SIM115

    def fileno(self) -> int:
        return self._file.fileno()

    def recv(self, size: int) -> bytes:
        """It also reads as ended for a moment after a boot or a restore, which it has not."""
        if not (data := self._file.read(min(size, _READ_SIZE))):
            raise BlockingIOError
        return data

    def send(self, data: bytes | bytearray) -> int:
        if (count := self._file.write(data)) is None:
            raise BlockingIOError
        return count
