"""One request on its way through the service: its job, its channel, its times and its record."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable
from dataclasses import replace
from time import perf_counter
from typing import Any

from ...kg import KnowledgeGraph, Principal
from ...sandboxes.host import capacity
from ...sandboxes.protocol import (
    MIB,
    Blueprint,
    Channel,
    Controls,
    Job,
    Limits,
    SandboxFatalError,
    SandboxResult,
    Unfit,
)
from .. import audit
from ..access.permissions import require_callback
from ..callbacks.helpers import Helpers
from ..logs import fields
from ..schema.refusals import Refusal
from ..schema.replies import ExecuteReply, Timings, execute_reply
from ..schema.requests import CallRequest, source_bytes
from ..settings import Settings
from .metrics import Metrics
from .queue import Ticket

log = logging.getLogger(__name__)


class Caller(Channel):
    """Whoever is waiting for a run. This one only waits; a stream also listens and serves calls."""

    streams = False

    def serves(self, name: str, has_helper: bool) -> bool | None:
        """Whether the caller's own function of this name is awaited, or None if it has none."""
        return None

    def took_turn(self) -> None:
        pass


class Runs:
    """What all runs share."""

    def __init__(
        self, settings: Settings, graph: KnowledgeGraph, helpers: Helpers, metrics: Metrics
    ) -> None:
        self.settings, self.graph, self.helpers, self.metrics = settings, graph, helpers, metrics
        # In a cluster, each node cuts it down to its own.
        self._host_memory = capacity.memory_bytes() if settings.ray is None else 1 << 60

    def limits(self, memory_mb: int, timeout_s: float = 30, cpu_s: float | None = None) -> Limits:
        return Limits(
            timeout_s=timeout_s,
            cpu_s=cpu_s,
            memory_bytes=min(memory_mb * MIB, self._host_memory),
            processes=self.settings.max_processes,
            output_bytes=self.settings.max_output_bytes,
            fetch_bytes=self.settings.max_fetch_bytes,
            calls=self.settings.max_calls,
        )


