"""What callers get back. The same types give the OpenAPI document."""

import asyncio
from base64 import b64encode
from collections.abc import Mapping
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from ...sandboxes.guest.system.frames import is_clipped
from ...sandboxes.protocol import SandboxResult, Status
from .values import JsonText

_BASE64_PIECE = 3 << 18


class Usage(TypedDict):
    """The CPU time and memory that a run used. Null where the rung cannot tell."""

    cpu_ms: float | None
    peak_memory_bytes: int | None


class Timings(TypedDict):
    """Where a request's time went, in milliseconds."""

    plan_ms: float
    queue_ms: float
    warm_ms: float
    run_ms: float
    total_ms: float


class CompileReply(TypedDict):
    """How a program's compiler ended. `cached` is true if that was for an earlier request."""

    status: Status
    exit_code: int | None
    stdout: str
    stderr: str
    run_ms: float
    cached: bool


class RefusedHost(TypedDict):
    """A host and port that the proxy refused a run. `host` is empty if the request named none."""

    host: str
    reason: str


class NetworkFields(TypedDict, total=False):
    """The destinations that a run reached, by name, and what it was refused."""

    reached: list[str]
    refused: list[RefusedHost]


class ExecuteReply(NetworkFields):
    """The outcome of a snippet that was started."""

    id: str
    status: Status
    exit_code: int | None
    stdout: str
    stderr: str
    stdout_base64: NotRequired[str]
    stderr_base64: NotRequired[str]
    truncated: bool
    result: str | None
    error: dict[str, str] | None
    vars: dict[str, Any]
    outputs: list[dict[str, Any]]
    files: dict[str, dict[str, str]]
    files_omitted: NotRequired[dict[str, str]]
    completed: bool
    usage: Usage
    rung: str
    snapshot: str | None
    warm: bool
    timings: Timings
    compile: NotRequired[CompileReply]
    node: NotRequired[str]
    state_lost: NotRequired[bool]
    dropped: NotRequired[list[str]]
    commands_ended: NotRequired[list[str]]
    notices: NotRequired[list[str]]


class WorkspaceReply(TypedDict):
    """An open workspace."""

    id: str
    owner: str
    rung: str
    snapshot: str
    state: Literal["running", "paused"]
    expires_at: str
    idle_timeout_s: float
    retention_s: float
    memory_bytes: int
    busy: bool
    node: NotRequired[str]
    stopped: NotRequired[str]


class BranchReply(TypedDict):
    """A branch point, and the workspaces that were forked or copied from it."""

    snapshot: str
    workspaces: list[WorkspaceReply]
    method: Literal["fork", "copy"]
    dropped: list[str]
    reason: str | None


class Step(TypedDict):
    """A rung that can serve a request, with its routing score."""

    rung: str
    score: float


class Rejection(TypedDict):
    """A rung that cannot serve a request, with the reason."""

    rung: str
    reason: str


class PlanReply(TypedDict):
    """Where a snippet would run, and why not elsewhere."""

    rung: str
    snapshot: str | None
    imports: list[str]
    chain: list[Step]
    rejected: list[Rejection]


class LiveParent(TypedDict):
    """A process that holds a snapshot warm."""

    rung: str
    node: NotRequired[str]
    pid: int | None
    memory_bytes: int


class SnapshotReply(TypedDict):
    """A snapshot's recipe, state and live parents."""

    id: str
    name: str | None
    names: list[str]
    iri: str
    parent: str | None
    imports: list[str]
    packages: list[str]
    provides: list[str]
    state: str
    live: bool
    reason: str | None
    declared: bool
    policy: str | None
    owner: str | None
    has_setup: bool
    setup_in_each_child: bool
    setup: NotRequired[str]
    captured: bool
    resolved: dict[str, str]
    parents: list[LiveParent]


class Revocation(SnapshotReply):
    """A snapshot that has just been revoked, with the ids of all that were revoked with it."""

    revoked: list[str]
    saved: bool


