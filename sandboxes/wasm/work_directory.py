"""The directory that is a guest's whole file system, and what its run has used."""

from __future__ import annotations

import os

from ..guest.system import folders, procfs
from ..guest.warden.meter import Meter
from ..jail.cell import Cell
from ..jail.plan import Plan
from .engine import FOLDERS

_ROOT = "root"


class Room(Cell):
    """A cell with no jail of the kernel's, whose one member is the runner."""

    def __init__(self, directory: str, disk_bytes: int) -> None:
        super().__init__(Plan(False, 0, directory, [], {}, disk_bytes), {}, 0, [])
        self.home = f"{directory}/{_ROOT}"
        os.mkdir(directory, 0o700)
        self._outer = os.open(directory, os.O_RDONLY)

    def renew(self) -> None:
        folders.remove(_ROOT, self._outer)
        self._set_folder(folders.make(_ROOT, self._outer))
        for name in FOLDERS:
            os.mkdir(name, dir_fd=self.folder)

    def keys(self, sealed: bool) -> dict[str, int]:
        return {}

    def members(self) -> list[int]:
        return [self.guest]

    def has_forked(self) -> bool:
        return False

    def remove(self) -> None:
        folders.remove_path(self.plan.directory)


class RoomMeter(Meter):
    """For one instance. Its memory never shrinks, so what it holds now is its peak."""

    def excuse(self, held_bytes: int) -> None:
        """For what the engine holds of the request itself."""
        self._anonymous += held_bytes

    def peak_bytes(self) -> int | None:
        if not self._resident:
            return None
        (held,) = procfs.sizes(self._cell.guest, "status", b"RssAnon")
        self._peak = max(self._peak, held - self._anonymous)
        return self._peak

    def breach(self) -> str | None:
        return "memory" if self.out_of_memory() else self._disk_breach()

    def out_of_memory(self) -> bool:
        return (self.peak_bytes() or 0) > self._limits["memory_bytes"]
