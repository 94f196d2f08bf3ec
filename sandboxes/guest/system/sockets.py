"""Frames and descriptors over a blocking Unix socket."""

from __future__ import annotations

import socket
import struct
import sys
from _socket import socketpair
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .frames import NO_LIMIT, Decoder, Frame, Message, encode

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
_Socket, _UNIX = socket.SocketType, socket.AF_UNIX


def pair(kind: int = STREAM) -> tuple[int, int]:
    near, far = socketpair(_UNIX, kind)
    return near.detach(), far.detach()


def rights(fds: Sequence[int]) -> list[tuple[int, int, bytes]]:
    return [(_SOL_SOCKET, _SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []


class Wire:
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
        """The kernel then names the writer, by its id in our own PID namespace."""
        if _LINUX:
            self.socket.setsockopt(_SOL_SOCKET, socket.SO_PASSCRED, 1)

    def limit_waiting(self, seconds: int) -> None:
        """A peer that has stopped must not hold a warden for ever."""
        self.socket.setsockopt(_SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", seconds, 0))

    def send(
        self, message: AnyMessage | Message, blob: bytes = b"", fds: Sequence[int] = ()
    ) -> None:
        data = encode(message, blob)
        if fds:
            data = data[self.socket.sendmsg([data], rights(fds)) :]
        if data:
            self.socket.sendall(data)

    def fill(self, take_fds: bool = False) -> bool:
        """Read once. False at the end of the stream."""
        data = self.read(take_fds)
        self._decoder.feed(data)
        return bool(data)

    def read(self, take_fds: bool = False) -> bytes:
        try:
            if take_fds:
                data, ancillary, _, _ = self.socket.recvmsg(_READ_SIZE, _ANCILLARY_SIZE)
                for _, kind, values in ancillary:
                    numbers = struct.unpack(f"{len(values) // 4}i", values)
                    if kind == _SCM_RIGHTS:
                        self.fds += numbers
                    elif kind == _SCM_CREDENTIALS:
                        self.sender = numbers[0]
            else:
                data = self.socket.recv(_READ_SIZE)
        except ConnectionError:
            return b""
        return data

    def receive(self, take_fds: bool = False) -> Frame:
        while (frame := self.pop()) is None:
            if not self.fill(take_fds):
                raise EOFError
        return frame

    def take_fds(self) -> list[int]:
        taken, self.fds = self.fds, []
        return taken

    def close(self) -> None:
        self.socket.close()
