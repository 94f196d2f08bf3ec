"""The requests and replies of a workspace's commands."""

import json
import signal
from base64 import b64decode
from typing import Annotated, Any, Literal, NotRequired

from pydantic import AfterValidator, BeforeValidator, Field
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from .fields import Environment, Labels, Name, Variable
from .paths import GuestPath
from .reading import parse_json, validate
from .refusals import Refusal
from .requests import Message, StdinFields
from .text import to_bytes

# No process lives longer.
LONGEST_COMMAND_S = 3600
VALID_COMMAND_FRAMES = 'Send a frame whose "type" is stdin, close_stdin, signal, resize or cancel.'

# The kernel's limits on one argument, and on all of them.
_LONGEST_ARGUMENT = 128 * 1024 - 1
_LONGEST_COMMAND = 2 << 20
_LONGEST_INPUT = 1 << 18  # in one frame of a stream


def _check_command(command: Any) -> Any:
    """Refuse a command of the wrong type or size, with one sentence for both of its forms."""
    arguments = [command] if isinstance(command, str) else command
    if not isinstance(arguments, list) or not all(isinstance(each, str) for each in arguments):
        raise ValueError('give a shell string, or a list of arguments such as ["ls", "-l"]')
    if not arguments or not arguments[0]:
        raise ValueError("it is empty")
    if any("\0" in each for each in arguments):
        raise ValueError("it has a NUL character")
    sizes = [len(each.encode(errors="replace")) for each in arguments]
    if max(sizes) > _LONGEST_ARGUMENT or sum(sizes) + len(sizes) > _LONGEST_COMMAND:
        raise ValueError(
            "a shell string or one argument has at most 128 KiB, and all have 2 MiB. "
            "Send more in stdin or a file"
        )
    return command


def _check_base64(text: str) -> str:
    b64decode(text, validate=True)
    return text


def _check_signal(name: str) -> str:
    full = f"SIG{name.upper().removeprefix('SIG')}"
    if full not in signal.Signals.__members__:
        raise ValueError(f"{name[:100]!r} is not a signal's name, such as SIGTERM")
    return full


class TerminalSize(Message):
    """The size of a command's terminal."""

    rows: int = Field(default=24, ge=1, le=10_000)
    columns: int = Field(default=80, ge=1, le=10_000)


class CommandRequest(StdinFields):
    """A program to run in a workspace, on its files and under its limits."""

    command: Annotated[Variable | list[Variable], BeforeValidator(_check_command)] = Field(
        description="A string for bash, or a program and its arguments.", examples=["ls -l"]
    )
    cwd: GuestPath = Field("", description="By default, the work directory.")
    env: Environment = Field(default_factory=dict, description="Added to the workspace's.")
    timeout_s: float = Field(
        30, gt=0, le=LONGEST_COMMAND_S, description="For its whole tree. An hour in the background."
    )
    background: bool = Field(False, description="Reply as soon as it has started.")
    pty: bool | TerminalSize = Field(False, description="Give it a terminal.")
    open_stdin: bool | None = Field(
        None, description="Keep its input open. By default, only a background terminal's is."
    )
    labels: Labels = Field(default_factory=dict)

    @property
    def terminal(self) -> TerminalSize | None:
        """The size of its terminal, or None if it has none."""
        return TerminalSize() if self.pty is True else self.pty or None

    @property
    def keeps_stdin_open(self) -> bool:
        """Whether more input may follow `stdin`."""
        return self.background and bool(self.pty) if self.open_stdin is None else self.open_stdin

    @property
    def as_json(self) -> bytes:
        """The command alone, as JSON."""
        return json.dumps(self.command).encode()


class SignalRequest(Message):
    """A signal for a command."""

    signal: Annotated[str, AfterValidator(_check_signal)] = Field(examples=["SIGINT"])


class AttachFrame(Message):
    """A stream's first frame, if it follows a command that has been started already."""

    id: Name


class InputFrame(Message):
    """More input for the command that a stream follows, as text or as bytes."""

    data: str = Field("", max_length=_LONGEST_INPUT)
    base64: Annotated[str, Field(max_length=2 * _LONGEST_INPUT), AfterValidator(_check_base64)] = ""

    @property
    def content(self) -> bytes:
        """The input, from whichever field has it."""
        return b64decode(self.base64) if self.base64 else to_bytes(self.data)


class CommandReply(TypedDict):
    """A command's state. Asked for alone, it has its output, and at its end a run's reply."""

    id: str
    command: str | list[str]
    pid: int
    state: Literal["running", "ended"]
    background: bool
    pty: bool
    started_at: str
    status: str | None
    exit_code: int | None
    stdout: NotRequired[str]
    stderr: NotRequired[str]
    stdout_base64: NotRequired[str]
    stderr_base64: NotRequired[str]
    truncated: NotRequired[bool]
    error: NotRequired[dict[str, str] | None]


def read_opening_frame(frame: bytes) -> CommandRequest | AttachFrame:
    """Return the first frame of a command's stream."""
    body = parse_json(frame, "A frame")
    if body.get("type") == "start":
        del body["type"]
    return validate(body, AttachFrame if "id" in body else CommandRequest)


def read_steering_frame(frame: bytes) -> InputFrame | SignalRequest | TerminalSize | str:
    """Return a later frame of a command's stream, or its type if it has no other field."""
    body = parse_json(frame, "A frame")
    match body.pop("type", None):
        case "stdin":
            return validate(body, InputFrame)
        case "signal":
            return validate(body, SignalRequest)
        case "resize":
            return validate(body, TerminalSize)
        case "close_stdin" | "cancel" as kind if not body:
            return kind
    raise Refusal("bad_frame", "A frame is of no known type.", VALID_COMMAND_FRAMES)
