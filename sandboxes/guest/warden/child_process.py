"""A warden's handle on the child in its cell: its streams, its channel and its exit status."""

from __future__ import annotations

import fcntl
import os
import resource
import tempfile
from contextlib import suppress
from signal import SIGKILL
from typing import TYPE_CHECKING

from ...jail import kernel
from ...jail.cell import Cell
from ..system import folders, sockets
from ..system.frames import GUEST_LIMIT, Message
from ..system.sockets import Wire, is_readable
from . import priority
from .fork_requests import ForkRequests
from .meter import CgroupMeter, Meter, WatchdogMeter

if TYPE_CHECKING:
    from ..system.messages.answers import ResultFrame
    from ..system.messages.child import EnterFrame
    from ..system.messages.orders import JobFrame, JobLimits

PEER_TIMEOUT_S = 30  # the longest that a warden waits for another process
_ADD_SEALS = 1033
_ALL_SEALS = 0xF  # no writing, growing or shrinking, and no more seals


class NoChild(Exception):
    """No child came to the cell, or it ended before it had a job."""


class ChildProcess:
    """The warden's end of one child. `fds` are the child's ends, until it is ready."""

    is_reusable = False  # whether it takes another job after one that has ended cleanly

    def __init__(self, cell: Cell, sealed: bool) -> None:
        self.cell = cell
        self.pid = 0
        self.pidfd = -1
        self.requests: ForkRequests | None = None  # None if the child is the warden's own
        self.exit_code: int | None = None
        self.oom_score: int | None = None  # None if it is the service's
        self.stdout, out = os.pipe()
        self.stderr, err = os.pipe()
        os.set_blocking(self.stdout, False)
        os.set_blocking(self.stderr, False)
        self.stdin = nameless_file()
        near, far = sockets.pair()
        self.channel = Wire(near, GUEST_LIMIT)
        self.channel.identify_sender()
        self.channel.set_send_timeout(PEER_TIMEOUT_S)
        self._sealed = sealed
        self.fds = {"stdin": os.dup(self.stdin), "stdout": out, "stderr": err, "channel": far}
        self.fds |= cell.guest_fds(sealed)
        self._pages_to_touch = b""
        self._meter: Meter | None = None

    def send_cell(self) -> None:
        """Leave on the channel all that the child will need in order to enter its cell."""
        fds = self.cell.lasting_fds | self.fds
        del fds["channel"]
        order: EnterFrame = {
            "op": "enter",
            "home": self.cell.home,
            "sealed": self._sealed,
            "touch": bool(self._pages_to_touch),
            "fds": list(fds),
        }
        self.channel.send(order, fds=list(fds.values()))

    def request_fork(self, requests: ForkRequests, pages_to_touch: bytes) -> None:
        """Ask the parent to fork this child, which will touch those pages before it is ready."""
        self.requests = requests
        self._pages_to_touch = pages_to_touch
        self.send_cell()
        try:
            requests.fork(self.fds["channel"], self.cell.lasting_fds.get("pid"))
        except OSError as cause:
            raise NoChild(f"the parent could not be asked to fork: {cause.strerror}") from None

    def wait_until_ready(self) -> None:
        """Wait until the child has entered its jail, and admit it to the cell."""
        while self.fds:
            os.close(self.fds.popitem()[1])
        if self._pages_to_touch:
            with suppress(OSError):  # the wait will find out why
                self.channel.send({"op": "touch"}, self._pages_to_touch)
        while (frame := self.channel.pop()) is None:
            if not is_readable(self.channel.fd, PEER_TIMEOUT_S) or not self.channel.fill(True):
                raise NoChild("the parent has ended, or no longer forks")
        hello: Message = frame[0]
        if hello["op"] != "hello":
            raise NoChild(str(hello.get("message"))[:2000])
        self.pid = self.channel.sender or int(hello["pid"])
        with suppress(OSError):  # without one, the channel's end shows that the child has died
            self.pidfd = kernel.pidfd_open(self.pid)
        self.cell.admit(self.pid)

    def new_meter(self) -> Meter:
        """Return a meter that counts from what the child uses now, in place of any earlier one."""
        self.close_meter()
        cell = self.cell
        self._meter = CgroupMeter(cell) if cell.cgroup else WatchdogMeter(cell, self.stdin)
        return self._meter

    def close_meter(self) -> None:
        """Close the child's meter, which could keep memory that the child has given up."""
        if self._meter:
            self._meter.close()

    def set_oom_score(self, score: int) -> None:
        """Set how soon the kernel kills the child if the host runs out of memory."""
        if score != self.oom_score:
            priority.set_oom_score(self.pid, score)
            self.oom_score = score

    def write_stdin(self, data: bytes) -> None:
        """Put the job's input in the file that is the child's stdin."""
        folders.fill(self.stdin, data)

    def seal_stdin(self) -> None:
        """Make stdin read-only, so that the child cannot use it as storage that no limit counts."""
        with suppress(OSError):
            fcntl.fcntl(self.stdin, _ADD_SEALS, _ALL_SEALS)

    def start_job(self, job: JobFrame, blob: bytes, service: Wire) -> None:
        """Send `start` to the service, and then the job to the child, with any socket passed."""
        if job["limits"]["has_large_stack"]:
            self._allow_stack(job["limits"]["memory_bytes"])
        # From here on the job may have had an effect, so the service must not send it again.
        service.send({"op": "start"})
        with suppress(OSError):  # the watch will find out why
            self.channel.send(job, blob, service.fds)

    def _allow_stack(self, size: int) -> None:
        """Let the child's stack grow to `size`, or as near as the host's hard limit allows."""
        if hasattr(resource, "prlimit"):
            _, hard = resource.prlimit(self.pid, resource.RLIMIT_STACK)
            soft = size if hard == resource.RLIM_INFINITY else min(size, hard)
            resource.prlimit(self.pid, resource.RLIMIT_STACK, (soft, hard))

    def amend_result(self, result: ResultFrame, exit: Message | None, limits: JobLimits) -> None:
        """Add to `result` what only this kind of child puts in its `exit` frame."""

    def reap_orphans(self) -> float:
        """Collect the processes that were left to this warden as PID 1. Returns their CPU time."""
        cpu_s = 0.0
        with suppress(ChildProcessError):
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = ended
                if pid == self.pid:  # the first child of a tree is its warden's own
                    self.exit_code = os.waitstatus_to_exitcode(status)
                else:
                    cpu_s += usage.ru_utime + usage.ru_stime
        return cpu_s

    def end(self) -> int | None:
        """Kill the child if need be, and return its exit code, or None if its parent has gone."""
        if self.exit_code is None and self.pid:
            self._kill_and_wait()
            if self.requests:
                self.exit_code = self.requests.exit_code(PEER_TIMEOUT_S)
            else:
                with suppress(OSError):
                    self.exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.exit_code

    def discard(self) -> None:
        """End the child, whose exit code nobody wants. Its parent collects it at the next fork."""
        if not (self.requests and self._kill_and_wait()):
            self.end()

    def _kill_and_wait(self) -> bool:
        """Kill the child if it runs. Returns whether its pidfd then shows that it has ended."""
        if self.pidfd < 0:
            return False
        if is_readable(self.pidfd, 0):
            return True
        with suppress(OSError):
            os.kill(self.pid, SIGKILL)
        return is_readable(self.pidfd, PEER_TIMEOUT_S)

    def close(self) -> None:
        """Close every descriptor that was made for this child alone."""
        self.close_meter()
        self.channel.close()
        self.channel.close_fds()
        held = (self.stdout, self.stderr, self.stdin, self.pidfd)
        for fd in (*held, *self.fds.values()):
            if fd >= 0:
                os.close(fd)
        self.pid, self.pidfd = 0, -1


def nameless_file() -> int:
    """Open a new file with no name, in memory if possible: a workspace may have filled its disk."""
    with suppress(kernel.NoJail):
        return kernel.memfd_create("stdin")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
