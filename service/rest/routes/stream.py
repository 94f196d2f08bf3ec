"""`WS /execute/stream`: output as it is written, and calls to the caller's own functions."""

import asyncio
import codecs
from collections import deque
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from ....sandboxes.protocol import Controls, HostError
from ...app import Service
from ...execution.caller import Caller
from ...schema.refusals import Refusal, refusal_for
from ...schema.replies import output_frame
from ...schema.requests import ExecuteRequest
from ...schema.streams import VALID_FRAMES, Returned, read_first_frame, read_later_frame
from ..bodies import hung_up, principal_of, service_of, to_json
from ..large_replies import json_text
from ..websocket_frames import receive_first_frame, receive_frame

router = APIRouter()

# With this much output unsent, the run is made to wait for the caller.
_BACKLOG = 1 << 18


class _StreamCaller(Caller):
    """The caller of one run, at the other end of a WebSocket."""

    streams = True

    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self._callers_functions: dict[str, str] | None = None
        self._controls: Controls | None = None
        self._unsent: deque[str | None] = deque()
        self._unsent_size = 0
        self._has_unsent = asyncio.Event()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._last_id = 0
        self._fault: Refusal | None = None
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {name: decoder("surrogateescape") for name in ("stdout", "stderr")}

    async def serve(self, service: Service) -> None:
        """Run the request, send its result or refusal as the last frame, and close the socket."""
        sending = asyncio.create_task(self._send_all())
        try:
            last = await json_text(self._socket, {"type": "result", **await self._run(service)})
        except Exception as error:
            problem = refusal_for(error, "a stream").problem()
            last = to_json({"type": "result", "status": "refused", "problem": problem})
        except BaseException:
            sending.cancel()
            raise
        for stream in self._decoders:
            self._queue_output(stream, self._decoders[stream].decode(b"", final=True))
        self._queue_text(last)
        self._queue_text(None)
        await sending

    def serves(self, name: str, has_helper: bool) -> bool | None:
        """Return whether the caller's own function is async, or None if it serves no such name."""
        # A caller that has not listed its functions serves every name that is no helper's.
        if self._callers_functions is None:
            return None if has_helper else False
        return self._callers_functions[name] == "async" if name in self._callers_functions else None

    def started(self, controls: Controls) -> None:
        """Tell the caller that the code has started."""
        self._controls = controls
        self._queue({"type": "start"})

    def output(self, stream: str, data: bytes) -> None:
        """Send output on, and pause the run if the caller has fallen behind."""
        self._queue_output(stream, self._decoders[stream].decode(data))
        if self._controls and self._unsent_size > _BACKLOG:
            self._controls.pause()

    async def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Call one of the caller's functions, and return its answer."""
        self._last_id += 1
        id = self._last_id
        self._queue({"type": "call", "id": id, "name": name, "args": args, "kwargs": kwargs})
        answer = self._calls[id] = asyncio.Future()
        try:
            return await answer
        finally:
            del self._calls[id]

    async def _run(self, service: Service) -> dict[str, Any]:
        """Read the first frame, run it while listening for more, and return the reply."""
        try:
            frame = await receive_first_frame(self._socket, "Send the body of /execute first.")
        except WebSocketDisconnect:
            raise hung_up() from None
        options, request = await service.parser.parse(read_first_frame, frame)
        del frame
        if "serves" in options.model_fields_set:
            self._callers_functions = dict(options.serves)
        principal = principal_of(self._socket)
        if options.workspace is None:
            assert isinstance(request, ExecuteRequest)
            work = service.executor.execute(request, principal, self)
        else:
            work = service.workspace_executor.execute(options.workspace, request, principal, self)
        running = asyncio.create_task(work)
        listening = asyncio.create_task(self._listen(running))
        try:
            await asyncio.wait([running])
        finally:
            listening.cancel()
            running.cancel()
        if running.cancelled():
            detail = "The run was cancelled before it started."
            raise self._fault or Refusal("cancelled", detail, "Send it again if it is wanted.")
        reply: dict[str, Any] = dict(running.result())
        if self._fault:
            reply["error"] = {"type": "BadFrame", "message": str(self._fault), "traceback": ""}
        return reply

    async def _listen(self, running: asyncio.Task[Any]) -> None:
        """Take answers until a cancel, a bad frame or a hang-up, and then end the run."""
        parser = service_of(self._socket).parser
        try:
            while returned := await parser.parse(
                read_later_frame, await receive_frame(self._socket)
            ):
                self._take_answer(returned)
        except WebSocketDisconnect:
            self._fault = hung_up()
        except Refusal as fault:
            self._fault = Refusal(fault.code, fault.detail, VALID_FRAMES)
        if self._controls:
            self._controls.cancel()
        else:
            running.cancel()

    def _take_answer(self, returned: Returned) -> None:
        """Hand the value or error in a `return` frame to the call that waits for it."""
        if not 0 < returned.id <= self._last_id:
            raise Refusal("bad_frame", "An answer's id is that of no call.", VALID_FRAMES)
        if (answer := self._calls.get(returned.id)) and not answer.done():
            if returned.error:
                answer.set_exception(HostError(*returned.error))
            else:
                answer.set_result(returned.value)

    def _queue_output(self, stream: str, text: str) -> None:
        if text:
            self._queue(output_frame(stream, text))

    def _queue(self, frame: dict[str, Any]) -> None:
        self._queue_text(to_json(frame))

    def _queue_text(self, text: str | None) -> None:
        """Queue a frame to be sent. None closes the socket."""
        self._unsent.append(text)
        self._unsent_size += len(text or "")
        self._has_unsent.set()

    async def _send_all(self) -> None:
        """Send queued frames until the last, and resume the run whenever none is left."""
        with suppress(WebSocketDisconnect, RuntimeError, OSError):  # the caller has gone
            while await self._has_unsent.wait():
                while self._unsent:
                    if (text := self._unsent.popleft()) is None:
                        return await self._socket.close()
                    await self._socket.send_text(text)
                    self._unsent_size -= len(text)
                self._has_unsent.clear()
                if self._controls:
                    self._controls.resume()


@router.websocket("/execute/stream")
async def stream(socket: WebSocket) -> None:
    """Serve one run over a WebSocket."""
    await socket.accept()
    await _StreamCaller(socket).serve(service_of(socket))
