"""Branches a workspace into several.

Its process is frozen as the parent of a new snapshot, the branch point. The branches are children
of that, and so is the workspace itself from then on, which leaves none able to reach another.
Where that cannot be done, the branch point is a save, and each branch is restored from it.
"""

import asyncio
import os
import time
from contextlib import suppress
from typing import Literal, NamedTuple

from ....kg import ADMIN, GraphError, Principal, Recipe
from ....sandboxes.forkable import ParentHandle
from ....sandboxes.jail.plan import SHARED_FROM_BYTES
from ....sandboxes.protocol import MIB, Blueprint, Job, Unfit
from ....sandboxes.registry import Lease
from ....sandboxes.workspaces import Declined, Resident
from ...access.permissions import over_quota
from ...execution.context import RunContext
from ...rungs.protocol import Rung, with_workspaces
from ...schema.refusals import Refusal
from ...schema.requests import BranchRequest
from ...snapshots.manager import Snapshots
from ..executor import WorkspaceExecutor
from ..manager import Workspaces
from ..pausing import Pausing
from ..saves.file_log import Parts
from ..saves.points import BranchPoints
from ..saves.saving import Save, Saver
from ..waking import Waking
from ..workspace import Workspace
from .copying import NotForked, dropped_by_copies, save_for_copies

_AT_ONCE = 8
_SAVE_FILES_AFTER_S = 0.1  # by when the branches have usually been opened


class Branched(NamedTuple):
    """A branch point's id and its branches. A copy has the `reason` for which it is no fork."""

    snapshot: str
    workspaces: list[Workspace]
    method: Literal["fork", "copy"] = "fork"
    dropped: tuple[str, ...] = ()
    reason: str | None = None


