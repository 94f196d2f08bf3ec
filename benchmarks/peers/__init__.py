"""Ways of running a snippet without warmgraph, and the loop that times them all.

`bare_fork`, `forkserver` and `sandlock_fork` run in processes of their own and time themselves, so
that none pays for the harness: not for a message to it, and not for forking its memory. This module
is loaded there too, and so imports next to nothing.
"""

import marshal
import sys
import time
from collections.abc import Callable, Sequence
from itertools import cycle

Call = Callable[[], str]
"""Runs the snippet once, and returns what it printed."""

Samples = list[tuple[float, str]]
"""The seconds that each call took, and what it printed."""


def in_rotation(run: Callable[[str], str], codes: Sequence[str]) -> Call:
    """Return a call that runs the next of `codes` each time, from the first."""
    upcoming = cycle(codes)
    return lambda: run(next(upcoming))


def repeat(call: Call, seconds: float) -> Samples:
    """Call once, then again and again until `seconds` have passed."""
    samples: Samples = []
    end = time.perf_counter() + seconds
    while True:
        start = time.perf_counter()
        output = call()
        now = time.perf_counter()
        samples.append((now - start, output))
        if now >= end:
            return samples


def serve(call: Call) -> None:
    """Answer each line of stdin, a number of seconds, with the samples of `repeat`."""
    for line in sys.stdin:
        marshal.dump(repeat(call, float(line)), sys.stdout.buffer)
        sys.stdout.buffer.flush()
