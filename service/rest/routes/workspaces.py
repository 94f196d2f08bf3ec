"""Routes for workspaces: children that stay, keeping their variables and files between calls."""

from fastapi import APIRouter, Request, Response

from ...schema.replies import BranchReply, ExecuteReply, WorkspaceReply, bulk_of
from ...schema.requests import BranchRequest, CallRequest, WorkspaceRequest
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


def _find(request: Request, id: str) -> Workspace:
    return service_of(request).workspaces.get(id, principal_of(request))
