"""What a fork would share and must not: checked in the parent, made its own by each child."""

from __future__ import annotations

import ctypes
import fcntl
import os
import re
import stat
import sys
import tempfile
import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple

from ...jail.kernel import libc
from ...jail.plan import SCRATCH
from ..snippet.finalisers import FrozenObjects
from ..system import procfs
from .randomness import Randomness

# These allocators start their thread again in a child, or do without it.
_SAFE_THREADS = (b"jemalloc_bg_thd\n",)
_THREADS_GRACE_S = 0.5
_SQLITE = b"SQLite format 3\0"
_O_PATH = getattr(os, "O_PATH", 0)
_OF_A_PROCESS = re.compile(r"/proc/\d").match
_PROT_READ, _PROT_WRITE, _PROT_EXEC = 1, 2, 4
_NOT_ON_REOPENING = os.O_CREAT | os.O_EXCL | os.O_TRUNC | getattr(os, "O_TMPFILE", 0)


class Unforkable(Exception):
    """This process holds something that its children could not each have a copy of."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(f"{cause}. {fix}" if fix else cause)
        self.cause = cause
        self.fix = fix


class _OpenFile(NamedTuple):
    fd: int
    path: str
    flags: int
    offset: int
    inheritable: bool
    content: bytes | None  # of a file that has no name


class InheritedState:
    def __init__(self) -> None:
        self.has_setup = False
        self.randomness = Randomness()
        # Once frozen they are in no list of the collector's, and a child still has to flush them.
        self.file_objects: list[Any] = []
        self.legacy = FrozenObjects()
        self._home = ""
        self._directory = ""
        self._files: list[_OpenFile] = []

    def settle(self, own_fds: tuple[int, ...]) -> bool:
        """In a process about to be a parent. True if it has files open. Raises Unforkable."""
        _put_away_progress_bars()
        _refuse_threads()
        _refuse_shared_memory()
        fds = [int(name) for name in procfs.names_in("/proc/self/fd")]
        found = [_describe(fd) for fd in fds if fd not in own_fds]
        self._files = [file for file in found if file]
        for file in self._files:
            if file.content is None and not self._can_reopen(file.path, file.flags):
                raise Unforkable(
                    f"it left {file.path} open (descriptor {file.fd}), which a child could not "
                    "open again",
                    "Close it",
                )
        try:
            self._directory = os.getcwd()
        except OSError:
            self._directory = "a deleted one"
        if not self._can_reopen(self._directory, _O_PATH):
            raise Unforkable(
                f"its current directory is {self._directory}, which a child would not have",
                "Change to another",
            )
        return bool(self._files)

    def refuse_databases(self) -> None:
        """For a workspace, which would go on with a copy. SQLite sees that, and writes no more."""
        for fd in map(int, procfs.names_in("/proc/self/fd")):
            with suppress(OSError):
                is_written = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_RDWR
                if fd > 2 and is_written and os.pread(fd, len(_SQLITE), 0) == _SQLITE:
                    raise Unforkable(
                        f"it left the SQLite database {os.readlink(f'/proc/self/fd/{fd}')} open "
                        "for writing",
                        "Close the connection, and connect again after the branch",
                    )

    def _can_reopen(self, path: str, flags: int) -> bool:
        """A child gets a copy of the scratch directories, and nothing else that is this one's."""
        top = path.removeprefix(self._home + "/").partition("/")[0]
        if (top and top not in SCRATCH) or _OF_A_PROCESS(path):
            return False
        try:
            os.close(os.open(path, flags & ~_NOT_ON_REOPENING))
        except OSError:
            return False
        return True

    def take_up(self, home: str) -> None:
        """In a new child, which has closed all that it inherited."""
        old_home, self._home = self._home, home

        def moved(path: str) -> str:
            return home + path.removeprefix(old_home) if path.startswith(old_home + "/") else path

        if self.has_setup:
            os.chdir(moved(self._directory))
        for file in self._files:
            fd = _reopen(file, moved(file.path))
            if fd != file.fd:
                os.dup2(fd, file.fd)
                os.close(fd)
            os.set_inheritable(file.fd, file.inheritable)
        self.randomness.refresh()


def _put_away_progress_bars() -> None:
    """Loading a model shows one, and tqdm leaves a thread and a semaphore, which it can spare."""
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
        # From Python 3.14 the semaphore comes with a process that tracks it.
        tracking: Any = sys.modules.get("multiprocessing.resource_tracker")
        tracking._resource_tracker._stop()


def _refuse_threads() -> None:
    deadline = time.monotonic() + _THREADS_GRACE_S
    while True:
        tasks = procfs.names_in("/proc/self/task")
        names = [procfs.read(f"/proc/self/task/{task}/comm") for task in tasks]
        count = max(sum(name not in _SAFE_THREADS for name in names), threading.active_count()) - 1
        if not count:
            return
        if time.monotonic() > deadline:
            break
        time.sleep(0.005)
    known = [thread.name for thread in threading.enumerate()[1:]]
    known = known or [name.decode(errors="replace").strip() for name in names[1:]]
    raise Unforkable(
        f"it left {count} thread(s) running ({', '.join(known[:5])}), and threads do not survive "
        "a fork",
        "End them first, and start them again in each child",
    )


def _refuse_shared_memory() -> None:
    if sys.platform != "linux":
        return
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, permissions, *rest = line.split(None, 5)
            if permissions[3:] == b"s" and _may_be_written(span, permissions):
                raise Unforkable(
                    f"it left writable shared memory ({os.fsdecode(rest[-1].strip())}), which "
                    "every child would share",
                    "Close it, or map it with ACCESS_COPY or from a file opened only for reading",
                )


def _may_be_written(span: bytes, permissions: bytes) -> bool:
    """A mapping that is only read can be made writable, unless its file was opened read-only."""
    if b"w" in permissions:
        return True
    start, end = (int(each, 16) for each in span.split(b"-"))
    place = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
    now = _PROT_READ * (b"r" in permissions) | _PROT_EXEC * (b"x" in permissions)
    if libc.mprotect(*place, now | _PROT_WRITE):
        return False
    libc.mprotect(*place, now)
    return True


def _describe(fd: int) -> _OpenFile | None:
    try:
        status, path = os.fstat(fd), os.readlink(f"/proc/self/fd/{fd}")
    except OSError:  # the one that listed the directory
        return None
    mode = status.st_mode
    if not path.startswith("/") or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
        kind = path.removeprefix("anon_inode:").partition(":")[0].strip("[]")
        raise Unforkable(
            f"it left a {kind} open (descriptor {fd}), which every child would share",
            "Close it, and open it again in each child",
        )
    nameless = stat.S_ISREG(mode) and status.st_nlink == 0
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    has_offset = stat.S_ISREG(mode) and not flags & _O_PATH
    return _OpenFile(
        fd,
        path,
        flags,
        os.lseek(fd, 0, os.SEEK_CUR) if has_offset else 0,
        os.get_inheritable(fd),
        _read_whole(fd) if nameless else None,
    )


def _read_whole(fd: int) -> bytes:
    with open(f"/proc/self/fd/{fd}", "rb") as file:
        return file.read()


def _reopen(file: _OpenFile, path: str) -> int:
    if file.content is None:
        fd = os.open(path, file.flags & ~_NOT_ON_REOPENING)
    else:
        with tempfile.TemporaryFile() as copy:
            copy.write(file.content)
            # Well clear of the numbers that are still to be restored.
            fd = fcntl.fcntl(copy.fileno(), fcntl.F_DUPFD, 512)
    if file.offset or file.content is not None:
        os.lseek(fd, file.offset, os.SEEK_SET)
    return fd
