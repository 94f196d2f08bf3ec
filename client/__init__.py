"""The Python client of a warmgraph service.

    with Client() as wg:
        print(wg.execute("print(6 * 7)").stdout)

Start with `clients`. Its methods describe a request with `wire`, and send it through `transport`.

This part imports the standard library, httpx and websockets, and no other part of warmgraph. Only
`smolagents`, `inspect_ai` and `deepagents` need those frameworks. The exports load on first use, so
that a command which only looks for the service pays for none of these.
"""

from importlib import import_module

TYPE_CHECKING = False  # Type checkers go by the name; importing `typing` costs milliseconds.
if TYPE_CHECKING:
    from .clients import AsyncClient, Client
    from .commands import AsyncCommand, Command
    from .entries import DirectoryEntry
    from .errors import ConnectionLost, Refused, Unreachable, WarmgraphError
    from .results import Ontology, Output, RefusedItem, Result
    from .streams import AsyncStream, Stream
    from .workspaces import AsyncBranches, AsyncWorkspace, Branches, Workspace

__all__ = [
    "AsyncBranches",
    "AsyncClient",
    "AsyncCommand",
    "AsyncStream",
    "AsyncWorkspace",
    "Branches",
    "Client",
    "Command",
    "ConnectionLost",
    "DirectoryEntry",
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
        # Cheapest first.
        for home in (
            ".errors",
            ".results",
            ".entries",
            ".clients",
            ".workspaces",
            ".streams",
            ".commands",
        ):
            if found := getattr(import_module(home, __name__), name, None):
                globals()[name] = found
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
