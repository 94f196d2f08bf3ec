"""The operator's routes."""

from dataclasses import asdict

from fastapi import APIRouter, Request, Response

from ..doctor import examine
from ..messages import OperationRequest
from .exchange import REFUSALS, json_response, read_message, service_of, takes

router = APIRouter(tags=["service"], responses=REFUSALS)


@router.post("/graph/sandbox", openapi_extra=takes(OperationRequest))
async def graph_sandbox(request: Request) -> Response:
    """Show the rungs and parents, close what is idle, or pay a rung's start-up. It runs no code."""
    message = await read_message(request, OperationRequest)
    return json_response(await service_of(request).operations.perform(message))


@router.get("/doctor")
async def doctor(request: Request) -> Response:
    """The checks of `warmgraph doctor`."""
    return json_response({"checks": [asdict(each) for each in await examine(service_of(request))]})
