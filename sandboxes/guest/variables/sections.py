"""The sections of a save on a socket, and the alarm that ends a pickle which makes no progress."""

from __future__ import annotations

import io
import signal
import struct
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

_LENGTH = struct.Struct("!Q")


class Abandoned(BaseException):
    """One value is given up. It is no Exception, so that the value's own code does not catch it."""


@contextmanager
def time_limit(seconds: float, reason: str) -> Iterator[None]:
    """Raise Abandoned in the block once the alarm goes off. `extend_time_limit` puts that off."""

    def on_alarm(*_: object) -> None:
        raise Abandoned(reason)

    before = signal.signal(signal.SIGALRM, on_alarm)
    extend_time_limit(seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL if before is None else before)


def extend_time_limit(seconds: float) -> None:
    """Set the alarm again, or with 0, stop it. It repeats, in case the first one is caught."""
    signal.setitimer(signal.ITIMER_REAL, seconds, seconds and 0.1)


def describe(error: BaseException) -> str:
    """Return in a few words why a value was given up."""
    text = str(error) if isinstance(error, Abandoned) else f"{type(error).__name__}: {error}"
    return text[:200].encode(errors="backslashreplace").decode()


def report(dropped: dict[str, str], variables: Container[str]) -> dict[str, str]:
    """Return the reasons for lost entries, by the names that a caller knows them by."""
    named = {}
    for key, why in dropped.items():
        kind, _, rest = key.partition(":")
        if key in variables or not rest:
            named[key] = why
        elif kind == "own":
            named[".".join(filter(None, rest.split(":"))).removesuffix(".cell_contents")] = why
        elif kind == "setting":
            named[rest] = why
        elif kind == "library":
            named[f"{rest}.*"] = why
    return named


def write_piece(stream: BinaryIO, data: Any) -> None:
    """Write a part of a section. An empty one ends the section."""
    view = memoryview(data)
    stream.write(_LENGTH.pack(view.nbytes))
    stream.write(view)


class SectionReader(io.RawIOBase):
    """Reads one section of a stream."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream = stream
        self._left = 0
        self._has_ended = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._left and not self._has_ended:
            (self._left,) = _LENGTH.unpack(self._stream.read(_LENGTH.size))
            self._has_ended = not self._left
        if self._has_ended:
            return 0
        count = self._stream.readinto(memoryview(buffer)[: self._left])
        if not count:
            raise EOFError("the save is cut short")
        self._left -= count
        return count

    def skip_rest(self) -> None:
        """Read to the section's end."""
        while self.read(1 << 16):
            pass
