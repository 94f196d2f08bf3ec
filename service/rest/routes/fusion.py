"""SandboxFusion's protocol, for Python, as verl and the `sandbox-fusion` client speak it."""

import asyncio
import glob
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from ....kg import Principal
from ...access.permissions import with_defaults
from ...app import Service
from ...execution.run import Caller
from ...schema.reading import validate
from ...schema.refusals import Refusal, as_refusal, refusal_for
from ...schema.replies import ExecuteReply
from ...schema.requests import ExecuteRequest, relative_path
from ..bodies import (
    REFUSALS,
    json_response,
    principal_of,
    read_message,
    service_of,
    takes,
    unless_hung_up,
)

router = APIRouter(tags=["SandboxFusion"], responses=REFUSALS)

# verl hangs up 10 s after the two timeouts together. A 504 that comes sooner is tried again.
_GRACE_S = 8
_POLL_S = 0.05
_NO_LIMIT_MB = 4096
_LEFT_OUT = "IGNORE_THIS_FILE"


class RunCodeRequest(BaseModel):
    """SandboxFusion's request. Other fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)

    code: str
    language: str = "python"
    run_timeout: float = Field(10, gt=0, le=600)
    compile_timeout: float = Field(10, description=f"It may queue for {_GRACE_S} s more than this.")
    memory_limit_MB: int = Field(-1, description=f"0 or less gives {_NO_LIMIT_MB}.")
    stdin: str | None = None
    files: dict[str, str | None] = Field(default_factory=dict, description="In base64.")
    fetch_files: list[str] = Field(default_factory=list, max_length=100)


class _FusionCaller(Caller):
    """A caller whose deadline is lifted once its run leaves the queue."""

    has_large_stack = True  # SandboxFusion sets the stack's limit to the memory's

    def __init__(self, deadline: asyncio.Timeout) -> None:
        self._deadline = deadline

    def took_turn(self) -> None:
        if not self._deadline.expired():
            self._deadline.reschedule(None)


@router.get("/v1/ping")
async def ping() -> str:
    """Answer SandboxFusion's health check."""
    return "pong"


@router.post("/run_code", responses={504: REFUSALS["4XX"]}, openapi_extra=takes(RunCodeRequest))
async def run_code(request: Request) -> Response:
    """Run Python. It queues where `/execute` would answer 429, and sheds load only with 504."""
    body = await read_message(request, RunCodeRequest)
    if body.language != "python":
        detail = f"The language {body.language[:100]!r} cannot be run here."
        raise Refusal("unsupported_language", detail, 'Give `language` as "python".')
    principal = principal_of(request)
    wanted = _normalised_paths(body.fetch_files)
    try:
        run = _as_execute_request(body, principal, list(dict.fromkeys(wanted.values())))
    except Refusal as refusal:
        return json_response(_reply("SandboxError", str(refusal_for(refusal, "POST /run_code"))))
    work = _execute_when_free(
        service_of(request), run, principal, max(body.compile_timeout, 0) + _GRACE_S
    )
    return json_response(_as_fusion_reply(await unless_hung_up(request, work), wanted))


def _normalised_paths(paths: list[str]) -> dict[str, str]:
    """Map each path to its normal form. One outside the work directory counts as missing."""
    found = {}
    for path in paths:
        with suppress(ValueError):
            found[path] = relative_path(path)
    return found


def _as_execute_request(
    body: RunCodeRequest, principal: Principal, fetch: list[str]
) -> ExecuteRequest:
    """Translate a request, with its defaults held to the principal's quotas."""
    is_given = "run_timeout" in body.model_fields_set
    most_s = principal.max_timeout_s or 600
    fields = {
        "code": body.code,
        "stdin": body.stdin or "",
        "timeout_s": body.run_timeout if is_given else min(body.run_timeout, most_s),
        "fetch": list(map(glob.escape, fetch)),
        "files": {
            path: {"base64": content}
            for path, content in body.files.items()
            if content is not None and _LEFT_OUT not in path
        },
    }
    if body.memory_limit_MB > 0:
        return validate(fields | {"memory_mb": max(body.memory_limit_MB, 8)}, ExecuteRequest)
    return with_defaults(validate(fields, ExecuteRequest), memory_mb=_NO_LIMIT_MB)


async def _execute_when_free(
    service: Service, run: ExecuteRequest, principal: Principal, wait_s: float
) -> ExecuteReply:
    """Execute, and wait up to `wait_s` for room in the queue. Then refuse with 504."""
    why = "the queue is long"
    with suppress(TimeoutError):
        async with asyncio.timeout(min(wait_s, 3600)) as deadline:
            while True:
                try:
                    return await service.executor.execute(run, principal, _FusionCaller(deadline))
                except Exception as error:
                    if not (refusal := as_refusal(error)) or refusal.status not in (429, 503):
                        if isinstance(error, Refusal):
                            error.detail = _with_fusion_field_names(error.detail)
                            error.fix = _with_fusion_field_names(error.fix)
                        raise
                    why = refusal.detail.rstrip(".")
                    if refusal.status == 503:
                        break
                while service.queue.refusal(principal.name):
                    await asyncio.sleep(_POLL_S)
    raise Refusal("shed", f"The snippet was not started: {why}.", "Send it again.")


def _with_fusion_field_names(text: str) -> str:
    return text.replace("`timeout_s`", "`run_timeout`").replace("`memory_mb`", "`memory_limit_MB`")


def _as_fusion_reply(reply: ExecuteReply, wanted: dict[str, str]) -> dict[str, Any]:
    """Translate a run's reply. `wanted` maps each requested path to its normal form."""
    status = reply["status"]
    cause = (reply["error"] or {}).get("message", "")
    ending = {"timeout": "TimeLimitExceeded", "fault": "Error"}.get(status, "Finished")
    # The protocol has no word for these, so they are told where a reader would look.
    note = f"\n{cause}\n" if status in ("memory", "killed", "fault") and cause else ""
    result = {
        "status": ending,
        "execution_time": reply["timings"]["run_ms"] / 1000,
        "return_code": reply["exit_code"] if ending == "Finished" else None,
        "stdout": reply["stdout"],
        "stderr": reply["stderr"] + note,
    }
    files = reply["files"]
    fetched = {name: files[path]["base64"] for name, path in wanted.items() if path in files}
    verdict = {"ok": "Success", "fault": "SandboxError"}.get(status, "Failed")
    whole = _reply(verdict, cause if status == "fault" else "")
    return whole | {"run_result": result, "files": fetched}


def _reply(status: str, message: str) -> dict[str, Any]:
    """Return SandboxFusion's reply with no result in it."""
    nothing = dict.fromkeys(("compile_result", "run_result", "executor_pod_name"))
    return {"status": status, "message": message, **nothing, "files": {}}