class Lineage(TypedDict):
    """A snapshot's ancestors and descendants, nearest first."""

    ancestors: list[SnapshotReply]
    descendants: list[SnapshotReply]


class Problem(TypedDict):
    """A refusal, in the form of RFC 9457."""

    status: int
    code: str
    detail: str
    fix: str


def execute_reply(id: str, rung: str, result: SandboxResult, timings: Timings) -> ExecuteReply:
    """Return the reply for a rung's result, but for what `Run.add_bulk` adds."""
    stdout, raw_stdout = _as_text(result.stdout)
    stderr, raw_stderr = _as_text(result.stderr)
    reply: ExecuteReply = {
        "id": id,
        "status": result.status,
        "exit_code": result.exit_code,
        "stdout": stdout,
        "stderr": stderr,
        "truncated": result.truncated or _has_clipped_text(result),
        "result": result.result,
        "error": result.error,
        "vars": result.vars,
        "outputs": result.outputs,
        "files": {},
        "completed": result.completed,
        "usage": {"cpu_ms": result.cpu_ms, "peak_memory_bytes": result.peak_memory_bytes},
        "rung": rung,
        "snapshot": result.snapshot,
        "warm": not timings["warm_ms"],
        "timings": timings,
    }
    if raw_stdout:
        reply["stdout_base64"] = raw_stdout
    if raw_stderr:
        reply["stderr_base64"] = raw_stderr
    if result.node:
        reply["node"] = result.node
    if result.files_omitted:
        reply["files_omitted"] = result.files_omitted
    return reply


def _has_clipped_text(result: SandboxResult) -> bool:
    """Return whether the final value, the error or a displayed value was cut in the middle."""
    shown = [bundle.get("text/plain") for bundle in result.outputs]
    return any(map(is_clipped, [result.result, *(result.error or {}).values(), *shown]))


async def add_files(reply: ExecuteReply, files: Mapping[str, bytearray]) -> None:
    """Add fetched files to a reply, letting other tasks run between the pieces of a large one."""
    since_yield = 0
    for path, data in files.items():
        text = ""
        for start in range(0, len(data), _BASE64_PIECE):
            piece = data[start : start + _BASE64_PIECE]
            text += b64encode(piece).decode()  # in place, where a join would copy it all at once
            since_yield += len(piece)
            if since_yield >= _BASE64_PIECE:
                since_yield = 0
                await asyncio.sleep(0)
        reply["files"][path] = {"base64": text}


def bulk_of(reply: Mapping[str, Any]) -> int:
    """Return roughly how many characters a run's output, values and files have."""
    size = len(reply["stdout"]) + len(reply["stderr"])
    for group in (*reply["files"].values(), *reply["outputs"], reply["vars"]):
        for value in group.values():
            text = value.text if isinstance(value, JsonText) else value
            size += len(text) if isinstance(text, str) else 0
    return size


def output_fields(stdout: bytearray, stderr: bytearray) -> dict[str, str]:
    """Return a reply's `stdout` and `stderr`, each also in base64 if it is not UTF-8."""
    fields = {}
    for name, output in (("stdout", stdout), ("stderr", stderr)):
        fields[name], exact = _as_text(output)
        if exact:
            fields[f"{name}_base64"] = exact
    return fields


def output_frame(stream: str, text: str) -> dict[str, str]:
    """Return a stream's frame for some output, in which surrogates stand for stray bytes."""
    exact = text.encode(errors="surrogateescape")
    if (readable := exact.decode(errors="replace")) != text:
        return {"type": stream, "data": readable, "base64": b64encode(exact).decode()}
    return {"type": stream, "data": text}


def _as_text(output: bytearray) -> tuple[str, str | None]:
    """Return output as text, and also in base64 if it is not valid UTF-8."""
    try:
        return output.decode(), None
    except UnicodeDecodeError:
        return output.decode(errors="replace"), b64encode(output).decode()
