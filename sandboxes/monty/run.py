"""Runs one job in a fresh Monty session, and decides whether its result can be trusted."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from time import perf_counter
from typing import TYPE_CHECKING

import psutil
import pydantic_monty as monty

from ..guest.system.core_waits import CoreWaits, cores_wanted, longest_wait_s
from ..protocol import Channel, Job, NotStarted, SandboxResult, Unfit
from . import errors, output_checks
from .calls import HostCalls
from .output import HeldOutput
from .program import MontyProgram
from .subset.prelude import ASK
from .workers import MontyWorkers

if TYPE_CHECKING:
    from pydantic_monty import AsyncMontySession, ResourceLimits

_START_S = 3
_TICK_S = 0.02
# A worker that has run for longer may hold on to much memory, and costs little to replace.
_RETIRE_AFTER_S = 0.25
_SCAN_ON_THE_LOOP = 16 * 1024
# CPython allows 1000 frames, and spends some where Monty does not. A run that can still move on
# does so well before that.
_DEPTH = 300
_LAST_DEPTH = 990


class MontyRun:
    """One job on a Monty worker. It is also the run's `Controls`."""

    def __init__(self, job: Job, program: MontyProgram, channel: Channel) -> None:
        self._job = job
        self._program = program
        self._channel = channel
        self._result = SandboxResult(snapshot=job.snapshot.id)
        self._output = HeldOutput(job, channel, self._result)
        self._calls = HostCalls(job, channel, self._result)
        self.pause, self.resume = self._output.pause, self._output.resume
        self._deadline: asyncio.Timeout | None = None
        self._ending = "time"
        self._doubt: str | None = None
        self._began = 0.0
        self._ticking: asyncio.TimerHandle | None = None

    async def execute(self, workers: MontyWorkers) -> SandboxResult:
        """Run the job in a fresh session. Raise Unfit if another rung should answer."""
        # Monty batches output, and a batch is lost if the worker is killed in one long operation.
        flush_s = 0 if self._program.has_powers else None
        try:
            async with (
                asyncio.timeout(_START_S) as deadline,
                workers.session(self._limits(), flush_s) as (session, pid),
            ):
                await session.feed_run(self._program.prelude)  # its answer shows a live worker
                try:
                    self._begin(deadline, pid)
                    await self._follow(session)
                finally:
                    self._finish()
                if self._result.run_ms > _RETIRE_AFTER_S * 1000 or self._result.status == "memory":
                    workers.kill(pid)
                _reschedule(deadline, _START_S)
        except (monty.MontyError, OSError, RuntimeError) as cause:  # TimeoutError is an OSError
            if not self._began:
                why = str(cause) or f"none answered within {_START_S} s"
                raise NotStarted(f"no Monty worker could take the job: {why}") from None
            if self._result.status == "fault":
                self._end_on(cause)
        return await self._conclude()

    def cancel(self) -> None:
        """End the run, keeping its output so far."""
        self._stop("cancelled")

    @property
    def _had_effect(self) -> bool:
        """Whether a callback was made or output streamed, so that the job cannot run again."""
        return self._calls.has_called or self._output.has_streamed

    def _limits(self) -> ResourceLimits:
        """Return the job's limits as Monty takes them."""
        timeout_s = self._job.limits.timeout_s
        may_have_effects = self._job.stream or self._job.callbacks
        return {
            "max_memory": self._job.limits.memory_bytes,
            "max_recursion_depth": _LAST_DEPTH if may_have_effects else _DEPTH,
            "max_suspensions": 2**31 - 1,
            # The deadline is ours to keep. This is for a worker that has lost us.
            "max_feed_duration_secs": timeout_s + longest_wait_s(timeout_s) + _START_S,
        }

    def _begin(self, deadline: asyncio.Timeout, pid: int) -> None:
        """Start the run's clock and its limits on time, and tell the channel."""
        timeout_s = self._job.limits.timeout_s
        self._deadline = deadline
        self._began = perf_counter()
        _reschedule(deadline, timeout_s + longest_wait_s(timeout_s))
        waits = CoreWaits(timeout_s, self._began)
        self._ticking = asyncio.get_running_loop().call_later(
            min(_TICK_S, timeout_s), self._tick, pid, _cpu_s(pid), waits
        )
        self._channel.started(self)

    def _finish(self) -> None:
        """Record the run's time, and stop its timers."""
        self._deadline = None
        self._result.run_ms = (perf_counter() - self._began) * 1000
        self._output.close()
        if self._ticking:
            self._ticking.cancel()

    def _stop(self, ending: str) -> None:
        """End the run now, for the reason `ending`."""
        if self._deadline and not self._deadline.expired():
            self._ending = ending
            _reschedule(self._deadline, 0)

    def _tick(self, pid: int, cpu_before_s: float, waits: CoreWaits) -> None:
        """Stop the run if it has passed a limit on time, and otherwise look again soon."""
        limits = self._job.limits
        now = perf_counter()
        waits.sample(now, _cpu_s(pid) - cpu_before_s, min(cores_wanted([pid]), 1))
        if limits.cpu_s and waits.cpu_s > limits.cpu_s:
            return self._stop("cpu")
        if now - self._began - waits.waited_s >= limits.timeout_s:
            return self._stop("time")
        loop = asyncio.get_running_loop()
        self._ticking = loop.call_later(_TICK_S, self._tick, pid, cpu_before_s, waits)

    async def _follow(self, session: AsyncMontySession) -> None:
        """Feed the code to the session, and answer its calls until it ends."""
        result = self._result
        try:
            step = await session.feed_start(
                self._program.text,
                inputs=dict(self._job.inputs) or None,
                print_callback=self._output.write,
            )
            while not isinstance(step, monty.MontyComplete):
                if isinstance(step, monty.AsyncFunctionSnapshot) and step.function_name == ASK:
                    step = await step.resume(await self._answer(*step.args))
                else:  # a name that is not bound. With no handlers, files are refused too
                    step = await step.resume_auto()
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as failure:
            return self._fail(failure)
        result.status, result.exit_code, result.completed = "ok", 0, True
        if self._program.has_result:
            result.result = step.output

    async def _answer(self, op: str, name: str, text: str) -> monty.ExternalResult:
        """Serve one request of the prelude: "call", "var" or "doubt"."""
        if op == "call":
            self._output.release()
            return await self._calls.answer(name, text)
        if op == "var":
            self._calls.keep(name, text)
        elif not self._had_effect:  # it goes on, for a result in case no other rung is left
            self._doubt = self._doubt or name
            if not self._job.callbacks:
                self._output.close()
        return {"return_value": None}

    def _fail(self, failure: monty.MontyRuntimeError | monty.MontySyntaxError) -> None:
        """Record an exception that the code did not catch."""
        result = self._result
        error = errors.describe(failure, self._program, self._calls.last_error)
        self._doubt = f"it ended in {error['type']}: {error['message'][:200]}"
        if error["type"] == "MemoryError" and "memory limit" in error["message"]:
            return errors.end_by_force(result, "memory", self._job.limits)
        result.status, result.exit_code, result.error = "error", 1, error
        self._output.write("stderr", error["traceback"])

    def _end_on(self, cause: Exception) -> None:
        """Record that a deadline, a cancel or a failure of Monty ended the run."""
        if isinstance(cause, TimeoutError):
            if self._ending == "cancelled":
                self._doubt = None
            return errors.end_by_force(self._result, self._ending, self._job.limits)
        self._doubt = f"Monty stopped: {cause}"
        errors.end_by_force(self._result, self._doubt, self._job.limits)

    async def _conclude(self) -> SandboxResult:
        """Return the result, or raise Unfit if it is in doubt and the run had no effect."""
        self._output.close()
        result = self._result
        if result.completed and not self._doubt and not self._output.has_streamed:
            if len(result.stdout) + len(result.result or "") > _SCAN_ON_THE_LOOP:
                await asyncio.to_thread(self._check_output)
            else:
                self._check_output()
        if self._doubt and not self._had_effect:
            raise Unfit(f"Monty may not have given Python's answer: {self._doubt}", result)
        self._output.flush()
        return result

    def _check_output(self) -> None:
        """Look in the output for signs of an answer that is not CPython's."""
        result = self._result
        shown = (result.result or "").encode()
        kept = repr(result.vars).encode() if result.vars else b""
        self._doubt = output_checks.doubt_about(b"\n".join((result.stdout, shown, kept)))
        if self._doubt:
            result.stdout[:] = output_checks.with_floats_mended(result.stdout)
            result.result = result.result and output_checks.with_floats_mended(shown).decode()


def _reschedule(deadline: asyncio.Timeout, from_now_s: float) -> None:
    """Move a deadline that has not passed yet."""
    if not deadline.expired():
        deadline.reschedule(asyncio.get_running_loop().time() + from_now_s)


def _cpu_s(pid: int) -> float:
    """Return the CPU seconds that a process has used, or 0 if it is gone."""
    with suppress(psutil.Error):
        return sum(psutil.Process(pid).cpu_times()[:2])
    return 0.0
