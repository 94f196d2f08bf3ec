"""Lets a process be forked while its HTTP clients keep connections to the proxy for reuse.

The service ends those connections when the process becomes a parent. Each child gets a socket of
its own that has ended too, so its clients connect again, as they do after a server's time-out.
"""

from __future__ import annotations

import fcntl
import os
import select
import socket
from typing import NamedTuple

from . import proxy_variables, sockets

# Less than a new socket's buffer, so that writing it there cannot block.
_MOST_UNREAD = 1 << 15
_PEER_HAS_ENDED = getattr(select, "POLLRDHUP", 0)
_FIONREAD = 0x541B  # asked first, since a read that finds nothing would use up a pending reset


class EndedConnection(NamedTuple):
    """What a child can still read from a connection: `unread`, and then its end or a reset."""

    fd: int
    unread: bytes
    is_reset: bool
    is_blocking: bool
    inheritable: bool

    def replace(self) -> None:
        """Put a new socket in this state under the descriptor."""
        near, far = sockets.pair()
        if self.unread:
            os.write(far, self.unread)
        if self.is_reset:  # closing a socket that has unread bytes resets its peer
            os.write(near, b".")
        os.close(far)
        os.set_blocking(near, self.is_blocking)
        if near != self.fd:
            os.dup2(near, self.fd)
            os.close(near)
        os.set_inheritable(self.fd, self.inheritable)


def as_ended(fd: int) -> EndedConnection | None:
    """Return what children get for a socket, or None if it is in use or is not to the proxy.

    A socket that `replace` has made counts too. One that the proxy has not closed becomes a reset,
    so that half an answer cannot pass for a whole one.
    """
    if not os.readlink(f"/proc/self/fd/{fd}").startswith("socket:"):
        return None
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    poller = select.poll()
    poller.register(fd, select.POLLIN | _PEER_HAS_ENDED)
    events = dict(poller.poll(0)).get(fd, 0)
    has_ended = bool(events & _PEER_HAS_ENDED)
    connection = socket.SocketType(fileno=fd)
    try:
        connection.setblocking(False)
        is_closed = has_ended and events & select.POLLHUP  # in both directions
        if connection.type != sockets.STREAM:
            return None
        if not (is_closed or connection.getpeername() == proxy_variables.ADDRESS):
            return None
        unread = b""
        if int.from_bytes(fcntl.ioctl(fd, _FIONREAD, bytes(4)), "little"):
            unread = connection.recv(_MOST_UNREAD + 1, socket.MSG_PEEK)
    except OSError:  # it is not connected
        return None
    finally:
        connection.detach()
        fcntl.fcntl(fd, fcntl.F_SETFL, flags)
    if len(unread) > _MOST_UNREAD or (unread and not has_ended):
        return None
    is_reset = not has_ended or bool(events & select.POLLERR)
    return EndedConnection(fd, unread, is_reset, not flags & os.O_NONBLOCK, os.get_inheritable(fd))
