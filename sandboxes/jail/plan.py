"""What the service tells a new tree of guests about its jail."""

from __future__ import annotations

from typing import NamedTuple

# Every cell has these, private and writable.
SCRATCH = ("work", "home", "tmp", "shm")
# In namespaces, where each scratch directory is mounted. Models and frameworks name these paths.
PRIVATE_PATHS = {
    "tmp": "/tmp",
    "shm": "/dev/shm",
    "home": "/home/user",
    "var_tmp": "/var/tmp",
    "workspace": "/workspace",
    "data": "/mnt/data",
}
# All the scratch directories of a cell in namespaces.
DIRECTORIES = ("work", *PRIVATE_PATHS)
# PID namespaces nest 32 deep and Landlock domains 16; each parent in a chain takes one of each.
MAX_DEPTH = 12
# Branches are made only in namespaces. This leaves room for a container of our own.
MAX_BRANCH_DEPTH = 28
MAX_FILES = 200_000
# From either of these a parent's files are shared with its children. With less, a copy takes a
# fraction of a second, and behaves as any directory does.
SHARED_FROM_FILES, SHARED_FROM_BYTES = 10_000, 64 << 20


class Plan(NamedTuple):
    """The mechanisms, paths and disk limit of one tree's jail."""

    namespaces: bool
    landlock: int  # the ABI version to use, or 0 for none
    directory: str  # the tree's own, made and removed by its launcher
    readable: list[str]  # host paths that guests may read and execute
    cgroups: dict[str, str]  # the tree's own directories, by the keys of `own_directories`
    disk_bytes: int
    has_workspaces: bool = True  # if not, it needs no starter for their commands
    shares_directories: bool = False  # though then only Python can rename them

    @property
    def confined(self) -> bool:
        """Whether guests are jailed at all, by namespaces or by Landlock."""
        return self.namespaces or self.landlock > 0
