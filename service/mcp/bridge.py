"""MCP on standard input and output. The service answers, so its settings and permissions hold."""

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
    """Until standard input ends."""
    headers = {"Authorization": f"Bearer {service.token}"} if service.token else {}
    # No limit on a reply's wait, since a call may queue and then run for ten minutes.
    patience = httpx2.Timeout(None, connect=10)
    is_remote = service.url.startswith("https")
    async with httpx2.AsyncClient(headers=headers, timeout=patience, trust_env=is_remote) as http:

        def passed_on(ask: Callable[[Client, Any], Awaitable[Any]]) -> Any:
            async def handle(_: object, asked: Any) -> Any:
                """A session for each, so that it goes on after a restart of the service."""
                try:
                    transport = streamable_http_client(f"{service.url}/mcp", http_client=http)
                    async with Client(transport) as upstream:
                        return await ask(upstream, asked)
                except Exception as failure:
                    raise _for_the_caller(failure, service.url) from None

            return handle

        server = Server(
            "warmgraph",
            version=version("warmgraph"),
            on_list_tools=passed_on(lambda to, _: to.list_tools()),
            on_call_tool=passed_on(lambda to, asked: to.call_tool(asked.name, asked.arguments)),
            on_list_resources=passed_on(lambda to, _: to.list_resources()),
            on_read_resource=passed_on(lambda to, asked: to.read_resource(asked.uri)),
        )
        async with stdio_server() as streams:
            await server.run(*streams, server.create_initialization_options())


def _for_the_caller(failure: BaseException, url: str) -> MCPError:
    while isinstance(failure, BaseExceptionGroup):
        failure = failure.exceptions[0]
    if isinstance(failure, MCPError):
        return failure
    return MCPError(types.INTERNAL_ERROR, f"The warmgraph service at {url} failed: {failure!r}")
