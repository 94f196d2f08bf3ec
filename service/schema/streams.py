"""The frames that a stream's caller sends: first a request, then answers to its callbacks."""

import json
from typing import NamedTuple

from ...sandboxes.agent.callbacks import LONGEST_MESSAGE
from ...sandboxes.encoded import EncodedAnswer
from ...sandboxes.guest.snippet.values import LARGEST_VALUE
from .parsing import LARGE_BODY
from .reading import parse_json, validate
from .refusals import Refusal
from .requests import CallRequest, ExecuteRequest, StreamOptions

VALID_FRAMES = 'Send {"type": "return", "id": …, "value": …} or {"type": "cancel"}.'


class Returned(NamedTuple):
    """What one of the caller's functions returned, or the type and message of what it raised."""

    id: int
    value: object
    error: tuple[str, str] | None


def read_first_frame(frame: bytes) -> tuple[StreamOptions, CallRequest]:
    """Return a stream's options, and its request: an ExecuteRequest unless it names a workspace."""
    body = parse_json(frame, "A frame")
    taken = {name: body.pop(name) for name in StreamOptions.model_fields if name in body}
    options = validate(taken, StreamOptions)
    return options, validate(body, ExecuteRequest if options.workspace is None else CallRequest)


def read_later_frame(frame: bytes) -> Returned | None:
    """Return the answer in a `return` frame, or None for a `cancel`."""
    fields = parse_json(frame, "A frame")
    if fields.get("type") == "cancel":
        return None
    if fields.get("type") != "return" or fields.keys() - {"type", "id", "value", "error"}:
        raise Refusal("bad_frame", "A frame is neither an answer nor a cancel.", VALID_FRAMES)
    id = fields["id"] if type(fields.get("id")) is int else 0
    if (error := fields.get("error")) is not None:
        said = error if isinstance(error, dict) else {"message": error}
        kind, message = str(said.get("type", "")), str(said.get("message"))
        return Returned(id, None, (kind[:LONGEST_MESSAGE], message[:LONGEST_MESSAGE]))
    if len(frame) < LARGE_BODY:
        return Returned(id, fields.get("value"), None)
    try:
        text = json.dumps(fields.get("value"), allow_nan=False, separators=(",", ":"))
    except ValueError as cause:
        return Returned(id, None, ("TypeError", f"what it returned is not JSON: {cause}"))
    return Returned(id, EncodedAnswer(text if len(text) <= LARGEST_VALUE else "", len(text)), None)
