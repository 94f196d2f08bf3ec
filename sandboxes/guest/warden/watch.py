"""A warden's watch over one job: it relays output, enforces limits, and finds how it ended."""

from __future__ import annotations

import os
import select
from collections.abc import Callable
from contextlib import suppress
from select import POLLIN, POLLOUT
from socket import SHUT_RDWR
from time import monotonic, sleep
from typing import TYPE_CHECKING

from ..system.core_waits import CoreWaits, cores_wanted
from ..system.frames import FrameError, Message
from ..system.signals import INTERRUPT
from ..system.sockets import Wire, is_readable
from .child_process import ChildProcess
from .meter import Meter
from .relay import OutputRelay

if TYPE_CHECKING:
    from ..system.messages.orders import JobFrame, JobLimits, SetUpFrame

_TICK_S = 0.01
_TICK_WITH_CGROUP_S = 0.035
_TICK_ASLEEP_S = 0.05
# A run that has used less than this share of a core over this long gives up its turn in the queue.
_ASLEEP_SHARE = 0.05
_ASLEEP_AFTER_S = 0.03
# Letting small writes gather in the pipe spares a warden a wake-up for each of them.
_GATHER_S = 0.001
# Most runs are over within this time, and their output can wait in the pipes until then.
_BRIEF_S = 0.003
_REPR_S = 2.0
_PICTURES_S = 10.0
# A signal that comes before the code has begun is lost. The child heeds only one of the others.
_INTERRUPTS = 10
_INTERRUPT_EVERY_S = 0.1
# A child that sends one of these is waiting for its warden.
_FINAL_OPS = ("exit", "warmed", "refused", "rested")


class StopServing(Exception):
    """The warden's work is over: the service has closed the link, or the last child has ended."""


