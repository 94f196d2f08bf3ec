"""Pipes and Unix sockets between the service and the processes that it starts."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO

log = logging.getLogger(__name__)


async def read_until_closed(pipe: IO[bytes], on_data: Callable[[bytes], None]) -> None:
    """Pass what arrives on `pipe` to `on_data`, until every writer has closed it."""
    reader = asyncio.StreamReader()
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), pipe
    )
    with closing(transport):
        while data := await reader.read(4000):
            on_data(data)


async def log_until_closed(pipe: IO[bytes]) -> None:
    """Log an agent's output until its process tree ends: every warden holds the pipe open."""
    await read_until_closed(
        pipe, lambda data: log.warning("the guest agent said: %s", data.decode(errors="replace"))
    )


@contextmanager
def unix_listener(path: Path) -> Iterator[socket.socket]:
    """Listen on a Unix socket at `path`, which is removed afterwards."""
    with ExitStack() as stack:
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        # Bound through a descriptor, because the whole path may be too long for an address.
        folder = os.open(path.parent, os.O_RDONLY)
        stack.callback(os.close, folder)
        listener.bind(f"/proc/self/fd/{folder}/{path.name}")
        stack.callback(path.unlink, missing_ok=True)
        listener.listen()
        yield listener
