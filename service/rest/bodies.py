"""Reading a request's body and writing a reply, the same way on every route."""

import asyncio
import json
from collections.abc import Awaitable
from typing import Any, TypeVar

from fastapi import Request, Response
from pydantic import BaseModel
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import HTTPConnection

from ...kg import Principal
from ..app import Service
from ..schema.reading import validate
from ..schema.refusals import Refusal
from ..schema.replies import Problem

M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")

PROBLEM = "application/problem+json"
_SEND_AN_OBJECT = 'Send one JSON object in UTF-8, such as {"code": "print(1)"}.'
# Every model that was given to `takes`, for the OpenAPI document.
BODY_MODELS: list[type[BaseModel]] = []
# For a route's `responses`.
REFUSALS: dict[int | str, dict[str, Any]] = {
    kind: {
        "description": "A refusal, with its cause and the fix.",
        "content": {PROBLEM: {"schema": {"$ref": f"#/components/schemas/{Problem.__name__}"}}},
    }
    for kind in ("4XX", "503")
}


class _AnyText(PathConvertor):
    regex = r"[\s\S]*"  # a name may have slashes and line ends in it


register_url_convertor("any_text", _AnyText())


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value")


_from_json = json.JSONDecoder(parse_constant=_refuse_constant).decode
to_json = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def service_of(connection: HTTPConnection) -> Service:
    """Return the service that a request came to."""
    return connection.app.state.service


def principal_of(connection: HTTPConnection) -> Principal:
    """Return the principal that the gate found for a request."""
    return connection.scope["principal"]


def takes(model: type[BaseModel]) -> dict[str, Any]:
    """Return the `openapi_extra` of a route that reads a body of this model with `read_message`.

    FastAPI's own parsing has no limit on size, accepts NaN, and does not read JSON that comes under
    another content type, as it does from `curl -d`.
    """
    BODY_MODELS.append(model)
    schema = {"$ref": f"#/components/schemas/{model.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def json_response(content: object, status: int = 200, **headers: str) -> Response:
    """Return a JSON reply. It is ASCII, so that a lone surrogate in it does no harm."""
    return Response(to_json(content), status, headers, "application/json")


def refusal_response(refusal: Refusal) -> Response:
    """Return the reply for a refusal."""
    headers = {"Retry-After": str(refusal.retry_after_s)} if refusal.retry_after_s else {}
    return Response(to_json(refusal.problem()), refusal.status, headers, PROBLEM)


async def read_body(request: Request) -> bytes:
    """Return the whole body, or raise a Refusal if it is over `max_request_bytes`."""
    limit = service_of(request).settings.max_request_bytes
    chunks = []
    size = 0
    async for chunk in request.stream():
        size += len(chunk)
        if size <= limit:
            chunks.append(chunk)
        elif size > 4 * limit:  # up to here it is read and dropped, or the sender sees no reply
            break
    if size > limit:
        detail = f"The request is larger than {limit} bytes."
        raise Refusal("request_too_large", detail, "Have the operator --mount large data.")
    return b"".join(chunks)


async def read_message(request: Request, model: type[M], may_be_empty: bool = False) -> M:
    """Return the JSON body as an instance of `model`, or raise a Refusal."""
    body = await read_body(request)
    return validate({} if may_be_empty and not body else parse_json(body), model)


def parse_json(body: bytes, what: str = "The body") -> dict[str, Any]:
    """Return the JSON object in `body`, or raise a Refusal that calls it `what`."""
    try:
        content = _from_json(body.decode("utf-8-sig"))
    except (ValueError, RecursionError) as cause:
        why = "it is nested too deeply" if isinstance(cause, RecursionError) else cause
        detail = f"{what} is not JSON: {why}."
        raise Refusal("malformed_json", detail, _SEND_AN_OBJECT) from None
    return as_object(content, what)


def as_object(content: object, what: str) -> dict[str, Any]:
    """Return `content` if it is a JSON object, or raise a Refusal that calls it `what`."""
    if not isinstance(content, dict):
        raise Refusal("invalid_request", f"{what} is not a JSON object.", _SEND_AN_OBJECT)
    return content


async def unless_hung_up(request: Request, work: Awaitable[T]) -> T:
    """Await `work`, and cancel it if the caller goes away. The body must have been read."""
    task = asyncio.current_task()
    assert task

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    watcher = asyncio.create_task(watch())
    try:
        return await work
    except asyncio.CancelledError:
        if not watcher.done() or task.uncancel():
            raise
        raise Refusal("hung_up", "The caller has gone.", "No one reads this.") from None
    finally:
        watcher.cancel()
