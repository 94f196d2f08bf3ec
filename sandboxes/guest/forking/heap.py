"""Fills the holes in a parent's heaps, so that a child's new objects lie together on few pages.

An allocator uses its holes first. A parent's are scattered over its whole heap, so a child copies a
page for nearly every object that it puts in one. The blocks that fill them are never used or freed.
This spares a small pandas snippet an eighth of its page faults.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from ...jail.kernel import libc

# CPython serves each of these sizes from pools of its own, and larger ones from the C library.
_OBJECT_SIZES = range(16, 513, 16)
# The C library splits a large hole for a small block, but keeps a few of each of these sizes aside.
_CACHED_SIZES, _CACHED_COUNT = range(24, 1033, 16), 7
_SPLITTING_SIZES = (2040, 248, 24)
_LARGE_HOLE_BYTES = 12 << 10  # less than one of CPython's pools
_MOST_BLOCKS = 20_000  # of each size


def _function(library: Any, name: str) -> Callable[[int], int]:
    """Return a C function that takes one size or address, and may return an address."""
    function = library[name]
    function.restype, function.argtypes = ctypes.c_size_t, (ctypes.c_size_t,)
    return function


_malloc, _free = _function(libc, "malloc"), _function(libc, "free")
_trim = getattr(libc, "malloc_trim", None)  # which only glibc has
_object_malloc = _function(ctypes.pythonapi, "PyObject_Malloc")
_object_free = _function(ctypes.pythonapi, "PyObject_Free")


def fill_holes() -> None:
    """Fill the small holes, and give the pages of the large ones back to the kernel."""
    for size in _CACHED_SIZES:
        for _ in range(_CACHED_COUNT):
            _malloc(size)
    for size in _SPLITTING_SIZES:
        _fill(_malloc, _free, size)
    if _trim:
        _trim(0)
    for size in _OBJECT_SIZES:
        _fill(_object_malloc, _object_free, size)


def _fill(allocate: Callable[[int], int], free: Callable[[int], object], size: int) -> None:
    """Take blocks of one size until they come side by side from a large hole, and return those."""
    first = last = 0
    step = size + -size % 16
    for _ in range(_MOST_BLOCKS):
        block = allocate(size)
        if block != last + step:
            first = block
        last = block
        if last - first >= _LARGE_HOLE_BYTES:
            for block in range(last, first - 1, -step):
                free(block)
            return
