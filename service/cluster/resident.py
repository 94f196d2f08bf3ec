"""A workspace whose process is on a node."""

from collections.abc import AsyncIterable, AsyncIterator, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

from ...sandboxes.egress.proxy import Network
from ...sandboxes.guest.system.messages.file_log import ReplayKind, ScanKind
from ...sandboxes.guest.system.messages.sessions import SessionKind
from ...sandboxes.protocol import Channel, Job, Limits, SandboxResult
from ...sandboxes.workspaces import Ended, Resident, Session, Sink
from . import wire
from .node import Node, NodeLost
from .sessions import RemoteSession
from .wire import ParentFacts


class RemoteResident(Resident):
    """A `Resident` that forwards each method to its node."""

    def __init__(
        self, host: Node, number: int, memory_bytes: int, file_bytes: int, age_s: float | None
    ) -> None:
        super().__init__()
        self.host, self._number = host, number
        self.node = host.name
        self.memory_bytes, self.file_bytes = memory_bytes, file_bytes
        self.container_started_at = None if age_s is None else monotonic() - age_s
        self._is_freezing = False
        host.residents[number] = self

    def handle_event(self, memory_bytes: int, file_bytes: int, ended: str | None) -> None:
        """Take in the node's report of the process's size, and of its end if it has ended."""
        self.memory_bytes, self.file_bytes = memory_bytes, file_bytes
        if ended and not self.ended:
            self.ended = ended
            del self.host.residents[self._number]
            if not self._is_freezing:
                self.on_death(ended)

    async def execute(self, job: Job, channel: Channel) -> SandboxResult:
        sent = wire.pack_job(job, snapshot=None)
        try:
            return await self.host.run(channel, "call", self._number, sent)
        except NodeLost as loss:
            raise Ended(str(loss)) from None

    async def connect(self, kind: SessionKind, memory_bytes: int | None = None) -> Session:
        return RemoteSession(self.host, await self.ask("connect", kind, memory_bytes))

    async def use_network(self, network: Network) -> dict[str, str]:
        return await self.ask("use_network", network.access)

    async def imported(self, modules: list[str]) -> list[str]:
        return await self.ask("imported", modules)

    async def add_layer(self, directory: str) -> None:
        await self.ask("add_layer", directory)

    async def save_files(self, kind: ScanKind, sink: Sink) -> tuple[int, str | None]:
        return await self.ask("save_files", kind, sink=sink)

    async def restore_files(self, kind: ReplayKind, log: AsyncIterable[bytes]) -> None:
        await self.ask("restore_files", kind, chunks=log)

    async def digest_variables(self, limits: Limits) -> dict[str, str]:
        return await self.ask("digest_variables", limits)

    async def save_variables(
        self,
        sink: Sink,
        limits: Limits,
        digests: dict[str, str],
        most_bytes: int,
        settings: list[dict[str, str]],
    ) -> dict[str, str]:
        return await self.ask("save_variables", limits, digests, most_bytes, settings, sink=sink)

    async def load_variables(
        self, save: AsyncIterable[bytes], limits: Limits, env: dict[str, str]
    ) -> dict[str, str]:
        return await self.ask("load_variables", limits, env, chunks=save)

    def stop(self, reason: str) -> None:
        self.host.tell("resident", self._number, "stop", reason)

    async def freeze(self, rung: str, point: bytes, life_s: float) -> ParentFacts:
        """Have the node turn the process into a branch point's parent, and return its facts.

        That ends it as a workspace, which is reported as a death only if the freezing fails.
        """
        self._is_freezing = True
        try:
            return await self.ask("freeze", rung, point, life_s)
        except Exception:
            self._is_freezing = False
            if self.ended:
                self.on_death(self.ended)
            raise

    def close(self, reason: str) -> None:
        if not self.ended:
            self.ended = reason
            del self.host.residents[self._number]
            self.host.tell("resident", self._number, "close", reason)

    async def ask(
        self, *what: Any, chunks: AsyncIterable[bytes] | None = None, sink: Sink | None = None
    ) -> Any:
        """Have the node do one action on this workspace, and return the answer.

        A failure of `chunks` or `sink` is the front's own, and is raised as it was.
        """
        failures: list[Exception] = []

        async def read() -> AsyncIterator[bytes]:
            with _noting(failures):
                assert chunks
                async for chunk in chunks:
                    yield chunk

        async def write(data: bytes) -> None:
            with _noting(failures):
                assert sink
                await sink(data)

        call = self.host.new_call()
        call.chunks, call.sink = read(), write
        try:
            return await self.host.ask("resident", self._number, *what, call=call)
        except NodeLost as loss:
            raise Ended(str(loss)) from None
        except Exception as failure:
            raise (failures[0] if failures else failure) from None


@contextmanager
def _noting(failures: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as failure:
        failures.append(failure)
        raise
