"""Watching a directory, by comparing its listings. What is undone between two is not seen."""

import asyncio
import secrets
from weakref import WeakKeyDictionary

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...schema.paths import guest_path
from ...schema.refusals import Refusal
from ...workspaces.files import WorkspaceFiles
from ...workspaces.workspace import Workspace
from ..bodies import json_response, read_message
from .access import sandbox_of
from .files import absolute_path, readable
from .messages import WatchOrder
from .wire import CONNECT_STREAM, StreamedReply, Write, envelope, last_envelope, only_message

_INTERVAL_S = 0.25
_DEEPEST = 100
# The service holds each watcher's last listing.
_MOST_WATCHERS = 8
_MOST_ENTRIES = 10_000
_MOST_NAME_CHARACTERS = 1 << 20


class _Watcher:
    """One watched directory, with what was in it when it was last listed."""

    def __init__(self, order: WatchOrder) -> None:
        self._path = absolute_path(order.path)
        self._depth = _DEEPEST if order.recursive else 1
        self._seen: dict[str, tuple[object, int]] = {}  # each name's content mark and mode

    async def changes(self, workspace: Workspace) -> list[dict[str, str]]:
        """Return the events since this was last called."""
        entries = await WorkspaceFiles(workspace).entries(self._path, self._depth)
        size = sum(len(each["path"]) for each in entries)
        if len(entries) > _MOST_ENTRIES or size > _MOST_NAME_CHARACTERS:
            detail = f"The directory has over {_MOST_ENTRIES} entries, or 1 MiB of paths."
            raise Refusal("result_too_large", detail, "Watch a smaller one.")
        prefix = guest_path(self._path).rstrip("/") + "/"
        before, self._seen = self._seen, {}
        events: list[tuple[str, str]] = []
        for entry in entries:
            name, is_file = entry["path"].removeprefix(prefix), entry["type"] == "file"
            content = (entry["size"], entry["modified"]) if is_file else entry["type"]
            self._seen[name] = content, entry["mode"]
            if name not in before:
                events.append((name, "CREATE"))
                if is_file and entry["size"]:
                    events.append((name, "WRITE"))
                continue
            if content != before[name][0]:
                events.append((name, "WRITE"))
            if entry["mode"] != before[name][1]:
                events.append((name, "CHMOD"))
        events += [(name, "REMOVE") for name in before if name not in self._seen]
        return [{"name": readable(name), "type": f"EVENT_TYPE_{kind}"} for name, kind in events]


_WATCHERS: WeakKeyDictionary[Workspace, dict[str, _Watcher]] = WeakKeyDictionary()


async def create_watcher(request: Request) -> Response:
    """Begin to watch a directory, for a caller who will ask for the events."""
    order = await read_message(request, WatchOrder)
    return json_response({"watcherId": await _add(sandbox_of(request).workspace, order)})


async def get_events(request: Request) -> Response:
    """Return a watcher's new events."""
    workspace, id = sandbox_of(request).workspace, await _watcher_id(request)
    return json_response({"events": await _WATCHERS[workspace][id].changes(workspace)})


async def remove_watcher(request: Request) -> Response:
    """Stop watching."""
    id = await _watcher_id(request)
    del _WATCHERS[sandbox_of(request).workspace][id]
    return json_response({})


async def watch(request: Request) -> Response:
    """Stream a directory's events, until the caller hangs up or the sandbox is paused."""
    order, sandbox = await only_message(request, WatchOrder), sandbox_of(request)
    workspace = sandbox.workspace

    async def produce(write: Write) -> None:
        id = await _add(workspace, order)
        watcher = _WATCHERS[workspace][id]
        try:
            await write(envelope({"start": {}}))
            while not sandbox.note["is_paused"]:
                for event in await watcher.changes(workspace):
                    await write(envelope({"filesystem": event}))
                await asyncio.sleep(_INTERVAL_S)
            await write(envelope({}, is_last=True))
        finally:
            _WATCHERS[workspace].pop(id, None)

    return StreamedReply(request, CONNECT_STREAM, produce, last_envelope)


async def _add(workspace: Workspace, order: WatchOrder) -> str:
    watcher = _Watcher(order)
    await watcher.changes(workspace)
    for each in [each for each in _WATCHERS if each.ended]:  # the service remembers thousands
        _WATCHERS[each].clear()
    watchers = _WATCHERS.setdefault(workspace, {})
    if len(watchers) >= _MOST_WATCHERS:
        detail = f"The sandbox has {_MOST_WATCHERS} watchers, which is the limit."
        raise Refusal("invalid_request", detail, "Stop one.")
    watchers[id := secrets.token_hex(8)] = watcher
    return id


async def _watcher_id(request: Request) -> str:
    id = (await read_message(request, WatchOrder)).watcher_id
    if id not in _WATCHERS.get(sandbox_of(request).workspace, {}):
        detail = f"The sandbox has no watcher {id[:100]!r}. None outlasts the service."
        raise Refusal("invalid_request", detail, "Watch the directory again.")
    return id


_METHODS = {
    "CreateWatcher": create_watcher,
    "GetWatcherEvents": get_events,
    "RemoveWatcher": remove_watcher,
    "WatchDir": watch,
}
ROUTES = [
    Route(f"/e2b/filesystem.Filesystem/{name}", endpoint, methods=["POST"])
    for name, endpoint in _METHODS.items()
]
