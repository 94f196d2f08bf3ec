"""The CPU time that recording adds to a run, in the service and in the indexer."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil

from ..harness.launch import Service, execute, serving
from ..harness.report import figure, render
from ..harness.rows import CLIENTS

_CALLS = 60  # of each client, in each round
# No setting turns the history off, so this service's code is changed as it starts.
_UNRECORDED = """
from warmgraph.kg import Journal
from warmgraph.service.cli import main
from warmgraph.service.execution.recorder import Recorder
from warmgraph.service.execution.run import Run

def begin_attempt(self, routing, rung, *_):
    self._records[rung] = None

Run.begin_attempt = begin_attempt
Recorder.end = Journal.started = lambda *_: None
main()
"""

LEGEND = f"""\
CPU time for one `print(1)`, with {CLIENTS} clients and no pause. The rows take turns. The service
that does not record is the same code, with the making and queueing of records taken out. The
indexer is a process of its own, at low priority, and its time includes its start."""


def recording(rounds: int) -> str:
    """Load a service that records and one that does not, and return the table."""
    programs = {"not recording": _UNRECORDED, "recording": None}
    with ExitStack() as stack:
        services = {}
        for name, program in programs.items():
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="wg-bench-"))
            services[name] = stack.enter_context(serving(Path(scratch, "state"), code=program))
            _load(services[name])  # untimed
        spent = dict.fromkeys(services, 0.0)
        for _ in range(rounds):
            for name, service in services.items():
                before = _cpu_s(psutil.Process(service.pid))
                _load(service)
                spent[name] += _cpu_s(psutil.Process(service.pid)) - before
        recorded = services["recording"]
        with recorded.connect() as client:
            client.get("/queries/recent?limit=1")  # so that all is indexed
        children = psutil.Process(recorded.pid).children()
        indexers = [each for each in children if "warmgraph.kg.history.main" in each.cmdline()]
        indexer_s = sum(map(_cpu_s, indexers))
    calls = rounds * CLIENTS * _CALLS
    times = {f"service, {name}": 1000 * seconds / calls for name, seconds in spent.items()}
    times["indexer"] = 1000 * indexer_s / (calls + CLIENTS * _CALLS)
    first = next(iter(times.values()))
    rows = [[name, figure(ms), figure(ms / first)] for name, ms in times.items()]
    return f"{render(('', 'CPU ms', 'x first row'), rows)}\n\n{LEGEND}"


def _load(service: Service) -> None:
    def call(_: int) -> None:
        with service.connect() as client:
            for _ in range(_CALLS):
                execute(client, "print(1)")

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(call, range(CLIENTS)))


def _cpu_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system
