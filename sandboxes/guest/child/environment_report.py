"""Keeps a workspace's warden told of its environment variables, which commands start with."""

from __future__ import annotations

from contextlib import suppress
from os import environ

from ..cpython import json_chunks
from ..snippet.warden_client import WardenClient
from ..system.frames import GUEST_LIMIT


class EnvironmentReport:
    """Sends `os.environ` to the warden as a workspace opens, and after a job has changed it."""

    def __init__(self, warden: WardenClient) -> None:
        self._warden = warden
        self._sent: dict[str, str] | None = None

    def send_if_changed(self) -> None:
        """Send the variables, or null if they are too large, unless the warden has them."""
        with suppress(Exception):  # the code may have broken `os`
            if (now := environ.copy()) != self._sent:
                self._sent = now
                text = "".join(json_chunks(now, 0)).encode("ascii")
                fits = len(text) < GUEST_LIMIT // 2  # or no program could be started with them
                self._warden.send({"op": "environment"}, text if fits else b"null")
