"""What a warden does once its child is a parent: it forks the wardens of that parent's children.

The spawner also ends the parent at its maximum age, whatever the service does. It then stays until
the last cell nested in its own is gone, so that ending a parent ends nothing derived from it.
"""

from __future__ import annotations

import os
import select
import signal
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from ...jail.cell import Cell
from ..saved_files.server import FileLogServer
from ..system import folders, sockets
from ..system.frames import CHUNK, Message
from ..system.sockets import Wire
from .child_process import PEER_TIMEOUT_S, ChildProcess

if TYPE_CHECKING:
    from ..system.messages.answers import FaultFrame
    from ..system.messages.orders import NewCellFrame, SetUpFrame


class ForkSource(NamedTuple):
    """The parent from which a warden's children are forked."""

    wire: Wire
    folder: int  # the parent's files, of which each child gets a copy, or -1
    sealed: bool  # the children can never become parents
    oom_score: int | None  # which the children inherit
    setup: SetUpFrame | None  # what each child does before it is ready


def serve(
    link: Wire,
    parent: ChildProcess,
    report: Message,
    life_s: float,
    has_files: bool,
    file_log: FileLogServer | None = None,
) -> tuple[Wire, Cell, ForkSource]:
    """Fork a warden for each `cell` frame. Returns only in a new warden, with its link and cell.

    A branch point's last changes to its files are saved from here, so that no branch waits for it.
    """
    cell = parent.cell
    expiry = monotonic() + life_s
    near, far = sockets.pair(sockets.PACKETS)
    to_parent = Wire(near, kind=sockets.PACKETS)
    to_parent.set_send_timeout(PEER_TIMEOUT_S)
    parent.channel.send({"op": "serve"}, fds=[far])
    os.close(far)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # Each nested warden holds the writing end, so the reading end says when all have gone.
    all_gone, still_here = os.pipe()
    pidfds = [parent.pidfd] if parent.pidfd >= 0 else []
    link.send({"op": "warmed", "depth": cell.depth, "report": report}, fds=pidfds)
    if has_files:
        cell.share_files()

    poller = select.poll()
    for fd in (link.fd, parent.channel.fd, parent.stdout, parent.stderr):
        poller.register(fd, select.POLLIN)
    if file_log:
        poller.register(file_log.fd, select.POLLIN)
    while (left_s := expiry - monotonic()) > 0:
        ready = [fd for fd, _ in poller.poll(left_s * 1000)]
        if parent.channel.fd in ready or (link.fd in ready and not link.fill(take_fds=True)):
            break
        if file_log and file_log.fd in ready and not file_log.serve():
            poller.unregister(file_log.fd)
            file_log.close()
            file_log = None
        for fd in (parent.stdout, parent.stderr):
            if fd in ready and not os.read(fd, CHUNK):
                poller.unregister(fd)
        while frame := link.pop():
            order: NewCellFrame = frame[0]
            new_link = Wire(link.fds.pop(0))
            if _fork_warden(cell, new_link):
                os.close(all_gone)
                if file_log:
                    file_log.close()
                link.close_fds()
                link.close()
                parent.close()
                folder = os.dup(cell.folder) if has_files else -1
                source = ForkSource(
                    to_parent, folder, order["sealed"], parent.oom_score, order.get("setup")
                )
                return new_link, _nested_cell(cell, new_link), source
    link.close()
    os.close(still_here)
    _end_parent(parent, all_gone, file_log)


def report(link: Wire, cause: Exception) -> None:
    """Tell the service why this process can serve no more."""
    number = cause.errno if isinstance(cause, OSError) else None
    fault: FaultFrame = {"op": "fault", "message": str(cause) or repr(cause), "errno": number}
    if isinstance(cause, folders.PathInTheWay):
        fault["path"] = cause.filename
    with suppress(OSError):
        link.send(fault)


def _fork_warden(cell: Cell, link: Wire) -> bool:
    """Fork a warden for `link`. Returns True in the new warden, and False in the spawner."""
    try:
        if cell.fork_warden() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return True
    except OSError as cause:
        report(link, cause)
    link.close()
    return False


def _nested_cell(cell: Cell, link: Wire) -> Cell:
    """Make a new warden's cell inside its parent's, or report why not and exit."""
    try:
        return cell.nested()
    except Exception as cause:
        report(link, cause)
        os._exit(1)


def _end_parent(parent: ChildProcess, all_gone: int, file_log: FileLogServer | None) -> NoReturn:
    """Kill the parent, wait for the nested wardens to go, remove the cell and exit."""
    try:
        parent.cell.kill_sparing_nested()
        parent.end()
        while file_log and file_log.serve():  # its branches' own saves wait for this one
            pass
        os.read(all_gone, 1)
        parent.cell.kill()
        parent.cell.wait_for_strays()
        parent.cell.remove()
    finally:
        os._exit(0)
