"""Typed forms of the service's replies."""

from base64 import b64decode
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, Self, TypedDict

Status = Literal["ok", "error", "timeout", "memory", "killed", "fault"]


class SnippetError(TypedDict):
    """The exception that ended a snippet, or the limit that it hit."""

    type: str
    message: str
    traceback: str


class RefusedHost(TypedDict):
    """A host and port that the proxy refused a snippet, with the reason."""

    host: str
    reason: str


class Usage(TypedDict, total=False):
    """What the run's processes used. A figure is None where it is unknown."""

    cpu_ms: float | None
    peak_memory_bytes: int | None


class Timings(TypedDict, total=False):
    """Where the call's time went, in milliseconds."""

    plan_ms: float
    queue_ms: float
    warm_ms: float
    run_ms: float
    total_ms: float


class CompilerResult(TypedDict):
    """How a program's compiler ended. `cached` is true if that was for an earlier run."""

    status: Status
    exit_code: int | None
    stdout: str
    stderr: str
    run_ms: float
    cached: bool


@dataclass(frozen=True, kw_only=True)
class Result:
    """How one snippet ended.

    Attributes:
        id: Names the execution in the graph.
        status: "ok" if the exit code is 0, "error" if not, "timeout", "memory" or "killed" for a
            limit or a signal, and "fault" if the rung failed.
        exit_code: Negative for a signal, and None if it was lost.
        truncated: Whether anything was cut at a limit.
        result: The `repr` of a final expression that is not None.
        vars: What the code gave to `FINAL_VAR(name, value)`.
        outputs: MIME bundles of figures and other rich results.
        files: The content of each file that matched `fetch`.
        completed: Whether the last statement was reached. After `sys.exit(0)` it was not.
        warm: Whether the call waited for no warm-up.
        state_lost: Whether the workspace lost its variables, in this call or since the last one.
        dropped: The variables that did not survive a pause since the last call.
        commands_ended: The ids of the commands that were ended with the workspace's process.
        notices: Sentences on why any of those were lost.
        compile: How the compiler ended, in a compiled language. Unless "ok", nothing was run.
        reached: The names of the destinations that it connected to.
        refused: What the proxy refused it.
        raw: The reply as it was sent, with any field that is newer than this client.
    """

    id: str
    status: Status
    exit_code: int | None = None
    stdout: str = ""
    stderr: str = ""
    truncated: bool = False
    result: str | None = None
    error: SnippetError | None = None
    vars: dict[str, Any] = field(default_factory=dict)
    outputs: list[dict[str, Any]] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)
    completed: bool = False
    usage: Usage = field(default_factory=Usage)
    rung: str | None = None
    snapshot: str | None = None
    warm: bool = False
    timings: Timings = field(default_factory=Timings)
    state_lost: bool = False
    dropped: list[str] = field(default_factory=list)
    commands_ended: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    node: str | None = None
    reached: list[str] = field(default_factory=list)
    refused: list[RefusedHost] = field(default_factory=list)
    compile: CompilerResult | None = None
    raw: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def from_reply(cls, reply: Mapping[str, Any]) -> Self:
        """Build a result from the service's JSON reply."""
        known = {f.name: reply[f.name] for f in fields(cls) if reply.get(f.name) is not None}
        known["files"] = {
            path: b64decode(file["base64"]) for path, file in known.get("files", {}).items()
        }
        known["raw"] = reply
        return cls(**known)

    @property
    def ok(self) -> bool:
        """Whether the snippet exited with code 0."""
        return self.status == "ok"

    @property
    def stdout_bytes(self) -> bytes:
        """The exact bytes of standard output, even if they are not UTF-8."""
        return _exact(self.stdout, self.raw.get("stdout_base64"))

    @property
    def stderr_bytes(self) -> bytes:
        """The exact bytes of standard error, even if they are not UTF-8."""
        return _exact(self.stderr, self.raw.get("stderr_base64"))


@dataclass(frozen=True)
class RefusedItem:
    """An item of a batch that was not run. It has `status`, `ok` and `completed`, as a `Result`."""

    code: str
    detail: str
    fix: str
    problem: Mapping[str, Any] = field(repr=False, compare=False)
    status: Literal["refused"] = field(default="refused", init=False, repr=False)
    ok: Literal[False] = field(default=False, init=False, repr=False)
    completed: Literal[False] = field(default=False, init=False, repr=False)

    @classmethod
    def from_problem(cls, problem: Mapping[str, Any]) -> Self:
        """Build one from the service's refusal."""
        return cls(problem["code"], problem["detail"], problem["fix"], problem)

    @property
    def raw(self) -> Mapping[str, Any]:
        """The item's line of the reply, without its index."""
        return {"status": self.status, "problem": self.problem}


@dataclass(frozen=True)
class Output:
    """A piece of what a snippet wrote. `data` is exact, also where that was not UTF-8."""

    stream: Literal["stdout", "stderr"]
    text: str
    data: bytes = field(repr=False)

    @classmethod
    def from_frame(cls, frame: Mapping[str, Any]) -> Self:
        """Build one from a `stdout` or `stderr` frame of the stream."""
        return cls(frame["type"], frame["data"], _exact(frame["data"], frame.get("base64")))


def _exact(text: str, encoded: str | None) -> bytes:
    """Return the bytes behind `text`, from their base64 if the service sent that too."""
    return b64decode(encoded) if encoded else text.encode()


class Ontology(NamedTuple):
    """The operator's Turtle, and the `etag` with which `apply_ontology` detects a rival edit."""

    text: str
    etag: str | None
