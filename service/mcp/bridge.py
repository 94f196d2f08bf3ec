"""`warmgraph mcp`: forwards MCP from standard input to a service's `/mcp`, which checks access."""

from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

import httpx2
import mcp_types as types
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from ...client import Client as Service


async def serve(service: Service) -> None:
    """Forward requests to the service until standard input ends."""
    headers = {"Authorization": f"Bearer {service.token}"} if service.token else {}
    # No limit on a reply's wait, since a call may queue and then run for ten minutes.
    timeout = httpx2.Timeout(None, connect=10)
    is_remote = service.url.startswith("https")
    async with httpx2.AsyncClient(headers=headers, timeout=timeout, trust_env=is_remote) as http:

        def forward(ask: Callable[[Client, Any], Awaitable[Any]]) -> Any:
            async def handle(_: object, params: Any) -> Any:
                """Forward a request in a new session, so that a restarted service answers."""
                try:
                    transport = streamable_http_client(f"{service.url}/mcp", http_client=http)
                    async with Client(transport) as upstream:
                        return await ask(upstream, params)
                except Exception as failure:
                    raise _as_mcp_error(failure, service.url) from None

            return handle

        server = Server(
            "warmgraph",
            version=version("warmgraph"),
            on_list_tools=forward(lambda mcp, _: mcp.list_tools()),
            on_call_tool=forward(lambda mcp, params: mcp.call_tool(params.name, params.arguments)),
            on_list_resources=forward(lambda mcp, _: mcp.list_resources()),
            on_list_resource_templates=forward(lambda mcp, _: mcp.list_resource_templates()),
            on_read_resource=forward(lambda mcp, params: mcp.read_resource(params.uri)),
        )
        async with stdio_server() as streams:
            await server.run(*streams, server.create_initialization_options())


def _as_mcp_error(failure: BaseException, url: str) -> MCPError:
    while isinstance(failure, BaseExceptionGroup):
        failure = failure.exceptions[0]
    if isinstance(failure, MCPError):
        return failure
    return MCPError(types.INTERNAL_ERROR, f"The warmgraph service at {url} failed: {failure!r}")
