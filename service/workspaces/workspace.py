"""One workspace: the process that holds its state, and the order in which callers get that."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from ...sandboxes.protocol import Blueprint
from ...sandboxes.workspaces import Ended, NoInterpreter, Resident
from ..schema.refusals import Refusal
from ..schema.replies import WorkspaceReply
from .command import CommandTable
from .endings import Disallowed, Ending, NotRun, timestamp
from .news import News
from .saves.state import WorkspaceState
from .saves.store import Blob

# The key in `Workspace.notes` of a Unix time before which its retention does not begin.
RETAINED_FROM = "retained_from"

_ACCESSES_S = 2


class FileReader(NamedTuple):
    """A process that runs no code, and holds a copy of a disallowed workspace's saved files."""

    resident: Resident
    snapshot: str  # the id of the allowed one from which it was forked


class WorkspaceHooks(NamedTuple):
    """What an open workspace asks of the rest of the service."""

    # Gives it a process, and with a call's timeout, one that will outlast the call.
    prepare: Callable[["Workspace", float | None], Awaitable[None]]
    # Refuses work that could add to its save, if it is paused or `lacks_room`, and there is none.
    require_room: Callable[["Workspace"], None]
    # Gives it a `reader`, and returns that process.
    open_reader: Callable[["Workspace"], Awaitable[Resident]]
    on_pip: Callable[["Workspace"], None]


@dataclass(eq=False, slots=True, weakref_slot=True)
class Workspace(WorkspaceState):
    """A workspace's state, with its process and its users. It is paused while it has no process."""

    resident: Resident | None = None  # None while it is paused, or is forked again after a branch
    expires_at: float = 0  # when its process reaches the maximum age
    node: str | None = None  # in a cluster
    has_changed: bool = True  # since it was a branch point
    losses: int = 0  # of its interpreter
    needs_new_cell: bool = False
    reader: FileReader | None = None
    commands: CommandTable = field(default_factory=CommandTable)

    users: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    writing: asyncio.Lock = field(default_factory=asyncio.Lock)  # held by a change to its files
    _hooks: WorkspaceHooks | None = None  # once it is among the open workspaces
    _recording_wake: asyncio.Task[None] | None = None
    _gate: asyncio.Lock = field(default_factory=asyncio.Lock)  # held while its process changes
    _accesses: int = 0
    _no_access: asyncio.Event | None = None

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
    def memory_bytes(self) -> int:
        """The memory that its process holds beyond its parent's, with its commands' output."""
        if self.reader:
            return self.reader.resident.memory_bytes
        return self.resident.memory_bytes + self.commands.output_bytes if self.resident else 0

    @property
    def quota_bytes(self) -> int:
        """What it counts for in its owner's quota. While a command runs, that is its limit."""
        return max(self.memory_bytes, self.commands.reserved_bytes)

    def use_hooks(self, hooks: WorkspaceHooks) -> None:
        """Connect it to the rest of the service, as it joins the open workspaces."""
        self._hooks = hooks

    def require_room(self) -> None:
        """Refuse work that could add to its save, if its owner has no room for that."""
        if self._hooks:
            self._hooks.require_room(self)

    def note_room(self) -> None:
        """Note that its owner has room for its saves."""
        self.lacks_room = False

    def begin_call(self, memory_mb: int) -> None:
        """Note that a call with this limit is about to change its state."""
        self.has_changed, self.memory_mb = True, memory_mb

    def take_news(self) -> News:
        """Return what it has lost since this was last asked."""
        news, self.news = self.news, News()
        return news

    def add_distributions(self, versions: Iterable[tuple[str, str]]) -> None:
        """Note packages that have been installed in it."""
        self.added.update(versions)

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
                if self._recording_wake:
                    await asyncio.shield(self._recording_wake)
                    self._recording_wake = None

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

    def begin_wake(self, lacks_room: bool) -> None:
        """Note, as it is about to be woken, what its next save will have room for."""
        self.lacks_room = lacks_room
        self.woken_variable_bytes = self.variables.size if self.variables else 0

    def hold_replies_for(self, recording: asyncio.Task[None]) -> None:
        """Answer no call until a task has recorded its wake.

        Otherwise `kill -9` would bring back older variables unannounced.
        """
        self._recording_wake = recording

    def inherit_save(self, point: WorkspaceState) -> None:
        """Take a branch point's saved variables and losses, in order to be restored from them."""
        self.variables = point.variables
        self.memory_mb = max(self.memory_mb, point.memory_mb)
        self.news.add(point.news)

    def move_to(self, point: Blueprint) -> None:
        """Make a branch point that has the whole of its state its snapshot."""
        self.blueprint, self.has_changed = point, False
        self.holds, self.added = self.holds | self.added, {}

    def give_up_process(self) -> None:
        """Let go of a process that has become a branch point's, without ending it."""
        self.resident = None

    def take_over(self, new: "Workspace", reason: str) -> None:
        """End its process, and go on with the state and the process of a new workspace."""
        self.news = News()
        self.release_process(reason)
        self.news.add(new.news)
        self.terms, self.blueprint, self.files = new.terms, new.blueprint, new.files
        self.holds, self.added, self.environment = new.holds, {}, new.environment
        self.expires_at, self.used_at = new.expires_at, new.used_at
        self.memory_mb, self.has_snapshot_state = new.memory_mb, new.has_snapshot_state
        self.has_changed, self.is_blueprint_whole = False, True
        if new.resident:
            self.use_process(new.resident)

    def use_process(self, resident: Resident) -> None:
        """Make a new process the workspace's own. If the workspace has ended, close it."""
        if self.ended:
            return resident.close(self.ended.reason)
        self.close_reader("the workspace was woken")
        self.resident, self.node = resident, resident.node
        self.paused_at = self.variables = self.stopped = None
        self.needs_new_cell = False
        resident.on_death = lambda reason: self.lose_process(resident, reason)
        resident.on_pip = lambda: self._hooks.on_pip(self) if self._hooks else None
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
        self.mark_paused(variables)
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

    def use_reader(self, resident: Resident, snapshot: str) -> None:
        """Make a child of `snapshot` that has its saved files its reader."""
        self.reader = FileReader(resident, snapshot)

    def close_reader(self, reason: str) -> None:
        """End its reader, if it has one."""
        reader, self.reader = self.reader, None
        if reader:
            reader.resident.close(reason)

    def end(self, reason: str) -> None:
        """End the workspace for good, and let go of its save. It keeps its first reason."""
        self.discard(reason)
        self.close_reader(reason)
        resident, self.resident = self.resident, None
        self.commands = CommandTable()
        if resident:
            resident.close(reason)

    async def _prepared(self, timeout_s: float | None) -> Resident:
        if not self.ended and self._hooks:
            await self._hooks.prepare(self, timeout_s)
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
            if not self._hooks:
                raise
        if self.reader and not self.reader.resident.ended:
            return self.reader.resident
        return await self._hooks.open_reader(self)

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
            return self.stopped.stop_refusal(self.id)
        return (self.ended or Ending(time.time(), "it was lost")).refusal(self.id)

    def describe(self) -> WorkspaceReply:
        """Return the API's description of the workspace."""
        described: WorkspaceReply = {
            "id": self.id,
            "owner": self.terms.owner,
            "rung": self.terms.rung,
            "snapshot": self.snapshot,
            "state": "paused" if self.is_paused else "running",
            "expires_at": timestamp(self.ends_at),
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
