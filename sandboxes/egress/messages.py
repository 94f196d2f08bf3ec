"""The HTTP messages that the proxy writes: a request passed on, its answer, and a refusal."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

import h11

from ..guest.system import proxy_variables
from .access import Grant, ProxyRefusal
from .dialling import UpstreamProxy
from .masking import SecretMask
from .origins import split_url

Headers = list[tuple[bytes, bytes]]

LONGEST_HEAD = 1 << 16
ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_FOR_ONE_HOP = frozenset(
    {
        *(b"connection", b"proxy-connection", b"keep-alive", b"te", b"trailer", b"upgrade"),
        *(b"proxy-authorization", b"proxy-authenticate"),
    }
)
FRAMING = frozenset({b"content-length", b"transfer-encoding"})
# Some frameworks take these for the method, the host or the path of a request.
_OVERRIDES = frozenset(
    {
        *(b"x-http-method-override", b"x-http-method", b"x-method-override"),
        *(b"x-forwarded-host", b"x-host", b"forwarded"),
    }
)
_CLOSE = (b"Connection", b"close")


def new_parser(role: type[h11.CLIENT] | type[h11.SERVER]) -> h11.Connection:
    """Return the state of one HTTP connection, on which we are the client or the server."""
    return h11.Connection(role, max_incomplete_event_size=LONGEST_HEAD)


def onward_request(
    request: h11.Request, grant: Grant, path: str, upstream: UpstreamProxy | None
) -> h11.Request:
    """Return the request for the destination. Its Host is the granted one, whatever was sent."""
    if request.method.upper() == b"CONNECT":
        raise ProxyRefusal(400, "CONNECT is not passed on to a destination.")
    origin = grant.origin
    added = [(b"Host", origin.host_header.encode()), _CLOSE]
    dropped: set[bytes] = set()
    if grant.secret:  # a compressed answer could not be masked
        added += [(grant.header.encode(), grant.secret), (b"Accept-Encoding", b"identity")]
        dropped |= _OVERRIDES
    if upstream and origin.scheme == "http":
        path = f"http://{origin.host_header}{path}"
        added += upstream.headers
    dropped.update(name.lower() for name, _ in added)
    headers = [*added, *_end_to_end(request, dropped)]
    return h11.Request(method=request.method, target=path, headers=headers)


def onward_response(
    response: h11.Response, grant: Grant, is_by_name: bool, mask: SecretMask | None
) -> h11.Response:
    """Return the answer for the guest. A redirect within a base URL's origin stays under it."""
    is_chunked = b"transfer-encoding" in dict(response.headers)
    headers = _end_to_end(response, [b"content-length"] if is_chunked else ())
    reason = response.reason
    if is_by_name:
        headers = [
            (k, _under_base(v, grant) if k.lower() == b"location" else v) for k, v in headers
        ]
    if mask:
        headers = [(mask.whole(name), mask.whole(value)) for name, value in headers]
        reason = mask.whole(reason)
    return h11.Response(status_code=response.status_code, reason=reason, headers=[*headers, _CLOSE])


def refusal_bytes(refusal: ProxyRefusal) -> bytes:
    """Return a whole answer. The reason is in its first line too, which is all that most show."""
    reason = refusal.reason.encode("ascii", "replace")
    lines = [
        b"HTTP/1.1 %d %s" % (refusal.status, b" ".join(reason.split())),
        b"Content-Type: text/plain",
        b"Content-Length: %d" % (len(reason) + 1),
        b"Connection: close",
    ]
    return b"\r\n".join([*lines, b"", reason + b"\n"])


def _end_to_end(message: h11.Request | h11.Response, dropped: Collection[bytes] = ()) -> Headers:
    """Return a message's headers, less `dropped` and those that are for one connection."""
    named = {
        option.strip().lower()
        for name, value in message.headers
        if name == b"connection"
        for option in value.split(b",")
    }
    left_out = _FOR_ONE_HOP.union(dropped, named - FRAMING)
    return [(k, v) for k, v in message.headers.raw_items() if k.lower() not in left_out]


def _under_base(location: bytes, grant: Grant) -> bytes:
    base = proxy_variables.base_url(grant.destination).encode()
    if location.startswith(b"/") and not location.startswith(b"//"):
        return base + location
    with suppress(ValueError):
        origin, path = split_url(location.decode())
        if origin == grant.origin:
            return base + path.encode()
    return location
