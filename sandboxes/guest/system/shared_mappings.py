"""Other processes' mappings of nameless shared memory, and how much of that has been filled.

The pages outlast the worker that filled them, and no unprivileged process can then ask how many
there are. But when one page is read, the kernel also maps those around it that are in memory, and
/proc/PID/pagemap shows which. That is a *probe*. It adds the page that it reads, if that was empty.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from contextlib import suppress
from functools import cache
from itertools import islice
from mmap import PAGESIZE
from typing import NamedTuple

from . import procfs

# How /proc/PID/maps names shared memory that is in no directory.
_SHARED_NAMES = (b"/dev/zero", b"/memfd:", b"[anon_shmem:")
_WINDOW_BYTES = 64 << 10  # the aligned range that the kernel maps around a page that is read
_PRESENT = 0x80  # in the top byte of an entry in pagemap
# Probes for each length of mapping that equals the limit on memory.
_CLOSE_PROBES, _ROUGH_PROBES = 32, 2
# These keep an estimate short, since no limit is checked meanwhile. Tries are for one probe.
_MOST_PROBES, _MOST_MAPPINGS, _MOST_TRIES = 4096, 1024, 4
_MOST_ADDED_SHARE = 0.25  # of the limit on memory


class SharedMapping(NamedTuple):
    """A range of a process's addresses, and the place in a shared object at which it starts."""

    pid: int
    start: int
    end: int
    offset: int
    inode: int
    is_memfd: bool

    @property
    def extent(self) -> int:
        """The place in the object at which it ends."""
        return self.offset + self.end - self.start


def mappings_of(pid: int) -> list[SharedMapping]:
    """Return a process's mappings of nameless shared objects."""
    maps = procfs.read_all(f"/proc/{pid}/maps")
    if not any(name in maps for name in _SHARED_NAMES):
        return []
    found = []
    for line in maps.splitlines():
        addresses, _, offset, _, inode, *name = line.split(None, 5)
        if name and name[0].startswith(_SHARED_NAMES) and name[0] != b"/dev/zero":
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            is_memfd = name[0].startswith(b"/memfd:")
            found.append(SharedMapping(pid, start, end, int(offset, 16), int(inode), is_memfd))
    return found


