"""Decides when workspaces are saved, paused and woken."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from contextlib import suppress
from copy import deepcopy
from typing import Any

from ...kg import ADMIN
from ...sandboxes.guest.system.core_waits import longest_wait_s
from ...sandboxes.protocol import MIB
from ...sandboxes.workspaces import Declined, Ended, NoInterpreter, Resident
from ..execution.context import RunContext
from ..rungs.protocol import Rungs
from ..schema.refusals import Refusal
from .manager import Workspaces
from .news import News
from .saves import records
from .saves.points import BranchPoints
from .saves.saving import SAVE_FAILURES, SAVE_S, Saver
from .saves.state import WorkspaceState
from .saves.store import Blob
from .waking import Waking
from .workspace import Workspace

log = logging.getLogger(__name__)

_AT_ONCE = 4
_RETRY_S = 10
_IDLE_FOR_MEMORY_S = 5  # so that one that is in use is not paused between any two calls
_AT_MAX_AGE = "its process reached the maximum age"


class Pausing:
    """Keeps running workspaces' files saved, pauses workspaces, and wakes them."""

    def __init__(
        self,
        context: RunContext,
        rungs: Rungs,
        workspaces: Workspaces,
        saver: Saver,
        waking: Waking,
        points: BranchPoints,
    ) -> None:
        self._context, self._rungs, self._registry = context, rungs, rungs.registry
        self._workspaces, self._saver = workspaces, saver
        self._waking, self._points = waking, points
        self._tasks: set[asyncio.Task[Any]] = set()
        self._saving: set[Workspace] = set()
        self._pausing: set[Workspace] = set()
        self._retry_at: dict[Workspace, float] = {}
        self._turns = asyncio.Semaphore(_AT_ONCE)

    def load(self) -> None:
        """Add the workspaces and branch points that the state directory has, all paused."""
        reader = records.RecordReader(self._saver.store)

        def add(record: dict[str, Any]) -> tuple[str, list[Blob]]:
            if record["is_point"]:
                state = reader.read(record, WorkspaceState)
                self._points.add_loaded(state)
                self._workspaces.add_branch_point(state.id, state)
                self._context.recorder.environments.capture(state.id, state.environment)
            else:
                state = reader.read(record, Workspace)
                self._workspaces.add(state)
            return state.terms.owner, records.blobs_of(state)

        self._saver.store.load(add)

    async def pause(self, workspace: Workspace, reason: str, is_forced: bool = False) -> None:
        """Pause a workspace after its calls. Unless forced, refuse if it cannot be saved.

        The work has its own task, so that a caller who hangs up does not cut it short.
        """
        await asyncio.shield(self.start_task(self._pause_in_turn(workspace, reason, is_forced)))

    async def pause_idle(self, for_s: float, reason: str) -> int:
        """Pause the workspaces that have been idle for `for_s`, and return how many."""
        idle = self._idle(for_s)
        await asyncio.gather(*(self._try_pause(each, reason) for each in idle))
        if idle:  # the processes of their branch points may be closed next
            await self._points.save_due(self._workspaces.needed_snapshots(), is_urgent=True)
        return sum(each.is_paused for each in idle)

    async def renew_for_command(
        self, workspace: Workspace, timeout_s: float, is_background: bool
    ) -> None:
        """Give a workspace a new process if the maximum age could cut a command.

        Only then does a command wait for the calls before it. One in the background must neither
        wait for other work nor end it, so the process is renewed for it only if it is idle.
        """
        async with workspace.access():  # which wakes it
            is_old = time.time() + self._life_needed_s(timeout_s) > workspace.expires_at
        if is_old and (workspace.is_idle or not is_background):
            async with workspace.turn(timeout_s):
                pass

    def require_room(self, workspace: Workspace) -> None:
        """Refuse to put a workspace back to work while its owner's other saves fill the quota."""
        if workspace.is_paused or workspace.lacks_room:
            own_bytes = sum(each.size for each in records.blobs_of(workspace))
            self._saver.require_room(workspace.terms.owner, own_bytes + MIB)
            workspace.note_room()

    async def make_room_for_new(self, owner: str, count: int, file_bytes: int) -> None:
        """Refuse new workspaces if there is no disk for them, and free memory for them."""
        self._saver.require_room(owner)
        await self._make_room(count, file_bytes)

    async def make_room_to_restore(self, workspace: Workspace) -> int:
        """Free memory for restoring a workspace's files. Return the bytes allowed for them."""
        # One that has outgrown the budget must still be able to wake.
        file_bytes = min(workspace.files.file_bytes, self._registry.memory_bytes // 4)
        await self._make_room(1, file_bytes)
        return file_bytes

    async def save_changes(self) -> None:
        """Start saving the files and the record of each workspace that has been used."""
        now = time.time()
        for workspace in self._workspaces.all():
            is_due = workspace.is_unsaved or workspace.has_commands
            if is_due and workspace not in self._saving and self._retry_at.get(workspace, 0) <= now:
                self._saving.add(workspace)
                self.start_task(self._save_changes(workspace))
        if self._points.unsaved():
            self.start_task(self._points.record_files())
        await self._saver.store.delete_released()

    async def pause_due(self) -> None:
        """Start pausing the workspaces that are idle or near the maximum age, or hog memory."""
        now = time.time()
        self._retry_at = {each: at for each, at in self._retry_at.items() if at > now}
        for workspace in self._workspaces.running():
            if now >= workspace.expires_at - self._margin_s() and workspace not in self._pausing:
                self._pausing.add(workspace)
                self.start_task(self._pause_at_max_age(workspace))
        idle = self._idle(0)
        for workspace in idle:
            if now - workspace.used_at >= workspace.terms.idle_timeout_s:
                self.start_task(self._try_pause(workspace, "it was idle"))
        is_short = not self._pausing and not self._registry.make_room(0)
        if is_short and idle and now - idle[0].used_at >= _IDLE_FOR_MEMORY_S:
            self.start_task(self._try_pause(idle[0], "its memory was needed"))

    async def keep_branch_points(self) -> None:
        """Close the branch points that nothing needs in memory, and drop those of no use."""
        self._workspaces.reap_branch_points(self.points_to_keep_alive())
        live = {parent.snapshot.id for parent in self._rungs.parents}
        self._points.drop_unused(self._workspaces.needed_snapshots(), live)

    def points_to_keep_alive(self) -> set[str]:
        """Return the ancestors of running workspaces, and those of paused ones until saved."""
        unsaved = self._workspaces.needed_snapshots() & self._points.unsaved()
        return self._workspaces.needed_in_memory() | unsaved

    async def save_branch_points(self) -> None:
        """Save the branch points from which workspaces descend."""
        if self._points.unsaved():
            await self._points.save_due(self._workspaces.needed_snapshots())

    async def close(self, keeps_state: bool) -> None:
        """Pause every workspace as the service stops. The files go first, in case it is killed."""
        if keeps_state:
            self._retry_at.clear()
            await self.save_changes()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            pauses = (self._pause_to_stop(each) for each in self._workspaces.running())
            await asyncio.gather(*pauses, return_exceptions=True)
            await self._points.save_due(self._points.unsaved(), is_urgent=True)
        for workspace in self._workspaces.running():
            workspace.release_process("the service stopped")
        for workspace in self._workspaces.all():
            workspace.close_reader("the service stopped")
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._saver.store.delete_released()

    async def prepare(self, workspace: Workspace, timeout_s: float | None) -> None:
        """Give a workspace a process that will outlast a call, if its `timeout_s` is given.

        The caller holds the workspace's gate, and its turn too if it gives a timeout.
        """
        needs_s = 0.0
        if timeout_s is not None:
            needs_s = self._life_needed_s(timeout_s)
            is_old = time.time() + needs_s > workspace.expires_at
            if workspace.resident and (is_old or workspace.needs_new_cell):
                reason = _AT_MAX_AGE if is_old else "its interpreter could not be replaced"
                if not workspace.needs_new_cell:  # foreground commands may run to their end
                    await workspace.wait_for_accesses()
                workspace.end_commands(reason)
                await workspace.wait_for_accesses()
                await self._pause(workspace, reason, is_forced=False)
            self.require_room(workspace)
        if workspace.is_paused:
            await self._wake(workspace, needs_s)

    def start_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run work in a task of its own, for which `close` waits."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _make_room(self, count: int, file_bytes: int) -> None:
        """Pause the longest idle workspaces until `count` more would fit in the memory budget."""
        size = self._workspaces.memory_for(count, file_bytes)
        while not self._registry.make_room(size):
            idle = self._idle(_IDLE_FOR_MEMORY_S)
            spare_bytes = self._registry.memory_bytes - self._registry.held_bytes()
            if not idle or spare_bytes + sum(each.memory_bytes for each in idle) < size:
                return
            await self._try_pause(idle[0], "its memory was needed")

    async def _wake(self, workspace: Workspace, needs_s: float) -> None:
        owner = workspace.terms.owner
        rung = await self._waking.allowed_rung(workspace)
        try:
            self.require_room(workspace)
        except Refusal:
            workspace.begin_wake(lacks_room=True)
        else:
            workspace.begin_wake(lacks_room=False)
        file_bytes = await self.make_room_to_restore(workspace)
        with self._workspaces.room_for(owner, 1, file_bytes):
            await self._waking.wake(workspace, rung, needs_s)
        self._workspaces.add(workspace)
        workspace.hold_replies_for(self.start_task(self._saver.write_record_or_later(workspace)))

    async def _pause_in_turn(self, workspace: Workspace, reason: str, is_forced: bool) -> None:
        async with workspace.exclusively(), self._turns:
            await self._pause(workspace, reason, is_forced)

    async def _pause(self, workspace: Workspace, reason: str, is_forced: bool) -> None:
        """Save a workspace and end its process. The caller has it to itself."""
        if not (resident := workspace.resident):
            return
        news = News()
        variables = None
        try:
            # First, since pickling runs the workspace's code, which may end its process.
            await self._saver.save_files(workspace, resident, "routine")
            if not is_forced:
                _require_all_saved(workspace)
            if workspace.has_commands:  # which must not be writing while the files are saved
                ending = [each.kill() for each in workspace.commands.running()]
                workspace.note_ending_commands()
                await asyncio.gather(*ending)
            variables = await self._save_variables(workspace, resident, news, is_forced)
            await self._saver.save_files(workspace, resident, "thorough")
            if not is_forced:
                _require_all_saved(workspace)
            news.lose_files(workspace.files.left_out)
            (told := deepcopy(workspace.news)).add(news)
            await self._saver.write_record(
                workspace, variables=variables, news=told, paused_at=time.time()
            )
        except Ended:
            return
        except SAVE_FAILURES as cause:
            if not is_forced:
                raise _not_paused(cause, workspace.news) from None
            log.error("workspace %s could not be saved as %s: %s", workspace.id, reason, cause)
            news.notices.append(f"Its latest changes to files may not have been saved: {cause}.")
            if not variables and not news.state_lost:
                news.lose_state(f"they could not be saved: {cause}")
        if workspace.resident is resident:
            workspace.news.add(news)
            if is_forced:
                workspace.mark_unsaved()
            workspace.release_process(f"it was paused, as {reason}", variables)
            log.info("workspace %s was paused, as %s", workspace.id, reason)

    async def _save_variables(
        self, workspace: Workspace, resident: Resident, news: News, is_forced: bool
    ) -> Blob | None:
        """Return the saved variables, or None if they are lost. What is dropped goes in `news`."""
        if workspace.needs_new_cell:
            return None
        losses = workspace.losses
        try:
            rung = self._rungs[workspace.terms.rung]
            with suppress(Refusal):  # on a cluster, only a routed rung can start a child
                owner = self._context.graph.owners.get(workspace.terms.owner, ADMIN)
                rung = self._rungs.capable(self._waking.route(workspace, owner, []))[0]
            variables, news.dropped = await self._saver.save_variables(workspace, rung, resident)
        except NoInterpreter:
            return None
        except SAVE_FAILURES as cause:
            if workspace.losses == losses:
                if not is_forced:
                    raise
                news.lose_state(f"they could not be saved: {cause}")
            return None
        return variables

    async def _try_pause(self, workspace: Workspace, reason: str) -> None:
        """Pause a workspace unless it has come into use. After a failure, leave it for a while."""
        if workspace in self._pausing:
            return
        self._pausing.add(workspace)
        try:
            async with self._turns:
                if workspace.is_idle and not workspace.lock.locked():
                    async with workspace.exclusively():
                        await self._pause(workspace, reason, is_forced=False)
        except Refusal as refusal:
            self._retry_at[workspace] = time.time() + _RETRY_S
            log.warning("workspace %s stays running: %s", workspace.id, refusal.detail)
        finally:
            self._pausing.discard(workspace)

    async def _pause_at_max_age(self, workspace: Workspace) -> None:
        resident = workspace.resident
        try:
            workspace.end_commands(_AT_MAX_AGE)
            with suppress(Refusal):
                async with workspace.exclusively():
                    if workspace.resident is resident:  # or a call has given it a new one
                        await self._pause(workspace, _AT_MAX_AGE, is_forced=True)
        finally:
            self._pausing.discard(workspace)

    async def _pause_to_stop(self, workspace: Workspace) -> None:
        workspace.end_commands("the service stopped")
        async with asyncio.timeout(4 * SAVE_S):
            await self._pause_in_turn(workspace, "the service stopped", is_forced=True)

    async def _save_changes(self, workspace: Workspace) -> None:
        """Save a workspace's files and record, beside any call that is running."""
        workspace.begin_save()
        try:
            if resident := workspace.resident:
                with suppress(Ended):
                    await self._saver.save_files(workspace, resident, "routine")
            await self._saver.write_record(workspace)
        except SAVE_FAILURES as cause:
            workspace.mark_unsaved()
            self._retry_at[workspace] = time.time() + _RETRY_S
            log.error("workspace %s could not be saved: %s", workspace.id, cause)
        finally:
            self._saving.discard(workspace)

    def _idle(self, for_s: float) -> list[Workspace]:
        """Return the running workspaces that could be paused now, the longest idle first."""
        since = time.time() - for_s
        busy = self._pausing | self._retry_at.keys()
        idle = [each for each in self._workspaces.running() if each.is_idle and each not in busy]
        return sorted((each for each in idle if each.used_at <= since), key=lambda e: e.used_at)

    def _life_needed_s(self, timeout_s: float) -> float:
        """Return how long a process must have left to live, for work with this timeout."""
        needs_s = timeout_s + longest_wait_s(timeout_s) + self._margin_s()
        return min(needs_s, self._registry.max_age_s / 2)

    def _margin_s(self) -> float:
        """Return how long before the maximum age a workspace is paused."""
        return min(2 * SAVE_S, self._registry.max_age_s / 4)


def _require_all_saved(workspace: Workspace) -> None:
    if left_out := workspace.files.left_out:
        raise Declined(f"it has {left_out}")


def _not_paused(cause: Exception, news: News) -> Refusal:
    """Return the refusal of a pause. The attempt may have ended commands, or the interpreter."""
    detail = f"The workspace could not be saved, so it goes on running, with its files: {cause}."
    if news.commands_ended:
        detail += f" Commands ended since its last call: {', '.join(news.commands_ended)}."
    if news.state_lost:
        detail += " Its variables have been lost since its last call."
    if isinstance(cause, OSError):
        return Refusal("disk_full", detail, "Have the operator free space in the state directory.")
    return Refusal("cannot_pause", detail, "Delete what is in the way, and try again.")
