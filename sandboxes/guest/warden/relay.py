"""What a warden has yet to tell the service. It never waits for the service while a job runs."""

from __future__ import annotations

import os
import socket
from contextlib import suppress

from ..system.frames import CHUNK, Message, encode
from ..system.sockets import Wire

# With this much unsent, a streaming snippet's pipes are left to fill, and it waits.
_BACKLOG = 1 << 17


class Relay:
    def __init__(self, link: Wire, limits: Message) -> None:
        self._link = link
        self.truncated = False
        self._room: dict[str, int] = dict.fromkeys(
            ("stdout", "stderr", "var"), limits["output_bytes"]
        )
        self._room["output"] = limits["fetch_bytes"]
        self._unframed = {"stdout": bytearray(), "stderr": bytearray()}
        self._vars: dict[str, bytes] = {}  # held until the result, since only the last one counts
        self._outbox = bytearray()

    @property
    def has_unsent(self) -> bool:
        return bool(self._outbox)

    @property
    def is_behind(self) -> bool:
        return len(self._outbox) > _BACKLOG

    def read(self, fd: int, stream: str, keep: bool = True) -> bool:
        """Take what a pipe holds, which is at most one chunk. False at its end."""
        try:
            data = os.read(fd, CHUNK)
        except BlockingIOError:
            return True
        if keep:
            kept = data[: self._room[stream]]
            self._room[stream] -= len(kept)
            self.truncated |= len(kept) < len(data)
            self._unframed[stream] += kept
        return bool(data)

    def pass_on(self, message: Message, blob: bytes) -> None:
        """A value from the guest, whole or not at all. Only the service looks inside it."""
        op, frame = message["op"], encode(message, blob)
        if op == "var":
            self._room[op] += len(self._vars.pop(message["name"], b""))
        if len(frame) > self._room[op]:
            self.truncated = True
            return
        self._room[op] -= len(frame)
        if op == "var":
            self._vars[message["name"]] = frame
        else:
            self._outbox += frame

    def say(self, message: Message) -> None:
        self._frame_output()
        if message["op"] == "result":
            self._outbox += b"".join(self._vars.values())
        self._outbox += encode(message)

    def send_some(self) -> None:
        self._frame_output()
        if self._outbox:
            with suppress(BlockingIOError):
                del self._outbox[: self._link.socket.send(self._outbox, socket.MSG_DONTWAIT)]

    def send_all(self) -> None:
        self._frame_output()
        if self._outbox:
            self._link.socket.sendall(self._outbox)
            self._outbox.clear()

    def _frame_output(self) -> None:
        for stream, data in self._unframed.items():
            for start in range(0, len(data), CHUNK):
                self._outbox += encode({"op": stream}, bytes(data[start : start + CHUNK]))
            data.clear()
