"""The messages of a session: one command or one file operation in a workspace.

Each has a socket of its own, from the service to a process in the workspace's jail:

    service                warden              session server         supervisor or file worker
       |-- session + socket --> |-- the socket ------> |~~ fork ~~~~~~~~~~~~> |
       |------------------------------ the order ---------------------------> |
       | <---------------------------- its answers ---------------------------|

A sender of data waits for `more` after each piece, so that no socket ever fills. In a virtual
machine all sockets share one line, and a full one would stall the others.
"""

from typing import Literal, TypedDict

SessionKind = Literal["command", "files"]


class SessionFrame(TypedDict):
    """To a warden: start a session on the socket that is passed, with this limit on memory."""

    op: Literal["session"]
    kind: SessionKind
    memory_bytes: int | None


class PipWantedFrame(TypedDict):
    """From a warden, on the socket for `session`: a pip in its cell has left a request."""

    op: Literal["pip_wanted"]


class FlowFrame(TypedDict):
    """A piece of data, in the blob; the end of the data; or a request for the next piece."""

    op: Literal["piece", "end_of_data", "more"]


class SessionFailedFrame(TypedDict):
    """The order was not carried out, and nothing has changed."""

    op: Literal["failure"]
    message: str
    errno: int | None


# Commands


class SpawnFrame(TypedDict):
    """Start a command. The blob is the command as JSON: a shell string or a list of arguments."""

    op: Literal["spawn"]
    cwd: str
    env: dict[str, str]
    proxy_variables: dict[str, str]  # set too, but for those that the workspace has already
    timeout_s: float
    has_input: bool
    terminal: list[int] | None  # rows and columns


class SignalFrame(TypedDict):
    """Send a signal to the command's process group. SIGKILL goes to its whole tree."""

    op: Literal["signal"]
    name: str


class ResizeFrame(TypedDict):
    """Set the size of the command's terminal."""

    op: Literal["resize"]
    rows: int
    columns: int


class CommandPromptFrame(TypedDict):
    """End the command's whole tree; or drop its later output, of which the service has enough."""

    op: Literal["stop", "discard_stdout", "discard_stderr"]


class SpawnedFrame(TypedDict):
    """The command has started, with this process id as the workspace sees it."""

    op: Literal["spawned"]
    pid: int


class CommandOutputFrame(TypedDict):
    """Output, in the blob: first `stdout_bytes` of standard output, and then standard error."""

    op: Literal["printed"]
    stdout_bytes: int


class CommandEndedFrame(TypedDict):
    """The command's own process has ended. `verdicts.judge` makes a status of this."""

    op: Literal["finished"]
    ending: str
    exit_code: int | None
    exec_errno: int | None  # why its program could not be started
    cpu_ms: float
    peak_memory_bytes: int | None  # None if it was too small to measure
    file_bytes: int | None
    has_survivors: bool  # processes that it started are still running


# Files


class FileOrderFrame(TypedDict):
    """Do one thing with a path. The two orders that write are followed by their data."""

    op: Literal["read_file", "write_file", "pack", "unpack", "make_directory"]
    path: str


class ListFrame(TypedDict):
    """List a directory to this depth."""

    op: Literal["list"]
    path: str
    depth: int


class StatFrame(TypedDict):
    """Describe one path."""

    op: Literal["stat"]
    path: str
    follow_links: bool


class RemoveFrame(TypedDict):
    """Remove a file, a link or a directory."""

    op: Literal["remove"]
    path: str
    recursive: bool


class RenameFrame(TypedDict):
    """Move a file or a directory."""

    op: Literal["rename"]
    path: str
    to: str


class FileSizeFrame(TypedDict):
    """The size of the file whose data follows."""

    op: Literal["size"]
    size: int


class EntryFields(TypedDict):
    """One file, directory or link."""

    path: str
    type: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: int
    modified: float
    target: str | None


class EntriesFrame(TypedDict):
    """A part of a listing."""

    op: Literal["entries"]
    entries: list[EntryFields]


class FilesDoneFrame(TypedDict):
    """The file operation is complete. `file_bytes` is the memory that the files now take."""

    op: Literal["complete"]
    has_changed: bool
    file_bytes: int | None


FileOrder = FileOrderFrame | ListFrame | StatFrame | RemoveFrame | RenameFrame
ToSession = SpawnFrame | SignalFrame | ResizeFrame | CommandPromptFrame | FileOrder | FlowFrame
FromSession = (
    SpawnedFrame
    | CommandOutputFrame
    | CommandEndedFrame
    | FileSizeFrame
    | EntriesFrame
    | FilesDoneFrame
    | FlowFrame
    | SessionFailedFrame
)

# Between a warden and the processes that serve its sessions.


class EnterCellFrame(TypedDict):
    """To a new session server: join a cell. `fds` names the descriptors that are passed."""

    op: Literal["enter"]
    home: str
    fds: list[str]


class VariablesFrame(TypedDict):
    """The workspace's environment, as JSON in the blob. A supervisor asks for it with no blob."""

    op: Literal["environment"]


class LimitHitFrame(TypedDict):
    """A question from a supervisor, and its answer: the limit for which its command was killed."""

    op: Literal["limit_hit"]
    limit: str | None


class LeavingFrame(TypedDict):
    """A supervisor's last frame: it has ended its command's processes, and was not killed."""

    op: Literal["leaving"]


class RoomFrame(TypedDict):
    """From a file worker: it has written this much, and asks for room for more."""

    op: Literal["room"]
    written_bytes: int
    wanted_bytes: int
    wanted_files: int


class VerdictFrame(TypedDict):
    """A warden's answer to `room`."""

    op: Literal["granted", "denied"]


SessionMessage = (
    SessionFrame
    | PipWantedFrame
    | ToSession
    | FromSession
    | EnterCellFrame
    | VariablesFrame
    | LimitHitFrame
    | LeavingFrame
    | RoomFrame
    | VerdictFrame
)
