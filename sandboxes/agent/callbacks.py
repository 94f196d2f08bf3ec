"""The host's end of one run's callbacks. Nothing that comes from the guest is trusted."""

from __future__ import annotations

import asyncio
import json
import socket
from typing import Any

from ..encoded import EncodedAnswer
from ..guest.snippet.values import LARGEST_VALUE
from ..guest.system.frames import encode, from_json
from ..guest.system.messages.callbacks import CallbackFrame
from ..protocol import Channel, HostError, Job
from . import validation
from .link import Link

_AT_ONCE = 256
MOST_BYTES = 256 << 20  # arguments and answers together, which bounds what a run makes us hold
LONGEST_MESSAGE = 10_000
TOO_MANY_BYTES = f"a run's calls may carry at most {MOST_BYTES} bytes in all"
_to_json = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def as_host_error(error: BaseException) -> HostError:
    """Return what the guest is told of an exception that a callback raised."""
    if isinstance(error, HostError):
        return error
    try:
        text = str(error.args[0] if isinstance(error, KeyError) and error.args else error)
    except Exception:
        text = "its message could not be made"
    return HostError(type(error).__name__, text)


def as_answer(name: str, value: object) -> str:
    """Return a callback's value as JSON. Raises if it is not JSON, or is too large."""
    if isinstance(value, EncodedAnswer):
        text, size = value
    else:
        try:
            text = _to_json(value)
        except (TypeError, ValueError, RecursionError) as cause:
            raise TypeError(f"what {name} returned is not JSON: {cause}") from None
        size = len(text)
    if size > LARGEST_VALUE:
        raise ValueError(f"{name} returned {size} bytes, and the limit is {LARGEST_VALUE}")
    return text


class CallbackServer:
    """Serves one run's callbacks, on a socket whose other end, `guests_end`, goes to the child."""

    def __init__(self, job: Job, channel: Channel) -> None:
        self._job = job
        self._channel = channel
        near, far = socket.socketpair()
        self.guests_end = far.detach()
        self._link = Link(near, self, limit=LARGEST_VALUE + 4096)
        self._calls: set[asyncio.Task[None]] = set()
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._count = self._bytes = 0

    def close(self) -> None:
        """Close the socket, and cancel the calls under way, so that none outlasts its run."""
        self._link.close()
        for call in self._calls:
            call.cancel()

    def on_frame(self, link: Link, message: Any, blob: bytes) -> None:
        """Begin to answer a call. A bad frame, or one past the limits, ends all callbacks."""
        self._count += 1
        self._bytes += len(blob)
        if not validation.is_valid(message, CallbackFrame):
            self._refuse_all("a frame to the host was not a call")
        elif self._count > self._job.limits.calls:
            self._refuse_all(f"a run may make at most {self._job.limits.calls} calls to the host")
        elif self._bytes > MOST_BYTES:
            self._refuse_all(TOO_MANY_BYTES)
        else:
            call = asyncio.create_task(self._answer(message, blob))
            self._calls.add(call)
            call.add_done_callback(self._calls.discard)

    def on_close(self, link: Link, reason: str) -> None:
        """Stop serving, since the guest has closed its end."""
        self.close()

    def _refuse_all(self, reason: str) -> None:
        """Tell the guest why no more calls are served, and close."""
        self._link.send(encode({"op": "closed", "message": reason}))
        self.close()

    async def _answer(self, call: CallbackFrame, blob: bytes) -> None:
        """Make one call, and send back its value or its error."""
        id = call["id"]
        try:
            async with self._turns:
                frame = encode({"op": "return", "id": id}, await self._call(call["name"], blob))
        except BaseException as cause:  # a helper's SystemExit must not stop the service
            if self._link.closed:  # which is why it was cancelled
                return
            error = as_host_error(cause)
            text = str(error)[:LONGEST_MESSAGE]
            frame = encode({"op": "return", "id": id, "error": error.kind[:200], "message": text})
        self._bytes += len(frame)
        if self._bytes > MOST_BYTES:
            return self._refuse_all(TOO_MANY_BYTES)
        self._link.send(frame)

    async def _call(self, name: str, blob: bytes) -> bytes:
        """Call the named function with the arguments in `blob`, and return its value as JSON."""
        if name not in self._job.callbacks:
            raise HostError("", f"this request does not name {name} in `callbacks`")
        match from_json(blob.decode()):
            case [list(args), dict(kwargs)]:
                value = await self._channel.call(name, args, kwargs)
            case _:
                raise HostError("", "a call's arguments are a list and an object")
        return as_answer(name, value).encode()
