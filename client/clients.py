"""`Client` and `AsyncClient`: the same calls, sent with and without asyncio."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from . import calls
from .batches import Batch, Item, Outcome, in_order
from .bodies import RunFields, WorkspaceFields
from .calls import Call
from .discovery import StateDir, find_token, find_url
from .links import AsyncLink, Link, Listener
from .results import Result
from .streams import AsyncStream, Stream
from .workspaces import AsyncWorkspace, Opening, Workspace

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_TIMEOUT_S = 60.0


def _blocking(describe: Callable[P, Call[T]]) -> Callable[Concatenate["Client", P], T]:
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._link.send(describe(*args, **kwargs))

    _document(method, describe)
    return method


def _awaitable(
    describe: Callable[P, Call[T]],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._link.send(describe(*args, **kwargs))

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
    that have to wait for a queue, a warm-up or a run.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        state_dir: StateDir = None,
        timeout: float | None = DEFAULT_TIMEOUT_S,
    ) -> None:
        self.url, self.token = find_url(url, state_dir), find_token(token, state_dir)
        self._link = Link(self.url, self.token, timeout)

    def execute(
        self,
        code: str,
        *,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
        **fields: Unpack[RunFields],
    ) -> Result:
        """Run `code` as `python main.py` would. Its own failure is a result, not an exception.

        `on_stdout` and `on_stderr` get text as it is written. The call waits for as long as the
        service takes, and is never sent twice.
        """
        return self._link.execute({"code": code, **fields}, None, on_stdout, on_stderr)

    def stream(self, code: str, **fields: Unpack[RunFields]) -> Stream:
        """As `execute`, to iterate over: each `Output` as it is written, and last the `Result`."""
        return self._link.stream({"code": code, **fields}, None)

    def map(self, items: Iterable[Item], **defaults: Unpack[RunFields]) -> list[Outcome]:
        """Run each item, which is code or a mapping of fields. The outcomes are in their order."""
        return in_order(self.map_as_completed(items, **defaults))

    def map_as_completed(
        self, items: Iterable[Item], **defaults: Unpack[RunFields]
    ) -> Generator[tuple[int, Outcome], None, None]:
        """As `map`, but each index and outcome as its run ends. Leaving early cancels the rest."""
        return self._link.run_batch(Batch(items, defaults))

    def workspace(self, **fields: Unpack[WorkspaceFields]) -> Workspace:
        """Open a workspace, whose variables, imports and files last from one call to the next."""
        return Workspace(self._link, self._link.send(calls.open_workspace(fields))["id"])

    def attach(self, id: str) -> Workspace:
        """The workspace with this id, which is already open."""
        return Workspace(self._link, self._link.send(calls.workspace(id))["id"])

    workspaces = _blocking(calls.workspaces)
    skills = _blocking(calls.skills)
    plan = _blocking(calls.plan)
    health = _blocking(calls.health)
    status = _blocking(calls.status)
    warm = _blocking(calls.warm)
    reap = _blocking(calls.reap)
    doctor = _blocking(calls.doctor)
    whoami = _blocking(calls.whoami)
    create_token = _blocking(calls.create_token)
    revoke_tokens = _blocking(calls.revoke_tokens)
    snapshots = _blocking(calls.snapshots)
    snapshot = _blocking(calls.snapshot)
    create_snapshot = _blocking(calls.create_snapshot)
    lineage = _blocking(calls.lineage)
    warm_snapshot = _blocking(calls.warm_snapshot)
    revoke = _blocking(calls.revoke)
    reinstate = _blocking(calls.reinstate)
    delete_snapshot = _blocking(calls.delete_snapshot)
    sparql = _blocking(calls.sparql)
    queries = _blocking(calls.queries)
    query = _blocking(calls.query)
    ontology = _blocking(calls.ontology)
    apply_ontology = _blocking(calls.apply_ontology)

    def close(self) -> None:
        self._link.close()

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
        self.url, self.token = find_url(url, state_dir), find_token(token, state_dir)
        self._link = AsyncLink(self.url, self.token, timeout)

    async def execute(
        self,
        code: str,
        *,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
        **fields: Unpack[RunFields],
    ) -> Result:
        """As `Client.execute`. `on_stdout` and `on_stderr` may be async."""
        return await self._link.execute({"code": code, **fields}, None, on_stdout, on_stderr)

    def stream(self, code: str, **fields: Unpack[RunFields]) -> AsyncStream:
        """As `Client.stream`, for `async for`."""
        return self._link.stream({"code": code, **fields}, None)

    async def map(self, items: Iterable[Item], **defaults: Unpack[RunFields]) -> list[Outcome]:
        """As `Client.map`."""
        return in_order([each async for each in self.map_as_completed(items, **defaults)])

    def map_as_completed(
        self, items: Iterable[Item], **defaults: Unpack[RunFields]
    ) -> AsyncGenerator[tuple[int, Outcome], None]:
        """As `Client.map_as_completed`, for `async for`."""
        return self._link.run_batch(Batch(items, defaults))

    def workspace(self, **fields: Unpack[WorkspaceFields]) -> Opening[AsyncWorkspace]:
        """As `Client.workspace`, for `await` or `async with`."""
        return self._opening(calls.open_workspace(fields))

    def attach(self, id: str) -> Opening[AsyncWorkspace]:
        """As `Client.attach`, for `await` or `async with`."""
        return self._opening(calls.workspace(id))

    def _opening(self, call: Call[calls.Json]) -> Opening[AsyncWorkspace]:
        return Opening(self._link, call, lambda reply: AsyncWorkspace(self._link, reply["id"]))

    workspaces = _awaitable(calls.workspaces)
    skills = _awaitable(calls.skills)
    plan = _awaitable(calls.plan)
    health = _awaitable(calls.health)
    status = _awaitable(calls.status)
    warm = _awaitable(calls.warm)
    reap = _awaitable(calls.reap)
    doctor = _awaitable(calls.doctor)
    whoami = _awaitable(calls.whoami)
    create_token = _awaitable(calls.create_token)
    revoke_tokens = _awaitable(calls.revoke_tokens)
    snapshots = _awaitable(calls.snapshots)
    snapshot = _awaitable(calls.snapshot)
    create_snapshot = _awaitable(calls.create_snapshot)
    lineage = _awaitable(calls.lineage)
    warm_snapshot = _awaitable(calls.warm_snapshot)
    revoke = _awaitable(calls.revoke)
    reinstate = _awaitable(calls.reinstate)
    delete_snapshot = _awaitable(calls.delete_snapshot)
    sparql = _awaitable(calls.sparql)
    queries = _awaitable(calls.queries)
    query = _awaitable(calls.query)
    ontology = _awaitable(calls.ontology)
    apply_ontology = _awaitable(calls.apply_ontology)

    async def aclose(self) -> None:
        await self._link.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()
