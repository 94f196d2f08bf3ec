"""The `firecracker` rung: a client of the forkd controller, which forks microVMs from snapshots.

Start with `sandbox`, and then `fleet`. This package builds on `machines`, and imports no other
rung.
"""

from .sandbox import FirecrackerSandbox

__all__ = ["FirecrackerSandbox"]
