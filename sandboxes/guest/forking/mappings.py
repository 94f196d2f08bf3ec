"""This process's memory mappings, and moving a shared one onto a child's own copy of its file."""

from __future__ import annotations

import ctypes
import os
from mmap import MAP_SHARED, PROT_EXEC, PROT_READ, PROT_WRITE
from typing import NamedTuple

from ...jail.kernel import libc
from ..system import procfs

_MAP_FIXED = 0x10
_PROTECTIONS = {"r": PROT_READ, "w": PROT_WRITE, "x": PROT_EXEC}


class Mapping(NamedTuple):
    """One line of /proc/self/maps."""

    start: int
    end: int
    permissions: str
    offset: int
    path: str

    @property
    def protection(self) -> int:
        """Its permissions, as `mmap` takes them."""
        return sum(_PROTECTIONS.get(letter, 0) for letter in self.permissions)


def of_this_process() -> list[Mapping]:
    """Return all the mappings, in order of address."""
    return [_parse(line) for line in procfs.read_all("/proc/self/maps").splitlines()]


def shared_and_writable() -> list[Mapping]:
    """Return the shared mappings that are writable, or that mprotect could make so."""
    lines = procfs.read_all("/proc/self/maps").splitlines()
    shared = [_parse(line) for line in lines if line.split(None, 2)[1].endswith(b"s")]
    return [each for each in shared if _may_be_written(each)]


def map_again(mapping: Mapping, path: str) -> None:
    """Replace a shared mapping with one of the file at `path`, at the same address."""
    mmap = libc["mmap"]
    mmap.restype = ctypes.c_void_p
    fd = os.open(path, os.O_RDWR)
    try:
        flags, offset = MAP_SHARED | _MAP_FIXED, ctypes.c_long(mapping.offset)
        if mmap(*_span(mapping), mapping.protection, flags, fd, offset) != mapping.start:
            raise OSError(ctypes.get_errno(), f"{path} could not be mapped again")
    finally:
        os.close(fd)


def _parse(line: bytes) -> Mapping:
    span, permissions, offset, _, _, *path = line.split(None, 5)
    start, end = (int(each, 16) for each in span.split(b"-"))
    return Mapping(start, end, permissions.decode(), int(offset, 16), os.fsdecode(b"".join(path)))


def _may_be_written(mapping: Mapping) -> bool:
    if "w" in mapping.permissions:
        return True
    if libc.mprotect(*_span(mapping), mapping.protection | PROT_WRITE):
        return False
    libc.mprotect(*_span(mapping), mapping.protection)
    return True


def _span(mapping: Mapping) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    return ctypes.c_void_p(mapping.start), ctypes.c_size_t(mapping.end - mapping.start)
