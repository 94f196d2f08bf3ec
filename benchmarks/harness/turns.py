"""Times several things in turns, so that a drift in the machine's speed falls on all alike."""

import time
from collections.abc import Callable, Mapping
from statistics import median

from .. import BenchmarkError
from .measure import PAUSE_S

Timer = Callable[[], list[float]]
"""Does its work, and gives the seconds that each timed call took."""


def timed(call: Callable[[], object], times: int = 1) -> Timer:
    """Return a timer that makes `times` calls."""

    def once() -> float:
        began = time.perf_counter()
        call()
        return time.perf_counter() - began

    return lambda: [once() for _ in range(times)]


def checked(name: str, call: Callable[[], str], wanted: str) -> Callable[[], None]:
    """Return a function that makes the call, and raises unless that returns `wanted`."""

    def check() -> None:
        if (output := call()) != wanted:
            raise BenchmarkError(f"{name} printed {output!r}, not {wanted!r}.")

    return check


def in_turns(
    rounds: int, timers: Mapping[str, Timer], row_of: Callable[[str], str] = str
) -> dict[str, float]:
    """Run the timers in turns, and return each row's median in ms. The first round is untimed."""
    samples: dict[str, list[float]] = {row_of(name): [] for name in timers}
    for turn in range(rounds + 1):
        for name, timer in timers.items():
            time.sleep(PAUSE_S)
            seconds = timer()
            if turn > 0:
                samples[row_of(name)] += seconds
    return {name: 1000 * median(each) for name, each in samples.items()}
