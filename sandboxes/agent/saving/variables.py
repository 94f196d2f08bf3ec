"""The order to save or load variables, and the socket on which their pickles travel."""

from __future__ import annotations

import asyncio
import marshal
import pkgutil
import socket
import sys
from collections.abc import AsyncIterable, Mapping, Sequence
from contextlib import suppress
from functools import cache

from ...guest import variables
from ...guest.system.frames import encode
from ...guest.system.messages.orders import VariablesAction
from ...protocol import Limits
from ...workspaces import Declined, Sink
from .. import bundle, orders

_READ_SIZE = 1 << 20
_MOST_NAMES = 1000
_LONGEST_TEXT = 300


def variables_order(
    action: VariablesAction,
    limits: Limits,
    digests: Mapping[str, str] = {},
    most_bytes: int = 0,
    env: Mapping[str, str] = {},
    settings: Sequence[dict[str, str]] = (),
) -> bytes:
    """Return the frame that has an interpreter save or load, with the code for doing so."""
    sources, compiled = _modules()
    return encode(
        {
            "op": "save_or_load",
            "action": action,
            "sources": sources,
            "version": sys.hexversion,
            "digests": dict(digests),
            "most_bytes": most_bytes,
            "settings": list(settings),
            "env": dict(env),
            "limits": orders.limits_field(limits),
        },
        compiled,
    )


def checked_report(report: object) -> dict[str, str]:
    """Return an interpreter's report as short texts by name. It may have sent anything."""
    if not isinstance(report, dict):
        raise Declined("it did not say how that went")
    items = list(report.items())[:_MOST_NAMES]
    return {_short(name): _short(text) for name, text in items}


async def receive_all(connection: socket.socket, sink: Sink) -> None:
    """Give `sink` all that comes on a socket. If that fails, the sender's next write fails too."""
    loop = asyncio.get_running_loop()
    with connection:
        while data := await loop.sock_recv(connection, _READ_SIZE):
            await sink(data)


async def send_all(connection: socket.socket, chunks: AsyncIterable[bytes]) -> None:
    """Send chunks on a socket and close it. A receiver that stops says why by other means."""
    loop = asyncio.get_running_loop()
    with connection, suppress(BrokenPipeError, ConnectionResetError):
        async for data in chunks:
            await loop.sock_sendall(connection, data)


def _short(text: object) -> str:
    return str(text)[:_LONGEST_TEXT].encode(errors="backslashreplace").decode()


@cache
def _modules() -> tuple[dict[str, str], bytes]:
    """Return the source and the bytecode of cloudpickle and of the package `variables`, by name."""
    names = [each.name for each in pkgutil.iter_modules(variables.__path__)]
    read = {name: bundle.read(f"{variables.__name__}.{name}") for name in names}
    read["cloudpickle"] = bundle.read("cloudpickle.cloudpickle")
    sources = {name: source for name, (source, _) in read.items()}
    return sources, marshal.dumps({name: code for name, (_, code) in read.items()})
