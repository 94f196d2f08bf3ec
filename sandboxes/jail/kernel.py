"""System calls that the standard library does not wrap, each failing with its own error."""

from __future__ import annotations

import ctypes
import errno
import os
import struct

from .syscall_numbers import NUMBERS

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38

CAP_SYS_CHROOT = 18
CAP_SYS_ADMIN = 21
# Version 3, of the caller. The kernel writes to it only if it does not know that version.
_CAPABILITY_HEADER = struct.pack("Ii", 0x20080522, 0)
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_NO_CAPABILITIES = bytes(24)

libc = ctypes.CDLL(None, use_errno=True)
_syscall = libc["syscall"]
_syscall.restype = ctypes.c_long
# A void pointer takes an integer, bytes or a buffer alike, always at the width of a register.
_syscall.argtypes = (ctypes.c_void_p,) * 7
_fork = ctypes.PyDLL(None, use_errno=True)["fork"]  # which keeps the interpreter's lock
_UNUSED = (None,) * 6


class JailError(OSError):
    """A step of the jail failed. The message names the step and what it was done to."""


class NoJail(JailError):
    """This system has no jail: it is not Linux on x86-64 or arm64."""


def call(name: str, *args: object, on: str = "") -> int:
    """Make a system call and return its result. `on` names its object, for the error message."""
    if not NUMBERS:
        raise NoJail(errno.ENOSYS, f"{name} needs Linux on x86-64 or arm64")
    result = _syscall(NUMBERS[name], *args, *_UNUSED[len(args) :])
    if result < 0:
        number = ctypes.get_errno()
        raise JailError(number, f"{name}({on}) failed: {os.strerror(number)}")
    return result


def fork_without_handlers() -> int:
    """Fork without Python's at-fork handlers, for a process with one thread and no caller's code.

    There they would only copy pages: about 5% of the CPU that opening a workspace takes.
    """
    if (pid := _fork()) < 0:
        number = ctypes.get_errno()
        raise JailError(number, f"fork failed: {os.strerror(number)}")
    return pid


def prctl(option: int, value: int) -> None:
    """Set one option of this process with prctl(2)."""
    call("prctl", option, value, on=f"option {option}")


def pidfd_open(pid: int) -> int:
    """Return a descriptor that becomes readable when the process ends. Conda's `os` lacks this."""
    return call("pidfd_open", pid, 0)


def memfd_create(name: str) -> int:
    """Return the descriptor of a new, sealable file in memory. Conda's `os` lacks this too."""
    return call("memfd_create", name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)


def keep_capabilities(*kept: int) -> None:
    """Drop all capabilities but `kept`. Under no_new_privs, even root's exec cannot regain them."""
    sets = _NO_CAPABILITIES
    if kept:
        mask = sum(1 << capability for capability in kept)
        sets = struct.pack("6I", mask, mask, 0, 0, 0, 0)
    call("capset", _CAPABILITY_HEADER, sets)
