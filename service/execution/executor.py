"""The request path: ask the graph, fork the answer."""

import logging

from ...kg import ADMIN, Principal
from ...sandboxes.protocol import (
    Job,
    NoSpace,
    NotStarted,
    Sandbox,
    SandboxFatalError,
    SandboxResult,
    Unfit,
    WarmFailed,
)
from ..access.permissions import admitted, current
from ..logs import fields
from ..planning.growth import Growth
from ..planning.planner import Choice, Planner
from ..planning.scan_imports import Needs, analyse
from ..rungs.health import Health
from ..rungs.local import Rungs
from ..schema.replies import ExecuteReply, PlanReply
from ..schema.requests import ExecuteRequest
from ..snapshots.manager import Snapshots
from .queue import Queue, Ticket
from .run import Caller, Run, Runs

log = logging.getLogger(__name__)


class _AnyCaller(Caller):
    """For a plan, which cannot know what the caller will serve."""

    def serves(self, name: str, has_helper: bool) -> bool | None:
        return False


class Executor:
    def __init__(
        self,
        runs: Runs,
        planner: Planner,
        rungs: Rungs,
        health: Health,
        snapshots: Snapshots,
        growth: Growth,
        queue: Queue,
    ) -> None:
        self._runs, self._planner, self._rungs, self._health = runs, planner, rungs, health
        self._snapshots, self._growth, self._queue = snapshots, growth, queue

    async def execute(
        self, request: ExecuteRequest, principal: Principal = ADMIN, caller: Caller | None = None
    ) -> ExecuteReply:
        principal = current(self._runs.graph, principal)
        request = admitted(self._runs.graph, principal, request)
        run = Run(self._runs, request, principal, caller)
        needs = analyse(request.code)
        chain = self._rungs.capable(await self._planner.route(request, principal))
        with self._queue.join(principal.name) as place:
            setbacks: list[tuple[str, NotStarted | Unfit]] = []
            for rung in chain:
                try:
                    result = await self._dispatch(run, request, needs, rung, place, chain[-1])
                    return run.record(rung.name, result)
                except (NotStarted, Unfit) as setback:  # it had no effect, so the next rung may try
                    setbacks.append((rung.name, setback))
                    run.charge("queue_ms")
        for name, setback in reversed(setbacks):
            if isinstance(setback, Unfit) and setback.result:
                return run.record(name, run.as_last_word(setback.result))
        raise max((each for _, each in setbacks), key=lambda each: isinstance(each, NotStarted))

    async def _dispatch(
        self,
        run: Run,
        request: ExecuteRequest,
        needs: Needs,
        rung: Sandbox,
        place: Ticket,
        last: Sandbox,
    ) -> SandboxResult:
        """One rung's try, and what that shows of its health."""
        try:
            result = await self._try(run, request, needs, rung, place, may_wait=rung == last)
        except NoSpace:  # which is the host's trouble, and not the rung's
            raise
        except SandboxFatalError as fault:
            log.warning(
                "%s could not start a run: %s", rung.name, fault, extra=fields(execution=run.id)
            )
            # A snapshot's own code, or what is sent ahead of the snippet, can stop a start too.
            if request.snapshot or request.packages or request.files or request.env:
                self._health.suspect(rung.name, str(fault))
            else:
                self._health.failed(rung.name, str(fault))
            raise fault if isinstance(fault, NotStarted) else NotStarted(str(fault)) from None
        if result.status == "fault":
            self._health.suspect(rung.name, result.error["message"] if result.error else "a fault")
        else:
            self._health.succeeded(rung.name)
        return result

    async def _try(
        self,
        run: Run,
        request: ExecuteRequest,
        needs: Needs,
        rung: Sandbox,
        place: Ticket,
        may_wait: bool,
    ) -> SandboxResult:
        """The snapshot is chosen again whenever the one before turns out to be of no use."""
        while True:
            choice, job = await self.prepare(run, request, needs, rung, may_wait, place)
            await run.take_turn(place)
            if not self._snapshots.is_usable(job.snapshot.id):
                self._rungs.retire([job.snapshot.id], "its snapshot is gone or revoked")
                continue
            try:
                running = rung.execute(job, run)
                result = await run.outcome(rung.name, job.snapshot.id, running)
            except WarmFailed as failure:
                self._learn(run, request, failure)
                continue
            if choice.missing and self._runs.settings.grow:
                self._growth.note(rung, choice, result.run_ms)
            return result

    async def prepare(
        self,
        run: Run,
        request: ExecuteRequest,
        needs: Needs,
        rung: Sandbox,
        may_wait: bool = True,
        place: Ticket | None = None,
    ) -> tuple[Choice, Job]:
        """Before its turn, so that waiting for a warm-up keeps no other run from a core."""
        while True:
            try:
                choice = await self._planner.choose(request, needs, rung)
                if not may_wait and (why := await self._delay(rung, choice, begin=True)):
                    raise Unfit(why)
                blueprint = await self._snapshots.blueprint(choice.snapshot)
                job = run.job(blueprint, request.memory_mb, needs.sets_env)
                run.charge("warm_ms" if choice.waited else "plan_ms")
                is_cold = rung.name not in choice.snapshot.live
                if place and is_cold and choice.snapshot.recipe.owner:
                    await run.take_turn(place)  # but a team's setup code counts as its run
                try:
                    if is_cold and await rung.prepare(job):
                        run.charge("warm_ms")
                except Unfit:
                    if may_wait and rung.delay(blueprint):  # it has to build again
                        continue
                    raise
                return choice, job
            except WarmFailed as failure:
                self._learn(run, request, failure)

    async def plan(self, request: ExecuteRequest, principal: Principal = ADMIN) -> PlanReply:
        request = admitted(self._runs.graph, principal, request)
        Run(self._runs, request, principal, _AnyCaller())  # for what making one refuses
        routing = await self._planner.route(request, principal)
        chain, rejected, needs = list(routing.chain), list(routing.rejected), analyse(request.code)
        choice = None
        for rung in self._rungs.capable(routing):
            choice = self._planner.foresee(request, needs, rung)
            if not choice or len(chain) == 1 or not (why := await self._delay(rung, choice, False)):
                break
            rejected.append((chain.pop(0)[0], why))
        return {
            "rung": chain[0][0],
            "snapshot": choice.snapshot.id if choice else None,
            "imports": choice.needs if choice else request.imports,
            "chain": [{"rung": name, "score": score} for name, score in chain],
            "rejected": [{"rung": name, "reason": reason} for name, reason in rejected],
        }

    async def _delay(self, rung: Sandbox, choice: Choice, begin: bool) -> str | None:
        snapshot = choice.snapshot
        if snapshot.layer and not begin and not self._snapshots.layer_directory(snapshot):
            return None  # which a plan must not install
        return rung.delay(await self._snapshots.blueprint(snapshot), begin)

    def _learn(self, run: Run, request: ExecuteRequest, failure: WarmFailed) -> None:
        if not self._planner.learn(failure, request):
            raise failure
        run.charge("warm_ms")
