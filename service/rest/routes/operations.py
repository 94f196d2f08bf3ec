"""Routes about the service itself: health, skills, rungs, metrics and checks."""

from dataclasses import asdict

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from ...doctor import examine
from ...schema.requests import OperationRequest
from ..bodies import REFUSALS, json_response, principal_of, read_message, service_of, takes

router = APIRouter(tags=["service"], responses=REFUSALS)


@router.get("/healthz", openapi_extra={"security": []})
async def healthz() -> dict[str, str]:
    """Say that the service is up. It needs no token."""
    return {"status": "ok"}


@router.get("/skills")
async def skills(request: Request) -> Response:
    """List the skills in the folders of `--skills`, and those that were skipped, with why."""
    toolset = await service_of(request).skills.toolset()
    return Response(toolset.json, media_type="application/json")


@router.post("/graph/sandbox", openapi_extra=takes(OperationRequest))
async def graph_sandbox(request: Request) -> Response:
    """Show the rungs and parents, close what is idle, or pay a rung's start-up. It runs no code."""
    message = await read_message(request, OperationRequest)
    operations = service_of(request).operations
    return json_response(await operations.perform(message, principal_of(request)))


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(request: Request) -> Response:
    """Give the service's metrics, in Prometheus's text format."""
    service = service_of(request)
    service.reports.flush()
    text = generate_latest(service.metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/doctor")
async def doctor(request: Request) -> Response:
    """Run the checks of `warmgraph doctor`."""
    return json_response({"checks": [asdict(each) for each in await examine(service_of(request))]})
