"""The routes that take an API key: creating, finding, pausing, forking and killing sandboxes."""

import os
from datetime import UTC, datetime
from typing import Any, TypeVar
from urllib.parse import parse_qsl, unquote

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...schema.refusals import Refusal
from ..bodies import json_response, principal_of, read_message, service_of, unless_hung_up
from .access import keys_of, sandboxes_of
from .messages import NewSandbox, SandboxChange, not_supported
from .sandboxes import E2bSandbox, SnapshotNote
from .wire import malformed

T = TypeVar("T")

# The SDK decides by this what it may ask for. Later versions add metadata on files.
_ENVD_VERSION = "0.5.7"
# The SDK makes a sandbox's host names from this, and not from E2B's own domain. None resolves.
_DOMAIN = "public-hosts-are-not-supported.invalid"
_PAGE = 100


async def create(request: Request) -> Response:
    """Create a sandbox."""
    new = await read_message(request, NewSandbox)
    sandboxes, principal = sandboxes_of(request), principal_of(request)
    if key := request.headers.get("idempotency-key"):
        creating = sandboxes.create_once(new, principal, key[:255])
    else:
        creating = sandboxes.create(new, principal)
    return json_response(_with_tokens(request, await unless_hung_up(request, creating)), 201)


async def connect(request: Request) -> Response:
    """Resume a sandbox if it is paused, extend its timeout, and give its tokens."""
    change, sandbox = await _read_change(request), _find(request)
    await sandboxes_of(request).resume(sandbox, change.timeout)
    return json_response(_with_tokens(request, sandbox))


async def describe(request: Request) -> Response:
    """Describe a sandbox."""
    return json_response(_details(request, _find(request)))


async def list_sandboxes(request: Request) -> Response:
    """Describe the sandboxes that match the query, newest first unless `order` is asc."""
    query = request.query_params
    wanted = {unquote(key): unquote(value) for key, value in parse_qsl(query.get("metadata", ""))}
    states = ",".join(query.getlist("state") or ["running", "paused"]).split(",")
    try:
        since = datetime.fromisoformat(query.get("startedAfter", "1970-01-01T00:00Z")).timestamp()
    except ValueError:
        raise malformed("`startedAfter` is not a time in ISO 8601") from None
    found = [
        (each.note["started_at"], _details(request, each))
        for each in sandboxes_of(request).all(principal_of(request))
        if wanted.items() <= each.note["metadata"].items()
        and _state(each) in states
        and query.get("template") in (None, each.note["template"])
        and each.note["started_at"] >= since
    ]
    return _page(request, found)


async def kill(request: Request) -> Response:
    """End a sandbox."""
    sandboxes_of(request).kill(_find(request), "it was killed")
    return Response(status_code=204)


async def set_timeout(request: Request) -> Response:
    """Move a sandbox's deadline."""
    change = await _read_change(request)
    sandboxes_of(request).set_timeout(_find(request), change.timeout)
    return Response(status_code=204)


async def pause(request: Request) -> Response:
    """Save a sandbox to disk. The status is 409 if it was paused already."""
    await _read_change(request)
    sandbox = _find(request)
    if sandbox.note["is_paused"]:
        return json_response({"code": 409, "message": "The sandbox is paused already."}, 409)
    await sandboxes_of(request).pause(sandbox, "that was asked for")
    return Response(status_code=204)


async def fork(request: Request) -> Response:
    """Branch a sandbox into new ones: all of them, or none."""
    change, sandbox = await _read_change(request), _find(request)
    principal = principal_of(request)
    forks = await sandboxes_of(request).fork(sandbox, change.count, change.timeout, principal)
    return json_response([{"sandbox": _with_tokens(request, each)} for each in forks], 201)


async def create_snapshot(request: Request) -> Response:
    """Keep a sandbox's state, as a template for new ones."""
    change, sandbox = await _read_change(request), _find(request)
    keeper = await sandboxes_of(request).snapshot(sandbox, change.name, principal_of(request))
    return json_response(_snapshot_reply(keeper.id, change.name), 201)


async def list_snapshots(request: Request) -> Response:
    """List the caller's snapshots, newest first."""
    query = request.query_params

    def matches(note: SnapshotNote) -> bool:
        is_of_sandbox = query.get("sandboxID") in (None, note["sandbox"])
        return is_of_sandbox and query.get("name") in (None, note["name"])

    found = [
        (note["made_at"], _snapshot_reply(keeper.id, note["name"]))
        for keeper, note in sandboxes_of(request).snapshots(principal_of(request))
        if matches(note)
    ]
    return _page(request, found)


