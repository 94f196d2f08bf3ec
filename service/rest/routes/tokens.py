"""Routes for principals' tokens."""

from typing import Any

from fastapi import APIRouter, Request, Response

from ...schema.requests import TokenRequest
from ..bodies import REFUSALS, json_response, principal_of, read_message, service_of, takes

router = APIRouter(tags=["principals"], responses=REFUSALS)

_UNSAVED: dict[int | str, dict[str, Any]] = {
    202: {"description": "It holds, but is not yet on disk."}
}


@router.get("/whoami")
async def whoami(request: Request) -> Response:
    """Describe the token's principal. Null stands for any callback, and for no quota."""
    principal = principal_of(request)
    policies = service_of(request).graph.ontology.policies
    return json_response(
        {
            "name": principal.name,
            "token": principal.token or None,
            "may": sorted(principal.may),
            "policies": sorted(principal.policies or policies),
            "default_policy": principal.default_policy,
            "callbacks": None if principal.callbacks is None else sorted(principal.callbacks),
            "quotas": {
                "maxConcurrent": principal.max_concurrent,
                "maxQueued": principal.max_queued,
                "maxMemoryMb": principal.max_memory_mb,
                "maxTotalMemoryMb": principal.max_total_memory_mb,
                "maxTimeoutS": principal.max_timeout_s,
                "maxWorkspaces": principal.max_workspaces,
            },
        }
    )


@router.get("/tokens")
async def list_tokens(request: Request) -> Response:
    """List the principals' tokens, each with its id, times and state, and never its secret."""
    return json_response(service_of(request).tokens.listing())


@router.post("/tokens", status_code=201, openapi_extra=takes(TokenRequest))
async def create_token(request: Request) -> Response:
    """Make a token for a declared principal. Only its hash is kept, so it is shown only now."""
    message = await read_message(request, TokenRequest)
    service = service_of(request)
    await service.editor.reload_if_changed()
    secret, token = service.tokens.create(message.principal, message.expires_in_s)
    reply = {**service.tokens.describe(token), "token": secret}
    return json_response(reply, 201, **{"Cache-Control": "no-store"})


@router.delete("/tokens/{name:any_text}/{id}", responses=_UNSAVED)
async def revoke_token(request: Request, name: str, id: str) -> Response:
    """End one token, and the requests that it has under way."""
    if service_of(request).tokens.knows(f"{name}/{id}"):  # a name with a slash in it
        return await revoke_tokens(request, f"{name}/{id}")
    return _revoke(request, name, id)


@router.delete("/tokens/{name:any_text}", responses=_UNSAVED)
async def revoke_tokens(request: Request, name: str) -> Response:
    """End all of a principal's tokens, and the requests that it has under way."""
    return _revoke(request, name, None)


def _revoke(request: Request, name: str, id: str | None) -> Response:
    count, is_saved = service_of(request).tokens.revoke(name, id)
    reply = {"principal": name, "revoked": count, "saved": is_saved}
    return json_response(reply, 200 if is_saved else 202)
