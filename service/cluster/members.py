"""Ray's part: who is in the cluster, carrying calls, and noticing a death."""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any, NamedTuple

from ...sandboxes.protocol import SetupError

# Ray's own handler would take SIGTERM from the service, which drains on it.
os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
try:
    import ray
    from ray.exceptions import RayError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise SetupError("--ray needs Ray.", "In the checkout, run `pip install '.[ray]'`.") from None

from .actor import NodeActor

# Every run, and every callback that waits, is a call under way.
_CALLS_AT_ONCE = 10_000
_FIX = "Start one with `ray start --head`, and run the service on one of its machines."


class Member(NamedTuple):
    """A node as Ray lists it."""

    id: str
    name: str
    labels: dict[str, str]


def connect(address: str) -> None:
    """Join the Ray cluster at this address, or raise SetupError. This blocks."""
    host, _, port = address.rpartition(":")
    try:
        if address != "auto":  # Ray itself would go on trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), 10).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, OverflowError, RayError) as cause:
        why = " ".join(str(cause).split()).rstrip(".")
        raise SetupError(
            f"No Ray cluster can be joined at {address} (give HOST:PORT or auto): {why}.", _FIX
        ) from None


def disconnect() -> None:
    """Leave the Ray cluster. This blocks."""
    ray.shutdown()


def alive() -> list[Member]:
    """Return Ray's live nodes, each named by its host and the start of its id. This blocks."""
    return [
        Member(
            each["NodeID"], f"{each['NodeManagerHostname']}-{each['NodeID'][:8]}", each["Labels"]
        )
        for each in ray.nodes()
        if each["Alive"]
    ]


class RayActor:
    """A `NodeActor` on one node. It belongs to this process, so Ray ends it if the service dies."""

    def __init__(self, node: str, kind: type = NodeActor) -> None:
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        remote: Any = ray.remote(kind)
        options = {"num_cpus": 0, "max_concurrency": _CALLS_AT_ONCE, "scheduling_strategy": there}
        self._handle = remote.options(**options, enable_task_events=False).remote()

    def call(self, sent: bytes) -> Awaitable[bytes]:
        """Send one pickled call, and return the pickled answer."""
        return _answer(self._handle.call.remote(sent))

    def post(self, group: bytes) -> Awaitable[object]:
        """Send several calls, whose answers will come as events."""
        return _answer(self._handle.post.remote(group))

    def events(self) -> Awaitable[bytes]:
        """Return the node's next batch of events."""
        return _answer(self._handle.events.remote())

    def kill(self) -> None:
        """Kill the actor, from a thread, since Ray waits for its head, which may be what died."""

        def kill() -> None:
            with suppress(Exception):
                if ray.is_initialized():  # or it would start a cluster of its own
                    ray.kill(self._handle)

        asyncio.get_running_loop().run_in_executor(None, kill)


async def _answer(reference: Any) -> bytes:
    try:
        return await reference
    except RayError as error:
        lines = [line for line in str(error).splitlines() if line.strip()]
        raise ConnectionError(lines[-1].strip()[:300] if lines else repr(error)) from None
