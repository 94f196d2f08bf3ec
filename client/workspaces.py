"""A workspace as an object, with and without asyncio. It is usable while its client is open."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, Generic, Self, TypeVar, Unpack

from . import calls, transfers
from .bodies import CallFields
from .calls import Call, Json
from .errors import Refused
from .links import AsyncLink, Link, Listener
from .results import Result
from .streams import AsyncStream, Stream
from .transfers import LocalFile

C = TypeVar("C", bound=AbstractAsyncContextManager[Any])

ENDED_CODES = ("workspace_ended", "unknown_workspace")


class Workspace:
    """Keeps variables, imports and files between calls. Leaving its `with` block deletes it."""

    def __init__(self, link: Link, id: str) -> None:
        self._link, self.id = link, id

    def execute(
        self,
        code: str,
        *,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
        **fields: Unpack[CallFields],
    ) -> Result:
        """As `Client.execute`, after the calls before. `state_lost` says if it did not survive."""
        return self._link.execute({"code": code, **fields}, self.id, on_stdout, on_stderr)

    def stream(self, code: str, **fields: Unpack[CallFields]) -> Stream:
        """As `Client.stream`. Cancelling interrupts the code, and keeps the state if it can."""
        return self._link.stream({"code": code, **fields}, self.id)

    def upload(self, path: str, content: bytes | str) -> None:
        """Write a file of the work directory, whole or not at all. Text is saved as UTF-8."""
        self._link.send(calls.upload(self.id, path, content))

    def upload_from(self, path: str, source: LocalFile) -> None:
        """As `upload`, from a local file of any size."""
        with transfers.reading(source) as file:
            self._link.send(calls.upload(self.id, path, transfers.chunks(file)))

    def download(self, path: str) -> bytes:
        """Read a file of the work directory."""
        return self._link.send(calls.download(self.id, path))

    def download_to(self, path: str, target: LocalFile) -> None:
        """As `download`, into a local file. A path is replaced whole or not at all."""
        call = calls.download(self.id, path)
        with self._link.receiving(call) as response, transfers.writing(target) as file:
            file.writelines(response.iter_bytes())

    def branch(self, count: int = 1) -> "Branches":
        """Fork it, memory and files, into `count` independent workspaces. It goes on too."""
        reply = self._link.send(calls.branch(self.id, count))
        made = (Workspace(self._link, each["id"]) for each in reply["workspaces"])
        return Branches(made, reply["snapshot"])

    def info(self) -> Json:
        """Describe it. If it has ended, the refusal says when and why."""
        return self._link.send(calls.workspace(self.id))

    def close(self) -> None:
        """Delete it, unless it has ended already. Its branches live on."""
        with _unless_ended():
            self._link.send(calls.delete_workspace(self.id))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Workspace {self.id}>"


class AsyncWorkspace:
    """`Workspace` for asyncio, with the same methods."""

    def __init__(self, link: AsyncLink, id: str) -> None:
        self._link, self.id = link, id

    async def execute(
        self,
        code: str,
        *,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
        **fields: Unpack[CallFields],
    ) -> Result:
        return await self._link.execute({"code": code, **fields}, self.id, on_stdout, on_stderr)

    def stream(self, code: str, **fields: Unpack[CallFields]) -> AsyncStream:
        return self._link.stream({"code": code, **fields}, self.id)

    async def upload(self, path: str, content: bytes | str) -> None:
        await self._link.send(calls.upload(self.id, path, content))

    async def upload_from(self, path: str, source: LocalFile) -> None:
        with transfers.reading(source) as file:
            await self._link.send(calls.upload(self.id, path, transfers.chunks_off_the_loop(file)))

    async def download(self, path: str) -> bytes:
        return await self._link.send(calls.download(self.id, path))

    async def download_to(self, path: str, target: LocalFile) -> None:
        from asyncio import to_thread

        async with self._link.receiving(calls.download(self.id, path)) as response:
            with transfers.writing(target) as file:
                async for chunk in response.aiter_bytes():
                    await to_thread(file.write, chunk)

    def branch(self, count: int = 1) -> "Opening[AsyncBranches]":
        def wrap(reply: Json) -> AsyncBranches:
            made = (AsyncWorkspace(self._link, each["id"]) for each in reply["workspaces"])
            return AsyncBranches(made, reply["snapshot"])

        return Opening(self._link, calls.branch(self.id, count), wrap)

    async def info(self) -> Json:
        return await self._link.send(calls.workspace(self.id))

    async def aclose(self) -> None:
        with _unless_ended():
            await self._link.send(calls.delete_workspace(self.id))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<AsyncWorkspace {self.id}>"


class Branches(list[Workspace]):
    """`snapshot` is the branch point's id. Leaving a `with` block deletes those still listed."""

    def __init__(self, workspaces: Iterable[Workspace], snapshot: str) -> None:
        super().__init__(workspaces)
        self.snapshot = snapshot

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        for workspace in self:
            workspace.close()


class AsyncBranches(list[AsyncWorkspace]):
    """`Branches` for asyncio."""

    def __init__(self, workspaces: Iterable[AsyncWorkspace], snapshot: str) -> None:
        super().__init__(workspaces)
        self.snapshot = snapshot

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        for workspace in self:
            await workspace.aclose()


class Opening(Generic[C]):
    """`await` it to keep what it opens, or use `async with` to have that deleted afterwards."""

    def __init__(self, link: AsyncLink, call: Call[Json], wrap: Callable[[Json], C]) -> None:
        self._link, self._call, self._wrap = link, call, wrap

    def __await__(self) -> Generator[Any, None, C]:
        return self._wrap((yield from self._link.send(self._call).__await__()))

    async def __aenter__(self) -> C:
        self._opened = await self
        return self._opened

    async def __aexit__(self, *exc_info: Any) -> None:
        await self._opened.__aexit__(*exc_info)


@contextmanager
def _unless_ended() -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        if refusal.code not in ENDED_CODES:
            raise
