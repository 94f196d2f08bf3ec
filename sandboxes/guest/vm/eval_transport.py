"""The porter's carrier in a machine that can only be asked to evaluate expressions, as forkd's."""

from __future__ import annotations

import os
import select
import socket
import time
from base64 import b64decode, b64encode
from contextlib import suppress
from threading import Event, Thread

from ..system.frames import CHUNK
from .init import VmState

# The service is always waiting for a `get`, so with none for this long it has gone.
_SILENCE_S = 90


class Mailbox:
    """Calls may overlap. Between `close` and `open` it has no thread, and can be copied."""

    def __init__(self, script: bytes) -> None:
        self._lodge = VmState(script, owns_machine=False)
        self._threads: list[Thread] = []

    def open(self, max_age_s: float) -> None:
        self._near, self._far = socket.socketpair()
        self._far.setblocking(False)
        self._heard, self._closed = time.monotonic(), Event()
        self._threads = [Thread(target=self._serve), Thread(target=self._expire, args=[max_age_s])]
        for thread in self._threads:
            thread.daemon = True
            thread.start()

    def put(self, text: str) -> None:
        self._heard = time.monotonic()
        self._near.sendall(b64decode(text))

    def get(self, wait_s: float) -> str | None:
        """None once the porter is at rest."""
        self._heard, near, poller = time.monotonic(), self._near, select.poll()
        poller.register(near, select.POLLIN)
        if not poller.poll(wait_s * 1000):
            return ""
        return b64encode(near.recv(CHUNK)).decode() or None

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join()
        self._near.close()

    def _serve(self) -> None:
        with self._far, suppress(EOFError, OSError):
            self._lodge.serve(self._far)

    def _expire(self, max_age_s: float) -> None:
        """The controller gives a machine no limit on its life. Ending this process ends it."""
        end = time.monotonic() + max_age_s
        while (left_s := min(end, self._heard + _SILENCE_S) - time.monotonic()) > 0:
            if self._closed.wait(left_s):
                return
        os._exit(0)


def main(script: bytes, role: str, fd: int) -> Mailbox:
    return Mailbox(script)
