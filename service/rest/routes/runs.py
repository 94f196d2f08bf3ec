"""Routes that run code, or say where it would run."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from ...execution.batch import run_batch
from ...schema.reading import validate
from ...schema.replies import ExecuteReply, PlanReply
from ...schema.requests import BatchRequest, ExecuteRequest
from ..bodies import (
    REFUSALS,
    as_object,
    json_response,
    principal_of,
    read_message,
    service_of,
    takes,
    to_json,
    unless_hung_up,
)

router = APIRouter(tags=["runs"], responses=REFUSALS)

_NDJSON = "application/x-ndjson"


@router.post("/execute", response_model=ExecuteReply, openapi_extra=takes(ExecuteRequest))
async def execute(request: Request) -> Response:
    """Run a snippet in a fresh, jailed child. The reply is 200 whenever the snippet was started."""
    message = await read_message(request, ExecuteRequest)
    work = service_of(request).executor.execute(message, principal_of(request))
    return json_response(await unless_hung_up(request, work))


@router.post(
    "/execute/batch",
    response_class=Response,
    responses={200: {"content": {_NDJSON: {}}}},
    openapi_extra=takes(BatchRequest),
)
async def execute_batch(request: Request) -> Response:
    """Run many snippets. Each reply is a line, sent as its run ends, with the item's `index`."""
    batch = await read_message(request, BatchRequest)
    service = service_of(request)
    principal = principal_of(request)
    validate({"code": "", **batch.defaults}, ExecuteRequest)

    def read(item: Any) -> ExecuteRequest:
        return validate(batch.defaults | as_object(item, "The item"), ExecuteRequest)

    async def lines() -> AsyncIterator[str]:
        replies = run_batch(service.executor, service.queue, batch.items, read, principal)
        async with aclosing(replies):
            async for reply in replies:
                yield f"{to_json(reply)}\n"

    return StreamingResponse(lines(), media_type=_NDJSON)


@router.post("/plan", response_model=PlanReply, openapi_extra=takes(ExecuteRequest))
async def plan(request: Request) -> Response:
    """Say where a snippet would run, and why not elsewhere. Nothing is run, warmed or installed."""
    message = await read_message(request, ExecuteRequest)
    return json_response(await service_of(request).executor.plan(message, principal_of(request)))
