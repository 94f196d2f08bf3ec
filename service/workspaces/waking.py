"""Gives a workspace a process: a fork of its snapshot, or a new one with its save restored."""

import time

from ...kg import ADMIN, Principal, Routing, Snapshot
from ...sandboxes.protocol import Blueprint, Job, JobRefused, NotStarted, ParentLost
from ...sandboxes.workspaces import Declined, Ended, NoInterpreter, Resident
from ..access.permissions import hiding_setup, over_quota, require
from ..execution.context import RunContext
from ..execution.environments import held_apart, with_added, with_apart
from ..planning.router import Router
from ..rungs.protocol import Rung, Rungs, with_workspaces
from ..schema.refusals import Refusal
from ..snapshots.manager import Snapshots
from .endings import FILES_ARE_KEPT, Disallowed
from .news import News
from .saves.file_log import FileLog
from .saves.points import BranchPoints
from .saves.saving import Saver, recipe_of
from .saves.store import DamagedSave
from .workspace import Workspace

# A workspace's warden ends it a little after we do, so that the reason given is ours.
_SELF_EXPIRY_LAG_S = 3


class Waking:
    """Starts workspaces' processes."""

    def __init__(
        self,
        context: RunContext,
        router: Router,
        rungs: Rungs,
        snapshots: Snapshots,
        saver: Saver,
        points: BranchPoints,
    ) -> None:
        self._context, self._graph = context, context.graph
        self._router, self._rungs, self._snapshots = router, rungs, snapshots
        self._saver, self._points = saver, points
        self._restoring: dict[Resident, Workspace] = {}  # processes that are being given a save

    def route(self, workspace: Workspace, principal: Principal, also: list[str]) -> Routing:
        """Route a workspace to its own rung, or refuse if that lacks `also` or is not allowed."""
        terms = workspace.terms
        requires = [*terms.requires, *also]
        routing = self._router.route_under(
            principal, terms.snapshot_policy, terms.policy, requires, terms.rung, terms.shown
        )
        if workspace.node:
            self._rungs.check_node(routing, terms.rung, workspace.node)
        return routing

    async def allowed_rung(self, workspace: Workspace) -> Rung:
        """Return the rung on which a workspace may have a new process, by today's rules."""
        self._require_may_start(workspace)
        return await self._owners_rung(workspace)

    def review(self) -> None:
        """Kill the processes of workspaces that have been disallowed while they are restored.

        Loading variables runs the workspace's code.
        """
        for resident, workspace in list(self._restoring.items()):
            try:
                self._require_may_start(workspace)
            except Disallowed:
                resident.close("it was disallowed as it woke")

    async def open_reader(self, workspace: Workspace) -> Resident:
        """Give a disallowed workspace a process from which its saved files can be read.

        That is a child of its nearest allowed ancestor. It gets no variables and no call, so
        nothing among the files runs.
        """
        rung, ancestor = await self._owners_rung(workspace), self._allowed_ancestor(workspace)
        limits = self._saver.limits(workspace)
        job = Job.for_workspace(await self._snapshots.blueprint(ancestor), limits)
        with hiding_setup(self._graph, self._owner(workspace)):
            resident = await self._fork_retrying(workspace, rung, job)
        try:
            await self._restore_files(workspace, resident)
            if workspace.ended:
                raise workspace.gone()
            if not self._snapshots.is_usable(ancestor.id):
                raise NotStarted(f"snapshot {ancestor.id} was revoked meanwhile")
        except BaseException as failure:
            resident.close("its files could not be restored")
            raise NotStarted(str(failure)) if isinstance(failure, Ended) else failure from None
        workspace.use_reader(resident, ancestor.id)
        return resident

    def _allowed_ancestor(self, workspace: Workspace) -> Snapshot:
        """Return the nearest snapshot of a workspace that is ready and has a recipe, or refuse."""
        for id in [*(step.id for step in workspace.blueprint.lineage()), "base"]:
            snapshot = self._snapshots.find(id)
            if snapshot and snapshot.state == "ready" and not snapshot.recipe.captured:
                return snapshot
        detail = (
            f"The files of workspace {workspace.id} are kept, but no process may start to read "
            f'them, since "base" cannot be used. {self._graph.snapshot("base").reason}'
        )
        fix = "Have the operator upgrade the banned package, lift the ban, or reinstate it."
        raise Refusal("snapshot_revoked", detail, fix)

    async def _owners_rung(self, workspace: Workspace) -> Rung:
        """Return a workspace's rung, or refuse if its owner lacks the rights for it by now."""
        terms = workspace.terms
        owner = self._owner(workspace)
        require(owner, "Execute", to="use a workspace")
        if (most := owner.max_memory_mb) is not None and terms.memory_mb > most:
            fact = f"the workspace was opened with {terms.memory_mb}"
            raise over_quota(owner.name, "maxMemoryMb", most, fact, "Have the quota raised.")
        # After a restart, this waits for the rung's first probe.
        policy = terms.policy or terms.snapshot_policy
        await self._router.route(owner, None, policy, terms.requires, terms.rung)
        return self._rungs.capable(self.route(workspace, owner, []))[0]

    async def attach(self, workspace: Workspace, rung: Rung, job: Job) -> None:
        """Give a workspace the state of the job's snapshot, which may be a saved branch point."""
        point = self._points.get(job.snapshot.id)
        if point and (ban := self._graph.tree.ban_on(point.state.distributions)):
            raise Refusal("package_banned", ban, "Use another snapshot, or have the ban lifted.")
        if point:
            saved = workspace.files.latest() or point.state.files.latest()
            workspace.files = FileLog(saved, start=point.files)
        try:
            resident = await self._fork(workspace, rung, job)
        except JobRefused as refusal:
            if refusal.code != "snapshot_gone" or not point or not point.is_saved:
                raise
            workspace.inherit_save(point.state)
            resident = await self._restored(workspace, rung, 0, dict(job.env))
        workspace.use_process(resident)

    async def wake(self, workspace: Workspace, rung: Rung, needs_s: float) -> None:
        """Give a paused workspace a process that has `needs_s` to live. Raises with no change."""
        workspace.blueprint = await self._current_blueprint(workspace)
        resident = await self._restored(workspace, rung, needs_s, {})
        # The new process has today's interpreter, and not the versions that were replaced.
        added = _own_versions(workspace, "workspace").items()
        environments = self._context.recorder.environments
        if self._snapshots.find(recipe := recipe_of(workspace.blueprint).id):
            environment = environments.of(recipe, rung.name, resident.node)
            if apart := held_apart(workspace.environment):
                environment = with_apart(environment, apart)
            workspace.environment = with_added(environment, added) if added else environment
            workspace.holds = dict(self._graph.tree.holds(recipe)) | dict(added)
        try:  # again, since a running workspace that is disallowed would lose its variables
            self._require_allowed(workspace, workspace.distributions)
        except Refusal:
            resident.close("it was disallowed as it woke")
            raise
        workspace.has_changed = workspace.is_blueprint_whole = True
        workspace.use_process(resident)

    def _require_may_start(self, workspace: Workspace) -> None:
        """Refuse if a ban or a revocation covers what a new process of the workspace would hold."""
        apart = held_apart(workspace.environment)
        self._require_allowed(workspace, [*self._holds_now(workspace).items(), *apart])

    def _require_allowed(self, workspace: Workspace, distributions: list[tuple[str, str]]) -> None:
        """Refuse if one of the distributions is banned, or the workspace's snapshot is revoked."""
        ban = self._graph.tree.ban_on(distributions)
        revocation = self._revocation(workspace)
        # Deleting a snapshot deletes its revocation, which must not bring it back into use.
        is_missing = self._snapshots.find(workspace.snapshot) is None
        if workspace.stopped and (ban or revocation or is_missing):
            raise workspace.gone()
        refused = f"Workspace {workspace.id} cannot be woken."
        if ban:
            raise Disallowed("package_banned", f"{refused} {ban}", FILES_ARE_KEPT)
        if revocation:
            raise Disallowed("snapshot_revoked", f"{refused} {revocation}", FILES_ARE_KEPT)

    def _revocation(self, workspace: Workspace) -> str | None:
        """Return a sentence on the workspace's nearest revoked snapshot, or None if it has none."""
        for step in workspace.blueprint.lineage():
            snapshot = self._snapshots.find(step.id)
            if snapshot and snapshot.state == "revoked":
                return f'Snapshot "{snapshot.name or snapshot.id}" is revoked. {snapshot.reason}'
            if not snapshot and self._graph.tree.revocation(step.id) is not None:
                return f"Snapshot {step.id} was revoked, and then changed or removed by an edit."
        return None

    def _holds_now(self, workspace: Workspace) -> dict[str, str]:
        """Return the version of each distribution that a new process of the workspace would see."""
        return dict(self._graph.tree.interpreter) | _own_versions(workspace, "layer", "workspace")

    async def _restored(
        self, workspace: Workspace, rung: Rung, needs_s: float, new_env: dict[str, str]
    ) -> Resident:
        """Return a child of the workspace's recipe, with the saved files and variables."""
        terms, store = workspace.terms, self._saver.store
        # A rung lends a parent that will last for twice the job's timeout.
        limits = self._context.limits(terms.memory_mb, max(30, needs_s / 2))
        job = Job.for_workspace(recipe_of(workspace.blueprint), limits, terms.env, terms.imports)
        news = News()
        variables = workspace.variables
        while True:
            self._require_may_start(workspace)
            with hiding_setup(self._graph, self._owner(workspace)):
                resident = await self._fork_retrying(workspace, rung, job)
            self._restoring[resident] = workspace
            try:
                self._require_may_start(workspace)  # again, since the fork may have taken long
                await self._restore_files(workspace, resident)
                if variables:
                    loading = store.read([variables])
                    limits = self._saver.limits(workspace)
                    news.dropped = await resident.load_variables(loading, limits, new_env)
                    await workspace.files.undo_changes(store, resident)
            except (DamagedSave, Declined, NoInterpreter) as cause:
                resident.close("its variables could not be loaded")
                news.lose_state(f"their save could not be loaded: {cause}")
                variables = None  # and once more, without them
            except BaseException as failure:
                resident.close("it could not be woken")
                if not isinstance(failure, Ended):
                    raise
                self._require_may_start(workspace)
                raise NotStarted(str(failure)) from None
            else:
                workspace.news.add(news)
                return resident
            finally:
                del self._restoring[resident]

    async def _restore_files(self, workspace: Workspace, resident: Resident) -> None:
        try:
            await workspace.files.restore(self._saver.store, resident)
        except (DamagedSave, Declined) as cause:
            detail = f"The files of workspace {workspace.id} cannot be restored: {cause}."
            fix = (
                "Its save is unchanged. Have the operator mend that, from a backup or with more "
                "disk for workspaces, or else roll it back or delete it."
            )
            raise Refusal("save_damaged", detail, fix) from None

    async def _fork_retrying(self, workspace: Workspace, rung: Rung, job: Job) -> Resident:
        for _ in range(ParentLost.RETRIES):
            try:
                return await self._fork(workspace, rung, job)
            except ParentLost:
                continue  # with a new parent
        return await self._fork(workspace, rung, job)

    async def _fork(self, workspace: Workspace, rung: Rung, job: Job) -> Resident:
        """Open a process for a workspace, and note when it reaches the maximum age."""
        max_age_s = self._rungs.registry.max_age_s
        resident = await with_workspaces(rung).open_workspace(job, max_age_s)
        if resident.container_started_at is None:
            began = time.time()  # not before a warm-up that it had to wait for
        else:
            began = time.time() - (time.monotonic() - resident.container_started_at)
        workspace.expires_at = began + max_age_s - _SELF_EXPIRY_LAG_S
        return resident

    async def _current_blueprint(self, workspace: Workspace) -> Blueprint:
        """Return the blueprint of a workspace's snapshot.

        If an edit has removed that, and a restart has forgotten it, the nearest ancestor serves.
        """
        if snapshot := self._snapshots.find(workspace.snapshot):
            return await self._snapshots.blueprint(snapshot)
        if workspace.is_blueprint_whole:
            return workspace.blueprint
        found = (self._snapshots.find(step.id) for step in workspace.blueprint.lineage())
        ancestor = next(filter(None, found), self._graph.snapshot("base"))
        if workspace.has_snapshot_state:
            workspace.news.notices.append(
                f"Its snapshot {workspace.snapshot} has been changed or removed, so it goes on "
                f"from {ancestor.name or ancestor.id}, without what only that snapshot had."
            )
        return await self._snapshots.blueprint(ancestor)

    def _owner(self, workspace: Workspace) -> Principal:
        key = workspace.terms.owner
        if owner := ADMIN if key == ADMIN.name else self._graph.owners.get(key):
            return owner
        detail = f'The workspace\'s owner, "{workspace.terms.principal}", is no longer a principal.'
        raise Refusal("forbidden", detail, "Put it back in the ontology, or delete the workspace.")


def _own_versions(workspace: Workspace, *sources: str) -> dict[str, str]:
    """Return the distributions that a workspace has now from these sources, with their versions."""
    names = {name for name, _, source in workspace.environment.held if source in sources}
    return {name: v for name, v in (workspace.holds | workspace.added).items() if name in names}
