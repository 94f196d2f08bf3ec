"""Routes for workspaces: children that stay, keeping their variables and files between calls."""

import errno
from collections.abc import AsyncIterator

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from ....sandboxes.workspaces import Declined, Stamp
from ...schema.refusals import Refusal, disk_full
from ...schema.replies import BranchReply, ExecuteReply, WorkspaceReply, bulk_of
from ...schema.requests import BranchRequest, CallRequest, WorkspaceRequest, relative_path
from ...workspaces.workspace import Workspace
from ..bodies import (
    IS_IN_THE_WAY,
    REFUSALS,
    json_response,
    principal_of,
    read_message,
    service_of,
    takes,
    unless_hung_up,
)
from ..large_replies import run_response

router = APIRouter(prefix="/workspaces", tags=["workspaces"], responses=REFUSALS)

_BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
_FILE = "/{id}/files/{path:path}"


@router.post(
    "",
    status_code=201,
    response_model=WorkspaceReply,
    openapi_extra=takes(WorkspaceRequest, may_be_empty=True),
)
async def open_workspace(request: Request) -> Response:
    """Open a workspace. It ends when it has been idle for `idle_timeout_s`, or at `expires_at`."""
    message = await read_message(request, WorkspaceRequest, may_be_empty=True)
    workspace = await service_of(request).workspace_executor.open(message, principal_of(request))
    return json_response(workspace.describe(), 201)


@router.get("", response_model=list[WorkspaceReply])
async def list_workspaces(request: Request) -> Response:
    """List the open workspaces that the caller's token opened. An administrator gets all."""
    workspaces = service_of(request).workspaces.all(principal_of(request))
    return json_response([each.describe() for each in workspaces])


@router.get("/{id}", response_model=WorkspaceReply)
async def get_workspace(request: Request, id: str) -> Response:
    """Describe a workspace. One that has ended gives 410, with when and why."""
    return json_response(_find(request, id).describe())


@router.delete("/{id}", status_code=204)
async def delete_workspace(request: Request, id: str) -> None:
    """End a workspace now, with any call that is running. Its branches live on."""
    service_of(request).workspaces.end(_find(request, id), "it was deleted")


@router.post("/{id}/execute", response_model=ExecuteReply, openapi_extra=takes(CallRequest))
async def call(request: Request, id: str) -> Response:
    """Run code in a workspace, after earlier calls. `state_lost` says if the workspace ended."""
    message = await read_message(request, CallRequest)
    work = service_of(request).workspace_executor.execute(id, message, principal_of(request))
    reply = await unless_hung_up(request, work)
    return run_response(request, reply, bulk_of(reply))


@router.post(
    "/{id}/branch",
    response_model=BranchReply,
    openapi_extra=takes(BranchRequest, may_be_empty=True),
)
async def branch(request: Request, id: str) -> Response:
    """Fork a workspace, memory and files, into `count` independent ones. It goes on too."""
    message = await read_message(request, BranchRequest, may_be_empty=True)
    work = service_of(request).branching.branch(id, message.count, principal_of(request))
    point, branches = await unless_hung_up(request, work)
    return json_response({"snapshot": point, "workspaces": [each.describe() for each in branches]})


@router.get(_FILE, response_class=Response, responses={200: {"content": _BYTES}})
async def download(request: Request, id: str, path: str) -> Response:
    """Read a regular file of the work directory. Links are not followed.

    If the file changes while it is being sent, the reply is cut short.
    """
    workspace = _find(request, id)
    path = _checked_path(path)
    first, stamp = await _read_chunk(workspace, path, 0)

    async def chunks() -> AsyncIterator[bytes]:
        # Each chunk takes its own turn, so that a slow reader does not hold up the workspace.
        yield first[: stamp.size]
        offset = len(first)
        while offset < stamp.size:
            chunk, now = await _read_chunk(workspace, path, offset)
            if now != stamp or not chunk:
                raise Refusal("file_changed", f"{path!r} has changed.", "Ask for it again.")
            yield chunk[: stamp.size - offset]
            offset += len(chunk)

    headers = {"Content-Length": str(stamp.size), "X-Content-Type-Options": "nosniff"}
    return StreamingResponse(chunks(), headers=headers, media_type="application/octet-stream")


@router.put(_FILE, status_code=204, openapi_extra={"requestBody": {"content": _BYTES}})
async def upload(request: Request, id: str, path: str) -> None:
    """Write a file of the work directory, whole or not at all."""
    workspace = _find(request, id)
    path = _checked_path(path)
    async with workspace.turn() as resident:
        workspace.has_changed = True
        request.scope[IS_IN_THE_WAY] = lambda: workspace.users > 1
        try:
            await resident.write(path, request.stream())
        except Declined as declined:
            raise _file_refusal(path, declined) from None


def _find(request: Request, id: str) -> Workspace:
    return service_of(request).workspaces.get(id, principal_of(request))


async def _read_chunk(workspace: Workspace, path: str, offset: int) -> tuple[bytes, Stamp]:
    async with workspace.turn() as resident:
        try:
            return await resident.read(path, offset)
        except Declined as declined:
            raise _file_refusal(path, declined) from None


def _checked_path(path: str) -> str:
    try:
        return relative_path(path)
    except ValueError as fault:
        fix = "Name a file inside the work directory."
        raise Refusal("invalid_path", f"The path is refused: {fault}.", fix) from None


def _file_refusal(path: str, cause: Declined) -> Refusal:
    if cause.errno == errno.ENOENT:
        return Refusal("no_such_file", f"There is no file {path!r}.", "Check the path.")
    if cause.errno in (errno.ENOSPC, errno.EDQUOT):
        return disk_full(cause)
    if cause.errno == errno.EFBIG:
        detail = f"{path!r} does not fit in the workspace's disk."
        return Refusal("file_too_large", detail, "Delete other files, or --mount large data.")
    fix = "Only regular files are read or replaced, and never through a link."
    return Refusal("not_a_file", f"{path!r} cannot be used: {cause}.", fix)
