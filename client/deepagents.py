"""A back end for LangChain's deepagents, whose shell and file tools then work in a workspace.

deepagents builds `ls`, `read`, `write`, `edit`, `grep` and `glob` on the three operations here.
"""

from contextlib import ExitStack
from typing import Self, Unpack

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from .bodies import WorkspaceFields
from .clients import Client
from .errors import Refused
from .shell import INVALID_COMMAND_CODE, longest_timeout_s, shell_exit_code, why_stopped
from .wire import calls
from .workspaces import ENDED_CODES, Workspace

_TIMED_OUT = 124  # the exit code of `timeout`
_MERGE_STREAMS = "exec 2>&1; "
# The kernel takes 128 KiB in one argument, and a character has up to four bytes.
_LONGEST_ARGUMENT = 32_000
# The code of a refusal -> deepagents' name for it
_FILE_ERRORS = {
    "no_such_file": "file_not_found",
    "permission_denied": "permission_denied",
    "not_a_directory": "invalid_path",
    "invalid_path": "invalid_path",
    "invalid_request": "invalid_path",
}


class WarmgraphSandbox(BaseSandbox):
    """Runs an agent's commands and keeps its files in one workspace.

    Args:
        workspace: An open workspace, which `close` leaves open. Without it, one is opened with
            `fields`, on the service that `Client()` finds, and `close` deletes it.
        timeout_s: The limit of a command for which the agent names none.
    """

    def __init__(
        self,
        workspace: Workspace | None = None,
        *,
        timeout_s: float = 120,
        **fields: Unpack[WorkspaceFields],
    ) -> None:
        if workspace is not None and not isinstance(workspace, Workspace):
            raise TypeError(f"Give a workspace of the blocking `Client`, and not {workspace!r}.")
        if workspace is not None and fields:
            raise TypeError(f"{', '.join(fields)} cannot be set on a workspace that is open.")
        if timeout_s <= 0:
            raise ValueError(f"timeout_s is {timeout_s}, and must be above 0.")
        with ExitStack() as owned:
            if workspace is None:
                client = owned.enter_context(Client())
                workspace = owned.enter_context(client.workspace(**fields))
            self.workspace = workspace
            self._timeout_s = timeout_s
            self._longest_s = longest_timeout_s(workspace._transport.send(calls.whoami()))
            self._owned = owned.pop_all()

    @property
    def id(self) -> str:
        """The workspace's id."""
        return self.workspace.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Run a string with bash, and return both streams in the order that they were written.

        A `timeout` of 0 is the longest that the service allows.
        """
        asked_s = self._timeout_s if timeout is None else timeout
        timeout_s = min(asked_s or self._longest_s, self._longest_s)
        script, stdin = command, None
        if len(command) > _LONGEST_ARGUMENT:
            script, stdin = 'eval "$(cat)"', command
        try:
            result = self.workspace.run(_MERGE_STREAMS + script, stdin=stdin, timeout_s=timeout_s)
        except Refused as refusal:
            if refusal.code != INVALID_COMMAND_CODE:
                raise
            return ExecuteResponse(refusal.detail, exit_code=126)
        # A syntax error in the first line is reported before the streams are merged.
        output = result.stdout + result.stderr + why_stopped(result)
        exit_code = _TIMED_OUT if result.status == "timeout" else shell_exit_code(result)
        return ExecuteResponse(output, exit_code, result.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        """Write each file, with the directories above it. One that fails has an `error`."""
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        """Read each file. One that fails has an `error`."""
        return [self._download(path) for path in paths]

    def close(self) -> None:
        """Delete the workspace, if this object opened it."""
        self._owned.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        if not path.startswith("/"):
            return FileUploadResponse(path, error="invalid_path")
        try:
            self.workspace.upload(path, content)
        except Refused as refusal:
            return FileUploadResponse(path, error=_file_error(refusal))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        if not path.startswith("/"):
            return FileDownloadResponse(path, error="invalid_path")
        try:
            return FileDownloadResponse(path, self.workspace.download(path))
        except Refused as refusal:
            return FileDownloadResponse(path, error=_file_error(refusal))


def _file_error(refusal: Refused) -> str:
    """Return deepagents' name for a refusal, or else its text. Raise it if no file is usable."""
    if refusal.code in ENDED_CODES:
        raise refusal
    if refusal.problem.get("errno") == "EISDIR":
        return "is_directory"
    return _FILE_ERRORS.get(refusal.code, str(refusal))
