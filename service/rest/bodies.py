"""Reading a request's body and writing a reply, the same way on every route."""

import asyncio
import json
from collections.abc import Awaitable
from typing import Any, TypeVar

from fastapi import Request, Response
from pydantic import BaseModel
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import ClientDisconnect, HTTPConnection

from ...kg import Principal
from ..access.buffers import UNCOUNTED_BYTES, Holding
from ..app import Service
from ..schema.parsing import LARGE_BODY
from ..schema.reading import read_json
from ..schema.refusals import Refusal
from ..schema.replies import Problem
from ..schema.values import JsonText

M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")

# Work that is over within this time is spared the task that watches for its caller's hanging up.
_UNWATCHED_S = 0.05

PROBLEM = "application/problem+json"
# Keys of a request's scope, which `connections` reads. The second is a function that returns
# whether another request is waiting for this one's body.
HOLDING = "warmgraph.holding"
IS_IN_THE_WAY = "warmgraph.is_in_the_way"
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


def _parsed(value: object) -> object:
    """Return the value of JSON text, in a reply that is too small to be written in pieces."""
    if not isinstance(value, JsonText):
        raise TypeError(f"a {type(value).__name__} cannot be written as JSON")
    return json.loads(value.text)


to_json = json.JSONEncoder(allow_nan=False, separators=(",", ":"), default=_parsed).encode


def service_of(connection: HTTPConnection) -> Service:
    """Return the service that a request came to."""
    return connection.app.state.service


def principal_of(connection: HTTPConnection) -> Principal:
    """Return the principal that the gate found for a request."""
    return connection.scope["principal"]


def takes(model: type[BaseModel], may_be_empty: bool = False) -> dict[str, Any]:
    """Return the `openapi_extra` of a route that reads a body of this model with `read_message`.

    FastAPI's own parsing has no limit on size, accepts NaN, and does not read JSON that comes under
    another content type, as it does from `curl -d`.
    """
    BODY_MODELS.append(model)
    schema = {"$ref": f"#/components/schemas/{model.__name__}"}
    content = {"application/json": {"schema": schema}}
    return {"requestBody": {"required": not may_be_empty, "content": content}}


def json_response(content: object, status: int = 200, **headers: str) -> Response:
    """Return a JSON reply. It is ASCII, so that a lone surrogate in it does no harm."""
    return Response(to_json(content), status, headers, "application/json")


def refusal_response(refusal: Refusal) -> Response:
    """Return the reply for a refusal."""
    headers = {"Retry-After": str(refusal.retry_after_s)} if refusal.retry_after_s else {}
    return Response(to_json(refusal.problem()), refusal.status, headers, PROBLEM)


def charge(connection: HTTPConnection, size: int) -> None:
    """Count bytes in the service's budget until the request ends, or give some back."""
    holding = _holding_of(connection)
    service_of(connection).buffers.charge(holding, max(size, -holding.size))


def _holding_of(connection: HTTPConnection) -> Holding:
    if HOLDING not in connection.scope:
        buffers = service_of(connection).buffers
        holding = connection.scope[HOLDING] = Holding(principal_of(connection).name)
        task = asyncio.current_task()
        assert task
        task.add_done_callback(lambda _: buffers.release(holding))
    return connection.scope[HOLDING]


async def read_body(request: Request, most: int | None = None) -> bytes:
    """Return the whole body, or raise a Refusal if it is over `most` or `max_request_bytes`.

    A large one is read only once the service's budget has room for it.
    """
    service = service_of(request)
    limit = service.settings.max_request_bytes
    if most:
        limit = min(limit, most)
    declared = next((int(v) for k, v in request.scope["headers"] if k == b"content-length"), 0)
    if declared > limit:
        raise _too_large(limit)
    reserved = await reserve(request, declared) if declared > UNCOUNTED_BYTES else 0
    chunks: list[bytes] = []
    size = 0
    while True:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        if size > limit:
            raise _too_large(limit)
        if not message.get("more_body"):
            break
        if size > UNCOUNTED_BYTES and not reserved:  # it is chunked, so its size is not known
            reserved = await reserve(request, limit)
    if reserved > size:
        charge(request, size - reserved)
    return b"".join(chunks) if size < LARGE_BODY else await asyncio.to_thread(b"".join, chunks)


async def reserve(request: Request, size: int) -> int:
    """Wait for room in the service's budget, count `size` bytes in it, and return `size`."""
    await service_of(request).buffers.reserve(_holding_of(request), size, principal_of(request))
    return size


def _too_large(limit: int) -> Refusal:
    detail = f"The request is larger than {limit} bytes."
    return Refusal("request_too_large", detail, "Have the operator --mount large data.")


async def read_message(request: Request, model: type[M], may_be_empty: bool = False) -> M:
    """Return the JSON body as an instance of `model`, or raise a Refusal."""
    body = await read_body(request)
    if may_be_empty and not body:
        body = b"{}"
    return await service_of(request).parser.parse(read_json, body, model)


def hung_up() -> Refusal:
    """Return the refusal that is recorded for a caller who has gone."""
    return Refusal("hung_up", "The caller has gone.", "No one reads this.")


async def unless_hung_up(request: Request, work: Awaitable[T]) -> T:
    """Await `work`, and cancel it if the caller goes away. The body must have been read."""
    task = asyncio.current_task()
    assert task
    watcher: asyncio.Task[None] | None = None

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    def start_watching() -> None:
        nonlocal watcher
        watcher = asyncio.create_task(watch())

    timer = asyncio.get_running_loop().call_later(_UNWATCHED_S, start_watching)
    try:
        return await work
    except asyncio.CancelledError:
        if not (watcher and watcher.done()) or task.uncancel():
            raise
        raise hung_up() from None
    finally:
        timer.cancel()
        if watcher:
            watcher.cancel()
