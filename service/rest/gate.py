"""Authenticates and admits each request, and turns whatever a route raises into a refusal."""

import hmac
import ipaddress
from base64 import b64decode
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...kg import ADMIN, Principal
from .. import audit
from ..access.tokens import GET_A_TOKEN, holder_of
from ..app import Service
from ..schema.refusals import Refusal, refusal_for
from .bodies import refusal_response
from .e2b.front import E2bFront
from .route_permissions import admit, is_open


def is_loopback(host: str) -> bool:
    """Return whether a host name or address is one that only this machine can reach."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class Gate:
    """The middleware in front of every route. `E2bFront` authenticates those under /e2b.

    With no token every caller is the admin, and only `Host` and `Origin` are checked.
    """

    def __init__(self, app: ASGIApp, service: Service, token: str | None) -> None:
        self._app = app
        self._service = service
        self._token = token.encode(errors="surrogateescape") if token else None
        self._e2b = E2bFront(service, token)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return
        has_begun = False

        async def send_and_note(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        method = scope.get("method", "WS")
        path = scope["path"]
        headers: dict[bytes, bytes] = dict(scope["headers"])
        is_e2b = path.startswith("/e2b/") and scope["type"] == "http"
        audit.actor.set(None)
        try:
            _refuse_foreign(headers, has_token=self._token is not None)
            if is_e2b:
                return await self._e2b.serve(scope, receive, send_and_note)
            if principal := self._identify(path, headers):
                scope["principal"] = principal
                audit.actor.set(principal.name)
            if principal is None or principal is ADMIN:
                return await self._app(scope, receive, send_and_note)
            with self._service.in_flight.track(principal, admit(principal, method, path)):
                await self._app(scope, receive, send_and_note)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = refusal_for(error, f"{method} {path}")
            if has_begun:  # a streamed reply, which the caller will find cut short
                return
            response = self._e2b.refusal_response(scope, refusal) if is_e2b else _response(refusal)
            await response(scope, receive, send)

    def _identify(self, path: str, headers: dict[bytes, bytes]) -> Principal | None:
        """Return the request's principal, or None on a route that is open to all, or refuse it."""
        if is_open(path):
            return None
        scheme, _, credentials = headers.get(b"authorization", b"").partition(b" ")
        secret = _token_in(scheme.lower(), credentials.strip())
        if self._token is None or hmac.compare_digest(secret, self._token):
            return ADMIN
        if not credentials:
            raise Refusal("missing_token", "The request has no token.", GET_A_TOKEN)
        return holder_of(self._service.graph, self._service.tokens.require_active(secret))


def _response(refusal: Refusal) -> Response:
    """Return the reply for a refusal. One for want of a token says how to send it."""
    response = refusal_response(refusal)
    if refusal.status == 401:
        for scheme in ("Bearer", "Basic"):
            response.headers.append("WWW-Authenticate", f'{scheme} realm="warmgraph"')
    return response


def _refuse_foreign(headers: dict[bytes, bytes], has_token: bool) -> None:
    """Refuse a request that a page of another site could have had a browser send."""
    host = headers.get(b"host", b"").decode("latin-1")
    if not has_token and not is_loopback(_host_name(host)):
        detail = f"Without a token the service answers only as localhost, not as {host[:200]!r}."
        raise Refusal("foreign_host", detail, "Call 127.0.0.1, or drop --no-auth.")
    if b"origin" in headers:
        # A browser adds a remembered Basic password to any page's request, but never a Bearer.
        scheme = headers.get(b"authorization", b"").partition(b" ")[0]
        origin = headers[b"origin"].decode("latin-1")
        if not (has_token and scheme.lower() == b"bearer") and origin.partition("://")[2] != host:
            detail = f"The request comes from a page at {origin[:200]!r}."
            raise Refusal("foreign_origin", detail, "Call the service from a program.")


def _token_in(scheme: bytes, credentials: bytes) -> bytes:
    """Return the token in a Bearer header, or the password in a Basic one."""
    if scheme == b"basic":
        with suppress(ValueError):
            return b64decode(credentials).partition(b":")[2]
    return credentials if scheme == b"bearer" else b""


def _host_name(header: str) -> str:
    with suppress(ValueError):
        return urlsplit(f"//{header}").hostname or ""
    return ""
