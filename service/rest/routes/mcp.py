"""`/mcp`: the protocol's streamable HTTP transport, with no session kept between requests."""

import asyncio
from functools import cache
from importlib import import_module

from fastapi import APIRouter, Request, Response
from starlette.types import Message

from ... import mcp
from ...schema.refusals import Refusal
from ..bodies import principal_of, read_body, service_of, unless_hung_up

router = APIRouter(include_in_schema=False)

# The SDK parses a message on the event loop.
_LARGEST_BESIDES_CODE = 4 << 20


@cache
def _load_sdk() -> None:
    """Import the SDK, on first use: it takes a second or two, and most services never need it."""
    import_module("...mcp.server", __package__)


@router.post("/mcp")
async def serve(request: Request) -> Response:
    """Pass one request through the SDK's transport, and return its reply."""
    if not mcp.is_installed():
        raise Refusal("extra_missing", "The MCP SDK is not installed.", mcp.INSTALL)
    await asyncio.to_thread(_load_sdk)
    from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

    from ...mcp.server import McpHandlers

    service = service_of(request)
    most = service.settings.max_code_bytes + _LARGEST_BESIDES_CODE
    unread: asyncio.Queue[Message] = asyncio.Queue()
    unread.put_nowait({"type": "http.request", "body": await read_body(request, most)})
    response = Response()

    async def collect(message: Message) -> None:
        if message["type"] == "http.response.start":
            response.status_code = message["status"]
            response.raw_headers = message["headers"]
        else:
            response.body = bytes(response.body) + message.get("body", b"")

    manager = StreamableHTTPSessionManager(
        McpHandlers(service, principal_of(request)).server(),
        json_response=True,
        stateless=True,
        max_request_body_size=service.settings.max_request_bytes,
    )

    async def answer() -> None:
        async with manager.run():
            await manager.handle_request(request.scope, unread.get, collect)

    await unless_hung_up(request, answer())
    return response


@router.api_route("/mcp", methods=["GET", "DELETE"])
async def no_session() -> Response:
    """Answer 405, which tells a client that there is no stream to open or session to end."""
    return Response(status_code=405, headers={"Allow": "POST"})
