"""`warmgraph run FILE` and `run -c CODE`, with no flag, no input and a service on this machine.

The full command takes over eight times as long, to import typer, httpx and websockets, and one with
websockets alone nearly three times. So this speaks as much of the WebSocket protocol as our own
server uses. It only carries frames: `outcome` acts on them for both commands. Any fault before the
code is sent is left to the full command to report.
"""

from __future__ import annotations

import json
import os
import re
import socket
from base64 import b64decode, b64encode
from collections.abc import Iterator
from io import BufferedReader

from ...client import discovery
from ...client.errors import ConnectionLost, Refused
from .exits import INTERRUPTED, reader_has_gone
from .inputs import has_input, source_of
from .outcome import exit_code, report, write_output

# From RFC 6455, section 5.2: a frame's first byte, and the flag and escapes in its second.
_TEXT_FRAME = 0x81
_CLOSE_FRAME = 0x88
_FINAL = 0x80
_CONTROL = 0x08
_MASKED = 0x80
_LENGTH_IN_2_BYTES = 126
_LENGTH_IN_8_BYTES = 127
_UPGRADE = (
    "GET /execute/stream HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {}\r\n"
    "Connection: Upgrade\r\nUpgrade: websocket\r\n"
    "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {}\r\n\r\n"
)


def run(arguments: list[str]) -> int | None:
    """Run a plain `run` command and return its exit code, or return None having done nothing."""
    match arguments:
        case ["run", "-c", code]:
            source = code
        case ["run", file] if os.path.isfile(file) and not file.startswith("-"):
            source = source_of(file, None)
        case _:
            return None
    request = json.dumps({"code": source, "serves": {}}).encode()
    try:
        if len(request) > 0xFFFF or has_input(source):
            return None
        with socket.socket() as connection, connection.makefile("rb") as incoming:
            if not _upgrade(connection, incoming):
                return None
            connection.sendall(_as_frame(request))
            return _relay(_messages(incoming))
    except KeyboardInterrupt:  # closing the connection has ended the run
        return INTERRUPTED
    except BrokenPipeError:
        return reader_has_gone()


def _upgrade(connection: socket.socket, incoming: BufferedReader) -> bool:
    """Open a WebSocket to the service on this machine, and return whether that worked."""
    if not (discovery.url_variable() or discovery.is_announced()):
        return False  # the address would be only a guess, at which another program may listen
    local = re.fullmatch(r"http://127\.0\.0\.1:(\d{1,5})", discovery.find_url())
    token = discovery.find_token() or ""
    if not (local and token.isascii() and token.isprintable()):
        return False
    try:
        connection.settimeout(10)
        connection.connect(("127.0.0.1", int(local[1])))
        connection.sendall(_UPGRADE.format(token, b64encode(os.urandom(16)).decode()).encode())
        if not incoming.readline(200).startswith(b"HTTP/1.1 101"):
            return False
        while incoming.readline(1000).strip():
            pass
    except (OSError, OverflowError):
        return False
    connection.settimeout(None)
    return True


def _as_frame(message: bytes) -> bytes:
    """Return the WebSocket frame for a text message of under 64 KiB."""
    if len(message) < _LENGTH_IN_2_BYTES:
        head = bytes([_TEXT_FRAME, _MASKED | len(message)])
    else:
        head = bytes([_TEXT_FRAME, _MASKED | _LENGTH_IN_2_BYTES]) + len(message).to_bytes(2)
    # A mask keeps a web page from fooling a proxy, so here it can be all zeros.
    return head + bytes(4) + message


def _messages(incoming: BufferedReader) -> Iterator[bytes]:
    """Yield text messages until the connection ends. The service needs no pong."""
    fragments: list[bytes] = []
    try:
        while len(head := incoming.read(2)) == 2 and head[0] != _CLOSE_FRAME:
            kind, size = head
            if size == _LENGTH_IN_2_BYTES:
                size = int.from_bytes(incoming.read(2))
            elif size == _LENGTH_IN_8_BYTES:
                size = int.from_bytes(incoming.read(8))
            data = incoming.read(size)
            if not kind & _CONTROL and len(data) == size:
                fragments.append(data)
                if kind & _FINAL:
                    yield b"".join(fragments)
                    fragments.clear()
    except ConnectionError:
        return


def _relay(messages: Iterator[bytes]) -> int:
    """Write the run's output as it comes, report on its result, and return the exit code."""
    for frame in map(json.loads, messages):
        if frame["type"] in ("stdout", "stderr"):
            data = b64decode(frame["base64"]) if "base64" in frame else frame["data"].encode()
            write_output(frame["type"], data)
        elif frame["type"] == "result":
            if frame["status"] == "refused":
                raise Refused(frame["problem"]["status"], frame["problem"])
            report(frame)
            return exit_code(frame)
    fix = "The run may have taken effect, so it was not sent again. See the service's log."
    raise ConnectionLost("The service gave no answer.", fix)
