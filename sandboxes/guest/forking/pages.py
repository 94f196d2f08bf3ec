"""Reads the state of a process's pages, never their content, and advises the kernel on our own."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from mmap import PAGESIZE

from ...jail.kernel import libc

# The states of a page that is present.
OWN = b"\x81"  # this process's alone
INHERITED = b"\x80"  # shared since a fork
OF_A_FILE = b"\xa0\xa1"  # shared or not

advise = libc["madvise"]
advise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def mappings(pid: int | str) -> Iterator[tuple[int, int, bytes]]:
    """Yield the start, end and permissions of each of a process's memory mappings."""
    with open(f"/proc/{pid}/maps", "rb") as maps:
        lines = maps.readlines(1 << 20)
    for line in lines:
        span, permissions = line.split(None, 2)[:2]
        start, end = (int(each, 16) for each in span.split(b"-"))
        yield start, end, permissions


def states(pagemap: int, start: int, end: int) -> bytes:
    """Return a byte for each page in a range: the top byte of its entry in /proc/PID/pagemap."""
    return os.pread(pagemap, (end - start) // PAGESIZE * 8, start // PAGESIZE * 8)[7::8]
