"""Reads the server's name from the start of a TLS connection (RFC 8446, 4.1.2; RFC 6066, 3).

The `ssl` module could, but it prints a traceback for a name that is not ASCII.
"""

from __future__ import annotations

_LONGEST = 1 << 16
_HANDSHAKE_RECORD = b"\x16"
_CLIENT_HELLO = b"\x01"
_SERVER_NAME_EXTENSION = b"\0\0"
_HOST_NAME = b"\0"
_NOT_TLS = "it does not begin with a TLS greeting"


class ClientHello:
    """Takes a client's first bytes until `is_read`. `server_name` is None if they name no one."""

    def __init__(self) -> None:
        self.data = b""
        self.is_read = False
        self.server_name: str | None = None
        self._records = _Fields(b"")
        self._message = b""

    def feed(self, data: bytes) -> None:
        """Add bytes from the client, none at its end. Raises ValueError if they are no greeting."""
        self.data += data
        if not data or len(self.data) > _LONGEST + len(data):
            raise ValueError(_NOT_TLS)
        self._records.rest += data
        while self._records.rest and not self.is_read:
            if not self._records.rest.startswith(_HANDSHAKE_RECORD):
                raise ValueError(_NOT_TLS)
            if not self._records.has_whole(skip=3, length_bytes=2):
                return
            self._records.take(3)
            self._message += self._records.take_counted(2)
            if (message := _Fields(self._message)).has_whole(skip=1, length_bytes=3):
                self.server_name = _server_name(message)
                self.is_read = True


class _Fields:
    """Bytes that are read from the front. Reading past their end raises ValueError."""

    def __init__(self, data: bytes) -> None:
        self.rest = data

    def has_whole(self, skip: int, length_bytes: int) -> bool:
        """Return whether all of a field has come that follows `skip` bytes and its own length."""
        start = skip + length_bytes
        return len(self.rest) >= start + int.from_bytes(self.rest[skip:start])

    def take(self, size: int) -> bytes:
        if size > len(self.rest):
            raise ValueError(_NOT_TLS)
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def take_counted(self, length_bytes: int) -> bytes:
        return self.take(int.from_bytes(self.take(length_bytes)))


def _server_name(message: _Fields) -> str | None:
    """Return the one name in a greeting. Two are refused, since a server might heed either."""
    if message.take(1) != _CLIENT_HELLO:
        raise ValueError(_NOT_TLS)
    hello = _Fields(message.take_counted(3))
    hello.take(2 + 32)  # the version and the random bytes
    for length_bytes in (1, 2, 1):  # the session, the ciphers and the kinds of compression
        hello.take_counted(length_bytes)
    extensions = _Fields(hello.take_counted(2) if hello.rest else b"")
    name = None
    while extensions.rest:
        kind, content = extensions.take(2), extensions.take_counted(2)
        if kind == _SERVER_NAME_EXTENSION:
            names = _Fields(_Fields(content).take_counted(2))
            name_type, found = names.take(1), names.take_counted(2)
            if name is not None or names.rest or name_type != _HOST_NAME:
                raise ValueError("its TLS greeting does not name exactly one host")
            name = found.lower().decode("latin-1").removesuffix(".")
    return name
