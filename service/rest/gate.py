"""Lets a request in, or refuses it; and turns whatever a route raises into a refusal."""

import hmac
import ipaddress
from base64 import b64decode
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..problems import Refusal, refusal_for
from .exchange import problem_response

DOCS_FILES = "/docs/static"
_STATIC = f"{DOCS_FILES}/"
_OPEN = ("/healthz", "/docs", "/openapi.json")


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class Gate:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        """With no token, only the `Host` and `Origin` headers are checked."""
        self._app = app
        self._token = token.encode(errors="surrogateescape") if token else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return
        has_begun = False

        async def noting(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            self._admit(scope)
            await self._app(scope, receive, noting)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = refusal_for(error, f"{scope.get('method', 'WS')} {scope['path']}")
            if has_begun:  # a streamed reply, which the caller will find cut short
                return
            response = problem_response(refusal)
            if refusal.status == 401:
                for scheme in ("Bearer", "Basic"):
                    response.headers.append("WWW-Authenticate", f'{scheme} realm="warmgraph"')
            await response(scope, receive, send)

    def _admit(self, scope: Scope) -> None:
        headers: dict[bytes, bytes] = dict(scope["headers"])
        host = headers.get(b"host", b"").decode("latin-1")
        scheme, _, credentials = headers.get(b"authorization", b"").partition(b" ")
        if self._token is None and not is_loopback(_host_name(host)):
            detail = (
                f"Without a token the service answers only as localhost, not as {host[:200]!r}."
            )
            raise Refusal(403, "foreign_host", detail, "Call 127.0.0.1, or drop --no-auth.")
        # A browser adds a remembered Basic password to any page's request, but never a Bearer.
        if b"origin" in headers and (self._token is None or scheme.lower() != b"bearer"):
            origin = headers[b"origin"].decode("latin-1")
            if origin.partition("://")[2] != host:
                detail = f"The request comes from a page at {origin[:200]!r}."
                raise Refusal(403, "foreign_origin", detail, "Call the service from a program.")
        if self._token is None or scope["path"] in _OPEN or scope["path"].startswith(_STATIC):
            return
        fix = "Send `Authorization: Bearer TOKEN`. `warmgraph token` prints the token."
        if not credentials:
            raise Refusal(401, "missing_token", "The request has no token.", fix)
        if not hmac.compare_digest(_secret(scheme.lower(), credentials.strip()), self._token):
            raise Refusal(401, "wrong_token", "The token is not this service's.", fix)


def _secret(scheme: bytes, credentials: bytes) -> bytes:
    if scheme == b"basic":
        with suppress(ValueError):
            return b64decode(credentials).partition(b":")[2]
    return credentials if scheme == b"bearer" else b""


def _host_name(header: str) -> str:
    with suppress(ValueError):
        return urlsplit(f"//{header}").hostname or ""
    return ""
