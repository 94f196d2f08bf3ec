"""SandboxFusion's protocol, as verl and the `sandbox-fusion` client speak it."""

import asyncio
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response

from ....kg import Principal
from ...access.permissions import with_defaults
from ...app import Service
from ...execution.caller import Caller
from ...schema.fusion import NO_LIMIT_MB, RunCodeRequest, Untranslatable, read_run_code
from ...schema.refusals import Refusal, as_refusal, refusal_for
from ...schema.replies import CompileReply, ExecuteReply, bulk_of
from ...schema.requests import ExecuteRequest
from ..bodies import (
    REFUSALS,
    json_response,
    principal_of,
    read_body,
    service_of,
    takes,
    unless_hung_up,
)
from ..large_replies import run_response

router = APIRouter(tags=["SandboxFusion"], responses=REFUSALS)

_POLL_S = 0.05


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
    """Run code. It queues where `/execute` would answer 429, and sheds load only with 504."""
    service = service_of(request)
    principal = principal_of(request)
    most_s = principal.max_timeout_s or 600
    terms, run = await service.parser.parse(read_run_code, await read_body(request), most_s)
    if isinstance(run, Untranslatable):
        refusal = refusal_for(Refusal(run.code, run.detail, run.fix), "POST /run_code")
        return json_response(_reply("SandboxError", str(refusal)))
    if "memory_mb" not in run.model_fields_set:
        run = with_defaults(run, memory_mb=NO_LIMIT_MB)
    reply = await unless_hung_up(request, _execute_when_free(service, run, principal, terms.wait_s))
    return run_response(request, _as_fusion_reply(reply, terms.wanted), bulk_of(reply))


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
    verdict = {"ok": "Success", "fault": "SandboxError"}.get(status, "Failed")
    whole = _reply(verdict, cause if status == "fault" else "")
    if compiled := reply.get("compile"):
        whole["compile_result"] = _command_result(compiled, compiled["run_ms"], cause)
        if compiled["status"] != "ok":
            return whole
    files = reply["files"]
    fetched = {name: files[path]["base64"] for name, path in wanted.items() if path in files}
    result = _command_result(reply, reply["timings"]["run_ms"], cause)
    return whole | {"run_result": result, "files": fetched}


def _command_result(step: ExecuteReply | CompileReply, run_ms: float, cause: str) -> dict[str, Any]:
    """Translate how a program or its compiler ended."""
    status = step["status"]
    ending = {"timeout": "TimeLimitExceeded", "fault": "Error"}.get(status, "Finished")
    # The protocol has no word for these, so they are told where a reader would look.
    note = f"\n{cause}\n" if status in ("memory", "killed", "fault") and cause else ""
    return {
        "status": ending,
        "execution_time": run_ms / 1000,
        "return_code": step["exit_code"] if ending == "Finished" else None,
        "stdout": step["stdout"],
        "stderr": step["stderr"] + note,
    }


def _reply(status: str, message: str) -> dict[str, Any]:
    """Return SandboxFusion's reply with no result in it."""
    nothing = dict.fromkeys(("compile_result", "run_result", "executor_pod_name"))
    return {"status": status, "message": message, **nothing, "files": {}}
