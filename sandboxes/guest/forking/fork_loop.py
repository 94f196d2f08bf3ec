"""A warm process at work: fork a child into each cell that asks, and say how each one ended."""

from __future__ import annotations

import signal
import threading
from contextlib import suppress
from functools import lru_cache
from os import WNOHANG, _exit, close, fork, kill, waitpid, waitstatus_to_exitcode, write
from select import POLLIN, poll

from ...jail import entry
from ..system import sockets
from ..system.frames import Decoder, Message, encode
from ..system.sockets import Wire

_RETRY_MS = 5


def serve(channel: Wire) -> tuple[Message, dict[str, int]]:
    """Returns only in a child, with its order and the keys to its cell."""
    try:
        channel.receive(take_fds=True)
    except EOFError:
        _exit(0)
    orders = Wire(channel.take_fds()[0], kind=sockets.PACKETS)
    # Setup code's own handlers are for its children; here one could take an exit status from us.
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, 0)  # no child would inherit it
    # There are no other threads for this handler to forget, and it would copy 100 pages a child.
    forget_threads = vars(threading)["_after_fork"]
    its_code, forget_threads.__code__ = forget_threads.__code__, (lambda: None).__code__
    children: dict[int, int] = {}  # status_socket -> pid
    asked: list[int] = []
    poller = poll()
    poller.register(orders.fd, POLLIN)
    poller.register(channel.fd, POLLIN)
    while True:
        for fd, _ in poller.poll(_RETRY_MS if asked else None):
            if fd in children:
                # Its warden wants the status, or has died and left the child unwatched.
                poller.unregister(fd)
                with suppress(OSError):
                    kill(children[fd], signal.SIGKILL)
                asked.append(fd)
                continue
            if fd == channel.fd or not (packet := orders.read(take_fds=True)):
                _exit(0)
            order = _order_in(packet)
            keys = dict(zip(order["keys"], orders.take_fds(), strict=False))
            pid = _fork_into(keys)
            if pid == 0:
                forget_threads.__code__ = its_code
                orders.close()
                if on_child not in (None, signal.SIG_DFL):
                    signal.signal(signal.SIGCHLD, on_child)
                return order, keys
            if pid > 0:
                status_socket = keys.pop("status_socket")
                children[status_socket] = pid
                poller.register(status_socket, POLLIN)
            for key in keys.values():
                close(key)
        asked = [status_socket for status_socket in asked if not _tell(status_socket, children)]


@lru_cache(maxsize=16)  # a page that a parent writes between two forks is copied each time
def _order_in(packet: bytes) -> Message:
    decoder = Decoder(len(packet))
    decoder.feed(packet)
    return (decoder.pop() or _exit(0))[0]


def _fork_into(keys: dict[str, int]) -> int:
    try:
        if "status_socket" not in keys:
            raise OSError("the parent has no descriptors to spare")
        entry.fork_next_into(keys)
        return fork()
    except OSError as cause:
        with suppress(OSError, KeyError):
            write(keys["channel"], encode({"op": "failed", "message": f"fork failed: {cause}"}))
        return -1


def _tell(status_socket: int, children: dict[int, int]) -> bool:
    with suppress(OSError):
        pid, status = waitpid(children[status_socket], WNOHANG)
        if not pid:
            return False
        write(status_socket, b"%d" % waitstatus_to_exitcode(status))
    del children[status_socket]
    close(status_socket)
    return True
