"""The routes for a workspace's commands, described without I/O."""

from collections.abc import Callable, Mapping
from typing import Any

import httpx

from ..bodies import encode
from ..results import Result
from .calls import JSON_BODY, Call, Json, no_content, segment, workspace_path
from .websocket import StreamedRun


class StreamedCommand(StreamedRun):
    """A command over a WebSocket. `fields` are those that start one, or the `id` of one."""

    def __init__(
        self,
        http: httpx.Client | httpx.AsyncClient,
        fields: Mapping[str, Any],
        workspace: str,
        on_start: Callable[[Json], object] | None,
    ) -> None:
        super().__init__(http, {}, None)
        self.path = f"{_commands(workspace)}/stream"
        self.first_frame = encode(fields).decode()
        self.on_start = on_start


def run(id: str, fields: Mapping[str, Any]) -> Call[Result]:
    """Run a command to its end."""
    return Call(
        "POST",
        _commands(id),
        lambda reply: Result.from_reply(reply.json()),
        encode(fields),
        JSON_BODY,
        open_ended=True,
    )


def start(id: str, fields: Mapping[str, Any]) -> Call[Json]:
    """Start a command in the background."""
    body = encode({**fields, "background": True})
    return Call("POST", _commands(id), httpx.Response.json, body, JSON_BODY, open_ended=True)


def listing(id: str) -> Call[list[Json]]:
    """List the commands."""
    return Call("GET", _commands(id), httpx.Response.json)


def describe(id: str, cid: str, wait_s: float = 0) -> Call[Json]:
    """Describe a command, after waiting up to this long for it to end."""
    params = {"wait_s": wait_s}
    return Call("GET", _command(id, cid), httpx.Response.json, params=params, open_ended=True)


def send_input(id: str, cid: str, data: str | bytes, close: bool) -> Call[None]:
    """Add to a command's standard input."""
    body = data.encode(errors="surrogateescape") if isinstance(data, str) else bytes(data)
    address = f"{_command(id, cid)}/stdin"
    return Call("POST", address, no_content, body, params={"close": close}, open_ended=True)


def signal(id: str, cid: str, name: str) -> Call[None]:
    """Send a signal to a command."""
    body = encode({"signal": name})
    return Call("POST", f"{_command(id, cid)}/signal", no_content, body, JSON_BODY)


def resize(id: str, cid: str, rows: int, columns: int) -> Call[None]:
    """Set the size of a command's terminal."""
    body = encode({"rows": rows, "columns": columns})
    return Call("POST", f"{_command(id, cid)}/resize", no_content, body, JSON_BODY)


def kill(id: str, cid: str) -> Call[None]:
    """Kill a command's whole tree."""
    return Call("DELETE", _command(id, cid), no_content)


def _commands(id: str) -> str:
    return f"{workspace_path(id)}/commands"


def _command(id: str, cid: str) -> str:
    return f"{_commands(id)}/{segment(cid)}"
