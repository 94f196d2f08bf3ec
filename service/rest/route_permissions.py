"""The permission that each route needs. To a principal, a route not listed here does not exist."""

from starlette.routing import compile_path

from ...kg import Permission, Principal
from ..access.permissions import require
from ..schema.refusals import Refusal

DOCS_FILES = "/docs/static"
_OPEN = ("/", "/healthz", "/docs", "/docs/oauth2-redirect", "/openapi.json")
_OPEN_FOLDERS = (f"{DOCS_FILES}/", "/console/")

# Any one of a key's permissions is enough. Each MCP tool has its own check as well.
NEEDS: dict[tuple[Permission, ...], tuple[str, ...]] = {
    (): ("GET /whoami",),
    ("Execute",): (
        "POST /execute",
        "POST /execute/batch",
        "WS /execute/stream",
        "POST /plan",
        "POST /run_code",
        "GET /v1/ping",
        "GET /skills",
        "POST /workspaces",
        "POST /workspaces/{id}/execute",
        "POST /workspaces/{id}/branch",
        "POST /workspaces/{id}/pause",
        "POST /workspaces/{id}/rollback",
        "GET /workspaces/{id}/files/{path:path}",
        "PUT /workspaces/{id}/files/{path:path}",
        "DELETE /workspaces/{id}/files/{path:path}",
        "GET /workspaces/{id}/files",
        "PUT /workspaces/{id}/files",
        "DELETE /workspaces/{id}/files",
        "GET /workspaces/{id}/entries",
        "GET /workspaces/{id}/stat",
        "POST /workspaces/{id}/directories",
        "POST /workspaces/{id}/rename",
        "GET /workspaces/{id}/archive",
        "PUT /workspaces/{id}/archive",
        "POST /workspaces/{id}/commands",
        "GET /workspaces/{id}/commands",
        "WS /workspaces/{id}/commands/stream",
        "GET /workspaces/{id}/commands/{cid}",
        "DELETE /workspaces/{id}/commands/{cid}",
        "POST /workspaces/{id}/commands/{cid}/stdin",
        "POST /workspaces/{id}/commands/{cid}/signal",
        "POST /workspaces/{id}/commands/{cid}/resize",
    ),
    ("Execute", "Administer"): (
        "GET /workspaces",
        "GET /workspaces/{id}",
        "DELETE /workspaces/{id}",
    ),
    ("Execute", "CreateSnapshot", "Query", "Administer"): (
        "POST /mcp",
        "GET /mcp",
        "DELETE /mcp",
        "GET /snapshots",
        "GET /snapshots/{ref:any_text}",
        "GET /snapshots/{ref:any_text}/lineage",
        "GET /snapshots/{ref:any_text}/sbom",
    ),
    ("CreateSnapshot",): ("POST /snapshots",),
    ("CreateSnapshot", "Administer"): ("DELETE /snapshots/{ref:any_text}",),
    ("Query",): (
        "GET /sparql",
        "HEAD /sparql",
        "POST /sparql",
        "GET /sparql/",
        "HEAD /sparql/",
        "POST /sparql/",
        "GET /queries",
        "GET /queries/{name}",
    ),
    ("Query", "Administer"): ("GET /ontology", "POST /graph/sandbox", "GET /advisories"),
    ("ReadMetrics", "Query", "Administer"): ("GET /metrics",),
    ("Administer",): (
        "PUT /ontology",
        "GET /ontology/versions",
        "GET /ontology/versions/{tag}",
        "GET /ontology/versions/{tag}/changes",
        "POST /ontology/versions/{tag}/restore",
        "GET /doctor",
        "POST /advisories",
        "DELETE /advisories/{id:any_text}",
        "GET /tokens",
        "POST /tokens",
        "DELETE /tokens/{name:any_text}/{id}",
        "DELETE /tokens/{name:any_text}",
        "POST /snapshots/{ref:any_text}/revoke",
        "POST /snapshots/{ref:any_text}/reinstate",
        "POST /snapshots/{ref:any_text}/warm",
    ),
}
_RULES = [
    (method, compile_path(path)[0], needs)
    for needs, routes in NEEDS.items()
    for method, path in map(str.split, routes)
]


def is_open(path: str) -> bool:
    """Return whether a path is served without a token."""
    return path in _OPEN or path.startswith(_OPEN_FOLDERS)


def admit(principal: Principal, method: str, path: str) -> tuple[Permission, ...]:
    """Return the permissions that admit a request, or raise a Refusal if it lacks them.

    Where two rules fit the path, both must be met.
    """
    fitting = [needs for verb, pattern, needs in _RULES if verb == method and pattern.match(path)]
    route = f"{method} {path[:200]}"
    if not fitting:
        raise Refusal("no_such_route", f"There is no route {route}.", "/docs lists them.")
    for needs in fitting:
        require(principal, *needs, to=f"call {route}")
    return fitting[0]
