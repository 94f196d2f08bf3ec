"""What each route needs. To a principal, one that is not listed here does not exist."""

from starlette.routing import compile_path

from ...kg import Permission, Principal
from ..access.permissions import require
from ..schema.refusals import Refusal

DOCS_FILES = "/docs/static"
_OPEN = ("/", "/healthz", "/docs", "/docs/oauth2-redirect", "/openapi.json")
_OPEN_FOLDERS = (f"{DOCS_FILES}/", "/console/")

_SNAPSHOT, _WORKSPACE = "/snapshots/{ref:any_text}", "/workspaces/{id}"
# Any one of a key's permissions is enough.
NEEDS: dict[tuple[Permission, ...], tuple[str, ...]] = {
    (): ("GET /whoami",),
    ("Execute",): (
        *("POST /execute", "POST /execute/batch", "WS /execute/stream", "POST /plan"),
        *("POST /run_code", "GET /v1/ping", "GET /skills", "POST /workspaces"),
        *(f"POST {_WORKSPACE}/{action}" for action in ("execute", "branch")),
        *(f"{method} {_WORKSPACE}/files/{{path:path}}" for method in ("GET", "PUT")),
    ),
    ("Execute", "Administer"): ("GET /workspaces", f"GET {_WORKSPACE}", f"DELETE {_WORKSPACE}"),
    ("Execute", "CreateSnapshot", "Query", "Administer"): (
        *("POST /mcp", "GET /mcp", "DELETE /mcp"),  # each of whose tools has its own
        *("GET /snapshots", f"GET {_SNAPSHOT}", f"GET {_SNAPSHOT}/lineage"),
    ),
    ("CreateSnapshot",): ("POST /snapshots",),
    ("CreateSnapshot", "Administer"): (f"DELETE {_SNAPSHOT}",),
    ("Query",): ("GET /sparql", "POST /sparql", "GET /queries", "GET /queries/{name}"),
    ("Query", "Administer"): ("GET /ontology", "POST /graph/sandbox", "GET /metrics"),
    ("Administer",): (
        *("PUT /ontology", "GET /doctor", "POST /tokens", "DELETE /tokens/{name:any_text}"),
        *(f"POST {_SNAPSHOT}/{action}" for action in ("revoke", "reinstate", "warm")),
    ),
}
_RULES = [
    (method, compile_path(path)[0], needs)
    for needs, routes in NEEDS.items()
    for method, path in map(str.split, routes)
]


def is_open(path: str) -> bool:
    return path in _OPEN or path.startswith(_OPEN_FOLDERS)


def admit(principal: Principal, method: str, path: str) -> tuple[Permission, ...]:
    """What the route needs, which the principal has. Where two rules fit, both must be met."""
    fitting = [needs for verb, pattern, needs in _RULES if verb == method and pattern.match(path)]
    route = f"{method} {path[:200]}"
    if not fitting:
        raise Refusal("no_such_route", f"There is no route {route}.", "/docs lists them.")
    for needs in fitting:
        require(principal, *needs, to=f"call {route}")
    return fitting[0]
