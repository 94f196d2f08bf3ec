"""The command line that starts the agent. Its script comes on a descriptor, not from a path."""

from __future__ import annotations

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
    return [python, "-u", "-c", _BOOT, "warmgraph-guest", str(script_fd), role, str(fd)]


def expiring(argv: Sequence[str], max_age_s: float) -> list[str]:
    """Ends at the cap with no help from the service."""
    return ["timeout", "--signal=KILL", f"{max_age_s:g}", *argv]
