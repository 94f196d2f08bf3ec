"""The request path: plan, dispatch, record."""

from functools import partial

from ...kg import ADMIN, Principal
from ...sandboxes.protocol import Job, SandboxFatalError, SandboxResult, Unfit, WarmFailed
from ..access.permissions import admitted, current, hiding_setup
from ..languages.compilations import Compilations
from ..languages.running import ProgramRun
from ..languages.steps import Program
from ..planning.growth import Growth
from ..planning.planner import Planner, RunPlan, SnapshotWithdrawn
from ..rungs.health import Health
from ..rungs.protocol import Rung
from ..schema.replies import ExecuteReply, PlanReply
from ..schema.requests import ExecuteRequest
from ..snapshots.manager import Snapshots
from .caller import Caller
from .context import RunContext
from .dispatch import Dispatcher
from .queue import Queue, Ticket
from .run import Run


class Executor:
    """Runs one snippet in a fresh child, on the rung and snapshot that the graph chooses."""

    def __init__(
        self,
        context: RunContext,
        planner: Planner,
        dispatcher: Dispatcher,
        health: Health,
        snapshots: Snapshots,
        growth: Growth,
        queue: Queue,
    ) -> None:
        self._context, self._planner, self._dispatcher = context, planner, dispatcher
        self._health, self._snapshots, self._growth, self._queue = health, snapshots, growth, queue
        self._compilations = Compilations()

    async def execute(
        self, request: ExecuteRequest, principal: Principal = ADMIN, caller: Caller | None = None
    ) -> ExecuteReply:
        """Run a request's code, and return the reply of `POST /execute`."""
        principal = current(self._context.graph, principal)
        request = admitted(self._context.graph, principal, request)
        run = Run(self._context, request, principal, caller)
        plan = await self._planner.plan(request, principal)
        named = request.snapshot
        snapshot_policy = None if named is None else self._context.graph.snapshot(named).policy
        program = None
        if plan.language:
            program = ProgramRun(Program(plan.language, principal, request.compile_timeout_s))
        with self._queue.join(principal.name) as ticket, run.memory, run:
            run.join_network(principal.key, str(plan.routing.asked["policy"]), snapshot_policy)
            await run.wait_for_quota()
            attempt = partial(self._attempt, run, plan, program, ticket)
            try:
                with hiding_setup(self._context.graph, principal):
                    dispatching = self._dispatcher.dispatch(plan.rungs, attempt, plan, run.id)
                    rung, result = await dispatching
            except (SandboxFatalError, Unfit):
                if not (withheld := run.release_withheld()):
                    raise
                rung, result = withheld  # an unfit rung's answer is better than none
            reply = run.record(rung, result)
        if program:
            program.add_to(reply)
        await run.add_bulk(reply, result)
        return reply

    async def plan(self, request: ExecuteRequest, principal: Principal = ADMIN) -> PlanReply:
        """Return the reply of `POST /plan`: where `execute` would run the request just now."""
        request = admitted(self._context.graph, principal, request)
        self._context.checked_source(request)
        return await self._planner.explain(await self._planner.plan(request, principal))

    async def _attempt(
        self, run: Run, plan: RunPlan, program: ProgramRun | None, ticket: Ticket, rung: Rung
    ) -> tuple[str, SandboxResult]:
        """Choose a snapshot on one rung, warm it, wait for a turn, and run the job."""
        try:
            choice = await self._planner.choose(plan, rung)
            blueprint = await self._planner.blueprint(plan, rung, choice)
            job = run.job(blueprint, self._planner.named_imports(plan))
            run.end_phase("warm_ms" if choice.waited else "plan_ms")
            # Warming comes before the turn, so that waiting for it keeps no other run from a core.
            if rung.name not in choice.snapshot.live:
                if choice.snapshot.recipe.owner:  # but a team's setup code counts as its run
                    await run.take_turn(ticket)
                if await _prepare(rung, job, may_wait=plan.is_last(rung)):
                    run.end_phase("warm_ms")
            take_turn = partial(self._take_turn, run, ticket, job)
            if program and await program.compile_for(rung, job, run, self._compilations, take_turn):
                run.end_phase("warm_ms")
            await take_turn()
            run.begin_attempt(plan.routing, rung.name, job.snapshot.id)
            running = program.in_a_child(rung, job, run) if program else rung.execute(job, run)
            result = await run.outcome(rung.name, job.snapshot.id, running)
        except Exception as failure:
            run.pass_over(rung.name, failure)
            run.end_phase("warm_ms" if isinstance(failure, WarmFailed) else "queue_ms")
            raise
        self._health.ran(rung.name, result)
        if choice.missing and self._context.settings.grow:
            self._growth.note(rung, choice, result.run_ms)
        return rung.name, result

    async def _take_turn(self, run: Run, ticket: Ticket, job: Job) -> None:
        """Wait for the run's turn. Raises SnapshotWithdrawn if its snapshot is unusable by then."""
        await run.take_turn(ticket)
        if self._snapshots.retire_unless_usable(job.snapshot.id):
            raise SnapshotWithdrawn


async def _prepare(rung: Rung, job: Job, may_wait: bool) -> bool:
    """Warm the job's parent, and return whether it was cold."""
    try:
        return await rung.prepare(job)
    except Unfit:
        if may_wait and rung.build_status(job.snapshot):  # its build was damaged, and is redone
            return await rung.prepare(job)
        raise
