"""A workspace as an object, with and without asyncio. It is usable while its client is open."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, Generic, Self, TypeVar, Unpack

from .bodies import CallFields
from .commands import AsyncCommandMethods, CommandMethods
from .errors import Refused
from .files import AsyncFileMethods, FileMethods
from .results import Result
from .streams import AsyncStream, Stream
from .transport import AsyncTransport, Listener, Transport
from .wire import calls
from .wire.calls import Call, Json

C = TypeVar("C", bound=AbstractAsyncContextManager[Any])

ENDED_CODES = ("workspace_ended", "unknown_workspace")


class Workspace(CommandMethods, FileMethods):
    """Keeps variables, imports and files between calls. Leaving its `with` block deletes it."""

    def __init__(self, transport: Transport, id: str) -> None:
        self._transport, self.id = transport, id

    def execute(
        self,
        code: str,
        *,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
        **fields: Unpack[CallFields],
    ) -> Result:
        """Run `code` with the variables, imports and files that earlier calls left.

        The fields are those of `Client.execute`, less `snapshot`, `policy`, `requires` and `rung`.
        Calls run one at a time. If the result has `state_lost`, only the files are left.
        """
        return self._transport.execute({"code": code, **fields}, self.id, on_stdout, on_stderr)

    def stream(self, code: str, **fields: Unpack[CallFields]) -> Stream:
        """Return an iterator over a call: each `Output` as it is written, and last the `Result`.

        Cancelling interrupts the code, and keeps the state if it can.
        """
        return self._transport.stream({"code": code, **fields}, self.id)

    def branch(self, count: int = 1, *, allow_dropping: bool = False) -> "Branches":
        """Fork the workspace, memory and files, into `count` independent ones, and keep it too.

        Where no fork can carry its state, as with a live thread, it is copied. That raises
        `Refused` if a variable cannot be pickled, unless `allow_dropping` is given.
        """
        reply = self._transport.send(calls.branch(self.id, count, allow_dropping))
        made = (Workspace(self._transport, each["id"]) for each in reply["workspaces"])
        return Branches(made, reply)

    def pause(self) -> Json:
        """Save the workspace to disk and end its processes. Its next use wakes it."""
        return self._transport.send(calls.pause(self.id))

    def rollback(self, snapshot: str) -> Json:
        """Go back to the variables and files of a branch point, such as `branches.snapshot`."""
        return self._transport.send(calls.rollback(self.id, snapshot))

    def info(self) -> Json:
        """Return the workspace's description. If it has ended, `Refused` says when and why."""
        return self._transport.send(calls.workspace(self.id))

    def close(self) -> None:
        """Delete the workspace, unless it has ended already. Its branches live on."""
        with _unless_ended():
            self._transport.send(calls.delete_workspace(self.id))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Workspace {self.id}>"


class AsyncWorkspace(AsyncCommandMethods, AsyncFileMethods):
    """`Workspace` for asyncio, with the same methods."""

    def __init__(self, transport: AsyncTransport, id: str) -> None:
        self._transport, self.id = transport, id

    async def execute(
        self,
        code: str,
        *,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
        **fields: Unpack[CallFields],
    ) -> Result:
        """Run `code` with the state that earlier calls left. See `Workspace.execute`."""
        return await self._transport.execute(
            {"code": code, **fields}, self.id, on_stdout, on_stderr
        )

    def stream(self, code: str, **fields: Unpack[CallFields]) -> AsyncStream:
        """Return an async iterator over a call: each `Output`, and last the `Result`."""
        return self._transport.stream({"code": code, **fields}, self.id)

    def branch(self, count: int = 1, *, allow_dropping: bool = False) -> "Opening[AsyncBranches]":
        """Fork the workspace into `count` independent ones, with `await` or `async with`."""

        def wrap(reply: Json) -> AsyncBranches:
            made = (AsyncWorkspace(self._transport, each["id"]) for each in reply["workspaces"])
            return AsyncBranches(made, reply)

        return Opening(self._transport, calls.branch(self.id, count, allow_dropping), wrap)

    async def pause(self) -> Json:
        """Save the workspace to disk and end its processes. Its next use wakes it."""
        return await self._transport.send(calls.pause(self.id))

    async def rollback(self, snapshot: str) -> Json:
        """Go back to the variables and files of a branch point, such as `branches.snapshot`."""
        return await self._transport.send(calls.rollback(self.id, snapshot))

    async def info(self) -> Json:
        """Return the workspace's description. If it has ended, `Refused` says when and why."""
        return await self._transport.send(calls.workspace(self.id))

    async def aclose(self) -> None:
        """Delete the workspace, unless it has ended already. Its branches live on."""
        with _unless_ended():
            await self._transport.send(calls.delete_workspace(self.id))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<AsyncWorkspace {self.id}>"


class Branches(list[Workspace]):
    """The workspaces that one `branch` made, as a list.

    `snapshot` is the branch point's id, and `method` is "fork" or "copy". A copy has the `reason`
    for that, and the names that were `dropped`. Leaving a `with` block deletes those still listed.
    """

    def __init__(self, workspaces: Iterable[Workspace], reply: Json) -> None:
        super().__init__(workspaces)
        self.snapshot: str = reply["snapshot"]
        self.method: str = reply["method"]
        self.dropped: list[str] = reply["dropped"]
        self.reason: str | None = reply["reason"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        for workspace in self:
            workspace.close()


class AsyncBranches(list[AsyncWorkspace]):
    """`Branches` for asyncio."""

    def __init__(self, workspaces: Iterable[AsyncWorkspace], reply: Json) -> None:
        super().__init__(workspaces)
        self.snapshot: str = reply["snapshot"]
        self.method: str = reply["method"]
        self.dropped: list[str] = reply["dropped"]
        self.reason: str | None = reply["reason"]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        for workspace in self:
            await workspace.aclose()


class Opening(Generic[C]):
    """A request that opens workspaces. `await` keeps them, and `async with` deletes them after."""

    def __init__(
        self, transport: AsyncTransport, call: Call[Json], wrap: Callable[[Json], C]
    ) -> None:
        self._transport, self._call, self._wrap = transport, call, wrap

    def __await__(self) -> Generator[Any, None, C]:
        return self._wrap((yield from self._transport.send(self._call).__await__()))

    async def __aenter__(self) -> C:
        self._opened = await self
        return self._opened

    async def __aexit__(self, *exc_info: Any) -> None:
        await self._opened.__aexit__(*exc_info)


@contextmanager
def _unless_ended() -> Iterator[None]:
    """Ignore a refusal that says that the workspace is already gone."""
    try:
        yield
    except Refused as refusal:
        if refusal.code not in ENDED_CODES:
            raise
