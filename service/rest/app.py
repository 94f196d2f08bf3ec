"""The web application, and its OpenAPI document."""

from importlib.metadata import version
from typing import Any, NoReturn

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from pydantic import TypeAdapter
from starlette.exceptions import HTTPException

from ..app import Service
from ..schema.reading import invalid_request
from ..schema.refusals import Refusal
from ..schema.replies import Problem
from ..schema.requests import (
    BatchRequest,
    BranchRequest,
    CallRequest,
    ExecuteRequest,
    OperationRequest,
    SnapshotRequest,
    TokenRequest,
    WorkspaceRequest,
)
from .bodies import REFUSALS, problem_response
from .express import Express
from .gate import Gate
from .route_permissions import DOCS_FILES
from .routes import (
    console,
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

_SCHEMAS = "#/components/schemas/{model}"
# In the order in which they are tried, so the busiest come first.
_ROUTES = (
    *(runs, fusion, stream, workspaces, snapshots, sparql),
    *(ontology, operations, tokens, mcp, console),
)
_BODIES = (
    ExecuteRequest,
    BatchRequest,
    WorkspaceRequest,
    CallRequest,
    BranchRequest,
    SnapshotRequest,
    OperationRequest,
    TokenRequest,
    fusion.RunCodeRequest,
)


def create_app(service: Service, token: str | None) -> FastAPI:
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
        app.include_router(routes.router)
    app.add_middleware(Express)
    app.add_middleware(Gate, service=service, token=token)

    @app.get("/healthz", tags=["service"], openapi_extra={"security": []})
    async def healthz() -> dict[str, str]:
        """Needs no token."""
        return {"status": "ok"}

    @app.get("/skills", tags=["service"], responses=REFUSALS)
    async def skills() -> Response:
        """The skills in the folders of `--skills`, and those that were skipped, with the reason."""
        return Response((await service.skills.toolset()).json, media_type="application/json")

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        code = "method_not_allowed" if error.status_code == 405 else "no_such_route"
        detail = f"There is no route {request.method} {request.url.path[:200]}."
        response = problem_response(Refusal(code, detail, "/docs lists them."))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(RequestValidationError)
    async def bad_parameter(_: Request, error: RequestValidationError) -> NoReturn:
        raise invalid_request(list(error.errors()))

    generate = app.openapi
    app.openapi = lambda: app.openapi_schema or _completed(generate())
    return app


def _completed(document: dict[str, Any]) -> dict[str, Any]:
    """Add what FastAPI cannot see: the token, and the bodies that routes read for themselves."""
    components = document["components"]
    for kind in (*_BODIES, Problem):
        schema = TypeAdapter(kind).json_schema(ref_template=_SCHEMAS)
        components["schemas"] |= schema.pop("$defs", {}) | {kind.__name__: schema}
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"token": []}]
    return document
