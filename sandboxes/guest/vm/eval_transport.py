"""A carrier for the multiplexer in a machine that can only evaluate expressions, as forkd's."""

from __future__ import annotations

import os
import socket
import time
from base64 import b64decode, b64encode
from contextlib import suppress
from threading import Event, Thread

from ..system.frames import CHUNK
from ..system.sockets import is_readable
from .init import VmState

# The service is always waiting for a `get`, so with none for this long it has gone.
_SILENCE_S = 90


class EvalTransport:
    """Carries bytes as base64 in calls, which may overlap. While closed it can be copied."""

    def __init__(self, script: bytes) -> None:
        self._state = VmState(script, owns_machine=False)
        self._threads: list[Thread] = []

    def open(self, max_age_s: float) -> None:
        """Start the threads that serve the service and end the machine at its maximum age."""
        self._near, self._far = socket.socketpair()
        self._far.setblocking(False)
        self._heard = time.monotonic()
        self._closed = Event()
        self._threads = [Thread(target=self._serve), Thread(target=self._expire, args=[max_age_s])]
        for thread in self._threads:
            thread.daemon = True
            thread.start()

    def put(self, text: str) -> None:
        """Take bytes from the service."""
        self._heard = time.monotonic()
        self._near.sendall(b64decode(text))

    def get(self, wait_s: float) -> str | None:
        """Return the bytes that come for the service within `wait_s`, or None once at rest."""
        self._heard = time.monotonic()
        near = self._near
        if not is_readable(near.fileno(), wait_s):
            return ""
        return b64encode(near.recv(CHUNK)).decode() or None

    def close(self) -> None:
        """Wait for both threads to end, after a `rest` order."""
        self._closed.set()
        for thread in self._threads:
            thread.join()
        self._near.close()

    def _serve(self) -> None:
        with self._far, suppress(EOFError, OSError):
            self._state.serve(self._far)

    def _expire(self, max_age_s: float) -> None:
        """Exit at that age, or when the service goes silent. forkd itself never ends a machine."""
        end = time.monotonic() + max_age_s
        while (left_s := min(end, self._heard + _SILENCE_S) - time.monotonic()) > 0:
            if self._closed.wait(left_s):
                return
        os._exit(0)


def main(script: bytes, role: str, fd: int) -> EvalTransport:
    """Return the transport, whose methods the service then calls through forkd."""
    return EvalTransport(script)
