"""The `container_fork` rung: the guest agent in a warm container, and a fork of it for each run.

engine       the Docker SDK, kept off the event loop, with its errors in our words
images       what a container is made from: the host's interpreter, or the operator's image
containers   starting the agent in one, and the sweep
sandbox      the rung
"""

from .sandbox import ContainerSandbox

__all__ = ["ContainerSandbox"]
