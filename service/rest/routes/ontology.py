"""Routes for reading and replacing the operator's ontology, and for its earlier versions."""

import asyncio
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated, Any, Literal

import mimeparse
from fastapi import APIRouter, Header, Request, Response

from ....kg import FORMAT_OF_SUFFIX, TURTLE, convert, differences, format_of, ontology_for
from ...access.permissions import require
from ...operations.ontology_report import Report
from ...schema.refusals import Refusal
from ..bodies import REFUSALS, json_response, principal_of, read_body, service_of

router = APIRouter(prefix="/ontology", tags=["graph"], responses=REFUSALS)

IfMatch = Annotated[str | None, Header()]

_ANY_SYNTAX = {kind: {"schema": {"type": "string"}} for kind in FORMAT_OF_SUFFIX.values()}
_TEXT: dict[int | str, dict[str, Any]] = {200: {"content": _ANY_SYNTAX}}


@router.get("", response_class=Response, responses=_TEXT)
async def get_ontology(request: Request, include: Literal["snapshots"] | None = None) -> Response:
    """Give the operator's Turtle as written, optionally with the snapshots made at run time.

    `Accept` may ask for another RDF syntax.
    """
    service = service_of(request)
    await service.editor.reload_if_changed()
    if include:
        require(principal_of(request), "Administer", to="export every snapshot's setup code")
        text = service.graph.tree.export()
    else:
        text = ontology_for(service.graph, principal_of(request))
    headers = {"ETag": _etag(request), "Vary": "Accept"}
    if (syntax := _accepted_syntax(request)) != TURTLE:
        text = await asyncio.to_thread(convert, text, syntax)
    return Response(text, headers=headers, media_type=syntax)


@router.put("", openapi_extra={"requestBody": {"required": True, "content": _ANY_SYNTAX}})
async def put_ontology(
    request: Request, dry_run: bool = False, if_match: IfMatch = None
) -> Response:
    """Replace the ontology, whole or not at all. The reply says what changed, or would change."""
    report = await service_of(request).editor.put(await read_body(request), if_match, dry_run)
    return _edited(request, report, dry_run)


@router.get("/versions")
async def list_versions(request: Request) -> Response:
    """List who applied which version and when, and what it changed, newest first."""
    editor = service_of(request).editor
    await editor.reload_if_changed()
    versions = await asyncio.to_thread(list, editor.file.versions.newest_first())
    described = [asdict(each) | {"current": each is versions[0]} for each in versions]
    for each in described:
        del each["path"], each["first_holders"]
    return json_response({"versions": described})


@router.get("/versions/{tag}", response_class=Response, responses=_TEXT)
async def get_version(request: Request, tag: str, file: str = "") -> Response:
    """Give a version's text as it was written, or that of a `file` that it imported."""
    texts = service_of(request).editor.file.versions.texts(tag)
    if file not in texts:
        fix = f"It imported: {', '.join(filter(None, texts)) or 'nothing'}."
        raise Refusal("unknown_version", f"That version has no file {file[:200]!r}.", fix)
    return Response(texts[file], headers={"ETag": f'"{tag}"'}, media_type=format_of(texts[file]))


@router.get("/versions/{tag}/changes")
async def compare_versions(request: Request, tag: str, since: str | None = None) -> Response:
    """List what changes from the version `since`, by default the serving one, to this one."""
    service = service_of(request)
    read = service.editor.file.read_version
    before = await asyncio.to_thread(read, since) if since else service.graph.ontology
    after = await asyncio.to_thread(read, tag)
    return json_response({"changes": [asdict(each) for each in differences(before, after)]})


@router.post("/versions/{tag}/restore")
async def restore_version(
    request: Request, tag: str, dry_run: bool = False, if_match: IfMatch = None
) -> Response:
    """Go back to a version, with the files that it imported. The reply is that of an edit."""
    report = await service_of(request).editor.restore(tag, if_match, dry_run)
    return _edited(request, report, dry_run)


def _edited(request: Request, report: Report, dry_run: bool) -> Response:
    return json_response({"applied": not dry_run, **report}, ETag=_etag(request))


def _accepted_syntax(request: Request) -> str:
    """Return the RDF syntax that `Accept` prefers, or Turtle if it names none."""
    least_preferred_first = list(_ANY_SYNTAX)[::-1]
    with suppress(mimeparse.MimeTypeParseException):
        accept = request.headers.get("accept") or TURTLE
        return mimeparse.best_match(least_preferred_first, accept) or TURTLE
    return TURTLE


def _etag(request: Request) -> str:
    return f'"{service_of(request).graph.ontology.etag}"'
