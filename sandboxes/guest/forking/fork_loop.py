"""A parent's main loop: fork a child into each cell that asks, and collect the one before it.

Every page that a parent writes between two forks is copied, so it does as little as it can. A
request is no frame, but one packet: a token that stands for the warden, with the new child's
channel and its PID namespace, if there is one. The child reads all else from that channel.

A token that is new comes with a *status socket* too. When the warden writes to that or closes it,
the parent kills its child, answers with the exit code, and forgets the token.
"""

from __future__ import annotations

import signal
from array import array
from contextlib import suppress
from itertools import filterfalse
from os import WNOHANG, _exit, close, fork, kill, waitpid, waitstatus_to_exitcode, write
from select import POLLIN, poll

from ...jail.namespaces import join
from ...jail.plan import Plan
from ..system import sockets
from ..system.frames import encode
from ..system.sockets import Wire

_RETRY_MS = 5
_ROOM_BYTES = 64  # for a token, and for the descriptors that come with it


class ForkLoop:
    """Serves the wardens of one parent. A child that becomes a parent uses it afresh."""

    def __init__(self, plan: Plan) -> None:
        self._has_namespaces = plan.namespaces
        self._status_sockets: dict[bytes, int] = {}  # by token
        self._children: dict[int, int] = {}  # by status socket, until they are collected
        self._ending: list[int] = []  # the status sockets that wait for an exit code
        self._poller = poll()

    def serve(self, channel: Wire) -> int:
        """Fork a child for each request. Returns only in a child, with its channel's descriptor."""
        try:
            channel.receive(take_fds=True)  # "serve", with the socket on which requests come
        except EOFError:
            _exit(0)
        requests_fd = channel.take_fds()[0]
        requests = Wire(requests_fd, kind=sockets.PACKETS).socket
        # Setup code's own handler is for its children; here it could take an exit status from us.
        setup_handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        has_setup_handler = setup_handler not in (None, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, 0)  # no child would inherit it
        self._status_sockets, self._children, self._ending = {}, {}, []
        self._poller = poll()
        self._poller.register(requests_fd, POLLIN)
        self._poller.register(channel.fd, POLLIN)
        while True:
            for fd, _ in self._poller.poll(_RETRY_MS if self._ending else None):
                if fd == requests_fd:
                    token, passed, _, _ = requests.recvmsg(_ROOM_BYTES, _ROOM_BYTES)
                    if not token:
                        _exit(0)
                    if passed and (childs_channel := self._fork(token, passed[0][2])) >= 0:
                        requests.close()
                        if has_setup_handler:
                            signal.signal(signal.SIGCHLD, setup_handler)
                        return childs_channel
                elif fd == channel.fd:
                    _exit(0)
                else:
                    self._kill_child(fd)
            if self._ending:
                self._ending = list(filterfalse(self._send_status, self._ending))

    def _fork(self, token: bytes, passed: bytes) -> int:
        """Serve one request. Returns the child's channel in the child, and -1 in the parent."""
        fds = array("i", passed)
        try:
            status_socket = self._status_sockets.get(token)
            if len(fds) < 1 + self._has_namespaces + (status_socket is None):
                raise OSError("the parent has no descriptors to spare")
            if status_socket is None:
                status_socket = self._status_sockets[token] = fds.pop()
                self._poller.register(status_socket, POLLIN)
            elif ended := self._children.pop(status_socket, 0):  # as its warden has seen
                waitpid(ended, WNOHANG)
            if self._has_namespaces:
                join(fds[1])
            pid = fork()
            if pid == 0:
                return fds[0]
            self._children[status_socket] = pid
        except OSError as cause:
            with suppress(OSError, IndexError):
                write(fds[0], encode({"op": "failed", "message": f"fork failed: {cause}"}))
        for fd in fds:
            close(fd)
        return -1

    def _kill_child(self, status_socket: int) -> None:
        """Kill a child whose warden wants its status, or has died and left it unwatched."""
        self._poller.unregister(status_socket)
        known = self._status_sockets.items()
        self._status_sockets = {token: fd for token, fd in known if fd != status_socket}
        with suppress(OSError, KeyError):
            kill(self._children[status_socket], signal.SIGKILL)
        self._ending.append(status_socket)

    def _send_status(self, status_socket: int) -> bool:
        """Collect a child and send its exit code to its warden. False if it has not ended yet."""
        with suppress(OSError, KeyError):
            pid, status = waitpid(self._children[status_socket], WNOHANG)
            if not pid:
                return False
            write(status_socket, b"%d" % waitstatus_to_exitcode(status))
        self._children.pop(status_socket, None)
        close(status_socket)
        return True
