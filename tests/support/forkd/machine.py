"""The process that plays a machine. A snapshot is one too, which is only ever asked for copies."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
import weakref
from contextlib import suppress
from pathlib import Path

from warmgraph.sandboxes.jail import kernel

CONSOLE = "console"
_SNAPSHOT_LIMIT_S = 60
_P_PIDFD = 3


class MachineError(Exception):
    pass


class Machine:
    def __init__(self, channel, has_network):
        """Waits for the process at the channel's far end to say which it is."""
        self._channel, self.has_network = channel, has_network
        channel.settimeout(_SNAPSHOT_LIMIT_S)
        try:
            self.pid = int(channel.recv(32))
            self._pidfd = kernel.pidfd_open(self.pid)
        except (OSError, ValueError) as cause:
            raise MachineError("the machine did not start") from cause
        # Not closed by `kill`, since calls on other threads may still be watching it.
        weakref.finalize(self, os.close, self._pidfd)

    @classmethod
    def boot(cls, folder, has_network=True):
        near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        temporary = folder / "tmp"
        temporary.mkdir(exist_ok=True)
        path = f"{Path(sys.executable).parent}:/usr/bin:/bin"
        with far, (folder / CONSOLE).open("ab") as console:
            subprocess.Popen(
                [sys.executable, "-Iu", Path(__file__).with_name("agent.py"), str(far.fileno())],
                env={"PATH": path, "HOME": temporary, "TMPDIR": temporary, "LANG": "C.UTF-8"},
                cwd=temporary,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                pass_fds=[far.fileno()],
            )
        return cls(near, has_network)

    def copy(self):
        channel = self._open(b"copy", socket.SOCK_SEQPACKET)
        self._await(channel, time.monotonic() + _SNAPSHOT_LIMIT_S, "snapshot")
        return Machine(channel, self.has_network)

    def call(self, action, limit_s, **fields):
        if not self.has_network:
            raise MachineError("connect: No route to host")
        end, reply = time.monotonic() + limit_s, bytearray()
        with self._open(b"call", socket.SOCK_STREAM) as connection:
            try:
                connection.settimeout(limit_s)
                connection.sendall(json.dumps({"action": action, **fields}).encode())
                connection.shutdown(socket.SHUT_WR)
                while not reply.endswith(b"\n"):
                    self._await(connection, end, "read result")
                    if not (part := connection.recv(1 << 20)):
                        break
                    reply += part
            except OSError as cause:
                raise MachineError(f"read result: {cause}") from None
        try:
            return json.loads(reply)
        except ValueError:
            raise MachineError(f"parse {action} response: EOF while parsing a value") from None

    def kill(self):
        with suppress(kernel.JailError):  # it has ended
            kernel.call("pidfd_send_signal", self._pidfd, signal.SIGKILL)
        _readable([self._pidfd], 10)
        with suppress(ChildProcessError):
            os.waitid(_P_PIDFD, self._pidfd, os.WEXITED | os.WNOHANG)

    def _open(self, order, kind):
        if _readable([self._pidfd], 0):
            raise MachineError("connect: No route to host")
        near, far = socket.socketpair(type=kind)
        with far:
            try:
                socket.send_fds(self._channel, [order], [far.fileno()])
            except OSError as cause:
                raise MachineError(f"connect: {cause}") from None
        return near

    def _await(self, connection, end, step):
        """Watches the process too: a child of it may keep the connection open after its death."""
        ready = _readable([connection.fileno(), self._pidfd], end - time.monotonic())
        if connection.fileno() not in ready:
            why = "Connection reset by peer" if ready else "Resource temporarily unavailable"
            raise MachineError(f"{step}: {why}")


def _readable(fds, within_s):
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    return [fd for fd, _ in poller.poll(max(within_s, 0) * 1000)]
