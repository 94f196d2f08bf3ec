"""One workspace: who it is for, what it may do, and the process that holds its state."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from ...kg import Environment
from ...sandboxes.protocol import Blueprint
from ...sandboxes.workspaces import Ended, NoInterpreter, Resident
from ..schema.refusals import Refusal
from ..schema.replies import WorkspaceReply
from .command import CommandTable
from .news import News
from .saves.file_log import FileLog
from .saves.store import Blob
from .terms import Terms

# The key in `Workspace.notes` of a Unix time before which its retention does not begin.
RETAINED_FROM = "retained_from"

FILES_ARE_KEPT = (
    "Its files are kept: they can be listed and downloaded until it is deleted or expires. "
    "To run it again, have the operator lift the ban or reinstate the snapshot."
)

_ACCESSES_S = 2
_LAST_MOMENT = 253_402_300_799  # the end of the year 9999


class NotRun(Refusal):
    """Nothing was run, since the workspace needs a new process. Its next use gives it one."""

    def __init__(self, cause: str) -> None:
        super().__init__("not_started", f"Nothing was run: {cause}.", "Try again.")


class Disallowed(Refusal):
    """A ban or a revocation keeps a workspace from running. Its files can still be read."""


class Ending(NamedTuple):
    """When a workspace ended or was stopped, in Unix time, and why."""

    at: float
    reason: str

    def refusal(self, id: str) -> Refusal:
        """Return the refusal for a use of the workspace that ended so."""
        ended_at = _timestamp(self.at)
        detail = f"Workspace {id} ended at {ended_at}: {self.reason}."
        fix = "Open a new one. Its variables and files are gone."
        return Refusal("workspace_ended", detail, fix, ended_at=ended_at, reason=self.reason)


class FileReader(NamedTuple):
    """A process that runs no code, and holds a copy of a disallowed workspace's saved files."""

    resident: Resident
    snapshot: str  # the id of the allowed one from which it was forked


