"""The host's end of one run's callbacks. Nothing that comes from the guest is trusted."""

from __future__ import annotations

import asyncio
import json
import socket

from ..guest.snippet.values import LARGEST_VALUE
from ..guest.system.frames import Message, encode, from_json
from ..protocol import Channel, HostError, Job
from .link import Link

_AT_ONCE = 256
MOST_BYTES = 256 << 20  # arguments and answers together, which bounds what a run makes us hold
LONGEST_MESSAGE = 10_000
_to_json = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def as_host_error(error: BaseException) -> HostError:
    """What the guest is told of whatever a callback raised."""
    if isinstance(error, HostError):
        return error
    try:
        text = str(error.args[0] if isinstance(error, KeyError) and error.args else error)
    except Exception:
        text = "its message could not be made"
    return HostError(type(error).__name__, text)


def as_answer(name: str, value: object) -> str:
    """What a callback returned, as JSON that a guest may be given."""
    try:
        text = _to_json(value)
    except (TypeError, ValueError, RecursionError) as cause:
        raise TypeError(f"what {name} returned is not JSON: {cause}") from None
    if len(text) > LARGEST_VALUE:
        raise ValueError(f"{name} returned {len(text)} bytes, and the limit is {LARGEST_VALUE}")
    return text


class Bridge:
    """A call lasts no longer than its run: `close` cancels those that are under way."""

    def __init__(self, job: Job, channel: Channel) -> None:
        self._job, self._channel = job, channel
        near, far = socket.socketpair()
        self.guests_end = far.detach()
        self._link = Link(near, self, limit=LARGEST_VALUE + 4096)
        self._calls: set[asyncio.Task[None]] = set()
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._count = self._bytes = 0

    def close(self) -> None:
        self._link.close()
        for call in self._calls:
            call.cancel()

    def on_frame(self, link: Link, message: Message, blob: bytes) -> None:
        self._count += 1
        self._bytes += len(blob)
        if message["op"] != "call" or type(message.get("id")) is not int:
            self._refuse_all("a frame to the host was not a call")
        elif self._count > self._job.limits.calls:
            self._refuse_all(f"a run may make at most {self._job.limits.calls} calls to the host")
        elif self._bytes > MOST_BYTES:
            self._refuse_all(f"a run's calls may carry at most {MOST_BYTES} bytes in all")
        else:
            call = asyncio.create_task(self._answer(message["id"], message.get("name"), blob))
            self._calls.add(call)
            call.add_done_callback(self._calls.discard)

    def on_close(self, link: Link, reason: str) -> None:
        self.close()

    def _refuse_all(self, reason: str) -> None:
        self._link.send(encode({"op": "closed", "message": reason}))
        self.close()

    async def _answer(self, id: int, name: object, blob: bytes) -> None:
        try:
            async with self._turns:
                frame = encode({"op": "return", "id": id}, await self._call(name, blob))
        except BaseException as cause:  # a helper's SystemExit must not stop the service
            if self._link.closed:  # which is why it was cancelled
                return
            error = as_host_error(cause)
            text = str(error)[:LONGEST_MESSAGE]
            frame = encode({"op": "return", "id": id, "error": error.kind[:200], "message": text})
        self._bytes += len(frame)
        if self._bytes > MOST_BYTES:
            return self._refuse_all(f"a run's calls may carry at most {MOST_BYTES} bytes in all")
        self._link.send(frame)

    async def _call(self, name: object, blob: bytes) -> bytes:
        if not isinstance(name, str) or name not in self._job.callbacks:
            raise HostError("", f"this request does not name {name} in `callbacks`")
        match from_json(blob.decode()):
            case [list(args), dict(kwargs)]:
                value = await self._channel.call(name, args, kwargs)
            case _:
                raise HostError("", "a call's arguments are a list and an object")
        return as_answer(name, value).encode()
