"""Frames to and from one warden, driven by the event loop with no task of their own."""

from __future__ import annotations

import asyncio
import os
import socket
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from ..guest.system.frames import GUEST_LIMIT, Decoder, FrameError
from ..guest.system.sockets import rights

_READ_SIZE = 1 << 18


class Listener(Protocol):
    """The current user of a link, which gets its frames."""

    def on_frame(self, link: Link, message: Any, blob: bytes) -> None:
        """Handle a frame. Its message has an `op`, and nothing else has been checked."""

    def on_close(self, link: Link, reason: str) -> None:
        """Handle the end of the other side. It is not called for `Link.close`."""


class Link:
    """The service's end of a socket that carries frames, which it gives to `listener`.

    A link passes from one user to the next, and each sets `listener` to itself. One that expects a
    descriptor sets `expects_fds`, and takes it from `fds`.
    """

    def __init__(
        self, connection: socket.socket, listener: Listener, limit: int = 2 * GUEST_LIMIT
    ) -> None:
        self.listener = listener
        self.fds: list[int] = []
        self.expects_fds = False
        self.closed = False
        self._socket = connection
        self._decoder = Decoder(limit)
        self._unsent: deque[tuple[memoryview, Sequence[int]]] = deque()
        self._waits_to_write = False
        self._loop = asyncio.get_running_loop()
        self._is_paused = True
        connection.setblocking(False)
        self.resume()

    def pause(self) -> None:
        """Stop reading until `resume`."""
        if not self._is_paused:
            self._is_paused = True
            self._loop.remove_reader(self._socket.fileno())

    def resume(self) -> None:
        """Read frames as they come."""
        if self._is_paused and not self.closed:
            self._is_paused = False
            self._loop.add_reader(self._socket.fileno(), self._read)

    def shut_reading(self) -> None:
        """End the link once what was sent so far is read. No later send by the peer succeeds."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def send(self, frames: bytes, fds: Sequence[int] = ()) -> None:
        """Queue frames without waiting or raising. The descriptors are closed once sent."""
        self._unsent.append((memoryview(frames), fds))
        if self.closed:
            self._drop_unsent()
        elif not self._waits_to_write:
            self._write()

    def close(self) -> None:
        """Close the socket, and drop what is unsent. The listener is not told."""
        if not self.closed:
            self.closed = True
            self.pause()
            self._watch_writable(False)
            self._socket.close()
            self._drop_unsent()
            _close_all(self.fds)

    def _write(self) -> None:
        """Send as much of the queue as the socket takes."""
        while self._unsent:
            data, fds = self._unsent[0]
            try:
                sent = self._socket.sendmsg([data], rights(fds))
            except BlockingIOError:
                return self._watch_writable(True)
            except OSError:  # the next read reports the cause
                self._drop_unsent()
                break
            _close_all(fds)
            if sent < len(data):  # even if it would take more by now: others get their turn
                self._unsent[0] = (data[sent:], ())
                return self._watch_writable(True)
            self._unsent.popleft()
        self._watch_writable(False)

    def _watch_writable(self, wanted: bool) -> None:
        if wanted and not self._waits_to_write:
            self._loop.add_writer(self._socket.fileno(), self._write)
        elif self._waits_to_write and not wanted:
            self._loop.remove_writer(self._socket.fileno())
        self._waits_to_write = wanted

    def _drop_unsent(self) -> None:
        while self._unsent:
            _close_all(self._unsent.pop()[1])

    def _read(self) -> None:
        """Read once, and give each whole frame to the listener."""
        try:
            if self.expects_fds:
                data, fds, _, _ = socket.recv_fds(self._socket, _READ_SIZE, 1)
                self.fds += fds
            else:
                data = self._socket.recv(_READ_SIZE)
            if not data:
                raise ConnectionError("the sandbox's process has ended")
            self._decoder.feed(data)
            while not self.closed and (frame := self._decoder.pop()):
                self.listener.on_frame(self, *frame)
        except BlockingIOError:
            pass
        except Exception as cause:  # whatever it is, no listener may be left waiting
            self.close()
            self.listener.on_close(self, str(cause))
            if not isinstance(cause, (OSError, FrameError)):
                raise


def _close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)
