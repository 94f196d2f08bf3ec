"""Decides the system calls that turn on a path or a process, which a filter cannot judge.

Where a decision rests on the caller's memory, the broker makes the call itself, on a file that it
has found to lie in the caller's cell. It lets the kernel go on only when the decision rests on
registers, or when Landlock will check the call anyway.
"""

from __future__ import annotations

import errno
import os
import re
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from ..guest.system import procfs
from . import kernel, marks, view
from .notification import AT_FDCWD, Notification, os_error
from .plan import Plan
from .syscall_policy import SIGNALS, TUNING

_SHM = "/dev/shm/"
_CONNECT_WAIT_S = 0.02
_UNIX_FAMILY = socket.AF_UNIX.to_bytes(2, "little")
_PROC_FILE = re.compile(
    r"/proc/(self|[0-9]{1,9})/(cgroup|cmdline|comm|io|limits|maps|smaps_rollup|stat|statm|status)"
)
_AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH = 0x100, 0x1000
# call -> the indexes of its arguments: directory or descriptor, path, first value, flags
_METADATA: dict[str, tuple[int | None, int | None, int, int | None]] = {
    "chmod": (None, 0, 1, None),
    "fchmod": (0, None, 1, None),
    "fchmodat": (0, 1, 2, None),
    "fchmodat2": (0, 1, 2, 3),
    "chown": (None, 0, 1, None),
    "lchown": (None, 0, 1, None),
    "fchown": (0, None, 1, None),
    "fchownat": (0, 1, 2, 4),
    "utimensat": (0, 1, 2, 3),
}


