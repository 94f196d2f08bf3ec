"""Starts, limits and frames messages for the processes that read a user's Turtle or SPARQL."""

import contextlib
import json
import os
import resource
import signal
import struct
import sys
from typing import Any

_INHERITED = ("PYTHON", "LD_LIBRARY_PATH", "DYLD_", "HOME")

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
