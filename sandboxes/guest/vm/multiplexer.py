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
from typing import TYPE_CHECKING, Any

from ..system.frames import CHUNK, Decoder, encode
from ..system.sockets import rights

if TYPE_CHECKING:
    from ..system.messages import AnyMessage, LineDataFrame

_READ_SIZE = 1 << 16
# With this much waiting to go either way, no more is taken in for that way.
_BACKLOG = CHUNK


class _Line:
    """One multiplexed socket, and what has yet to be written to it."""

    def __init__(self, number: int, connection: socket.socket) -> None:
        self.number = number
        self.socket = connection
        self.unsent: deque[tuple[memoryview, Sequence[int]]] = deque()
        self.is_ending = False


class Multiplexer:
    """Carries many sockets over one carrier. Call `pump` whenever the selector has something."""

    def __init__(
        self, carrier: socket.socket | SerialPort, selector: selectors.BaseSelector
    ) -> None:
        self.carrier = carrier
        self.selector = selector
        self.lines: dict[int, _Line] = {}
        self._decoder = Decoder(2 * CHUNK)
        self._outbox = bytearray()
        self._undelivered = 0
        self._watched: dict[int, int] = {}

    def on_message(self, message: Any, blob: bytes) -> None:
        """Handle a frame from the other end that is for no line."""
        raise NotImplementedError

    def export_fds(self, line: int, fds: list[int]) -> list[int | str]:
        """Take descriptors that came on a line, and return what stands for them on the carrier."""
        raise NotImplementedError

    def import_fds(self, passed: list[int | str]) -> list[int]:
        """Return new descriptors for what the other end's `export_fds` gave."""
        raise NotImplementedError

    def attach(self, number: int, connection: socket.socket) -> None:
        """Carry a socket as the line with this number."""
        connection.setblocking(False)
        self.lines[number] = _Line(number, connection)

    def detach(self, number: int) -> socket.socket:
        """Stop carrying a line, and return its socket, still open."""
        line = self.lines.pop(number)
        self._watch(line.socket.fileno(), None, read=False, write=False)
        self._drop_unsent(line)
        return line.socket

    def send(self, message: AnyMessage, blob: bytes = b"") -> None:
        """Queue a frame for the other end."""
        self._outbox += encode(message, blob)

    def pump(self, wait_s: float | None) -> None:
        """Move data both ways, waiting up to `wait_s` for some. Raises if the carrier fails."""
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
        has_space = len(self._outbox) < _BACKLOG
        for line in self.lines.values():
            reads = has_space and not line.is_ending
            self._watch(line.socket.fileno(), line, read=reads, write=bool(line.unsent))
        reads = self._undelivered < _BACKLOG
        self._watch(self.carrier.fileno(), None, read=reads, write=bool(self._outbox))

    def _watch(self, fd: int, line: _Line | None, read: bool, write: bool) -> None:
        """Set what the selector waits for on a line's descriptor, or on the carrier's."""
        events = (EVENT_READ if read else 0) | (EVENT_WRITE if write else 0)
        if events != self._watched.get(fd, 0):
            if self._watched.pop(fd, 0):
                self.selector.unregister(fd)
            if events:
                self._watched[fd] = self.selector.register(fd, events, line).events

    def _receive(self) -> None:
        """Read from the carrier, and handle each whole frame."""
        try:
            data = self.carrier.recv(CHUNK)
        except BlockingIOError:
            return
        if not data:
            raise EOFError("the machine has ended")
        self._decoder.feed(data)
        while frame := self._decoder.pop():
            message, blob = frame
            if message["op"] in ("data", "end"):
                self._deliver(message, blob)
            else:
                self.on_message(message, blob)

    def _deliver(self, message: LineDataFrame, blob: bytes) -> None:
        """Queue bytes for their line. A frame with none ends the line."""
        line = self.lines.get(message["line"])
        fds = self.import_fds(message["passed"])
        if line and blob:
            line.unsent.append((memoryview(blob), fds))
            self._undelivered += len(blob)
            return
        for fd in fds:
            close(fd)
        if line:
            line.is_ending = True

    def _read(self, line: _Line) -> None:
        """Read from a line, and queue that for the other end."""
        try:
            data, fds, _, _ = socket.recv_fds(line.socket, _READ_SIZE, 4)
        except BlockingIOError:
            return
        except OSError:
            data, fds = b"", []
        if data:
            passed = self.export_fds(line.number, fds) if fds else []
            self.send({"op": "data", "line": line.number, "passed": passed}, data)
        else:
            self.send({"op": "end", "line": line.number, "passed": []})
            self.detach(line.number).close()

    def _write(self, line: _Line) -> None:
        """Write what a line will take, and close it if it has ended."""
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


class SerialPort:
    """A serial port, with as much of a socket's interface as a carrier needs."""

    def __init__(self, fd: int) -> None:
        self._file = open(fd, "r+b", buffering=0)  # noqa: SIM115

    def fileno(self) -> int:
        """Return the port's descriptor."""
        return self._file.fileno()

    def recv(self, size: int) -> bytes:
        """Read some bytes. The port also reads as ended just after a boot, which it has not."""
        if not (data := self._file.read(min(size, _READ_SIZE))):
            raise BlockingIOError
        return data

    def send(self, data: bytes | bytearray) -> int:
        """Write what the port will take, and return the count."""
        if (count := self._file.write(data)) is None:
            raise BlockingIOError
        return count
