"""The further, optional protocol of a rung whose children can stay, and perhaps branch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Callable
from typing import Any, NamedTuple

from .protocol import Blueprint, Channel, Job, SandboxResult
from .registry import Lease


class Ended(Exception):
    """The workspace is gone, for the reason given."""


class Declined(Exception):
    """It is unchanged and alive, but did not do what was asked."""

    def __init__(self, message: str, number: int | None = None) -> None:
        super().__init__(message)
        self.errno = number


class Stamp(NamedTuple):
    """By which a reader can tell that a file has changed between two chunks."""

    size: int
    changed_ns: int


class Resident(ABC):
    """A child that stays. Its methods run one at a time, and raise Ended or Declined.

    A caller that is cancelled interrupts its call, and leaves the state as that finds it.
    """

    def __init__(self) -> None:
        self.memory_bytes = 0  # beyond its parent's
        self.file_bytes = 0  # the part of that in files, of which each branch gets a copy
        self.ended: str | None = None
        self.container_started_at: float | None = (
            None  # when its container or VM began, by `monotonic`
        )
        self.node: str | None = None  # in a cluster
        self.on_death: Callable[[str], None] = lambda _: None

    @abstractmethod
    async def execute(self, job: Job, channel: Channel) -> SandboxResult:
        """If the state was lost, `ended` is set by the time this returns."""

    @abstractmethod
    async def read(self, path: str, offset: int) -> tuple[bytes, Stamp]:
        """A chunk of a file in the work directory."""

    @abstractmethod
    async def write(self, path: str, chunks: AsyncIterable[bytes]) -> None:
        """Whole, or not at all."""

    @abstractmethod
    async def imported(self, modules: list[str]) -> list[str]:
        """Those of these top-level modules that it has imported."""

    @abstractmethod
    async def add_layer(self, directory: str) -> None:
        """Put a directory of packages ahead of those that it has."""

    @abstractmethod
    def close(self, reason: str) -> None: ...


class WorkspaceSandbox(ABC):
    @abstractmethod
    async def open_workspace(self, job: Job, life_s: float) -> Resident:
        """Of `job`, only the snapshot, the environment and the limits count."""

    @abstractmethod
    async def freeze(self, resident: Resident, point: Blueprint, life_s: float) -> Lease[Any]:
        """Turn a workspace into the parent of `point`, from which workspaces can then be opened.

        Raises Declined, with the workspace unharmed, if a fork could not carry its state.
        """
