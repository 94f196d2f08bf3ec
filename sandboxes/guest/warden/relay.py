"""What a warden has yet to send the service. It never waits for the service while a job runs."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from typing import TYPE_CHECKING

from ..system.frames import CHUNK, encode
from ..system.sockets import Wire

if TYPE_CHECKING:
    from ..system.messages.answers import ResultFrame, StatusFrame
    from ..system.messages.orders import JobLimits

# With this much unsent, a streaming snippet's pipes are left to fill, and it waits.
_BACKLOG = 1 << 17
_SMALL_READ = 1 << 14
_MANY_READS = 32


class OutputRelay:
    """Buffers one job's output and values for the service, within the job's limits."""

    def __init__(self, link: Wire, limits: JobLimits) -> None:
        self._link = link
        self.truncated = False
        self._allowance: dict[str, int] = dict.fromkeys(
            ("stdout", "stderr", "var"), limits["output_bytes"]
        )
        self._allowance["output"] = limits["fetch_bytes"]
        self._unframed = {"stdout": bytearray(), "stderr": bytearray()}
        self._vars: dict[str, bytes] = {}  # held until the result, since only the last one counts
        self._outbox = bytearray()
        self._small_reads = 0  # in a row

    @property
    def has_unsent(self) -> bool:
        """Whether anything is queued."""
        return bool(self._outbox)

    @property
    def is_behind(self) -> bool:
        """Whether so much is queued that a streaming snippet should wait."""
        return len(self._outbox) > _BACKLOG

    @property
    def is_in_small_pieces(self) -> bool:
        """Whether output has long been coming in pieces far smaller than a pipe holds."""
        return self._small_reads > _MANY_READS

    def read(self, fd: int, stream: str, keep: bool = True) -> bool:
        """Take what a pipe holds, up to one chunk. Returns False at the pipe's end."""
        try:
            data = os.read(fd, CHUNK)
        except BlockingIOError:
            return True
        self._small_reads = self._small_reads + 1 if len(data) < _SMALL_READ else 0
        if keep:
            kept = data[: self._allowance[stream]]
            self._allowance[stream] -= len(kept)
            self.truncated |= len(kept) < len(data)
            self._unframed[stream] += kept
        return bool(data)

    def hold_var(self, name: str, blob: bytes) -> None:
        """Keep a FINAL_VAR for the result, in place of any earlier one of that name."""
        self._allowance["var"] += len(self._vars.pop(name, b""))
        frame = encode({"op": "var", "name": name}, blob)
        if self._admit("var", frame):
            self._vars[name] = frame

    def queue_display(self, blob: bytes) -> None:
        """Queue a displayed value. Only the service looks inside it."""
        frame = encode({"op": "output"}, blob)
        if self._admit("output", frame):
            self._outbox += frame

    def queue(self, message: StatusFrame | ResultFrame) -> None:
        """Queue a frame behind the output so far. The variables go just before the result."""
        self._frame_output()
        if message["op"] == "result":
            self._outbox += b"".join(self._vars.values())
        self._outbox += encode(message)

    def send_some(self) -> None:
        """Send as much as the socket takes without waiting."""
        self._frame_output()
        if self._outbox:
            with suppress(BlockingIOError):
                del self._outbox[: self._link.socket.send(self._outbox, socket.MSG_DONTWAIT)]

    def send_all(self) -> None:
        """Send everything that is queued, waiting if need be."""
        self._frame_output()
        if self._outbox:
            self._link.socket.sendall(self._outbox)
            self._outbox.clear()

    def _admit(self, op: str, frame: bytes) -> bool:
        """Charge a whole frame to its allowance. False if it does not fit."""
        if len(frame) > self._allowance[op]:
            self.truncated = True
            return False
        self._allowance[op] -= len(frame)
        return True

    def _frame_output(self) -> None:
        """Move the output that has been read so far into the outbox."""
        for stream in ("stdout", "stderr"):
            data = self._unframed[stream]
            for start in range(0, len(data), CHUNK):
                self._outbox += encode({"op": stream}, bytes(data[start : start + CHUNK]))
            data.clear()
