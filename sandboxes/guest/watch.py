"""A warden's watch over one job: it relays output, enforces limits, and says how it ended."""

from __future__ import annotations

import os
import select
from collections.abc import Callable
from time import monotonic

from . import procfs
from .frames import CHUNK, FrameError, Message, encode
from .inmate import Inmate, is_readable
from .meter import Meter
from .wire import Wire

_TICK_S = 0.01
_TICK_WITH_CGROUP_S = 0.035
_TICK_ASLEEP_S = 0.05
# A run that has used less than this share of a core over this long gives up its turn in the queue.
_ASLEEP_SHARE, _ASLEEP_AFTER_S = 0.05, 0.03
_DESCRIBE_S = 2.0


class ServiceGone(Exception):
    """The service has closed the link, to cancel the run or because it has died."""


class Watch:
    """`ending` is "exit", "died", "warmed", or the name of the limit that was passed."""

    def __init__(self, link: Wire, inmate: Inmate, meter: Meter, limits: Message) -> None:
        self._link, self._inmate, self._meter, self._limits = link, inmate, meter, limits
        self.ending = ""
        self.said: dict[str, Message] = {}  # the guest's last frame of each kind
        self.truncated = False
        self._room = {inmate.stdout: limits["output_bytes"], inmate.stderr: limits["output_bytes"]}
        self._room_for_values: int = limits["output_bytes"]
        self._unread = {inmate.stdout: bytearray(), inmate.stderr: bytearray()}
        self._outbox = bytearray()
        self._asleep = False
        self._window = (monotonic(), 0.0)
        self._last_cpu_s = -1.0
        self._poller = select.poll()
        self._handlers: dict[int, Callable[[int], object]] = {
            link.fd: self._on_link,
            inmate.stdout: self._on_output,
            inmate.stderr: self._on_output,
            inmate.channel.fd: self._on_channel,
        }
        if inmate.pidfd >= 0:
            self._handlers[inmate.pidfd] = self._on_death
        for fd in self._handlers:
            self._poller.register(fd, select.POLLIN)

    def run(self) -> None:
        deadline = monotonic() + self._limits["timeout_s"]
        tick_s = _TICK_WITH_CGROUP_S if self._inmate.cell.cgroup else _TICK_S
        next_tick = monotonic() + tick_s
        while not self.ending:
            for fd, _ in self._poller.poll(max(min(next_tick, deadline) - monotonic(), 0) * 1000):
                if fd in self._handlers:
                    self._handlers[fd](fd)
            now = monotonic()
            if not self.ending and now >= deadline:
                self.ending = "time"
            elif not self.ending and now >= next_tick:
                self.ending = self._tick(now) or ""
                next_tick = monotonic() + (_TICK_ASLEEP_S if self._asleep else tick_s)

    def collect(self) -> None:
        """Take what was written before the end. A pipe holds at most one chunk."""
        for fd in self._unread:
            if fd in self._handlers:
                self._on_output(fd)

    def describe(self) -> str | None:
        """Ask a guest that is done for its final value, now that the answer can change nothing."""
        channel = self._inmate.channel
        deadline = monotonic() + _DESCRIBE_S
        try:
            channel.send({"op": "describe"})
            while (frame := channel.pop()) is None:
                if monotonic() > deadline or self._meter.breach():
                    return None
                if is_readable(channel.fd, _TICK_S) and not channel.fill():
                    return None
        except (OSError, FrameError):
            return None
        return frame[0].get("result")

    def flush(self, last: Message | None = None) -> None:
        for fd, op in ((self._inmate.stdout, "stdout"), (self._inmate.stderr, "stderr")):
            if self._unread[fd]:
                self._outbox += encode({"op": op}, bytes(self._unread[fd]))
                self._unread[fd].clear()
        if last:
            self._outbox += encode(last)
        if self._outbox:
            self._link.socket.sendall(self._outbox)
            self._outbox.clear()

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
                self._outbox += encode({"op": "asleep" if asleep else "awake"})
        self.flush()
        if cpu_s > (self._limits["cpu_s"] or cpu_s):
            return "cpu"
        unchanged, self._last_cpu_s = cpu_s == self._last_cpu_s, cpu_s
        return None if unchanged and not self._inmate.cell.has_forked() else self._meter.breach()

    def _stop_listening(self, fd: int) -> None:
        self._poller.unregister(fd)
        del self._handlers[fd]

    def _on_link(self, _: int) -> None:
        if not self._link.fill():
            raise ServiceGone

    def _on_output(self, fd: int) -> None:
        try:
            data = os.read(fd, CHUNK)
        except BlockingIOError:
            return
        if not data:
            return self._stop_listening(fd)
        kept = data[: self._room[fd]]
        self._room[fd] -= len(kept)
        self.truncated |= len(kept) < len(data)
        self._unread[fd] += kept
        if len(self._unread[fd]) >= CHUNK:
            self.flush()

    def _on_channel(self, fd: int) -> None:
        channel = self._inmate.channel
        try:
            is_open = channel.fill()
            while not self.ending and (frame := channel.pop()):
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
        if op == "var" and isinstance(name := message.get("name"), str):
            self._room_for_values -= len(name) + len(blob) + 16
            if self._room_for_values >= 0:
                self._outbox += encode({"op": "var", "name": name}, blob)
            else:
                self.truncated = True
        elif op in ("ended", "importing", "exit", "warmed"):
            self.said[op] = message
            if op in ("exit", "warmed"):
                self.ending = op

    def _on_death(self, _: int) -> None:
        fd = self._inmate.channel.fd
        for _ in range(64):  # its last words, but not all that a surviving child may have to say
            if self.ending or fd not in self._handlers or not is_readable(fd, 0):
                break
            self._on_channel(fd)
        self.ending = self.ending or "died"
