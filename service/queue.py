"""Whose turn it is. Principals take turns, and a run that sleeps makes room for another."""

import asyncio
from collections import OrderedDict

from .problems import Refusal


class Queue:
    def __init__(self, most_awake: int, most_running: int, most_waiting: int) -> None:
        """`most_awake` keeps the cores from being so shared that right programs time out."""
        self.most_awake = min(most_awake, most_running)
        self.most_running = most_running
        self.most_waiting = most_waiting
        self.awake = 0
        self.running = 0
        self.waiting = 0  # for a turn, or for a warm-up before it
        self._lines: OrderedDict[str, OrderedDict[Place, asyncio.Future[None]]] = OrderedDict()

    @property
    def is_full(self) -> bool:
        room = min(self.most_awake - self.awake, self.most_running - self.running)
        return self.waiting >= self.most_waiting + max(room, 0)

    def join(self, principal: str) -> "Place":
        if self.is_full:
            detail = f"The queue is full: {self.running} running, and {self.waiting} waiting."
            raise Refusal(429, "queue_full", detail, "Wait for Retry-After, or send fewer at once.")
        return Place(self, principal)

    async def take_turn(self, place: "Place") -> None:
        if self._has_room() and not self._lines:
            return place.begin()
        turn = asyncio.get_running_loop().create_future()
        line = self._lines.setdefault(place.principal, OrderedDict())
        line[place] = turn
        try:
            await turn
        finally:
            # One who gives up must not stay in line, where it would use up its principal's turn.
            if line.pop(place, None) and not line:
                del self._lines[place.principal]

    def advance(self) -> None:
        while self._lines and self._has_room():
            principal, line = self._lines.popitem(last=False)
            place, turn = line.popitem(last=False)
            if line:
                self._lines[principal] = line
            if not turn.cancelled():
                place.begin()
                turn.set_result(None)

    def _has_room(self) -> bool:
        return self.awake < self.most_awake and self.running < self.most_running


class Place:
    """One request's, from its arrival to its reply. Use it in `with`."""

    def __init__(self, queue: Queue, principal: str) -> None:
        self.principal = principal
        self._queue = queue
        self._has_turn = False
        self._is_awake = False
        queue.waiting += 1

    async def turn(self) -> None:
        if not self._has_turn:
            await self._queue.take_turn(self)

    def begin(self) -> None:
        self._has_turn = self._is_awake = True
        self._queue.waiting -= 1
        self._queue.running += 1
        self._queue.awake += 1

    def sleeping(self, asleep: bool) -> None:
        if self._has_turn and self._is_awake == asleep:
            self._is_awake = not asleep
            self._queue.awake += -1 if asleep else 1
            self._queue.advance()

    def __enter__(self) -> "Place":
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_turn:
            self._queue.running -= 1
            self._queue.awake -= self._is_awake
            self._has_turn = False
            self._queue.advance()
        else:
            self._queue.waiting -= 1
