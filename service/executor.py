"""The request path: ask the graph, fork the answer."""

import logging
import os
import time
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
from .planner import Planner
from .problems import Refusal
from .queue import Place, Queue
from .replies import ExecuteReply, PlanReply, Timings, execute_reply
from .rungs import Rungs
from .settings import Settings
from .snapshots import Snapshots

log = logging.getLogger(__name__)

ADMIN = "admin"


class _Clock:
    """Shares out the time of one request among its phases."""

    def __init__(self) -> None:
        self._began = self._last = perf_counter()
        self.spent = {"plan_ms": 0.0, "queue_ms": 0.0, "warm_ms": 0.0}

    def charge(self, phase: str) -> None:
        now = perf_counter()
        self.spent[phase] += (now - self._last) * 1000
        self._last = now

    def timings(self, result: SandboxResult) -> Timings:
        return {
            "plan_ms": round(self.spent["plan_ms"], 3),
            "queue_ms": round(self.spent["queue_ms"], 3),
            "warm_ms": round(self.spent["warm_ms"] + result.warm_ms, 3),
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
        clock, started_at = _Clock(), time.time()
        code = self._checked_code(request)
        needs = analyse(request.code)
        with self._queue.join(principal) as place:
            *others, last = (rung for rung, _ in self._planner.route(request).chain)
            for rung in others:
                try:
                    result = await self._dispatch(rung, request, code, needs, place, clock)
                    break
                except NotStarted as fault:  # nothing ran, so the next rung may try
                    log.warning("%s could not start a run: %s", rung, fault)
            else:
                rung = last
                result = await self._dispatch(rung, request, code, needs, place, clock)
        id = os.urandom(12).hex()
        self._graph.record_execution(
            id, result.snapshot, rung, result.status, started_at, request.labels, principal
        )
        return execute_reply(id, rung, result, clock.timings(result))

    def plan(self, request: ExecuteRequest) -> PlanReply:
        self._checked_code(request)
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

    async def _dispatch(
        self,
        rung: str,
        request: ExecuteRequest,
        code: bytes,
        needs: Needs,
        place: Place,
        clock: _Clock,
    ) -> SandboxResult:
        sandbox = self._rungs[rung]
        while True:
            try:
                choice = await self._planner.choose(request, needs, rung)
                job = self._job(
                    request, code, needs, await self._snapshots.blueprint(choice.snapshot)
                )
                clock.charge("warm_ms" if choice.waited else "plan_ms")
                if rung not in choice.snapshot.live and await sandbox.prepare(job):
                    clock.charge("warm_ms")
                await place.turn()
                clock.charge("queue_ms")
                if not self._snapshots.is_usable(job.snapshot.id):  # revoked while it waited
                    self._rungs.retire([job.snapshot.id], "its snapshot is gone or revoked")
                    continue
                result = await sandbox.execute(job, place)
            except WarmFailed as failure:
                if not self._planner.learn(failure, request):
                    raise
                clock.charge("warm_ms")
                continue
            except SandboxFatalError as fault:
                if fault.partial is None:
                    raise
                log.warning("%s failed under a run: %s", rung, fault)
                result = fault.partial
                result.error = {"type": "SandboxFault", "message": str(fault), "traceback": ""}
                return result
            if choice.missing and self._settings.grow:
                self._growth.note(rung, choice, result.run_ms)
            return result

    def _checked_code(self, request: ExecuteRequest) -> bytes:
        code, settings = source_bytes(request.code), self._settings
        if len(code) > settings.max_code_bytes:
            detail = f"The code has {len(code)} bytes, and the limit is {settings.max_code_bytes}."
            raise Refusal(413, "code_too_large", detail, "Send data in `files` or `stdin`.")
        if sum(len(file.content) for file in request.files.values()) > settings.max_disk_bytes:
            detail = f"The files do not fit in a run's {settings.max_disk_bytes} bytes of disk."
            raise Refusal(413, "files_too_large", detail, "Have the operator --mount them.")
        if request.callbacks:
            detail = f'The service has no helper named "{request.callbacks[0]}".'
            raise Refusal(422, "unknown_callback", detail, "Leave `callbacks` out.")
        return code

    def _job(self, request: ExecuteRequest, code: bytes, needs: Needs, snapshot: Blueprint) -> Job:
        return Job(
            code,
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
