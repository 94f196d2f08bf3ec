"""Reads a JSON Lines file of requests, so that a bad line spoils no other."""

import json
from codecs import BOM_UTF8
from dataclasses import dataclass
from typing import Any

from ...client import RefusedItem, WarmgraphError
from ...client.errors import own_problem
from .inputs import read_bytes

_FIX = 'Put one JSON object in UTF-8 on each line, such as {"code": "print(1)"}.'


@dataclass(frozen=True)
class Line:
    """A line of a batch: its request, or why that cannot be read.

    `number` counts as an editor does. `index` counts from 0, and skips blank lines.
    """

    index: int
    number: int
    item: dict[str, Any] | RefusedItem


def read_lines(path: str) -> list[Line]:
    """Read every line of a file that is not blank."""
    content = read_bytes(path)
    if not (encoding := json.detect_encoding(content)).startswith("utf-8"):  # PowerShell's `>`
        try:
            content = content.decode(encoding).encode()
        except UnicodeError:
            raise WarmgraphError(f"{path} is not text.", _FIX) from None
    # Files that were joined with `cat` have a byte order mark where each began.
    texts = (text.removeprefix(BOM_UTF8) for text in content.splitlines())
    filled = ((number, text) for number, text in enumerate(texts, 1) if text.strip())
    return [Line(index, number, _item(text)) for index, (number, text) in enumerate(filled)]


def _item(text: bytes) -> dict[str, Any] | RefusedItem:
    """Parse one line, or return its refusal."""
    try:
        if isinstance(item := json.loads(text.decode()), dict):
            return item
        status, code, detail = 422, "invalid_request", "The line is not a JSON object."
    except (ValueError, RecursionError) as cause:
        is_placed = isinstance(cause, json.JSONDecodeError)
        why = f"{cause.msg.removesuffix(' at')} at column {cause.colno}" if is_placed else cause
        status, code, detail = 400, "malformed_json", f"The line is not JSON: {why}."
    return RefusedItem.from_problem(own_problem(status, code, detail, _FIX))
