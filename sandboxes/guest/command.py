"""The command line that starts the agent. Its script comes on a descriptor, not from a path."""

from __future__ import annotations

# The exception is raised here, at the top, for the reason that `frameless` gives.
_BOOT = (
    "import sys\n"
    "with open(int(sys.argv[2]), 'rb') as file: script = file.read()\n"
    "exec(script, names := {})\n"
    "raise names.pop('start')(script, sys.argv[3], int(sys.argv[4]))"
)


def start_agent(python: str, script_fd: int, role: str, fd: int) -> list[str]:
    return [python, "-u", "-c", _BOOT, "warmgraph-guest", str(script_fd), role, str(fd)]
