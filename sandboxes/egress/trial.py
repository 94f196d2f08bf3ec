"""The probe of `Egress`: a child makes a request, and a real proxy refuses it."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from .access import Access, Grant, NetworkEvent, ProxyRefusal
from .origins import Origin
from .proxy import Network, Proxy

CODE = b"""
import os, socket
host, port = os.environ["HTTP_PROXY"].removeprefix("http://").split(":")
with socket.socket() as connection:
    connection.connect((host, int(port)))
    connection.sendall(b"GET /probe HTTP/1.0\\r\\n\\r\\n")
    assert connection.makefile("rb").readline().startswith(b"HTTP/1.1 403 Probed")
"""


class _RefusingAll:
    async def judge(self, access: Access, target: Origin | str) -> Grant:
        raise ProxyRefusal(403, "Probed.")

    async def note(self, access: Access, event: NetworkEvent) -> None:
        pass


@asynccontextmanager
async def closed_network() -> AsyncIterator[Network]:
    """Yield a network whose proxy refuses everything, for a job that runs `CODE`."""
    proxy = Proxy(_RefusingAll())
    try:
        yield Network(Access("", None, "run", "probe", ()), proxy)
    finally:
        await proxy.close()
