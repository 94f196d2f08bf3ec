"""Callbacks with no thread, and the event loop that waits for them. WASI has no socket pair."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from itertools import count
from time import sleep
from typing import Any

from ...guest.snippet.callbacks import CallbackError, return_or_raise
from ...guest.snippet.values import to_json
from ...guest.system.frames import NO_LIMIT, Decoder, Frame, encode
from . import host

_LONGEST_WAIT_S = 3600.0
_waiting: dict[int, Callable[[Frame], object]] = {}
_answers = Decoder(NO_LIMIT)
_closed_because: list[str] = []


class WasmCallbackClient:
    """Makes callbacks through the worker, in place of `snippet.callbacks.CallbackClient`."""

    def __init__(self, _: int) -> None:
        self._ids = count()

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a function of the host, wait, and return its value or raise its error."""
        answers: list[Frame] = []
        self._send(name, [args, kwargs], answers.append)
        while not answers:
            _receive_answers(_LONGEST_WAIT_S)
        return return_or_raise(*answers[0])

    async def call_async(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a function of the host without blocking the event loop, and return its value."""
        loop = asyncio.get_running_loop()
        answer = loop.create_future()

        def deliver(frame: Frame) -> None:
            if not (answer.done() or loop.is_closed()):
                answer.set_result(frame)

        self._send(name, [args, kwargs], deliver)
        return return_or_raise(*await answer)

    def _send(self, name: str, arguments: list[Any], deliver: Callable[[Frame], object]) -> None:
        """Send a call. `deliver` is later given its answer."""
        if _closed_because:
            raise CallbackError(_closed_because[0])
        id = next(self._ids)
        frame = encode({"op": "call", "id": id, "name": name}, to_json(arguments, name))
        _waiting[id] = deliver
        host.tell(frame.decode("latin-1"))


def _receive_answers(within_s: float) -> None:
    """Wait up to `within_s` for answers, and pass each to the call that waits for it."""
    _answers.feed(host.listen(within_s).encode("latin-1"))
    while frame := _answers.pop():
        message = frame[0]
        if message["op"] == "closed":
            _closed_because.append(message["message"])
            while _waiting:
                _, deliver = _waiting.popitem()
                deliver(({"error": "", "message": _closed_because[0]}, b""))
        elif deliver := _waiting.pop(message["id"], None):
            deliver(frame)


class _Selector:
    """The event loop's way to wait: for the answers to callbacks, or else for a timer."""

    def select(self, timeout: float | None) -> tuple[()]:
        """Wait for an answer or for `timeout`. There are never any descriptors to report."""
        within_s = _LONGEST_WAIT_S if timeout is None else float(timeout)
        if _waiting:
            _receive_answers(within_s)
        elif within_s:
            sleep(within_s)
        return ()


class EventLoop(asyncio.BaseEventLoop):
    """An asyncio loop that needs no socket."""

    _selector = _Selector()

    def _process_events(self, events: object) -> None:
        pass

    def _write_to_self(self) -> None:
        pass


def install_loop() -> None:
    """Make `EventLoop` the kind of loop that asyncio creates."""
    events: Any = asyncio.events
    type(events._get_event_loop_policy())._loop_factory = EventLoop
    asyncio.__dict__.update(EventLoop=EventLoop, SelectorEventLoop=EventLoop)
