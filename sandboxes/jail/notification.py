"""One system call that the filter has handed to the broker, and the ways to answer it."""

from __future__ import annotations

import errno
import os
import struct
from contextlib import ExitStack, suppress
from fcntl import ioctl

from ..guest.system import procfs
from . import kernel
from .syscall_numbers import NUMBERS

_RECEIVE, _SEND, _IS_VALID, _ADD_FD = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
_LAYOUT = struct.Struct("=QIIiIQ6Q")
_CONTINUE = 1
_REPLACE = 1
_PATH_MAX = 4096
_NAMES = {number: name for name, number in NUMBERS.items()}

AT_FDCWD = -100


def os_error(number: int) -> OSError:
    """Return the OSError for an errno."""
    return OSError(number, os.strerror(number))


class Notification(ExitStack):
    """A system call that waits for an answer. Leaving `with` closes what was opened for it."""

    def __init__(self, listener: int) -> None:
        super().__init__()
        buffer = bytearray(_LAYOUT.size)
        ioctl(listener, _RECEIVE, buffer)
        self._listener = listener
        self._id, self.pid, _, number, _, _, *self.args = _LAYOUT.unpack(buffer)
        self.name = _NAMES[number]

    def integer(self, index: int) -> int:
        """Return an argument as the kernel reads it, a signed C int."""
        return (self.args[index] + 2**31) % 2**32 - 2**31

    def memory(self, index: int, size: int) -> bytes:
        """Return a copy of the memory that an argument points to.

        It must be a copy, since another thread of the caller could change it after a check.
        """
        fd = self.open(f"/proc/{self.pid}/mem", os.O_RDONLY)
        try:
            content = os.pread(fd, size, self.args[index])
        except (OSError, OverflowError):
            raise os_error(errno.EFAULT) from None
        self.require_waiting()
        return content

    def require_waiting(self) -> None:
        """Raise OSError unless the caller still waits, so that its id has not passed to another."""
        ioctl(self._listener, _IS_VALID, struct.pack("Q", self._id))

    def path(self, index: int) -> str:
        """Return the path that an argument points to."""
        text, ended, _ = self.memory(index, _PATH_MAX).partition(b"\0")
        if not ended:
            raise os_error(errno.ENAMETOOLONG)
        return os.fsdecode(text)

    def open(self, path: str, flags: int, mode: int = 0, dir_fd: int | None = None) -> int:
        """Open a file in the broker, to be closed when this call has been answered."""
        fd = os.open(path, flags, mode, dir_fd=dir_fd)
        self.callback(os.close, fd)
        return fd

    def locate(self, path: str, start: int = AT_FDCWD, follow: bool = True) -> int:
        """Return an O_PATH descriptor of the file that the caller means. "" means `start`."""
        proc = f"/proc/{self.pid}"
        if path.startswith("/proc/self/"):
            target = proc + path.removeprefix("/proc/self")
        elif path.startswith("/"):
            target = f"{proc}/root{path}"
        else:
            target = f"{proc}/cwd" if start == AT_FDCWD else f"{proc}/fd/{start}"
            target += f"/{path}" if path else ""
        fd = self.open(target, os.O_PATH | (0 if follow or not path else os.O_NOFOLLOW))
        self.require_waiting()
        return fd

    def process_id(self) -> int:
        """Return the id of the caller's process. `pid` is that of its thread."""
        status = procfs.read(f"/proc/{self.pid}/status")
        return int(status.partition(b"\nTgid:")[2].partition(b"\n")[0])

    def descriptor(self, index: int) -> int:
        """Return a copy of the caller's descriptor that an argument names."""
        process = kernel.pidfd_open(self.process_id())
        self.callback(os.close, process)
        self.require_waiting()
        fd = kernel.call("pidfd_getfd", process, self.integer(index), 0)
        self.callback(os.close, fd)
        return fd

    def send_fd(self, fd: int, close_on_exec: bool, replacing: int | None = None) -> int:
        """Put a copy of `fd` into the caller, and return its number there."""
        flags = 0 if replacing is None else _REPLACE
        fd_flags = os.O_CLOEXEC if close_on_exec else 0
        request = struct.pack("=QIIII", self._id, flags, fd, replacing or 0, fd_flags)
        return ioctl(self._listener, _ADD_FD, bytearray(request))

    def answer(self, value: int | None, number: int = 0) -> None:
        """End the call with a value or an errno. None lets the kernel make it, under Landlock."""
        flags = _CONTINUE if value is None else 0
        with suppress(OSError):  # the caller has been killed
            ioctl(self._listener, _SEND, struct.pack("=QqiI", self._id, value or 0, -number, flags))
