"""Sets of small numbers, as the bits of an integer.

A child copies each page on which it changes a reference count. A set of objects would cost it a
page for nearly every member that it looks at, and a mask costs it none.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import compress, count
from typing import TypeVar

T = TypeVar("T")

_DIGIT_VALUES = bytes.maketrans(b"01", b"\0\1")


def flags(mask: int) -> bytes:
    """Return one byte for each bit, lowest first, as `itertools.compress` takes them."""
    return format(mask, "b").encode()[::-1].translate(_DIGIT_VALUES)


def members(mask: int) -> Iterator[int]:
    """Return the numbers of the bits that are set, in rising order."""
    return compress(count(), flags(mask))


def select(items: Sequence[T], mask: int) -> list[T]:
    """Return the items whose bits are set, without touching the others."""
    return list(map(items.__getitem__, members(mask))) if mask else []
