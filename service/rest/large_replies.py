"""Replies that are written a piece at a time, so that other requests are served in between."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import aclosing
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import HTTPConnection

from ..schema.replies import bulk_of
from ..schema.values import JsonText
from .bodies import charge, json_response, to_json

_LARGE_REPLY = _PIECE = 1 << 18


def run_response(request: Request, reply: Mapping[str, Any], size: int) -> Response:
    """Return a run's reply as JSON. `size` is roughly that of its output and files."""
    if size < _LARGE_REPLY:
        return json_response(reply)
    return StreamingResponse(_json_pieces(request, reply, size), media_type="application/json")


async def json_text(connection: HTTPConnection, reply: Mapping[str, Any]) -> str:
    """Return the JSON of a run's reply or refusal, for a message that must be sent whole."""
    if (size := _size_of(reply)) < _LARGE_REPLY:
        return to_json(reply)
    text = ""
    async for piece in _json_pieces(connection, reply, size):
        text += piece  # in place, where a join would copy it all at once
    return text


def _size_of(reply: Mapping[str, Any]) -> int:
    return 0 if "problem" in reply else bulk_of(reply)


async def json_lines(
    request: Request, groups: AsyncGenerator[list[dict[str, Any]]]
) -> AsyncIterator[str]:
    """Yield a line of JSON for each of a batch's replies. A group's small ones make one piece."""
    async with aclosing(groups):
        async for replies in groups:
            unsent = ""
            for reply in replies:
                size = _size_of(reply)
                if unsent and len(unsent) + size >= _PIECE:
                    yield unsent
                    unsent = ""
                    await asyncio.sleep(0)
                if size < _LARGE_REPLY:
                    unsent += to_json(reply) + "\n"
                else:
                    async for piece in _json_pieces(request, reply, size, end="\n"):
                        yield piece
            if unsent:
                yield unsent


async def _json_pieces(
    request: HTTPConnection, reply: Mapping[str, Any], size: int, end: str = ""
) -> AsyncIterator[str]:
    """Yield a reply's JSON and then `end`. It counts in the budget until it is sent."""
    charge(request, size)
    try:
        unsent = ""
        for piece in _pieces(reply, depth=3):  # as deep as a file's content
            unsent += piece
            if len(unsent) >= _PIECE:
                yield unsent
                unsent = ""
                await asyncio.sleep(0)
        yield unsent + end
    finally:
        charge(request, -size)


def _pieces(value: object, depth: int) -> Iterator[str]:
    """Yield a value's JSON, with each long string in its first `depth` levels cut into pieces."""
    if isinstance(value, str) and len(value) > _PIECE:
        yield '"'
        for start in range(0, len(value), _PIECE):
            yield to_json(value[start : start + _PIECE])[1:-1]
        yield '"'
    elif isinstance(value, JsonText):
        for start in range(0, len(value.text), _PIECE):
            yield value.text[start : start + _PIECE]
    elif depth and value and isinstance(value, (dict, list)):
        is_object = isinstance(value, dict)
        before = "{" if is_object else "["
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield f"{before}{to_json(key)}:" if is_object else before
            yield from _pieces(each, depth - 1)
            before = ","
        yield "}" if is_object else "]"
    else:
        yield to_json(value)
