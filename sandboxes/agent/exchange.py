"""One order given to one warden, and the frames that come back, up to its answer."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any, TypeVar, cast

from ..guest.system.core_waits import longest_wait_s
from ..guest.system.frames import encode, from_json
from ..guest.system.messages.answers import AnswerFrame, FromWarden, ResultFrame
from ..protocol import (
    Channel,
    Job,
    JobRefused,
    Limits,
    NotStarted,
    SandboxFatalError,
    SandboxResult,
)
from ..verdicts import judge
from . import validation
from .callbacks import CallbackServer
from .link import Link
from .warden_pool import not_started

Answer = TypeVar("Answer", bound=AnswerFrame)

# A warden enforces the timeout. This is for one that has itself been stopped.
_GRACE_S = 20
_START_S = 15
_SLOWEST_BYTES_A_SECOND = 1 << 18  # well below an emulated serial port's
_MOST_PARSED_BYTES = 256 << 10
_CANCEL = encode({"op": "cancel"})
_NOT_JSON = object()


class Exchange:
    """Sends one order to a warden, and gathers the result. It is also the run's `Controls`.

    `release` is called once, with the link if its warden can serve again. Nothing that comes is
    trusted, since a snippet may have taken over the kernel of the warden's virtual machine.
    """

    _timer: asyncio.TimerHandle  # from `run` on

    def __init__(
        self, link: Link, limits: Limits, channel: Channel, release: Callable[[Link | None], None]
    ) -> None:
        self.result = SandboxResult()
        self.answer: AnswerFrame | None = None
        self.blob = b""  # that came with the answer
        self._link = link
        self._limits = limits
        self._channel = channel
        self._release = release
        self._expected: list[str] = []
        self._started = 0.0
        self._value_bytes = 0
        self._bytes_left = 3 * limits.output_bytes + 2 * limits.fetch_bytes + (64 << 20)
        self._done: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._is_over = self._streams = False
        self._may_pause = True
        self._resuming: asyncio.TimerHandle | None = None
        link.listener = self

    async def run(
        self,
        frames: bytes,
        *answers: type[Answer],
        job: Job | None = None,
        fds: Sequence[int] = (),
        start_within_s: float | None = None,
    ) -> Answer:
        """Send the frames, and return the warden's answer, which must be one of `answers`."""
        self._expected = [op for kind in answers for op in validation.ops_of(kind)]
        sending_s = len(frames) / _SLOWEST_BYTES_A_SECOND
        timeout_s = self._limits.timeout_s
        wait_s = timeout_s + longest_wait_s(timeout_s) + _GRACE_S + sending_s
        start_s = min(start_within_s or _START_S + sending_s, wait_s)
        if job:
            self._set_timer(start_s, self._give_up_unless_started, wait_s - start_s)
        else:
            self._set_timer(wait_s, self._give_up)
        callbacks = None
        try:
            if job:
                self._streams = job.stream
                if job.callbacks:
                    callbacks = CallbackServer(job, self._channel)
                    fds = [callbacks.guests_end]
            self._link.send(frames, fds)
            return await self._done
        finally:
            self._timer.cancel()
            self._abandon()
            if callbacks:
                callbacks.close()

    def pause(self) -> None:
        """Stop reading output until `resume` or the timeout, after which it is bounded anyway."""
        if self._may_pause:
            self._link.pause()
            if self._resuming is None:
                left_s = self._started + self._limits.timeout_s - perf_counter()
                self._resuming = asyncio.get_running_loop().call_later(left_s, self._read_to_end)

    def _read_to_end(self) -> None:
        """Read output again, and ignore any later `pause`."""
        self._may_pause = False
        self.resume()

    def resume(self) -> None:
        """Read output again."""
        if not self._is_over:
            self._link.resume()

    def cancel(self) -> None:
        """Ask the warden to end the job. Its result still comes."""
        if not self._is_over:
            self._link.send(_CANCEL)
            self._read_to_end()

    def on_frame(self, link: Link, message: Any, blob: bytes) -> None:
        """Check a frame's size and fields, and act on it. A bad one fails the exchange."""
        self._bytes_left -= len(blob) + len(str(message.get("path", "")))
        if self._bytes_left < 0:
            self.on_close(link, "the sandbox sent more data than the limits allow")
        elif not validation.is_valid(message, FromWarden):
            self.on_close(link, f"the sandbox sent a malformed {message['op']!r:.40} frame")
        else:
            self._handle(link, message, blob)

    def on_close(self, link: Link, reason: str) -> None:
        """Fail the exchange: as a fault if the job has started, and otherwise with NotStarted."""
        if self._started:
            message = f"the sandbox failed under the run: {reason}"
            self._fail(SandboxFatalError(message, self.result))
        else:
            self._fail(NotStarted(reason))

    def _handle(self, link: Link, message: FromWarden, blob: bytes) -> None:
        """Act on a frame whose fields have been checked."""
        match message["op"]:
            case "start":
                self._started = perf_counter()
                self._channel.started(self)
            case "stdout" | "stderr" as stream:
                written = self.result.stdout if stream == "stdout" else self.result.stderr
                written.extend(blob)
                if self._streams:
                    self._channel.output(stream, blob)
            case "output" if self._is_too_much_to_parse(blob):
                self.result.unparsed[len(self.result.outputs)] = blob
                self.result.outputs.append({})
            case "output":
                if isinstance(bundle := _parse_value(blob), dict):
                    self.result.outputs.append(bundle)
                else:
                    self.result.truncated = True
            case "file":
                self.result.files.setdefault(_printable(message["path"]), bytearray()).extend(blob)
            case "var" if self._is_too_much_to_parse(blob):
                self.result.unparsed[name := _printable(message["name"])] = blob
                self.result.vars[name] = None
            case "var":
                if (value := _parse_value(blob)) is not _NOT_JSON:
                    self.result.vars[_printable(message["name"])] = value
                else:
                    self.result.truncated = True
            case "asleep" | "awake" as op:
                self._channel.sleeping(op == "asleep")
            case "fault" if self._started:
                self.on_close(link, message["message"])
            case "fault" if "path" in message:
                detail = f"A file cannot be placed: {_printable(message['message'])[:500]}."
                fix = "Choose a path at which the snapshot has no directory, nor a file above it."
                self._fail(JobRefused("invalid_path", detail, fix))
            case "fault":
                self._fail(not_started(message["message"], message["errno"]))
            case "result" | "warmed" | "done" | "refused" as op if op in self._expected:
                self._finish(message, blob)
            case op:
                self.on_close(link, f"the sandbox sent an unexpected {op!r} frame")

    def _is_too_much_to_parse(self, blob: bytes) -> bool:
        """Count a JSON value, and return whether the run's values so far would hold up the loop."""
        self._value_bytes += len(blob)
        return self._value_bytes > _MOST_PARSED_BYTES

    def _set_timer(self, delay_s: float, callback: Callable[..., None], *args: float) -> None:
        self._timer = self._done.get_loop().call_later(delay_s, callback, *args)

    def _give_up(self) -> None:
        self.on_close(self._link, "the sandbox stopped answering")

    def _give_up_unless_started(self, time_left_s: float) -> None:
        """Stop reading, so that the warden cannot send `start`, and so does not start the job.

        In a virtual machine it may start all the same. That machine is then destroyed, and the
        service repeats no run that has made a callback.
        """
        if not self._started:
            self._link.shut_reading()
        self._set_timer(time_left_s, self._give_up)

    def _finish(self, answer: AnswerFrame, blob: bytes) -> None:
        """Record the warden's answer, release the link, and wake the caller."""
        if answer["op"] == "result":
            self._read_result(answer)
        self.answer = answer
        self.blob = blob
        is_parent = answer["op"] == "warmed"
        self._end()
        self._release(None if is_parent else self._link)
        if not self._done.done():
            self._done.set_result(answer)
        elif is_parent:  # that no one wants any more
            self._link.close()

    def _fail(self, fault: Exception) -> None:
        self._abandon()
        if not self._done.done():
            self._done.set_exception(fault)

    def _abandon(self) -> None:
        """Close the link unless the answer has come. That makes the warden end the job."""
        if not self._is_over:
            self._end()
            self._link.close()
            self._release(None)

    def _end(self) -> None:
        """Mark the exchange as over, leaving the link unpaused."""
        self._read_to_end()
        self._is_over = True
        if self._resuming:
            self._resuming.cancel()

    def _read_result(self, message: ResultFrame) -> None:
        """Fill in `result` from the warden's `result` frame."""
        result = self.result
        result.run_ms = (perf_counter() - self._started) * 1000
        result.exit_code = message["exit_code"]
        result.status, limit = judge(message["ending"], result.exit_code, self._limits)
        if result.status != "ok":
            result.error = limit or cast("dict[str, str] | None", message["error"])
        result.result = message["result"]
        result.is_stale = message.get("stale", False)
        result.completed = message["completed"]
        result.truncated |= message["truncated"]
        result.files_omitted = {_printable(k): v for k, v in message["omitted"].items()}
        result.cpu_ms = message["cpu_ms"]
        result.peak_memory_bytes = message["peak_memory_bytes"]
        if limit and result.status != "fault" and message["held_bytes"] is None:
            result.exit_code = -9


def _printable(name: str) -> str:
    """Return a name with any lone surrogate escaped, so that it can be encoded."""
    return name.encode(errors="backslashreplace").decode()


def _parse_value(text: bytes) -> object:
    """Return a guest's JSON value, or `_NOT_JSON` if it could not be written into a reply."""
    with suppress(ValueError, RecursionError):
        value = from_json(text.decode())
        json.dumps([[[[value]]]], allow_nan=False)  # 1e999 is JSON that cannot be written back
        return value
    return _NOT_JSON