class Watch:
    """Watches one job. `ending` is the child's final op, "died", "cancelled" or a limit's name."""

    def __init__(
        self,
        link: Wire,
        child: ChildProcess,
        meter: Meter,
        job: JobFrame | SetUpFrame,
        side: dict[int, Callable[[], None]],
    ) -> None:
        self._link = link
        self._child = child
        self._meter = meter
        self._limits: JobLimits = job["limits"]
        self._cpu_limit_s = self._limits["cpu_s"]
        self._streams_live = bool(job.get("stream"))
        self.relay = OutputRelay(link, self._limits)
        self.ending = ""
        self.said: dict[str, Message] = {}  # the child's last frame of each kind, unchecked
        self.environment = b""  # a workspace's variables as JSON, if the job has changed them
        self._deadline = 0.0  # by `_own_time`
        self._keeps_output = True
        self._asleep = False
        self._waits = CoreWaits(self._limits["timeout_s"], monotonic())
        self._pipes = {child.stdout: "stdout", child.stderr: "stderr"}
        self._poller = select.poll()
        self._handlers: dict[int, Callable[[int], object]] = {
            link.fd: self._on_link,
            **dict.fromkeys(self._pipes, self._on_output),
            child.channel.fd: self._on_channel,
        }
        if child.pidfd >= 0:
            self._handlers[child.pidfd] = self._on_death
        for fd, serve in side.items():
            self._handlers[fd] = lambda _, serve=serve: serve()
        for fd in self._handlers:
            if fd not in self._pipes:
                self._poller.register(fd, POLLIN)
        self._is_reading_output = False

    def run(self) -> str:
        """Watch the job until it ends or passes a limit. Returns `ending`."""
        return self._watch_for(self._limits["timeout_s"])

    def interrupt(self) -> str:
        """Raise KeyboardInterrupt in a workspace's code, and wait a second for it to stop."""
        self._cpu_limit_s = None  # or that limit would cut the moment short
        for _ in range(_INTERRUPTS):
            with suppress(OSError):
                os.kill(self._child.pid, INTERRUPT)
            if self._watch_for(_INTERRUPT_EVERY_S) != "time":
                break
        return self.ending

    def collect_output(self) -> None:
        """Read what is left in the child's stdout and stderr."""
        for fd in list(self._pipes):
            self._read_output(fd)

    def describe(self) -> str:
        """Ask for the final value and the figures, now that the answer can change nothing."""
        self._keeps_output = False
        self._cpu_limit_s = None
        with suppress(OSError):
            self._child.channel.send({"op": "describe"})
        if self._watch_for(_REPR_S) != "rested" or self.said["rested"].get("too_large"):
            self.relay.truncated = True
        return self.ending

    def _watch_for(self, within_s: float) -> str:
        """Relay output and check limits until there is an ending, which is returned."""
        self.ending = ""
        self._deadline = self._own_time() + within_s
        tick_s = _TICK_WITH_CGROUP_S if self._child.cell.cgroup else _TICK_S
        next_tick = monotonic() + tick_s
        self._take_cancels()
        if not self._is_reading_output:
            self._wait_briefly(0 if self._streams_live else min(_BRIEF_S, within_s))
        while not self.ending:
            wait_s = max(min(next_tick - monotonic(), self._deadline - self._own_time()), 0)
            self._serve_events(wait_s)
            if self._streams_live:
                self._apply_backpressure()
            if not self.ending and self._is_out_of_time():
                self.ending = "time"
            elif not self.ending and monotonic() >= next_tick:
                self.ending = self._tick() or ""
                next_tick = monotonic() + (_TICK_ASLEEP_S if self._asleep else tick_s)
        return self.ending

    def _wait_briefly(self, within_s: float) -> None:
        """Wait with the output left in its pipes. If the job goes on, read it from then on."""
        until = monotonic() + within_s
        while not self.ending and (left_s := until - monotonic()) > 0:
            self._serve_events(left_s)
        if not self.ending:
            self._is_reading_output = True
            for fd in self._pipes:
                self._poller.register(fd, POLLIN)

    def _serve_events(self, within_s: float) -> None:
        """Wait until a descriptor is ready or the time has passed, and serve those that are."""
        for fd, events in self._poller.poll(within_s * 1000):
            if fd in self._handlers and events != POLLOUT:
                self._handlers[fd](fd)

    def _own_time(self) -> float:
        """Return a clock that leaves out the run's waits for a core."""
        return monotonic() - self._waits.waited_s

    def _is_out_of_time(self) -> bool:
        """Return whether the deadline has passed, even with the latest wait left out."""
        if self._own_time() < self._deadline:
            return False
        self._sample(self._meter.cpu_s())
        return self._own_time() >= self._deadline

    def _sample(self, cpu_s: float) -> int:
        """Bring the run's waits up to date. Returns how many cores it wants now."""
        now = monotonic()
        cell = self._child.cell
        wanted = cores_wanted(cell.members() if cell.has_forked() else [self._child.pid])
        self._waits.sample(now, cpu_s, wanted)
        return wanted

    def _apply_backpressure(self) -> None:
        """Send what the service will take, and stop reading the pipes while it is behind."""
        self.relay.send_some()
        self._poller.modify(self._link.fd, POLLIN | POLLOUT if self.relay.has_unsent else POLLIN)
        for fd in self._pipes:
            self._poller.modify(fd, 0 if self.relay.is_behind else POLLIN)

    def _tick(self) -> str | None:
        """Tell the service if the run has slept or woken. Returns any limit that it has passed."""
        self._meter.add_orphan(self._child.reap_orphans())
        cpu_s = self._meter.cpu_s()
        window_s = monotonic() - self._waits.sampled_at
        if window_s >= _ASLEEP_AFTER_S:
            idle = cpu_s - self._waits.cpu_s < _ASLEEP_SHARE * window_s
            asleep = not self._sample(cpu_s) and idle
            if asleep != self._asleep:
                self._asleep = asleep
                self.relay.queue({"op": "asleep" if asleep else "awake"})
        self.relay.send_some()
        if self._cpu_limit_s and cpu_s > self._cpu_limit_s:
            return "cpu"
        return self._meter.breach_if_busy()

    def _stop_listening(self, fd: int) -> None:
        if self._is_reading_output or fd not in self._pipes:
            self._poller.unregister(fd)
        self._pipes.pop(fd, None)
        del self._handlers[fd]

    def _on_link(self, _: int) -> None:
        if not self._link.fill():
            raise StopServing
        self._take_cancels()

    def _take_cancels(self) -> None:
        while self._link.pop():  # while a job runs, the service sends nothing but "cancel"
            self.ending = self.ending or "cancelled"

    def _on_output(self, fd: int) -> None:
        if self.relay.is_in_small_pieces:
            sleep(_GATHER_S)
        self._read_output(fd)

    def _read_output(self, fd: int) -> None:
        if not self.relay.read(fd, self._pipes[fd], self._keeps_output):
            self._stop_listening(fd)

    def _on_channel(self, fd: int) -> None:
        channel = self._child.channel
        try:
            is_open = channel.fill()
            while self.ending not in _FINAL_OPS and (frame := channel.pop()):
                self._on_frame(*frame)
        except FrameError:  # the snippet wrote to a descriptor that was not its own
            channel.socket.shutdown(SHUT_RDWR)
            is_open = False
        if not is_open:
            self._stop_listening(fd)
            if self._child.pidfd < 0:
                self.ending = self.ending or "died"

    def _on_frame(self, message: Message, blob: bytes) -> None:
        op = message["op"]
        if op == "var":
            self.relay.hold_var(str(message.get("name")), blob)
        elif op == "output":
            self.relay.queue_display(blob)
        elif op == "environment":
            self.environment = blob
        elif op in ("ended", "importing", "described", *_FINAL_OPS):
            if op == "described" and op not in self.said and not self._keeps_output:
                self._deadline = self._own_time() + _PICTURES_S
            self.said[op] = message
            if op in _FINAL_OPS:
                self.ending = op

    def _on_death(self, _: int) -> None:
        """Read the frames that the child sent before it died."""
        fd = self._child.channel.fd
        for _ in range(64):  # its last frames, but not all that a process that survives it may send
            if self.ending or fd not in self._handlers or not is_readable(fd, 0):
                break
            self._on_channel(fd)
        self.ending = self.ending or "died"
