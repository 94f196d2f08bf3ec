"""One TCP connection, on which every kind of failure is an OSError."""

from __future__ import annotations

import asyncio
import socket
import ssl

BUFFER_BYTES = 1 << 18


class _Reader(asyncio.StreamReader):
    """Keeps what came before a reset, which the base class would drop. It may be a whole answer."""

    was_reset = False

    def set_exception(self, exc: BaseException) -> None:
        self.was_reset = True
        self.feed_eof()


class Streams:
    """Both directions of a connection. uvloop raises RuntimeError for one that has closed."""

    def __init__(self, reader: _Reader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def open(cls, to: tuple[str, int] | socket.socket) -> Streams:
        """Connect to an IP address and port, or take over a socket that is connected."""
        loop = asyncio.get_running_loop()
        reader = _Reader(BUFFER_BYTES)
        protocol = asyncio.StreamReaderProtocol(reader)
        if isinstance(to, socket.socket):
            transport, _ = await loop.create_connection(lambda: protocol, sock=to)
        else:
            transport, _ = await loop.create_connection(lambda: protocol, *to)
        return cls(reader, asyncio.StreamWriter(transport, protocol, reader, loop))

    async def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        """Begin TLS as the client, and verify that the server is `host`."""
        await self._open_writer.start_tls(context, server_hostname=host)

    async def read(self, most: int = 4 * BUFFER_BYTES) -> bytes:
        """Return the next bytes, or none at the end."""
        data = await self._reader.read(most)
        if not data and self._reader.was_reset:
            raise ConnectionResetError
        return data

    async def read_head(self) -> bytes:
        """Return an HTTP head and nothing after it, or no bytes if none comes."""
        try:
            return await self._reader.readuntil(b"\r\n\r\n")
        except (asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            return b""

    def queue(self, data: bytes) -> None:
        """Send a few bytes without waiting, unless the connection has closed."""
        if not self._writer.is_closing():
            self._writer.write(data)

    async def write(self, pieces: list[bytes] | None) -> None:
        """Send bytes, and wait while the other side is behind."""
        self._open_writer.writelines(pieces or ())
        await self._writer.drain()

    async def flush(self) -> None:
        """Wait until the kernel has all that was written, or the connection has closed."""
        if not self._writer.is_closing():
            self._writer.transport.set_write_buffer_limits(0)
            await self._writer.drain()

    def end_writing(self) -> None:
        """Tell the other side that no more will come, if the connection can still do that."""
        if not self._writer.is_closing() and self._writer.can_write_eof():
            self._writer.write_eof()

    def close(self) -> None:
        """Close at once, and drop what is unsent."""
        self._writer.transport.abort()

    @property
    def _open_writer(self) -> asyncio.StreamWriter:
        if self._writer.is_closing():
            raise ConnectionResetError
        return self._writer
