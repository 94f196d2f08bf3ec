"""Times one row on a snippet or a mix, a slice at a time, so that rows can take turns."""

import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle

from .. import BenchmarkError
from .rows import Loop, Row
from .snippets import Snippet

PAUSE_S = 0.020
_SETTLE_S = 0.1  # for whatever the previous row still does after its last answer


class Measurement:
    """The latencies and the throughput of one row, gathered in slices of time.

    Slices are given as running totals, so a row whose calls outlast a slice sits some out.
    """

    def __init__(self, row: Row, snippets: Sequence[Snippet], stack: ExitStack) -> None:
        self.row = row
        self.latencies: list[float] = []
        self._paced_s = 0.0
        self._loaded_s = 0.0
        self.loaded_calls = 0
        self._clients = [stack.enter_context(row.open(*snippets)) for _ in range(row.clients)]
        outputs = [snippet.output for snippet in snippets]
        self._expected = {client: cycle(outputs) for client in self._clients}
        # Untimed, as this loads imports, fills the page cache and writes any missing bytecode.
        for client in self._clients if row.stays_warm else self._clients[:1]:
            for _ in snippets:
                self._run(client, 0)

    @property
    def calls_per_s(self) -> float:
        """The throughput under load."""
        return self.loaded_calls / self._loaded_s

    def pace(self, total_s: float) -> None:
        """Time calls from one client, with a pause before each, until `total_s` in all."""
        if self._paced_s >= total_s:
            return
        time.sleep(_SETTLE_S)
        if self.row.stays_warm:
            self._run(self._clients[0], 0)  # It has been idle for far longer than the pause.
        while self._paced_s < total_s:
            start = time.perf_counter()
            time.sleep(PAUSE_S)
            self.latencies += self._run(self._clients[0], 0)
            self._paced_s += time.perf_counter() - start

    def load(self, total_s: float) -> None:
        """Count calls from every client at once, with no pause, until `total_s` in all."""
        seconds = total_s - self._loaded_s
        if seconds <= 0:
            return
        time.sleep(_SETTLE_S)
        with ThreadPoolExecutor(len(self._clients)) as pool:
            start = time.perf_counter()
            loops = [pool.submit(self._run, client, seconds) for client in self._clients]
            self.loaded_calls += sum(len(loop.result()) for loop in loops)
            self._loaded_s += time.perf_counter() - start

    def _run(self, client: Loop, seconds: float) -> list[float]:
        """Run a client for `seconds`, check its answers, and return each call's time."""
        samples = client(seconds)
        for _, output in samples:
            if output != (expected := next(self._expected[client])):
                raise BenchmarkError(f"{self.row.title} printed {output!r}, not {expected!r}.")
        return [elapsed for elapsed, _ in samples]


def measure_in_turns(
    title: str,
    paced: Sequence[Measurement],
    loaded: Sequence[Measurement],
    rounds: int,
    paced_s: float,
    loaded_s: float,
) -> None:
    """In each round, time each of `paced` for `paced_s`, and load each of `loaded` likewise."""
    for done in range(1, rounds + 1):
        print(f"{title}: round {done} of {rounds}", file=sys.stderr)
        for measurement in paced:
            measurement.pace(done * paced_s)
        for measurement in loaded:
            measurement.load(done * loaded_s)
        paced, loaded = paced[::-1], loaded[::-1]  # so that no row always follows the same one
