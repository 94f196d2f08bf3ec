"""What a warden becomes once its guest is a parent: the maker of its children's wardens.

The keeper also ends the parent at its maximum age, whatever the service does. It then stays until
the last cell nested in its own is gone, so that ending a parent ends nothing derived from it.
"""

from __future__ import annotations

import os
import select
import signal
from contextlib import suppress
from time import monotonic
from typing import NamedTuple, NoReturn

from ...jail.cell import Cell
from ..snippet import interrupts
from ..system import sockets
from ..system.frames import CHUNK, Message
from ..system.sockets import Wire
from .child_process import PATIENCE_S, ChildProcess

_SIGCHLD = int(signal.SIGCHLD)


class Origin(NamedTuple):
    """Where a warden's guests come from."""

    orders: Wire  # to the parent
    folder: int  # the parent's files, for each guest to have a copy of, or -1
    sealed: bool


class Birth(NamedTuple):
    link: Wire
    cell: Cell
    origin: Origin


def keep(link: Wire, inmate: ChildProcess, job: Message, warmed: Message) -> Birth:
    """Returns only in a newly forked warden."""
    cell = inmate.cell
    expiry = monotonic() + job["max_age_s"]
    near, far = sockets.pair(sockets.PACKETS)
    orders = Wire(near, kind=sockets.PACKETS)
    orders.limit_waiting(PATIENCE_S)
    inmate.channel.send({"op": "serve"}, fds=[far])
    os.close(far)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # Each nested warden holds the writing end, so the reading end says when all have gone.
    all_gone, still_here = os.pipe()
    link.send(warmed | {"depth": cell.depth}, fds=[inmate.pidfd] if inmate.pidfd >= 0 else [])

    poller = select.poll()
    for fd in (link.fd, inmate.channel.fd, inmate.stdout, inmate.stderr):
        poller.register(fd, select.POLLIN)
    while (left := expiry - monotonic()) > 0:
        ready = [fd for fd, _ in poller.poll(left * 1000)]
        if inmate.channel.fd in ready or (link.fd in ready and not link.fill(take_fds=True)):
            break
        for fd in (inmate.stdout, inmate.stderr):
            if fd in ready and not os.read(fd, CHUNK):
                poller.unregister(fd)
        while frame := link.pop():
            new_link = Wire(link.fds.pop(0))
            if _fork_warden(cell, new_link):
                for fd in (all_gone, *link.take_fds()):
                    os.close(fd)
                link.close()
                inmate.close()
                folder = os.dup(cell.folder) if job["has_files"] else -1
                origin = Origin(orders, folder, frame[0]["sealed"])
                return Birth(new_link, _nested(cell, new_link), origin)
    link.close()
    os.close(still_here)
    _retire(inmate, all_gone)


def _fork_warden(cell: Cell, link: Wire) -> bool:
    """True in the new warden."""
    try:
        if cell.fork_warden() == 0:
            interrupts.set_handler(_SIGCHLD, interrupts.DEFAULT)
            return True
    except OSError as cause:
        report(link, cause)
    link.close()
    return False


def _nested(cell: Cell, link: Wire) -> Cell:
    try:
        return cell.nested()
    except Exception as cause:
        report(link, cause)
        os._exit(1)


def _retire(inmate: ChildProcess, all_gone: int) -> NoReturn:
    try:
        inmate.cell.kill_sparing_nested()
        inmate.exit_code()
        os.read(all_gone, 1)
        inmate.cell.kill()
        inmate.cell.wait_for_strays()
        inmate.cell.remove()
    finally:
        os._exit(0)


def report(link: Wire, cause: Exception) -> None:
    """Tell the service why this cell can serve no more."""
    number = cause.errno if isinstance(cause, OSError) else None
    with suppress(OSError):
        link.send({"op": "fault", "message": str(cause) or repr(cause), "errno": number})
