"""A warden's watch over one job: it relays output, enforces limits, and says how it ended."""

from __future__ import annotations

import os
import select
from collections.abc import Callable
from contextlib import suppress
from select import POLLIN, POLLOUT
from time import monotonic

from ..snippet.interrupts import INTERRUPT
from ..system import procfs
from ..system.frames import FrameError, Message
from ..system.sockets import Wire
from .child_process import ChildProcess, is_readable
from .meter import Meter
from .relay import Relay

_TICK_S = 0.01
_TICK_WITH_CGROUP_S = 0.035
_TICK_ASLEEP_S = 0.05
# A run that has used less than this share of a core over this long gives up its turn in the queue.
_ASLEEP_SHARE, _ASLEEP_AFTER_S = 0.05, 0.03
_REPR_S, _PICTURES_S = 2.0, 10.0
# A signal that comes before the code has begun is lost. The guest heeds only one of the others.
_INTERRUPTED_S, _INTERRUPTS = 1.0, 10
# A guest that says one of these is waiting for its warden.
_LAST_WORDS = ("exit", "warmed", "refused", "rested")


class ServiceGone(Exception):
    """The service has closed the link, to end the guest or because it has died."""


class Watch:
    """`ending` is one of the guest's last words, "died", "cancelled", or the name of a limit."""

    def __init__(self, link: Wire, inmate: ChildProcess, meter: Meter, job: Message) -> None:
        self._link, self._inmate, self._meter = link, inmate, meter
        self._limits: Message = job["limits"]
        self._streams_live = bool(job.get("stream"))
        self.relay = Relay(link, self._limits)
        self.ending = ""
        self.said: dict[str, Message] = {}  # the guest's last frame of each kind
        self._deadline = 0.0
        self._keeps_output = True
        self._asleep = False
        self._window = (monotonic(), 0.0)
        self._pipes = {inmate.stdout: "stdout", inmate.stderr: "stderr"}
        self._poller = select.poll()
        self._handlers: dict[int, Callable[[int], object]] = {
            link.fd: self._on_link,
            **dict.fromkeys(self._pipes, self._on_output),
            inmate.channel.fd: self._on_channel,
        }
        if inmate.pidfd >= 0:
            self._handlers[inmate.pidfd] = self._on_death
        for fd in self._handlers:
            self._poller.register(fd, POLLIN)

    def run(self) -> str:
        return self._until_it_ends(self._limits["timeout_s"])

    def interrupt(self) -> str:
        """Raise KeyboardInterrupt in a workspace's code, and give it a moment to stop."""
        self._limits = self._limits | {"cpu_s": None}  # or that limit would cut the moment short
        for _ in range(_INTERRUPTS):
            with suppress(OSError):
                os.kill(self._inmate.pid, INTERRUPT)
            if self._until_it_ends(_INTERRUPTED_S / _INTERRUPTS) != "time":
                break
        return self.ending

    def collect(self) -> None:
        """Take what was written before the end."""
        for fd in list(self._pipes):
            self._on_output(fd)

    def describe(self) -> str:
        """Ask for the final value and the figures, now that the answer can change nothing."""
        self._keeps_output = False
        self._limits = self._limits | {"cpu_s": None}
        with suppress(OSError):
            self._inmate.channel.send({"op": "describe"})
        return self._until_it_ends(_REPR_S)

    def _until_it_ends(self, within_s: float) -> str:
        self.ending = ""
        self._deadline = monotonic() + within_s
        tick_s = _TICK_WITH_CGROUP_S if self._inmate.cell.cgroup else _TICK_S
        next_tick = monotonic() + tick_s
        self._take_orders()
        while not self.ending:
            wait_s = max(min(next_tick, self._deadline) - monotonic(), 0)
            for fd, events in self._poller.poll(wait_s * 1000):
                if fd in self._handlers and events != POLLOUT:
                    self._handlers[fd](fd)
            if self._streams_live:
                self._keep_pace()
            now = monotonic()
            if not self.ending and now >= self._deadline:
                self.ending = "time"
            elif not self.ending and now >= next_tick:
                self.ending = self._tick(now) or ""
                next_tick = monotonic() + (_TICK_ASLEEP_S if self._asleep else tick_s)
        return self.ending

    def _keep_pace(self) -> None:
        self.relay.send_some()
        self._poller.modify(self._link.fd, POLLIN | POLLOUT * self.relay.has_unsent)
        for fd in self._pipes:
            self._poller.modify(fd, 0 if self.relay.is_behind else POLLIN)

    def _tick(self, now: float) -> str | None:
        self._meter.add_orphan(self._inmate.reap_orphans())
        cpu_s = self._meter.cpu_s()
        since, cpu_then = self._window
        if now - since >= _ASLEEP_AFTER_S:
            self._window = (now, cpu_s)
            idle = cpu_s - cpu_then < _ASLEEP_SHARE * (now - since)
            asleep = idle and not procfs.Stat(self._inmate.pid).runnable
            if asleep != self._asleep:
                self._asleep = asleep
                self.relay.say({"op": "asleep" if asleep else "awake"})
        self.relay.send_some()
        return "cpu" if cpu_s > (self._limits["cpu_s"] or cpu_s) else self._meter.breach_if_busy()

    def _stop_listening(self, fd: int) -> None:
        self._poller.unregister(fd)
        self._pipes.pop(fd, None)
        del self._handlers[fd]

    def _on_link(self, _: int) -> None:
        if not self._link.fill():
            raise ServiceGone
        self._take_orders()

    def _take_orders(self) -> None:
        while self._link.pop():  # while a job runs, the service says nothing but "cancel"
            self.ending = self.ending or "cancelled"

    def _on_output(self, fd: int) -> None:
        if not self.relay.read(fd, self._pipes[fd], self._keeps_output):
            self._stop_listening(fd)

    def _on_channel(self, fd: int) -> None:
        channel = self._inmate.channel
        try:
            is_open = channel.fill()
            while self.ending not in _LAST_WORDS and (frame := channel.pop()):
                self._on_frame(*frame)
        except FrameError:  # the snippet wrote to a descriptor that was not its own
            channel.socket.shutdown(2)
            is_open = False
        if not is_open:
            self._stop_listening(fd)
            if self._inmate.pidfd < 0:
                self.ending = self.ending or "died"

    def _on_frame(self, message: Message, blob: bytes) -> None:
        op = message["op"]
        if op in ("var", "output"):
            self.relay.pass_on({"op": op, "name": str(message.get("name"))}, blob)
        elif op in ("ended", "importing", "described", *_LAST_WORDS):
            if op == "described" and op not in self.said and not self._keeps_output:
                self._deadline = monotonic() + _PICTURES_S
            self.said[op] = message
            if op in _LAST_WORDS:
                self.ending = op

    def _on_death(self, _: int) -> None:
        fd = self._inmate.channel.fd
        for _ in range(64):  # its last words, but not all that a surviving child may have to say
            if self.ending or fd not in self._handlers or not is_readable(fd, 0):
                break
            self._on_channel(fd)
        self.ending = self.ending or "died"
