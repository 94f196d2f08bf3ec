"""Routes that run code, or say where it would run."""

from fastapi import APIRouter, Request, Response

from ..messages import ExecuteRequest
from ..replies import ExecuteReply, PlanReply
from .exchange import REFUSALS, json_response, read_message, service_of, takes, unless_hung_up

router = APIRouter(tags=["runs"], responses=REFUSALS)


@router.post("/execute", response_model=ExecuteReply, openapi_extra=takes(ExecuteRequest))
async def execute(request: Request) -> Response:
    """Run a snippet in a fresh, jailed child. The reply is 200 whenever the snippet was started."""
    message = await read_message(request, ExecuteRequest)
    work = service_of(request).executor.execute(message)
    return json_response(await unless_hung_up(request, work))


@router.post("/plan", response_model=PlanReply, openapi_extra=takes(ExecuteRequest))
async def plan(request: Request) -> Response:
    """Say where a snippet would run, and why not elsewhere. Nothing is run, warmed or installed."""
    message = await read_message(request, ExecuteRequest)
    return json_response(service_of(request).executor.plan(message))
