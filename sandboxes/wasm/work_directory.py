"""The directory that is a guest's whole file system, and what its run has used."""

from __future__ import annotations

import os

from ..guest.system import folders, procfs
from ..guest.system.messages.orders import JobLimits
from ..guest.warden.meter import Meter
from ..jail.cell import Cell
from ..jail.plan import Plan
from .engine import FOLDERS

_ROOT = "root"


class WasmCell(Cell):
    """A cell with no jail of the kernel's, whose one member is the runner."""

    def __init__(self, directory: str, disk_bytes: int) -> None:
        super().__init__(Plan(False, 0, directory, [], {}, disk_bytes), {}, 0, [])
        self.home = f"{directory}/{_ROOT}"
        os.mkdir(directory, 0o700)
        self._outer = os.open(directory, os.O_RDONLY)

    def renew(self) -> None:
        """Replace the guest's file system with empty directories."""
        folders.remove(_ROOT, self._outer)
        self._set_folder(folders.make(_ROOT, self._outer))
        for name in FOLDERS:
            os.mkdir(name, dir_fd=self.folder)

    def guest_fds(self, sealed: bool) -> dict[str, int]:
        """Return no descriptors, since there is no jail to enter."""
        return {}

    def members(self) -> list[int]:
        """Return the runner's id."""
        return [self.guest]

    def has_forked(self) -> bool:
        """Return False, since an instance cannot fork."""
        return False

    def kill(self) -> None:
        """Do nothing: an instance cannot fork, and the warden ends the runner itself."""

    def remove(self) -> None:
        """Remove the cell's directory."""
        folders.remove_path(self.plan.directory)


class WasmMeter(Meter):
    """Measures one instance. Its memory never shrinks, so what it holds now is its peak."""

    def __init__(self, cell: Cell, stdin: int) -> None:
        super().__init__(cell)
        self._stdin = stdin

    def start(self, limits: JobLimits) -> None:
        """Begin to measure a job, leaving out the copy of its input that wasmtime holds."""
        super().start(limits)
        self._anonymous += os.fstat(self._stdin).st_size

    def peak_bytes(self) -> int | None:
        """Return the memory that the instance has taken, or None on a host with no /proc."""
        if not self._resident:
            return None
        (held,) = procfs.sizes(self._cell.guest, "status", b"RssAnon")
        self._peak = max(self._peak, held - self._anonymous)
        return self._peak

    def memory_ending(self) -> str | None:
        """Return "memory" if the instance has passed its memory limit."""
        return "memory" if (self.peak_bytes() or 0) > self._limits["memory_bytes"] else None
