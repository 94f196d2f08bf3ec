"""A cell's network: a namespace in which the loopback is up, and nothing else is."""

from __future__ import annotations

import fcntl
import os
import socket
import struct
from contextlib import suppress

_SET_FLAGS = 0x8914  # SIOCSIFFLAGS
_UP = struct.pack("16sH22x", b"lo", 1)
# The files of /proc/net that count packets, failed sends, and look-ups of a route. `netstat` is the
# slowest to read and `dev_snmp6` repeats `snmp6`: neither changes unless one of these does.
_COUNTER_FILES = ("dev", "snmp", "snmp6", "fib_triestat", "rt6_stats")
_MOST_BYTES = 16 << 10


class Loopback:
    """The loopback of the network namespace that this warden has just entered."""

    def __init__(self) -> None:
        with socket.socket(socket.AF_UNIX) as any_socket:
            fcntl.ioctl(any_socket, _SET_FLAGS, _UP)
        self._counters: list[int] = []
        for name in _COUNTER_FILES:
            with suppress(FileNotFoundError):  # on a kernel without IPv6
                self._counters.append(os.open(f"/proc/self/net/{name}", os.O_RDONLY))
        self._when_new = self._read_counters()

    def has_been_used(self) -> bool:
        """Return whether a packet has crossed it, or any other counter of its namespace has risen.

        A connection outlasts its process, in TIME_WAIT for one, and keeps its port. With no
        packet there has been no connection. But a send that fails is counted too, and the next
        run could read that count.
        """
        return self._read_counters() != self._when_new

    def close(self) -> None:
        """Close the descriptors that keep the namespace alive."""
        for fd in self._counters:
            os.close(fd)

    def _read_counters(self) -> list[bytes]:
        return [os.pread(fd, _MOST_BYTES, 0) for fd in self._counters]
