"""The web application, and its OpenAPI document."""

from importlib.metadata import version
from typing import Any, NoReturn

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from pydantic import TypeAdapter
from starlette.exceptions import HTTPException
from starlette.routing import Route

from ..app import Service
from ..schema.reading import invalid_request
from ..schema.refusals import Refusal
from ..schema.replies import Problem
from .bodies import BODY_MODELS, refusal_response
from .direct_routes import DirectRoutes
from .gate import Gate
from .route_permissions import DOCS_FILES
from .routes import (
    advisories,
    commands,
    console,
    files,
    fusion,
    mcp,
    ontology,
    operations,
    runs,
    snapshots,
    sparql,
    stream,
    tokens,
    workspaces,
)

# In the order in which they are tried, so the busiest come first.
_ROUTES = (
    runs,
    fusion,
    stream,
    workspaces,
    commands,
    files,
    snapshots,
    sparql,
    ontology,
    operations,
    tokens,
    advisories,
    mcp,
    console,
)


def create_app(service: Service, token: str | None) -> FastAPI:
    """Return the application for a service. With no `token`, every caller is the admin."""
    app = FastAPIOffline(
        title="warmgraph",
        summary="Runs code in jailed children of warm snapshots, routed by a knowledge graph.",
        version=version("warmgraph"),
        redoc_url=None,
        static_url=DOCS_FILES,
        redirect_slashes=False,
        # Or the page would send the document's address to an outside validator.
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.state.service = service
    for routes in _ROUTES:
        # `include_router` would build each route a second time, while the first request waits.
        app.router.routes.extend(routes.router.routes)
    app.add_middleware(DirectRoutes)
    app.add_middleware(Gate, service=service, token=token)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        code = "method_not_allowed" if error.status_code == 405 else "no_such_route"
        detail = f"There is no route {request.method} {request.url.path[:200]}."
        response = refusal_response(Refusal(code, detail, "/docs lists them."))
        if error.status_code == 405:  # Starlette names only the methods of the first route
            response.headers["Allow"] = _methods_for(request.url.path) or "GET, HEAD"
        return response

    @app.exception_handler(RequestValidationError)
    async def bad_parameter(_: Request, error: RequestValidationError) -> NoReturn:
        raise invalid_request(list(error.errors()))

    generate = app.openapi
    app.openapi = lambda: app.openapi_schema or _complete_openapi(generate())
    return app


def _methods_for(path: str) -> str:
    """Return every method that some route takes at a path, as `Allow` lists them."""
    methods: set[str] = set()
    for module in _ROUTES:
        for route in module.router.routes:
            if isinstance(route, Route) and route.path_regex.fullmatch(path):
                methods |= route.methods or set()
    return ", ".join(sorted(methods))


def _complete_openapi(document: dict[str, Any]) -> dict[str, Any]:
    """Add what FastAPI cannot see: the token, and the bodies that routes read for themselves."""
    components = document["components"]
    for kind in (*BODY_MODELS, Problem):
        schema = TypeAdapter(kind).json_schema(ref_template="#/components/schemas/{model}")
        components["schemas"] |= schema.pop("$defs", {}) | {kind.__name__: schema}
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"token": []}]
    return document
