"""Routes for workspaces: children that stay, keeping their variables and files between calls."""

from fastapi import APIRouter, Request, Response

from ...schema.replies import BranchReply, ExecuteReply, WorkspaceReply, bulk_of
from ...schema.requests import BranchRequest, CallRequest, RollbackRequest, WorkspaceRequest
from ...workspaces.workspace import Workspace
from ..bodies import (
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


@router.post(
    "",
    status_code=201,
    response_model=WorkspaceReply,
    openapi_extra=takes(WorkspaceRequest, may_be_empty=True),
)
async def open_workspace(request: Request) -> Response:
    """Open a workspace. It is paused after `idle_timeout_s`, and then kept for `retention_s`."""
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
    """Run code in a workspace, after earlier calls. `state_lost` says if variables are gone."""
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
    """Fork or copy a workspace, with its files, into `count` independent ones. It goes on too."""
    message = await read_message(request, BranchRequest, may_be_empty=True)
    work = service_of(request).branching.branch(id, message, principal_of(request))
    branched = await unless_hung_up(request, work)
    reply: BranchReply = {
        "snapshot": branched.snapshot,
        "workspaces": [each.describe() for each in branched.workspaces],
        "method": branched.method,
        "dropped": list(branched.dropped),
        "reason": branched.reason,
    }
    return json_response(reply)


@router.post("/{id}/pause", response_model=WorkspaceReply)
async def pause(request: Request, id: str) -> Response:
    """Save a workspace to disk and end its processes, after its calls. Its next use wakes it."""
    workspace = _find(request, id)
    await service_of(request).pausing.pause(workspace, "that was asked for")
    return json_response(workspace.describe())


@router.post("/{id}/rollback", response_model=WorkspaceReply, openapi_extra=takes(RollbackRequest))
async def rollback(request: Request, id: str) -> Response:
    """Take a workspace back to a branch point: its variables and files, under the same id."""
    message = await read_message(request, RollbackRequest)
    rolling = service_of(request).rollback.roll_back(id, message.snapshot, principal_of(request))
    return json_response((await rolling).describe())


def _find(request: Request, id: str) -> Workspace:
    return service_of(request).workspaces.get(id, principal_of(request))
