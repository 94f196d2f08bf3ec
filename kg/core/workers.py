"""Starts, limits and frames messages for the processes that read a user's Turtle or SPARQL."""

import contextlib
import ctypes
import errno
import json
import os
import resource
import signal
import struct
import sys
from collections.abc import Iterator
from typing import Any

_INHERITED = ("PYTHON", "LD_LIBRARY_PATH", "DYLD_", "HOME")
_SOCKET_CALLS = {"x86_64": 41, "aarch64": 198}
_SET_SECCOMP = 22
_NO_NEW_PRIVS = 38
_FILTER = 2

# A frame is the lengths of its header and body, a JSON header, and then bytes.
LENGTHS = struct.Struct("!IQ")


def worker_command(package: str, *arguments: str) -> list[str]:
    """Return the command that runs the `main` module of a folder of `kg`."""
    # -P keeps the working directory, which may hold anyone's files, off the module path.
    return [sys.executable, "-P", "-m", f"warmgraph.kg.{package}.main", *arguments]


def worker_environment() -> dict[str, str]:
    """Return the variables that Python needs to find its modules, and none of the secrets."""
    return {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}


def frame_head(header: dict[str, Any], body_length: int = 0) -> bytes:
    """Return all of a frame but its body, which may be too large to copy."""
    encoded = json.dumps(header).encode()
    return LENGTHS.pack(len(encoded), body_length) + encoded


def read_frame() -> tuple[dict[str, Any], bytes]:
    """Return the header and body of the next frame on stdin, or raise EOFError."""
    header_length, body_length = LENGTHS.unpack(_read(LENGTHS.size))
    return json.loads(_read(header_length)), _read(body_length)


def _read(length: int) -> bytes:
    """Read exactly `length` bytes of stdin, unbuffered so that a selector sees every frame."""
    chunks: list[bytes] = []
    while length:
        chunks.append(os.read(0, min(length, 1 << 20)))
        if not chunks[-1]:
            raise EOFError
        length -= len(chunks[-1])
    return b"".join(chunks)


def limit_self(seconds: float, memory_bytes: int) -> None:
    """End this process after `seconds`, whoever is left to watch, and cap its growth."""
    # The default action kills even inside the engine, where a Python handler would have to wait.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Without /proc there is no size to add to, and the deadline is the only bound. A lower limit
    # that is already in force stays.
    with contextlib.suppress(OSError, ValueError), open("/proc/self/statm") as statm:
        cap = int(statm.read().split()[0]) * resource.getpagesize() + memory_bytes
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))


def forbid_new_descriptors() -> None:
    """Stop this process from opening any descriptor, so that SERVICE and LOAD cannot connect."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))


@contextlib.contextmanager
def no_new_descriptors() -> Iterator[None]:
    """Do as `forbid_new_descriptors` does, until the block ends."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def forbid_sockets() -> None:
    """On Linux, make `socket` fail, for a process that must go on opening a store's files."""
    number = _SOCKET_CALLS.get(os.uname().machine)
    if sys.platform != "linux" or number is None:
        return
    instruction = struct.Struct("HBBI").pack
    steps = [
        instruction(0x20, 0, 0, 0),  # Load the system call's number.
        instruction(0x15, 0, 1, number),  # If it is another, skip the next step.
        instruction(0x06, 0, 0, 0x0005_0000 | errno.EPERM),  # SECCOMP_RET_ERRNO
        instruction(0x06, 0, 0, 0x7FFF_0000),  # SECCOMP_RET_ALLOW
    ]
    code = ctypes.create_string_buffer(b"".join(steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    prctl.argtypes = [ctypes.c_int, ctypes.c_ulong, ctypes.c_char_p, ctypes.c_ulong, ctypes.c_ulong]
    if prctl(_NO_NEW_PRIVS, 1, None, 0, 0) or prctl(_SET_SECCOMP, _FILTER, program, 0, 0):
        raise OSError(ctypes.get_errno(), "seccomp refused the filter")
