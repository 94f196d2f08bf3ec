"""A warden whose guest stays: it serves a workspace's calls and files until it ends or branches."""

from __future__ import annotations

import errno
import os
import select
from contextlib import ExitStack, suppress
from time import monotonic

from ..system import copying, folders
from ..system.frames import CHUNK, Message
from .jobs import Jobs
from .watch import ServiceGone, Watch

_IDLE_TICK_MS = 200
_UPLOAD = "upload"


def serve(jobs: Jobs, opening: Message) -> tuple[Message, Watch]:
    """Returns only if the guest has become a parent, with the job that made it one."""
    inmate, link = jobs.inmate, jobs.link
    jobs.meter.start(opening["limits"])
    inmate.channel.send(opening)
    link.send({"op": "done", "file_bytes": jobs.cell.scratch_bytes()})
    expiry = monotonic() + opening["max_age_s"]
    while True:
        _wait_for_order(jobs, expiry)
        try:
            order, blob = jobs.receive()
            if order["op"] in _FILE_ORDERS:
                link.send(*_FILE_ORDERS[order["op"]](jobs, order, blob))
                continue
            if order["op"] == "freeze" and jobs.has_strays():
                raise OSError("it has other processes running. Wait for them, or end them")
            watch = jobs.start(order, blob)
        except ConnectionError:
            raise ServiceGone from None
        except OSError as cause:
            link.send(
                {"op": "refused", "message": cause.strerror or str(cause), "errno": cause.errno}
            )
            continue
        ending = watch.run()
        if ending == "warmed" and order["op"] == "freeze":
            if jobs.has_strays():  # too late to decline, and no limit would hold it from here on
                raise OSError("it started a process while it was being branched")
            return order | {"max_age_s": expiry - monotonic()}, watch
        if ending == "refused":
            link.send({"op": "refused", "message": str(watch.said[ending].get("message"))[:2000]})
        elif not jobs.conclude(order, watch, stays=True):
            raise ServiceGone


def _wait_for_order(jobs: Jobs, expiry: float) -> None:
    """Threads and processes go on between calls, so the limits hold then too."""
    poller = select.poll()
    for fd in (jobs.link.fd, jobs.inmate.pidfd):
        if fd >= 0:
            poller.register(fd, select.POLLIN)
    while not jobs.link.has_unread():
        ready = [fd for fd, _ in poller.poll(_IDLE_TICK_MS)]
        if jobs.link.fd in ready and jobs.inmate.pidfd not in ready:
            return
        jobs.inmate.reap_orphans()
        jobs.meter.cpu_s()
        if limit := jobs.meter.breach_if_busy():
            raise OSError(f"it passed its limit on {limit} between calls")
        if ready:
            raise OSError("its process ended between calls")
        if monotonic() > expiry:
            raise OSError("it reached the maximum age")


def _read(jobs: Jobs, order: Message, _: bytes) -> tuple[Message, bytes]:
    *above, name = ["work", *order["path"].split("/")]
    with ExitStack() as stack:
        folder = jobs.cell.folder
        for each in above:
            stack.callback(os.close, folder := folders.enter(each, folder))
        stack.callback(os.close, fd := folders.open_regular(name, folder))
        status = os.fstat(fd)
        if status.st_size > jobs.cell.plan.disk_bytes:  # sparse
            raise OSError(errno.EFBIG, "it is larger than a workspace's disk")
        done = {"op": "done", "size": status.st_size, "changed_ns": status.st_mtime_ns}
        return done, os.pread(fd, CHUNK, order["offset"])


def _append(jobs: Jobs, order: Message, blob: bytes) -> tuple[Message, bytes]:
    """Beside the work directory, so that an upload that is cut short replaces nothing."""
    if order["offset"] + len(blob) > jobs.cell.plan.disk_bytes:
        raise OSError(errno.EFBIG, "it is larger than a workspace's disk")
    if order["offset"]:
        flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
        fd = os.open(_UPLOAD, flags, dir_fd=jobs.cell.folder)
    else:
        fd = folders.create([_UPLOAD], jobs.cell.folder)
    with open(fd, "wb") as file:
        file.write(blob)
    return {"op": "done"}, b""


def _place(jobs: Jobs, order: Message, _: bytes) -> tuple[Message, bytes]:
    """With no path, the upload is dropped."""
    with ExitStack() as stack:
        stack.enter_context(suppress(FileNotFoundError))
        stack.callback(os.unlink, _UPLOAD, dir_fd=jobs.cell.folder)
        if order["path"]:
            _check_room(jobs)
            *above, name = ["work", *order["path"].split("/")]
            folder = jobs.cell.folder
            for each in above:
                stack.callback(os.close, folder := folders.make(each, folder))
            os.rename(_UPLOAD, name, src_dir_fd=jobs.cell.folder, dst_dir_fd=folder)
    return {"op": "done", "file_bytes": jobs.cell.scratch_bytes()}, b""


def _check_room(jobs: Jobs) -> None:
    """With no sized tmpfs to refuse a write, the watchdog would end the workspace for it."""
    cell = jobs.cell
    if not cell.plan.namespaces:
        files = {status.st_ino: status.st_blocks for _, _, status in folders.walk(cell.folder)}
        if sum(files.values()) * 512 > cell.plan.disk_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _copy_layer(jobs: Jobs, order: Message, _: bytes) -> tuple[Message, bytes]:
    """A running process cannot be shown more of the host, so packages are copied to it."""
    with ExitStack() as stack:
        stack.callback(os.close, layer := jobs.link.take_fds()[0])
        stack.callback(os.close, home := folders.make("home", jobs.cell.folder))
        folders.remove(order["name"], home)
        stack.callback(os.close, target := folders.make(order["name"], home))
        try:
            copying.copy(layer, target)
            _check_room(jobs)
        except OSError:
            folders.remove(order["name"], home)
            raise
    return {"op": "done"}, b""


_FILE_ORDERS = {"read": _read, "append": _append, "place": _place, "layer": _copy_layer}
