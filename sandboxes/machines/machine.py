"""What a hypervisor has to offer. Each method raises Unavailable if it fails."""

from __future__ import annotations

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable
from time import monotonic

from ..forkable import WarmSpec
from ..guest.system.frames import Message


class Machine(ABC):
    """A running one, with the porter in it."""

    memory_bytes = 0  # beyond its template's
    takes_an_identity = False  # whether the porter may set its clock and its name

    def __init__(self) -> None:
        self.born = monotonic()
        self.failure: Exception | str | None = None
        self.on_failure: Callable[[], None] = lambda: None

    @abstractmethod
    async def connect(self) -> socket.socket:
        """A stream to the porter, for the caller to close. Called again after a failed `save`."""

    @abstractmethod
    async def save(self, spec: WarmSpec, warmed: Message, base: Template | None) -> Template:
        """With the porter at rest. `base` is what it was restored from, if it was to be changed."""

    @abstractmethod
    def stop(self) -> None:
        """At once, and with no error."""

    async def last_words(self) -> None:  # noqa: B027
        """Its stream has ended. Give it a moment to `fail`, with the reason."""

    def fail(self, reason: Exception | str) -> None:
        if self.failure is None:
            self.failure = reason
            self.on_failure()


class Template(ABC):
    """A saved machine. `warmed` is what its parent said as it became one."""

    memory_bytes = 0

    def __init__(self, name: str, warmed: Message) -> None:
        self.name, self.warmed = name, warmed

    @abstractmethod
    async def restore(self, to_change: bool = False) -> Machine:
        """A copy-on-write child; or, `to_change`, one that is going to be saved again."""

    @abstractmethod
    def release(self) -> None:
        """Machines that were restored from it go on."""
