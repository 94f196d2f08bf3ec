"""The optional interface of a rung that can hold workspaces, and perhaps branch them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Callable, Sequence
from typing import Any, NamedTuple

from .protocol import Blueprint, Channel, Job, SandboxResult
from .registry import Lease


class Ended(Exception):
    """The workspace is gone, for the reason given."""


class Declined(Exception):
    """The workspace is unchanged and alive, but did not do what was asked."""

    def __init__(
        self, message: str, number: int | None = None, *, fix: str = "", modules: Sequence[str] = ()
    ) -> None:
        super().__init__(message)
        self.errno, self.fix, self.modules = number, fix, modules


class Stamp(NamedTuple):
    """A file's size and change time, by which a reader notices a change between two chunks."""

    size: int
    changed_ns: int


class Resident(ABC):
    """A workspace's process. Its methods run one at a time, and raise Ended or Declined.

    A caller that is cancelled interrupts its call, and leaves the state as that finds it.
    """

    def __init__(self) -> None:
        self.memory_bytes = 0  # beyond its parent's
        self.file_bytes = 0  # the part of that in files, of which each branch gets a copy
        self.ended: str | None = None
        # By `monotonic`, if it ends with a container or machine.
        self.container_started_at: float | None = None
        self.node: str | None = None  # in a cluster
        self.on_death: Callable[[str], None] = lambda _: None

    @abstractmethod
    async def execute(self, job: Job, channel: Channel) -> SandboxResult:
        """Run a job in the workspace. If that loses the state, `ended` is set on return."""

    @abstractmethod
    async def read(self, path: str, offset: int) -> tuple[bytes, Stamp]:
        """Return a chunk of a file in the work directory, and the file's stamp."""

    @abstractmethod
    async def write(self, path: str, chunks: AsyncIterable[bytes]) -> None:
        """Write a file in the work directory, whole or not at all."""

    @abstractmethod
    async def imported(self, modules: list[str]) -> list[str]:
        """Return those of these modules that the workspace has imported."""

    @abstractmethod
    async def add_layer(self, directory: str) -> None:
        """Put a directory of packages ahead of those that it has."""

    @abstractmethod
    def close(self, reason: str) -> None:
        """End the process, with any call that is running."""
        ...


class WorkspaceSandbox(ABC):
    """A rung that can hold workspaces."""

    @abstractmethod
    async def open_workspace(self, job: Job, life_s: float) -> Resident:
        """Fork a process that stays. Of `job`, only the snapshot, environment and limits count."""

    @abstractmethod
    async def freeze(self, resident: Resident, point: Blueprint, life_s: float) -> Lease[Any]:
        """Turn a workspace into the parent of `point`, from which workspaces can then be opened.

        Raises Declined, with the workspace unharmed, if a fork could not carry its state.
        """
