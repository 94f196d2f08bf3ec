"""Sends calls to a busy node several at a time, since a call through Ray costs more than a run."""

import asyncio
from collections.abc import Awaitable, Callable

from . import wire


class Outbox:
    """Gathers calls while the last group is on its way. Each one's answer comes as an event."""

    def __init__(
        self, post: Callable[[bytes], Awaitable[object]], on_failure: Callable[[str], None]
    ) -> None:
        """`post` delivers one group. `on_failure` is given the reason if it cannot."""
        self._post, self._on_failure = post, on_failure
        self._unsent: list[tuple[int, bytes]] = []
        self._answers: dict[int, asyncio.Future[bytes]] = {}
        self._sending: asyncio.Task[None] | None = None

    @property
    def is_sending(self) -> bool:
        """Whether the node has yet to begin some call that was given to `call`."""
        return self._sending is not None

    async def call(self, number: int, sent: bytes) -> bytes:
        """Send one pickled call with others, and return its pickled answer."""
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        self._unsent.append((number, sent))
        self._sending = self._sending or asyncio.create_task(self._send_all())
        try:
            return await answer
        finally:
            del self._answers[number]

    def answer(self, number: int, pickled: bytes) -> None:
        """Hand an answer to the call that waits for it, if it still does."""
        if (answer := self._answers.get(number)) and not answer.done():
            answer.set_result(pickled)

    def close(self, reason: str) -> None:
        """Send nothing more, and raise ConnectionError in the calls that wait."""
        self._unsent.clear()
        for answer in self._answers.values():
            if not answer.done():
                answer.set_exception(ConnectionError(reason))

    async def _send_all(self) -> None:
        try:
            while self._unsent:
                group, self._unsent = self._unsent, []
                await self._post(wire.dumps(group))
        except Exception as cause:  # whatever it is, no call may be left waiting
            self._on_failure(str(cause))
        finally:
            self._sending = None
