"""A sandbox's files: reading and writing at /files, and the methods of the Filesystem service."""

import posixpath
import stat
from typing import Any

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from ...schema.paths import EntryReply
from ...schema.refusals import Refusal
from ...workspaces.files import WorkspaceFiles
from ..bodies import IS_IN_THE_WAY, json_response, read_message
from .access import sandbox_of
from .messages import PathOrder
from .sandboxes import HOME
from .uploads import uploaded_files

_TYPES = {
    "file": ("FILE_TYPE_FILE", stat.S_IFREG),
    "directory": ("FILE_TYPE_DIRECTORY", stat.S_IFDIR),
    "symlink": ("FILE_TYPE_SYMLINK", stat.S_IFLNK),
    "other": ("FILE_TYPE_FILE", 0),
}


def absolute_path(path: str) -> str:
    """Return a path in a sandbox, where one that is relative or has `~` starts from its home."""
    if path == "~" or path.startswith("~/"):
        path = path[1:].lstrip("/")
    return posixpath.join(HOME, path) if path else HOME


async def download(request: Request) -> Response:
    """Read a file."""
    size, pieces = await _files(request).read(absolute_path(request.query_params.get("path", "")))
    headers = {"Content-Length": str(size), "X-Content-Type-Options": "nosniff"}
    return StreamingResponse(pieces, headers=headers, media_type="application/octet-stream")


async def upload(request: Request) -> Response:
    """Write files, each whole or not at all, and make the directories above them."""
    workspace = sandbox_of(request).workspace
    request.scope[IS_IN_THE_WAY] = lambda: workspace.users > 1
    written = []
    async for given, chunks in uploaded_files(request):
        path = absolute_path(given)
        await _files(request).write(path, chunks)
        written.append({"name": posixpath.basename(path), "path": path, "type": "file"})
    return json_response(written)


async def describe(request: Request) -> Response:
    """Describe what is at a path. A link is not followed."""
    return await _entry_at(request, absolute_path((await _order(request)).path))


async def list_directory(request: Request) -> Response:
    """List a directory to a depth."""
    order = await _order(request)
    entries = await _files(request).entries(absolute_path(order.path), order.depth or 1)
    return json_response({"entries": [_entry(each) for each in entries]})


async def make_directory(request: Request) -> Response:
    """Make a directory and those above it."""
    path = absolute_path((await _order(request)).path)
    try:
        is_new = await _files(request).make_directory(path)
    except Refusal as refusal:
        if refusal.extra.get("errno") != "EEXIST":
            raise
        detail = f"{path!r} already exists, and is not a directory."
        raise Refusal(refusal.code, detail, refusal.fix) from None
    if not is_new:
        return json_response({"code": "already_exists", "message": f"{path!r} exists."}, 409)
    return await _entry_at(request, path)


async def move(request: Request) -> Response:
    """Move a file or a directory, and make the directories above its new place."""
    order = await _order(request)
    source, destination = _named(order.source), _named(order.destination)
    await _files(request).rename(source, destination)
    return await _entry_at(request, destination)


async def remove(request: Request) -> Response:
    """Remove what is at a path, if anything is, with all that it holds."""
    path = _named((await _order(request)).path)
    try:
        await _files(request).remove(path, recursive=True)
    except Refusal as refusal:
        if refusal.code != "no_such_file":
            raise
    return json_response({})


def _named(path: str) -> str:
    """Return the absolute path of what is to be moved or removed. An empty one is not the home."""
    if not path:
        raise Refusal("invalid_path", "The path is empty.", "Name a file or a directory.")
    return absolute_path(path)


def _files(request: Request) -> WorkspaceFiles:
    return WorkspaceFiles(sandbox_of(request).workspace)


async def _order(request: Request) -> PathOrder:
    return await read_message(request, PathOrder)


async def _entry_at(request: Request, path: str) -> Response:
    return json_response({"entry": _entry(await _files(request).stat(path, follow_links=False))})


def _entry(entry: EntryReply) -> dict[str, Any]:
    kind, type_bits = _TYPES[entry["type"]]
    return {
        "name": readable(posixpath.basename(entry["path"])),
        "path": readable(entry["path"]),
        "type": kind,
        "size": str(entry["size"]),
        "mode": entry["mode"],
        "permissions": stat.filemode(type_bits | entry["mode"]),
        "owner": "user",
        "group": "user",
        "modifiedTime": entry["modified"],
        "symlinkTarget": readable(entry["target"]) if "target" in entry else None,
    }


def readable(name: str) -> str:
    """Replace the bytes of a name that are not UTF-8, for which the SDK would refuse a listing."""
    return name.encode(errors="surrogateescape").decode(errors="replace")


_METHODS = {
    "Stat": describe,
    "ListDir": list_directory,
    "MakeDir": make_directory,
    "Move": move,
    "Remove": remove,
}
ROUTES = [
    Route("/e2b/files", download),
    Route("/e2b/files", upload, methods=["POST"]),
    *(
        Route(f"/e2b/filesystem.Filesystem/{name}", endpoint, methods=["POST"])
        for name, endpoint in _METHODS.items()
    ),
]
