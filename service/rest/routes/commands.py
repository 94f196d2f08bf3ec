"""Routes for a workspace's commands: programs that run on its files, beside its Python calls."""

import asyncio
import codecs
from contextlib import AsyncExitStack, suppress
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response, WebSocket, WebSocketDisconnect
from starlette.requests import HTTPConnection

from ...schema.commands import (
    AttachFrame,
    CommandReply,
    CommandRequest,
    InputFrame,
    SignalRequest,
    TerminalSize,
    read_opening_frame,
    read_steering_frame,
)
from ...schema.refusals import refusal_for
from ...schema.replies import ExecuteReply, bulk_of, output_frame
from ...workspaces.command import CommandTable, WorkspaceCommand
from ...workspaces.command_output import STREAMS, Follower
from ..bodies import (
    REFUSALS,
    json_response,
    principal_of,
    read_body,
    read_message,
    service_of,
    takes,
    to_json,
    unless_hung_up,
)
from ..large_replies import run_response
from ..websocket_frames import receive_first_frame, receive_frame

router = APIRouter(prefix="/workspaces/{id}/commands", tags=["commands"], responses=REFUSALS)

_BYTES = {
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
}
# Input that a stream may send ahead of what its command has taken.
_MOST_WAITING_FRAMES = 8


@router.post("", response_model=ExecuteReply | CommandReply, openapi_extra=takes(CommandRequest))
async def run_command(request: Request, id: str) -> Response:
    """Run a command, and reply as `/execute` does. With `background`, reply once it has started."""
    message = await read_message(request, CommandRequest)
    runner, principal = service_of(request).commands, principal_of(request)
    if message.background:
        command = await unless_hung_up(request, runner.start(id, message, principal))
        return json_response(command.describe())
    reply = await unless_hung_up(request, runner.run(id, message, principal))
    return run_response(request, reply, bulk_of(reply))


@router.get("", response_model=list[CommandReply])
async def list_commands(request: Request, id: str) -> Response:
    """List the commands that are running, and the latest background ones, oldest first."""
    return json_response([each.describe() for each in _table(request, id).all()])


@router.get("/{cid}", response_model=CommandReply)
async def get_command(
    request: Request, id: str, cid: str, wait_s: Annotated[float, Query(ge=0, le=3600)] = 0
) -> Response:
    """Describe a command, with its output so far. With `wait_s`, first wait for it to end."""
    command = _table(request, id).get(cid)
    if wait_s:
        await unless_hung_up(request, command.wait(wait_s))
    return run_response(request, command.describe(with_output=True), command.output.size)


@router.delete("/{cid}", status_code=204)
async def kill_command(request: Request, id: str, cid: str) -> None:
    """Kill a command and all that it started. A background one's result can still be read."""
    await _table(request, id).get(cid).kill()


@router.post("/{cid}/stdin", status_code=204, openapi_extra={"requestBody": _BYTES})
async def send_input(request: Request, id: str, cid: str, close: bool = False) -> None:
    """Add the body to a command's standard input, and with `close`, end that."""
    command = _table(request, id).get(cid)
    await unless_hung_up(request, command.write(await read_body(request), close))


@router.post("/{cid}/signal", status_code=204, openapi_extra=takes(SignalRequest))
async def send_signal(request: Request, id: str, cid: str) -> None:
    """Send a signal to a command's process group."""
    command = _table(request, id).get(cid)
    command.signal((await read_message(request, SignalRequest)).signal)


@router.post("/{cid}/resize", status_code=204, openapi_extra=takes(TerminalSize))
async def resize_terminal(request: Request, id: str, cid: str) -> None:
    """Set the size of a command's terminal."""
    command = _table(request, id).get(cid)
    command.resize(await read_message(request, TerminalSize))


@router.websocket("/stream")
async def stream_command(socket: WebSocket, id: str) -> None:
    """Start a command or attach to one, send its output as it comes, and take input and signals."""
    await socket.accept()
    with suppress(WebSocketDisconnect):
        try:
            last = await _CommandStream(socket, id).serve()
        except WebSocketDisconnect:
            raise
        except Exception as error:
            last = {"status": "refused", "problem": refusal_for(error, "a stream").problem()}
        with suppress(RuntimeError, OSError):  # the caller has gone
            await socket.send_text(to_json({"type": "result", **last}))
            await socket.close()


class _CommandStream:
    """One WebSocket that follows a command."""

    def __init__(self, socket: WebSocket, workspace: str) -> None:
        self._socket, self._workspace = socket, workspace
        self._service = service_of(socket)
        self._input: asyncio.Queue[bytes | None] = asyncio.Queue(_MOST_WAITING_FRAMES)

    async def serve(self) -> dict[str, Any]:
        """Follow the command that the first frame names or describes, and return its result."""
        frame = await receive_first_frame(self._socket, "Send a command, or the `id` of one.")
        opening = await self._service.parser.parse(read_opening_frame, frame)
        async with AsyncExitStack() as stack:
            if isinstance(opening, AttachFrame):
                command = _table(self._socket, self._workspace).get(opening.id)
            else:
                principal = principal_of(self._socket)
                running = self._service.commands.running(self._workspace, opening, principal)
                command = await stack.enter_async_context(running)
            follower = stack.enter_context(command.following())
            work = (
                self._send_output(command, follower),
                self._obey_frames(command),
                self._write_input(command),
            )
            tasks = [asyncio.create_task(each) for each in work]
            for task in tasks:
                stack.callback(task.cancel)
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
            return dict(command.reply())

    async def _send_output(self, command: WorkspaceCommand, follower: Follower) -> None:
        """Send `start`, and then the output until the command has ended."""
        decoders = {
            name: codecs.getincrementaldecoder("utf-8")("surrogateescape") for name in STREAMS
        }
        await self._send({"type": "start", "id": command.id, "pid": command.pid})
        while piece := await follower.next():
            stream, data = piece
            await self._send_text(stream, decoders[stream].decode(data))
        for stream, decoder in decoders.items():
            await self._send_text(stream, decoder.decode(b"", final=True))

    async def _obey_frames(self, command: WorkspaceCommand) -> None:
        """Obey the caller's frames. A bad one ends the stream, as a hang-up does."""
        while True:
            frame = await receive_frame(self._socket)
            order = await self._service.parser.parse(read_steering_frame, frame)
            if not command.is_running:  # its result is on the way
                continue
            match order:
                case InputFrame():
                    await self._input.put(order.content)
                case SignalRequest():
                    command.signal(order.signal)
                case TerminalSize():
                    command.resize(order)
                case "close_stdin":
                    await self._input.put(None)
                case _:
                    command.cancel()

    async def _write_input(self, command: WorkspaceCommand) -> None:
        """Write the caller's input. It has its own task, so that no signal waits for it."""
        while True:
            data = await self._input.get()
            if command.is_running:
                await command.write(data or b"", then_close=data is None)

    async def _send_text(self, stream: str, text: str) -> None:
        if text:
            await self._send(output_frame(stream, text))

    async def _send(self, frame: dict[str, Any]) -> None:
        try:
            await self._socket.send_text(to_json(frame))
        except (RuntimeError, OSError):
            raise WebSocketDisconnect from None


def _table(connection: HTTPConnection, id: str) -> CommandTable:
    return service_of(connection).workspaces.get(id, principal_of(connection)).commands
