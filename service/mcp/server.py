"""The table of tools, and the resources. They are under the same permissions as REST."""

import json
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any, NamedTuple

import mcp_types as types
from mcp import MCPError
from mcp.server import ServerRequestContext
from mcp.server.lowlevel import Server

from ...kg import Permission, Principal, ontology_for
from ..access.permissions import allows, require
from ..app import Service
from ..schema.reading import validate
from ..schema.refusals import Refusal, refusal_for
from ..schema.requests import Message, OperationRequest
from . import digest
from .arguments import CheckCommand, ReadFile, RunCode, RunCommand, RunPython, Sparql, WriteFile
from .sandbox_tools import SandboxTools

_ONTOLOGY = "warmgraph://ontology"
_QUERIES = "warmgraph://queries/"
_RESOURCE_NOT_FOUND = -32002
_WITHOUT_NOT_FOUND = "2026-07-28"  # the first version of MCP that has no such code
_READING: tuple[Permission, ...] = ("Query", "Administer")


class _Tool(NamedTuple):
    """A tool's description, its arguments, the permissions that allow it, and its function."""

    description: str
    takes: type[Message]
    needs: tuple[Permission, ...]
    call: Callable[[Any], Awaitable[types.CallToolResult]]


class McpHandlers:
    """The tools and resources, as one principal may use them."""

    def __init__(self, service: Service, principal: Principal) -> None:
        self._service = service
        self._principal = principal
        self._tools = {
            "graph_sandbox": _Tool(
                "Look after the sandboxes. `status` shows each rung (way of isolating code) and "
                "the warm parents. `warm` starts a rung now. `reap` closes idle parents, and "
                "pauses idle workspaces. It runs no code.",
                OperationRequest,
                _READING,
                self._graph_sandbox,
            ),
            "sparql": _Tool(
                "Ask the graph of rungs, policies, snapshots with their lineage, and recent "
                "executions. Tables come as CSV. The resources have its vocabulary and examples.",
                Sparql,
                ("Query",),
                self._sparql,
            ),
        }
        if service.settings.mcp_run_python:
            self._tools |= _sandbox_tools(SandboxTools(service, principal))

    def server(self) -> Server[Any]:
        """Return an SDK server that answers with these handlers."""
        return Server(
            "warmgraph",
            version=version("warmgraph"),
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_list_resources=self._list_resources,
            on_list_resource_templates=self._list_resource_templates,
            on_read_resource=self._read_resource,
        )

    async def _list_tools(self, *_: object) -> types.ListToolsResult:
        tools = [
            types.Tool(
                name=name,
                description=tool.description,
                input_schema=tool.takes.model_json_schema(),
                annotations=types.ToolAnnotations(read_only_hint=tool.takes in (Sparql, ReadFile)),
            )
            for name, tool in self._tools.items()
            if allows(self._principal, tool.needs)
        ]
        return types.ListToolsResult(tools=tools)

    async def _call_tool(
        self, _: object, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        """Run a tool. A refusal is returned as a result, so that the model reads its fix."""
        if not (tool := self._tools.get(params.name)):  # which MCP makes a protocol error
            detail = f"The service has no tool {params.name[:200]!r}, or has it turned off."
            unknown = Refusal("unknown_tool", detail, f"It has {', '.join(self._tools)}.")
            refusal = refusal_for(unknown, "MCP call")
            raise MCPError(types.INVALID_PARAMS, f"{refusal.detail} {refusal.fix}")
        try:
            require(self._principal, *tool.needs, to=f"use {params.name}")
            with self._service.in_flight.track(self._principal, tool.needs):
                return await tool.call(validate(params.arguments or {}, tool.takes))
        except Exception as error:
            refusal = refusal_for(error, f"MCP {params.name}")
            return _text_result(f"{refusal.detail} {refusal.fix}", is_error=True)

    async def _graph_sandbox(self, params: OperationRequest) -> types.CallToolResult:
        reply = await self._service.operations.perform(params, self._principal)
        content: list[Any] = [types.TextContent(text=json.dumps(reply))]
        return types.CallToolResult(content=content, structured_content=reply)

    async def _sparql(self, params: Sparql) -> types.CallToolResult:
        accept = "text/csv, text/turtle;q=0.9"
        answer = await self._service.queries.query(params.query, accept, asker=self._principal)
        warnings = "".join(f"Warning: {each}\n" for each in answer.warnings)
        return _text_result(warnings + answer.body.decode())

    async def _list_resources(self, *_: object) -> types.ListResourcesResult:
        readable = self._resources() if allows(self._principal, _READING) else []
        return types.ListResourcesResult(resources=[resource for resource, _ in readable])

    async def _list_resource_templates(self, *_: object) -> types.ListResourceTemplatesResult:
        return types.ListResourceTemplatesResult(resource_templates=[])

    async def _read_resource(
        self, context: ServerRequestContext[Any], params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        try:
            require(self._principal, *_READING, to="read resources")
        except Refusal as refusal:
            raise MCPError(types.INVALID_REQUEST, str(refusal_for(refusal, "MCP read"))) from None
        for each, text in self._resources():
            if each.uri == params.uri:
                found = types.TextResourceContents(
                    uri=each.uri, mime_type=each.mime_type, text=text
                )
                return types.ReadResourceResult(contents=[found])
        is_older = context.protocol_version < _WITHOUT_NOT_FOUND
        code = _RESOURCE_NOT_FOUND if is_older else types.INVALID_PARAMS
        raise MCPError(code, f"There is no resource {params.uri[:200]!r}.")

    def _resources(self) -> list[tuple[types.Resource, str]]:
        """Return the ontology and each named query as a resource, with its text."""
        about = "The rungs, policies, principals and declared snapshots, and the vocabulary."
        turtle = ontology_for(self._service.graph, self._principal)
        ontology = _ONTOLOGY, "ontology", about, "text/turtle", turtle
        queries = (
            (_QUERIES + each.name, each.name, each.question, "application/sparql-query", each.text)
            for each in self._service.queries.library()
        )
        return [
            (types.Resource(uri=uri, name=name, description=description, mime_type=kind), text)
            for uri, name, description, kind, text in (ontology, *queries)
        ]


def _sandbox_tools(tools: SandboxTools) -> dict[str, _Tool]:
    """Return the tools that need :Execute."""
    described = {
        "run_python": (
            "Run Python in a sandbox, which has no network but what its policy grants. Gives what "
            "it printed or displayed, any error, and matplotlib's figures as images. Long output "
            "is cut in the middle. A workspace is a notebook, with `!command` and `%pip install`.",
            RunPython,
            tools.run_code,
        ),
        "run_code": (
            "Run a program in another language, as run_python does. It is compiled if need be.",
            RunCode,
            tools.run_code,
        ),
        "run_command": (
            "Run a shell command on the files of a workspace, which run_python shares. There is "
            "no network but localhost and what its policy grants, though `pip install` works.",
            RunCommand,
            tools.run_command,
        ),
        "check_command": (
            "See the output and state of a background command, or stop it.",
            CheckCommand,
            tools.check_command,
        ),
        "write_file": (
            "Put a file in a workspace, from `text` or `base64`. Its directories are made.",
            WriteFile,
            tools.write_file,
        ),
        "read_file": (
            "Get a file from a workspace: text as text, a PNG or JPEG as an image, and any other "
            "as an attachment. A directory is listed.",
            ReadFile,
            tools.read_file,
        ),
    }
    return {
        name: _Tool(description, takes, ("Execute",), call)
        for name, (description, takes, call) in described.items()
    }


def _text_result(text: str, is_error: bool = False) -> types.CallToolResult:
    return digest.of_text(digest.cut(text, 2 * digest.MOST_CHARACTERS), is_error=is_error)
