"""uvicorn's HTTP and WebSocket connections, with bounds on what a caller can make them hold.

These act before authentication, and below the routes. uvicorn has no setting for any of them.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Any, NamedTuple, cast

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol
from uvicorn.protocols.utils import ClientDisconnected
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import CloseCode, Frame
from websockets.protocol import State

from ..access.buffers import UNCOUNTED_BYTES, Buffers, Holding
from ..schema.refusals import Refusal
from .bodies import HOLDING, IS_IN_THE_WAY, refusal_response
from .fragments import Fragmenter

log = logging.getLogger(__name__)

_LONGEST_HEAD = 64 << 10
_MOST_PIPELINED = 100
_PROGRESS_BYTES = 16 << 10  # less than this does not count, or a trickle would never be dropped
_HEAVY_BYTES = 8 << 20
_FRAGMENT = 1 << 20  # characters

# How long a caller may make no progress: as a rule, and in the cases below.
_STALLED_S = 60
# A caller may take its time over each line of a batch, and TCP shows that progress only in lumps.
_SLOW_READER_S = 600
_IN_THE_WAY_S = 5  # while it holds a workspace or memory that another request is waiting for
_STOPPING_S = 3  # while the service is shutting down
# A failed WebSocket is closed once its caller has sent nothing for this long.
_QUIET_S = 0.5


class _Awaited(Enum):
    """What the service is waiting for a caller to do."""

    SEND = auto()
    READ = auto()


class _Wait(NamedTuple):
    """A connection's wait for its caller. An equal one later means that nothing has happened."""

    awaited: _Awaited
    progress: tuple[int, int]


class _Lingering:
    """A transport whose `close` only ends our side, while the caller is still sending.

    Closing with data unread would reset the connection, and the caller would miss the refusal.
    """

    def __init__(self, transport: asyncio.Transport, is_sending: Callable[[], bool]) -> None:
        self._transport = transport
        self._is_sending = is_sending

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def close(self) -> None:
        if self._is_sending() and not self._transport.is_closing():
            self._transport.write_eof()
        else:
            self._transport.close()


