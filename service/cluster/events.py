"""A node's events and questions for the front, which are sent in order, apart from its answers."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator
from typing import Any

from ...sandboxes.protocol import Channel, Controls
from . import wire

# For questions that belong to no call.
THE_NODE = 0


class EventQueue:
    """The events that the front has yet to fetch. An answer says how many came before it."""

    def __init__(self) -> None:
        self.count = 0
        self._unsent: list[tuple[Any, ...]] = []
        self._has_unsent = asyncio.Event()
        self._questions: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()

    def tell(self, *item: Any) -> None:
        """Queue an event: its kind, then its values."""
        self.count += 1
        self._unsent.append(item)
        self._has_unsent.set()

    async def batch(self) -> bytes:
        """Wait for events, and return all that are queued, pickled."""
        await self._has_unsent.wait()
        self._has_unsent.clear()
        unsent, self._unsent = self._unsent, []
        return wire.dumps(unsent)

    async def ask(self, call: int, what: str, *arguments: Any) -> Any:
        """Put a question to the front, and return its answer."""
        answer = self._questions[number := next(self._numbers)] = asyncio.Future()
        self.tell("question", call, number, what, arguments)
        try:
            return await answer
        finally:
            del self._questions[number]

    def answer(self, number: int, value: Any) -> None:
        """Hand the front's answer to the question that waits for it."""
        if (answer := self._questions.get(number)) and not answer.done():
            if isinstance(value, wire.Failure):
                answer.set_exception(value.error())
            else:
                answer.set_result(value)


class FrontChannel(Channel):
    """One call's channel, whose other end is in the front."""

    def __init__(self, events: EventQueue, call: int) -> None:
        self._events, self._call = events, call
        self.streams = False
        self._controls: Controls | None = None
        self._newest_order = 0

    def steer(self, order: str, number: int) -> None:
        """Pause, resume or cancel the run. A pause that a later order has overtaken is dropped."""
        if self._controls and (order == "cancel" or number > self._newest_order):
            self._newest_order = max(number, self._newest_order)
            match order:
                case "pause":
                    self._controls.pause()
                case "resume":
                    self._controls.resume()
                case "cancel":
                    self._controls.cancel()

    @property
    def has_started(self) -> bool:
        """Whether the snippet has started, and so must not run again."""
        return self._controls is not None

    def started(self, controls: Controls) -> None:
        self._controls = controls
        if self.streams:
            self._events.tell("call", self._call, "started")

    def sleeping(self, asleep: bool) -> None:
        self._events.tell("call", self._call, "sleeping", asleep)

    def waiting_for_memory(self, is_waiting: bool) -> None:
        """Report that the run has begun or ceased to wait for this node's memory."""
        self._events.tell("call", self._call, "waiting for memory", is_waiting)

    def output(self, stream: str, data: bytes) -> None:
        self._events.tell("call", self._call, "output", stream, data)

    async def call(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        asked = json.dumps([args, kwargs])
        return json.loads(await self._events.ask(self._call, "callback", name, asked))

    async def give(self, data: bytes) -> None:
        """Give the front a chunk of a save, and wait until it has taken it."""
        await self._events.ask(self._call, "give", data)

    async def chunks(self) -> AsyncIterator[bytes]:
        """Yield the chunks of a save, fetched from the front."""
        while (data := await self._events.ask(self._call, "chunk")) is not None:
            yield data
