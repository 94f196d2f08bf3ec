"""A keep-alive HTTP client that costs almost nothing.

The load generator shares its cores with the service, so whatever it spends is taken from the
thing being measured, and a general client spends about as much on a call as the service does.
"""

import json
import socket
import time
from typing import Any, NamedTuple, Self

_KEEPALIVE_S = 2.0  # well inside the time after which the service closes an idle connection
_TIMEOUT_S = 120.0


class Reply(NamedTuple):
    """An HTTP reply, with its body parsed if that is JSON."""

    status: int
    headers: dict[str, str]
    body: Any


class LightClient:
    """One connection, for one thread."""

    def __init__(self, port: int, token: str) -> None:
        self._port = port
        self._headers = (
            f"Host: 127.0.0.1:{port}\r\n"
            f"Authorization: Bearer {token}\r\n"
            "Content-Type: application/json\r\n"
        )
        self._socket: socket.socket | None = None
        self._last_used = 0.0

    def get(self, path: str) -> Reply:
        """Send a GET request."""
        return self._call("GET", path, b"")

    def post(self, path: str, body: object) -> Reply:
        """Send a POST request with a JSON body."""
        return self._call("POST", path, json.dumps(body).encode())

    def put(self, path: str, body: bytes) -> Reply:
        """Send a PUT request."""
        return self._call("PUT", path, body)

    def delete(self, path: str) -> Reply:
        """Send a DELETE request."""
        return self._call("DELETE", path, b"")

    def close(self) -> None:
        """Close the connection. The next request opens another."""
        if self._socket:
            self._socket.close()
            self._socket = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _call(self, method: str, path: str, body: bytes) -> Reply:
        status, headers, content = self.send(method, path, body)
        is_json = content and headers.get("content-type", "").endswith(("/json", "+json"))
        return Reply(status, headers, json.loads(content) if is_json else content)

    def send(self, method: str, path: str, body: bytes) -> Reply:
        """Send any request, and leave the reply's body as bytes."""
        head = f"{method} {path} HTTP/1.1\r\n{self._headers}Content-Length: {len(body)}\r\n\r\n"
        try:
            connection = self._connection()
            connection.sendall(head.encode() + body)
            reply = _read_reply(connection)
        except BaseException:
            self.close()  # or the next call could read this one's reply
            raise
        if reply.headers.get("connection") == "close":
            self.close()
        self._last_used = time.monotonic()
        return reply

    def _connection(self) -> socket.socket:
        if time.monotonic() - self._last_used > _KEEPALIVE_S:
            self.close()
        if not self._socket:
            self._socket = socket.create_connection(("127.0.0.1", self._port), _TIMEOUT_S)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self._socket


def _read_reply(connection: socket.socket) -> Reply:
    received = bytearray()
    while b"\r\n\r\n" not in received:
        received += _more(connection)
    head, _, body = received.partition(b"\r\n\r\n")
    status_line, *lines = head.decode("latin-1").lower().split("\r\n")
    headers = dict(line.split(": ", 1) for line in lines)
    while len(body) < int(headers.get("content-length", 0)):
        body += _more(connection)
    if headers.get("transfer-encoding") == "chunked":
        body = _read_chunks(connection, body)
    return Reply(int(status_line.split()[1]), headers, bytes(body))


def _read_chunks(connection: socket.socket, unread: bytearray) -> bytearray:
    body = bytearray()
    while True:
        while b"\r\n" not in unread:
            unread += _more(connection)
        start = unread.index(b"\r\n") + 2
        size = int(unread[:start], 16)
        while len(unread) < start + size + 2:
            unread += _more(connection)
        if not size:
            return body
        body += unread[start : start + size]
        del unread[: start + size + 2]


def _more(connection: socket.socket) -> bytes:
    if chunk := connection.recv(65536):
        return chunk
    raise ConnectionError("The service closed the connection before its reply was complete.")
