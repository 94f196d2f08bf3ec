"""WASI takes 64 KiB a write, and an unbuffered text stream silently drops what was not taken."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any


def write_whole() -> None:
    """Make `os.write` and the standard streams write all their data, as they do natively."""
    for raw in (sys.stdout.buffer, sys.stderr.buffer):
        raw.__dict__["write"] = partial(_write, raw.write)
    write = os.write
    os.__dict__["write"] = lambda fd, data, /: _write(partial(write, fd), data)


def _write(write: Callable[[Any], int], data: Any) -> int:
    """Call `write` until all of `data` is written, and return its length in bytes."""
    done = write(data)
    if type(data) is not bytes or done < len(data):
        view = memoryview(data)
        while done < view.nbytes:
            done += write(view.cast("B")[done:])
    return done
