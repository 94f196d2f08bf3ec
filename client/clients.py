"""`Client` and `AsyncClient`: the same calls, sent with and without asyncio."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from .bodies import RunFields, WorkspaceFields
from .discovery import StateDir, find_token, find_url
from .results import Result
from .streams import AsyncStream, Stream
from .transport import AsyncTransport, Listener, Transport
from .wire import calls
from .wire.batches import Batch, Item, Outcome, in_order
from .wire.calls import Call
from .workspaces import AsyncWorkspace, Opening, Workspace

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_TIMEOUT_S = 60.0


def _blocking(describe: Callable[P, Call[T]]) -> Callable[Concatenate["Client", P], T]:
    """Turn a function that describes a request into a `Client` method that sends it."""

    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._transport.send(describe(*args, **kwargs))

    _document(method, describe)
    return method


def _awaitable(
    describe: Callable[P, Call[T]],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    """Turn a function that describes a request into an `AsyncClient` method that sends it."""

    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._transport.send(describe(*args, **kwargs))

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

    Any method may raise `Refused`, `Unreachable` or `ConnectionLost`. No request is sent twice.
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
        self.token = find_token(token, state_dir)
        self._transport = Transport(self.url, self.token, timeout)

    def execute(
        self,
        code: str,
        *,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
        **fields: Unpack[RunFields],
    ) -> Result:
        """Run `code` in a fresh sandbox, as `python main.py` would, and return how it ended.

        The snippet's own failure is a `Result` too. The call waits as long as the service takes.

        Args:
            on_stdout, on_stderr: Called with text as it is written.
            language: "python" unless given; or "bash", "javascript", "c", "cpp", "java" and so on.
            compile_timeout_s: The compiler's limit, 30 s unless given.
            args: The program's arguments, as in `sys.argv[1:]`.
            stdin: Text or bytes for standard input.
            inputs: JSON values to set as globals.
            env: Variables to add to a minimal environment.
            files: Text or bytes to place in the work directory, by relative path.
            fetch: Globs of the files to return in `Result.files`.
            imports: Modules to have warm. Those that the code imports are found anyway.
            packages: Requirements to install, such as "tabulate>=0.9".
            snapshot: The name or id of the snapshot to start from.
            policy, requires, rung: The routing policy, further capabilities, or the one rung to
                use.
            timeout_s, cpu_limit_s, memory_mb: Limits. The defaults are 30 s, none and 1024 MiB.
            callbacks: Names of helpers that the code may call, or your own functions by name.
            labels: Strings to keep with the run's record in the graph.

        Raises:
            Refused: The snippet was not started. `detail` says why, and `fix` what to do.
            Unreachable: No connection was made, so the call is safe to repeat.
            ConnectionLost: No answer came. The snippet may have run.
        """
        return self._transport.execute({"code": code, **fields}, None, on_stdout, on_stderr)

    def stream(self, code: str, **fields: Unpack[RunFields]) -> Stream:
        """Return an iterator over a run: each `Output` as it is written, and last the `Result`.

        The fields are those of `execute`. Leaving the loop ends the run.
        """
        return self._transport.stream({"code": code, **fields}, None)

    def map(self, items: Iterable[Item], **defaults: Unpack[RunFields]) -> list[Outcome]:
        """Run many snippets at once, and return their outcomes in the order of `items`.

        An item is code, or a mapping of the fields of `execute`. `defaults` apply to each item that
        does not give them. An outcome is a `Result`, or a `RefusedItem` if it was not run.
        """
        return in_order(self.map_as_completed(items, **defaults))

    def map_as_completed(
        self, items: Iterable[Item], **defaults: Unpack[RunFields]
    ) -> Generator[tuple[int, Outcome], None, None]:
        """Run many snippets as `map` does, and yield each index and outcome as its run ends.

        Leaving the loop cancels the rest.
        """
        return self._transport.run_batch(Batch(items, defaults))

    def workspace(self, **fields: Unpack[WorkspaceFields]) -> Workspace:
        """Open a workspace, whose variables, imports and files last from one call to the next.

        It is paused after `idle_timeout_s` with no call (1800 unless given), and its next use wakes
        it. It ends when it is closed, or once it has been paused for `retention_s` (7 days unless
        given). The other fields are as in `execute`, and `memory_mb` bounds all that it holds.
        """
        return Workspace(self._transport, self._transport.send(calls.open_workspace(fields))["id"])

    def attach(self, id: str) -> Workspace:
        """Return the open workspace with this id. Raises `Refused` if it is unknown or ended."""
        return Workspace(self._transport, self._transport.send(calls.workspace(id))["id"])

    workspaces = _blocking(calls.workspaces)
    skills = _blocking(calls.skills)
    plan = _blocking(calls.plan)
    health = _blocking(calls.health)
    status = _blocking(calls.status)
    warm = _blocking(calls.warm)
    reap = _blocking(calls.reap)
    doctor = _blocking(calls.doctor)
    whoami = _blocking(calls.whoami)
    tokens = _blocking(calls.tokens)
    create_token = _blocking(calls.create_token)
    revoke_token = _blocking(calls.revoke_token)
    revoke_tokens = _blocking(calls.revoke_tokens)
    snapshots = _blocking(calls.snapshots)
    snapshot = _blocking(calls.snapshot)
    create_snapshot = _blocking(calls.create_snapshot)
    lineage = _blocking(calls.lineage)
    warm_snapshot = _blocking(calls.warm_snapshot)
    revoke = _blocking(calls.revoke)
    reinstate = _blocking(calls.reinstate)
    delete_snapshot = _blocking(calls.delete_snapshot)
    sbom = _blocking(calls.sbom)
    advisories = _blocking(calls.advisories)
    apply_advisories = _blocking(calls.apply_advisories)
    delete_advisory = _blocking(calls.delete_advisory)
    sparql = _blocking(calls.sparql)
    queries = _blocking(calls.queries)
    query = _blocking(calls.query)
    ontology = _blocking(calls.ontology)
    apply_ontology = _blocking(calls.apply_ontology)
    ontology_versions = _blocking(calls.ontology_versions)
    ontology_version = _blocking(calls.ontology_version)
    ontology_changes = _blocking(calls.ontology_changes)
    restore_ontology = _blocking(calls.restore_ontology)

    def close(self) -> None:
        """Close the connections. Workspaces stay open in the service."""
        self._transport.close()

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
        self.token = find_token(token, state_dir)
        self._transport = AsyncTransport(self.url, self.token, timeout)

    async def execute(
        self,
        code: str,
        *,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
        **fields: Unpack[RunFields],
    ) -> Result:
        """Run `code` in a fresh sandbox, as `python main.py` would, and return how it ended.

        See `Client.execute` for the fields. `on_stdout` and `on_stderr` may be async.
        """
        return await self._transport.execute({"code": code, **fields}, None, on_stdout, on_stderr)

    def stream(self, code: str, **fields: Unpack[RunFields]) -> AsyncStream:
        """Return an async iterator over a run: each `Output`, and last the `Result`."""
        return self._transport.stream({"code": code, **fields}, None)

    async def map(self, items: Iterable[Item], **defaults: Unpack[RunFields]) -> list[Outcome]:
        """Run many snippets at once, and return their outcomes in order. See `Client.map`."""
        return in_order([each async for each in self.map_as_completed(items, **defaults)])

    def map_as_completed(
        self, items: Iterable[Item], **defaults: Unpack[RunFields]
    ) -> AsyncGenerator[tuple[int, Outcome], None]:
        """Run many snippets at once, and yield each index and outcome as its run ends."""
        return self._transport.run_batch(Batch(items, defaults))

    def workspace(self, **fields: Unpack[WorkspaceFields]) -> Opening[AsyncWorkspace]:
        """Open a workspace, with `await` or `async with`. See `Client.workspace`."""
        return self._opening(calls.open_workspace(fields))

    def attach(self, id: str) -> Opening[AsyncWorkspace]:
        """Get the open workspace with this id, with `await` or `async with`."""
        return self._opening(calls.workspace(id))

    def _opening(self, call: Call[calls.Json]) -> Opening[AsyncWorkspace]:
        return Opening(
            self._transport, call, lambda reply: AsyncWorkspace(self._transport, reply["id"])
        )

    workspaces = _awaitable(calls.workspaces)
    skills = _awaitable(calls.skills)
    plan = _awaitable(calls.plan)
    health = _awaitable(calls.health)
    status = _awaitable(calls.status)
    warm = _awaitable(calls.warm)
    reap = _awaitable(calls.reap)
    doctor = _awaitable(calls.doctor)
    whoami = _awaitable(calls.whoami)
    tokens = _awaitable(calls.tokens)
    create_token = _awaitable(calls.create_token)
    revoke_token = _awaitable(calls.revoke_token)
    revoke_tokens = _awaitable(calls.revoke_tokens)
    snapshots = _awaitable(calls.snapshots)
    snapshot = _awaitable(calls.snapshot)
    create_snapshot = _awaitable(calls.create_snapshot)
    lineage = _awaitable(calls.lineage)
    warm_snapshot = _awaitable(calls.warm_snapshot)
    revoke = _awaitable(calls.revoke)
    reinstate = _awaitable(calls.reinstate)
    delete_snapshot = _awaitable(calls.delete_snapshot)
    sbom = _awaitable(calls.sbom)
    advisories = _awaitable(calls.advisories)
    apply_advisories = _awaitable(calls.apply_advisories)
    delete_advisory = _awaitable(calls.delete_advisory)
    sparql = _awaitable(calls.sparql)
    queries = _awaitable(calls.queries)
    query = _awaitable(calls.query)
    ontology = _awaitable(calls.ontology)
    apply_ontology = _awaitable(calls.apply_ontology)
    ontology_versions = _awaitable(calls.ontology_versions)
    ontology_version = _awaitable(calls.ontology_version)
    ontology_changes = _awaitable(calls.ontology_changes)
    restore_ontology = _awaitable(calls.restore_ontology)

    async def aclose(self) -> None:
        """Close the connections. Workspaces stay open in the service."""
        await self._transport.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()
