"""The `firecracker` rung: a client of the forkd controller, which forks microVMs from snapshots.

controller   its REST routes, with its errors in our words
journal      what we have made there, on disk, so that a sweep finds it after a crash
fleet        spawning in batches, branching, deleting, and the sweep
machine      running and saved machines, as `..machines` wants them
sandbox      the rung
"""

from .sandbox import FirecrackerSandbox

__all__ = ["FirecrackerSandbox"]
