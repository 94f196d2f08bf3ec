"""A file worker: it does one operation on a workspace's files, with a guest's view and rights.

So it follows links as a guest would, and no path or link can lead it out of that view.
"""

from __future__ import annotations

import errno
import io
import os
import resource
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

from ..system import folders
from ..system.frames import CHUNK
from ..system.sockets import Wire
from . import archives, transfers
from .place import Place
from .transfers import DiskRoom, IncomingData, OutgoingData

if TYPE_CHECKING:
    from ..system.messages.sessions import EntryFields, FileOrder

# No control group counts a worker, and the headers of an archive can ask for any amount.
_MOST_BYTES = 256 << 20
_MOST_CPU_S = 120
_ENTRIES_A_FRAME = 200


def serve(place: Place, service: Wire, warden: Wire) -> None:
    """Carry out the service's one order, and say that it is complete."""
    place.drop_capabilities()
    place.close_groups()
    for limit, most in ((resource.RLIMIT_DATA, _MOST_BYTES), (resource.RLIMIT_CPU, _MOST_CPU_S)):
        with suppress(ValueError):  # the host's own limit is lower
            resource.setrlimit(limit, (most, most))
    order: FileOrder = service.receive()[0]
    room = DiskRoom(warden)
    try:
        has_changed = _carry_out(order, place, service, room)
    except OSError as cause:
        if cause.errno == errno.ENOSPC and place.plan.namespaces:  # its own tmpfs, not the host's
            raise OSError(errno.EFBIG, "the workspace's disk is full") from None
        raise
    room.settle()
    service.send({"op": "complete", "has_changed": has_changed, "file_bytes": place.file_bytes()})


def _carry_out(order: FileOrder, place: Place, service: Wire, room: DiskRoom) -> bool:
    """Do as the order says. Returns whether that has changed anything."""
    path = os.path.join(place.work_directory, order["path"])
    if order["op"] == "make_directory":
        return _make_directory(path, room)
    if order["op"] == "write_file":
        _write_file(path, io.BufferedReader(IncomingData(service)), room)
    elif order["op"] == "unpack":
        archives.unpack(path, io.BufferedReader(IncomingData(service)), room, place.plan.disk_bytes)
    elif order["op"] == "remove":
        _refuse_if_fixed(path, place)
        _remove(path, order["recursive"])
    elif order["op"] == "rename":
        to = os.path.join(place.work_directory, order["to"])
        _refuse_if_fixed(path, place)
        _refuse_if_fixed(to, place)
        _rename(path, to)
    else:
        _answer(order, path, place, service)
        return False
    return True


def _answer(order: FileOrder, path: str, place: Place, service: Wire) -> None:
    """Send what an order that only reads asks for."""
    if order["op"] == "read_file":
        _send_file(path, service, place.plan.disk_bytes)
    elif order["op"] == "pack":
        output = io.BufferedWriter(OutgoingData(service), CHUNK)
        archives.pack(path, output, place.plan.disk_bytes)
        output.flush()
    elif order["op"] == "stat":
        status = os.stat(path, follow_symlinks=order["follow_links"])
        service.send({"op": "entries", "entries": [_entry(path, order["path"], status)]})
    elif order["op"] == "list":
        entries = _entries(path, order["path"], order["depth"])
        while some := list(islice(entries, _ENTRIES_A_FRAME)):
            service.send({"op": "entries", "entries": some})
            service.receive()  # "more"


def _send_file(path: str, service: Wire, disk_bytes: int) -> None:
    """Send a regular file's size and data. Raises ESTALE if it changes meanwhile."""
    fd = _open_regular(path, os.O_RDONLY)
    first = os.fstat(fd)
    archives.refuse_if_too_sparse(first, disk_bytes)
    output = OutgoingData(service)
    if not first.st_size:  # as a file in /proc says of itself, whatever it holds
        with open(fd, "rb") as file:
            data = file.read(CHUNK)
        service.send({"op": "size", "size": len(data)})
        if data:
            output.write(data)
        return
    service.send({"op": "size", "size": first.st_size})
    left = first.st_size
    while left:
        data = os.read(fd, min(left, CHUNK))
        now = os.fstat(fd)
        if not data or (now.st_size, now.st_mtime_ns) != (first.st_size, first.st_mtime_ns):
            raise OSError(errno.ESTALE, "it changed while it was being read")
        left -= output.write(data)


