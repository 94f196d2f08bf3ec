"""Streamed replies, the Connect protocol's envelopes, and refusals in the forms that E2B has."""

import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...access.buffers import UNCOUNTED_BYTES
from ...schema.reading import read_json
from ...schema.refusals import Refusal, refusal_for
from ..bodies import json_response, reserve, service_of, to_json, unless_hung_up
from .messages import E2bMessage

M = TypeVar("M", bound=E2bMessage)
Write = Callable[[bytes], Awaitable[None]]

CONNECT_STREAM = "application/connect+json"
GONE = ("unknown_workspace", "workspace_ended")

_HEADER = struct.Struct(">BI")  # flags and length
_IS_LAST = 2
_LARGEST_MESSAGE = 8 << 20
_IS_FULL = ("file_too_large", "disk_full")
_CONNECT_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    429: "resource_exhausted",
    501: "unimplemented",
    502: "unavailable",
    507: "resource_exhausted",
}


class StreamedReply(Response):
    """A reply whose body a function writes. That is cancelled if the caller hangs up.

    The status is sent with the first write, so what is raised before then is an ordinary refusal.
    After it, `ending` makes the last piece of the refusal. The request's body must have been read.
    """

    def __init__(
        self,
        request: Request,
        media_type: str,
        produce: Callable[[Write], Awaitable[None]],
        ending: Callable[[Refusal], bytes],
    ) -> None:
        self._request, self._produce, self._ending = request, produce, ending
        self._headers_to_send = [(b"content-type", media_type.encode())]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def write(piece: bytes, has_more: bool = True) -> None:
            nonlocal has_begun
            if not has_begun:
                has_begun = True
                headers = self._headers_to_send
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": piece, "more_body": has_more})

        last = b""
        try:
            await unless_hung_up(self._request, self._produce(write))
        except Exception as error:
            if not has_begun:
                raise
            last = self._ending(refusal_for(error, f"POST {scope['path']}"))
        await write(last, has_more=False)


def envelope(message: object, is_last: bool = False) -> bytes:
    """Return one message of a Connect stream."""
    body = to_json(message).encode()
    return _HEADER.pack(_IS_LAST if is_last else 0, len(body)) + body


def last_envelope(refusal: Refusal) -> bytes:
    """Return the message that ends a Connect stream with a refusal."""
    return envelope({"error": _connect_error(refusal)}, is_last=True)


async def read_envelopes(request: Request) -> AsyncIterator[bytes]:
    """Yield the JSON of each message of a request's Connect stream, as it comes.

    Each is bounded and counted in the service's budget as a request's body is.
    """
    most = min(service_of(request).settings.max_request_bytes, _LARGEST_MESSAGE)
    held, reserved = bytearray(), 0
    async for chunk in request.stream():
        held += chunk
        while len(held) >= _HEADER.size:
            flags, size = _HEADER.unpack_from(held)
            if flags or size > most:
                raise malformed(f"A message is compressed, or is over {most} bytes")
            if size > max(reserved, UNCOUNTED_BYTES):  # room for the largest is kept to the end
                reserved += await reserve(request, size - reserved)
            end = _HEADER.size + size
            if len(held) < end:
                break
            yield bytes(held[_HEADER.size : end])
            del held[:end]
    if held:
        raise malformed("The last message is cut short")


async def only_message(request: Request, model: type[M]) -> M:
    """Return the one message in the body of a method whose reply is a stream."""
    messages = read_envelopes(request)
    message = await anext(messages, None)
    if message is None or await anext(messages, None) is not None:
        raise malformed("The request does not have exactly one message")
    return await service_of(request).parser.parse(read_json, message, model)


def malformed(cause: str) -> Refusal:
    """Return the refusal for a body that is not as E2B's SDK sends it."""
    return Refusal("invalid_request", f"{cause}.", "Send it as E2B's Python SDK does.")


def control_refusal(refusal: Refusal) -> Response:
    """Return the reply for a refusal of a request that has an API key."""
    status = 404 if refusal.code in GONE else _status(refusal)
    return json_response({"code": status, "message": str(refusal)}, status)


def sandbox_refusal(request: Request, refusal: Refusal) -> Response:
    """Return the reply for a refusal of a call to a sandbox, in the protocol of that call."""
    if request.headers.get("content-type") == CONNECT_STREAM:
        return Response(last_envelope(refusal), media_type=CONNECT_STREAM)
    status = _status(refusal)
    if "connect-protocol-version" in request.headers:
        return json_response(_connect_error(refusal), status)
    return json_response({"code": status, "message": _message(refusal)}, status)


def _connect_error(refusal: Refusal) -> dict[str, str]:
    return {"code": _CONNECT_CODES.get(_status(refusal), "internal"), "message": _message(refusal)}


def _status(refusal: Refusal) -> int:
    """Return the status that means the same to the SDK. It takes a 409 for "done already"."""
    if refusal.code in GONE:
        return 502
    if refusal.code in _IS_FULL:
        return 507
    return 400 if refusal.status in (409, 410, 413, 422) else refusal.status


def _message(refusal: Refusal) -> str:
    """Return a refusal's text. The SDK knows a sandbox that is gone by these first words."""
    return f"The sandbox was not found. {refusal.detail}" if refusal.code in GONE else str(refusal)
