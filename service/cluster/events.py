"""What a node has to tell the front besides its answers, in order; and what it has to ask."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator
from typing import Any

from ...sandboxes.protocol import Channel, Controls
from . import wire

# For questions that belong to no call.
THE_NODE = 0


class News:
    """The front is always waiting for the next batch. An answer says how much came before it."""

    def __init__(self) -> None:
        self.count = 0
        self._unsent: list[tuple[Any, ...]] = []
        self._has_unsent = asyncio.Event()
        self._questions: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()

    def tell(self, *item: Any) -> None:
        self.count += 1
        self._unsent.append(item)
        self._has_unsent.set()

    async def batch(self) -> bytes:
        await self._has_unsent.wait()
        self._has_unsent.clear()
        unsent, self._unsent = self._unsent, []
        return wire.dumps(unsent)

    async def ask(self, call: int, what: str, *arguments: Any) -> Any:
        answer = self._questions[number := next(self._numbers)] = asyncio.Future()
        self.tell("question", call, number, what, arguments)
        try:
            return await answer
        finally:
            del self._questions[number]

    def answer(self, number: int, value: Any) -> None:
        if (answer := self._questions.get(number)) and not answer.done():
            if isinstance(value, wire.Failure):
                answer.set_exception(value.error())
            else:
                answer.set_result(value)


class Relay(Channel):
    """One call's channel, whose other end is in the front."""

    def __init__(self, news: News, call: int) -> None:
        self._news, self._call = news, call
        self.streams = False
        self._controls: Controls | None = None
        self._newest_order = 0

    def steer(self, order: str, number: int) -> None:
        """Orders can overtake each other, and a pause must not undo the resumption after it."""
        if self._controls and (order == "cancel" or number > self._newest_order):
            self._newest_order = max(number, self._newest_order)
            getattr(self._controls, order)()

    @property
    def has_started(self) -> bool:
        return self._controls is not None

    def started(self, controls: Controls) -> None:
        self._controls = controls
        if self.streams:
            self._news.tell("call", self._call, "started")

    def sleeping(self, asleep: bool) -> None:
        self._news.tell("call", self._call, "sleeping", asleep)

    def output(self, stream: str, data: bytes) -> None:
        self._news.tell("call", self._call, "output", stream, data)

    async def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        asked = json.dumps([args, kwargs])
        return json.loads(await self._news.ask(self._call, "callback", name, asked))

    async def chunks(self) -> AsyncIterator[bytes]:
        while (data := await self._news.ask(self._call, "chunk")) is not None:
            yield data
