"""`warmgraph run FILE` and `run -c CODE`, with no flag, no input and a service on this machine.

Importing typer, httpx and websockets takes twenty times as long as such a run. So this speaks as
much of the WebSocket protocol as our own server uses. Whatever is amiss before the code is sent is
left to the full command, which has the words for it.
"""

from __future__ import annotations

import json
import os
import re
import socket
import struct
import sys
from base64 import b64decode, b64encode
from collections.abc import Iterator
from io import BufferedReader

from ...client import discovery
from ...client.errors import ConnectionLost, Refused
from .exits import INTERRUPTED, reader_has_gone
from .inputs import has_input, source_of

_TEXT, _CLOSE, _LAST = 1, 8, 0x80
_UPGRADE = (
    "GET /execute/stream HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {}\r\n"
    "Connection: Upgrade\r\nUpgrade: websocket\r\n"
    "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {}\r\n\r\n"
)


def run(arguments: list[str]) -> int | None:
    """The exit code, or None if nothing has been done."""
    match arguments:
        case ["run", "-c", code]:
            source = code
        case ["run", file] if os.path.isfile(file) and not file.startswith("-"):
            source = source_of(file, None)
        case _:
            return None
    request = json.dumps({"code": source, "serves": {}}).encode()
    try:
        if len(request) >> 16 or has_input(source):
            return None
        with socket.socket() as connection, connection.makefile("rb") as incoming:
            if not _upgrade(connection, incoming):
                return None
            size = len(request)
            length = struct.pack("!BH", _LAST | 126, size) if size > 125 else bytes([_LAST | size])
            # A mask keeps a web page from fooling a proxy, so here it can be all zeros.
            connection.sendall(bytes([_LAST | _TEXT]) + length + bytes(4) + request)
            return _relay(_messages(incoming))
    except KeyboardInterrupt:  # closing the connection has ended the run
        return INTERRUPTED
    except BrokenPipeError:
        return reader_has_gone()


def _upgrade(connection: socket.socket, incoming: BufferedReader) -> bool:
    local = re.fullmatch(r"http://127\.0\.0\.1:(\d{1,5})", discovery.find_url())
    token = discovery.find_token() or ""
    # With no state directory the address is only a guess, at which another program may listen.
    is_known = (
        os.environ.get("WARMGRAPH_URL") or (discovery.state_dir() / discovery.URL_FILE).exists()
    )
    if not (local and is_known and token.isascii() and token.isprintable()):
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


def _messages(incoming: BufferedReader) -> Iterator[bytes]:
    """Until the connection ends. The service never cuts one up, and waits for no pong."""
    try:
        while len(head := incoming.read(2)) == 2 and head[0] != _LAST | _CLOSE:
            size = (
                head[1]
                if head[1] < 126
                else int.from_bytes(incoming.read(2 if head[1] == 126 else 8))
            )
            if len(message := incoming.read(size)) == size and head[0] == _LAST | _TEXT:
                yield message
    except ConnectionError:
        return


def _relay(messages: Iterator[bytes]) -> int:
    for frame in map(json.loads, messages):
        if frame["type"] in ("stdout", "stderr"):
            ours = getattr(sys, frame["type"]).buffer
            ours.write(b64decode(frame["base64"]) if "base64" in frame else frame["data"].encode())
            ours.flush()
        elif frame["type"] == "result":
            return _conclude(frame)
    fix = "The run may have taken effect, so it was not sent again. See the service's log."
    raise ConnectionLost(f"The service at {discovery.find_url()} gave no answer.", fix)


def _conclude(reply: dict[str, object]) -> int:
    if isinstance(problem := reply.get("problem"), dict):
        raise Refused(problem["status"], problem)
    if reply["status"] == "ok" and not (reply["outputs"] or reply["truncated"]):
        return 0
    from ...client.results import Result
    from .commands.runs import exit_code, report

    report(result := Result.from_reply(reply))
    return exit_code(result)
