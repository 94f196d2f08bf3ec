"""The optional interface of a rung that can hold workspaces, and perhaps branch them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

from .guest.system.messages.file_log import ReplayKind, ScanKind
from .guest.system.messages.sessions import FromSession, SessionKind, ToSession
from .protocol import Blueprint, Channel, Job, Limits, SandboxResult
from .registry import Lease

if TYPE_CHECKING:
    from .egress.proxy import Network

Sink = Callable[[bytes], Awaitable[None]]
_CANNOT_SAVE = "its rung cannot save workspaces"


class Ended(Exception):
    """The workspace's cell is gone, with its files, for the reason given."""


class NoInterpreter(Exception):
    """The workspace has lost its interpreter and cannot get another. Its files can be saved."""


class Declined(Exception):
    """The workspace is unchanged and alive, but did not do what was asked."""

    def __init__(
        self, message: str, number: int | None = None, *, fix: str = "", modules: Sequence[str] = ()
    ) -> None:
        super().__init__(message)
        self.errno, self.fix, self.modules = number, fix, modules


class SessionLost(Exception):
    """A session's process has gone, for the reason given."""


class Session(ABC):
    """One command or file operation in a workspace. `messages.sessions` has its frames."""

    @abstractmethod
    def send(self, message: ToSession, blob: bytes = b"") -> None:
        """Queue a frame, without waiting or raising."""

    @abstractmethod
    async def receive(self) -> tuple[FromSession, bytes]:
        """Return the next frame, whose fields have been checked, or raise SessionLost."""

    @abstractmethod
    def close(self, reason: str = "it was closed") -> None:
        """End the session. A command's processes are killed, and an upload is undone."""


class Resident(ABC):
    """A workspace's process. Its methods run one at a time, and raise Ended or Declined.

    A caller that is cancelled interrupts its call, and leaves the state as that finds it.
    """

    def __init__(self, container_started_at: float | None = None) -> None:
        self.memory_bytes = 0  # beyond its parent's
        self.file_bytes = 0  # the part of that in files, of which each branch gets a copy
        self.ended: str | None = None
        self.is_stopped = False  # from `stop` until `close`
        # By `monotonic`, if it ends with a container or machine.
        self.container_started_at = container_started_at
        self.node: str | None = None  # in a cluster
        self.on_pip: Callable[[], None] = lambda: None  # a pip in it has left a request
        self.on_death: Callable[[str], None] = lambda _: None
        # Called when only the interpreter is lost. The files and the commands stay.
        self.on_loss: Callable[[str], None] = lambda _: None

    @abstractmethod
    async def execute(self, job: Job, channel: Channel) -> SandboxResult:
        """Run a job in the workspace. If that loses the interpreter, `on_loss` is called first."""

    @abstractmethod
    async def connect(self, kind: SessionKind, memory_bytes: int | None = None) -> Session:
        """Open a session, also while a call is running. Between calls it may set the limit."""

    @abstractmethod
    async def use_network(self, network: Network) -> dict[str, str]:
        """Connect the workspace to the proxy. Returns the variables that lead there."""

    @abstractmethod
    async def imported(self, modules: list[str]) -> list[str]:
        """Return those of these modules that the workspace has imported."""

    @abstractmethod
    async def add_layer(self, directory: str) -> None:
        """Put a directory of packages ahead of those that it has."""

    async def save_files(self, kind: ScanKind, sink: Sink) -> tuple[int, str | None]:
        """Give `sink` a log of the files that have changed.

        Returns the size of all the files, and where any directory too deep for the log lies.
        It may run beside a call. After a failure, only a whole log is sure to have every change.
        """
        raise Declined(_CANNOT_SAVE)

    async def restore_files(self, kind: ReplayKind, log: AsyncIterable[bytes]) -> None:
        """Apply the logs of an earlier process of the same snapshot, before any call."""
        raise Declined(_CANNOT_SAVE)

    async def digest_variables(self, limits: Limits) -> dict[str, str]:
        """Return a digest of each of the snapshot's large values, before any call."""
        raise Declined(_CANNOT_SAVE)

    async def save_variables(
        self,
        sink: Sink,
        limits: Limits,
        digests: dict[str, str],
        most_bytes: int,
        settings: list[dict[str, str]],
    ) -> dict[str, str]:
        """Give `sink` the variables, but for the snapshot's that still have those digests.

        `settings` describes the settings of libraries that are saved with them: see
        :ProcessSetting. Returns what could not be saved, each with the reason.
        """
        raise Declined(_CANNOT_SAVE)

    async def load_variables(
        self, save: AsyncIterable[bytes], limits: Limits, env: dict[str, str]
    ) -> dict[str, str]:
        """Load saved variables, and then set `env`. Returns those that failed, with the reasons."""
        raise Declined(_CANNOT_SAVE)

    def stop(self, reason: str) -> None:
        """Kill every process of the workspace. Only `save_files` and `close` work afterwards."""
        self.close(reason)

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
