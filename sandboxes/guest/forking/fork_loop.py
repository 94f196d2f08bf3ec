"""A parent's main loop: fork a child into each cell that asks, and say how each child ended."""

from __future__ import annotations

import signal
from contextlib import suppress
from functools import lru_cache
from os import WNOHANG, _exit, close, fork, kill, waitpid, waitstatus_to_exitcode, write
from select import POLLIN, poll
from typing import TYPE_CHECKING

from ...jail import entry
from ..system import sockets
from ..system.frames import Decoder, encode
from ..system.sockets import Wire

if TYPE_CHECKING:
    from ..system.messages import ForkFrame

_RETRY_MS = 5


def serve(channel: Wire) -> tuple[ForkFrame, dict[str, int]]:
    """Fork a child for each order. Returns only in a child, with its order and its cell's fds."""
    try:
        channel.receive(take_fds=True)  # "serve", with the socket on which wardens send orders
    except EOFError:
        _exit(0)
    orders = Wire(channel.take_fds()[0], kind=sockets.PACKETS)
    # Setup code's own handler is for its children; here it could take an exit status from us.
    setup_handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, 0)  # no child would inherit it
    children: dict[int, int] = {}  # status socket -> pid
    awaiting_status: list[int] = []
    poller = poll()
    poller.register(orders.fd, POLLIN)
    poller.register(channel.fd, POLLIN)
    while True:
        for fd, _ in poller.poll(_RETRY_MS if awaiting_status else None):
            if fd in children:
                # Its warden wants the status, or has died and left the child unwatched.
                poller.unregister(fd)
                with suppress(OSError):
                    kill(children[fd], signal.SIGKILL)
                awaiting_status.append(fd)
                continue
            if fd == channel.fd or not (packet := orders.read(take_fds=True)):
                _exit(0)
            order = _parse_order(packet)
            fds = dict(zip(order["fds"], orders.take_fds(), strict=False))
            pid = _fork_into(fds)
            if pid == 0:
                orders.close()
                if setup_handler not in (None, signal.SIG_DFL):
                    signal.signal(signal.SIGCHLD, setup_handler)
                return order, fds
            if pid > 0:
                status_socket = fds.pop("status_socket")
                children[status_socket] = pid
                poller.register(status_socket, POLLIN)
            for passed in fds.values():
                close(passed)
        awaiting_status = [fd for fd in awaiting_status if not _send_status(fd, children)]


@lru_cache(maxsize=16)  # a page that a parent writes between forks is copied: 3% of a run's faults
def _parse_order(packet: bytes) -> ForkFrame:
    """Return the order in a packet. Exits if the packet is not a whole frame."""
    decoder = Decoder(len(packet))
    decoder.feed(packet)
    frame = decoder.pop()
    if frame is None:
        _exit(0)
    return frame[0]


def _fork_into(fds: dict[str, int]) -> int:
    """Fork a child into a cell. Returns as `os.fork` does, or tells the warden and returns -1."""
    try:
        if "status_socket" not in fds:
            raise OSError("the parent has no descriptors to spare")
        entry.fork_next_into(fds)
        return fork()
    except OSError as cause:
        with suppress(OSError, KeyError):
            write(fds["channel"], encode({"op": "failed", "message": f"fork failed: {cause}"}))
        return -1


def _send_status(status_socket: int, children: dict[int, int]) -> bool:
    """Reap a child and send its exit code to its warden. Returns False if it has not ended yet."""
    with suppress(OSError):
        pid, status = waitpid(children[status_socket], WNOHANG)
        if not pid:
            return False
        write(status_socket, b"%d" % waitstatus_to_exitcode(status))
    del children[status_socket]
    close(status_socket)
    return True