class FillEstimator:
    """Estimates how much of some shared objects is in memory, by probes at random places."""

    def __init__(self) -> None:
        self.most_added_bytes = 0  # that `added_bytes` has ever been
        self._added: dict[int, int] = {}  # the bytes that probes have added, by inode
        self._close_bytes: int | None = None  # the last close estimate

    def added_bytes(self) -> int:
        """Return the memory that probes have added to the objects, which is not their owner's."""
        return sum(self._added.values())

    def forget_unless(self, inodes: set[int]) -> None:
        """Forget the objects that are not among these, and so have been freed."""
        self._added = {inode: size for inode, size in self._added.items() if inode in inodes}
        if not inodes:
            self._close_bytes = None

    def filled_bytes(
        self, lengths: dict[int, int], mappings: list[SharedMapping], room_bytes: int, limit: int
    ) -> int | None:
        """Estimate what is filled of the objects with these inodes and lengths, if it can be done.

        A later estimate is rough, and so adds little memory, unless that is over `room_bytes`.
        """
        if len(mappings) > _MOST_MAPPINGS or not _can_probe():
            return None
        with_large_pages = {pid: _with_large_pages(pid) for pid in {each.pid for each in mappings}}
        mappings = [each for each in mappings if each.start not in with_large_pages[each.pid]]
        if self._close_bytes is not None:
            rough = self._estimate(lengths, mappings, limit // _ROUGH_PROBES, limit)
            if rough is None:
                return None
            if (rough := max(rough, self._close_bytes)) <= room_bytes:
                return rough
        self._close_bytes = self._estimate(lengths, mappings, limit // _CLOSE_PROBES, limit)
        return self._close_bytes

    def _estimate(
        self, lengths: dict[int, int], mappings: list[SharedMapping], stride: int, limit: int
    ) -> int | None:
        """Probe once in each `stride` bytes. Returns None if that would cost too much."""
        count = sum(-(-length // stride) for length in lengths.values())
        most_added_bytes = self.added_bytes() + count * PAGESIZE
        if count > _MOST_PROBES or most_added_bytes > limit * _MOST_ADDED_SHARE:
            return None
        filled = 0
        for inode, length in lengths.items():
            of_object = [each for each in mappings if each.inode == inode]
            added = self._added.get(inode, 0)
            filled -= added
            for start in range(0, length, stride):
                size = min(stride, length - start)
                share = _filled_share(of_object, start + _random_below(size))
                filled += int(size * share)
                added += int(PAGESIZE * (1 - share))
            self._added[inode] = added
        self.most_added_bytes = max(self.most_added_bytes, self.added_bytes())
        return max(filled, 0)


def _filled_share(mappings: list[SharedMapping], offset: int) -> float:
    """Return the filled share of an object near `offset`, or 1 if it cannot be probed there."""
    covering = (each for each in mappings if each.offset <= offset < each.extent)
    for each in islice(covering, _MOST_TRIES):
        with suppress(OSError):  # the process has ended or dropped the page, or may not be read
            return _probe(each, each.start + offset - each.offset)
    return 1.0


def _probe(mapping: SharedMapping, address: int) -> float:
    """Read one page near `address`, and return the share of its neighbours that are in memory."""
    window = address - address % _WINDOW_BYTES
    pages = range(max(window, mapping.start), min(window + _WINDOW_BYTES, mapping.end), PAGESIZE)
    absent = _absent(mapping.pid, pages)
    if not absent or len(pages) == 1:
        return 1.0
    # A page that the process has already would take no fault, and so bring no neighbour.
    page = absent[_random_below(len(absent))]
    _read(f"/proc/{mapping.pid}/mem", page, 1)
    absent = _absent(mapping.pid, pages)
    if page in absent:  # its neighbours may have been dropped too, and would pass for empty
        raise OSError("the page was dropped during the probe")
    return 1 - len(absent) / (len(pages) - 1)


def _absent(pid: int, pages: range) -> list[int]:
    """Return those of these pages' addresses that are not in a process's page table."""
    entries = _read(f"/proc/{pid}/pagemap", pages.start // PAGESIZE * 8, len(pages) * 8)
    return [page for page, top in zip(pages, entries[7::8], strict=True) if not top & _PRESENT]


def _with_large_pages(pid: int) -> set[int]:
    """Return the start of each mapping in which a probe could add a huge page."""
    found = set()
    start = 0
    for line in procfs.read_all(f"/proc/{pid}/smaps").splitlines():
        name, *values = line.split()
        if not name.endswith(b":"):
            start = int(name.partition(b"-")[0], 16)
        elif (name, values) == (b"THPeligible:", [b"1"]) or (
            name == b"VmFlags:" and b"ht" in values
        ):
            found.add(start)
    return found


@cache
def _can_probe() -> bool:
    """Return whether a probe finds pages that this process has filled and then dropped."""
    length = 2 * _WINDOW_BYTES  # which holds one whole window
    try:
        with mmap.mmap(-1, length) as memory:
            memory.write(bytes(length))
            memory.madvise(mmap.MADV_DONTNEED)
            start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            own = SharedMapping(os.getpid(), start, start + length, 0, 0, is_memfd=False)
            return _probe(own, start + _WINDOW_BYTES) == 1
    except OSError:
        return False


def _read(path: str, offset: int, size: int) -> bytes:
    """Return exactly `size` bytes from a place in a file, or raise OSError."""
    fd = os.open(path, os.O_RDONLY)
    try:
        data = os.pread(fd, size, offset)
    finally:
        os.close(fd)
    if len(data) != size:
        raise OSError(f"{path} has ended")
    return data


def _random_below(bound: int) -> int:
    return int.from_bytes(os.urandom(8), "big") % bound
