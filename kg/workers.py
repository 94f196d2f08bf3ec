"""Starting, and holding down, the processes that read a user's Turtle or SPARQL."""

import contextlib
import os
import resource
import signal
import sys

_INHERITED = ("PYTHON", "LD_LIBRARY_PATH", "DYLD_", "HOME")


def worker_command(module: str, *arguments: str) -> list[str]:
    # -P keeps the working directory, which may hold anyone's files, off the module path.
    return [sys.executable, "-P", "-m", f"{__package__}.{module}", *arguments]


def worker_environment() -> dict[str, str]:
    """What the interpreter needs to find its modules, and none of the service's secrets."""
    return {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}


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
    """With no descriptor to be had there is no socket, so SERVICE and LOAD cannot connect."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
