"""Keeps the memory of the objects that imports make in one piece, so that it can be huge pages.

CPython asks the kernel for an *arena* of 1 MiB at a time, and the libraries that imports load land
between those. A huge page needs 2 MiB in one piece. So many arenas are asked for at once.
"""

from __future__ import annotations

from collections import deque
from itertools import repeat

_BLOCK_BYTES = 512  # the largest that CPython puts in an arena
_POOL_BYTES = 16 << 10  # an arena is cut into pools, each with blocks of one size
_POOLS_IN_ARENA = 64

_kept: list[bytes] = []


def reserve(size: int) -> None:
    """Have CPython make arenas of `size` bytes side by side, and keep them until `release`.

    It does nothing if some are being kept already.
    """
    if _kept:
        return
    length = _BLOCK_BYTES - b"".__sizeof__()
    # A list would grow in mappings of its own, between the arenas.
    blocks = deque(map(bytes, repeat(length, size // _BLOCK_BYTES)))
    # An empty arena would be given back, so one pool of each is kept full.
    _kept.extend(block for block in blocks if id(block) // _POOL_BYTES % _POOLS_IN_ARENA == 0)


def release() -> None:
    """Let CPython give back the arenas that have stayed empty."""
    _kept.clear()