class Broker:
    """Answers the system calls that a tree's seccomp filter passes to its listener.

    A handler returns the call's result, returns None to let the kernel make the call, or raises
    OSError to fail it.
    """

    def __init__(self, plan: Plan, listener: int) -> None:
        self._plan = plan
        self._listener = listener
        self._handlers: dict[str, Callable[[Notification], int | None]] = {
            **dict.fromkeys(_METADATA, self._change_metadata),
            **dict.fromkeys(f"{SIGNALS} {TUNING} prlimit64".split(), self._check_target_process),
            **dict.fromkeys(("open", "openat"), self._open),
            **dict.fromkeys(("link", "linkat"), self._link),
            **dict.fromkeys(("unlink", "unlinkat"), self._unlink),
            **dict.fromkeys(("setsid", "setpgid"), self._change_group),
            "setpriority": self._set_priority,
            "connect": self._connect,
            "listen": self._listen,
        }
        self._may_copy_descriptors = _may_copy_descriptors()

    def serve_one(self) -> None:
        """Take one waiting system call from the listener, and answer it."""
        try:
            call = Notification(self._listener)
        except OSError:  # the caller was killed while it waited
            return
        with call:
            try:
                call.answer(self._handlers[call.name](call))
            except OSError as refusal:
                call.answer(0, refusal.errno or errno.EPERM)
            except (ValueError, OverflowError):
                call.answer(0, errno.EINVAL)

    def _home(self, call: Notification) -> str:
        """Return the directory of the caller's cell. Raises EPERM once the cell is closed."""
        try:
            return os.readlink(marks.link_path(self._plan.directory, marks.read(call.pid)))
        except OSError:
            raise os_error(errno.EPERM) from None

    def _path_if_own(self, call: Notification, fd: int) -> str:
        """Return a path to the very file behind `fd`. Raises EPERM if it is outside the cell."""
        name = f"/proc/self/fd/{fd}"
        if self._plan.namespaces:
            own = os.fstat(fd).st_dev == os.fstat(call.locate(view.HOME)).st_dev
        else:
            own = os.readlink(name).startswith(self._home(call) + "/")
        if not own:
            raise os_error(errno.EPERM)
        return name

    def _change_metadata(self, call: Notification) -> int:
        """Do a chmod, chown or utimensat for the caller, on a file in its own cell."""
        start_at, path_at, value_at, flags_at = _METADATA[call.name]
        flags = 0 if flags_at is None else call.integer(flags_at)
        path = ""
        if path_at is not None and call.args[path_at]:
            path = call.path(path_at)
            if not path and not flags & _AT_EMPTY_PATH:
                raise os_error(errno.ENOENT)
        start = AT_FDCWD if start_at is None else call.integer(start_at)
        follow = call.name != "lchown" and not flags & _AT_SYMLINK_NOFOLLOW
        name = self._path_if_own(call, call.locate(path, start, follow))
        if "chmod" in call.name:
            os.chmod(name, call.args[value_at] & 0o7777)
        elif "chown" in call.name:
            os.chown(name, call.integer(value_at), call.integer(value_at + 1))
        else:
            times = call.memory(value_at, 32).ljust(32, b"\0") if call.args[value_at] else None
            kernel.call("utimensat", AT_FDCWD, name.encode(), times, 0)
        return 0

    def _connect(self, call: Notification) -> int:
        """Connect the caller's socket to a port or a Unix socket in its own cell."""
        address = call.memory(1, min(max(call.integer(2), 0), 110))
        if self._plan.namespaces and int.from_bytes(address[:2], "little") != socket.AF_UNIX:
            return _connect_briefly(call.descriptor(0), address)
        path = os.fsdecode(address[2:].partition(b"\0")[0])
        if not path:  # an abstract name, which could be anyone's
            raise os_error(errno.EPERM)
        name = self._path_if_own(call, call.locate(path))
        if self._may_copy_descriptors:
            return _connect_briefly(call.descriptor(0), _UNIX_FAMILY + name.encode())
        # A new socket takes the place of the caller's, whose options and duplicates are lost.
        flags = procfs.descriptor_flags(call.pid, call.integer(0))
        with _connected_to(name) as connection:
            connection.setblocking(not flags & os.O_NONBLOCK)
            call.send_fd(connection.fileno(), bool(flags & os.O_CLOEXEC), replacing=call.integer(0))
        return 0

    def _listen(self, call: Notification) -> int | None:
        """Make the caller's socket listen, unless it has an abstract name, open to the host."""
        if not self._may_copy_descriptors:
            return None
        listener = socket.socket(fileno=call.descriptor(0))
        call.callback(listener.detach)
        name = listener.getsockname()
        if not name:  # checked here, since another thread could bind it before the kernel looks
            raise os_error(errno.EINVAL)
        if not isinstance(name, str):
            raise os_error(errno.EPERM)
        listener.listen(call.integer(1))
        return 0

    def _shm_name(self, call: Notification, index: int) -> str | None:
        """Return NAME if argument `index` is the path /dev/shm/NAME, and otherwise None."""
        with suppress(OSError):
            path = call.path(index)
            name = path.removeprefix(_SHM)
            if path.startswith(_SHM) and "/" not in name and name not in ("", ".", ".."):
                return name
        return None

    def _shm_folder(self, call: Notification) -> int:
        """Open the cell's own directory that stands in for /dev/shm."""
        fd = call.open(self._home(call) + "/shm", os.O_PATH | os.O_DIRECTORY)
        self._path_if_own(call, fd)
        return fd

    def _open(self, call: Notification) -> int | None:
        """Open a file of the cell's /dev/shm or processes. Other paths are left to Landlock."""
        path_at = 1 if call.name == "openat" else 0
        flags, mode = call.integer(path_at + 1), call.args[path_at + 2] & 0o777
        if not flags & (os.O_EXCL | os.O_NOFOLLOW):
            return self._open_in_proc(call, path_at)
        name = self._shm_name(call, path_at)
        if name is None:
            return None
        os.umask(procfs.umask_of(call.pid))  # the broker makes no file but a guest's
        fd = call.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode, self._shm_folder(call))
        return call.send_fd(fd, bool(flags & os.O_CLOEXEC))

    def _open_in_proc(self, call: Notification, path_at: int) -> int | None:
        """Open for reading a file of /proc that describes a process of the caller's cell."""
        with suppress(OSError):
            if found := _PROC_FILE.fullmatch(call.path(path_at)):
                pid = call.process_id() if found[1] == "self" else int(found[1])
                # First, so that the file cannot be that of a later process with the same id.
                folder = call.open(f"/proc/{pid}", os.O_PATH)
                self._require_same_cell(call, pid)
                return call.send_fd(call.open(found[2], os.O_RDONLY, dir_fd=folder), True)
        return None

    def _link(self, call: Notification) -> int | None:
        """Make a hard link within the cell's /dev/shm. Other paths are left to Landlock."""
        indexes = (1, 3) if call.name == "linkat" else (0, 1)
        old, new = (self._shm_name(call, index) for index in indexes)
        if old is None or new is None:
            return None
        folder = self._shm_folder(call)
        os.link(old, new, src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=False)
        return 0

    def _unlink(self, call: Notification) -> int | None:
        """Remove a file from the cell's /dev/shm. Other paths are left to Landlock."""
        name = self._shm_name(call, 1 if call.name == "unlinkat" else 0)
        if name is None:
            return None
        os.unlink(name, dir_fd=self._shm_folder(call))
        return 0

    def _require_same_cell(self, call: Notification, pid: int) -> None:
        """Raise EPERM or ESRCH unless `pid` is a process of the caller's cell."""
        if pid and marks.read(pid) != marks.read(call.pid):
            raise os_error(errno.EPERM if os.path.exists(f"/proc/{pid}") else errno.ESRCH)

    def _check_target_process(self, call: Notification) -> int | None:
        """Allow a signal or a change of scheduling or limits only within the caller's cell."""
        pid = call.integer(0)
        if call.name == "kill" and pid < 0:
            # A group holds the members of one cell only, so any one of them speaks for it.
            if not any(procfs.group_of(p) == -pid for p in marks.pids_with(marks.read(call.pid))):
                raise os_error(errno.ESRCH)
            return None
        return self._require_same_cell(call, pid)

    def _set_priority(self, call: Notification) -> None:
        """Allow setpriority only for a single process of the caller's cell."""
        if call.integer(0) != os.PRIO_PROCESS:
            raise os_error(errno.EPERM)
        self._require_same_cell(call, call.integer(1))

    def _change_group(self, call: Notification) -> None:
        """Allow setsid, or setpgid into a group of the same cell, while the cell is open."""
        self._home(call)  # refused once the cell is being emptied
        if call.name == "setpgid":
            self._require_same_cell(call, call.integer(1))


