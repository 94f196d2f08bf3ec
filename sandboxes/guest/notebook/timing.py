"""What `%time` and `%timeit` measure and print."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from time import perf_counter
from types import SimpleNamespace
from typing import Any


@contextmanager
def timed() -> Iterator[None]:
    """Print the CPU time and the wall time of the block, if it succeeds."""
    before, started = os.times(), perf_counter()
    yield
    wall_s, after = perf_counter() - started, os.times()
    user_s, system_s = after.user - before.user, after.system - before.system
    total = _duration(user_s + system_s)
    print(f"CPU times: user {_duration(user_s)}, sys: {_duration(system_s)}, total: {total}")
    print(f"Wall time: {_duration(wall_s)}")


def repeat(
    statement: str, setup: str, names: dict[str, Any], loops: int, runs: int
) -> SimpleNamespace:
    """Time a statement in `runs` of `loops` each, or of enough for 0.2 s. Returns the figures."""
    timer = import_module("timeit").Timer(statement, setup, globals=names)
    loops = loops or timer.autorange()[0]
    timings = [total / loops for total in timer.repeat(runs, loops)]
    average = sum(timings) / runs
    stdev = (sum((each - average) ** 2 for each in timings) / runs) ** 0.5
    figures = {"average": average, "stdev": stdev, "best": min(timings), "worst": max(timings)}
    return SimpleNamespace(loops=loops, repeat=runs, timings=timings, **figures)


def summary(figures: SimpleNamespace) -> str:
    """Return the line that `%timeit` prints."""
    runs = f"{figures.repeat} run{'s' if figures.repeat > 1 else ''}"
    loops = f"{figures.loops:,} loop{'s' if figures.loops > 1 else ''}"
    spread = f"{_duration(figures.average)} ± {_duration(figures.stdev)}"
    return f"{spread} per loop (mean ± std. dev. of {runs}, {loops} each)"


def _duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3), ("μs", 1e-6)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e9:.3g} ns"
