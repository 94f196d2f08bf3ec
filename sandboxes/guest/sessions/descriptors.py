"""Forking and descriptors, for the processes that serve sessions."""

from __future__ import annotations

import os
from contextlib import suppress

from ...jail import kernel
from ..system.frames import encode


def close_all_but(kept: int) -> None:
    """Close every other descriptor, and point the standard streams at /dev/null."""
    null = os.open(os.devnull, os.O_RDWR)
    for fd in range(3):
        os.dup2(null, fd)
    for fd in map(int, os.listdir("/dev/fd")):
        if fd > 2 and fd != kept:
            with suppress(OSError):  # the listing's own
                os.close(fd)


def fork_or_fail(peer: int) -> int:
    """Return as `os.fork` does, or send the reason for a failure to `peer` and return -1."""
    try:
        return kernel.fork_without_handlers()
    except OSError as cause:
        send_failure(peer, cause)
        return -1


def send_failure(peer: int, cause: BaseException) -> None:
    """Tell the other end of a session's socket why its order was not carried out."""
    number, message = None, repr(cause)
    if isinstance(cause, OSError):
        number, message = cause.errno, cause.strerror or str(cause)
    with suppress(OSError):
        os.write(peer, encode({"op": "failure", "message": message[:2000], "errno": number}))
