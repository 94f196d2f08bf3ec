"""Opening a workspace, and running calls in it."""

import asyncio
import errno
from dataclasses import replace

from ...kg import Environment, OpenWorkspace, Principal, Routing
from ...sandboxes.protocol import Job
from ...sandboxes.workspaces import Declined
from ..access.permissions import admitted, current, hiding_setup, with_defaults
from ..execution.caller import Caller
from ..execution.context import RunContext
from ..execution.dispatch import Dispatcher
from ..execution.queue import Queue
from ..execution.run import Run
from ..languages.running import ProgramRun
from ..languages.steps import Program
from ..planning.planner import Planner
from ..rungs.health import Health
from ..rungs.protocol import Rung, Rungs
from ..schema.refusals import Refusal, disk_full
from ..schema.replies import ExecuteReply
from ..schema.requests import CallRequest, WorkspaceRequest
from .endings import NotRun
from .manager import Workspaces
from .packages import PackageAdder
from .pausing import Pausing
from .saves.points import BranchPoints
from .saves.saving import Saver
from .terms import Terms
from .waking import Waking
from .workspace import Workspace


class WorkspaceExecutor:
    """The request path for workspaces, as `Executor` is for single runs."""

    def __init__(
        self,
        context: RunContext,
        planner: Planner,
        dispatcher: Dispatcher,
        rungs: Rungs,
        health: Health,
        workspaces: Workspaces,
        packages: PackageAdder,
        queue: Queue,
        saver: Saver,
        waking: Waking,
        pausing: Pausing,
        points: BranchPoints,
    ) -> None:
        self._context, self._graph, self._queue = context, context.graph, queue
        self._planner, self._dispatcher = planner, dispatcher
        self._waking, self._pausing, self._points = waking, pausing, points
        self._rungs, self._health, self._saver = rungs, health, saver
        self._workspaces, self._packages = workspaces, packages

    async def open(self, request: WorkspaceRequest, principal: Principal) -> Workspace:
        """Open a workspace on the first rung of its route that can start one."""
        request = admitted(self._graph, principal, request)
        plan = await self._planner.plan_workspace(request, principal)
        shown = {each.name: frozenset(each.capabilities) for each in self._graph.routes.rungs()}

        async def attempt(rung: Rung) -> Workspace:
            choice = await self._planner.choose(plan, rung)
            blueprint = await self._planner.blueprint(plan, rung, choice)
            imports = self._planner.named_imports(plan)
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
                retention_s=request.retention_s,
                env=dict(request.env),
                imports=imports,
            )
            limits = self._context.limits(request.memory_mb)
            job = Job.for_workspace(blueprint, limits, request.env, imports)
            workspace = await self.start(terms, rung, job)
            self._health.succeeded(rung.name)
            return workspace

        await self._pausing.make_room_for_new(principal.key, 1, 0)
        with self._workspaces.room_for(principal.key, 1, 0), hiding_setup(self._graph, principal):
            workspace = await self._dispatcher.dispatch(plan.rungs, attempt, plan)
        try:
            await self.record_new([workspace])
        except asyncio.CancelledError:
            self._workspaces.end(workspace, "its caller hung up")
            raise
        return workspace

    async def record_new(self, workspaces: list[Workspace]) -> None:
        """Store new workspaces' records, so that their ids outlast a crash of the service."""
        await asyncio.gather(*(self._saver.record_new(each) for each in workspaces))

    async def start(self, terms: Terms, rung: Rung, job: Job) -> Workspace:
        """Start a new workspace from the job's snapshot, and add it to the open ones."""
        workspace = await self.start_unlisted(terms, rung, job)
        self._workspaces.add(workspace)
        return workspace

    async def start_unlisted(self, terms: Terms, rung: Rung, job: Job) -> Workspace:
        """Return a new workspace that has the state of the job's snapshot."""
        if point := self._points.get(job.snapshot.id):  # its own are needed again on waking
            first = point.state.terms
            env, policy = first.env | dict(job.env), terms.policy or first.policy
            terms = replace(terms, env=env, imports=first.imports, policy=policy)
        holds = dict(self._graph.tree.holds(job.snapshot.id))
        environments = self._context.recorder.environments
        environment = environments.of(job.snapshot.id, rung.name)
        workspace = Workspace(terms, job.snapshot, holds, environment)
        await self._waking.attach(workspace, rung, job)
        if workspace.node and job.snapshot.id in self._graph.tree.views:
            workspace.environment = environments.of(job.snapshot.id, rung.name, workspace.node)
        return workspace

    async def execute(
        self, id: str, request: CallRequest, principal: Principal, caller: Caller | None = None
    ) -> ExecuteReply:
        """Run code in a workspace, after the calls that came before. A paused one is woken."""
        try:
            return await self._call(id, request, principal, caller)
        except NotRun:
            return await self._call(id, request, principal, caller)

    async def _call(
        self, id: str, request: CallRequest, principal: Principal, caller: Caller | None
    ) -> ExecuteReply:
        principal = current(self._graph, principal)
        workspace = self._workspaces.get(id, principal)
        terms = workspace.terms
        if "memory_mb" not in request.model_fields_set:
            request = with_defaults(request, memory_mb=terms.memory_mb)
        request = admitted(self._graph, principal, request)
        run = Run(self._context, request, principal, caller, workspace=id)
        routing = self._waking.route(
            workspace, principal, ["HostCallbacks"] if request.callbacks else []
        )
        program = None
        if language := self._planner.languages.language_of(request):
            routing = await self._planner.languages.narrow(routing, language)
            program = ProgramRun(Program(language, principal, request.compile_timeout_s))
        run.end_phase("plan_ms")
        with self._queue.join(principal.name) as ticket, run.memory, run:
            async with workspace.turn(request.timeout_s) as resident:
                run.end_phase("queue_ms")
                await run.wait_for_quota(workspace.quota_bytes)
                workspace.begin_call(request.memory_mb)
                try:
                    if request.packages:
                        await self._packages.add(workspace, resident, request.packages)
                        run.end_phase("warm_ms")
                    await run.take_turn(ticket)
                    run.join_network(terms.owner, terms.policy, terms.snapshot_policy)
                    environment = self.environment_of(workspace)
                    run.begin_attempt(routing, terms.rung, workspace.snapshot, environment)
                    job = run.job(workspace.blueprint)
                    if program:
                        running = program.in_a_workspace(resident, job, run)
                    else:
                        running = resident.execute(job, run)
                    result = await run.outcome(terms.rung, workspace.snapshot, running)
                except Declined as cause:
                    raise _call_declined(cause) from None
                reply = run.record(terms.rung, replace(result, snapshot=workspace.snapshot))
                if resident.ended:
                    workspace.lose_process(resident, resident.ended)
                news = workspace.take_news()
                news.state_lost |= workspace.ended is not None
                news.add_to(reply)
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
                state="paused" if each.is_paused else "running",
                memory_bytes=each.memory_bytes,
                environment=each.environment if each.is_paused else self.environment_of(each),
            )
            for each in self._workspaces.all()
        ]

    def check_route(self, workspace: Workspace, principal: Principal, also: list[str]) -> Rung:
        """Return a workspace's rung, or refuse if it lacks `also` or is no longer allowed."""
        return self._rungs.capable(self._waking.route(workspace, principal, also))[0]

    def routing_for(self, workspace: Workspace, principal: Principal, also: list[str]) -> Routing:
        """Return a workspace's route, or refuse as `check_route` does."""
        return self._waking.route(workspace, principal, also)


def _call_declined(cause: Declined) -> Refusal:
    if cause.errno in (errno.ENOSPC, errno.EDQUOT):
        return disk_full(cause)
    detail = f"The workspace is unchanged, and did not start the call: {cause}."
    fix = "Check `files` against what it holds, and `memory_mb` against what it uses."
    return Refusal("call_declined", detail, fix)
