"""The `container_fork` rung: the guest agent in a warm container, and a fork of it for each run.

Start with `sandbox`. This package imports `agent`, `host`, `jail` and `processes`, and no other
rung.
"""

from .sandbox import ContainerSandbox

__all__ = ["ContainerSandbox"]
