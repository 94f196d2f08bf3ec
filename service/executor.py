"""The request path: ask the graph, fork the answer."""

import logging
import os
import time
from dataclasses import replace
from time import perf_counter

from ..kg import KnowledgeGraph
from ..sandboxes.host import capacity
from ..sandboxes.protocol import (
    MIB,
    Blueprint,
    Job,
    Limits,
    NotStarted,
    SandboxFatalError,
    SandboxResult,
    WarmFailed,
)
from .analysis import Needs, analyse
from .growth import Growth
from .messages import ExecuteRequest, source_bytes
from .planner import Choice, Planner
from .problems import Refusal
from .queue import Place, Queue
from .replies import ExecuteReply, PlanReply, Timings, execute_reply
from .rungs import Rungs
from .settings import Settings
from .snapshots import Snapshots

log = logging.getLogger(__name__)

ADMIN = "admin"


class _Run:
    """One request on its way, and how its time is shared out among the phases."""

    def __init__(self, request: ExecuteRequest, principal: str) -> None:
        self._began = self._last = perf_counter()
        self._spent = {"plan_ms": 0.0, "queue_ms": 0.0, "warm_ms": 0.0}
        self.request, self.principal, self.started_at = request, principal, time.time()
        self.needs = analyse(request.code)

    def lap_ms(self) -> float:
        before, self._last = self._last, perf_counter()
        return (self._last - before) * 1000

    def charge(self, phase: str) -> None:
        self._spent[phase] += self.lap_ms()

    def timings(self, result: SandboxResult) -> Timings:
        return {
            "plan_ms": round(self._spent["plan_ms"], 3),
            "queue_ms": round(self._spent["queue_ms"], 3),
            "warm_ms": round(self._spent["warm_ms"] + result.warm_ms, 3),
            "run_ms": round(result.run_ms, 3),
            "total_ms": round((perf_counter() - self._began) * 1000, 3),
        }


class Executor:
    def __init__(
        self,
        settings: Settings,
        graph: KnowledgeGraph,
        planner: Planner,
        rungs: Rungs,
        snapshots: Snapshots,
        growth: Growth,
        queue: Queue,
    ) -> None:
        self._settings, self._graph, self._planner, self._rungs = settings, graph, planner, rungs
        self._snapshots, self._growth, self._queue = snapshots, growth, queue
        self._host_memory = capacity.memory_bytes()

    async def execute(self, request: ExecuteRequest, principal: str = ADMIN) -> ExecuteReply:
        self._check(request)
        run = _Run(request, principal)
        chain = self._planner.route(request).chain
        with self._queue.join(principal) as place:
            faults = []
            for rung, _ in chain:
                try:
                    return self._record(run, rung, await self._dispatch(run, rung, place))
                except NotStarted as fault:  # nothing ran, so the next rung may try
                    log.warning("%s could not start a run: %s", rung, fault)
                    faults.append(fault)
        raise faults[0]

    def plan(self, request: ExecuteRequest) -> PlanReply:
        self._check(request)
        needs = analyse(request.code)
        routing = self._planner.route(request)
        rung = routing.chain[0][0]
        choice = self._planner.foresee(request, needs, rung)
        return {
            "rung": rung,
            "snapshot": choice.snapshot.id if choice else None,
            "imports": choice.needs if choice else request.imports,
            "chain": [{"rung": name, "score": score} for name, score in routing.chain],
            "rejected": [{"rung": name, "reason": reason} for name, reason in routing.rejected],
        }

    async def _dispatch(self, run: _Run, rung: str, place: Place) -> SandboxResult:
        """The snapshot is chosen again whenever the one before turns out to be of no use."""
        while True:
            try:
                choice, job = await self._prepare(run, rung)
                await place.turn()
                run.charge("queue_ms")
                if self._snapshots.is_usable(job.snapshot.id):
                    return await self._start(run, rung, choice, job, place)
                self._rungs.retire([job.snapshot.id], "its snapshot is gone or revoked")
            except WarmFailed as failure:
                if not self._planner.learn(failure, run.request):
                    raise
                run.charge("warm_ms")

    async def _prepare(self, run: _Run, rung: str) -> tuple[Choice, Job]:
        """Before its turn, so that waiting for a warm-up keeps no other run from a core."""
        choice = await self._planner.choose(run.request, run.needs, rung)
        job = self._job(run.request, run.needs, await self._snapshots.blueprint(choice.snapshot))
        run.charge("warm_ms" if choice.waited else "plan_ms")
        if rung not in choice.snapshot.live and await self._rungs[rung].prepare(job):
            run.charge("warm_ms")
        return choice, job

    async def _start(
        self, run: _Run, rung: str, choice: Choice, job: Job, place: Place
    ) -> SandboxResult:
        try:
            result = await self._rungs[rung].execute(job, place)
        except SandboxFatalError as fault:
            if fault.partial is None:
                raise
            log.warning("%s failed under a run: %s", rung, fault)
            error = {"type": "SandboxFault", "message": str(fault), "traceback": ""}
            return replace(fault.partial, error=error, run_ms=run.lap_ms())
        if choice.missing and self._settings.grow:
            self._growth.note(rung, choice, result.run_ms)
        return result

    def _record(self, run: _Run, rung: str, result: SandboxResult) -> ExecuteReply:
        id, labels = os.urandom(12).hex(), run.request.labels
        self._graph.record_execution(
            id, result.snapshot, rung, result.status, run.started_at, labels, run.principal
        )
        return execute_reply(id, rung, result, run.timings(result))

    def _check(self, request: ExecuteRequest) -> None:
        size, settings = len(source_bytes(request.code)), self._settings
        if size > settings.max_code_bytes:
            detail = f"The code has {size} bytes, and the limit is {settings.max_code_bytes}."
            raise Refusal(413, "code_too_large", detail, "Send data in `files` or `stdin`.")
        if sum(len(file.content) for file in request.files.values()) > settings.max_disk_bytes:
            detail = f"The files do not fit in a run's {settings.max_disk_bytes} bytes of disk."
            raise Refusal(413, "files_too_large", detail, "Have the operator --mount them.")
        if request.callbacks:
            detail = f'The service has no helper named "{request.callbacks[0]}".'
            raise Refusal(422, "unknown_callback", detail, "Leave `callbacks` out.")

    def _job(self, request: ExecuteRequest, needs: Needs, snapshot: Blueprint) -> Job:
        return Job(
            source_bytes(request.code),
            snapshot,
            stdin=request.stdin_bytes,
            inputs=request.inputs,
            env=request.env,
            files={path: file.content for path, file in request.files.items()},
            fetch=tuple(request.fetch),
            limits=Limits(
                timeout_s=request.timeout_s,
                cpu_s=request.cpu_limit_s,
                memory_bytes=min(request.memory_mb * MIB, self._host_memory),
                processes=self._settings.max_processes,
                output_bytes=self._settings.max_output_bytes,
                fetch_bytes=self._settings.max_fetch_bytes,
            ),
            sets_env=needs.sets_env,
        )