@dataclass(eq=False, slots=True, weakref_slot=True)
class Workspace:
    """A workspace's record in the service. It is paused while it has no process."""

    terms: Terms
    blueprint: Blueprint  # of the snapshot that it was opened on, or its last branch point
    resident: Resident | None  # None while it is paused, or is being forked again after a branch
    expires_at: float  # when its process reaches the maximum age
    holds: dict[str, str]  # that snapshot's distributions, which outlast an edit that drops it
    environment: Environment  # all that it could have imported so far
    id: str = field(default_factory=lambda: os.urandom(12).hex())
    added: dict[str, str] = field(default_factory=dict)  # distributions, since `snapshot`
    has_changed: bool = True  # since it was a branch point
    used_at: float = field(default_factory=time.time)
    node: str | None = None  # in a cluster
    users: int = 0
    ended: Ending | None = None
    stopped: Ending | None = None  # by a ban or a revocation, until it is next given a process
    reader: FileReader | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    writing: asyncio.Lock = field(default_factory=asyncio.Lock)  # held by a change to its files
    commands: CommandTable = field(default_factory=CommandTable)
    notes: dict[str, Any] = field(default_factory=dict)  # JSON that a way in saves with it
    memory_mb: int = 0  # the limit of its last call

    files: FileLog = field(default_factory=FileLog)
    variables: Blob | None = None  # while it is paused
    paused_at: float | None = None
    news: News = field(default_factory=News)
    is_unsaved: bool = True  # its files or its record may have changed since they were written
    record_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    # No call is answered before this, or `kill -9` would bring back older variables unannounced.
    recording_wake: asyncio.Task[None] | None = None
    losses: int = 0  # of its interpreter
    needs_new_cell: bool = False
    # It was woken with its owner's quota of saves full, so its files can only be read or deleted.
    lacks_room: bool = False
    woken_variable_bytes: int = 0  # the size of the save that it was woken from
    is_blueprint_whole: bool = True  # one that was read from a record has only the ids
    has_snapshot_state: bool = field(init=False)  # its recipe has setup code, files or packages
    # Gives it a process, and with a call's timeout, one that will outlast the call.
    prepare: Callable[["Workspace", float | None], Awaitable[None]] | None = None
    # Refuses work that could add to its save, if it is paused or `lacks_room`, and there is none.
    require_room: Callable[["Workspace"], None] | None = None
    # Gives it a `reader`, and returns that process.
    open_reader: Callable[["Workspace"], Awaitable[Resident]] | None = None
    on_pip: Callable[["Workspace"], None] | None = None
    _gate: asyncio.Lock = field(default_factory=asyncio.Lock)  # held while its process changes
    _accesses: int = 0
    _no_access: asyncio.Event | None = None

    def __post_init__(self) -> None:
        self.memory_mb = self.terms.memory_mb
        steps = self.blueprint.lineage()
        self.has_snapshot_state = any(step.setup or step.files or step.layer for step in steps)

    @property
    def is_paused(self) -> bool:
        """Whether it is only a save on disk."""
        return self.paused_at is not None

    @property
    def ending(self) -> Ending | None:
        """When and why it ended or was stopped, if either has happened."""
        return self.ended or self.stopped

    @property
    def has_commands(self) -> bool:
        """Whether any of its commands is running."""
        return bool(self.resident and self.commands.running())

    @property
    def is_idle(self) -> bool:
        """Whether it has a process that nothing is using."""
        return bool(self.resident) and not self.users and not self.has_commands

    @property
    def ends_at(self) -> float:
        """When it will be deleted, unless it is used before then."""
        paused_at = self.paused_at
        if paused_at is None:
            paused_at = self.used_at + self.terms.idle_timeout_s
        return max(paused_at, self.notes.get(RETAINED_FROM, 0)) + self.terms.retention_s

    @property
    def snapshot(self) -> str:
        """The id of the snapshot that its process was forked from."""
        return self.blueprint.id

    @property
    def distributions(self) -> list[tuple[str, str]]:
        """The names and versions to check against bans.

        They include those that an upgrade has replaced, since its process may have imported them.
        """
        seen = {each[:2] for each in self.environment.held if each[2] != "image"}
        return sorted(seen.union((self.holds | self.added).items()))

    @property
    def memory_bytes(self) -> int:
        """The memory that its process holds beyond its parent's, with its commands' output."""
        if self.reader:
            return self.reader.resident.memory_bytes
        return self.resident.memory_bytes + self.commands.output_bytes if self.resident else 0

    @property
    def quota_bytes(self) -> int:
        """What it counts for in its owner's quota. While a command runs, that is its limit."""
        return max(self.memory_bytes, self.commands.reserved_bytes)

    def note_change(self) -> None:
        """Note that its files may have changed, other than by a call."""
        self.has_changed = self.is_unsaved = True

    @asynccontextmanager
    async def access(self, only_reads: bool = False) -> AsyncIterator[Resident]:
        """Yield the workspace's process, woken if need be, also while a call is running.

        If it may not run, a caller that `only_reads` files gets its reader's process instead.
        """
        with self._in_use():
            # One that is under way may be waiting for this, as a command does for its pip.
            async with nullcontext() if self._accesses and self.resident else self._gate:
                resident = await (self._readable() if only_reads else self._prepared(None))
                self._accesses += 1
            try:
                with self._noticing_loss(resident):
                    yield resident
            finally:
                self._accesses -= 1
                if self._no_access and not self._accesses:
                    self._no_access.set()

    @asynccontextmanager
    async def write_access(self) -> AsyncIterator[Resident]:
        """Yield as `access` does, to one change of the files at a time.

        Two at once could each find room that only one can have.
        """
        with self._in_use():
            await self.writing.acquire()
        try:
            async with self.access() as resident:
                yield resident
        finally:
            self.writing.release()

    @asynccontextmanager
    async def turn(self, timeout_s: float = 0) -> AsyncIterator[Resident]:
        """Yield a process that will outlast a call to one caller at a time, in their order."""
        with self._in_use():
            async with self.lock:
                async with self._gate:
                    resident = await self._prepared(timeout_s)
                try:
                    with self._noticing_loss(resident):
                        yield resident
                finally:
                    self.is_unsaved = True
                if self.recording_wake:
                    await asyncio.shield(self.recording_wake)
                    self.recording_wake = None

    @asynccontextmanager
    async def sole_turn(self) -> AsyncIterator[Resident]:
        """Take a turn, during which no access begins. Those under way are given a moment to end.

        A change to the files is waited for, or a branch would get half of it.
        """
        async with self.turn() as resident, self.writing, self._gate:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.wait_for_accesses(), _ACCESSES_S)
            yield resident

    @asynccontextmanager
    async def exclusively(self) -> AsyncIterator[None]:
        """Hold the workspace, awake or not, once the calls and accesses before this have ended."""
        async with self.lock, self._gate:
            await self.wait_for_accesses()
            if self.ended:
                raise self.gone()
            yield

    async def wait_for_accesses(self) -> None:
        """Wait until no access is under way. The caller holds the gate."""
        if self._accesses:
            self._no_access = asyncio.Event()
            await self._no_access.wait()

    def use_process(self, resident: Resident) -> None:
        """Make a new process the workspace's own. If the workspace has ended, close it."""
        if self.ended:
            return resident.close(self.ended.reason)
        self.close_reader("the workspace was woken")
        self.resident, self.node = resident, resident.node
        self.paused_at = self.variables = self.stopped = None
        self.needs_new_cell = False
        resident.on_death = lambda reason: self.lose_process(resident, reason)
        resident.on_pip = lambda: self.on_pip(self) if self.on_pip else None
        resident.on_loss = lambda reason: self.lose_interpreter(resident, reason)
        if resident.ended:
            self.lose_process(resident, resident.ended)

    def lose_interpreter(self, resident: Resident, reason: str) -> None:
        """Note that a process of this workspace has lost its variables."""
        if resident is self.resident:
            self.losses += 1
            self.news.lose_state(reason)
            self.note_change()

    def lose_process(self, resident: Resident | None, reason: str) -> None:
        """Go back to the last save of the files, since the whole of a process has gone."""
        if resident is self.resident and not self.ended and not self.is_paused:
            self.news.lose_state(f"{reason}. The files are as they were last saved")
            self.news.lose_files(self.files.left_out)
            self.release_process(reason)
            self.is_unsaved = True

    def note_ending_commands(self) -> None:
        """Have the next reply name the commands that are running, as they are about to be ended."""
        named = self.news.commands_ended
        named += [each.id for each in self.commands.running() if each.id not in named]

    def end_commands(self, reason: str) -> None:
        """End the commands that are running, and have the next reply name them."""
        self.note_ending_commands()
        self.commands.end_all(reason)

    def release_process(self, reason: str, variables: Blob | None = None) -> None:
        """End the process, and leave the workspace paused."""
        self.end_commands(reason)
        self.commands.shrink()
        resident, self.resident, self.node = self.resident, None, None
        self.variables, self.paused_at = variables, time.time()
        self.holds = _shared_dict(tuple(self.holds.items()))
        self.terms = replace(self.terms, shown=_shared_set(self.terms.shown))
        if resident:
            resident.close(reason)

    def stop(self, reason: str) -> Resident | None:
        """Kill all its processes, and leave it paused with no variables.

        Returns what is left of its process. The caller saves the files from that, and closes it.
        """
        resident, self.resident = self.resident, None
        self.release_process(reason)
        self.stopped = Ending(time.time(), reason)
        self.losses += 1
        self.news.lose_state(reason)
        if resident:
            resident.stop(reason)
        return resident

    def close_reader(self, reason: str) -> None:
        """End its reader, if it has one."""
        reader, self.reader = self.reader, None
        if reader:
            reader.resident.close(reason)

    def end(self, reason: str) -> None:
        """End the workspace for good, and let go of its save. It keeps its first reason."""
        self.ended = self.ended or Ending(time.time(), reason)
        self.close_reader(reason)
        resident, self.resident = self.resident, None
        self.files, self.variables = FileLog(), None
        self.commands = CommandTable()
        if resident:
            resident.close(reason)

    async def _prepared(self, timeout_s: float | None) -> Resident:
        if not self.ended and self.prepare:
            await self.prepare(self, timeout_s)
        if self.ended:
            raise self.gone()
        if self.resident is None:
            raise NotRun("the workspace's new process was lost")
        return self.resident

    async def _readable(self) -> Resident:
        """Return its own process or, if it may not have one, its reader's."""
        try:
            return await self._prepared(None)
        except Disallowed:
            if not self.open_reader:
                raise
        if self.reader and not self.reader.resident.ended:
            return self.reader.resident
        return await self.open_reader(self)

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        self.users += 1
        try:
            yield
        finally:
            self.users -= 1
            self.used_at = time.time()

    @contextmanager
    def _noticing_loss(self, resident: Resident) -> Iterator[None]:
        """Turn the loss of the process, or of its interpreter, into a refusal."""
        try:
            yield
        except NoInterpreter:
            self.needs_new_cell = True
            raise NotRun("the workspace had lost its interpreter") from None
        except Ended as cause:
            self.lose_process(resident, str(cause))
            if self.ending:
                raise self.gone() from None
            detail = f"The workspace lost its process: {cause}."
            raise Refusal("not_started", detail, "Try again. Its saved files are kept.") from None

    def gone(self) -> Refusal:
        """Return the refusal that says when and why the workspace ended or was stopped."""
        if self.stopped and not self.ended:
            ended_at, reason = _timestamp(self.stopped.at), self.stopped.reason
            detail = f"Workspace {self.id} was stopped at {ended_at}: {reason}."
            return Disallowed(
                "workspace_ended", detail, FILES_ARE_KEPT, ended_at=ended_at, reason=reason
            )
        return (self.ended or Ending(time.time(), "it was lost")).refusal(self.id)

    def describe(self) -> WorkspaceReply:
        """Return the API's description of the workspace."""
        described: WorkspaceReply = {
            "id": self.id,
            "owner": self.terms.owner,
            "rung": self.terms.rung,
            "snapshot": self.snapshot,
            "state": "paused" if self.is_paused else "running",
            "expires_at": _timestamp(self.ends_at),
            "retention_s": self.terms.retention_s,
            "idle_timeout_s": self.terms.idle_timeout_s,
            "memory_bytes": self.memory_bytes,
            "busy": self.users > 0,
        }
        if self.node:
            described["node"] = self.node
        if self.stopped:
            described["stopped"] = self.stopped.reason
        return described


@lru_cache(maxsize=64)
def _shared_dict(items: tuple[tuple[str, str], ...]) -> dict[str, str]:
    """Return one dictionary for all that have these items. Thousands of workspaces may."""
    return dict(items)


@lru_cache(maxsize=64)
def _shared_set(names: frozenset[str]) -> frozenset[str]:
    """Return one object for all sets of these names."""
    return names


def _timestamp(moment: float) -> str:
    moment = min(moment, _LAST_MOMENT)
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
