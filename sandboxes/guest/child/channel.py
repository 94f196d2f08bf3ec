"""The socket on which a child hears from its warden."""

from __future__ import annotations

import fcntl
import os
from typing import TYPE_CHECKING

from ..system import proxy_variables
from ..system.sockets import Wire

if TYPE_CHECKING:
    from ..system.messages.child import ToChild

# High, so that a snippet's first file is 3 as usual, but within a new process's table.
CHANNEL_FD = 63


def receive_job(channel: Wire) -> tuple[ToChild, bytes, int | None]:
    """Return the next frame, its blob and any socket that it has. Exits if the warden is gone."""
    try:
        job, blob = channel.receive(take_fds=True)
    except (EOFError, OSError):
        os._exit(0)
    if "proxy_variables" in job:
        proxy_variables.apply(job["proxy_variables"], os.environ)
    callback_fd = None
    # The socket may have come in one read with the frame before.
    if job.get("callbacks") or job["op"] == "save_or_load":
        for fd in channel.take_fds():
            callback_fd = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, CHANNEL_FD + 1)
            os.close(fd)
    return job, blob, callback_fd
