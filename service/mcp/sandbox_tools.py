"""The tools that run code and commands, and that move files in and out of a workspace."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

from mcp_types import CallToolResult

from ...kg import Principal
from ..app import Service
from ..schema.commands import CommandRequest
from ..schema.reading import validate
from ..schema.refusals import Refusal
from ..schema.requests import CallRequest, ExecuteRequest, WorkspaceRequest
from ..workspaces.files import WorkspaceFiles, in_one_piece
from ..workspaces.workspace import Workspace
from . import digest
from .arguments import NEW, CheckCommand, ReadFile, RunCommand, RunPython, WriteFile

_GONE = ("unknown_workspace", "workspace_ended")
_LARGEST_FILE = 8 << 20


class SandboxTools:
    """Serves those tools for one principal, through the same parts of the service as REST does."""

    def __init__(self, service: Service, principal: Principal) -> None:
        self._service = service
        self._principal = principal

    async def run_code(self, params: RunPython) -> CallToolResult:
        """Serve `run_python`, and `run_code`, which adds a language."""
        fields = params.model_dump(exclude_unset=True, exclude={"workspace", "close"})
        if not params.workspace:
            request = validate(fields, ExecuteRequest)
            return digest.of_run(await self._service.executor.execute(request, self._principal))
        opening = params.model_dump(exclude_unset=True, include={"snapshot", "memory_mb"})
        fields.pop("snapshot", None)
        call = validate(fields, CallRequest)
        async with self._workspace(params.workspace, params.close, opening) as workspace:
            executor = self._service.workspace_executor
            reply = await executor.execute(workspace.id, call, self._principal)
        return digest.of_run(reply, *_notes(workspace, params.close, reply.get("state_lost")))

    async def run_command(self, params: RunCommand) -> CallToolResult:
        fields = params.model_dump(exclude_unset=True, exclude={"workspace", "close", "memory_mb"})
        request = validate(fields, CommandRequest)
        opening = params.model_dump(exclude_unset=True, include={"memory_mb"})
        commands = self._service.commands
        async with self._workspace(params.workspace, params.close, opening) as workspace:
            if params.background and not params.close:
                command = await commands.start(workspace.id, request, self._principal)
                return digest.of_text(f"[started command: {command.id}]", *_notes(workspace))
            reply = await commands.run(workspace.id, request, self._principal)
        return digest.of_run(reply, *_notes(workspace, params.close))

    async def check_command(self, params: CheckCommand) -> CallToolResult:
        command = self._existing(params.workspace).commands.get(params.id)
        await command.wait(params.wait_s)
        if params.stop:
            await command.kill()
        if not command.is_running:
            result = digest.of_run(command.reply(), "It has ended.")
            result.is_error &= not params.stop
            return result
        so_far = command.describe(with_output=True)
        printed = digest.printed(so_far.get("stdout", ""), so_far.get("stderr", ""))
        return digest.of_text("\n".join(printed), "It is still running.")

    async def write_file(self, params: WriteFile) -> CallToolResult:
        async with self._workspace(params.workspace, False, {}) as workspace:
            await WorkspaceFiles(workspace).write(params.path, in_one_piece(params.content))
        return digest.of_text(f"Wrote {len(params.content)} bytes.", *_notes(workspace))

    async def read_file(self, params: ReadFile) -> CallToolResult:
        files = WorkspaceFiles(self._existing(params.workspace))
        if (await files.stat(params.path))["type"] == "directory":
            return digest.of_directory(await files.entries(params.path))
        size, pieces = await files.read(params.path)
        content = bytearray()
        async with aclosing(pieces):
            async for piece in pieces:
                content += piece
                if max(size, len(content)) > _LARGEST_FILE:
                    detail = f"The file has {size} bytes, and this tool reads {_LARGEST_FILE}."
                    raise Refusal("result_too_large", detail, "Take a part with run_command.")
        address = f"warmgraph://workspaces/{params.workspace}/files"
        return digest.of_file(address, params.path, bytes(content), params.offset, params.whole)

    @asynccontextmanager
    async def _workspace(
        self, id: str, close: bool, opening: dict[str, Any]
    ) -> AsyncIterator[Workspace]:
        """Yield a new or an open workspace, and end it afterwards if it is of no more use."""
        workspace = await self._open(opening) if id == NEW else self._existing(id)
        keep_open = id != NEW  # a new one is of no use until the caller has its id
        try:
            yield workspace
            keep_open = not close
        finally:
            if not keep_open:
                self._service.workspaces.end(workspace, "it was closed")

    async def _open(self, fields: dict[str, Any]) -> Workspace:
        request = validate(fields, WorkspaceRequest)
        try:
            return await self._service.workspace_executor.open(request, self._principal)
        except Refusal as refusal:
            if refusal.status == 429:
                ids = (each.id for each in self._service.workspaces.all(self._principal)[:20])
                refusal.fix = f"Use one that is open, or end one with `close`: {', '.join(ids)}."
            raise

    def _existing(self, id: str) -> Workspace:
        try:
            return self._service.workspaces.get(id, self._principal)
        except Refusal as refusal:
            if refusal.code in _GONE:
                refusal.fix = f'Give `workspace` as "{NEW}".'
            raise


def _notes(workspace: Workspace, is_closed: bool = False, lost_state: object = False) -> list[str]:
    """Return what a model needs to know in order to go on in a workspace."""
    if is_closed:
        return ["The workspace is closed."]
    if workspace.ended:
        return [f'The workspace has ended, and its state is lost. Give "{NEW}".']
    if workspace.stopped:
        return [f'The workspace was stopped. Its files can be read. To run code, give "{NEW}".']
    lost = ["Its variables are lost. Its files are still there."] if lost_state else []
    return [*lost, f"workspace: {workspace.id}"]