async def delete_snapshot(request: Request) -> Response:
    """Delete a snapshot that was made through this API. Its sandboxes live on."""
    ref = request.path_params["id"]
    keeper = sandboxes_of(request).find_snapshot(ref, principal_of(request))
    if keeper is None:
        detail = f"No sandbox's snapshot has the name or id {ref[:100]!r}."
        raise Refusal("unknown_snapshot", detail, "`Sandbox.list_snapshots()` lists them.")
    service_of(request).workspaces.end(keeper, "its snapshot was deleted")
    return Response(status_code=204)


def _find(request: Request) -> E2bSandbox:
    return sandboxes_of(request).get(request.path_params["id"], principal_of(request))


async def _read_change(request: Request) -> SandboxChange:
    change = await read_message(request, SandboxChange, may_be_empty=True)
    if change.memory is False:
        raise not_supported("saving or restoring only the files")
    return change


def _page(request: Request, found: list[tuple[float, T]]) -> Response:
    """Return one page of items, each given with its time. The next page's token is such a time."""
    query = request.query_params
    sign = 1 if query.get("order") == "asc" else -1
    try:
        limit, start = int(query.get("limit", _PAGE)), float(query.get("nextToken", "-inf"))
    except ValueError:
        raise malformed("`limit` or `nextToken` is not a number") from None
    limit = max(limit, 1)
    ordered = sorted(((sign * at, item) for at, item in found), key=lambda pair: pair[0])
    rest = [pair for pair in ordered if pair[0] >= start]
    response = json_response([item for _, item in rest[:limit]])
    if len(rest) > limit:
        response.headers["x-next-token"] = repr(rest[limit][0])
    return response


def _snapshot_reply(id: str, name: str | None) -> dict[str, Any]:
    return {"snapshotID": id, "names": [name] if name else []}


def _state(sandbox: E2bSandbox) -> str:
    return "paused" if sandbox.note["is_paused"] else "running"


def _identity(sandbox: E2bSandbox) -> dict[str, Any]:
    return {
        "sandboxID": sandbox.id,
        "templateID": sandbox.note["template"],
        "clientID": "warmgraph",
        "envdVersion": _ENVD_VERSION,
        "domain": _DOMAIN,
    }


def _with_tokens(request: Request, sandbox: E2bSandbox) -> dict[str, Any]:
    """Return what the SDK needs to call a sandbox. It sends one token or the other, by route."""
    token = keys_of(request).access_token(sandbox, principal_of(request).token)
    return _identity(sandbox) | {"envdAccessToken": token, "trafficAccessToken": token}


def _details(request: Request, sandbox: E2bSandbox) -> dict[str, Any]:
    note, workspace = sandbox.note, sandbox.workspace
    return _identity(sandbox) | {
        "state": _state(sandbox),
        "metadata": note["metadata"],
        "startedAt": _timestamp(note["started_at"]),
        "endAt": _timestamp(note["ends_at"]),
        "expiresAt": _timestamp(workspace.ends_at) if note["is_paused"] else None,
        "pausedRetentionSeconds": int(workspace.terms.retention_s),
        "cpuCount": os.cpu_count() or 1,
        "memoryMB": workspace.terms.memory_mb,
        "diskSizeMB": service_of(request).settings.max_disk_bytes >> 20,
    }


def _timestamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat()


ROUTES = [
    # SDKs before 2.51 leave out /v2.
    *(Route(f"/e2b{v}/sandboxes", create, methods=["POST"]) for v in ("/v2", "")),
    *(Route(f"/e2b{v}/sandboxes/{{id}}/connect", connect, methods=["POST"]) for v in ("/v2", "")),
    Route("/e2b/v2/sandboxes", list_sandboxes),
    Route("/e2b/sandboxes/{id}", kill, methods=["DELETE"]),
    Route("/e2b/sandboxes/{id}", describe),
    Route("/e2b/sandboxes/{id}/timeout", set_timeout, methods=["POST"]),
    Route("/e2b/sandboxes/{id}/pause", pause, methods=["POST"]),
    Route("/e2b/sandboxes/{id}/fork", fork, methods=["POST"]),
    Route("/e2b/sandboxes/{id}/snapshots", create_snapshot, methods=["POST"]),
    Route("/e2b/snapshots", list_snapshots),
    Route("/e2b/templates/{id:any_text}", delete_snapshot, methods=["DELETE"]),
]
