"""What a session knows of its workspace's cell."""

from __future__ import annotations

import os
from typing import NamedTuple

from ...jail import kernel
from ...jail.plan import Plan


class Place(NamedTuple):
    """A cell, as the processes that serve its sessions see it."""

    plan: Plan
    home: str  # the cell's directory
    groups: list[int]  # a process joins the cell's control group by writing 0 to each
    proc: int  # /proc held open, since Landlock lets no guest open it; -1 if there is none

    @property
    def work_directory(self) -> str:
        """The directory from which relative paths start."""
        return f"{self.home}/work"

    def drop_capabilities(self) -> None:
        """Give up what a session server keeps in order to fork into the cell."""
        if self.plan.namespaces:
            kernel.keep_capabilities()

    def close_groups(self) -> None:
        """Close the descriptors by which a process joins the control group."""
        while self.groups:
            os.close(self.groups.pop())

    def file_bytes(self) -> int | None:
        """Return the memory that the workspace's files take, or None if they are on disk."""
        if not self.plan.namespaces:
            return None
        space = os.statvfs(self.home)
        return (space.f_blocks - space.f_bfree) * space.f_frsize
