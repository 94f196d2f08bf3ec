"""One principal's latency while another keeps 500 runs queued."""

import argparse
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import median

from .. import BenchmarkError
from ..harness.launch import Service, execute, running_service
from ..harness.measure import PAUSE_S
from ..harness.report import figure, machine, render
from ..harness.snippets import SNIPPETS
from ..harness.turns import timed

_QUEUED, _CALLS = 500, 60
_FLOODS = {
    "pandas snippet": SNIPPETS["pandas"].code,
    "a busy loop": "sum(i * i for i in range(3_000_000))",
    "a sleep": "import time; time.sleep(0.2)",
}
_OWN = "print(1)"

LEGEND = f"""\
The principal `agent`, with no quota, keeps {_QUEUED} runs of one kind waiting, a connection each.
The admin calls {_OWN}, {PAUSE_S * 1000:.0f} ms apart. Each figure is a median over HTTP.
x: the crowded time as a multiple of the other two together, which are of an idle service."""


def main(parser: argparse.ArgumentParser) -> None:
    """Time the admin's calls under each kind of flood, and print the table."""
    parser.parse_args()
    rows = []
    with running_service() as service, service.connect() as admin:
        agent = replace(service, token=admin.post("/tokens", {"principal": "agent"}).body["token"])
        for name, code in _FLOODS.items():
            theirs, own = _p50_ms(agent, code, 10), _p50_ms(service, _OWN, _CALLS)
            crowded = _under_flood(service, agent, code)
            rows.append([name, *map(figure, (theirs, own, crowded, crowded / (theirs + own)))])
    header = ("the queued runs", "one of them ms", "own, alone ms", "own, crowded ms", "x")
    print(render(header, rows), LEGEND, machine(), sep="\n\n")


def _p50_ms(service: Service, code: str, calls: int) -> float:
    seconds = []
    with service.connect() as client:
        for _ in range(calls + 1):
            time.sleep(PAUSE_S)
            seconds += timed(lambda: execute(client, code))()
    return 1000 * median(seconds[1:])


def _under_flood(service: Service, agent: Service, code: str) -> float:
    """Return the admin's median ms while `agent` keeps the queue full of `code`."""
    enough = threading.Event()

    def keep_one_queued() -> None:
        with agent.connect() as client:
            while not enough.is_set():
                execute(client, code)

    def waiting() -> int:
        with service.connect() as client:
            return client.post("/graph/sandbox", {"action": "status"}).body["waiting"]

    callers = _QUEUED + 100  # since some are running
    with ThreadPoolExecutor(callers) as pool:
        floods = [pool.submit(keep_one_queued) for _ in range(callers)]
        try:
            while waiting() < _QUEUED and not any(each.done() for each in floods):
                time.sleep(0.1)
            crowded = _p50_ms(service, _OWN, _CALLS)
            if waiting() < _QUEUED:
                raise BenchmarkError(f"Fewer than {_QUEUED} runs stayed queued.")
        finally:
            enough.set()
    for each in floods:
        each.result()
    return crowded