class Branching:
    """Branches workspaces."""

    def __init__(
        self,
        context: RunContext,
        snapshots: Snapshots,
        workspaces: Workspaces,
        executor: WorkspaceExecutor,
        saver: Saver,
        waking: Waking,
        pausing: Pausing,
        points: BranchPoints,
    ) -> None:
        self._context, self._snapshots, self._workspaces = context, snapshots, workspaces
        self._graph, self._executor = context.graph, executor
        self._saver, self._waking, self._pausing, self._points = saver, waking, pausing, points
        self._tasks: set[asyncio.Task[None]] = set()

    async def branch(self, id: str, request: BranchRequest, principal: Principal) -> Branched:
        """Branch a workspace by a fork or, failing that, by a copy.

        The work has its own task, so that a caller who hangs up does not leave the workspace
        frozen.
        """
        workspace = self._workspaces.get(id, principal)
        try:
            rung, can_fork = self._executor.check_route(workspace, principal, ["Branching"]), True
        except (GraphError, Refusal, Unfit):
            rung, can_fork = self._executor.check_route(workspace, principal, []), False
        answer: asyncio.Future[Branched] = asyncio.Future()
        task = asyncio.create_task(self._branch(workspace, rung, can_fork, request, answer))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return await answer

    async def close(self) -> None:
        """Wait for the branchings under way."""
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _branch(
        self,
        workspace: Workspace,
        rung: Rung,
        can_fork: bool,
        request: BranchRequest,
        answer: asyncio.Future[Branched],
    ) -> None:
        """Take the workspace's turn, branch it, and set `answer`."""
        try:
            async with workspace.sole_turn() as resident:
                await self._require_no_file_left_out(workspace, resident)
                try:
                    if not can_fork:
                        raise NotForked(f"the rung {rung.name} does not offer Branching here")
                    await self._fork(workspace, rung, resident, request.count, answer)
                except NotForked as obstacle:
                    self._hand_over(
                        await self._copy(workspace, rung, resident, request, obstacle), answer
                    )
        except Exception as failure:
            if not answer.done():
                answer.set_exception(failure)

    async def _require_no_file_left_out(self, workspace: Workspace, resident: Resident) -> None:
        """Refuse if the last save left something out, and it is still there to be lost."""
        if workspace.files.left_out:
            with suppress(OSError, Declined):
                await self._saver.save_files(workspace, resident, "routine")
        if left_out := workspace.files.left_out:
            detail = f"Branching would lose the workspace's {left_out}."
            raise Refusal("cannot_branch", detail, "Move or delete them, and try again.")

    async def _fork(
        self,
        workspace: Workspace,
        rung: Rung,
        resident: Resident,
        count: int,
        answer: asyncio.Future[Branched],
    ) -> None:
        """Freeze the workspace unless a live branch point has its state, and fork the branches."""
        owner, file_bytes = workspace.terms.owner, resident.file_bytes
        # So many will as a rule be shared. Room is kept for one copy, until the first branch tells.
        may_share = file_bytes >= SHARED_FROM_BYTES
        each_bytes = file_bytes // count if may_share else file_bytes
        await self._pausing.make_room_for_new(owner, count, each_bytes)
        with self._workspaces.room_for(owner, count, each_bytes):
            lease = None
            if workspace.has_changed or not self._snapshots.is_live(workspace.snapshot):
                lease = await self._freeze(workspace, rung, resident)
            try:
                opening = self._open_after_one if may_share else self._open
                branches, _ = await asyncio.gather(
                    opening(workspace, rung, count), self._points.record_new(workspace.snapshot)
                )
                self._hand_over(Branched(workspace.snapshot, branches), answer)
            finally:
                if lease:  # after the answer, since nothing in it depends on this
                    await self._fork_again(workspace, rung, lease)

    async def _copy(
        self,
        workspace: Workspace,
        rung: Rung,
        resident: Resident,
        request: BranchRequest,
        obstacle: NotForked,
    ) -> Branched:
        """Save the workspace as a branch point, and restore each branch from that."""
        owner, count = workspace.terms.owner, request.count
        await self._pausing.make_room_for_new(owner, count, resident.memory_bytes)
        with self._workspaces.room_for(owner, count, resident.memory_bytes):
            may_drop = request.allow_dropping
            save = await save_for_copies(self._saver, workspace, rung, resident, obstacle, may_drop)
            await self.add_saved_point(workspace, save)
            branches = await self._open(workspace, rung, count)
        try:
            dropped = dropped_by_copies(branches, obstacle, may_drop)
        except Refusal:
            self._end(branches, "its variables could not be loaded")
            raise
        return Branched(workspace.snapshot, branches, "copy", dropped, str(obstacle))

    def _hand_over(self, branched: Branched, answer: asyncio.Future[Branched]) -> None:
        """Hand the branches to the caller, or end them if it has gone."""
        if answer.cancelled():
            self._end(branched.workspaces, "its caller hung up")
        else:
            answer.set_result(branched)

    async def _freeze(
        self, workspace: Workspace, rung: Rung, resident: Resident
    ) -> Lease[ParentHandle]:
        """Turn the workspace's process into the parent of a new branch point, and lend it."""
        recipe, policy, point = await self._draft_point(workspace)
        self._check_memory(workspace, resident)
        parent, files = workspace.snapshot, workspace.files
        life_s = workspace.expires_at - time.time()
        try:
            lease = await with_workspaces(rung).freeze(resident, point, life_s)
        except Declined as obstacle:
            raise NotForked(str(obstacle), obstacle.fix) from None
        workspace.give_up_process()
        self._move_to(workspace, point)

        async def save_files() -> Parts:
            try:
                await asyncio.sleep(_SAVE_FILES_AFTER_S)
                return await self._saver.update_log(files, workspace, resident, "thorough")
            finally:
                resident.close("it has become a branch point")

        self._points.add_frozen(workspace, rung, save_files())
        try:
            self._snapshots.adopt(parent, recipe, policy=policy)
        except Exception:
            await self._fork_again(workspace, rung, lease)
            raise
        return lease

    async def add_saved_point(self, workspace: Workspace, save: Save) -> None:
        """Make a save of a workspace its new branch point, which has no process."""
        recipe, policy, point = await self._draft_point(workspace)
        parent = workspace.snapshot
        await self._points.add_saved(point, workspace, save)
        self._snapshots.adopt(parent, recipe, policy=policy)
        self._move_to(workspace, point)

    async def _draft_point(self, workspace: Workspace) -> tuple[Recipe, str | None, Blueprint]:
        """Return the recipe, the policy and the blueprint of a workspace's next branch point."""
        terms = workspace.terms
        if self._snapshots.find(workspace.snapshot) is None:
            raise _refusal("the snapshot that it came from has been changed or deleted")
        recipe = Recipe(
            captured=os.urandom(12).hex(),
            resolved=tuple(workspace.added.items()),
            owner="" if terms.owner == ADMIN.name else terms.owner,
        )
        policy = None if terms.snapshot_policy else terms.policy
        draft = self._graph.draft_snapshot(workspace.snapshot, recipe, policy=policy)
        return recipe, policy, await self._snapshots.blueprint(draft)

    def _move_to(self, workspace: Workspace, point: Blueprint) -> None:
        """Make a new branch point the workspace's snapshot."""
        self._workspaces.add_branch_point(point.id, workspace)
        self._context.recorder.environments.capture(point.id, workspace.environment)
        workspace.move_to(point)

    def _check_memory(self, workspace: Workspace, resident: Resident) -> None:
        """Refuse if the workspace and its branch points pass the owner's memory quota.

        Its memory is counted afresh after each branch, which would otherwise get round the quota.
        """
        owner = self._graph.owners.get(workspace.terms.owner, ADMIN)
        if (quota := owner.max_memory_mb) is not None:
            held = resident.memory_bytes + self._snapshots.held_by_owned(workspace.snapshot)
            if held > quota * MIB:
                fact = f"the workspace would hold {held // MIB} MiB with what it descends from"
                fix = "Branch an earlier point, or open a new workspace."
                raise over_quota(owner.name, "maxMemoryMb", quota, fact, fix)

    async def _open_after_one(
        self, workspace: Workspace, rung: Rung, count: int
    ) -> list[Workspace]:
        """Do as `_open`, with room for the other branches' files as the first one shows them."""
        (first,) = await self._open(workspace, rung, 1)
        size = (count - 1) * (first.resident.file_bytes if first.resident else 0)
        try:
            with self._workspaces.memory_reserved(workspace.terms.owner, size):
                return [first, *await self._open(workspace, rung, count - 1)]
        except BaseException:
            self._end([first], "another branch could not be made")
            raise

    async def _open(self, workspace: Workspace, rung: Rung, count: int) -> list[Workspace]:
        """Open `count` branches from the workspace's branch point: all of them, or none."""
        job = self._job(workspace)
        turns = asyncio.Semaphore(_AT_ONCE)

        async def one() -> Workspace:
            async with turns:
                branch = await self._executor.start(workspace.terms, rung, job)
                branch.move_to(job.snapshot)
            await self._saver.record_new(branch)
            return branch

        opened = await asyncio.gather(*(one() for _ in range(count)), return_exceptions=True)
        branches = [each for each in opened if isinstance(each, Workspace)]
        for failure in opened:
            if isinstance(failure, BaseException):
                self._end(branches, "another branch could not be made")
                raise failure
        return branches

    async def _fork_again(
        self, workspace: Workspace, rung: Rung, lease: Lease[ParentHandle]
    ) -> None:
        """Give a frozen workspace a new process, forked from its branch point."""
        with lease:
            try:
                await self._waking.attach(workspace, rung, self._job(workspace))
            except Exception as failure:
                workspace.lose_process(None, f"it could not go on after a branch: {failure}")
            else:
                self._workspaces.add(workspace)  # which stops it, if it has been disallowed since

    def _job(self, workspace: Workspace) -> Job:
        return Job.for_workspace(
            workspace.blueprint, self._context.limits(workspace.terms.memory_mb)
        )

    def _end(self, branches: list[Workspace], reason: str) -> None:
        for branch in branches:
            self._workspaces.end(branch, reason)


def _refusal(cause: str) -> Refusal:
    detail = f"The workspace cannot be branched: {cause}."
    return Refusal("cannot_branch", detail, "Open a new workspace.")
