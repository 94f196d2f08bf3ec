"""What planning and start-up cost as snapshots and executions pile up."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

from ..harness.launch import Service, execute, serving
from ..harness.measure import PAUSE_S
from ..harness.report import figure, render
from ..harness.rows import CLIENTS, PEERS
from ..harness.snippets import Snippet
from .state import state_directory

_CODE = "import json, csv\nprint(1)"
_LIVE_PARENTS = 10

PLANNING_LEGEND = f"""\
Planning is the median `plan_ms` of real runs: reading the code's imports, route.rq and superset.rq,
with {_LIVE_PARENTS} live parents.
The rows take turns, a call each, {PAUSE_S * 1000:.0f} ms apart."""
START_UP_LEGEND = """\
From starting `warmgraph serve` until it listens with its root warm. Growth is linear if the last
column, the time beyond the first row's for each snapshot beyond it, stays level."""


def planning(sizes: tuple[int, int], executions: int, calls: int) -> str:
    """Time planning on a small graph, a large one and a much used one, and return the table."""
    few, many = sizes
    with ExitStack() as stack:
        services = {
            f"{few:,} snapshots": _service(stack, few),
            f"{many:,} snapshots": _service(stack, many),
            f"{few:,} snapshots, after {executions:,} executions": (used := _service(stack, few)),
        }
        _use(used, executions)
        fork = stack.enter_context(PEERS["fork"].open(Snippet(code="", output="", preload=())))
        clients = {name: stack.enter_context(each.connect()) for name, each in services.items()}
        samples: dict[str, list[float]] = {name: [] for name in services}
        forks: list[float] = []
        for _ in range(calls):
            for name, client in clients.items():
                time.sleep(PAUSE_S)
                samples[name].append(execute(client, _CODE)["timings"]["plan_ms"])
            time.sleep(PAUSE_S)
            forks += [1000 * seconds for seconds, _ in fork(0)]
    medians = {f"planning, {name}": median(each) for name, each in samples.items()}
    first, bare = next(iter(medians.values())), median(forks)
    rows = [[name, *map(figure, (ms, ms / first, ms / bare))] for name, ms in medians.items()]
    rows.append(["fork and reap a plain interpreter", figure(bare), "", figure(1)])
    return f"{render(('', 'p50 ms', 'x first row', 'x bare fork'), rows)}\n\n{PLANNING_LEGEND}"


def start_up(sizes: tuple[int, ...]) -> str:
    """Time the service's start with each number of snapshots, and return the table."""
    with state_directory() as state, serving(state):
        pass  # untimed, as this fills the page cache and the cache of checked ontologies
    seconds = {size: _time_start(size) for size in sizes}
    rows = [[f"{sizes[0]:,}", figure(seconds[sizes[0]]), ""]]
    for size in sizes[1:]:
        each_ms = 1000 * (seconds[size] - seconds[sizes[0]]) / (size - sizes[0])
        rows.append([f"{size:,}", figure(seconds[size]), figure(each_ms)])
    table = render(("snapshots", "start-up s", "ms a snapshot"), rows, text_columns=0)
    return f"{table}\n\n{START_UP_LEGEND}"


def _time_start(snapshots: int) -> float:
    print(f"start-up: {snapshots:,} snapshots", file=sys.stderr)
    with state_directory(snapshots) as state:
        began = time.perf_counter()
        with serving(state):
            return time.perf_counter() - began


def _service(stack: ExitStack, snapshots: int) -> Service:
    """Start a service with this many snapshots, a few of which have live parents."""
    print(f"planning: {snapshots:,} snapshots", file=sys.stderr)
    service = stack.enter_context(serving(stack.enter_context(state_directory(snapshots))))
    with service.connect() as client:
        for number in range(_LIVE_PARENTS):
            execute(client, "", snapshot=f"s{number}")
        execute(client, _CODE, imports=["csv"])
    return service


def _use(service: Service, executions: int) -> None:
    """Send the service this many runs."""
    print(f"planning: {executions:,} executions", file=sys.stderr)

    def call(times: int) -> None:
        with service.connect() as client:
            for _ in range(times):
                execute(client, "print(1)", policy="light")  # the quickest way to that many

    shares = [len(range(first, executions, CLIENTS)) for first in range(CLIENTS)]
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(call, shares))
