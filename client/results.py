"""Typed forms of the service's replies."""

from base64 import b64decode
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, Self, TypedDict

Status = Literal["ok", "error", "timeout", "memory", "killed", "fault"]


class SnippetError(TypedDict):
    type: str
    message: str
    traceback: str


class Usage(TypedDict, total=False):
    cpu_ms: float | None
    peak_memory_bytes: int | None


class Timings(TypedDict, total=False):
    plan_ms: float
    queue_ms: float
    warm_ms: float
    run_ms: float
    total_ms: float


@dataclass(frozen=True, kw_only=True)
class Result:
    """How one snippet ended. `raw` is the reply as sent, with any field newer than this client."""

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
    node: str | None = None
    raw: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def from_reply(cls, reply: Mapping[str, Any]) -> Self:
        known = {f.name: reply[f.name] for f in fields(cls) if reply.get(f.name) is not None}
        known["files"] = {
            path: b64decode(file["base64"]) for path, file in known.get("files", {}).items()
        }
        known["raw"] = reply
        return cls(**known)

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def stdout_bytes(self) -> bytes:
        """Exactly what the snippet wrote, also where that was not UTF-8."""
        return _exact(self.stdout, self.raw.get("stdout_base64"))

    @property
    def stderr_bytes(self) -> bytes:
        """As `stdout_bytes`."""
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
        return cls(problem["code"], problem["detail"], problem["fix"], problem)

    @property
    def raw(self) -> Mapping[str, Any]:
        return {"status": self.status, "problem": self.problem}


@dataclass(frozen=True)
class Output:
    """A piece of what a snippet wrote. `data` is exact, also where that was not UTF-8."""

    stream: Literal["stdout", "stderr"]
    text: str
    data: bytes = field(repr=False)

    @classmethod
    def from_frame(cls, frame: Mapping[str, Any]) -> Self:
        return cls(frame["type"], frame["data"], _exact(frame["data"], frame.get("base64")))


def _exact(text: str, encoded: str | None) -> bytes:
    return b64decode(encoded) if encoded else text.encode()


class Ontology(NamedTuple):
    """Turtle, and the tag to give `apply_ontology` so that nobody else's edit is overwritten."""

    text: str
    etag: str | None
