"""What a wasm warden does differently: its child is a runner, which serves many jobs."""

from __future__ import annotations

import os
from signal import SIGKILL, SIGSEGV

from ..guest.system.frames import Message
from ..guest.system.messages.answers import ResultFrame
from ..guest.system.messages.orders import JobFrame, JobLimits
from ..guest.system.messages.wasm import LoadFrame
from ..guest.system.sockets import Wire, is_readable
from ..guest.warden.child_process import PEER_TIMEOUT_S, ChildProcess
from ..guest.warden.main import Warden
from . import runner
from .engine import WasmEngine
from .work_directory import WasmCell, WasmMeter

_TAKE_WITHIN_S = 2
# With a larger limit, it may be the 32-bit address space that has run out.
_ADDRESSABLE_BYTES = (2 << 30) - 1
_LONGEST_TEXT = 200


class WasmWarden(Warden):
    """A warden that forks its own child, from a process that has the component loaded."""

    def __init__(self, link: Wire, cell: WasmCell, engine: WasmEngine, load: LoadFrame) -> None:
        super().__init__(link, cell)
        self._engine = engine
        self._load = load

    def _new_child(self) -> ChildProcess:
        """Fork a runner."""
        child = _RunnerProcess(self._cell, sealed=True)
        if not os.fork():
            self._link.close()
            child.channel.close()
            runner.serve(self._engine, self._cell.home, self._load, child.fds)
        return child


class _RunnerProcess(ChildProcess):
    """The warden's end of a runner."""

    is_reusable = True

    def wait_until_ready(self) -> None:
        """Empty the cell and stdin, and wait for the runner to make a new instance."""
        if not self.pid:
            super().wait_until_ready()
        self.cell.renew()
        os.ftruncate(self.stdin, 0)
        os.lseek(self.stdin, 0, os.SEEK_SET)
        self.channel.send({"op": "renew"})
        self._expect(runner.READY, PEER_TIMEOUT_S)

    def new_meter(self) -> WasmMeter:
        """Return a meter that counts from the new instance."""
        return WasmMeter(self.cell, self.stdin)

    def seal_stdin(self) -> None:
        """Leave stdin writable for the next job. An instance cannot write to it."""

    def start_job(self, job: JobFrame, blob: bytes, service: Wire) -> None:
        """Send `start` only once the runner has the job, so that a stuck runner costs no run."""
        self.channel.send(job, blob, service.fds)
        self._expect(runner.TAKEN, _TAKE_WITHIN_S)
        service.send({"op": "start"})
        if service.fds:  # callbacks go straight to the service, which must first hear of the start
            self.channel.send({"op": "go"})

    def amend_result(self, result: ResultFrame, exit: Message | None, limits: JobLimits) -> None:
        """Add the trap that ended the instance, and any doubt that CPython would do the same."""
        if exit is None:
            if (result["exit_code"] or 0) > 0:
                raise OSError("the process that runs wasm failed")
        elif exit.get("memory") or result["ending"] == "memory":
            result["ending"] = "memory"
            if limits["memory_bytes"] > _ADDRESSABLE_BYTES:
                result["unfit"] = "its addresses have 32 bits"
        elif result["exit_code"] is None or not -64 < result["exit_code"] < 256:
            result["unfit"] = trap = str(exit.get("trap"))[:_LONGEST_TEXT]
            result["error"] = {"type": "WasmTrap", "message": trap, "traceback": ""}
            result["exit_code"] = -SIGSEGV.value
        else:
            result["withheld"] = "withheld" in exit
            for field in ("unfit", "missing"):
                if field in exit:
                    result[field] = str(exit[field])[:_LONGEST_TEXT]

    def reap_orphans(self) -> float:
        """Collect the runner if it has died. Raises if it is stopped, which no snippet can do."""
        if self.exit_code is None and self.pid:
            pid, status = os.waitpid(self.pid, os.WNOHANG | os.WUNTRACED)
            if pid and os.WIFSTOPPED(status):
                raise OSError("the process that runs wasm was stopped")
            self.exit_code = os.waitstatus_to_exitcode(status) if pid else None
        return 0.0

    def end(self) -> int | None:
        """Kill the runner, also on a host with no pidfd, and return its exit code."""
        if self.exit_code is None and self.pid:
            os.kill(self.pid, SIGKILL)
        return super().end()

    def _expect(self, byte: bytes, within_s: float) -> None:
        """Wait for the runner to send this byte, or raise."""
        if not is_readable(self.channel.fd, within_s) or self.channel.socket.recv(1) != byte:
            raise OSError("the process that runs wasm has ended, or does not answer")
