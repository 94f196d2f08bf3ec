"""A command's supervisor: it starts the command, carries its streams, and enforces its deadline."""

from __future__ import annotations

import errno
import os
import select
import signal
from contextlib import suppress
from select import POLLIN, POLLOUT
from time import monotonic
from typing import TYPE_CHECKING

from ..system import proxy_variables
from ..system.core_waits import CoreWaits
from ..system.frames import CHUNK, from_json
from ..system.sockets import Wire
from . import spawning
from .place import Place
from .process_tree import ProcessTree

if TYPE_CHECKING:
    from ..system.messages.sessions import SpawnFrame, ToSession

_SAMPLE_EVERY_S = 0.1
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)  # as it is, and as a shell reports it
_BLOCKED = signal.valid_signals() - {signal.SIGCHLD}
_END_OF_INPUT = b"\x04"  # in a terminal
# What two pipes can hold. A process that survives the command could write for ever.
_LAST_BYTES = 2 * CHUNK


class CommandSupervisor:
    """Serves one command. It stays until the command and all that it started have ended."""

    def __init__(self, place: Place, service: Wire, warden: Wire) -> None:
        self._place = place
        self._service = service
        self._warden = warden
        # It leads the command's process group, and must outlast a signal to that group.
        signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
        os.setsid()
        self._tree = ProcessTree(place.proc)
        self._child_ended = _pipe_woken_by_sigchld()
        self._order: SpawnFrame
        self._order, command = service.receive()
        self._process = self._spawn(from_json(command.decode()))
        self._tree.root = self._process.pid
        self._stdin = self._process.stdin
        self._outputs = dict(self._process.outputs)
        self._discarded: set[str] = set()
        self._input = memoryview(b"")  # taken from the service, and not yet written
        self._is_mid_line = False  # whether the input so far lacks a final line end
        self._may_send = True
        self._ending = ""  # the reason, if the supervisor has killed the command
        self._waits = CoreWaits(self._order["timeout_s"], monotonic())
        self._deadline = monotonic() + self._order["timeout_s"]

    def run(self) -> None:
        """Follow the command to its end, report that, and then wait for what it left running."""
        try:
            self._service.send({"op": "spawned", "pid": self._process.pid})
            self._take_orders()
            while self._tree.exit_code is None and not self._ending:
                self._step(_SAMPLE_EVERY_S)
                self._check_deadline()
            self._report_end()
            self._discarded = {"stdout", "stderr"}
            while self._tree.reap():
                self._step(None)
        finally:
            self._tree.kill()

    def _spawn(self, command: str | list[str]) -> spawning.Spawned:
        """Start the command in its directory, with the workspace's variables and its own."""
        self._warden.send({"op": "environment"})
        variables = from_json(self._warden.receive()[1].decode())
        if variables is None:
            raise OSError(errno.E2BIG, "the workspace's environment variables are too large")
        if self._order["proxy_variables"]:
            proxy_variables.apply(self._order["proxy_variables"], variables)
        os.chdir(os.path.join(self._place.work_directory, self._order["cwd"]))
        try:
            return spawning.spawn(self._place, self._order, command, variables | self._order["env"])
        finally:
            self._place.close_groups()

    def _step(self, wait_s: float | None) -> None:
        """Wait for something to happen, and deal with it."""
        poller = select.poll()
        poller.register(self._service.fd, POLLIN)
        poller.register(self._child_ended, POLLIN)
        for fd, stream in self._outputs.items():
            if self._may_send or stream in self._discarded:
                poller.register(fd, POLLIN)
        if self._input:
            poller.register(self._stdin, POLLOUT)
        ready = [fd for fd, _ in poller.poll(None if wait_s is None else wait_s * 1000)]
        self._relay([fd for fd in ready if fd in self._outputs])
        if self._input and self._stdin in ready:
            self._write_input()
        if self._child_ended in ready:
            os.read(self._child_ended, 4096)
            self._tree.reap()
        if self._service.fd in ready:
            if not self._service.fill():
                raise EOFError("the service has gone")
            self._take_orders()

    def _check_deadline(self) -> None:
        """Kill the command if its time is up. Its waits for a core do not count."""
        now = monotonic()
        if now - self._waits.sampled_at >= _SAMPLE_EVERY_S:
            self._waits.sample(now, *self._tree.sample())
            if self._tree.exit_code is None and now - self._waits.waited_s >= self._deadline:
                self._kill("time")

    def _kill(self, ending: str) -> None:
        self._ending = self._ending or ending
        self._tree.kill()

    def _take_orders(self) -> None:
        while frame := self._service.pop():
            self._obey(*frame)

    def _obey(self, order: ToSession, blob: bytes) -> None:
        if order["op"] == "more":
            self._may_send = True
        elif order["op"] == "piece":
            self._input = memoryview(blob)
            self._is_mid_line = not blob.endswith((b"\n", b"\r"))
            self._write_input()
        elif order["op"] == "end_of_data":
            self._end_input()
        elif order["op"] == "stop":
            self._kill("cancelled")
        elif order["op"] == "signal":
            self._signal(signal.Signals[order["name"]])
        elif order["op"] == "resize":
            with suppress(OSError):
                spawning.resize(self._process.terminal, order["rows"], order["columns"])
        elif order["op"] in ("discard_stdout", "discard_stderr"):
            self._discarded.add(order["op"].removeprefix("discard_"))

    def _signal(self, number: int) -> None:
        """Signal the command's process group, or its terminal's foreground group."""
        if number == signal.SIGKILL:
            return self._tree.kill()
        with suppress(OSError):  # it has just ended
            if self._process.terminal >= 0:
                os.killpg(os.tcgetpgrp(self._process.terminal) or self._process.pid, number)
            elif number == signal.SIGSTOP:  # which would stop this process too
                os.kill(self._process.pid, number)
            else:
                os.killpg(os.getpgid(self._process.pid), number)

    def _write_input(self) -> None:
        """Write what the command will take of its input, and ask for more once all is written."""
        try:
            self._input = self._input[os.write(self._stdin, self._input) :]
        except BlockingIOError:
            return
        except OSError:  # it has closed its input
            self._input = memoryview(b"")
        if not self._input:
            self._service.send({"op": "more"})

    def _end_input(self) -> None:
        """Close the command's input or, in a terminal, type the key for that."""
        if self._process.terminal >= 0:
            self._input = memoryview(_END_OF_INPUT * (2 if self._is_mid_line else 1))
            self._write_input()
        else:
            if self._stdin >= 0:
                os.close(self._stdin)
            self._stdin = -1
            self._service.send({"op": "more"})

    def _relay(self, fds: list[int]) -> int:
        """Read once from each of these streams, and send that. Returns how many bytes it sent."""
        output = {"stdout": b"", "stderr": b""}
        for fd in fds:
            try:
                data = os.read(fd, CHUNK)
            except BlockingIOError:
                continue
            except OSError:  # a terminal that no process holds any more
                data = b""
            if not data:
                del self._outputs[fd]
            elif self._outputs[fd] not in self._discarded:
                output[self._outputs[fd]] = data
        if data := output["stdout"] + output["stderr"]:
            self._service.send({"op": "printed", "stdout_bytes": len(output["stdout"])}, data)
            self._may_send = False
        return len(data)

    def _report_end(self) -> None:
        """Send the last of the output, and how the command ended."""
        left = _LAST_BYTES
        while left > 0 and (size := self._relay(list(self._outputs))):
            left -= size
        ending = self._ending
        if not ending and self._tree.exit_code in _KILLED:
            self._warden.send({"op": "limit_hit", "limit": None})
            ending = self._warden.receive()[0]["limit"]
            if ending:
                self._tree.kill()
        self._input = memoryview(b"")
        self._service.send(
            {
                "op": "finished",
                "ending": ending or "exit",
                "exit_code": self._tree.exit_code,
                "exec_errno": self._process.exec_errno,
                "cpu_ms": round(self._tree.reaped_cpu_s * 1000, 3),
                "peak_memory_bytes": self._tree.peak_bytes(),
                "file_bytes": self._place.file_bytes(),
                "has_survivors": self._tree.reap(),
            }
        )


def _pipe_woken_by_sigchld() -> int:
    """Return a pipe that becomes readable whenever a child ends."""
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return woken
