"""The methods of the Process service: a sandbox's commands and terminals."""

import asyncio
import signal
from base64 import b64encode
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...schema.commands import LONGEST_COMMAND_S, CommandRequest, SignalRequest, TerminalSize
from ...schema.reading import read_json, validate
from ...schema.refusals import Refusal
from ...schema.replies import ExecuteReply
from ...workspaces.command import WorkspaceCommand
from ..bodies import json_response, principal_of, read_message, service_of, unless_hung_up
from .access import sandbox_of
from .files import absolute_path
from .messages import InputEvent, ProcessOrder, StartOrder
from .sandboxes import HOME, E2bSandbox
from .wire import (
    CONNECT_STREAM,
    StreamedReply,
    Write,
    envelope,
    last_envelope,
    malformed,
    only_message,
    read_envelopes,
)

_KEEPALIVE_S = 50
# What each command was started with, for listings.
_ORDERS: WeakKeyDictionary[WorkspaceCommand, StartOrder] = WeakKeyDictionary()


async def start(request: Request) -> Response:
    """Start a command, and stream its events. It goes on if the caller hangs up."""
    order, sandbox = await only_message(request, StartOrder), sandbox_of(request)
    process = order.process
    fields = {
        "command": [process.cmd, *process.args],
        "cwd": absolute_path(process.cwd or ""),
        # The same directory as the interpreter's HOME, whose change would cost it its warm imports.
        "env": {"HOME": sandbox.workspace.terms.env.get("HOME", HOME)} | process.envs,
        "background": True,
        "open_stdin": order.stdin or bool(order.pty),
        "pty": order.pty.as_terminal() if order.pty else False,
        "labels": sandbox.note["metadata"],
    }
    wanted, principal = validate(fields, CommandRequest), principal_of(request)
    # The SDK always sends a timeout, so one that is over a limit is lowered and not refused.
    longest_s = min(principal.max_timeout_s or LONGEST_COMMAND_S, LONGEST_COMMAND_S)
    wanted = wanted.model_copy(update={"timeout_s": min(_timeout_s(request), longest_s)})

    async def produce(write: Write) -> None:
        try:
            command = await service_of(request).commands.start(sandbox.id, wanted, principal)
        except Refusal as refusal:
            if refusal.code != "no_such_file":
                raise
            detail = f"The cwd {wanted.cwd[:1000]!r} does not exist."
            raise Refusal("invalid_path", detail, "Make it first.") from None
        _ORDERS[command] = order
        await _send_events(sandbox, command, write)

    return StreamedReply(request, CONNECT_STREAM, produce, last_envelope)


async def connect(request: Request) -> Response:
    """Stream the events of a running command, beginning with the output that is kept."""
    command = _running(request, await only_message(request, ProcessOrder))
    produce = partial(_send_events, sandbox_of(request), command)
    return StreamedReply(request, CONNECT_STREAM, produce, last_envelope)


async def list_processes(request: Request) -> Response:
    """List the running commands that were started through this API."""
    listed = [
        {"pid": command.pid, "config": order.process.model_dump(), "tag": order.tag}
        for command in sandbox_of(request).workspace.commands.all()
        if command.is_running and (order := _ORDERS.get(command))
    ]
    return json_response({"processes": listed})


async def send_input(request: Request) -> Response:
    """Write to a command's standard input, or its terminal."""
    order = await read_message(request, ProcessOrder)
    await unless_hung_up(request, _running(request, order).write(order.input.content))
    return json_response({})


async def stream_input(request: Request) -> Response:
    """Write each piece of a stream to the command that its first message names."""
    command = None
    async for message in read_envelopes(request):
        event = await service_of(request).parser.parse(read_json, message, InputEvent)
        if event.start:
            command = _running(request, event.start)
        elif command is None:
            raise malformed("The stream does not begin with `start`")
        elif event.data:
            await command.write(event.data.input.content)
    return Response(envelope({}) + envelope({}, is_last=True), media_type=CONNECT_STREAM)


async def close_input(request: Request) -> Response:
    """End a command's standard input."""
    command = _running(request, await read_message(request, ProcessOrder))
    await unless_hung_up(request, command.write(b"", then_close=True))
    return json_response({})


async def send_signal(request: Request) -> Response:
    """Signal a command. SIGKILL ends all that it started, and the reply waits for that."""
    order = await read_message(request, ProcessOrder)
    command = _running(request, order)
    name = validate({"signal": order.signal.removeprefix("SIGNAL_")}, SignalRequest).signal
    if name == "SIGKILL":
        await command.kill()
    else:
        command.signal(name)
    return json_response({})


async def resize(request: Request) -> Response:
    """Set the size of a command's terminal."""
    order = await read_message(request, ProcessOrder)
    _running(request, order).resize(validate(order.pty.as_terminal(), TerminalSize))
    return json_response({})


def _timeout_s(request: Request) -> float:
    given = request.headers.get("connect-timeout-ms", "0")
    if not (given.isascii() and given.isdigit() and len(given) <= 10):
        raise malformed("Connect-Timeout-Ms is not a number of up to 10 digits")
    return int(given) / 1000 or LONGEST_COMMAND_S


def _running(request: Request, order: ProcessOrder) -> WorkspaceCommand:
    for command in sandbox_of(request).workspace.commands.all():
        if command.is_running and command.pid == order.process.pid:
            return command
    detail = f"No command with the pid {order.process.pid} is running."
    raise Refusal("unknown_command", detail, "`commands.list()` lists them.")


async def _send_events(sandbox: E2bSandbox, command: WorkspaceCommand, write: Write) -> None:
    """Write a command's start, its output and its end."""
    with command.following() as follower:
        await write(envelope({"event": {"start": {"pid": command.pid}}}))
        while True:
            try:
                async with asyncio.timeout(_KEEPALIVE_S):
                    piece = await follower.next()
            except TimeoutError:
                await write(envelope({"event": {"keepalive": {}}}))
                continue
            if piece is None:
                break
            stream = "pty" if command.has_terminal else piece[0]
            await write(envelope({"event": {"data": {stream: b64encode(piece[1]).decode()}}}))
    reply = command.reply()
    if reply["status"] == "killed" and sandbox.workspace.ending:
        raise sandbox.workspace.gone()
    if reply["status"] == "timeout":
        message = f"The command was killed after {command.limits.timeout_s:g} s"
        error = {"code": "deadline_exceeded", "message": message}
        return await write(envelope({"error": error}, is_last=True))
    await write(envelope({"event": {"end": _end_event(reply)}}) + envelope({}, is_last=True))


def _end_event(reply: ExecuteReply) -> dict[str, Any]:
    """Return how a command ended. As at E2B, the exit code is -1 if it did not exit by itself."""
    code = reply["exit_code"]
    has_exited = code is not None and code >= 0
    status = f"exit status {code}" if has_exited else f"signal: {-(code or -signal.SIGKILL)}"
    event = {"exitCode": code if has_exited else -1, "exited": has_exited, "status": status}
    if code != 0:
        event["error"] = reply["error"]["message"] if reply["error"] else status
    return event


_METHODS = {
    "Start": start,
    "Connect": connect,
    "List": list_processes,
    "SendInput": send_input,
    "StreamInput": stream_input,
    "CloseStdin": close_input,
    "SendSignal": send_signal,
    "Update": resize,
}
ROUTES = [
    Route(f"/e2b/process.Process/{name}", endpoint, methods=["POST"])
    for name, endpoint in _METHODS.items()
]
