"""Makes one copy of a saved machine unlike the others. Only its first process may call this."""

from __future__ import annotations

import fcntl
import os
import socket
import struct
import time

from ...jail import namespaces

_ADD_ENTROPY = 0x40085203
_RESEED = 0x5207


def renew(id: str, hostname: str, now: float, entropy: bytes, launcher: int) -> None:
    """Set the machine's clock, random pool and id, and the host name in the launcher's jail."""
    time.clock_settime(time.CLOCK_REALTIME, now)
    with open("/dev/urandom", "wb") as pool:
        fcntl.ioctl(pool, _ADD_ENTROPY, struct.pack("ii", 8 * len(entropy), len(entropy)) + entropy)
        fcntl.ioctl(pool, _RESEED)  # or the kernel would go on from its old state for a minute
    with open("/run/machine-id", "w") as file:
        file.write(f"{id}\n")
    # The jail has a host name of its own, which is the one that a snippet sees.
    names = os.open(f"/proc/{launcher}/ns/uts", os.O_RDONLY)
    try:
        namespaces.join(names)
    finally:
        os.close(names)
    socket.sethostname(hostname)