class Run(Channel):
    """Making one refuses a request that is too large, or that names a callback no one serves."""

    def __init__(
        self, runs: Runs, request: CallRequest, principal: Principal, caller: Caller | None = None
    ) -> None:
        self._began = self._last = perf_counter()
        self._spent = {"plan_ms": 0.0, "queue_ms": 0.0, "warm_ms": 0.0}
        self.id, self._started_at = os.urandom(12).hex(), time.time()
        self._runs, self._request, self._caller = runs, request, caller or Caller()
        self._principal = principal
        self.workspace: str | None = None
        self._place: Ticket | None = None
        self._controls: Controls | None = None
        self._has_started = self._had_effect = self._is_cancelled = False
        self._code = source_bytes(request.code)
        self._check_size()
        self._callers_own: set[str] = set()
        self._callbacks = {
            name: self._is_awaited(name) for name in request.callbacks if name != "FINAL_VAR"
        }

    def charge(self, phase: str) -> None:
        self._spent[phase] += self._lap_ms()

    async def take_turn(self, place: Ticket) -> None:
        self._place = place
        await place.turn()
        self._caller.took_turn()
        self.charge("queue_ms")

    def job(
        self, snapshot: Blueprint, memory_mb: int, sets_env: frozenset[str] = frozenset()
    ) -> Job:
        request = self._request
        return Job(
            self._code,
            snapshot,
            stdin=request.stdin_bytes,
            inputs=request.inputs,
            env=request.env,
            files={path: file.content for path, file in request.files.items()},
            fetch=tuple(request.fetch),
            limits=self._runs.limits(memory_mb, request.timeout_s, request.cpu_limit_s),
            callbacks=self._callbacks,
            stream=self._caller.streams,
            sets_env=sets_env,
        )

    async def outcome(
        self, rung: str, snapshot: str, running: Awaitable[SandboxResult]
    ) -> SandboxResult:
        """A rung that fails under a snippet that has started gives the status `fault`."""
        try:
            return await running
        except asyncio.CancelledError:
            if self._has_started:  # hanging up must not keep a run off the record
                self.record(rung, SandboxResult("killed", snapshot=snapshot, run_ms=self._lap_ms()))
            raise
        except Unfit as unfit:
            if not (self._had_effect or self._is_cancelled):
                raise
            return unfit.result or SandboxResult(error=_fault(unfit), snapshot=snapshot)
        except SandboxFatalError as fault:
            if fault.partial is None and self._controls is None:
                raise
            log.warning("%s failed under a run: %s", rung, fault, extra=fields(execution=self.id))
            partial = fault.partial or SandboxResult()
            partial.snapshot = partial.snapshot or snapshot
            return replace(partial, status="fault", error=_fault(fault), run_ms=self._lap_ms())
        finally:
            self._controls = None  # which also frees the output without a wait for the collector

    def as_last_word(self, result: SandboxResult) -> SandboxResult:
        """For a result whose output was held back, in the hope of a better rung."""
        for stream, data in (("stdout", result.stdout), ("stderr", result.stderr)):
            if data and self._caller.streams:
                self.output(stream, bytes(data))
        return result

    def record(self, rung: str, result: SandboxResult) -> ExecuteReply:
        id, labels, timings = self.id, self._request.labels, self._timings(result)
        principal, node = self._principal.name, result.node
        self._runs.graph.history.record(
            id, result.snapshot, rung, result.status, self._started_at, labels, principal, node
        )
        if result.error:
            self._runs.helpers.explain(result.error, self._request.code)
        how = {"rung": rung, "snapshot": result.snapshot, "status": result.status}
        said = {"execution": id, "principal": principal, **how, "total_ms": timings["total_ms"]}
        said |= {"node": node} if node else {}
        if audit.is_on():
            code = audit.digest(self._code)
            audit.record("run", **said, workspace=self.workspace, code_sha256=code, labels=labels)
        reply = execute_reply(id, rung, result, timings)
        asyncio.get_running_loop().call_soon(self._report, reply, said)  # once the reply has left
        return reply

    def _report(self, reply: ExecuteReply, said: dict[str, Any]) -> None:
        log.info("run ended", extra=fields(**said))
        self._runs.metrics.ran(reply)

    def sleeping(self, asleep: bool) -> None:
        if self._place:
            self._place.sleeping(asleep)

    def started(self, controls: Controls) -> None:
        """The caller hears of one start, and steers whichever rung has the run by then."""
        self._controls = controls
        if self._is_cancelled:
            controls.cancel()
        elif not self._has_started:
            self._has_started = True
            self._caller.started(self)

    def did_not_start(self) -> None:
        self._controls = None

    def pause(self) -> None:
        if self._controls:
            self._controls.pause()

    def resume(self) -> None:
        if self._controls:
            self._controls.resume()

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._controls:
            self._controls.cancel()

    def output(self, stream: str, data: bytes) -> None:
        self._had_effect = True
        self._caller.output(stream, data)

    async def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        self._had_effect = True
        server = self._caller if name in self._callers_own else self._runs.helpers
        return await server.call(name, args, kwargs)

    def _is_awaited(self, name: str) -> bool:
        helpers = self._runs.helpers
        if (is_awaited := self._caller.serves(name, name in helpers)) is None:
            if name in helpers:
                require_callback(self._principal, name)
            return helpers.is_awaited(name)
        self._callers_own.add(name)
        return is_awaited

    def _check_size(self) -> None:
        size, settings = len(self._code), self._runs.settings
        if size > settings.max_code_bytes:
            detail = f"The code has {size} bytes, and the limit is {settings.max_code_bytes}."
            raise Refusal("code_too_large", detail, "Send data in `files` or `stdin`.")
        if (
            sum(len(file.content) for file in self._request.files.values())
            > settings.max_disk_bytes
        ):
            detail = f"The files do not fit in a run's {settings.max_disk_bytes} bytes of disk."
            raise Refusal("files_too_large", detail, "Have the operator --mount them.")

    def _lap_ms(self) -> float:
        before, self._last = self._last, perf_counter()
        return (self._last - before) * 1000

    def _timings(self, result: SandboxResult) -> Timings:
        return {
            "plan_ms": round(self._spent["plan_ms"], 3),
            "queue_ms": round(self._spent["queue_ms"], 3),
            "warm_ms": round(self._spent["warm_ms"] + result.warm_ms, 3),
            "run_ms": round(result.run_ms, 3),
            "total_ms": round((perf_counter() - self._began) * 1000, 3),
        }


def _fault(cause: Exception) -> dict[str, str]:
    return {"type": "SandboxFault", "message": str(cause), "traceback": ""}
