"""The Python client of a warmgraph service.

    with Client() as wg:
        print(wg.execute("print(6 * 7)").stdout)

`discovery` finds the service, `calls` describes each route once, `clients` sends those calls
with or without asyncio, and `results` and `errors` are what comes back.

This part imports the standard library and httpx, and no other part of warmgraph. Its exports
load on first use, so that a command which only looks for the service does not pay for httpx.
"""

from importlib import import_module

TYPE_CHECKING = False  # Type checkers go by the name; importing `typing` costs milliseconds.
if TYPE_CHECKING:
    from .clients import AsyncClient, Client
    from .errors import ConnectionLost, Refused, Unreachable, WarmgraphError
    from .results import Ontology, Result

__all__ = [
    "AsyncClient",
    "Client",
    "ConnectionLost",
    "Ontology",
    "Refused",
    "Result",
    "Unreachable",
    "WarmgraphError",
]


def __getattr__(name: str) -> object:
    if name in __all__:
        for home in (".errors", ".results", ".clients"):  # cheapest first
            if found := getattr(import_module(home, __name__), name, None):
                globals()[name] = found
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
