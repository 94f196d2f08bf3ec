"""One request on its way through the service: its job, its channel, its times and its record."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable
from dataclasses import replace
from time import perf_counter
from typing import Any

from ...kg import Environment, Execution, Principal, Routing
from ...sandboxes.egress.proxy import Network
from ...sandboxes.protocol import (
    Blueprint,
    Channel,
    Controls,
    Job,
    SandboxFatalError,
    SandboxResult,
    Unfit,
)
from .. import audit
from ..access.permissions import require_callback
from ..logs import fields
from ..network.traffic import Traffic
from ..schema.replies import ExecuteReply, NetworkFields, Timings, add_files, execute_reply
from ..schema.requests import CallRequest, ExecuteRequest
from ..schema.values import add_unparsed
from .caller import Caller
from .context import RunContext
from .memory import MemoryClaim
from .queue import Ticket
from .recorder import reason_for

log = logging.getLogger(__name__)


class Run(Channel):
    """One request's state across its attempts, and the channel between its rung and its caller.

    Making one refuses a request that is too large, or that names a callback no one serves.
    """

    def __init__(
        self,
        context: RunContext,
        request: CallRequest,
        principal: Principal,
        caller: Caller | None = None,
        workspace: str | None = None,
    ) -> None:
        self._began = self._phase_began = perf_counter()
        self._spent = {"plan_ms": 0.0, "queue_ms": 0.0, "warm_ms": 0.0}
        self.id = os.urandom(12).hex()
        self._started_at = time.time()
        self._context, self._request, self._caller = context, request, caller or Caller()
        self._principal, self._workspace = principal, workspace
        self._ticket: Ticket | None = None
        self._controls: Controls | None = None
        self._has_started = self._had_effect = self._is_cancelled = False
        self._streamed = {"stdout": 0, "stderr": 0}
        self._withheld: tuple[str, SandboxResult] | None = None
        self._records: dict[str, Execution] = {}  # by rung, in the order of their attempts
        self._failures: dict[str, str] = {}
        self._network: Network | None = None
        self._traffic: Traffic | None = None
        self._code = context.checked_source(request)
        self.memory = MemoryClaim(context.memory, context.quotas, principal, request)
        self._served_by_caller: set[str] = set()
        self._callbacks = {
            name: self._assign_callback(name) for name in request.callbacks if name != "FINAL_VAR"
        }

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        """Record a run that started on some rung, even if the request then failed."""
        self.leave_network()
        if execution := self._context.recorder.journal.under_way.get(self.id):
            self._context.recorder.end(execution, SandboxResult(snapshot=execution.ancestry.id))

    def begin_attempt(
        self, routing: Routing, rung: str, snapshot: str, environment: Environment | None = None
    ) -> None:
        """Begin the record of an attempt. A workspace gives its own environment."""
        recorder = self._context.recorder
        self._records.pop(rung, None)
        self._records[rung] = Execution(
            self.id,
            self._started_at,
            environment or recorder.environments.of(snapshot, rung),
            recorder.ancestry(snapshot),
            recorder.decision(routing, self._principal.name, rung, self._failures),
            self._request.labels,
            self._workspace,
        )

    def join_network(self, owner: str, policy: str | None, snapshot_policy: str | None) -> None:
        """Get the run's network access, if its policy gives any, and begin to collect its traffic.

        A workspace may still have access from before an edit, so its traffic is always collected.
        """
        gate, id = self._context.gate, self._workspace or self.id
        kind = "workspace" if self._workspace else "run"
        self._network = gate.network_for(owner, policy, snapshot_policy, kind, id)
        if self._network or self._workspace:
            self._traffic = Traffic(self._record_traffic)
            gate.watch(id, self._traffic)

    def leave_network(self) -> None:
        """Stop collecting traffic."""
        if self._traffic:
            self._context.gate.stop_watching(self._workspace or self.id, self._traffic)
            self._traffic = None

    def _record_traffic(self) -> None:
        """Put the traffic so far in the journal, where it outlasts a crash.

        Traffic is an effect, so the run can no longer move to another rung.
        """
        self._had_effect = True
        journal = self._context.recorder.journal
        if self._traffic and (execution := journal.under_way.get(self.id)):
            self._context.gate.copy_traffic(execution, self._traffic)
            journal.started(execution)

    def pass_over(self, rung: str, failure: Exception) -> None:
        """Note for the record why a rung did not serve, if the failure was the rung's."""
        if isinstance(failure, Unfit | SandboxFatalError):
            self._failures[rung] = reason_for(failure)

    def end_phase(self, phase: str) -> None:
        """Add the time since the last phase ended to one of the reply's timings."""
        self._spent[phase] += self._lap_ms()

    async def wait_for_quota(self, held_bytes: int = 0) -> None:
        """Wait until the run fits its principal's total of memory. Call it before `job`."""
        self.end_phase("plan_ms")
        await self.memory.wait_for_quota(held_bytes)
        self.end_phase("queue_ms")

    async def take_turn(self, ticket: Ticket) -> None:
        """Wait for a turn in the queue and for memory, unless the run has them already."""
        self._ticket = ticket
        await ticket.turn()
        while not self.memory.try_start():
            ticket.give_up_turn()
            await self.memory.wait_for_host()
            await ticket.turn()
        self._caller.took_turn()
        self.end_phase("queue_ms")

    def job(self, snapshot: Blueprint, imports: tuple[str, ...] = ()) -> Job:
        """Return the job that runs this request on a snapshot, after `imports`."""
        request = self._request
        limits = self._context.limits(self.memory.limit_mb, request.timeout_s, request.cpu_limit_s)
        if self._caller.has_large_stack:
            limits = replace(limits, has_large_stack=True)
        return Job(
            self._code,
            snapshot,
            stdin=request.stdin_bytes,
            args=tuple(request.args) if isinstance(request, ExecuteRequest) else (),
            inputs=request.inputs,
            env=request.env,
            files={path: file.content for path, file in request.files.items()},
            fetch=tuple(request.fetch),
            limits=limits,
            callbacks=self._callbacks,
            stream=self._caller.streams,
            imports=imports,
            network=self._network,
            principal=self._principal.name,
            expected_bytes=self.memory.expected_bytes,
        )

    async def outcome(
        self, rung: str, snapshot: str, running: Awaitable[SandboxResult]
    ) -> SandboxResult:
        """Return a rung's result. Its failure is raised only if another rung may safely try.

        If the rung fails after the snippet has started, the result has the status `fault`.
        """
        try:
            return await running
        except asyncio.CancelledError:
            if self._has_started:  # hanging up must not keep a run off the record
                self.record(rung, SandboxResult("killed", snapshot=snapshot, run_ms=self._lap_ms()))
            raise
        except Unfit as unfit:
            if self._had_effect or self._is_cancelled:
                result = unfit.result or SandboxResult(error=_fault(unfit), snapshot=snapshot)
                self._stream_rest(result)
                return result
            if unfit.result:
                self._withheld = rung, unfit.result
            raise
        except SandboxFatalError as fault:
            # A virtual machine can lose `start` on its way, though a callback has got through.
            if fault.partial is None and self._controls is None and not self._had_effect:
                raise
            log.warning("%s failed under a run: %s", rung, fault, extra=fields(execution=self.id))
            partial = fault.partial or SandboxResult()
            partial.snapshot = partial.snapshot or snapshot
            return replace(partial, status="fault", error=_fault(fault), run_ms=self._lap_ms())
        finally:
            self._controls = None  # which also frees the output without a wait for the collector

    def release_withheld(self) -> tuple[str, SandboxResult] | None:
        """Return the last unfit rung that had a result, with that result, and stream its output."""
        if self._withheld:
            self._stream_rest(self._withheld[1])
        return self._withheld

    def _stream_rest(self, result: SandboxResult) -> None:
        """Stream the output that an unfit rung held back, in the hope of a better rung."""
        for stream, data in (("stdout", result.stdout), ("stderr", result.stderr)):
            if self._caller.streams and (rest := data[self._streamed[stream] :]):
                self.output(stream, bytes(rest))

    def record(self, rung: str, result: SandboxResult) -> ExecuteReply:
        """Write the run to the history and the audit log, and return its reply."""
        id, labels = self.id, self._request.labels
        timings = self._timings(result)
        principal, node = self._principal.name, result.node
        network_fields: NetworkFields = {}
        if self._traffic:
            self._context.gate.copy_traffic(self._records[rung], self._traffic)
            network_fields = self._traffic.for_reply()
            self.leave_network()
        self._context.recorder.end(self._records[rung], result)
        if result.error:
            self._context.helpers.explain(result.error, self._request.code)
        how = {"rung": rung, "snapshot": result.snapshot, "status": result.status}
        facts = {"execution": id, "principal": principal, **how, "total_ms": timings["total_ms"]}
        facts |= {"node": node} if node else {}
        if audit.is_on():
            code = audit.digest(self._code)
            audit.record(
                "run",
                **facts,
                workspace=self._workspace,
                code_sha256=code,
                labels=labels,
                **network_fields,
            )
        self._context.reports.add(facts, timings)
        reply = execute_reply(id, rung, result, timings)
        return {**network_fields, **reply} if network_fields else reply

    async def add_bulk(self, reply: ExecuteReply, result: SandboxResult) -> None:
        """Add a result's files and large values to its reply, letting other requests be served."""
        if result.unparsed:
            await add_unparsed(reply, result.unparsed, self._context.parser)
        if result.files:
            await add_files(reply, result.files)

    def sleeping(self, asleep: bool) -> None:
        """Free the run's core in the queue while it sleeps, or take it back."""
        if self._ticket:
            self._ticket.sleeping(asleep)

    def started(self, controls: Controls) -> None:
        """Take a rung's controls. The caller hears of one start, however many rungs try."""
        self._controls = controls
        self._context.recorder.journal.started(next(reversed(self._records.values())))
        if self._is_cancelled:
            controls.cancel()
        elif not self._has_started:
            self._has_started = True
            self._caller.started(self)

    def did_not_start(self) -> None:
        """Forget a start that the rung had only presumed, so that another rung may try."""
        self._controls = None

    def pause(self) -> None:
        """Take no more output for now."""
        if self._controls:
            self._controls.pause()

    def resume(self) -> None:
        """Take output again."""
        if self._controls:
            self._controls.resume()

    def cancel(self) -> None:
        """End the run, now or as soon as it starts."""
        self._is_cancelled = True
        if self._controls:
            self._controls.cancel()

    def output(self, stream: str, data: bytes) -> None:
        """Stream output to the caller. That is an effect, so the run can no longer move."""
        self._had_effect = True
        self._streamed[stream] += len(data)
        self._caller.output(stream, data)

    async def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Serve a callback, by the caller or a helper. That is an effect too."""
        self._had_effect = True
        server = self._caller if name in self._served_by_caller else self._context.helpers
        return await server.call(name, args, kwargs)

    def _assign_callback(self, name: str) -> bool:
        """Decide who serves a callback, and return whether the guest awaits it."""
        helpers = self._context.helpers
        if (is_awaited := self._caller.serves(name, name in helpers)) is None:
            if name in helpers:
                require_callback(self._principal, name)
            return helpers.is_awaited(name)
        self._served_by_caller.add(name)
        return is_awaited

    def _lap_ms(self) -> float:
        before, self._phase_began = self._phase_began, perf_counter()
        return (self._phase_began - before) * 1000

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
