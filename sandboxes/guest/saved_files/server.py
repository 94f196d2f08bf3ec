"""The warden's end of the socket on which a workspace's files are saved and restored."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from ..system.sockets import Wire
from .changes import LoggedFiles, Scan
from .replay import Replay
from .undo import Undo

if TYPE_CHECKING:
    from ..system.messages.file_log import LogPartFrame, ToFileLog

# Each answer is this much work at most, since the warden may also be watching a call.
_SLICE_S = 0.003
_PART_BYTES = 1 << 18
_COMPARED_BYTES = {"trial": 0, "routine": 8 << 20, "thorough": inf, "whole": inf}
_SEND_TIMEOUT_S = 30


class FileLogServer:
    """Answers each request with one `log_part` frame.

    `on_written` is told of restored bytes, and a replay runs in a block of `extra_room`.
    """

    def __init__(
        self,
        fd: int,
        known: LoggedFiles,
        on_written: Callable[[int], None],
        extra_room: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.fd = fd
        self._wire = Wire(fd)
        self._wire.set_send_timeout(_SEND_TIMEOUT_S)
        self._known = known
        self._on_written = on_written
        self._extra_room, self._room = extra_room, ExitStack()
        self._scan = Scan(known, False, 0)
        self._records: Iterator[bytes] = iter(())
        self._replay: Replay | None = None

    def serve(self) -> bool:
        """Answer the requests that have come. Returns False once the service has closed its end."""
        if not self._wire.fill():
            return False
        while frame := self._wire.pop():
            answer: LogPartFrame = {
                "op": "log_part",
                "total_bytes": None,
                "too_deep": None,
                "failure": None,
            }
            data = b""
            try:
                data = self._do(*frame, answer)
            except (OSError, ValueError, LookupError, TypeError) as cause:
                answer["failure"] = getattr(cause, "strerror", None) or str(cause)
            try:
                self._wire.send(answer, data)
            except OSError:
                return False
        return True

    def close(self) -> None:
        """Close the socket, and any directories that a scan holds open."""
        self._records = iter(())
        self._wire.close()

    def _do(self, request: ToFileLog, blob: bytes, answer: LogPartFrame) -> bytes:
        if request["op"] in ("replay", "undo"):
            is_undo = request["op"] == "undo"
            if self._replay is None:
                self._room.enter_context(self._extra_room())
                self._replay = Undo(self._known) if is_undo else Replay(self._known)
            if blob:
                self._replay.feed(blob)
            else:
                self._replay.finish()
                self._replay = None
                self._room.close()
            self._on_written(0 if is_undo else len(blob))
            return b""
        if request["op"] == "scan":
            kind = request["kind"]
            known = self._known.copy() if kind == "trial" else self._known
            self._scan = Scan(known, kind == "whole", _COMPARED_BYTES[kind])
            self._records = self._scan.records()
        part = bytearray()
        deadline = monotonic() + _SLICE_S
        for piece in self._records:
            part += piece
            if len(part) >= _PART_BYTES or monotonic() > deadline:
                break
        else:
            answer["total_bytes"] = self._scan.total_bytes
            if path := self._scan.too_deep:
                answer["too_deep"] = ascii("/".join(path[:2]))
        return bytes(part)
