"""`Client` and `AsyncClient`: the same calls, sent with and without asyncio."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import httpx

from . import calls, exchange
from .calls import Call
from .discovery import StateDir, find_token, find_url

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_TIMEOUT_S = 60.0


def _blocking(describe: Callable[P, Call[T]]) -> Callable[Concatenate["Client", P], T]:
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        call = describe(*args, **kwargs)
        with exchange.translated_errors(self.url):
            response = self._http.send(exchange.request(self._http, call))
        return exchange.answer(call, response)

    _document(method, describe)
    return method


def _awaitable(
    describe: Callable[P, Call[T]],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        call = describe(*args, **kwargs)
        with exchange.translated_errors(self.url):
            response = await self._http.send(exchange.request(self._http, call))
        return exchange.answer(call, response)

    _document(method, describe)
    return method


def _document(method: Any, describe: Callable[..., Any]) -> None:
    """Let `help()` show the call's docstring, its arguments and what it gives back."""
    functools.update_wrapper(method, describe, ("__name__", "__qualname__", "__doc__"))
    described = inspect.signature(describe)
    self = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    (returns,) = described.return_annotation.__args__
    method.__signature__ = inspect.Signature(
        [self, *described.parameters.values()], return_annotation=returns
    )


class Client:
    """A connection to a warmgraph service, which threads may share.

    `url` and `token` default to WARMGRAPH_URL and WARMGRAPH_TOKEN, and then to what the service
    wrote in its state directory. `timeout` bounds, in seconds, the wait for any reply but those
    of `execute` and `create_snapshot`, which last as long as the queue, the warm-up and the run.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        state_dir: StateDir = None,
        timeout: float | None = DEFAULT_TIMEOUT_S,
    ) -> None:
        self.url = find_url(url, state_dir)
        token = find_token(token, state_dir)
        self._http = httpx.Client(
            **exchange.settings(self.url, token, timeout, httpx.HTTPTransport)
        )

    execute = _blocking(calls.execute)
    plan = _blocking(calls.plan)
    health = _blocking(calls.health)
    snapshots = _blocking(calls.snapshots)
    snapshot = _blocking(calls.snapshot)
    create_snapshot = _blocking(calls.create_snapshot)
    lineage = _blocking(calls.lineage)
    revoke = _blocking(calls.revoke)
    reinstate = _blocking(calls.reinstate)
    delete_snapshot = _blocking(calls.delete_snapshot)
    sparql = _blocking(calls.sparql)
    queries = _blocking(calls.queries)
    query = _blocking(calls.query)
    ontology = _blocking(calls.ontology)
    apply_ontology = _blocking(calls.apply_ontology)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio, with the same arguments and methods. Cancelling a call hangs up."""

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        state_dir: StateDir = None,
        timeout: float | None = DEFAULT_TIMEOUT_S,
    ) -> None:
        self.url = find_url(url, state_dir)
        token = find_token(token, state_dir)
        self._http = httpx.AsyncClient(
            **exchange.settings(self.url, token, timeout, httpx.AsyncHTTPTransport)
        )

    execute = _awaitable(calls.execute)
    plan = _awaitable(calls.plan)
    health = _awaitable(calls.health)
    snapshots = _awaitable(calls.snapshots)
    snapshot = _awaitable(calls.snapshot)
    create_snapshot = _awaitable(calls.create_snapshot)
    lineage = _awaitable(calls.lineage)
    revoke = _awaitable(calls.revoke)
    reinstate = _awaitable(calls.reinstate)
    delete_snapshot = _awaitable(calls.delete_snapshot)
    sparql = _awaitable(calls.sparql)
    queries = _awaitable(calls.queries)
    query = _awaitable(calls.query)
    ontology = _awaitable(calls.ontology)
    apply_ontology = _awaitable(calls.apply_ontology)

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()
