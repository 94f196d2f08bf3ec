"""The Python client of a warmgraph service.

    with Client() as wg:
        print(wg.execute("print(6 * 7)").stdout)

`discovery` finds the service, `calls` describes each route once, and `links` sends those calls,
with or without asyncio, for `clients` and `workspaces`. `results` and `errors` are what comes
back. A run that streams or calls back goes over a WebSocket: `frames` is its protocol, `streams`
its I/O, and `callbacks` runs the caller's functions. `batches` cuts a batch into requests.

This part imports the standard library, httpx and websockets, and no other part of warmgraph. Its
exports load on first use, so that a command which only looks for the service pays for neither.
"""

from importlib import import_module

TYPE_CHECKING = False  # Type checkers go by the name; importing `typing` costs milliseconds.
if TYPE_CHECKING:
    from .clients import AsyncClient, Client
    from .errors import ConnectionLost, Refused, Unreachable, WarmgraphError
    from .results import Ontology, Output, RefusedItem, Result
    from .streams import AsyncStream, Stream
    from .workspaces import AsyncBranches, AsyncWorkspace, Branches, Workspace

__all__ = [
    "AsyncBranches",
    "AsyncClient",
    "AsyncStream",
    "AsyncWorkspace",
    "Branches",
    "Client",
    "ConnectionLost",
    "Ontology",
    "Output",
    "Refused",
    "RefusedItem",
    "Result",
    "Stream",
    "Unreachable",
    "WarmgraphError",
    "Workspace",
]


def __getattr__(name: str) -> object:
    if name in __all__:
        for home in (
            ".errors",
            ".results",
            ".clients",
            ".workspaces",
            ".streams",
        ):  # cheapest first
            if found := getattr(import_module(home, __name__), name, None):
                globals()[name] = found
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
