"""One job given to one warden, and the frames that come back, up to the result."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter

from ..guest.frames import Message, encode, from_json
from ..protocol import (
    MIB,
    Channel,
    Job,
    Limits,
    NotStarted,
    SandboxFatalError,
    SandboxResult,
    Status,
)
from .cells import not_started
from .link import Link

# A warden enforces the timeout. This is for one that has itself been stopped.
_GRACE_S = 45


class Exchange:
    """`await` its `run`. `release` is called once, with the link if its warden can serve again."""

    def __init__(
        self, link: Link, limits: Limits, channel: Channel, release: Callable[[Link | None], None]
    ) -> None:
        self.result = SandboxResult()
        self._link, self._limits, self._channel, self._release = link, limits, channel, release
        self._started = 0.0
        self._done: asyncio.Future[Message] = asyncio.get_running_loop().create_future()
        self._is_over = False
        link.listener = self

    async def run(self, frames: bytes) -> Message:
        """The warden's last frame: a "result", or "warmed"."""
        patience = self._limits.timeout_s + _GRACE_S
        timer = asyncio.get_running_loop().call_later(
            patience, self.on_close, self._link, "its warden stopped answering"
        )
        self._link.send(frames)
        try:
            return await self._done
        finally:
            timer.cancel()
            self._abandon()

    def on_frame(self, link: Link, message: Message, blob: bytes) -> None:
        match message["op"]:
            case "start":
                self._started = perf_counter()
            case "stdout":
                self.result.stdout += blob
            case "stderr":
                self.result.stderr += blob
            case "result":
                self._read_result(message)
                self._finish(message, link)
            case "warmed":
                self._finish(message, None)
            case "file":
                self.result.files.setdefault(_printable(message["path"]), bytearray()).extend(blob)
            case "var":
                self._read_variable(message["name"], blob)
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

    def _finish(self, message: Message, link: Link | None) -> None:
        self._is_over = True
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
            self._is_over = True
            self._link.close()
            self._release(None)

    def _read_variable(self, name: str, text: bytes) -> None:
        with suppress(ValueError, RecursionError):
            value = from_json(text.decode())
            json.dumps([[[[value]]]], allow_nan=False)  # 1e999 is JSON that cannot be written back
            self.result.vars[_printable(name)] = value

    def _read_result(self, message: Message) -> None:
        result = self.result
        result.run_ms = (perf_counter() - self._started) * 1000
        result.exit_code = message["exit_code"]
        result.status, limit = _judge(message["ending"], result.exit_code, self._limits)
        result.error = limit or (message["error"] if result.status != "ok" else None)
        result.result, result.completed = message["result"], message["completed"]
        result.truncated = message["truncated"]
        result.files_omitted = {_printable(k): v for k, v in message["omitted"].items()}
        result.cpu_ms = message["usage"]["cpu_ms"]
        result.peak_memory_bytes = message["usage"]["peak_memory_bytes"]
        if limit and result.status != "fault":
            result.exit_code = -9


def _judge(ending: str, code: int | None, limits: Limits) -> tuple[Status, dict[str, str] | None]:
    if ending in ("exit", "died") and code is not None:
        return ("ok" if code == 0 else "error" if code > 0 else "killed"), None
    verdicts: dict[str, tuple[Status, str, str]] = {
        "time": ("timeout", "Timeout", f"it ran for more than {limits.timeout_s:g} s (timeout_s)"),
        "cpu": (
            "timeout",
            "CpuLimit",
            f"it used over {limits.cpu_s or 0:g} s of CPU (cpu_limit_s)",
        ),
        "memory": (
            "memory",
            "MemoryLimit",
            f"it used more than {limits.memory_bytes // MIB} MiB of memory (memory_mb)",
        ),
        "processes": (
            "killed",
            "ProcessLimit",
            f"it had more than {limits.processes} processes and threads",
        ),
        "disk": (
            "killed",
            "DiskLimit",
            "its files passed the limit on their size, number or depth",
        ),
        "warmed": ("error", "Unforkable", "it left a process running. Wait for it, or end it"),
    }
    lost = ("fault", "SandboxFault", "its parent ended first, and took the exit status with it")
    status, kind, message = verdicts.get(ending, lost)
    return status, {"type": kind, "message": message, "traceback": ""}


def _printable(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def run_frames(job: Job, shadowed: list[str], restart: bool) -> bytes:
    frames = [encode({"op": "file", "path": path}, data) for path, data in job.files.items()]
    if job.stdin:
        frames.append(encode({"op": "stdin"}, job.stdin))
    order = {
        "op": "run",
        "env": job.env,
        "inputs": json.dumps(job.inputs) if job.inputs else "",
        "shadowed": shadowed,
        "restart": restart,
        "fetch": job.fetch,
        "limits": vars(job.limits),
    }
    return b"".join([*frames, encode(order, job.code)])
