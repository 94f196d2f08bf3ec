"""The service's end of the multiplexed stream to a machine, which is not trusted."""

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
from ..guest.system.messages.vm import ToVm
from ..guest.system.sockets import PACKETS
from ..guest.vm.multiplexer import Multiplexer
from ..protocol import NotStarted

_TIMEOUT_S = 60
_MOST_CONNECTIONS = 512


class Tunnel(Multiplexer):
    """Carries requests to a machine's agent, and any number of sockets, over one stream."""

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
        self._loop.add_reader(self._fd, self._pump_once)
        self._pump_once()

    def open(self, number: int | None = None) -> tuple[int, socket.socket]:
        """Open a line to the machine. Returns its number, and the socket at our end of it."""
        near, far = socket.socketpair()
        number = next(self._numbers) if number is None else number
        if self.ended:
            far.close()
        else:
            self.attach(number, far)
            self._pump_once()
        return number, near

    async def ask(self, order: ToVm, blob: bytes = b"", within_s: float = _TIMEOUT_S) -> Message:
        """Send a request to the machine's agent and return its reply, or raise NotStarted."""
        if self.ended:
            raise NotStarted(self.ended)
        self._answers.append(answer := self._loop.create_future())
        self.send(order, blob)
        self._pump_once()
        try:
            reply = await asyncio.wait_for(answer, within_s)
        except TimeoutError:
            raise NotStarted(f"the machine gave no answer in {within_s:g} s") from None
        if "failure" in reply:
            raise NotStarted(str(reply["failure"])[:2000])
        return reply

    def close(self, reason: str) -> None:
        """Close every line, and fail each unanswered request with `reason`."""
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

    def on_message(self, message: Message, blob: bytes) -> None:
        """Take a guest's new connection, or else the agent's reply to the oldest request."""
        if message["op"] == "accepted":
            self._pass_to_proxy(message["line"], message["new"])
        elif not (answer := self._answers.popleft()).done():
            answer.set_result(message)

    def export_fds(self, line: int, fds: list[int]) -> list[int | str]:
        """Return what stands for `fds` in the machine: a new line, or a copied folder's path."""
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

    def import_fds(self, passed: list[int | str]) -> list[int]:
        """Return no descriptors: a machine may not pass any to the service."""
        return []

    def _pass_to_proxy(self, number: int, new: int) -> None:
        """Open a line for a guest's connection, and pass its other end on the proxy's line."""
        if type(new) is not int or new >= 0 or new in self.lines:
            raise ValueError("a connection needs a new, negative number")
        line = self.lines.get(number)
        is_proxys = line and line.socket.type == PACKETS
        if not (line and is_proxys) or sum(each < 0 for each in self.lines) >= _MOST_CONNECTIONS:
            return self.send({"op": "end", "line": new, "passed": []})
        near, far = socket.socketpair()
        self.attach(new, near, is_paced=True)
        with far, suppress(OSError):  # the new line then ends, as its other end has closed
            socket.send_fds(line.socket, [b"."], [far.fileno()])

    def _pump_once(self) -> None:
        """Move the data that is ready, and close the tunnel if the stream has ended or is bad."""
        try:
            self.pump(0)
        except (EOFError, OSError):
            with suppress(OSError):  # what it sent last may be a run's result
                self.flush()
            self.close("the machine has ended")
        except (ValueError, LookupError, TypeError) as cause:
            self.close(f"the machine sent a malformed message ({cause!r:.200})")
