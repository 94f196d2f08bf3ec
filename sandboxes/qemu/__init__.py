"""The `qemu` rung: boot a guest once, keep its RAM in a file, and map that privately into children.

tools       finding QEMU, a kernel and what builds a guest
root        the read-only root file system, made from the guests' interpreter
initramfs   what takes a guest from its kernel to the porter
monitor     QEMU's control protocol
process     one QEMU: its command line, and its life
ram         files of RAM, and the pages in which two differ
store       templates on disk
machine     running and saved machines, as `..machines` wants them
sandbox     the rung
"""

from .sandbox import QemuSandbox

__all__ = ["QemuSandbox"]
