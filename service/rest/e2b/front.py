"""Authenticates and routes the requests under /e2b, and words their refusals as E2B does."""

from collections.abc import Sequence

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Receive, Scope, Send

from ....kg import ADMIN, Principal
from ... import audit
from ...access.permissions import require
from ...app import Service
from ...schema.refusals import Refusal
from . import control, files, interpreter, processes, watchers
from .access import KEYS, SANDBOX, SANDBOXES, E2bKeys, refuse_other_user
from .messages import DEFAULT_TIMEOUT_S, not_supported
from .sandboxes import E2bSandboxes
from .wire import control_refusal, sandbox_refusal

_SANDBOX_HEADER = "e2b-sandbox-id"
_SEE_THE_GUIDE = "The guide to E2B's SDK lists what works."
# What is refused, by a word in its path.
_LACKING = {
    "template": ("template builds", "A template is a snapshot: `warmgraph snapshot create`."),
    "network": ("changing a sandbox's network", "Its principal's policy decides that."),
    "metrics": ("a sandbox's metrics", "GET /workspaces/{id} gives its memory."),
    "volume": ("volumes", "Have the operator --mount the data."),
    "secret": ("E2B's secrets", "Give a :Destination a :secret."),
}


async def _health(request: Request) -> Response:
    workspace = request.scope[SANDBOX].workspace
    if workspace.stopped:
        raise workspace.gone()
    return Response(status_code=204)


_SANDBOX_ROUTES = [
    *interpreter.ROUTES,
    *processes.ROUTES,
    *files.ROUTES,
    *watchers.ROUTES,
    Route("/e2b/health", _health),
]


class E2bFront:
    """Serves the requests under /e2b, which the gate hands to it.

    A request that names a sandbox in `E2b-Sandbox-Id` needs that sandbox's access token, and any
    other an API key. Either way its principal needs :Execute.
    """

    def __init__(self, service: Service, token: str | None) -> None:
        self._service = service
        self._sandboxes = E2bSandboxes(service)
        self._keys = E2bKeys(service, token)

    async def serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Authenticate a request, and answer it by its route. Raises whatever that does."""
        scope[SANDBOXES], scope[KEYS] = self._sandboxes, self._keys
        request = Request(scope, receive)
        sandbox_id = request.headers.get(_SANDBOX_HEADER)
        scope["principal"] = principal = self._identify(request, sandbox_id)
        audit.actor.set(principal.name)
        require(principal, "Execute", to="use E2B's API")
        with self._service.in_flight.track(principal, ("Execute",)):
            if sandbox_id is not None:
                await self._admit_to_sandbox(request)
            route = _route_for(scope, control.ROUTES if sandbox_id is None else _SANDBOX_ROUTES)
            response = await route.endpoint(request)
            await response(scope, receive, send)

    def refusal_response(self, scope: Scope, refusal: Refusal) -> Response:
        """Return the reply for a refusal, in the form that E2B has for this kind of request."""
        request = Request(scope)
        if _SANDBOX_HEADER in request.headers:
            return sandbox_refusal(request, refusal)
        return control_refusal(refusal)

    def _identify(self, request: Request, sandbox_id: str | None) -> Principal:
        if sandbox_id is None:
            return self._keys.principal_for_key(request)
        try:
            sandbox = self._sandboxes.get(sandbox_id, ADMIN)
        except Refusal:  # its cause is not for a caller whose token can no longer be checked
            detail = "It has been killed, or has reached its timeout."
            raise Refusal("unknown_workspace", detail, "Create another.") from None
        principal = self._keys.principal_for_sandbox(request, sandbox)
        request.scope[SANDBOX] = self._sandboxes.get(sandbox_id, principal)
        return principal

    async def _admit_to_sandbox(self, request: Request) -> None:
        """Refuse a call that cannot be served as it was meant. A paused sandbox may resume."""
        refuse_other_user(request)
        sandbox = request.scope[SANDBOX]
        self._sandboxes.refuse_unwanted_network(sandbox)
        if sandbox.note["is_paused"]:
            if not sandbox.note["auto_resume"]:
                detail = "It is paused, and `connect()` resumes it."
                raise Refusal("unknown_workspace", detail, "Connect to it.")
            await self._sandboxes.resume(sandbox, DEFAULT_TIMEOUT_S)


def _route_for(scope: Scope, routes: Sequence[Route]) -> Route:
    """Return a request's route and note its parameters, or refuse it by its feature's name."""
    for route in routes:
        match, found = route.matches(scope)
        if match == Match.FULL:
            scope["path_params"] = found["path_params"]
            return route
    path = scope["path"]
    for word, (feature, fix) in _LACKING.items():
        if word in path:
            raise not_supported(feature, fix)
    raise not_supported(f"{scope['method']} {path[:200]}", _SEE_THE_GUIDE)
