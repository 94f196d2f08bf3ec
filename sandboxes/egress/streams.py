"""One TCP connection, on which every kind of failure is an OSError.

It is not asyncio's own pair of streams, which copy each byte twice more, and which drop what came
before a reset, though that may be a whole answer.
"""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections import deque
from typing import cast

_BUFFER_BYTES = 1 << 18
_LONGEST_HEAD = 1 << 16


class Streams(asyncio.Protocol):
    """Both directions of a connection, each with one user at a time."""

    _transport: asyncio.Transport
    # Beneath any TLS. Reading is paused here: uvloop's TLS drops what it holds if the end comes.
    _tcp: asyncio.Transport

    def __init__(self) -> None:
        self._unread: deque[bytes] = deque()
        self._unread_bytes = 0
        self._has_news = asyncio.Event()
        self._has_room = asyncio.Event()
        self._has_room.set()
        self._is_at_end = self._was_reset = self._is_tls = self._is_paused = False

    @classmethod
    async def open(cls, to: tuple[str, int] | socket.socket) -> Streams:
        """Connect to an IP address and port, or take over a socket that is connected."""
        loop = asyncio.get_running_loop()
        if isinstance(to, socket.socket):
            return (await loop.create_connection(cls, sock=to))[1]
        return (await loop.create_connection(cls, *to))[1]

    async def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        """Begin TLS as the client, and verify that the server is `host`."""
        loop = asyncio.get_running_loop()
        self._is_tls = True
        if self._unread:  # which would pass for a part of what the verified server says
            raise ConnectionResetError
        secured = await loop.start_tls(self._open_transport, self, context, server_hostname=host)
        if secured is None:
            raise ConnectionResetError
        self._transport = secured

    async def read(self, most: int = 2 * _BUFFER_BYTES) -> bytes:
        """Return the next bytes, or none at the end."""
        while not self._unread:
            if self._was_reset:
                raise ConnectionResetError
            if self._is_at_end:
                return b""
            if self._is_paused and not self._tcp.is_closing():
                self._is_paused = False
                self._tcp.resume_reading()
            self._has_news.clear()
            await self._has_news.wait()
        data = self._unread.popleft()
        if len(data) > most:
            self._unread.appendleft(data[most:])
            data = data[:most]
        self._unread_bytes -= len(data)
        return data

    async def read_head(self) -> bytes:
        """Return an HTTP head and nothing after it, or no bytes if none comes."""
        head = bytearray()
        while not head.endswith(b"\r\n\r\n"):
            if len(head) > _LONGEST_HEAD or not (byte := await self.read(1)):
                return b""
            head += byte
        return bytes(head)

    def queue(self, data: bytes) -> None:
        """Send a few bytes without waiting, unless the connection has closed."""
        if not self._transport.is_closing():
            self._transport.write(data)

    async def write(self, pieces: list[bytes] | None) -> None:
        """Send bytes, and wait while the other side is behind."""
        for piece in pieces or ():
            self._open_transport.write(piece)
        await self._has_room.wait()

    async def flush(self) -> None:
        """Wait until the kernel has all that was written, or the connection has closed."""
        if not self._transport.is_closing():
            self._transport.set_write_buffer_limits(0)
            await self._has_room.wait()

    def end_writing(self) -> None:
        """Tell the other side that no more will come, if the connection can still do that."""
        if not self._transport.is_closing() and self._transport.can_write_eof():
            self._transport.write_eof()

    def close(self) -> None:
        """Close at once, and drop what is unsent."""
        self._transport.abort()

    @property
    def _open_transport(self) -> asyncio.Transport:
        if self._transport.is_closing():  # for which uvloop would raise RuntimeError
            raise ConnectionResetError
        return self._transport

    # What the transport calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = self._tcp = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._unread.append(data)
        self._unread_bytes += len(data)
        self._has_news.set()
        if self._unread_bytes > _BUFFER_BYTES and not (self._is_paused or self._tcp.is_closing()):
            self._is_paused = True
            self._tcp.pause_reading()

    def eof_received(self) -> bool:
        self._is_at_end = True
        self._has_news.set()
        return not self._is_tls  # to stay open for writing, which TLS cannot

    def connection_lost(self, exc: Exception | None) -> None:
        self._was_reset = exc is not None and not self._is_at_end
        self._is_at_end = True
        self._has_news.set()
        self._has_room.set()

    def pause_writing(self) -> None:
        self._has_room.clear()

    def resume_writing(self) -> None:
        self._has_room.set()
