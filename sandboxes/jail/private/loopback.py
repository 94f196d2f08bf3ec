"""A cell's network: a namespace in which the loopback is up, and nothing else is."""

from __future__ import annotations

import fcntl
import os
import socket
import struct

_SET_FLAGS = 0x8914  # SIOCSIFFLAGS
_UP = struct.pack("16sH22x", b"lo", 1)


class Loopback:
    """The loopback of the network namespace that this warden has just entered."""

    def __init__(self) -> None:
        with socket.socket(socket.AF_UNIX) as any_socket:
            fcntl.ioctl(any_socket, _SET_FLAGS, _UP)
        self._counters = os.open("/proc/self/net/dev", os.O_RDONLY)
        self._when_new = self._read_counters()

    def has_been_used(self) -> bool:
        """Return whether a packet has crossed it.

        A connection outlasts its process, in TIME_WAIT for one, and keeps its port. With no
        packet there has been no connection.
        """
        return self._read_counters() != self._when_new

    def close(self) -> None:
        """Close the descriptor that keeps the namespace alive."""
        os.close(self._counters)

    def _read_counters(self) -> bytes:
        return os.pread(self._counters, 4096, 0)
