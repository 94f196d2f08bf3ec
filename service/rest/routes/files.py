"""Routes for a workspace's files. A path is absolute, or starts from the work directory."""

from collections.abc import AsyncIterator
from typing import Annotated
from urllib.parse import parse_qs

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from ...schema.paths import EntryReply, checked_path, relative_path
from ...workspaces.files import WorkspaceFiles
from ...workspaces.workspace import Workspace
from ..bodies import IS_IN_THE_WAY, REFUSALS, json_response, principal_of, service_of

router = APIRouter(prefix="/workspaces/{id}", tags=["files"], responses=REFUSALS)

_BINARY = {"schema": {"type": "string", "format": "binary"}}
_BYTES = {"content": {"application/octet-stream": _BINARY}}
_TAR = {"content": {"application/x-tar": _BINARY}}
_IN_WORK = "/files/{path:path}"
_NO_SNIFFING = {"X-Content-Type-Options": "nosniff"}


@router.get("/files", response_class=Response, responses={200: _BYTES})
async def download(request: Request, id: str, path: str) -> Response:
    """Read a regular file. If it changes while it is being sent, the reply is cut short."""
    return await _download(request, id, _exact(request, "path"))


@router.put("/files", status_code=204, openapi_extra={"requestBody": _BYTES})
async def upload(request: Request, id: str, path: str) -> None:
    """Write a file, whole or not at all. One that is replaced keeps its mode."""
    await _files(request, id).write(_exact(request, "path"), _body(request, id))


@router.delete("/files", status_code=204)
async def remove(request: Request, id: str, path: str, recursive: bool = False) -> None:
    """Remove a file, a link or an empty directory; with `recursive`, any directory."""
    await _files(request, id).remove(_exact(request, "path"), recursive)


@router.get(_IN_WORK, response_class=Response, responses={200: _BYTES})
async def download_from_work_directory(request: Request, id: str, path: str) -> Response:
    """Read a file of the work directory."""
    _find(request, id)
    return await _download(request, id, _in_work_directory(path))


@router.put(_IN_WORK, status_code=204, openapi_extra={"requestBody": _BYTES})
async def upload_to_work_directory(request: Request, id: str, path: str) -> None:
    """Write a file of the work directory."""
    await _files(request, id).write(_in_work_directory(path), _body(request, id))


@router.delete(_IN_WORK, status_code=204)
async def remove_from_work_directory(
    request: Request, id: str, path: str, recursive: bool = False
) -> None:
    """Remove a file or a directory of the work directory."""
    await _files(request, id).remove(_in_work_directory(path), recursive)


@router.get("/entries", response_model=list[EntryReply])
async def list_entries(
    request: Request, id: str, path: str = "", depth: Annotated[int, Query(ge=1, le=100)] = 1
) -> Response:
    """List a directory to this depth, in order of name. No link within it is followed."""
    return json_response(await _files(request, id).entries(_exact(request, "path"), depth))


@router.get("/stat", response_model=EntryReply)
async def stat(request: Request, id: str, path: str = "", follow_links: bool = True) -> Response:
    """Describe what is at a path."""
    return json_response(await _files(request, id).stat(_exact(request, "path"), follow_links))


@router.post("/directories", status_code=201, response_class=Response, responses={204: {}})
async def make_directory(request: Request, id: str, path: str) -> Response:
    """Make a directory and those above it. The status is 204 if it was there already."""
    is_new = await _files(request, id).make_directory(_exact(request, "path"))
    return Response(status_code=201 if is_new else 204)


@router.post("/rename", status_code=204)
async def rename(request: Request, id: str, path: str, to: str) -> None:
    """Move a file or a directory, in place of any file at `to`."""
    await _files(request, id).rename(_exact(request, "path"), _exact(request, "to"))


@router.get("/archive", response_class=Response, responses={200: _TAR})
async def download_archive(request: Request, id: str, path: str = "") -> Response:
    """Read what is in a directory, as a tar stream. If a part fails, the reply is cut short."""
    pieces = await _files(request, id).pack(_exact(request, "path"))
    return StreamingResponse(pieces, headers=_NO_SNIFFING, media_type="application/x-tar")


@router.put("/archive", status_code=204, openapi_extra={"requestBody": _TAR})
async def upload_archive(request: Request, id: str, path: str = "") -> None:
    """Add a tar stream, compressed or not, to a directory, whole or not at all."""
    await _files(request, id).unpack(_exact(request, "path"), _body(request, id))


def _find(request: Request, id: str) -> Workspace:
    return service_of(request).workspaces.get(id, principal_of(request))


def _files(request: Request, id: str) -> WorkspaceFiles:
    return WorkspaceFiles(_find(request, id))


def _exact(request: Request, name: str) -> str:
    """Return a parameter with any bytes that are not UTF-8 escaped, as in Python's file names."""
    query = request.scope["query_string"].decode(errors="surrogateescape")
    return parse_qs(query, keep_blank_values=True, errors="surrogateescape").get(name, [""])[-1]


def _body(request: Request, id: str) -> AsyncIterator[bytes]:
    """Return an upload's chunks. If it stalls while another request waits, it is dropped."""
    workspace = _find(request, id)
    request.scope[IS_IN_THE_WAY] = lambda: workspace.users > 1
    return request.stream()


async def _download(request: Request, id: str, path: str) -> Response:
    size, pieces = await _files(request, id).read(path)
    headers = {"Content-Length": str(size), **_NO_SNIFFING}
    return StreamingResponse(pieces, headers=headers, media_type="application/octet-stream")


def _in_work_directory(path: str) -> str:
    fix = "Name a file inside the work directory, or use /files?path= for any other."
    return checked_path(path, relative_path, fix)
