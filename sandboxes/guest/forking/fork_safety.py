"""Refuses to make a parent of a process that holds what a fork would lose or share."""

from __future__ import annotations

import ctypes
import fcntl
import os
import sys
import time
from contextlib import suppress
from mmap import PROT_EXEC, PROT_READ, PROT_WRITE
from typing import Any

from ...jail.kernel import libc
from .. import cpython
from ..system import procfs

# These allocators start their thread again in a child, or do without it.
_SAFE_THREADS = (b"jemalloc_bg_thd\n",)
_THREADS_GRACE_S = 0.5
_SQLITE_HEADER = b"SQLite format 3\0"


class Unforkable(Exception):
    """This process holds something that its children could not each have a copy of."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(f"{cause}. {fix}" if fix else cause)
        self.cause = cause
        self.fix = fix


def stop_tqdm_helpers() -> None:
    """End the thread and drop the semaphore that tqdm leaves behind, as after loading a model."""
    tqdm: Any = sys.modules.get("tqdm.std")
    with suppress(AttributeError):
        kinds = [tqdm.tqdm]
        for kind in kinds:
            kinds += kind.__subclasses__()
            if kind.monitor:
                kind.monitor.exit()  # the next bar starts another
            lock: Any = getattr(kind, "_lock", None)
            if hasattr(lock, "th_lock"):
                lock.locks = [lock.th_lock]
        del tqdm.TqdmDefaultWriteLock.mp_lock
        cpython.stop_resource_tracker()


def refuse_threads() -> None:
    """Raise Unforkable if any other thread is still running after a short wait."""
    deadline = time.monotonic() + _THREADS_GRACE_S
    while True:
        tasks = procfs.names_in("/proc/self/task")
        names = [procfs.read(f"/proc/self/task/{task}/comm") for task in tasks]
        count = max(sum(name not in _SAFE_THREADS for name in names) - 1, cpython.other_threads())
        if not count:
            return
        if time.monotonic() > deadline:
            break
        time.sleep(0.005)
    threading: Any = sys.modules.get("threading")
    known = [thread.name for thread in threading.enumerate()[1:]] if threading else []
    known = known or [name.decode(errors="replace").strip() for name in names[1:]]
    raise Unforkable(
        f"it left {count} thread(s) running ({', '.join(known[:5])}), and threads do not survive "
        "a fork",
        "End them first, and start them again in each child",
    )


def refuse_open_databases() -> None:
    """Raise Unforkable if an SQLite database is open for writing.

    A branch would go on with a copy of the file. SQLite notices that, and writes no more.
    """
    for fd in map(int, procfs.names_in("/proc/self/fd")):
        with suppress(OSError):
            is_written = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_RDWR
            if fd > 2 and is_written and os.pread(fd, len(_SQLITE_HEADER), 0) == _SQLITE_HEADER:
                path = os.readlink(f"/proc/self/fd/{fd}")
                raise Unforkable(
                    f"it left the SQLite database {path} open for writing",
                    "Close the connection, and connect again after the branch",
                )


def refuse_shared_memory() -> None:
    """Raise Unforkable if there is a shared mapping that a child could write to."""
    if sys.platform != "linux":
        return
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, permissions, *rest = line.split(None, 5)
            if permissions[3:] == b"s" and _may_be_written(span, permissions):
                name = os.fsdecode(rest[-1].strip())
                raise Unforkable(
                    f"it left writable shared memory ({name}), which every child would share",
                    "Close it, or map it with ACCESS_COPY or from a file opened only for reading",
                )


def _may_be_written(span: bytes, permissions: bytes) -> bool:
    """Return whether a mapping is writable, or mprotect could make it so."""
    if b"w" in permissions:
        return True
    start, end = (int(each, 16) for each in span.split(b"-"))
    address = ctypes.c_void_p(start)
    size = ctypes.c_size_t(end - start)
    protection = PROT_READ if b"r" in permissions else 0
    if b"x" in permissions:
        protection |= PROT_EXEC
    if libc.mprotect(address, size, protection | PROT_WRITE):
        return False
    libc.mprotect(address, size, protection)
    return True
