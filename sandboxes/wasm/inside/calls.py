"""Callbacks with no thread, and the event loop that waits for them. WASI has no socket pair."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from itertools import count
from time import sleep
from typing import Any

from ...guest.snippet.callbacks import CallbackError, _outcome
from ...guest.snippet.values import to_json
from ...guest.system.frames import NO_LIMIT, Decoder, Frame, encode
from . import host

_LONGEST_WAIT_S = 3600.0
_waiting: dict[int, Callable[[Frame], object]] = {}
_answers = Decoder(NO_LIMIT)
_broken: list[str] = []


class Calls:
    """In place of `guest.callbacks.Callbacks`."""

    def __init__(self, _: int) -> None:
        self._ids = count()

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        answers: list[Frame] = []
        self._send(name, [args, kwargs], answers.append)
        while not answers:
            _hear(_LONGEST_WAIT_S)
        return _outcome(*answers[0])

    async def call_async(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        loop = asyncio.get_running_loop()
        answer = loop.create_future()

        def deliver(frame: Frame) -> None:
            if not (answer.done() or loop.is_closed()):
                answer.set_result(frame)

        self._send(name, [args, kwargs], deliver)
        return _outcome(*await answer)

    def _send(self, name: str, arguments: list[Any], deliver: Callable[[Frame], object]) -> None:
        if _broken:
            raise CallbackError(_broken[0])
        id = next(self._ids)
        frame = encode({"op": "call", "id": id, "name": name}, to_json(arguments, name))
        _waiting[id] = deliver
        host.tell(frame.decode("latin-1"))


def _hear(within_s: float) -> None:
    _answers.feed(host.listen(within_s).encode("latin-1"))
    while frame := _answers.pop():
        message = frame[0]
        if message["op"] == "closed":
            _broken.append(message["message"])
            while _waiting:
                _waiting.popitem()[1](({"error": "", "message": _broken[0]}, b""))
        elif deliver := _waiting.pop(message["id"], None):
            deliver(frame)


class _Selector:
    def select(self, timeout: float | None) -> tuple[()]:
        within_s = _LONGEST_WAIT_S if timeout is None else float(timeout)
        if _waiting:
            _hear(within_s)
        elif within_s:
            sleep(within_s)
        return ()


class EventLoop(asyncio.BaseEventLoop):
    _selector = _Selector()

    def _process_events(self, events: object) -> None:
        pass

    def _write_to_self(self) -> None:
        pass


def install_loop() -> None:
    events: Any = asyncio.events
    type(events._get_event_loop_policy())._loop_factory = EventLoop
    asyncio.__dict__.update(EventLoop=EventLoop, SelectorEventLoop=EventLoop)
