"""The `qemu` rung: boot a guest once, keep its RAM in a file, and map that privately into children.

Start with `sandbox`, and then `machine`. This package builds on `machines` and `host`, and imports
no other rung.
"""

from .sandbox import QemuSandbox

__all__ = ["QemuSandbox"]
