"""One system call that the filter has handed to the broker, and the ways to answer it."""

from __future__ import annotations

import errno
import os
import struct
from contextlib import ExitStack, suppress
from fcntl import ioctl

from .syscall_numbers import NUMBERS

_RECEIVE, _SEND, _IS_VALID, _ADD_FD = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
_LAYOUT = struct.Struct("=QIIiIQ6Q")
_CONTINUE = 1
_REPLACE = 1
_PATH_MAX = 4096
_NAMES = {number: name for name, number in NUMBERS.items()}

AT_FDCWD = -100


def error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


class Notification(ExitStack):
    """As a context manager, it closes the descriptors that were opened to serve it."""

    def __init__(self, listener: int) -> None:
        super().__init__()
        buffer = bytearray(_LAYOUT.size)
        ioctl(listener, _RECEIVE, buffer)
        self._listener = listener
        self._id, self.pid, _, number, _, _, *self.args = _LAYOUT.unpack(buffer)
        self.name = _NAMES[number]

    def integer(self, place: int) -> int:
        """An argument that the kernel reads as a C int."""
        return (self.args[place] + 2**31) % 2**32 - 2**31

    def memory(self, place: int, size: int) -> bytes:
        """A copy, since another thread of the caller could change the original after a check."""
        fd = self.open(f"/proc/{self.pid}/mem", os.O_RDONLY)
        try:
            return os.pread(fd, size, self.args[place])
        except (OSError, OverflowError):
            raise error(errno.EFAULT) from None

    def path(self, place: int) -> str:
        text, ended, _ = self.memory(place, _PATH_MAX).partition(b"\0")
        if not ended:
            raise error(errno.ENAMETOOLONG)
        return os.fsdecode(text)

    def open(self, path: str, flags: int, mode: int = 0, dir_fd: int | None = None) -> int:
        fd = os.open(path, flags, mode, dir_fd=dir_fd)
        self.callback(os.close, fd)
        return fd

    def locate(self, path: str, start: int = AT_FDCWD, follow: bool = True) -> int:
        """The file that the caller means, held without being opened. An empty path is `start`."""
        proc = f"/proc/{self.pid}"
        if path.startswith("/proc/self/"):
            place = proc + path.removeprefix("/proc/self")
        elif path.startswith("/"):
            place = f"{proc}/root{path}"
        else:
            place = f"{proc}/cwd" if start == AT_FDCWD else f"{proc}/fd/{start}"
            place += f"/{path}" if path else ""
        fd = self.open(place, os.O_PATH | (0 if follow or not path else os.O_NOFOLLOW))
        # The caller is still waiting, so its process id has not passed to another.
        ioctl(self._listener, _IS_VALID, struct.pack("Q", self._id))
        return fd

    def give(self, fd: int, close_on_exec: bool, replacing: int | None = None) -> int:
        """Put a copy of `fd` into the caller, and return its number there."""
        how = (0, fd, 0) if replacing is None else (_REPLACE, fd, replacing)
        request = struct.pack("=QIIII", self._id, *how, os.O_CLOEXEC * close_on_exec)
        return ioctl(self._listener, _ADD_FD, bytearray(request))

    def answer(self, value: int | None, number: int = 0) -> None:
        """A value of None lets the kernel make the call itself, Landlock's checks included."""
        flags = _CONTINUE if value is None else 0
        with suppress(OSError):  # the caller has been killed
            ioctl(self._listener, _SEND, struct.pack("=QqiI", self._id, value or 0, -number, flags))
