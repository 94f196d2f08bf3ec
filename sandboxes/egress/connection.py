"""One connection from a guest: its request is read, judged, and then carried or refused.

It takes one request and is closed, so no second request can follow on the first one's grant.
"""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import h11

from ..guest.system import proxy_variables
from . import messages
from .access import ProxyRefusal, TurnedAway
from .origins import Origin, split_url
from .streams import Streams
from .transfer import CONNECT_S, ConnectionOwner, Transfer

T = TypeVar("T")

_OWN = Origin("http", *proxy_variables.ADDRESS)
_LINGER_S = 1
_ECHOING_METHODS = (b"TRACE", b"TRACK", b"OPTIONS")
_CAUSES: dict[type, str] = {
    socket.gaierror: "its name does not resolve",
    ConnectionRefusedError: "it refused the connection",
    OSError: "it cannot be reached",
}


class GuestConnection:
    """Serves one connection. With `refusal`, it only reads the request and answers with that."""

    def __init__(
        self, guest: Streams, owner: ConnectionOwner, refusal: ProxyRefusal | None = None
    ) -> None:
        self._guest = guest
        self._owner = owner
        self._refusal = refusal
        self._parser = messages.new_parser(h11.SERVER)
        self._deadline = asyncio.timeout(None)
        self._host = ""  # for the record, once the request has named one
        self._transfer: Transfer | None = None

    async def serve(self) -> None:
        """Carry the guest's request or tunnel, or tell it why not, and close both sides."""
        try:
            try:
                async with self._deadline:
                    self._allow_idle_time()
                    await self._serve_request()
                    await self._guest.flush()
            except (ProxyRefusal, OSError, h11.ProtocolError) as failure:
                await self._refuse(self._explained(failure))
            await self._linger()
        finally:
            self._guest.close()
            if self._transfer and (carried := self._transfer.close()):
                await self._owner.note(carried)

    async def _serve_request(self) -> None:
        if not (request := await self._read_head()):
            return
        target = request.target.decode()
        if request.method == b"CONNECT":
            await self._serve_connect(target)
        elif target.startswith("/"):
            await self._serve_by_name(request, target)
        else:
            origin, path = _parsed(split_url, target)
            if origin == _OWN:  # from a client that overlooks NO_PROXY
                await self._serve_by_name(request, path)
            else:
                await self._serve_by_origin(request, origin, path)

    async def _read_head(self) -> h11.Request | None:
        """Return the request's head, or None if the guest has closed without sending one."""
        try:
            while (event := self._parser.next_event()) is h11.NEED_DATA:
                self._parser.receive_data(await self._guest.read(messages.LONGEST_HEAD))
        except h11.RemoteProtocolError as cause:
            reason = "The proxy takes HTTP/1.1 requests, with a head of up to 64 KiB."
            raise ProxyRefusal(431 if cause.error_status_hint == 431 else 400, reason) from None
        if not isinstance(event, h11.Request):
            return None
        if dict(event.headers).keys() >= messages.FRAMING:
            raise ProxyRefusal(400, "Give Content-Length or Transfer-Encoding, and not both.")
        return event

    async def _judge(self, target: Origin | str) -> Transfer:
        """Return the transfer that a target's grant allows. Nothing is resolved before this."""
        if isinstance(target, Origin):
            self._host = target.authority
        if self._refusal:
            raise self._refusal
        owner = self._owner
        owner.check_limits()
        edition = owner.edition
        grant = await owner.judge(target)
        self._host = grant.origin.authority
        self._transfer = Transfer(self._guest, owner, target, grant, edition, self._allow_idle_time)
        return self._transfer

    async def _serve_by_origin(self, request: h11.Request, origin: Origin, path: str) -> None:
        transfer = await self._judge(origin)
        host = dict(request.headers).get(b"host")
        if host is not None and _parsed(Origin.of, origin.scheme, host.decode("latin-1")) != origin:
            raise ProxyRefusal(403, f"The Host header must name {origin.host_header}.")
        await transfer.forward(self._parser, request, path)

    async def _serve_by_name(self, request: h11.Request, target: str) -> None:
        """Serve a request under a destination's base URL, which is the only kind with a secret."""
        if not (found := proxy_variables.split_path(target)):
            reason = "This is a proxy. Use it through HTTP_PROXY, HTTPS_PROXY or a base URL."
            raise ProxyRefusal(400, reason)
        name, path = found
        transfer = await self._judge(name)
        method = request.method.upper()
        if method in _ECHOING_METHODS and transfer.grant.secret:
            raise ProxyRefusal(403, f"{method.decode()} may echo a secret, so it is not sent one.")
        await transfer.forward(self._parser, request, path)

    async def _serve_connect(self, authority: str) -> None:
        """Open a tunnel to an https origin. For an http one, read and check the request inside."""
        secure = _parsed(Origin.of, "https", authority)
        try:
            transfer = await self._judge(secure)
        except ProxyRefusal as refusal:
            try:
                transfer = await self._judge(secure._replace(scheme="http"))
            except ProxyRefusal:
                raise refusal from None
        origin = transfer.grant.origin
        early, _ = self._parser.trailing_data
        if origin.scheme == "https":
            return await transfer.tunnel(early)
        self._guest.queue(messages.ESTABLISHED)
        self._parser = messages.new_parser(h11.SERVER)
        if early:
            self._parser.receive_data(early)
        if request := await self._read_head():
            if not request.target.startswith(b"/"):
                raise ProxyRefusal(400, "A request in a tunnel has a path, and no other host.")
            await self._serve_by_origin(request, origin, request.target.decode())

    def _allow_idle_time(self) -> None:
        if not self._deadline.expired():
            self._deadline.reschedule(asyncio.get_running_loop().time() + self._owner.limits.idle_s)

    def _explained(self, failure: Exception) -> ProxyRefusal:
        """Return what the guest is told. It quotes nothing that the destination sent."""
        if isinstance(failure, ProxyRefusal):
            return failure
        idle = f"{self._owner.limits.idle_s:g} s (WARMGRAPH_NETWORK_IDLE_S)"
        if not self._transfer:
            return ProxyRefusal(408, f"The proxy had no whole request within {idle}.")
        origin = self._transfer.grant.origin
        if self._deadline.expired():
            return ProxyRefusal(504, f"Nothing passed to or from {origin} for {idle}.")
        if isinstance(failure, TimeoutError):
            return ProxyRefusal(504, f"{origin} did not take a connection in {CONNECT_S} s.")
        cause = _CAUSES.get(type(failure), "it gave no valid answer")
        return ProxyRefusal(502, f"{origin} is allowed, but {cause}. It may work later.")

    async def _refuse(self, refusal: ProxyRefusal) -> None:
        """Record a refusal, and send it unless an answer has begun. That one is then cut short."""
        is_by_rule = refusal.status < 500 and refusal.status != 408  # not a failure or a time-out
        if is_by_rule:
            await self._owner.note(TurnedAway(self._host, refusal.reason))
        if not (self._transfer and self._transfer.has_answered):
            self._guest.queue(messages.refusal_bytes(refusal))

    async def _linger(self) -> None:
        """Wait a moment for the guest to close. A reset could lose the end of the answer."""
        self._guest.end_writing()
        with suppress(OSError):
            async with asyncio.timeout(_LINGER_S):
                while await self._guest.read():
                    await asyncio.sleep(0)


def _parsed(parse: Callable[..., T], *texts: str) -> T:
    """Return what a parser makes of the guest's text, or refuse the request."""
    try:
        return parse(*texts)
    except ValueError as rule:
        raise ProxyRefusal(400, f"The proxy cannot take that address: {rule}.") from None
