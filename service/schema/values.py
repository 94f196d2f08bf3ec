"""A run's large variables and displayed values, which pass through the service as JSON text.

Parsing or writing megabytes of small JSON values stops the event loop for most of a second, so the
parser's worker checks them, and the reply is written with the text that it gives back.
"""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...sandboxes.guest.system.frames import from_json, is_clipped
from .parsing import Parser
from .refusals import Refusal

# Text with no more commas and brackets than this is parsed on the event loop, however long it is.
_FEW_VALUES = 20_000
_YIELD_EVERY_BYTES = 256 << 10


@dataclass(frozen=True, slots=True)
class JsonText:
    """A value of a reply, as checked JSON in ASCII on one line."""

    text: str


def read_variable(sent: bytes) -> JsonText | None:
    """Return a guest's JSON in the form for a reply, or None if no reply could have it."""
    try:
        return _as_text(from_json(sent.decode()))
    except (ValueError, RecursionError):
        return None


def read_bundle(sent: bytes) -> dict[str, str | JsonText] | None:
    """Return a guest's MIME bundle, with its strings as they are, or None if it is no bundle."""
    try:
        if isinstance(bundle := from_json(sent.decode()), dict):
            return {k: v if isinstance(v, str) else _as_text(v) for k, v in bundle.items()}
    except (ValueError, RecursionError):
        pass
    return None


def _as_text(value: object) -> JsonText:
    """Write a value as JSON, or raise if it would be too deep for a caller's parser in a reply."""
    # The four lists stand for the levels that a reply puts around the value.
    nested = json.dumps([[[[value]]]], allow_nan=False, separators=(",", ":"))
    return JsonText(nested[4:-4])


async def add_unparsed(reply: Any, unparsed: Mapping[str | int, bytes], parser: Parser) -> None:
    """Put a result's `unparsed` values into its reply. One that is no JSON counts as truncated."""
    since_yield = 0
    for place, sent in unparsed.items():
        read = read_variable if isinstance(place, str) else read_bundle
        try:
            value = await parser.parse(read, sent) if _has_many_values(sent) else read(sent)
        except Refusal:  # the worker was killed, and the caller must still hear how the run ended
            value = None
        reply["vars" if isinstance(place, str) else "outputs"][place] = value
        if value is None or (isinstance(value, dict) and is_clipped(value.get("text/plain"))):
            reply["truncated"] = True
        if value is None and isinstance(place, str):
            del reply["vars"][place]
        since_yield += len(sent)
        if since_yield >= _YIELD_EVERY_BYTES:
            since_yield = 0
            await asyncio.sleep(0)
    reply["outputs"] = [bundle for bundle in reply["outputs"] if bundle is not None]


def _has_many_values(sent: bytes) -> bool:
    return sum(map(sent.count, (b",", b"[", b"{"))) > _FEW_VALUES
