"""Routes for advisories, which are OSV records that have become bans."""

import asyncio
import json

from fastapi import APIRouter, Request, Response
from pydantic import TypeAdapter, ValidationError

from ...advisories.osv import OsvRecord
from ...schema.reading import invalid_request
from ...schema.refusals import Refusal
from ..bodies import REFUSALS, json_response, read_body, service_of, takes

router = APIRouter(prefix="/advisories", tags=["advisories"], responses=REFUSALS)

_RECORDS = TypeAdapter(list[OsvRecord])


@router.get("")
async def list_advisories(request: Request) -> Response:
    """List the advisories that have been applied, each with its bans."""
    return json_response(service_of(request).advisories.listing())


@router.post("", openapi_extra=takes(OsvRecord))
async def apply_advisories(request: Request, dry_run: bool = False) -> Response:
    """Ban what an OSV record, or a list of them, says is affected. The reply says what was hit."""
    records = await asyncio.to_thread(_records, await read_body(request))
    return json_response(await service_of(request).advisories.apply(records, dry_run))


@router.delete("/{id:any_text}")
async def delete_advisory(request: Request, id: str) -> Response:
    """Forget an advisory, which lifts its bans."""
    return json_response(service_of(request).advisories.delete(id))


def _records(body: bytes) -> list[OsvRecord]:
    """Return the records in a request's body, or raise a Refusal."""
    try:
        content = json.loads(body)
    except (ValueError, RecursionError) as cause:
        detail = f"The body is not JSON: {str(cause)[:200]}."
        raise Refusal("malformed_json", detail, "Send an OSV record, or a list of them.") from None
    try:
        if isinstance(content, list):
            return _RECORDS.validate_python(content)
        return [OsvRecord.model_validate(content)]
    except ValidationError as invalid:
        raise invalid_request(invalid.errors()) from None
