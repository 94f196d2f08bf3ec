"""The state that a fork would share and must not: recorded in a parent, restored in each child."""

from __future__ import annotations

import fcntl
import os
import re
import stat
import tempfile
from typing import Any, NamedTuple

from ...jail.plan import SCRATCH
from ..preloading.handover import Preloads
from ..snippet.finalisers import FrozenObjects
from ..system import procfs
from . import fork_safety
from .fork_safety import Unforkable
from .randomness import Randomness

_O_PATH = getattr(os, "O_PATH", 0)
_NOT_ON_REOPENING = os.O_CREAT | os.O_EXCL | os.O_TRUNC | getattr(os, "O_TMPFILE", 0)
_is_a_process_file = re.compile(r"/proc/\d").match


class _OpenFile(NamedTuple):
    """What a child needs in order to open its own copy of one of its parent's files."""

    fd: int
    path: str
    flags: int
    offset: int
    inheritable: bool
    content: bytes | None  # of a file that has no name


class InheritedState:
    """A parent's preloads, open files, directory, random generators and frozen objects."""

    def __init__(self) -> None:
        self.has_setup = False  # whether a caller's code has run here: setup, or a workspace
        self.preloads = Preloads()
        self.randomness = Randomness(self.preloads.catalogue)
        self.preloads.on_load["random"] = self.randomness.watch_module
        # Once frozen they are in no list of the collector's, and a child still has to flush them.
        self.file_objects: list[Any] = []
        self.frozen = FrozenObjects()
        self._home = ""
        self._directory = ""
        self._files: list[_OpenFile] = []

    def capture(self, own_fds: tuple[int, ...]) -> bool:
        """Record the open files and the directory, and return whether any file is open.

        Raises Unforkable if this process cannot be a parent. `own_fds` are the agent's.
        """
        fork_safety.stop_tqdm_helpers()
        fork_safety.refuse_threads()
        fork_safety.refuse_shared_memory()
        fds = [int(name) for name in procfs.names_in("/proc/self/fd")]
        found = [_inspect_fd(fd) for fd in fds if fd not in own_fds]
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

    def _can_reopen(self, path: str, flags: int) -> bool:
        """Return whether a child, with only a copy of the scratch space, could open `path`."""
        top = path.removeprefix(self._home + "/").partition("/")[0]
        if (top and top not in SCRATCH) or _is_a_process_file(path):
            return False
        try:
            os.close(os.open(path, flags & ~_NOT_ON_REOPENING))
        except OSError:
            return False
        return True

    def restore(self, home: str) -> None:
        """Give a new child the recorded directory and files, under `home`, and new randomness."""
        old_home, self._home = self._home, home

        def moved(path: str) -> str:
            return home + path.removeprefix(old_home) if path.startswith(old_home + "/") else path

        if home != old_home:
            self.preloads.catalogue.follow_home()
        if self.has_setup:
            os.chdir(moved(self._directory))
        for file in self._files:
            fd = _reopen(file, moved(file.path))
            if fd != file.fd:
                os.dup2(fd, file.fd)
                os.close(fd)
            os.set_inheritable(file.fd, file.inheritable)
        self.randomness.refresh()


def _inspect_fd(fd: int) -> _OpenFile | None:
    """Return how to reopen a descriptor. Raises Unforkable for a pipe, socket or the like."""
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
    content = None
    if stat.S_ISREG(mode) and status.st_nlink == 0:
        with open(f"/proc/self/fd/{fd}", "rb") as file:
            content = file.read()
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    has_offset = stat.S_ISREG(mode) and not flags & _O_PATH
    offset = os.lseek(fd, 0, os.SEEK_CUR) if has_offset else 0
    return _OpenFile(fd, path, flags, offset, os.get_inheritable(fd), content)


def _reopen(file: _OpenFile, path: str) -> int:
    """Return a new descriptor for `file`, at its recorded offset."""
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
