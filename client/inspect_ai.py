"""Inspect's sandbox provider "warmgraph", which gives each sample a workspace.

Inspect imports this module by the package's entry point.
"""

import asyncio
import errno
import io
import os
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, overload

import yaml
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel

from .clients import AsyncClient
from .commands import AsyncCommand, CommandFields
from .errors import Refused
from .results import Output, Result
from .shell import INVALID_COMMAND_CODE, longest_timeout_s, shell_exit_code, why_stopped
from .workspaces import ENDED_CODES, AsyncWorkspace

# Longer input is sent in parts of this size, since the service bounds each request.
_INPUT_PART_BYTES = 1 << 20


class WarmgraphConfig(BaseModel, frozen=True, extra="allow"):
    """The fields of each sample's workspace, as `Client.workspace` takes them.

    The service checks them. Inspect writes them to its log.
    """

    def __hash__(self) -> int:
        # Inspect groups samples by their configuration, whose values may be lists.
        return hash(frozenset(self.model_dump()))


@sandboxenv(name="warmgraph")
class WarmgraphSandboxEnvironment(SandboxEnvironment):
    """One sample's sandbox. `workspace` is there for what Inspect has no method for."""

    def __init__(self, workspace: AsyncWorkspace, longest_s: float, owned: AsyncExitStack) -> None:
        super().__init__()
        self.workspace = workspace
        self._longest_s = longest_s
        self._owned = owned

    @classmethod
    def config_files(cls) -> list[str]:
        """Return the name of the file that Inspect looks for beside a task."""
        return ["warmgraph.yaml"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        """Rebuild a configuration from a log."""
        return WarmgraphConfig(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        """Return the default of `--max-sandboxes`, which leaves room for the service's others."""
        return 32

    def default_polling_interval(self) -> float:
        """Return the seconds between Inspect's polls, which cost little here."""
        return 0.2

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        """Open a workspace, on the service that `AsyncClient()` finds."""
        fields = _workspace_fields(config)
        async with AsyncExitStack() as owned:
            client = await owned.enter_async_context(AsyncClient())
            longest_s = longest_timeout_s(await client.whoami())
            workspace = await owned.enter_async_context(client.workspace(**fields))
            return {"default": cls(workspace, longest_s, owned.pop_all())}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        """Delete the sample's workspace, even if the sample is cancelled meanwhile."""
        for environment in environments.values():
            await asyncio.shield(environment.as_type(cls)._owned.aclose())

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        """Delete the workspace with this id, for `inspect sandbox cleanup warmgraph ID`."""
        if id is None:
            raise SystemExit("Name a workspace. `warmgraph workspace list` gives their ids.")
        async with AsyncClient() as client:
            await (await client.attach(id)).aclose()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """Run a program, once. Of output past Inspect's limit, the last part is kept."""
        await self._require_own(user)
        timeout_s = min(timeout or self._longest_s, self._longest_s)
        data = input.encode() if isinstance(input, str) else input or b""
        try:
            with _translated_refusals(cwd or "."):
                result, stdout, stderr = await self._run(
                    cmd, data, {"cwd": cwd, "env": env, "timeout_s": timeout_s}
                )
        except Refused as refusal:
            if refusal.code != INVALID_COMMAND_CODE:
                raise
            return ExecResult(False, 126, "", refusal.detail)
        if result.status == "timeout":
            message = f"The command timed out after {timeout_s:g} seconds."
            raise SandboxTimeoutError(message, stdout + stderr, reason="command")
        if result.status == "fault":
            raise SandboxUnavailableError(why_stopped(result).strip())
        if result.error and result.error["type"] == "PermissionError":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        return ExecResult(result.ok, shell_exit_code(result), stdout, stderr + why_stopped(result))

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        """Write a file, with the directories above it."""
        await self._require_own(user)
        with _translated_refusals(file):
            await self.workspace.upload(file, contents)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        """Return a file's content, unless it is larger than Inspect's limit."""
        await self._require_own(user)
        content = _BoundedBuffer()
        with _translated_refusals(file):
            await self.workspace.download_to(file, content)
        return content.getvalue().decode() if text else content.getvalue()

    async def _require_own(self, user: str | None) -> None:
        """Raise unless `user` is None, or the name or number of the workspace's only user."""
        if user is None:
            return
        own = (await self.exec(["/bin/sh", "-c", "id -u; id -un"])).stdout.split()
        if user not in own:
            raise SandboxUserUnsupportedError(
                f"A warmgraph workspace has one user, which is not {user!r}. Leave `user` out."
            )

    async def _run(
        self, cmd: list[str], data: bytes, fields: CommandFields
    ) -> tuple[Result, str, str]:
        """Return how a command ended, and its two streams.

        It is streamed, since a plain reply is cut at the service's limit and not at Inspect's.
        """
        senders: list[asyncio.Task[None]] = []

        def start_sending(command: AsyncCommand) -> None:
            senders.append(asyncio.create_task(_send_input(command, data)))

        if len(data) > _INPUT_PART_BYTES:
            fields = {**fields, "open_stdin": True}
            events = self.workspace.stream_command(cmd, on_start=start_sending, **fields)
        else:
            events = self.workspace.stream_command(cmd, **{**fields, "stdin": data})
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        kept = {"stdout": bytearray(), "stderr": bytearray()}
        try:
            async with events:
                while isinstance(event := await anext(events), Output):
                    kept[event.stream] += event.data
                    del kept[event.stream][:-limit]
            await asyncio.gather(*senders)
        finally:
            for sender in senders:
                sender.cancel()
        stdout, stderr = (each.decode(errors="replace") for each in kept.values())
        return event, stdout, stderr


class _BoundedBuffer(io.BytesIO):
    """Takes a download, and stops it at Inspect's limit on a file's size."""

    def write(self, buffer: Any, /) -> int:
        written = super().write(buffer)
        if self.tell() > SandboxEnvironmentLimits.MAX_READ_FILE_SIZE:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return written


async def _send_input(command: AsyncCommand, data: bytes) -> None:
    """Write a command's whole input and close it. If that fails, kill the command."""
    try:
        for start in range(0, len(data), _INPUT_PART_BYTES):
            await command.send(data[start : start + _INPUT_PART_BYTES])
        await command.close_stdin()
    except Exception as error:
        if isinstance(error, Refused) and error.code in ("command_closed", "unknown_command"):
            return  # it has ended without reading all, as `head` does
        await command.kill()
        raise


@contextmanager
def _translated_refusals(path: str) -> Iterator[None]:
    """Raise Inspect's exception for a refusal about this path, or for an ended workspace."""
    try:
        yield
    except Refused as refusal:
        if refusal.code in ENDED_CODES:
            raise SandboxUnavailableError(str(refusal)) from refusal
        if not (name := refusal.problem.get("errno")):
            raise
        number = getattr(errno, name)
        # A read-only file system is a PermissionError too, which Inspect shows to the model.
        kind = PermissionError if refusal.code == "permission_denied" else OSError
        raise kind(number, os.strerror(number), path) from refusal


def _workspace_fields(config: SandboxEnvironmentConfigType | None) -> dict[str, Any]:
    """Return the fields in a `WarmgraphConfig`, or in the YAML file at a path."""
    if config is None:
        return {}
    if isinstance(config, WarmgraphConfig):
        return config.model_dump()
    if isinstance(config, str) and config.endswith((".yaml", ".yml")):
        fields = yaml.safe_load(Path(config).read_bytes()) or {}
        if isinstance(fields, dict):
            return fields
    raise ValueError(
        f"{config!r} does not configure a warmgraph sandbox. Give a WarmgraphConfig, or the path "
        "of a YAML file that maps a workspace's fields to values, such as `memory_mb: 512`."
    )
