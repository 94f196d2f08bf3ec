"""Calls the two busiest routes directly, without FastAPI's routing and dependency solving.

That saves about a tenth of the service's CPU time on `/execute`, and a fifth on a workspace call.
The paths and functions are the routers' own, and a route that needs FastAPI is refused at import.
"""

from collections.abc import Callable
from inspect import signature

from fastapi import APIRouter, Request
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from .routes import runs, workspaces


def _direct_route(router: APIRouter, endpoint: Callable[..., object]) -> APIRoute:
    """Return an endpoint's route. It must take only the request and the parts of its path."""
    (route,) = (r for r in router.routes if isinstance(r, APIRoute) and r.endpoint is endpoint)
    parameters = set(signature(endpoint).parameters)
    if route.dependencies or parameters != {"request", *route.param_convertors}:
        raise TypeError(f"{route.path} needs FastAPI, so it cannot be called directly")
    return route


_ROUTES = (
    _direct_route(runs.router, runs.execute),
    _direct_route(workspaces.router, workspaces.call),
)


class DirectRoutes:
    """Middleware that serves `_ROUTES` itself, and passes every other request on."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for route in _ROUTES:
            found = route.path_regex.fullmatch(scope["path"])
            if found and scope.get("method") in (route.methods or ()):
                response = await route.endpoint(Request(scope, receive), **found.groupdict())
                return await response(scope, receive, send)
        await self._app(scope, receive, send)
