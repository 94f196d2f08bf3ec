"""Passes a call's output on as the code interpreter's events, in batches of whole lines."""

import asyncio
import codecs
import time
from contextlib import suppress

from ....sandboxes.protocol import Controls
from ...execution.caller import Caller
from ...schema.replies import ExecuteReply
from ...workspaces.command_output import STREAMS
from ..bodies import to_json
from .wire import Write

# Callers such as smolagents put a line end between events, so a `print` must not be cut in two.
_BATCH_S = 0.1
_UNFINISHED_LINE_S = 1
_BACKLOG = 1 << 18  # with this much unsent, the call is held up


class EventRelay(Caller):
    """The caller of one `run_code`."""

    streams = True

    def __init__(self, write: Write) -> None:
        self._write = write
        self._controls: Controls | None = None
        self._unsent = {name: bytearray() for name in STREAMS}
        # When each stream's unfinished last line began.
        self._line_began: dict[str, float] = dict.fromkeys(STREAMS, 0.0)
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {name: decoder("replace") for name in STREAMS}
        self._is_urgent = asyncio.Event()

    def started(self, controls: Controls) -> None:
        self._controls = controls

    def output(self, stream: str, data: bytes) -> None:
        unsent = self._unsent[stream]
        if not unsent or b"\n" in data:
            self._line_began[stream] = time.monotonic()
        unsent += data
        if len(unsent) > _BACKLOG:
            self._is_urgent.set()
            if self._controls:
                self._controls.pause()

    async def follow(self, call: asyncio.Task[ExecuteReply]) -> ExecuteReply:
        """Write the call's output until it ends, and return its reply."""
        call.add_done_callback(lambda _: self._is_urgent.set())
        has_ended = False
        while not has_ended:
            with suppress(TimeoutError):
                async with asyncio.timeout(_BATCH_S):
                    await self._is_urgent.wait()
            was_held_up, has_ended = self._is_urgent.is_set(), call.done()
            self._is_urgent.clear()
            if events := b"".join(self._take(stream, has_ended) for stream in STREAMS):
                await self._write(events)
            if was_held_up and self._controls and not call.done():
                self._controls.resume()
        return call.result()

    def _take(self, stream: str, has_ended: bool) -> bytes:
        """Return the event for what is due of one stream, or nothing."""
        unsent = self._unsent[stream]
        size = unsent.rfind(b"\n") + 1
        has_waited = time.monotonic() - self._line_began[stream] > _UNFINISHED_LINE_S
        if has_ended or has_waited or len(unsent) - size > _BACKLOG // 2:
            size = len(unsent)
        text = self._decoders[stream].decode(bytes(unsent[:size]), final=has_ended)
        del unsent[:size]
        return output_event(stream, text) if text else b""


def output_event(stream: str, text: str) -> bytes:
    """Return the event for some output."""
    return event(stream, text=text, timestamp=time.time_ns())


def event(type: str, **fields: object) -> bytes:
    """Return one event, which is a line of JSON."""
    return f"{to_json({'type': type, **fields})}\n".encode()
