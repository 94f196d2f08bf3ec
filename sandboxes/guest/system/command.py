"""The command line that starts the agent. Its script comes on a descriptor, not from a path."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence

# The variable by which a sweep knows a process for ours. Guests do not have it.
OWNER = "WARMGRAPH_OWNER"
# The exception is raised here, at the top, for the reason that `frameless` gives.
_BOOT = (
    "import sys\n"
    "with open(int(sys.argv[2]), 'rb') as file: script = file.read()\n"
    "exec(script, names := {})\n"
    "raise names.pop('start')(script, sys.argv[3], int(sys.argv[4]))"
)


def start_agent(python: str, script_fd: int, role: str, fd: int) -> list[str]:
    """Return the command that runs the agent in a role, with `fd` as its link or its orders."""
    return [python, "-u", "-c", _BOOT, "warmgraph-guest", str(script_fd), role, str(fd)]


def nameless_copy(data: bytes) -> int:
    """Return an inheritable descriptor of a new file with no name that holds `data`."""
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.seek(0)
        fd = os.dup(file.fileno())
    os.set_inheritable(fd, True)
    return fd


def expiring(argv: Sequence[str], max_age_s: float) -> list[str]:
    """Wrap a command so that it is killed at that age, with no help from the service."""
    return ["timeout", "--signal=KILL", f"{max_age_s:g}", *argv]
