"""A small run's latency while another run spins in many processes."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from .. import BenchmarkError
from ..harness.launch import Service, execute, running_service
from ..harness.measure import PAUSE_S
from ..harness.report import figure, machine, render
from ..harness.turns import timed

_MODES = {
    "cgroups, if this user may": {},
    "watchdog, namespaces": {"cgroups": "false"},
    "watchdog, Landlock alone": {"cgroups": "false", "jail": "landlock"},
}
_PROCESSES = 24
_SETTLE_S, _MEASURE_S = 0.5, 2.0
_SMALL = "print(sum(range(100_000)))"
_SPIN = """
import os
for _ in range(processes - 1):
    if not os.fork():
        break
while True:
    pass
"""

LEGEND = f"""\
Each figure is the median over HTTP of {_SMALL}, called {PAUSE_S * 1000:.0f} ms apart for
{_MEASURE_S:g} s: alone, beside a run that spins in one process, and beside one that spins in
{_PROCESSES}. x: the last as a multiple of the first. Less is better."""


def main(parser: argparse.ArgumentParser) -> None:
    """Time the small run in each mode, and print the table."""
    parser.parse_args()
    rows = []
    for name, settings in _MODES.items():
        with running_service(**settings) as service:
            alone = _p50_ms(service)
            one, many = _beside(service, 1), _beside(service, _PROCESSES)
        rows.append([name, *map(figure, (alone, one, many, many / alone))])
    header = ("limits by", "alone ms", "beside 1 ms", f"beside {_PROCESSES} ms", "x")
    print(render(header, rows), LEGEND, machine(), sep="\n\n")


def _p50_ms(service: Service) -> float:
    seconds = []
    with service.connect() as client:
        execute(client, _SMALL)
        end = time.monotonic() + _MEASURE_S
        while time.monotonic() < end:
            time.sleep(PAUSE_S)
            seconds += timed(lambda: execute(client, _SMALL))()
    return 1000 * median(seconds)


def _beside(service: Service, processes: int) -> float:
    """Return the small run's median ms while another run spins in this many processes."""
    spinning = {"code": _SPIN, "inputs": {"processes": processes}, "timeout_s": 60}
    with ThreadPoolExecutor(1) as pool, service.connect() as client, service.connect() as admin:
        path = f"/workspaces/{admin.post('/workspaces', {}).body['id']}"
        spinner = pool.submit(client.post, f"{path}/execute", spinning)
        time.sleep(_SETTLE_S)
        crowded = _p50_ms(service)
        if spinner.done():
            raise BenchmarkError(f"The spinning run ended early: {spinner.result()}")
        admin.delete(path)
    return crowded
