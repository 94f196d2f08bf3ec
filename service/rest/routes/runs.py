"""Routes that run code, or say where it would run."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from ...execution.batch import BatchRunner
from ...schema.batches import complete_item, read_batch, read_item
from ...schema.replies import ExecuteReply, PlanReply, bulk_of
from ...schema.requests import BatchRequest, ExecuteRequest
from ..bodies import (
    REFUSALS,
    json_response,
    principal_of,
    read_body,
    read_message,
    service_of,
    takes,
    unless_hung_up,
)
from ..large_replies import json_lines, run_response

router = APIRouter(tags=["runs"], responses=REFUSALS)

_NDJSON = "application/x-ndjson"


@router.post("/execute", response_model=ExecuteReply, openapi_extra=takes(ExecuteRequest))
async def execute(request: Request) -> Response:
    """Run a snippet in a fresh, jailed child. The reply is 200 whenever the snippet was started."""
    message = await read_message(request, ExecuteRequest)
    work = service_of(request).executor.execute(message, principal_of(request))
    reply = await unless_hung_up(request, work)
    return run_response(request, reply, bulk_of(reply))


@router.post(
    "/execute/batch",
    response_class=Response,
    responses={200: {"content": {_NDJSON: {}}}},
    openapi_extra=takes(BatchRequest),
)
async def execute_batch(request: Request) -> Response:
    """Run many snippets. Each reply is a line, sent as its run ends, with the item's `index`."""
    service = service_of(request)
    defaults, items = await service.parser.parse(read_batch, await read_body(request))

    async def read(line: bytes) -> ExecuteRequest:
        return complete_item(await service.parser.parse(read_item, line), defaults)

    batch = BatchRunner(service.executor, service.queue, items, read, principal_of(request))
    return StreamingResponse(json_lines(request, batch.replies()), media_type=_NDJSON)


@router.post("/plan", response_model=PlanReply, openapi_extra=takes(ExecuteRequest))
async def plan(request: Request) -> Response:
    """Say where a snippet would run, and why not elsewhere. Nothing is run, warmed or installed."""
    message = await read_message(request, ExecuteRequest)
    return json_response(await service_of(request).executor.plan(message, principal_of(request)))
