"""A workspace whose process is on a node."""

from collections.abc import AsyncIterator
from time import monotonic
from typing import Any

from ...sandboxes.egress.proxy import Network
from ...sandboxes.guest.system.session_messages import SessionKind
from ...sandboxes.protocol import Channel, Job, SandboxResult
from ...sandboxes.workspaces import Ended, Resident, Session
from . import wire
from .node import Node, NodeLost
from .sessions import RemoteSession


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
        self.is_freezing = False  # which ends its process's life as a workspace, and is no death
        host.residents[number] = self

    def hear(self, memory_bytes: int, file_bytes: int, ended: str | None) -> None:
        """Take in the node's report of the process's size, and of its end if it has ended."""
        self.memory_bytes, self.file_bytes = memory_bytes, file_bytes
        if ended and not self.ended:
            self.ended = ended
            del self.host.residents[self._number]
            if not self.is_freezing:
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

    def close(self, reason: str) -> None:
        if not self.ended:
            self.ended = reason
            del self.host.residents[self._number]
            self.host.tell("resident", self._number, "close", reason)

    async def ask(self, *what: Any, chunks: AsyncIterator[bytes] | None = None) -> Any:
        """Have the node do one action on this workspace, and return the answer."""
        call = self.host.new_call()
        call.chunks = chunks
        try:
            return await self.host.ask("resident", self._number, *what, call=call)
        except NodeLost as loss:
            raise Ended(str(loss)) from None
