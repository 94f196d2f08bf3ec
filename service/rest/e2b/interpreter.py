"""The code interpreter's routes: `run_code`, and its contexts."""

import asyncio
import uuid
from collections.abc import Iterator
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...access.permissions import with_defaults
from ...schema.reading import validate
from ...schema.refusals import Refusal
from ...schema.replies import ExecuteReply
from ...schema.requests import PYTHON, CallRequest
from ..bodies import json_response, principal_of, read_message, service_of
from .access import sandbox_of
from .contexts import DEFAULT_CONTEXT, Contexts
from .files import absolute_path
from .messages import CodeToRun, NewContext, not_supported
from .output_relay import EventRelay, event, output_event
from .wire import StreamedReply, Write

_LONGEST_CALL_S = 600  # the SDK sends no timeout, but hangs up at its own
_MOST_CONTEXTS = 100
# The field of a result for each MIME type. Other types go in `extra`.
_FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}


async def run_code(request: Request) -> Response:
    """Run code in a context, and stream its events. If the caller hangs up, it is interrupted."""
    order, sandbox = await read_message(request, CodeToRun), sandbox_of(request)
    contexts = _contexts(request)
    context = contexts.require(order.context_id or DEFAULT_CONTEXT)
    wanted = _as_call(order, sandbox.note["metadata"])
    executor = service_of(request).workspace_executor

    async def produce(write: Write) -> None:
        async with contexts.lock:
            notices = await contexts.enter(context, order.env_vars or {})
            relay = EventRelay(write)
            running = executor.execute(sandbox.id, wanted, principal_of(request), relay)
            call = asyncio.create_task(running)
            try:
                reply = await relay.follow(call)
            finally:
                call.cancel()
            if sandbox.workspace.ending:
                raise sandbox.workspace.gone()
            if order.env_vars:  # they are for this call alone
                notices += await contexts.enter(context, {})
        counts = sandbox.note["executions"]
        counts[context] = counts.get(context, 0) + 1
        await write(b"".join(_last_events(reply, notices, counts[context])))

    return StreamedReply(request, "application/x-ndjson", produce, _refusal_event)


async def create_context(request: Request) -> Response:
    """Add a context."""
    new, sandbox = await read_message(request, NewContext, may_be_empty=True), sandbox_of(request)
    if (new.language or PYTHON).lower() != PYTHON:
        fix = "Give `language` to run_code, which then keeps only files between calls."
        raise not_supported(f"contexts in {new.language}", fix)
    known = sandbox.note["contexts"]
    if len(known) >= _MOST_CONTEXTS:
        detail = f"The sandbox has {_MOST_CONTEXTS} contexts, which is the limit."
        raise Refusal("invalid_request", detail, "Remove one.")
    id = str(uuid.uuid4())
    known[id] = absolute_path(new.cwd or "")
    sandbox.save()
    return json_response(_context_reply(id, known[id]))


async def list_contexts(request: Request) -> Response:
    """List the contexts, with the default one."""
    return json_response([_context_reply(*each) for each in _contexts(request).all().items()])


async def restart_context(request: Request) -> Response:
    """Drop a context's variables, and take it back to its first directory."""
    contexts = _contexts(request)
    id = contexts.require(request.path_params["id"])
    async with contexts.lock:
        await contexts.enter(DEFAULT_CONTEXT, {}, forget=id)
    sandbox_of(request).note["executions"].pop(id, None)
    return Response(status_code=204)


async def remove_context(request: Request) -> Response:
    """Remove a context. The default one is only restarted."""
    response, sandbox = await restart_context(request), sandbox_of(request)
    sandbox.note["contexts"].pop(request.path_params["id"], None)
    sandbox.save()
    return response


def _contexts(request: Request) -> Contexts:
    return Contexts(service_of(request), sandbox_of(request), principal_of(request))


def _context_reply(id: str, cwd: str) -> dict[str, str]:
    return {"id": id, "language": PYTHON, "cwd": cwd}


def _as_call(order: CodeToRun, labels: dict[str, str]) -> CallRequest:
    language = (order.language or PYTHON).lower()
    language = "javascript" if language == "js" else language
    call = validate({"code": order.code, "language": language, "labels": labels}, CallRequest)
    return with_defaults(call, timeout_s=_LONGEST_CALL_S)


def _last_events(reply: ExecuteReply, notices: list[str], count: int) -> Iterator[bytes]:
    """Yield the events that follow a call's output."""
    notices = notices + reply.get("notices", [])
    if reply["truncated"]:
        notices.append("Some of the output or the results was over a limit, and is left out.")
    for notice in notices:
        yield output_event("stderr", f"warmgraph: {notice}\n")
    yield event("number_of_executions", execution_count=count)
    for result in _results(reply):
        yield event("result", **result)
    if error := reply["error"]:
        yield event(
            "error", name=error["type"], value=error["message"], traceback=error["traceback"]
        )
    elif reply["status"] != "ok":
        name = "SystemExit" if reply["status"] == "error" else reply["status"].capitalize()
        yield event("error", name=name, value=str(reply["exit_code"]), traceback="")
    yield event("end_of_execution")


def _results(reply: ExecuteReply) -> list[dict[str, Any]]:
    """Return what a call displayed, with its final value marked as the main result."""
    results = [
        {_FIELDS[kind]: form for kind, form in bundle.items() if kind in _FIELDS}
        | {"extra": {kind: form for kind, form in bundle.items() if kind not in _FIELDS}}
        for bundle in reply["outputs"]
    ]
    if (text := reply["result"]) is None:
        return results
    # A final value that has a rich form is among the outputs already.
    main = next((each for each in reversed(results) if _is_rich_form_of(each, text)), None)
    if main is None:
        results.append(main := {})
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    main.update(text=text[1:-1] if is_quoted else text, is_main_result=True)  # as E2B gives a str
    return results


def _is_rich_form_of(result: dict[str, Any], text: str) -> bool:
    is_rich = bool(result["extra"] or result.keys() - {"text", "extra"})
    return is_rich and result.get("text") == text


def _refusal_event(refusal: Refusal) -> bytes:
    return event("error", name=refusal.code, value=str(refusal), traceback="")


ROUTES = [
    Route("/e2b/execute", run_code, methods=["POST"]),
    Route("/e2b/contexts", create_context, methods=["POST"]),
    Route("/e2b/contexts", list_contexts),
    Route("/e2b/contexts/{id}/restart", restart_context, methods=["POST"]),
    Route("/e2b/contexts/{id}", remove_context, methods=["DELETE"]),
]