def _connect_briefly(fd: int, address: bytes) -> int:
    """Connect a guest's socket to a checked path, or to an address in the guest's own network.

    Only a listener whose queue is full makes that wait. Others wait for the broker, so the caller
    then gets EINTR. A TCP connection is then still being made, and a Unix one must be tried again.
    """
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, _CONNECT_WAIT_S, _CONNECT_WAIT_S)
    try:
        return kernel.call("connect", fd, address, len(address))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _connected_to(path: str) -> socket.socket:
    """Return a new socket of the listener's type. It never blocks: others wait for the broker."""
    kind = socket.SOCK_STREAM
    failure = errno.EAGAIN
    for _ in range(20):
        connection = socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK)
        if not (failure := connection.connect_ex(path)):
            return connection
        connection.close()
        if failure == errno.EPROTOTYPE and kind == socket.SOCK_STREAM:
            kind = socket.SOCK_SEQPACKET
        elif failure == errno.EAGAIN:
            time.sleep(0.002)
        else:
            break
    raise os_error(failure)


def _may_copy_descriptors() -> bool:
    """Return whether pidfd_getfd is allowed. Docker's default seccomp profile refuses it."""
    own = kernel.pidfd_open(os.getpid())
    try:
        os.close(kernel.call("pidfd_getfd", own, own, 0))
    except kernel.JailError:
        return False
    finally:
        os.close(own)
    return True
