"""A warden's hold on the guest in its cell: its streams, its channel, and news of its death."""

from __future__ import annotations

import fcntl
import os
import select
import tempfile
from contextlib import suppress
from signal import SIGKILL

from ...jail import kernel
from ...jail.cell import Cell
from ..system import folders, sockets
from ..system.frames import GUEST_LIMIT, Message
from ..system.sockets import Wire

PATIENCE_S = 30
_ADD_SEALS, _SEALS = 1033, 0xF  # no writing, growing or shrinking, and no more seals


class ParentGone(Exception):
    """The parent did not deliver a child."""


class ChildProcess:
    """Made before the process, which is then started with `order` and `keys`."""

    def __init__(self, cell: Cell, sealed: bool) -> None:
        self.cell = cell
        self.pid = 0
        self.pidfd = -1
        self.status_socket = -1  # to the parent, which alone can collect the exit status
        self.plan = b""  # of the pages that it is to touch before it is ready
        self.status: int | None = None
        self.stdout, out = os.pipe()
        self.stderr, err = os.pipe()
        near, far = sockets.pair()
        self.channel = Wire(near, GUEST_LIMIT)
        self.channel.identify_sender()
        self.channel.limit_waiting(PATIENCE_S)
        self._stdin = nameless_file()
        self.order: Message = {"op": "fork", "home": cell.home, "sealed": sealed}
        self.keys = {"stdin": os.dup(self._stdin), "stdout": out, "stderr": err, "channel": far}
        self.keys |= cell.guest_fds(sealed)
        os.set_blocking(self.stdout, False)
        os.set_blocking(self.stderr, False)

    def order_from(self, parent: Wire) -> None:
        self.status_socket, self.keys["status_socket"] = sockets.pair()
        keys = self.cell.lasting_fds | self.keys
        try:
            parent.send(self.order | {"keys": list(keys)}, fds=list(keys.values()))
        except OSError as cause:
            raise ParentGone(f"the parent takes no orders: {cause.strerror}") from None

    def await_arrival(self) -> None:
        """Returns once the guest has locked itself in."""
        while self.keys:
            os.close(self.keys.popitem()[1])
        if self.plan:
            with suppress(OSError):  # the wait will find out why
                self.channel.send({"op": "touch"}, self.plan)
        while (frame := self.channel.pop()) is None:
            if not is_readable(self.channel.fd, PATIENCE_S) or not self.channel.fill(True):
                raise ParentGone("the parent has ended, or no longer forks")
        hello = frame[0]
        if hello["op"] != "hello":
            raise ParentGone(str(hello.get("message"))[:2000])
        self.pid = self.channel.sender or int(hello["pid"])
        with suppress(OSError):  # without one, the channel's end is the news
            self.pidfd = kernel.pidfd_open(self.pid)
        self.cell.admit(self.pid)

    def give_stdin(self, data: bytes) -> None:
        folders.fill(self._stdin, data)

    def seal_stdin(self) -> None:
        """Or the guest could use it as a file that no limit counts."""
        with suppress(OSError):
            fcntl.fcntl(self._stdin, _ADD_SEALS, _SEALS)

    def reap_orphans(self) -> float:
        """As PID 1, collect what has been left to us. Returns the CPU time that they took."""
        cpu_s = 0.0
        with suppress(ChildProcessError):
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = ended
                if pid == self.pid:  # the first guest of a tree is its warden's own child
                    self.status = os.waitstatus_to_exitcode(status)
                else:
                    cpu_s += usage.ru_utime + usage.ru_stime
        return cpu_s

    def exit_code(self) -> int | None:
        """End the guest if need be, and collect it. None if its parent is no longer there."""
        if self.status is None and self.pid:
            if self.pidfd >= 0 and not is_readable(self.pidfd, 0):
                with suppress(OSError):
                    os.kill(self.pid, SIGKILL)
                is_readable(self.pidfd, PATIENCE_S)
            with suppress(OSError, ValueError):
                if self.status_socket < 0:
                    self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
                elif os.write(self.status_socket, b"?") and is_readable(
                    self.status_socket, PATIENCE_S
                ):
                    self.status = int(os.read(self.status_socket, 8))
        return self.status

    def close(self) -> None:
        self.channel.close()
        held = (self.stdout, self.stderr, self._stdin, self.pidfd, self.status_socket)
        for fd in (*held, *self.keys.values(), *self.channel.take_fds()):
            if fd >= 0:
                os.close(fd)


def is_readable(fd: int, within_s: float) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(within_s * 1000))


def nameless_file() -> int:
    """In memory where it can be, since a workspace may have filled its disk."""
    with suppress(kernel.NoJail):
        return kernel.memfd_create("stdin")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
