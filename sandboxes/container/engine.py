"""Calls to Docker or Podman. None blocks the event loop, and no error of the SDK's gets out."""

from __future__ import annotations

import asyncio
import os
import stat
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeVar

from ..protocol import Unavailable

if TYPE_CHECKING:
    from docker import APIClient

T = TypeVar("T")

_TIMEOUT_S = 20
_AT_ONCE = 8
_START = (
    "Start Docker (`sudo systemctl start docker`) or Podman's socket "
    "(`systemctl --user start podman.socket`), or set DOCKER_HOST."
)
_RESTART = "Check it with `docker info`, and restart it with `sudo systemctl restart docker`."


class NotInEngine(Unavailable):
    """The engine has no such container or image."""


def socket_path() -> str:
    """Return the engine's socket, without connecting. Raises Unavailable if none is usable."""
    if named := os.environ.get("DOCKER_HOST"):
        if not named.startswith("unix://"):
            raise Unavailable(
                "DOCKER_HOST is not a Unix socket, and the engine has to be on this machine",
                "Unset it, or set it as in DOCKER_HOST=unix:///var/run/docker.sock.",
            )
        paths = [named.removeprefix("unix://")]
    else:
        own = os.environ.get("XDG_RUNTIME_DIR", "/run")
        paths = ["/var/run/docker.sock", f"{own}/docker.sock", f"{own}/podman/podman.sock"]
    refused = None
    for path in paths:
        try:
            if stat.S_ISSOCK(os.stat(path).st_mode):
                if os.access(path, os.W_OK):
                    return path
                refused = refused or path
        except PermissionError:
            refused = refused or path
        except OSError:
            continue
    if refused:
        raise Unavailable(
            f"this user has no permission on the container engine's socket, {refused}",
            "Run `sudo usermod -aG docker $USER` and log in again, or use rootless Podman.",
        )
    raise Unavailable(f"there is no container engine at {paths[0]}", _START)


class ContainerEngine:
    """An asynchronous front for the Docker SDK, which connects on first use."""

    def __init__(self) -> None:
        self._api: APIClient | None = None
        self._slots = asyncio.Semaphore(_AT_ONCE)

    async def call(self, work: Callable[[APIClient], T]) -> T:
        """Return `work(api)`, or raise Unavailable.

        Each call gets a daemon thread, so that an engine that hangs holds up no pool, nor the exit.
        """
        outcome: Future[T] = Future()

        def run() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(self._call_blocking(work))
                except Exception as failure:
                    outcome.set_exception(failure)

        async with self._slots:
            threading.Thread(target=run, daemon=True).start()
            return await asyncio.wrap_future(outcome)

    def close(self) -> None:
        """Close the connection to the engine."""
        if self._api:
            self._api.close()

    def _call_blocking(self, work: Callable[[APIClient], T]) -> T:
        """Return `work(api)`, with the SDK's errors turned into Unavailable."""
        # Imported here, since that takes a tenth of a second, and many a host has no engine.
        from docker import APIClient, errors

        try:
            self._api = self._api or APIClient(f"unix://{socket_path()}", "auto", _TIMEOUT_S)
            return work(self._api)
        except errors.APIError as refusal:
            kind = NotInEngine if isinstance(refusal, errors.NotFound) else Unavailable
            said = str(refusal.explanation or refusal).strip()[:1000]
            raise kind(f"the container engine said: {said}", _RESTART) from None
        except (errors.DockerException, OSError) as cause:
            if "timed out" in str(cause):
                detail = f"the container engine gave no answer in {_TIMEOUT_S} s"
                raise Unavailable(detail, _RESTART) from None
            raise Unavailable(f"the container engine cannot be reached: {cause}", _START) from None
