"""Puts into words what a snippet raised or ended on, without changing what it printed."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from io import StringIO
from traceback import TracebackException
from typing import TYPE_CHECKING, Any

from ..cpython import other_threads
from ..system.frames import LONGEST_TEXT, clip

if TYPE_CHECKING:
    from ..system.messages.answers import ErrorText

_PLAIN_VALUES = (int, float, complex, bool, str, bytes, range, type(None))
_PLAIN_CONTAINERS = (list, tuple, set, frozenset)
_MOST_PLAIN_ITEMS = 2000


def describe_error(error: BaseException) -> ErrorText:
    """Return an exception's type, message and traceback as text. Never raises."""
    described: ErrorText = {"type": type(error).__name__, "message": "", "traceback": ""}
    try:
        with _muted():  # its __str__ is the snippet's code, and Python has already called it once
            report = TracebackException.from_exception(error)
            described["message"] = clip(str(report))
            described["traceback"] = clip("".join(report.format()))
    except BaseException:
        pass
    return described


def is_plain(value: object) -> bool:
    """Return whether a value is small built-in data, whose repr runs none of the snippet's code."""
    waiting: list[Any] = [value]
    for _ in range(_MOST_PLAIN_ITEMS):
        if not waiting:
            return True
        item = waiting.pop()
        kind = type(item)
        if kind is int:
            if item.bit_length() > 4096:
                return False
        elif kind in (str, bytes, dict, *_PLAIN_CONTAINERS):
            if len(item) > (LONGEST_TEXT if item is value else _MOST_PLAIN_ITEMS):
                return False
            if kind not in (str, bytes):
                waiting += item.items() if kind is dict else item
        elif kind not in _PLAIN_VALUES:
            return False
    return False


def describe_value(value: object) -> str | None:
    """Return a value's repr, clipped, or None if that raises."""
    try:
        return clip(repr(value))
    except BaseException:
        return None


@contextmanager
def _muted() -> Iterator[None]:
    """Discard what the block prints, unless other threads are running."""
    if other_threads():  # what they print meanwhile must not be lost
        yield
        return
    streams = sys.stdout, sys.stderr
    sys.stdout = sys.stderr = StringIO()
    try:
        yield
    finally:
        sys.stdout, sys.stderr = streams
