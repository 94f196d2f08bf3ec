"""The interface that a hypervisor implements. Each method raises NotStarted if it fails."""

from __future__ import annotations

import asyncio
import socket
from abc import ABC, abstractmethod
from time import monotonic

from ..forkable import WarmSpec
from ..guest.system.frames import Message


class Machine(ABC):
    """A running virtual machine, with the guest agent listening in it."""

    memory_bytes = 0  # beyond its template's
    needs_identity = False  # whether the agent should set its clock and its name

    def __init__(self) -> None:
        self.started_at = monotonic()
        self.failure: Exception | str | None = None
        self.failed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @abstractmethod
    async def connect(self) -> socket.socket:
        """Return a stream to the agent, for the caller to close. Repeated after a failed `save`."""

    @abstractmethod
    async def save(self, spec: WarmSpec, warmed: Message, base: Template | None) -> Template:
        """Save the machine, whose agent must be at rest, as a template.

        `base` is the template that it was restored from, if that was with `to_change`.
        """

    @abstractmethod
    def stop(self) -> None:
        """End the machine at once. It never raises."""

    async def await_failure(self) -> None:  # noqa: B027
        """Wait a moment for `failure` to be set, after the machine's stream has ended."""

    def fail(self, reason: Exception | str) -> None:
        """Record why the machine has failed, and resolve `failed`. Only the first reason counts."""
        if self.failure is None:
            self.failure = reason
            self.failed.set_result(None)


class Template(ABC):
    """A saved machine. `warmed` is the report that the parent in it sent after warming up."""

    memory_bytes = 0

    def __init__(self, name: str, warmed: Message) -> None:
        self.name, self.warmed = name, warmed

    @abstractmethod
    async def restore(self, to_change: bool = False) -> Machine:
        """Start a copy-on-write child, or with `to_change`, a copy that will be saved again."""

    @abstractmethod
    def release(self) -> None:
        """Free the template. Machines that were restored from it keep running."""
