"""The state that a fork would share and must not: recorded in a parent, restored in each child."""

from __future__ import annotations

import fcntl
import os
import re
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from ...jail.plan import SCRATCH
from ...jail.private import layers, renaming
from ...jail.view import HOME
from ..notebook.session import Notebook
from ..preloading.handover import Preloads
from ..preloading.spies import Spy
from ..snippet.finalisers import FrozenObjects
from ..system import procfs, proxy_connections
from . import file_locks, fork_safety, mappings
from .databases import OpenDatabases
from .fork_safety import Unforkable
from .libraries import Libraries
from .randomness import Randomness

_O_PATH = getattr(os, "O_PATH", 0)
_NOT_ON_REOPENING = os.O_CREAT | os.O_EXCL | os.O_TRUNC | getattr(os, "O_TMPFILE", 0)
_ACCESS = {os.O_RDONLY: os.R_OK, os.O_WRONLY: os.W_OK, os.O_RDWR: os.R_OK | os.W_OK}
_is_a_process_file = re.compile(r"/proc/\d").match


class _OpenFile(NamedTuple):
    """What a child needs in order to open its own copy of one of its parent's files."""

    fd: int
    path: str
    flags: int
    offset: int
    inheritable: bool
    content: bytes | None  # of a file that has no name
    locks: list[file_locks.FileLock]


class InheritedState:
    """A parent's preloads, open files, directory, pools, random generators and frozen objects."""

    def __init__(self) -> None:
        self.has_setup = False  # whether a caller's code has run here: setup, or a workspace
        self.preloads = Preloads()
        self.notebook = Notebook(self.preloads)
        self.randomness = Randomness(self.preloads.catalogue)
        self.preloads.on_load["random"] = self.randomness.watch_module
        # Once frozen they are in no list of the collector's, and a child still has to flush them.
        self.file_objects: list[Any] = []
        self.frozen = FrozenObjects()
        self.libraries = Libraries(self.frozen)
        self._databases = OpenDatabases()
        self._mappings: list[mappings.Mapping] = []
        self._home = ""
        self._directory = ""
        self._files: list[_OpenFile] = []
        self._connections: list[proxy_connections.EndedConnection] = []

    def stop_pools(self, own_fds: tuple[int, ...]) -> None:
        """Stop the threads and processes that libraries can start again, if there may be any."""
        has_threads = len(procfs.names_in("/proc/self/task")) > 1
        if has_threads or _other_fds(own_fds) or mappings.shared_and_writable():
            self.libraries.stop_pools()

    def resume(self) -> None:
        """Undo `stop_pools` and `capture`, in a process that is not to be a parent after all."""
        self._databases.forget()
        self.libraries.restart_pools()

    def capture(self, own_fds: tuple[int, ...]) -> bool:
        """Record the open files and the directory, and return whether any file is open.

        Raises Unforkable if this process cannot be a parent. `own_fds` are the agent's.
        """
        fork_safety.refuse_threads(self.libraries)
        self._mappings = mappings.shared_and_writable()
        for mapping in self._mappings:
            if not (os.path.isfile(mapping.path) and self._can_reopen(mapping.path, os.O_RDWR)):
                raise Unforkable(
                    f"it left writable shared memory ({mapping.path}), which every child would "
                    "share",
                    "Close it, or map it with ACCESS_COPY or from a file that has a name",
                )
        ended = {fd: proxy_connections.as_ended(fd) for fd in _other_fds(own_fds)}
        self._connections = [each for each in ended.values() if each]
        fds = [fd for fd in ended if not ended[fd]]
        self._files = [_inspect_fd(fd) for fd in fds]
        for file in self._files:
            if file.content is None and not self._can_reopen(file.path, file.flags):
                raise Unforkable(
                    f"it left {file.path} open (descriptor {file.fd}), which a child could not "
                    "open again",
                    "Close it",
                )
        # SQLite makes journals by the path that it opened, which a child has to have too.
        if fds and self._home == HOME:
            self._databases.find(self.libraries.instances)
        named = [file.fd for file in self._files if file.content is None]
        fork_safety.refuse_open_databases(named, self._databases.ids)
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

    def allow_for_overlay(self) -> None:
        """Let children rename directories, if the files are so many that they may be shared."""
        if self._home == HOME and type(os.rename) is not Spy and layers.is_worth_sharing(HOME):
            for name in ("rename", "replace"):
                setattr(os, name, Spy(getattr(os, name), renaming.rename))

    def _can_reopen(self, path: str, flags: int) -> bool:
        """Return whether a child, with only a copy of the scratch space, could open `path`."""
        top = path.removeprefix(self._home + "/").partition("/")[0]
        if (top and top not in SCRATCH) or _is_a_process_file(path):
            return False
        # It is not opened to find out, since closing it would release this process's locks on it.
        needed = os.F_OK if flags & _O_PATH else _ACCESS[flags & os.O_ACCMODE]
        return os.access(path, needed)

    def restore(self, home: str) -> None:
        """Give a new child the recorded directory and files, under `home`, and new randomness."""
        old_home = self._home
        if home != old_home:
            self._home = home
            self.preloads.catalogue.follow_home()
        if self.has_setup:
            os.chdir(_moved(old_home, home, self._directory))
        if self._files or self._mappings or self._connections:
            self._restore_files(partial(_moved, old_home, home))
        self.randomness.refresh()
        self.libraries.restart_pools()

    def _restore_files(self, moved: Callable[[str], str]) -> None:
        """Open, map and lock this child's own copy of each file, as its parent had the original."""
        for mapping in self._mappings:
            mappings.map_again(mapping, moved(mapping.path))
        for file in self._files:
            fd = _reopen(file, moved(file.path))
            if fd != file.fd:
                os.dup2(fd, file.fd)
                os.close(fd)
            os.set_inheritable(file.fd, file.inheritable)
        for connection in self._connections:
            connection.replace()
        for file in self._files:  # last, since closing any descriptor of a file releases its locks
            for lock in file.locks:
                with suppress(BlockingIOError):  # the file is the host's, and the parent has it
                    lock.take()
        self._databases.reconnect()


def _moved(old_home: str, home: str, path: str) -> str:
    """Return a path of the parent's as a child has it, whose directory is `home`."""
    return home + path.removeprefix(old_home) if path.startswith(old_home + "/") else path


def _other_fds(own_fds: tuple[int, ...]) -> list[int]:
    """Return the open descriptors, except for the agent's."""
    fds = [int(name) for name in procfs.names_in("/proc/self/fd")]
    # One of them listed the directory, and is closed by now.
    return [fd for fd in fds if fd not in own_fds and os.path.islink(f"/proc/self/fd/{fd}")]


def _inspect_fd(fd: int) -> _OpenFile:
    """Return how to reopen a descriptor. Raises Unforkable for a pipe, socket or the like."""
    status, path = os.fstat(fd), os.readlink(f"/proc/self/fd/{fd}")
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
    return _OpenFile(
        fd, path, flags, offset, os.get_inheritable(fd), content, file_locks.held_on(fd)
    )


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
