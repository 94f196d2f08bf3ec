"""Carrying one granted request or tunnel, within the cell's limits and while the grant stands."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from typing import Any, Protocol

import h11

from . import messages
from .access import Carried, Grant, NetworkEvent, NetworkLimits, ProxyRefusal, Reached
from .client_hello import ClientHello
from .dialling import Dialler
from .masking import SecretMask
from .origins import Origin
from .streams import Streams

CONNECT_S = 20
_GREETING_PIECE = 1 << 13  # little, since a greeting in tiny records is slow to read
_TLS_ACCESS_DENIED = bytes([21, 3, 3, 0, 2, 2, 49])


class ConnectionOwner(Protocol):
    """What a connection needs of the cell that it comes from."""

    dialler: Dialler
    dialling: asyncio.Semaphore

    @property
    def limits(self) -> NetworkLimits: ...

    @property
    def edition(self) -> object:
        """A value that changes whenever open connections have to be judged again."""

    async def judge(self, target: Origin | str) -> Grant: ...

    async def note(self, event: NetworkEvent) -> None: ...

    def check_limits(self, new_bytes: int = 0) -> None:
        """Count bytes, and raise ProxyRefusal if the cell is past a limit."""


class Transfer:
    """A guest's connection with a grant. `target` is what was judged, as of `edition`."""

    def __init__(
        self,
        guest: Streams,
        owner: ConnectionOwner,
        target: Origin | str,
        grant: Grant,
        edition: object,
        on_activity: Callable[[], None],
    ) -> None:
        self.grant = grant
        self.has_answered = False
        self._guest = guest
        self._owner = owner
        self._target = target
        self._edition = edition
        self._on_activity = on_activity
        self._destination: Streams | None = None
        self._sent = self._received = 0

    async def tunnel(self, early: bytes) -> None:
        """Answer a CONNECT, and carry TLS both ways once its greeting names the granted host."""
        origin = self.grant.origin
        destination = await self._dial(is_tunnel=True)
        self._guest.queue(messages.ESTABLISHED)
        self.has_answered = True
        if not (first := early or await self._guest.read(_GREETING_PIECE)):
            return
        hello = ClientHello()
        try:
            hello.feed(first)
            while not hello.is_read:
                hello.feed(await self._guest.read(_GREETING_PIECE))
            is_unnamed_address = hello.server_name is None and origin.is_address
            if hello.server_name != origin.host and not is_unnamed_address:
                raise ValueError("its TLS greeting does not name that host")
        except ValueError as fault:
            self._guest.queue(_TLS_ACCESS_DENIED)
            raise ProxyRefusal(403, f"The tunnel to {origin} was closed: {fault}.") from None
        await self._count(len(hello.data), is_sent=True)
        destination.queue(hello.data)
        await _until_answered(
            self._copy(self._guest, destination), self._copy(destination, self._guest)
        )

    async def forward(self, server: h11.Connection, request: h11.Request, path: str) -> None:
        """Make the request that `server` has read, and pass the answer back, even a redirect."""
        destination = await self._dial(is_tunnel=False)
        client = messages.new_parser(h11.CLIENT)
        upstream = self._owner.dialler.upstream_for(self.grant)
        head = client.send(messages.onward_request(request, self.grant, path, upstream)) or b""
        await self._count(len(head) + len(server.trailing_data[0]), is_sent=True)
        destination.queue(head)
        await _until_answered(
            self._send_body(server, client, destination),
            self._pass_answer(server, client, destination),
        )

    def close(self) -> Carried | None:
        """Close the connection to the destination, if there was one, and return its bytes."""
        if not self._destination:
            return None
        self._destination.close()
        return Carried(self.grant.destination, self._sent, self._received)

    async def _dial(self, is_tunnel: bool) -> Streams:
        dialler, grant = self._owner.dialler, self.grant
        async with asyncio.timeout(CONNECT_S), self._owner.dialling:
            self._destination = await dialler.dial(grant, is_tunnel)
            if grant.origin.scheme == "https" and not is_tunnel:
                await dialler.start_tls(self._destination, grant.origin)
        await self._owner.note(Reached(grant.destination))
        return self._destination

    async def _copy(self, source: Streams, target: Streams) -> None:
        while data := await self._read(source):
            await target.write([data])
        target.end_writing()

    async def _send_body(
        self, server: h11.Connection, client: h11.Connection, destination: Streams
    ) -> None:
        try:
            while isinstance(event := await self._next_event(server, self._guest), h11.Data):
                await destination.write(client.send_with_data_passthrough(event))
        except h11.RemoteProtocolError:
            raise ProxyRefusal(400, "The request's body is malformed or incomplete.") from None
        await destination.write(client.send_with_data_passthrough(h11.EndOfMessage()))

    async def _pass_answer(
        self, server: h11.Connection, client: h11.Connection, destination: Streams
    ) -> None:
        async def send(event: h11.Event) -> None:
            await self._guest.write(server.send_with_data_passthrough(event))

        mask = SecretMask(self.grant.secret) if self.grant.secret else None
        while not isinstance(event := await self._next_event(client, destination), h11.Response):
            if not isinstance(event, h11.InformationalResponse):
                raise ConnectionResetError
            if server.they_are_waiting_for_100_continue:
                await send(h11.InformationalResponse(status_code=100, headers=[]))
        response = messages.onward_response(event, self.grant, isinstance(self._target, str), mask)
        self.has_answered = True
        await send(response)
        async for piece in self._body_of(event, client, destination):
            if data := mask.feed(piece) if mask else piece:
                await send(h11.Data(data))
        if mask and mask.rest():
            await send(h11.Data(mask.rest()))
        await send(h11.EndOfMessage())

    async def _body_of(
        self, response: h11.Response, client: h11.Connection, source: Streams
    ) -> AsyncIterator[bytes]:
        """Yield an answer's body. If its length is known, the rest is spared h11's copying."""
        headers = dict(response.headers)
        length = None if b"transfer-encoding" in headers else headers.get(b"content-length")
        while isinstance(event := await self._next_event(client, source), h11.Data):
            yield event.data
            if length is not None:
                left = int(length) - len(event.data)
                while left:
                    if not (data := (await self._read(source))[:left]):
                        raise ConnectionResetError
                    left -= len(data)
                    yield data
                return

    async def _next_event(self, parser: h11.Connection, source: Streams) -> object:
        await asyncio.sleep(0)  # one read may hold thousands of chunks, and other cells are waiting
        while (event := parser.next_event()) is h11.NEED_DATA:
            parser.receive_data(await self._read(source))
        return event

    async def _read(self, source: Streams) -> bytes:
        if data := await source.read():
            await self._count(len(data), is_sent=source is self._guest)
        return data

    async def _count(self, size: int, is_sent: bool) -> None:
        """Count bytes that are about to pass. After an edit or a new call, judge them first."""
        while (edition := self._owner.edition) != self._edition:
            grant = await self._owner.judge(self._target)
            if grant != self.grant:
                raise ProxyRefusal(403, f"The grant of {grant.origin} has changed. Try again.")
            await self._owner.note(Reached(grant.destination))
            self._edition = edition
        self._owner.check_limits(size)
        if is_sent:
            self._sent += size
        else:
            self._received += size
        self._on_activity()


async def _until_answered(
    sending: Coroutine[Any, Any, None], answering: Coroutine[Any, Any, None]
) -> None:
    """Run both until the answer is complete or either is refused.

    A destination may answer and close before it has read all, so that does not end the answer.
    """
    sender, answerer = asyncio.create_task(sending), asyncio.create_task(answering)
    try:
        await asyncio.wait([sender, answerer], return_when=asyncio.FIRST_COMPLETED)
        if sender.done():
            with suppress(OSError):
                sender.result()
        await answerer
    finally:
        sender.cancel()
        answerer.cancel()
        await asyncio.gather(sender, answerer, return_exceptions=True)
