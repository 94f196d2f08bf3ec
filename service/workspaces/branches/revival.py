"""Gives a branch point that is only a save a parent again, for single runs to be forked from."""

import asyncio
import time

from ....sandboxes.protocol import Blueprint, Job
from ....sandboxes.workspaces import Declined, Ended
from ...execution.context import RunContext
from ...rungs.protocol import Rung, with_workspaces
from ...schema.refusals import Refusal
from ...snapshots.manager import Snapshots
from ..executor import WorkspaceExecutor
from ..saves.points import BranchPoints
from ..terms import Terms


class Revival:
    """Restores a branch point into a workspace of its own, and freezes that."""

    def __init__(
        self,
        context: RunContext,
        snapshots: Snapshots,
        executor: WorkspaceExecutor,
        points: BranchPoints,
    ) -> None:
        self._context, self._snapshots = context, snapshots
        self._executor, self._points = executor, points

    async def revive(self, rung: Rung, snapshot: Blueprint) -> None:
        """Make the parent of a saved branch point, unless it has one."""
        point = self._points.get(snapshot.id)
        if point and point.is_saved:
            async with point.reviving:
                if not self._snapshots.is_live(snapshot.id):
                    await asyncio.shield(self._revive(rung, snapshot, point.state.terms))

    async def _revive(self, rung: Rung, snapshot: Blueprint, terms: Terms) -> None:
        job = Job.for_workspace(snapshot, self._context.limits(terms.memory_mb))
        workspace = await self._executor.start_unlisted(terms, rung, job)
        try:
            # A run's reply could not say what it lacks.
            if workspace.news.state_lost or workspace.news.dropped or not workspace.resident:
                raise Declined("its save lacks some of its variables")
            life_s = workspace.expires_at - time.time()
            with await with_workspaces(rung).freeze(workspace.resident, snapshot, life_s):
                pass
        except (Declined, Ended) as cause:
            detail = f"Branch point {snapshot.id} is only a save, and cannot be forked: {cause}."
            raise Refusal("snapshot_gone", detail, "Open a workspace on it.") from None
        finally:
            workspace.end("it has become a branch point")
