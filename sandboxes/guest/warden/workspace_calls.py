"""What a warden does while its child is a workspace: it serves calls, and starts sessions."""

from __future__ import annotations

import errno
import os
import select
from collections.abc import Callable
from contextlib import ExitStack
from time import monotonic
from typing import TYPE_CHECKING

from ...jail.cell import Cell
from ..saved_files.changes import LoggedFiles
from ..saved_files.server import FileLogServer
from ..system import copying, folders
from ..system.frames import Message
from . import proxy_port
from .child_process import ChildProcess
from .jobs import Jobs
from .recovery.interpreters import Interpreters
from .sessions import Sessions
from .watch import StopServing, Watch

if TYPE_CHECKING:
    from ..system.messages.answers import RefusedFrame
    from ..system.messages.orders import JobFrame, OpenFrame

_IDLE_TICK_MS = 200
_LONGEST_TEXT = 2000
_LOSSES = {
    "died": "its process ended",
    "host_memory": "the host ran out of memory, and the kernel killed it",
}


def serve(
    jobs: Jobs, opening: OpenFrame, fork_child: Callable[[], ChildProcess]
) -> tuple[Watch, float]:
    """Serve a workspace. Returns only if it becomes a parent, with its last watch and time left."""
    link = jobs.link
    sessions = Sessions(link.fds.pop(), jobs)
    interpreters = Interpreters(jobs, sessions, opening, fork_child)
    link.send({"op": "done", "file_bytes": jobs.cell.scratch_bytes()})
    sessions.meet_interpreter()
    expiry = monotonic() + opening["max_age_s"]
    while True:
        while limit := _wait_for_order(jobs, expiry):
            interpreters.replace(limit, _LOSSES.get(limit, f"it passed its limit on {limit}"))
        try:
            started = _start_or_answer(jobs, sessions, interpreters)
        except ConnectionError:
            raise StopServing from None
        except OSError as cause:
            message = cause.strerror or str(cause)
            link.send({"op": "refused", "message": message, "errno": _errno_of(cause, jobs.cell)})
            continue
        if not started:
            continue
        job, watch = started
        with sessions.beside(watch):
            ending = watch.run()
        if ending == "warmed" and job["op"] == "freeze":
            if jobs.has_strays():  # too late to decline, and no limit would hold it from here on
                raise OSError("it started a process while it was being branched")
            sessions.close()
            return watch, expiry - monotonic()
        if ending == "refused":
            link.send(_checked_refusal(watch.said["refused"]))
        elif not jobs.conclude(job, watch, sessions.pids):
            interpreters.replace(jobs.meter.memory_ending() or ending)


def serve_file_log(jobs: Jobs, first_files: int) -> FileLogServer:
    """Start answering the service's requests to save and restore a new workspace's files.

    The files came from the directory `first_files`, unless that is -1.
    """
    fd = jobs.link.fds.pop(-2)  # the last is for its sessions
    known = LoggedFiles(jobs.cell.folder, jobs.cell.directories, first_files)
    if first_files >= 0:
        known.take_all_as_saved()
    server = FileLogServer(
        fd, known, lambda size: jobs.meter.add_given_file(size), jobs.cell.room_to_restore
    )

    def serve_or_stop() -> None:
        if not server.serve():
            raise StopServing

    jobs.side[fd] = serve_or_stop
    return server


def _wait_for_order(jobs: Jobs, expiry: float) -> str | None:
    """Block until the service sends something, or return the ending of the interpreter.

    Limits still hold, since threads may be running.
    """
    poller = select.poll()
    for fd in (jobs.link.fd, jobs.child.pidfd, *jobs.side):
        if fd >= 0:
            poller.register(fd, select.POLLIN)
    while not jobs.link.has_unread():
        ready = [fd for fd, _ in poller.poll(_IDLE_TICK_MS)]
        for fd in jobs.side.keys() & ready:
            jobs.side[fd]()
            ready.remove(fd)
        if jobs.link.fd in ready and jobs.child.pidfd not in ready:
            return None
        jobs.child.reap_orphans()
        jobs.meter.cpu_s()
        limit = (jobs.meter.memory_ending() if ready else None) or jobs.meter.breach_if_busy()
        if limit == "host_memory" or (ready and not limit and jobs.died_for_host_memory()):
            return "host_memory"
        if limit or ready:
            return limit or "died"
        if monotonic() > expiry:
            raise OSError("it reached the maximum age")
    return None


def _start_or_answer(
    jobs: Jobs, sessions: Sessions, interpreters: Interpreters
) -> tuple[JobFrame, Watch] | None:
    """Take the next order. Start it if it is for the child, and otherwise do and answer it here."""
    order, blob = jobs.receive()
    link, cell = jobs.link, jobs.cell
    if order["op"] not in ("layer", "open_port") and (refusal := interpreters.refusal()):
        link.close_fds()
        return link.send(refusal)
    if order["op"] == "freeze":
        sessions.wait_for_exits()
    if order["op"] == "layer":
        _copy_layer(jobs, order["name"], link.take_fds()[0])
    elif order["op"] == "open_port":
        proxy_port.open_port(cell, link.take_fds()[0], blob)
    elif order["op"] == "open":
        raise OSError("it is open already")
    elif order["op"] == "freeze" and jobs.has_strays():
        order["strays"] = cell.strays()
        return order, jobs.start(order, blob)
    else:
        return order, jobs.start(order, blob)
    return link.send({"op": "done", "file_bytes": cell.scratch_bytes()})


def _errno_of(cause: OSError, cell: Cell) -> int | None:
    """Return an error's number, with EFBIG for the cell's own limit and ENOSPC for the host's."""
    return errno.EFBIG if cause.errno == errno.ENOSPC and cell.plan.namespaces else cause.errno


def _checked_refusal(said: Message) -> RefusedFrame:
    """Return a child's refusal with only the expected fields, each of the right type."""
    modules = said.get("modules")
    return {
        "op": "refused",
        "message": str(said.get("message"))[:_LONGEST_TEXT],
        "fix": str(said.get("fix") or "")[:_LONGEST_TEXT],
        "modules": [str(name) for name in modules] if isinstance(modules, list) else [],
    }


def _copy_layer(jobs: Jobs, name: str, layer: int) -> None:
    """Copy a directory of packages into the workspace, which cannot be shown more of the host."""
    with ExitStack() as stack:
        stack.callback(os.close, layer)
        home = stack.enter_context(folders.opened(["home"], jobs.cell.folder, create=True))
        folders.remove(name, home)
        target = stack.enter_context(folders.opened([name], home, create=True))
        try:
            copying.copy(layer, target)
            size = sum(status.st_blocks * 512 for _, _, status in folders.walk(target))
            jobs.meter.add_given_file(size)
            _check_disk_limit(jobs, size)
        except OSError:
            folders.remove(name, home)
            raise


def _check_disk_limit(jobs: Jobs, new_bytes: int) -> None:
    """Raise EFBIG if the files are now over their limit, before the watchdog ends the workspace."""
    if not jobs.meter.has_disk_room(new_bytes):
        raise OSError(errno.EFBIG, "the workspace's disk is full")