def _write_file(path: str, source: io.BufferedReader, room: DiskRoom) -> None:
    """Write a file whole or not at all. An old one must be writable, and its mode is kept."""
    with transfers.making_directories(os.path.dirname(path)):
        mode = None
        with suppress(FileNotFoundError):
            old = _open_regular(path, os.O_WRONLY)
            mode = stat.S_IMODE(os.fstat(old).st_mode)
            os.close(old)
        path = os.path.realpath(path)
        draft = transfers.draft_name(os.path.dirname(path))
        room.take_file()
        fd = os.open(draft, folders.NEW_FILE, 0o666)
        try:
            if mode is not None:
                os.fchmod(fd, mode)
            transfers.copy_in(source, fd, room)
            os.rename(draft, path)
        except BaseException:
            os.unlink(draft)
            raise
    transfers.remove_bytecode(path)


def _open_regular(path: str, access: int) -> int:
    """Open a regular file. Nothing else is opened, since that would wake a FIFO's other end."""
    _require_regular(os.stat(path))
    fd = os.open(path, access | os.O_NONBLOCK | os.O_NOCTTY)
    _require_regular(os.fstat(fd))
    return fd


def _require_regular(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, "it is a directory")
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.ENXIO, "it is a FIFO, a socket or a device")


def _make_directory(path: str, room: DiskRoom) -> bool:
    """Make a directory and those above it. Returns False if it was there already."""
    if os.path.isdir(path):
        return False
    room.take_file()
    with transfers.making_directories(os.path.dirname(path)):
        os.mkdir(path)
    return True


def _refuse_if_fixed(path: str, place: Place) -> None:
    """Raise EBUSY for a directory that the workspace cannot do without, such as /tmp."""
    if not os.path.islink(path) and os.path.isdir(path):
        real = os.path.realpath(path)
        if os.path.ismount(real) or os.path.realpath(place.home) in (real, os.path.dirname(real)):
            raise OSError(errno.EBUSY, "it is one of the workspace's own directories")


def _remove(path: str, recursive: bool) -> None:
    """Remove a file, a link or a directory. A link's target is left alone."""
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
    elif recursive:
        path = os.path.realpath(path)
        transfers.require_removable(path)
        transfers.remove_tree(path)
    else:
        os.rmdir(path)


def _rename(path: str, to: str) -> None:
    """Move a file or directory to exactly `to`, also from one private directory to another."""
    os.lstat(path)
    with transfers.making_directories(os.path.dirname(to)):
        archives.move(path, to)


def _entries(directory: str, shown: str, depth: int) -> Iterator[EntryFields]:
    """Yield what is in a directory, in order of name. No link within it is followed."""
    for name in sorted(os.listdir(directory)):
        path = os.path.join(directory, name)
        try:
            entry = _entry(path, os.path.join(shown, name), os.lstat(path))
        except FileNotFoundError:  # it has just been removed
            continue
        yield entry
        if entry["type"] == "directory" and depth > 1:
            with suppress(PermissionError, FileNotFoundError, NotADirectoryError):
                yield from _entries(path, entry["path"], depth - 1)


def _entry(path: str, shown: str, status: os.stat_result) -> EntryFields:
    """Return the description of a path, under the name `shown`."""
    entry: EntryFields = {
        "path": shown,
        "type": "other",
        "size": status.st_size,
        "mode": stat.S_IMODE(status.st_mode),
        "modified": status.st_mtime,
        "target": None,
    }
    if stat.S_ISREG(status.st_mode):
        entry["type"] = "file"
    elif stat.S_ISDIR(status.st_mode):
        entry["type"] = "directory"
    elif stat.S_ISLNK(status.st_mode):
        entry["type"], entry["target"] = "symlink", os.readlink(path)
    return entry
