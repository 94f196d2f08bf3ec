"""Routes for reading and replacing the operator's ontology."""

from typing import Annotated, Literal

from fastapi import APIRouter, Header, Request, Response

from ....kg import ontology_for
from ...access.permissions import require
from ...operations.ontology_file import summary
from ..bodies import REFUSALS, json_response, principal_of, read_body, service_of

router = APIRouter(prefix="/ontology", tags=["graph"], responses=REFUSALS)

_TURTLE = {"text/turtle": {"schema": {"type": "string"}}}


@router.get("", response_class=Response, responses={200: {"content": _TURTLE}})
async def get_ontology(request: Request, include: Literal["snapshots"] | None = None) -> Response:
    """Give the operator's Turtle as written, optionally with the snapshots made at run time."""
    service = service_of(request)
    await service.editor.reload_if_changed()
    if include:
        require(principal_of(request), "Administer", to="export every snapshot's setup code")
        text = service.graph.tree.export(include_snapshots=True)
    else:
        text = ontology_for(service.graph, principal_of(request))
    return Response(text, headers={"ETag": _etag(request)}, media_type="text/turtle")


@router.put("", openapi_extra={"requestBody": {"required": True, "content": _TURTLE}})
async def put_ontology(
    request: Request, dry_run: bool = False, if_match: Annotated[str | None, Header()] = None
) -> Response:
    """Replace the ontology, whole or not at all. The reply says what changed, or would change."""
    changes = await service_of(request).editor.put(await read_body(request), if_match, dry_run)
    return json_response({"applied": not dry_run, **summary(changes)}, ETag=_etag(request))


def _etag(request: Request) -> str:
    return f'"{service_of(request).graph.ontology.etag}"'
