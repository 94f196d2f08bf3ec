"""Many Unix sockets over one stream of bytes, which is all that leads into a virtual machine.

Each socket is a numbered *line*. When the service passes a socket over a line, that opens another,
so the agent works inside a machine just as it does on the host. Both ends use this class.

A guest's connection to the proxy is a *paced* line. Its sender waits for `room`, so that a guest
which leaves a download unread holds up no other line.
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
    from ..system.messages import AnyMessage
    from ..system.messages.vm import LineDataFrame, LinePaceFrame

_READ_SIZE = 1 << 16
# With this much waiting to go either way, no more is taken in for that way.
_BACKLOG = CHUNK
_WINDOW = 1 << 18  # what may be on its way on a paced line


class _Line:
    """One multiplexed socket, and what has yet to be written to it."""

    def __init__(self, number: int, connection: socket.socket, is_paced: bool) -> None:
        self.number = number
        self.socket = connection
        self.unsent: deque[tuple[memoryview, Sequence[int]]] = deque()
        self.is_ending = False
        self.is_paced = is_paced
        self.room = _WINDOW  # what may be read from it. Only a paced line's goes down.
        self.unwritten = 0  # the bytes in `unsent`, if it is paced
        self.is_read_out = False  # a paced line's socket has no more to send
        self.is_shutting = False  # nor has the socket at its other end


class Multiplexer:
    """Carries many sockets over one carrier. Call `pump` whenever the selector has something."""

    # Whether a paced line stays open for the answer, once its socket has no more to send.
    awaits_answers = False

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

    def on_readable(self, number: int) -> None:
        """Take what has come on a line's socket."""
        self._read(self.lines[number])

    def attach(self, number: int, connection: socket.socket, is_paced: bool = False) -> None:
        """Carry a socket as the line with this number."""
        connection.setblocking(False)
        self.lines[number] = _Line(number, connection, is_paced)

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
                self.on_readable(key.data.number)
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
            reads = has_space and line.room > 0 and not (line.is_ending or line.is_read_out)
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
            elif message["op"] in ("room", "shut"):
                self._pace(message)
            else:
                self.on_message(message, blob)

    def _deliver(self, message: LineDataFrame, blob: bytes) -> None:
        """Queue bytes for their line. A frame with none ends the line."""
        line = self.lines.get(message["line"])
        fds = self.import_fds(message["passed"])
        if line and blob:
            line.unsent.append((memoryview(blob), fds))
            self._count_unwritten(line, len(blob))
            if line.unwritten > _WINDOW:
                raise ValueError("more came on a line than it had room for")
            return
        for fd in fds:
            close(fd)
        if line:
            line.is_ending = True

    def _pace(self, message: LinePaceFrame) -> None:
        """Note that a paced line's other end has written some bytes, or has no more to send."""
        if (line := self.lines.get(message["line"])) and line.is_paced:
            line.room = min(line.room + int(message["size"]), _WINDOW)
            line.is_shutting |= message["op"] == "shut"

    def _count_unwritten(self, line: _Line, size: int) -> None:
        """Count bytes that wait for a line. A paced line's do not stop the carrier being read."""
        if line.is_paced:
            line.unwritten += size
        else:
            self._undelivered += size

    def _end(self, line: _Line) -> None:
        """Close a line at both ends."""
        self.send({"op": "end", "line": line.number, "passed": []})
        self.detach(line.number).close()

    def _read(self, line: _Line) -> None:
        """Read from a line, and queue that for the other end."""
        try:
            data, fds, _, _ = socket.recv_fds(line.socket, min(_READ_SIZE, line.room), 4)
        except BlockingIOError:
            return
        except OSError:
            return self._end(line)
        if data:
            line.room -= len(data) if line.is_paced else 0
            passed = self.export_fds(line.number, fds) if fds else []
            self.send({"op": "data", "line": line.number, "passed": passed}, data)
        elif line.is_paced and self.awaits_answers:
            line.is_read_out = True
            self.send({"op": "shut", "line": line.number, "size": 0})
        else:
            self._end(line)

    def _write(self, line: _Line) -> None:
        """Write what a line will take, and close it if it has ended."""
        while line.unsent:
            data, fds = line.unsent[0]
            try:
                sent = line.socket.sendmsg([data], rights(fds))
            except BlockingIOError:
                return
            except OSError:  # reading will find that it has closed, unless that is over
                if line.is_read_out:
                    return self._end(line)
                self._drop_unsent(line)
                break
            self._count_unwritten(line, -sent)
            if line.is_paced:
                self.send({"op": "room", "line": line.number, "size": sent})
            for fd in fds:
                close(fd)
            line.unsent[0] = (data[sent:], ())
            if sent == len(data):
                line.unsent.popleft()
        if line.is_ending:
            self.detach(line.number).close()
        elif line.is_shutting:
            line.is_shutting = False
            with suppress(OSError):
                line.socket.shutdown(socket.SHUT_WR)

    def _drop_unsent(self, line: _Line) -> None:
        while line.unsent:
            data, fds = line.unsent.pop()
            self._count_unwritten(line, -len(data))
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
