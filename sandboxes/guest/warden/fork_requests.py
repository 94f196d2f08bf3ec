"""A warden's requests to the parent of its children. `forking.fork_loop` is the other side."""

from __future__ import annotations

import os

from ..system import sockets
from ..system.sockets import Wire, is_readable

_TOKEN_BYTES = 8


class ForkRequests:
    """Asks a parent for one child after another, and for an exit code where that matters."""

    def __init__(self, parent: Wire) -> None:
        self._parent = parent
        self._token = b""
        self.status_socket = -1  # readable if the parent has ended

    def fork(self, channel: int, pid_namespace: int | None) -> None:
        """Ask for a child that has this channel. The one before it must have ended."""
        fds = [channel] if pid_namespace is None else [channel, pid_namespace]
        if self.status_socket >= 0:
            return self._send(fds)
        self._token = os.urandom(_TOKEN_BYTES)
        self.status_socket, far = sockets.pair()
        try:
            self._send([*fds, far])
        finally:
            os.close(far)

    def exit_code(self, within_s: float) -> int | None:
        """Have the child killed if need be, and return its exit code, or None if none comes."""
        try:
            os.write(self.status_socket, b"?")
            is_answered = is_readable(self.status_socket, within_s)
            return int(os.read(self.status_socket, 8)) if is_answered else None
        except (OSError, ValueError):
            return None
        finally:
            self.close()

    def close(self) -> None:
        """Close the status socket. The parent kills the child once no process has that open."""
        if self.status_socket >= 0:
            os.close(self.status_socket)
            self.status_socket = -1

    def _send(self, fds: list[int]) -> None:
        self._parent.socket.sendmsg([self._token], sockets.rights(fds))
