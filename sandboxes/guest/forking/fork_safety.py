"""Refuses to make a parent of a process that holds what a fork would lose or share."""

from __future__ import annotations

import fcntl
import os
import sys
import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from .. import cpython
from ..system import procfs
from . import threads
from .libraries import Libraries
from .threads import OtherThread

# This allocator starts its thread again in a child, or does without it.
_SAFE_THREAD = "jemalloc_bg_thd"
_GRACE_S = 0.5
# A pool's workers spin for a while before they wait, which takes longer on a busy host.
_SPINNING_GRACE_S = 5.0
_MOST_NAMED = 5
_SQLITE_HEADER = b"SQLite format 3\0"


class Unforkable(Exception):
    """This process holds something that its children could not each have a copy of."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(f"{cause}. {fix}" if fix else cause)
        self.cause = cause
        self.fix = fix


def refuse_threads(libraries: Libraries) -> None:
    """Raise Unforkable if a thread that a child would miss is still there after a short wait."""
    began = time.monotonic()
    while True:
        left = [each for each in threads.others() if not _survives_fork(each, libraries)]
        if not left and not cpython.other_threads():
            return
        is_spinning = not cpython.other_threads() and any(each.is_running for each in left)
        if time.monotonic() - began > (_SPINNING_GRACE_S if is_spinning else _GRACE_S):
            raise _thread_refusal(left, libraries)
        time.sleep(0.005)


def _survives_fork(thread: OtherThread, libraries: Libraries) -> bool:
    """Return whether a thread is one that its library replaces in a child by itself."""
    rule = libraries.rule_for_threads_in(thread.library)
    return thread.name == _SAFE_THREAD or bool(rule and rule["survives"] and thread.is_idle)


def _thread_refusal(left: list[OtherThread], libraries: Libraries) -> Unforkable:
    """Return a refusal that names each Python thread, and the library behind each other one."""
    threading: Any = sys.modules.get("threading")
    known = {each.native_id: each.name for each in threading.enumerate()} if threading else {}
    names: Counter[str] = Counter()
    fix = "End the threads first"
    for thread in left:
        rule = libraries.rule_for_threads_in(thread.library)
        library = rule["library"] if rule else thread.library
        names[known.get(thread.id) or library or thread.name] += 1
        if thread.id not in known and library:
            fix = rule["remedy"] if rule else ""  # a program cannot end a library's threads
    listed = ", ".join(name for name, _ in names.most_common(_MOST_NAMED))
    count = max(len(left), cpython.other_threads())
    return Unforkable(
        f"it left {count} thread(s) running ({listed}), and threads do not survive a fork", fix
    )


def refuse_processes(pids: list[int]) -> None:
    """Raise Unforkable if any of these processes is still running."""
    if running := [pid for pid in pids if procfs.is_running(pid)]:
        names = {procfs.read(f"/proc/{pid}/comm").decode(errors="replace") for pid in running}
        listed = ", ".join(sorted(map(str.strip, names))[:_MOST_NAMED])
        raise Unforkable(f"it has other processes running ({listed})", "Wait for them, or end them")


def refuse_open_databases(fds: list[int], reconnected: Collection[int]) -> None:
    """Raise Unforkable if one of `fds` writes to an SQLite database that cannot be reconnected.

    A child would go on with a copy of the file. SQLite notices that, and writes no more.
    """
    inodes = {os.fstat(fd).st_ino for fd in reconnected}
    for fd in fds:
        with suppress(OSError):
            is_written = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_RDWR
            is_database = is_written and os.pread(fd, len(_SQLITE_HEADER), 0) == _SQLITE_HEADER
            if is_database and os.fstat(fd).st_ino not in inodes:
                path = os.readlink(f"/proc/self/fd/{fd}")
                raise Unforkable(
                    f"it left the SQLite database {path} open for writing",
                    "Close the connection, and connect again afterwards",
                )
