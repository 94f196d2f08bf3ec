"""The service's end of the switchboard. The machine at the other end is not trusted."""

from __future__ import annotations

import asyncio
import itertools
import os
import selectors
import socket
import stat
from collections import deque
from contextlib import suppress

from ..guest.system.frames import Message
from ..guest.vm.multiplexer import Multiplexer
from ..protocol import NotStarted

_PATIENCE_S = 60


class Tunnel(Multiplexer):
    def __init__(self, carrier: socket.socket) -> None:
        carrier.setblocking(False)
        selector = selectors.DefaultSelector()
        super().__init__(carrier, selector)
        self.folders: dict[str, str] = {}  # those that the machine has a copy of, and where
        self.ended: str | None = None
        self._socket, self._fd = carrier, selector.fileno()
        self._numbers = itertools.count(1)
        self._answers: deque[asyncio.Future[Message]] = deque()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._fd, self._step)
        self._step()

    def open(self, number: int | None = None) -> tuple[int, socket.socket]:
        """A line, with the end of it that a `Link` takes."""
        near, far = socket.socketpair()
        number = next(self._numbers) if number is None else number
        if self.ended:
            far.close()
        else:
            self.attach(number, far)
            self._step()
        return number, near

    async def ask(
        self, order: Message, blob: bytes = b"", within_s: float = _PATIENCE_S
    ) -> Message:
        """The porter's answer."""
        if self.ended:
            raise NotStarted(self.ended)
        self._answers.append(answer := self._loop.create_future())
        self.say(order, blob)
        self._step()
        try:
            said = await asyncio.wait_for(answer, within_s)
        except TimeoutError:
            raise NotStarted(f"the machine gave no answer in {within_s:g} s") from None
        if "failure" in said:
            raise NotStarted(str(said["failure"])[:2000])
        return said

    def close(self, reason: str) -> None:
        if self.ended:
            return
        self.ended = reason
        self._loop.remove_reader(self._fd)
        for number in list(self.lines):
            self.detach(number).close()
        self.selector.close()
        self._socket.close()
        for answer in self._answers:
            if not answer.done():
                answer.set_exception(NotStarted(reason))

    def on_order(self, message: Message, blob: bytes) -> None:
        if not (answer := self._answers.popleft()).done():
            answer.set_result(message)

    def describe(self, line: int, fds: list[int]) -> list[int | str]:
        passed: list[int | str] = []
        for fd in fds:
            if stat.S_ISSOCK(os.fstat(fd).st_mode):
                passed.append(number := next(self._numbers))
                self.attach(number, socket.socket(fileno=fd))
                continue
            status = os.fstat(fd)
            os.close(fd)
            passed += [
                to for at, to in self.folders.items() if os.path.samestat(os.stat(at), status)
            ]
        return passed

    def recreate(self, passed: list[int | str]) -> list[int]:
        return []

    def _step(self) -> None:
        try:
            self.pump(0)
        except (EOFError, OSError):
            with suppress(OSError):  # its last words, which may be a run's result
                self.flush()
            self.close("the machine has ended")
        except (ValueError, LookupError, TypeError) as cause:
            self.close(f"the machine said what makes no sense ({cause!r:.200})")
