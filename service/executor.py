"""The request path: ask the graph, fork the answer."""

import logging

from ..sandboxes.protocol import Job, NotStarted, SandboxResult, WarmFailed
from .analysis import Needs, analyse
from .growth import Growth
from .messages import ExecuteRequest
from .planner import Choice, Planner
from .queue import Place, Queue
from .replies import ExecuteReply, PlanReply
from .rungs import Rungs
from .runs import Caller, Run, Runs
from .snapshots import Snapshots

log = logging.getLogger(__name__)

ADMIN = "admin"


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
        snapshots: Snapshots,
        growth: Growth,
        queue: Queue,
    ) -> None:
        self._runs, self._planner, self._rungs = runs, planner, rungs
        self._snapshots, self._growth, self._queue = snapshots, growth, queue

    async def execute(
        self, request: ExecuteRequest, principal: str = ADMIN, caller: Caller | None = None
    ) -> ExecuteReply:
        run = Run(self._runs, request, caller)
        needs = analyse(request.code)
        chain = self._planner.route(request).chain
        with self._queue.join(principal) as place:
            faults = []
            for rung, _ in chain:
                try:
                    result = await self._dispatch(run, request, needs, rung, place)
                    return run.record(rung, result, principal)
                except NotStarted as fault:  # nothing ran, so the next rung may try
                    log.warning("%s could not start a run: %s", rung, fault)
                    faults.append(fault)
        raise faults[0]

    def plan(self, request: ExecuteRequest) -> PlanReply:
        Run(self._runs, request, _AnyCaller())
        routing = self._planner.route(request)
        rung = routing.chain[0][0]
        choice = self._planner.foresee(request, analyse(request.code), rung)
        return {
            "rung": rung,
            "snapshot": choice.snapshot.id if choice else None,
            "imports": choice.needs if choice else request.imports,
            "chain": [{"rung": name, "score": score} for name, score in routing.chain],
            "rejected": [{"rung": name, "reason": reason} for name, reason in routing.rejected],
        }

    async def prepare(
        self, run: Run, request: ExecuteRequest, needs: Needs, rung: str
    ) -> tuple[Choice, Job]:
        """Before its turn, so that waiting for a warm-up keeps no other run from a core."""
        while True:
            try:
                choice = await self._planner.choose(request, needs, rung)
                blueprint = await self._snapshots.blueprint(choice.snapshot)
                job = run.job(blueprint, request.memory_mb, needs.sets_env)
                run.charge("warm_ms" if choice.waited else "plan_ms")
                if rung not in choice.snapshot.live and await self._rungs[rung].prepare(job):
                    run.charge("warm_ms")
                return choice, job
            except WarmFailed as failure:
                self._learn(run, request, failure)

    async def _dispatch(
        self, run: Run, request: ExecuteRequest, needs: Needs, rung: str, place: Place
    ) -> SandboxResult:
        """The snapshot is chosen again whenever the one before turns out to be of no use."""
        while True:
            choice, job = await self.prepare(run, request, needs, rung)
            await run.take_turn(place)
            if not self._snapshots.is_usable(job.snapshot.id):
                self._rungs.retire([job.snapshot.id], "its snapshot is gone or revoked")
                continue
            try:
                result = await run.outcome(rung, self._rungs[rung].execute(job, run))
            except WarmFailed as failure:
                self._learn(run, request, failure)
                continue
            if choice.missing and self._runs.settings.grow:
                self._growth.note(rung, choice, result.run_ms)
            return result

    def _learn(self, run: Run, request: ExecuteRequest, failure: WarmFailed) -> None:
        if not self._planner.learn(failure, request):
            raise failure
        run.charge("warm_ms")