class HttpConnection(HttpToolsProtocol):
    """An HTTP connection on which the size of each request's head is bounded."""

    _head_bytes = 0  # since a head or a piece of a body last ended, so trailers count too
    _body_bytes = 0
    _requests = 0
    _drains = 0
    _refusal: Refusal | None = None

    def data_received(self, data: bytes) -> None:
        if self._refusal:
            return
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > _LONGEST_HEAD and not self._refusal:
            self._refusal = self._head_too_large()
            self._send_refusal(self._refusal)

    def on_headers_complete(self) -> None:
        if self._head_bytes > _LONGEST_HEAD:  # which may be only the body that came with it
            size = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
            if size > _LONGEST_HEAD:
                self._refusal = self._head_too_large()
                raise self._refusal
        if len(self.pipeline) >= _MOST_PIPELINED:
            raise ConnectionError("too many pipelined requests")
        self._head_bytes = 0
        self._requests += 1
        super().on_headers_complete()
        if (cycle := self.cycle) and not cycle.keep_alive:
            cycle.transport = cast(Any, _Lingering(self.transport, self._is_body_unread))

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._body_bytes += len(body)
        super().on_body(body)

    def resume_writing(self) -> None:
        self._drains += 1
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        """Answer a request at which the parser stopped, with the reason if it was ours."""
        if self._refusal:
            self._send_refusal(self._refusal)
        else:
            super().send_400_response(msg)

    def wait(self) -> _Wait | None:
        """Return what the connection is waiting for from its caller, if anything."""
        if unsent := self.transport.get_write_buffer_size():
            return _Wait(_Awaited.READ, (self._drains, unsent))
        cycle = self.cycle
        if cycle is None or cycle.response_complete or self._refusal:
            is_waiting = self.timeout_keep_alive_task is None  # or uvicorn is timing it
        else:
            is_held_back = self.flow.read_paused or cycle.waiting_for_100_continue
            is_waiting = cycle.more_body and not is_held_back
        progress = (self._requests, self._body_bytes // _PROGRESS_BYTES)
        return _Wait(_Awaited.SEND, progress) if is_waiting else None

    def held_bytes(self) -> int:
        """Return what the request under way is charged for."""
        holding = self.cycle and cast(Any, self.cycle.scope).get(HOLDING)
        return holding.size if holding else 0

    def is_in_the_way(self) -> bool:
        """Return whether the route has something that another request is waiting for."""
        check = self.cycle and cast(Any, self.cycle.scope).get(IS_IN_THE_WAY)
        return bool(check and not self.cycle.response_complete and check())

    def _is_body_unread(self) -> bool:
        return self.cycle.more_body

    def _head_too_large(self) -> Refusal:
        detail = f"The request's URL and headers have more than {_LONGEST_HEAD} bytes."
        is_url = len(getattr(self, "url", b"")) > _LONGEST_HEAD // 2
        code = "url_too_long" if is_url else "headers_too_large"
        return Refusal(code, detail, "Send what is large in the body of a POST.")

    def _send_refusal(self, refusal: Refusal) -> None:
        """Answer and end our side. What the caller still sends is dropped."""
        if self.cycle and not self.cycle.response_complete:  # a reply may be half sent
            return self.transport.abort()
        response = refusal_response(refusal)
        headers = [*response.raw_headers, (b"connection", b"close")]
        head = b"".join(b"%s: %s\r\n" % header for header in headers)
        self.transport.write(b"%s%s\r\n%s" % (STATUS_LINE[refusal.status], head, response.body))
        self.transport.write_eof()
        self.headers = []


class WebSocketConnection(WebSocketsSansIOProtocol):
    """A WebSocket whose frames count in the budget, and which shutdown leaves open for its run."""

    _unfinished_bytes = 0  # of the message that is arriving
    _leaving_size = 0  # of the message that is being sent in fragments
    _drains = 0
    _closing: asyncio.TimerHandle | None = None  # set once the connection has failed

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._buffers: Buffers = cast(Any, self.config.app).state.service.buffers
        self._holding = Holding()
        self._fragmenter = Fragmenter()

    def data_received(self, data: bytes) -> None:
        if self._closing:
            return self._close_when_quiet()
        self._unfinished_bytes += len(data)
        if self._unfinished_bytes > UNCOUNTED_BYTES:
            if not self._buffers.has_room(self._holding, len(data)):
                self.conn.fail(CloseCode.TRY_AGAIN_LATER, "too many large requests at once")
                return self.handle_parser_exception()
            self._buffers.charge(self._holding, len(data))
        super().data_received(self._fragmenter.feed(data) if self.handshake_initiated else data)

    async def send(self, message: Any) -> None:
        """Send a long text in fragments, so that other requests are served in between."""
        text = message.get("text") or ""
        if len(text) <= _FRAGMENT:
            return await super().send(message)
        self._leaving_size = len(text)
        try:
            for start in range(0, len(text), _FRAGMENT):
                await self.writable.wait()
                if self.disconnected or self.close_sent or self.conn.state is not State.OPEN:
                    raise ClientDisconnected
                send_fragment = self.conn.send_continuation if start else self.conn.send_text
                end = start + _FRAGMENT
                send_fragment(text[start:end].encode(), fin=end >= len(text))
                self.transport.write(b"".join(self.conn.data_to_send()))
                await asyncio.sleep(0)
        finally:
            self._leaving_size = 0

    def handle_text(self, event: Frame) -> None:
        """Pass text on as bytes, so that a large frame is not decoded on the event loop."""
        self.handle_bytes(event)

    def send_receive_event_to_app(self) -> None:
        self._end_message()
        super().send_receive_event_to_app()

    def handle_parser_exception(self) -> None:
        """Send the close frame, and drop the rest of the message so that the caller reads it."""
        self._end_message()
        self.frames = []
        self.queue.put_nowait({"type": "websocket.disconnect", "code": CloseCode.ABNORMAL_CLOSURE})
        self.transport.write(b"".join(self.conn.data_to_send()))
        self.close_sent = True
        self._close_when_quiet()

    def resume_writing(self) -> None:
        self._drains += 1
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_message()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        if not self.handshake_complete:
            super().shutdown()

    def wait(self) -> _Wait | None:
        """Return what the connection is waiting for from its caller, if anything."""
        if unsent := self.transport.get_write_buffer_size():
            return _Wait(_Awaited.READ, (self._drains, unsent))
        if self._closing or (self._holding.size and not self.read_paused):
            return _Wait(_Awaited.SEND, (0, self._unfinished_bytes // _PROGRESS_BYTES))
        return None

    def held_bytes(self) -> int:
        """Return the size of the message that is arriving and of what is unsent."""
        return self._holding.size + self._leaving_size + self.transport.get_write_buffer_size()

    def is_in_the_way(self) -> bool:
        return False

    def _close_when_quiet(self) -> None:
        if self._closing:
            self._closing.cancel()
        self._closing = self.loop.call_later(_QUIET_S, self.transport.close)

    def _end_message(self) -> None:
        self._unfinished_bytes = 0
        if self._holding.size:
            self._buffers.release(self._holding)


Connection = HttpConnection | WebSocketConnection


class StallWatch:
    """Drops the connections whose callers have stopped sending a request or reading a reply."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._since: dict[tuple[Connection, _Wait], float] = {}

    def look(self, connections: Iterable[Connection], now: float, is_stopping: bool) -> None:
        """Note each connection's wait, and abort those that have lasted too long."""
        waits = [(each, wait) for each in connections if (wait := each.wait())]
        self._since = {key: self._since.get(key, now) for key in waits}
        for (connection, wait), since in self._since.items():
            patience_s = _STOPPING_S if is_stopping else self._patience_s(connection, wait)
            if now - since >= patience_s:
                what = wait.awaited.name.lower()
                log.debug(
                    "dropped %s, which did not %s for %d s", connection.client, what, patience_s
                )
                connection.transport.abort()

    def _patience_s(self, connection: Connection, wait: _Wait) -> int:
        is_heavy = connection.held_bytes() > _HEAVY_BYTES
        if connection.is_in_the_way() or (is_heavy and self._buffers.is_short):
            return _IN_THE_WAY_S
        return _STALLED_S if is_heavy or wait.awaited is _Awaited.SEND else _SLOW_READER_S
