"""The tools and resources. Each is a few lines over what REST calls, under the same permissions."""

import json
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any, NamedTuple

import mcp_types as types
from mcp import MCPError
from mcp.server import ServerRequestContext
from mcp.server.lowlevel import Server
from pydantic import Field

from ...kg import Permission, Principal, ontology_for
from ..access.permissions import allows, require
from ..app import Service
from ..schema.reading import validate
from ..schema.refusals import Refusal, refusal_for
from ..schema.replies import ExecuteReply
from ..schema.requests import (
    CallRequest,
    ExecuteRequest,
    Message,
    Name,
    OperationRequest,
    Packages,
    WorkspaceRequest,
)
from . import digest

_ONTOLOGY = "warmgraph://ontology"
_QUERIES = "warmgraph://queries/"
_RESOURCE_NOT_FOUND = -32002
_WITHOUT_NOT_FOUND = "2026-07-28"  # the first version of MCP that has no such code
_NEW = "new"
_GONE = ("unknown_workspace", "workspace_ended")
_READING: tuple[Permission, ...] = ("Query", "Administer")


class RunPython(Message):
    """The arguments of `run_python`."""

    code: str = Field(description="A Python program. A final expression's value is shown.")
    workspace: Name | None = Field(
        None,
        description=f'To keep variables and files between calls: "{_NEW}" at first, and after '
        "that the id in the reply. Without it each call starts afresh.",
    )
    close: bool = Field(False, description="End the workspace after this call.")
    stdin: str = ""
    packages: Packages = Field(default_factory=list, description='To install, as "tabulate>=0.9".')
    snapshot: Name | None = Field(None, description="To start from, if not in an open workspace.")
    timeout_s: float = Field(30, gt=0, le=600)


class Sparql(Message):
    """The arguments of `sparql`."""

    query: str = Field(description="The prefixes :, rdf, rdfs, owl, xsd and prov are predeclared.")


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
                "the warm parents. `warm` starts a rung now. `reap` closes idle parents and idle "
                "workspaces, whose state is lost. It runs no code.",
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
            "run_python": _Tool(
                "Run Python in a sandbox with no network. Gives what it printed, any error, and "
                "matplotlib's figures as images. Long output is cut in the middle.",
                RunPython,
                ("Execute",),
                self._run_python,
            ),
        }
        if not service.settings.mcp_run_python:
            del self._tools["run_python"]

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
                annotations=types.ToolAnnotations(read_only_hint=tool.takes is Sparql),
            )
            for name, tool in self._tools.items()
            if allows(self._principal, tool.needs)
        ]
        return types.ListToolsResult(tools=tools)

    async def _call_tool(
        self, _: object, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        """Run a tool. A refusal is returned as a result, so that the model reads its fix."""
        try:
            if not (tool := self._tools.get(params.name)):
                detail = f"The service has no tool {params.name[:200]!r}, or has it turned off."
                raise Refusal("unknown_tool", detail, f"It has {', '.join(self._tools)}.")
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

    async def _run_python(self, params: RunPython) -> types.CallToolResult:
        fields = params.model_dump(exclude_unset=True, exclude={"workspace", "close"})
        if params.workspace:
            reply, notes = await self._in_workspace(params.workspace, params.close, fields)
        else:
            request = ExecuteRequest(**fields)
            notes = []
            reply = await self._service.executor.execute(request, self._principal)
        content = digest.of_run(reply, notes)
        return types.CallToolResult(content=content, is_error=reply["status"] != "ok")

    async def _in_workspace(
        self, id: str, close: bool, fields: dict[str, Any]
    ) -> tuple[ExecuteReply, list[str]]:
        """Run code in a new or an open workspace. Return the reply, and notes for the model."""
        workspaces = self._service.workspaces
        executor = self._service.workspace_executor
        principal = self._principal
        start = WorkspaceRequest.model_validate({"snapshot": fields.pop("snapshot", None)})
        try:
            workspace = (
                await executor.open(start, principal)
                if id == _NEW
                else workspaces.get(id, principal)
            )
        except Refusal as refusal:
            if refusal.code in _GONE:
                refusal.fix = f'Give `workspace` as "{_NEW}".'
            elif refusal.status == 429:
                ids = ", ".join(each.id for each in workspaces.all(principal)[:20])
                refusal.fix = f"Use one that is open, or end one with `close`: {ids}."
            raise
        keep_open = id != _NEW  # a new one is of no use until the caller has its id
        try:
            reply = await executor.execute(workspace.id, CallRequest(**fields), principal)
            keep_open = not close
        finally:
            if not keep_open:
                workspaces.end(workspace, "it was closed")
        if reply.get("state_lost"):
            return reply, [f'The workspace has ended, and its state is lost. Give "{_NEW}".']
        return reply, ["The workspace is closed." if close else f"workspace: {workspace.id}"]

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


def _text_result(text: str, is_error: bool = False) -> types.CallToolResult:
    shown = types.TextContent(text=digest.cut(text, 2 * digest.MOST_CHARACTERS))
    return types.CallToolResult(content=[shown], is_error=is_error)
