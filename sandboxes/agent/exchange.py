"""One job given to one warden, and the frames that come back, up to the result."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any

from ..guest.system.frames import Message, encode, from_json
from ..protocol import (
    Channel,
    Job,
    Limits,
    NotStarted,
    SandboxFatalError,
    SandboxResult,
)
from ..verdicts import judge
from .callbacks import Bridge
from .link import Link
from .warden_pool import not_started

# A warden enforces the timeout. This is for one that has itself been stopped.
_GRACE_S = 45
_START_S = 15
_SLOWEST_BYTES_A_SECOND = 1 << 18  # well below an emulated serial port's
_CANCEL = encode({"op": "cancel"})
_NOT_JSON = object()
_FIELDS: dict[str, dict[str, Any]] = {
    "file": {"path": str},
    "var": {"name": str},
    "warmed": {"depth": int},
    "refused": {"message": str},
    "result": {
        "ending": str,
        "exit_code": int | None,
        "completed": bool,
        "truncated": bool,
        "result": str | None,
        "error": dict | None,
        "omitted": dict,
        "usage": dict,
    },
}


class Exchange:
    """`await` its `run`. `release` is called once, with the link if its warden can serve again."""

    def __init__(
        self, link: Link, limits: Limits, channel: Channel, release: Callable[[Link | None], None]
    ) -> None:
        self.result = SandboxResult()
        self._link, self._limits, self._channel, self._release = link, limits, channel, release
        self._started = 0.0
        self._room = 3 * limits.output_bytes + 2 * limits.fetch_bytes + (64 << 20)
        self._done: asyncio.Future[Message] = asyncio.get_running_loop().create_future()
        self._is_over = False
        self._streams = self._is_cancelled = False
        self._resuming: asyncio.TimerHandle | None = None
        self.last: Message = {}
        self.blob = b""
        link.listener = self

    async def run(
        self, frames: bytes, job: Job | None = None, fds: Sequence[int] = (), warms: bool = False
    ) -> Message:
        """The warden's last frame, which for a job is its "result"."""
        loop = asyncio.get_running_loop()
        sending_s = len(frames) / _SLOWEST_BYTES_A_SECOND
        patience = self._limits.timeout_s + _GRACE_S + sending_s
        timer = loop.call_later(patience, self.on_close, self._link, "its warden stopped answering")
        # A warden that cannot say "start" does not start, so the job is safe to send elsewhere.
        start_timer = (job or warms) and loop.call_later(_START_S + sending_s, self._unless_started)
        bridge = None
        try:
            if job and job.callbacks:
                bridge = Bridge(job, self._channel)
                fds = [bridge.guests_end]
            self._streams = bool(job and job.stream)
            self._link.send(frames, fds)
            return await self._done
        finally:
            timer.cancel()
            if start_timer:
                start_timer.cancel()
            self._abandon()
            if bridge:
                bridge.close()

    def pause(self) -> None:
        """Only while the run may last: after that its output is bounded, and is taken whole."""
        left_s = self._started + self._limits.timeout_s - perf_counter()
        if not self._is_over and not self._is_cancelled and left_s > 0:
            self._link.pause()
            if self._resuming is None:
                self._resuming = asyncio.get_running_loop().call_later(left_s, self.resume)

    def resume(self) -> None:
        if not self._is_over:
            self._link.resume()

    def cancel(self) -> None:
        if not self._is_over:
            self._link.send(_CANCEL)
            self._is_cancelled = True
            self.resume()

    def on_frame(self, link: Link, message: Message, blob: bytes) -> None:
        """A warden keeps to the limits. One in a machine whose kernel has fallen need not."""
        self._room -= len(blob) + len(str(message.get("path", "")))
        if self._room < 0:
            return self.on_close(link, "its warden sent more than the limits allow")
        if not all(
            isinstance(message.get(k), t) for k, t in _FIELDS.get(message["op"], {}).items()
        ):
            return self.on_close(link, "its warden said what makes no sense")
        match message["op"]:
            case "start":
                self._started = perf_counter()
                self._channel.started(self)
            case "stdout" | "stderr" as stream:
                getattr(self.result, stream).extend(blob)
                if self._streams:
                    self._channel.output(stream, blob)
            case "result":
                self._read_result(message)
                self._finish(message, link)
            case "done" | "refused":
                self.blob = blob
                self._finish(message, link)
            case "output":
                if isinstance(bundle := _value_in(blob), dict):
                    self.result.outputs.append(bundle)
            case "warmed":
                self._finish(message, None)
            case "file":
                self.result.files.setdefault(_printable(message["path"]), bytearray()).extend(blob)
            case "var":
                if (value := _value_in(blob)) is not _NOT_JSON:
                    self.result.vars[_printable(message["name"])] = value
            case "asleep" | "awake" as op:
                self._channel.sleeping(op == "asleep")
            case "fault" if not self._started:
                self._fail(not_started(message))
            case _:
                self.on_close(link, str(message.get("message")))

    def on_close(self, link: Link, reason: str) -> None:
        if self._started:
            self._fail(
                SandboxFatalError(f"the sandbox failed under the run: {reason}", self.result)
            )
        else:
            self._fail(NotStarted(reason))

    def _unless_started(self) -> None:
        if not self._started:
            self._link.hear_no_more()

    def _finish(self, message: Message, link: Link | None) -> None:
        self.last = message
        self._end()
        self._release(link)
        if not self._done.done():
            self._done.set_result(message)
        elif link is None:  # it has become a parent that no one wants
            self._link.close()

    def _fail(self, fault: Exception) -> None:
        self._abandon()
        if not self._done.done():
            self._done.set_exception(fault)

    def _abandon(self) -> None:
        """A warden whose link closes ends its run."""
        if not self._is_over:
            self._end()
            self._link.close()
            self._release(None)

    def _end(self) -> None:
        self.resume()
        self._is_over = True
        if self._resuming:
            self._resuming.cancel()

    def _read_result(self, message: Message) -> None:
        result = self.result
        result.run_ms = (perf_counter() - self._started) * 1000
        result.exit_code = message["exit_code"]
        result.status, limit = judge(message["ending"], result.exit_code, self._limits)
        result.error = limit or (message["error"] if result.status != "ok" else None)
        result.result, result.completed = message["result"], message["completed"]
        result.truncated = message["truncated"]
        result.files_omitted = {_printable(k): v for k, v in message["omitted"].items()}
        result.cpu_ms = message["usage"]["cpu_ms"]
        result.peak_memory_bytes = message["usage"]["peak_memory_bytes"]
        if limit and result.status != "fault" and message["held_bytes"] is None:
            result.exit_code = -9


def _printable(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def _value_in(text: bytes) -> object:
    with suppress(ValueError, RecursionError):
        value = from_json(text.decode())
        json.dumps([[[[value]]]], allow_nan=False)  # 1e999 is JSON that cannot be written back
        return value
    return _NOT_JSON


def file_frames(job: Job) -> bytes:
    return b"".join(encode({"op": "file", "path": path}, data) for path, data in job.files.items())


def order_for(job: Job, op: str) -> Message:
    return {
        "op": op,
        "env": job.env,
        "inputs": json.dumps(job.inputs) if job.inputs else "",
        "callbacks": job.callbacks,
        "stream": job.stream,
        "fetch": job.fetch,
        "limits": vars(job.limits),
    }
