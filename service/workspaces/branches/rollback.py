"""Takes a workspace back to a branch point, under the same id."""

from contextlib import nullcontext

from ....kg import Principal
from ....sandboxes.protocol import Job
from ...execution.context import RunContext
from ...schema.refusals import Refusal
from ...snapshots.manager import Snapshots, require_usable
from ..executor import WorkspaceExecutor
from ..manager import Workspaces
from ..saves.points import BranchPoints
from ..saves.saving import Saver
from ..terms import Terms
from ..workspace import Workspace


class Rollback:
    """Rolls workspaces back. The old state is given up only once the new one has a process."""

    def __init__(
        self,
        context: RunContext,
        snapshots: Snapshots,
        workspaces: Workspaces,
        executor: WorkspaceExecutor,
        saver: Saver,
        points: BranchPoints,
    ) -> None:
        self._context, self._snapshots, self._workspaces = context, snapshots, workspaces
        self._executor, self._saver, self._points = executor, saver, points

    async def roll_back(self, id: str, ref: str, principal: Principal) -> Workspace:
        """Give a workspace, running or paused, the variables and files of a branch point."""
        workspace = self._workspaces.get(id, principal)
        async with workspace.exclusively():
            snapshot = require_usable(self._context.graph.snapshot(ref, principal))
            point = self._points.get(snapshot.id)
            if point is None:
                detail = f"Snapshot {snapshot.name or snapshot.id} is not a branch point."
                raise Refusal("cannot_roll_back", detail, "Give the `snapshot` of a branching.")
            if _confinement(point.state.terms) != _confinement(workspace.terms):
                detail = f"Branch point {snapshot.id} has another owner, rung or policy."
                raise Refusal("cannot_roll_back", detail, "Open a new workspace on it.")
            terms = workspace.terms
            rung = self._executor.check_route(workspace, principal, [])
            limits = self._context.limits(terms.memory_mb)
            job = Job.for_workspace(await self._snapshots.blueprint(snapshot), limits)
            room = self._workspaces.room_for(terms.owner, 1, 0)
            with room if workspace.is_paused else nullcontext():
                new = await self._executor.start_unlisted(terms, rung, job)
                workspace.take_over(new, "the workspace was rolled back")
            self._workspaces.add(workspace)
            await self._saver.write_record_or_later(workspace)
        if workspace.ended:
            raise workspace.gone()
        return workspace


def _confinement(terms: Terms) -> tuple[str | None, ...]:
    """Return the owner, the rung, the policy that applies, and the one that limits its network."""
    policy = terms.policy or terms.snapshot_policy
    return terms.owner, terms.rung, policy, terms.snapshot_policy or policy
