"""What E2B's SDKs send, under their own names for the fields."""

from base64 import b64decode
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from ...schema.fields import Environment, Labels, Name
from ...schema.refusals import Refusal
from ...schema.requests import Message

A_CENTURY_S = 100 * 365 * 86400
DEFAULT_TIMEOUT_S = 300

Seconds = Annotated[int, Field(ge=0, le=A_CENTURY_S)]
Bytes = Annotated[str, AfterValidator(lambda text: b64decode(text, validate=True))]


def not_supported(what: str, fix: str = "Leave it out.") -> Refusal:
    """Return the refusal for a feature of E2B's that the service lacks."""
    return Refusal("not_supported", f"warmgraph does not support {what}.", fix)


class E2bMessage(Message):
    """The base of these models. A field that is unknown is refused by name, unless it is empty."""

    model_config = ConfigDict(extra="allow", alias_generator=to_camel)

    @model_validator(mode="after")
    def _refuse_other_options(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value:
                raise ValueError(f"warmgraph does not support the option {name[:100]!r}")
        return self


class NetworkOptions(E2bMessage):
    """The only rules for the network that are understood. Both can only take access away."""

    deny_out: list[Name] = Field(default_factory=list, max_length=1000)
    allow_public_traffic: bool | None = None


class AutoResume(E2bMessage):
    """Whether any call resumes a paused sandbox."""

    enabled: bool = False


class NewSandbox(E2bMessage):
    """A sandbox to create."""

    template: Name = Field("base", alias="templateID")
    timeout: Seconds = DEFAULT_TIMEOUT_S
    metadata: Labels = Field(default_factory=dict)
    env_vars: Environment = Field(default_factory=dict)
    memory_mb: int | None = Field(None, alias="memoryMB")
    cpu_count: int | None = None  # cores are shared, and not set aside
    secure: bool | None = None  # every sandbox is
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: AutoResume | None = None
    paused_retention_seconds: Seconds | None = None
    allow_internet_access: bool | None = Field(None, alias="allow_internet_access")
    network: NetworkOptions | None = None

    @property
    def forbids_network(self) -> bool:
        """Whether the caller relies on the sandbox's being cut off from any host."""
        return self.allow_internet_access is False or bool(self.network and self.network.deny_out)


class SandboxChange(E2bMessage):
    """The body of connect, timeout, pause, fork and snapshot, which each use some of it."""

    timeout: Seconds = DEFAULT_TIMEOUT_S
    memory: bool | None = None
    count: int = 1
    name: Name | None = None


class CodeToRun(E2bMessage):
    """The body of `run_code`."""

    code: str
    language: Name | None = None
    context_id: Name | None = Field(None, alias="context_id")
    env_vars: Environment | None = Field(None, alias="env_vars")


class NewContext(E2bMessage):
    """A context to create."""

    language: Name | None = None
    cwd: Name | None = None


class PathOrder(E2bMessage):
    """The request of a method of the Filesystem service."""

    path: str = ""
    depth: int = Field(1, ge=0, le=100)
    source: str = ""
    destination: str = ""


class WatchOrder(E2bMessage):
    """A directory to watch, or the id of its watcher."""

    path: str = ""
    recursive: bool = False
    watcher_id: str = ""


class ProcessConfig(E2bMessage):
    """A program, with its arguments, variables and directory."""

    cmd: str
    args: list[str] = Field(default_factory=list)
    envs: dict[str, str] = Field(default_factory=dict)
    cwd: str | None = None


class PtySize(E2bMessage):
    """A terminal's size."""

    rows: int = 24
    cols: int = 80


class Pty(E2bMessage):
    """A terminal."""

    size: PtySize = Field(default_factory=PtySize)

    def as_terminal(self) -> dict[str, Any]:
        """Return the size as the service's own API has it."""
        return {"rows": self.size.rows, "columns": self.size.cols}


class StartOrder(E2bMessage):
    """A process to start."""

    process: ProcessConfig
    pty: Pty | None = None
    stdin: bool = True
    tag: Name | None = None


class ProcessSelector(E2bMessage):
    """Names a running process."""

    pid: int


class ProcessInput(E2bMessage):
    """Input for a process's standard input or its terminal, in base64."""

    stdin: Bytes | None = None
    pty: Bytes | None = None

    @property
    def content(self) -> bytes:
        """The input, from whichever field has it."""
        given = self.stdin or self.pty
        return given if isinstance(given, bytes) else b""


class ProcessOrder(E2bMessage):
    """The request of a method that acts on a running process."""

    process: ProcessSelector
    input: ProcessInput = Field(default_factory=ProcessInput)
    signal: Name = ""
    pty: Pty = Field(default_factory=Pty)


class InputData(E2bMessage):
    """One piece of a stream of input."""

    input: ProcessInput = Field(default_factory=ProcessInput)


class InputEvent(E2bMessage):
    """One message of a stream of input. The first has `start`."""

    start: ProcessOrder | None = None
    data: InputData | None = None
