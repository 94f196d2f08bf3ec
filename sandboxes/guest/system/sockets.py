"""Frames and descriptors over a blocking Unix socket."""

from __future__ import annotations

import os
import select
import socket
import struct
import sys
from _socket import socketpair
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .frames import NO_LIMIT, Decoder, Frame, encode

if TYPE_CHECKING:
    from .messages import AnyMessage

_LINUX = sys.platform == "linux"
_READ_SIZE = 1 << 16
_ANCILLARY_SIZE = 256
_SOL_SOCKET, _SCM_RIGHTS = int(socket.SOL_SOCKET), int(socket.SCM_RIGHTS)
_SCM_CREDENTIALS = 2
# Many wardens share one socket to their parent, so each request has to be one packet.
PACKETS = socket.SOCK_SEQPACKET if _LINUX else socket.SOCK_DGRAM
STREAM = socket.SOCK_STREAM
_Socket = socket.SocketType
_UNIX = socket.AF_UNIX


def pair(kind: int = STREAM) -> tuple[int, int]:
    """Return the two descriptors of a new Unix socket pair."""
    near, far = socketpair(_UNIX, kind)
    return near.detach(), far.detach()


def rights(fds: Sequence[int]) -> list[tuple[int, int, bytes]]:
    """Return the ancillary data for `sendmsg` that passes these descriptors."""
    return [(_SOL_SOCKET, _SCM_RIGHTS, array("i", fds).tobytes())] if fds else []


def is_readable(fd: int, within_s: float) -> bool:
    """Return whether a descriptor can be read within that time."""
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(within_s * 1000))


class Wire:
    """One end of a socket that carries frames. It refuses a frame of over `limit` bytes."""

    def __init__(self, fd: int, limit: int = NO_LIMIT, kind: int = STREAM) -> None:
        self.fd = fd
        self.socket = _Socket(_UNIX, kind, 0, fd)
        self.socket.setblocking(True)
        self.fds: list[int] = []  # received, and not yet taken
        self.sender = 0  # the process that last wrote, once `identify_sender` has been called
        self._decoder = Decoder(limit)
        self.pop = self._decoder.pop
        self.has_unread = self._decoder.has_unread

    def identify_sender(self) -> None:
        """Have the kernel name each writer in `sender`, by its id in our own PID namespace."""
        if _LINUX:
            self.socket.setsockopt(_SOL_SOCKET, socket.SO_PASSCRED, 1)

    def set_send_timeout(self, seconds: int) -> None:
        """Make a send fail after this long, so that a stopped peer cannot hold us for ever."""
        self.socket.setsockopt(_SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", seconds, 0))

    def send(self, message: AnyMessage, blob: bytes = b"", fds: Sequence[int] = ()) -> None:
        """Send one frame, and pass copies of `fds` with it."""
        data = encode(message, blob)
        if fds:
            data = data[self.socket.sendmsg([data], rights(fds)) :]
        if data:
            self.socket.sendall(data)

    def fill(self, take_fds: bool = False) -> bool:
        """Read once, for `pop` to decode. Returns False at the end of the stream."""
        data = self.read(take_fds)
        self._decoder.feed(data)
        return bool(data)

    def read(self, take_fds: bool = False) -> bytes:
        """Read once and return the bytes, which are empty at the end of the stream."""
        try:
            if take_fds:
                data, ancillary, _, _ = self.socket.recvmsg(_READ_SIZE, _ANCILLARY_SIZE)
                for _, kind, values in ancillary:
                    numbers = array("i", values)
                    if kind == _SCM_RIGHTS:
                        self.fds += numbers
                    elif kind == _SCM_CREDENTIALS and data:  # the stream's end names no one
                        self.sender = numbers[0]
            else:
                data = self.socket.recv(_READ_SIZE)
        except ConnectionError:
            return b""
        return data

    def receive(self, take_fds: bool = False) -> Frame:
        """Wait for the next frame and return it. Raises EOFError at the end of the stream."""
        while (frame := self.pop()) is None:
            if not self.fill(take_fds):
                raise EOFError
        return frame

    def take_fds(self) -> list[int]:
        """Return the descriptors received so far, which the caller must close."""
        taken, self.fds = self.fds, []
        return taken

    def close_fds(self) -> None:
        """Close the descriptors that were received and not taken."""
        while self.fds:
            os.close(self.fds.pop())

    def close(self) -> None:
        """Close the socket."""
        self.socket.close()
