"""Opening a workspace, and running calls in it."""

import errno
import time
from dataclasses import replace

from ...kg import Environment, OpenWorkspace, Principal, Routing
from ...sandboxes.protocol import Job
from ...sandboxes.workspaces import Declined
from ..access.permissions import admitted, current, hiding_setup, with_defaults
from ..execution.dispatch import Dispatcher
from ..execution.queue import Queue
from ..execution.run import Caller, Run, RunContext
from ..languages.running import ProgramRun
from ..languages.steps import Program
from ..planning.planner import Planner
from ..planning.router import Router
from ..rungs.health import Health
from ..rungs.protocol import Rung, Rungs, with_workspaces
from ..schema.refusals import Refusal, disk_full
from ..schema.replies import ExecuteReply
from ..schema.requests import CallRequest, WorkspaceRequest
from .manager import Workspaces
from .packages import PackageAdder
from .pip_requests import PipRequests
from .workspace import Terms, Workspace

# A workspace's warden ends it a little after we do, so that the reason given is ours.
_SELF_EXPIRY_LAG_S = 3


class WorkspaceExecutor:
    """The request path for workspaces, as `Executor` is for single runs."""

    def __init__(
        self,
        context: RunContext,
        router: Router,
        planner: Planner,
        dispatcher: Dispatcher,
        rungs: Rungs,
        health: Health,
        workspaces: Workspaces,
        packages: PackageAdder,
        queue: Queue,
    ) -> None:
        self._context, self._graph, self._queue = context, context.graph, queue
        self._router, self._planner, self._dispatcher = router, planner, dispatcher
        self._rungs, self._health = rungs, health
        self._workspaces, self._packages = workspaces, packages
        self._pip = PipRequests(packages, context.recorder)

    async def open(self, request: WorkspaceRequest, principal: Principal) -> Workspace:
        """Open a workspace on the first rung of its route that can start one."""
        request = admitted(self._graph, principal, request)
        plan = await self._planner.plan_workspace(request, principal)
        shown = {each.name: frozenset(each.capabilities) for each in self._graph.routes.rungs()}

        async def attempt(rung: Rung) -> Workspace:
            choice = await self._planner.choose(plan, rung)
            blueprint = await self._planner.blueprint(plan, rung, choice)
            terms = Terms(
                principal=principal.name,
                owner=principal.key,
                token=principal.token,
                rung=rung.name,
                shown=shown[rung.name],
                policy=request.policy if "policy" in request.model_fields_set else None,
                snapshot_policy=choice.snapshot.policy,
                requires=(*request.requires, "Workspaces"),
                memory_mb=request.memory_mb,
                idle_timeout_s=request.idle_timeout_s,
            )
            limits = self._context.limits(request.memory_mb)
            imports = self._planner.named_imports(plan)
            job = Job.for_workspace(blueprint, limits, request.env, imports)
            workspace = await self.start(terms, rung, job)
            self._health.succeeded(rung.name)
            return workspace

        with self._workspaces.room_for(principal.key, 1, 0), hiding_setup(self._graph, principal):
            return await self._dispatcher.dispatch(plan.rungs, attempt, plan)

    async def start(self, terms: Terms, rung: Rung, job: Job) -> Workspace:
        """Fork a new workspace from the job's snapshot, and add it to the open ones."""
        expires_at = time.time() + self._rungs.registry.max_age_s - _SELF_EXPIRY_LAG_S
        holds = dict(self._graph.tree.holds(job.snapshot.id))
        environments = self._context.recorder.environments
        environment = environments.of(job.snapshot.id, rung.name)
        workspace = Workspace(terms, job.snapshot, None, expires_at, holds, environment)
        await self.attach_process(workspace, rung, job)
        if workspace.node and job.snapshot.id in self._graph.tree.views:
            workspace.environment = environments.of(job.snapshot.id, rung.name, workspace.node)
        self._workspaces.add(workspace)
        return workspace

    async def attach_process(self, workspace: Workspace, rung: Rung, job: Job) -> None:
        """Fork the process that holds a workspace's state."""
        life_s = workspace.expires_at - time.time() + _SELF_EXPIRY_LAG_S
        resident = await with_workspaces(rung).open_workspace(job, life_s)
        if resident.container_started_at is not None:
            age_s = time.monotonic() - resident.container_started_at
            ends_at = time.time() + self._rungs.registry.max_age_s - age_s - _SELF_EXPIRY_LAG_S
            workspace.expires_at = min(workspace.expires_at, ends_at)
        resident.on_pip = lambda: self._pip.notice(workspace)
        resident.on_death = lambda reason: self._workspaces.end(workspace, reason)
        if workspace.ended:
            resident.close(workspace.ended.reason)
        else:
            workspace.resident, workspace.node = resident, resident.node

    async def execute(
        self, id: str, request: CallRequest, principal: Principal, caller: Caller | None = None
    ) -> ExecuteReply:
        """Run code in a workspace, after the calls that came before."""
        principal = current(self._graph, principal)
        workspace = self._workspaces.get(id, principal)
        terms = workspace.terms
        if "memory_mb" not in request.model_fields_set:
            request = with_defaults(request, memory_mb=terms.memory_mb)
        request = admitted(self._graph, principal, request)
        run = Run(self._context, request, principal, caller, workspace=id)
        routing = self._route(workspace, principal, ["HostCallbacks"] if request.callbacks else [])
        program = None
        if language := self._planner.languages.language_of(request):
            routing = await self._planner.languages.narrow(routing, language)
            program = ProgramRun(Program(language, principal, request.compile_timeout_s))
        self._rungs.capable(routing)
        run.charge("plan_ms")
        with self._queue.join(principal.name) as ticket, run.memory, run:
            async with workspace.turn() as resident:
                run.charge("queue_ms")
                await run.wait_for_quota(workspace.quota_bytes)
                workspace.has_changed = True
                try:
                    if request.packages:
                        await self._packages.add(workspace, resident, request.packages)
                        run.charge("warm_ms")
                    await run.take_turn(ticket)
                    run.join_network(terms.principal, terms.policy or terms.snapshot_policy)
                    environment = self.environment_of(workspace)
                    run.place(routing, terms.rung, workspace.snapshot, environment)
                    job = run.job(workspace.blueprint)
                    if program:
                        running = program.in_a_workspace(resident, job, run)
                    else:
                        running = resident.execute(job, run)
                    result = await run.outcome(terms.rung, workspace.snapshot, running)
                except Declined as cause:
                    raise _call_declined(cause) from None
                reply = run.record(terms.rung, replace(result, snapshot=workspace.snapshot))
                reply["state_lost"] = resident.ended is not None
        if program:
            program.add_to(reply)
        await run.add_bulk(reply, result)
        return reply

    def environment_of(self, workspace: Workspace) -> Environment:
        """Return what a workspace could import by now, and keep that as its environment."""
        workspace.environment = self._context.recorder.environments.refreshed(
            workspace.environment, workspace.terms.rung, workspace.node
        )
        return workspace.environment

    def for_the_graph(self) -> list[OpenWorkspace]:
        """Return what the graph says of each open workspace."""
        return [
            OpenWorkspace(
                id=each.id,
                owner=each.terms.owner,
                snapshot_id=each.snapshot,
                rung=each.terms.rung,
                state="running",
                memory_bytes=each.memory_bytes,
                environment=self.environment_of(each),
            )
            for each in self._workspaces.all()
        ]

    def check_route(self, workspace: Workspace, principal: Principal, also: list[str]) -> Rung:
        """Return a workspace's rung, or refuse if it lacks `also` or is no longer allowed."""
        return self._rungs.capable(self._route(workspace, principal, also))[0]

    def routing_for(self, workspace: Workspace, principal: Principal, also: list[str]) -> Routing:
        """Return a workspace's route, or refuse as `check_route` does."""
        routing = self._route(workspace, principal, also)
        self._rungs.capable(routing)
        return routing

    def _route(self, workspace: Workspace, principal: Principal, also: list[str]) -> Routing:
        terms = workspace.terms
        requires = [*terms.requires, *also]
        routing = self._router.route_under(
            principal, terms.snapshot_policy, terms.policy, requires, terms.rung, terms.shown
        )
        self._rungs.check_node(routing, terms.rung, workspace.node)
        return routing


def _call_declined(cause: Declined) -> Refusal:
    if cause.errno in (errno.ENOSPC, errno.EDQUOT):
        return disk_full(cause)
    detail = f"The workspace is unchanged, and did not start the call: {cause}."
    fix = "Check `files` against what it holds, and `memory_mb` against what it uses."
    return Refusal("call_declined", detail, fix)
